"""The time limit, cancellation and progress display of a fit or an evaluation."""

import sys
import threading
import time
from typing import Any

from .driver import maximize
from .result import Progress, SearchResult

DISPLAY_DELAY_SECONDS = 2.0  # Shorter work shows no progress.
LOG_INTERVAL_SECONDS = 5.0
_TEXT_FORMAT = "{desc}"
_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}"


def _is_interactive() -> bool:
    """Return whether stderr is a terminal, or the process is a notebook kernel."""
    return bool(sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules


class ProgressDisplay:
    """Shows progress as a tqdm bar in an interactive session, and as log lines elsewhere.

    With `verbose=None`, it is enabled only in an interactive session.
    """

    def __init__(self, verbose: bool | None) -> None:
        if verbose not in (None, True, False):
            raise ValueError(f"verbose must be true, false or None, not {verbose!r}")
        self._verbose = verbose
        self._lock = threading.Lock()
        self._bar: Any = None
        self._last_update_time = -LOG_INTERVAL_SECONDS

    def __reduce__(self) -> tuple[Any, ...]:
        return ProgressDisplay, (False,)  # A copy on a remote worker is silent.

    def show_progress(
        self, elapsed_seconds: float, phase: str, completed: int = 0, total: int | None = None
    ) -> None:
        """Show `phase`, the `elapsed_seconds` and, if `total` is known, `completed` of `total`."""
        if elapsed_seconds < DISPLAY_DELAY_SECONDS:
            return
        is_enabled = _is_interactive() if self._verbose is None else self._verbose
        if not is_enabled:
            return
        with self._lock:
            text = f"SDSS, {elapsed_seconds:.0f} s: {phase}"
            now = time.monotonic()
            if _is_interactive():
                self._draw_bar(text, completed, total)
            elif now - self._last_update_time >= LOG_INTERVAL_SECONDS:
                if total:
                    text += f", {completed:,} of {total:,}"
                print(text, file=sys.stderr, flush=True)
                self._last_update_time = now

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _draw_bar(self, text: str, completed: int, total: int | None) -> None:
        from tqdm import tqdm  # The text bar needs no widgets in a notebook.

        if self._bar is None:
            self._bar = tqdm(leave=False, miniters=0, bar_format=_TEXT_FORMAT)
        self._bar.total = total
        self._bar.bar_format = _BAR_FORMAT if total else _TEXT_FORMAT
        self._bar.set_description_str(text, refresh=False)
        self._bar.n = completed
        if not total or time.monotonic() - self._last_update_time > self._bar.mininterval:
            self._bar.refresh()
            self._last_update_time = time.monotonic()


class RunContext:
    """Tracks the time limit and interruption of a run, and displays its progress.

    Attributes:
        timed_out: Whether `time_limit`, in seconds, has stopped any work early.
        latest_progress: The last (phase, completed, total) passed to `report_progress`.
    """

    def __init__(self, time_limit: float | None = None, verbose: bool | None = False) -> None:
        self._start_time = time.monotonic()
        self._time_limit = time_limit
        self._display = ProgressDisplay(verbose)
        self.timed_out = False
        self.latest_progress: tuple[str, int, int | None] = ("starting", 0, None)
        self._is_closed = False
        self._is_interrupted = False

    def __getstate__(self) -> dict[str, Any]:
        """Store the start time relative to now, since monotonic clocks differ between machines."""
        return vars(self) | {"_start_time": -self.elapsed_seconds}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_time = time.monotonic() + state["_start_time"]

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    @property
    def remaining_seconds(self) -> float | None:
        return self._get_remaining_seconds(0.0)

    def _get_remaining_seconds(self, grace_seconds: float) -> float | None:
        if self._time_limit is None:
            return None
        return max(self._time_limit + grace_seconds - self.elapsed_seconds, 0.0)

    def maximize(
        self,
        *arguments: Any,
        phase: str,
        time_fraction: float = 1.0,
        grace_seconds: float = 0.0,
        **options: Any,
    ) -> SearchResult:
        """Call `maximize` within `time_fraction` of the remaining time, and report it as `phase`.

        `grace_seconds` extends the context's time limit for this call.
        """
        remaining_seconds = self._get_remaining_seconds(grace_seconds)
        time_limit = None if remaining_seconds is None else time_fraction * remaining_seconds

        def report_check(progress: Progress) -> bool:
            self.report_progress(phase, progress.step, progress.n_steps)
            return self._is_closed

        result = maximize(*arguments, time_limit=time_limit, callback=report_check, **options)
        self.timed_out |= result.stop_reason == "time_limit"
        return result

    def has_time_remaining(self) -> bool:
        """Return whether more work may start. Raise KeyboardInterrupt after `interrupt`."""
        self._raise_if_interrupted()
        self.timed_out |= self.remaining_seconds == 0
        return self.remaining_seconds != 0 and not self._is_closed

    def report_progress(self, phase: str, completed: int = 0, total: int | None = None) -> None:
        """Record and display the progress of `phase`. Raise KeyboardInterrupt after `interrupt`."""
        self._raise_if_interrupted()
        if not self._is_closed:
            self.latest_progress = phase, completed, total
            self._display.show_progress(self.elapsed_seconds, phase, completed, total)

    def interrupt(self) -> None:
        """Make the next `has_time_remaining` or `report_progress` raise KeyboardInterrupt."""
        self._is_interrupted = True

    def _raise_if_interrupted(self) -> None:
        if self._is_interrupted:
            raise KeyboardInterrupt

    def close(self) -> None:
        """Close the display, and stop any work that Ctrl-C left running on other threads."""
        self._is_closed = True
        self._display.close()

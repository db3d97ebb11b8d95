"""The mutable state of a search, and checkpoints that resume it to the same result."""

import hashlib
import time
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import Array
from ..files import PathLike, open_atomic
from ..kernels.optimizers import OptimizerState
from ..scaled import ScaledArray, ScaledEvaluation
from .result import SearchResult, StopReason, Trace
from .schedules import OnPlateau

CHECKPOINT_VERSION = 2
_GRADIENT_TOLERANCE = 1e-5
_SAVE_INTERVAL_SECONDS = 2.0


class RunningMaximum:
    """A running maximum for each run."""

    def __init__(self, n_runs: int) -> None:
        self.values = ScaledArray(np.full(n_runs, np.nan), np.zeros(n_runs, np.int64))

    def update(self, values: ScaledArray, margin: float = 0.0) -> Array:
        """Store the `values` that exceed the maximum by the relative `margin`; return their mask."""
        is_improved = values.is_greater(self.values, margin)
        np.copyto(self.values.mantissa, values.mantissa, where=is_improved)
        np.copyto(self.values.exponent, values.exponent, where=is_improved)
        return is_improved


class SearchState:
    """The state of all runs of a search.

    Attributes:
        optimizer_state: The current thetas and optimiser moments.
        seed: Seeds the minibatches, the screening and the reinitialisation.
        best: Each run's maximum value, reached at `best_thetas` and `best_steps`.
        best_since_reset: Each run's value at its last progress since it was reinitialised.
        stalled_check_counts: Each run's number of consecutive checks without progress.
        history: (step, mantissas, exponents) of the runs' values at each check.
    """

    def __init__(self, runs: OptimizerState, seed: int) -> None:
        n_runs = len(runs.thetas)
        self.optimizer_state = runs
        self.seed = seed
        self.n_reinitializations = 0
        self.best = RunningMaximum(n_runs)
        self.best_since_reset = RunningMaximum(n_runs)
        self.best_thetas = runs.thetas.copy()
        self.best_steps = np.zeros(n_runs, np.int64)
        self.stalled_check_counts = np.zeros(n_runs, np.int64)
        self.history: list[tuple[int, Array, Array]] = []

    def record_check(self, step: int, values: ScaledArray, tolerance: float | None) -> None:
        """Record the runs' `values` at `step`. Stalls are counted unless `tolerance` is None."""
        is_improved = self.best.update(values)
        self.best_thetas[is_improved] = self.optimizer_state.thetas[is_improved]
        self.best_steps[is_improved] = step
        self.history.append((step, values.mantissa.copy(), values.exponent))
        if tolerance is not None:
            has_progressed = self.best_since_reset.update(values, tolerance)
            self.stalled_check_counts += 1
            self.stalled_check_counts[has_progressed] = 0

    def reset_run(self, run: int, theta: Array) -> None:
        """Restart `run` at `theta`, keeping its best point so far."""
        self.optimizer_state.thetas[run] = theta
        self.optimizer_state.moments[run] = 0
        self.optimizer_state.step_multipliers[run] = 1
        self.best_since_reset.values.mantissa[run] = np.nan
        self.stalled_check_counts[run] = 0
        self.n_reinitializations += 1

    def build_result(self, reason: StopReason) -> SearchResult:
        """Return the result for the best run. Ties go to the lowest run index."""
        mantissas, exponents = self.best.values
        overall_best = RunningMaximum(1)
        best_run = None
        for run in range(len(mantissas)):
            run_value = ScaledArray(mantissas[run : run + 1], exponents[run : run + 1])
            if overall_best.update(run_value)[0]:
                best_run = run
        if best_run is None:
            raise ValueError("the objective was NaN at every point visited")
        steps, trace_mantissas, trace_exponents = map(np.array, zip(*self.history, strict=True))
        values = ScaledArray(trace_mantissas, trace_exponents)
        return SearchResult(
            theta=self.best_thetas[best_run].copy(),
            value=float(overall_best.values.to_float()[0]),
            start=best_run,
            step=int(self.best_steps[best_run]),
            stop_reason=reason,
            n_reinitializations=self.n_reinitializations,
            trace=Trace(steps, values.to_float().T, values.to_log2().T),
            best_thetas=self.best_thetas,
            last_thetas=self.optimizer_state.thetas.copy(),
        )

    def get_mutable_arrays(self) -> dict[str, Array]:
        """Return the arrays that change in place, by their keys in the checkpoint format."""
        return {
            "thetas": self.optimizer_state.thetas,
            "memory": self.optimizer_state.moments,
            "rates": self.optimizer_state.step_multipliers,
            "best_thetas": self.best_thetas,
            "best_steps": self.best_steps,
            "best_mantissas": self.best.values.mantissa,
            "best_exponents": self.best.values.exponent,
            "recent_mantissas": self.best_since_reset.values.mantissa,
            "recent_exponents": self.best_since_reset.values.exponent,
            "idle_checks": self.stalled_check_counts,
        }


def _is_close(current: ScaledArray, saved: ScaledArray) -> bool:
    """Return whether two sets of gradients agree up to rounding, which varies by CPU and release."""
    if current.mantissa.shape != saved.mantissa.shape:
        return False
    with np.errstate(all="ignore"):
        saved_mantissa = np.ldexp(saved.mantissa, saved.exponent - current.exponent)
        magnitudes = np.nanmax(np.abs(current.mantissa), axis=-1, keepdims=True, initial=0)
        tolerance = _GRADIENT_TOLERANCE * magnitudes
        is_close = np.isclose(
            saved_mantissa, current.mantissa, rtol=0, atol=tolerance, equal_nan=True
        )
        return bool(is_close.all())


def _encode_setting(setting: Any) -> bytes:
    """Return the bytes that `setting` adds to the stored identity. They are part of the format."""
    if isinstance(setting, np.ndarray):
        return setting.tobytes()
    if isinstance(setting, OnPlateau):
        return (
            f"OnPlateau(initial={setting.initial!r}, factor={setting.factor!r}, "
            f"patience={setting.patience!r})"
        ).encode()
    return repr(setting).encode()


class Checkpoint:
    """Saves a `SearchState` to the file `path`, and restores it.

    A search is identified by a digest of its `settings`, and by the gradients of its
    `initial_evaluation`, which are a fingerprint of the data.
    """

    def __init__(
        self, path: PathLike, settings: Iterable[Any], initial_evaluation: ScaledEvaluation
    ) -> None:
        self._path = Path(path)
        self._last_save_time = -np.inf
        self._initial_gradients = ScaledArray(
            initial_evaluation.gradients.copy(), initial_evaluation.exponents[:, None]
        )
        digest = hashlib.sha256()
        for setting in settings:
            digest.update(_encode_setting(setting))
        self._settings_digest = digest.hexdigest()

    def restore(self, state: SearchState) -> bool:
        """Load the checkpoint into `state` if the file exists, and return whether it does."""
        if not self._path.exists():
            return False
        try:
            with self._path.open("rb") as file:
                saved = dict(np.load(file))
            version = saved["version"]
            identity = saved["identity"]
        except (ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise ValueError(f"{self._path} is damaged, or is not a checkpoint") from error
        if version > CHECKPOINT_VERSION:
            raise ValueError(f"{self._path} was written by a newer sdss_fast; upgrade to resume it")
        if identity != self._settings_digest or not _is_close(
            self._initial_gradients, ScaledArray(saved["first_gradients"], saved["first_exponents"])
        ):
            raise ValueError(
                f"{self._path} belongs to a search with other data, starts or settings; "
                "remove it or choose another path"
            )
        for name, array in state.get_mutable_arrays().items():
            array[...] = saved[name]
        state.seed, state.n_reinitializations = saved["counts"].tolist()
        state.history = list(
            zip(saved["steps"].tolist(), saved["mantissas"], saved["exponents"], strict=True)
        )
        return True

    def save(self, state: SearchState, force: bool = False) -> None:
        """Write `state`, unless it was saved within _SAVE_INTERVAL_SECONDS and `force` is false."""
        if not force and time.monotonic() - self._last_save_time < _SAVE_INTERVAL_SECONDS:
            return
        steps, mantissas, exponents = zip(*state.history, strict=True)
        contents: dict[str, Any] = {
            "version": CHECKPOINT_VERSION,
            "identity": self._settings_digest,
            "first_gradients": self._initial_gradients.mantissa,
            "first_exponents": self._initial_gradients.exponent,
            "counts": [state.seed, state.n_reinitializations],
            "steps": steps,
            "mantissas": mantissas,
            "exponents": exponents,
            **state.get_mutable_arrays(),
        }
        with open_atomic(self._path) as file:
            np.savez(file, **contents)
        self._last_save_time = time.monotonic()

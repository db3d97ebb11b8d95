"""The shared thread pool, parallel iteration, and a limit on BLAS threads.

Numba's own `parallel=True` is not used: one of its threading layers aborts on concurrent callers
and the other kills forked children.
"""

import contextlib
import functools
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from .checks import validate_positive_int
from .resources import count_usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")
_MAX_PENDING_PER_THREAD = 8  # submitted calls whose results have not been yielded


@functools.cache
def get_thread_pool() -> ThreadPoolExecutor:
    """Return the shared pool. It starts a thread only if none is idle, so 1024 is just a cap."""
    return ThreadPoolExecutor(1024, thread_name_prefix="sdss_fast")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=get_thread_pool.cache_clear)  # A child inherits no threads.


def resolve_thread_count(n_threads: int | None) -> int:
    """Return `n_threads`, or else NUMBA_NUM_THREADS (set by joblib), or else the usable cores."""
    if n_threads is None:
        return int(os.environ.get("NUMBA_NUM_THREADS") or count_usable_cores())
    validate_positive_int(n_threads=n_threads)
    return int(n_threads)


def map_parallel(
    function: Callable[[Item], Result], items: Iterable[Item], n_threads: int | None = None
) -> Iterator[Result]:
    """Yield `function(item)` in order, with at most `n_threads` calls running at once."""
    remaining_items = iter(items)
    n_threads = resolve_thread_count(n_threads)
    first_items = list(itertools.islice(remaining_items, 2))
    items = itertools.chain(first_items, remaining_items)
    if n_threads == 1 or len(first_items) < 2:
        yield from map(function, items)
        return
    queue: deque[Future[Result]] = deque()
    for item in items:
        # Later calls may finish first, so that one slow call does not idle the other threads.
        while True:
            running = [future for future in queue if not future.done()]
            if len(running) < n_threads:
                break
            wait(running, return_when=FIRST_COMPLETED)
        queue.append(get_thread_pool().submit(function, item))
        while queue and (queue[0].done() or len(queue) > _MAX_PENDING_PER_THREAD * n_threads):
            yield queue.popleft().result()
    while queue:
        yield queue.popleft().result()


def prefetch_iterator(items: Iterator[Item]) -> Iterator[Item]:
    """Yield `items`, computing the next one on a background thread. No item may be None."""
    future = get_thread_pool().submit(next, items, None)
    while (item := future.result()) is not None:
        future = get_thread_pool().submit(next, items, None)
        yield item


class _BlasThreadLimit(contextlib.ContextDecorator):
    """A reentrant context that limits BLAS to one thread, so it does not compete with the pool.

    The limit is process-wide, so it is lifted only when the last caller exits.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_count = 0

    @functools.cached_property
    def _controller(self) -> Any:
        from threadpoolctl import ThreadpoolController

        return ThreadpoolController().select(user_api="blas")

    def __enter__(self) -> None:
        with self._lock:
            if not self._entry_count:
                self._limiter = self._controller.limit(limits=1)
            self._entry_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if not self._entry_count:
                self._limiter.restore_original_limits()


limit_blas_threads = _BlasThreadLimit()

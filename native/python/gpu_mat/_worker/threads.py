"""The threads of a worker that runs many calls at once."""

import ctypes
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")
_PR_FUTEX_HASH, _SET_SLOTS = 78, 1


class Threads(Executor):
    """Has as many threads as there have been jobs at once.

    One `ThreadPoolExecutor` for all would lose count of its idle threads, and so grow to its limit
    under any steady load.
    """

    def __init__(self, initializer: Callable[[], object], expected: int) -> None:
        # Since Linux 6.17, sleeping threads share a few lists for each core, and to wake one is to
        # search its list. Older kernels have more lists, and refuse this.
        slots = 1 << min(max(expected, 512).bit_length(), 16)
        ctypes.CDLL(None).prctl(_PR_FUTEX_HASH, *map(ctypes.c_ulong, (_SET_SLOTS, slots, 0, 0)))
        self._initializer = initializer
        self._idle: list[ThreadPoolExecutor] = []

    def submit(self, job: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        try:
            thread = self._idle.pop()
        except IndexError:
            thread = ThreadPoolExecutor(1, "gpu_mat", self._initializer)
        future = thread.submit(job, *args, **kwargs)
        future.add_done_callback(lambda _: self._idle.append(thread))
        return future

"""The threads of a worker that runs many calls at once."""

from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Threads(Executor):
    """Has as many threads as there have been jobs at once.

    One `ThreadPoolExecutor` for all would lose count of its idle threads, and so grow to its limit
    under any steady load.
    """

    def __init__(self, initializer: Callable[[], object]) -> None:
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

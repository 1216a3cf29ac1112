"""Lets a pool's script ask whether its caller is still there."""

from collections.abc import Callable
from contextvars import ContextVar

# The worker sets it for each call.
check: ContextVar[Callable[[], bool]] = ContextVar("gpu_mat_cancelled", default=lambda: False)


def cancelled() -> bool:
    """Whether the caller of this pool call has gone, so that its work should stop.

    It follows the call into tasks and `asyncio.to_thread`. Outside a call it is False.
    """
    return check.get()()

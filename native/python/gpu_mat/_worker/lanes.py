"""Follows the CUDA streams of each call, in a worker that has many calls at once.

A call's arguments and result then wait for its own streams, and not for the whole GPU. PyTorch has
no hook for a change of stream, so the functions that make one are wrapped.
"""

import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from gpu_mat import _native

# The call's lane, and whether PyTorch was being followed when the call began.
_lane: ContextVar[tuple[_native.Lane | None, bool]] = ContextVar("lane", default=(None, False))
_is_following = False
are_used = False


def start() -> None:
    global are_used
    are_used = True
    _native.find_lanes_with(_current)


def enter() -> _native.Lane | None:
    """Gives this context a new lane, if the worker uses them."""
    global _is_following
    if not are_used:
        return None
    if not _is_following and (stream := _torch_stream_class()):
        _is_following, cuda = True, sys.modules["torch.cuda"]
        for owner, name in (cuda, "set_stream"), (stream, "__enter__"), (stream, "__exit__"):
            if hasattr(owner, name):
                setattr(owner, name, _followed(getattr(owner, name), cuda))
    _lane.set((lane := _native.Lane(), _is_following))
    return lane


def _torch_stream_class() -> Any:
    """None until the import of `torch.cuda`, perhaps on another thread, has got far enough."""
    cuda: Any = sys.modules.get("torch.cuda")
    return cuda.Stream if hasattr(cuda, "set_stream") else None


def _current() -> _native.Lane | None:
    lane, is_followed = _lane.get()
    # A call that has imported PyTorch itself may have been on any stream.
    return lane if is_followed or "torch" not in sys.modules else None


def _followed(switch: Callable[..., Any], cuda: Any) -> Callable[..., Any]:
    @functools.wraps(switch)
    def followed(*args: Any, **kwargs: Any) -> Any:
        if (lane := _current()) is None or not cuda.is_initialized():
            return switch(*args, **kwargs)
        before = cuda.current_stream()
        result = switch(*args, **kwargs)
        lane.switch(_place(lane, before), _place(lane, cuda.current_stream()))
        return result

    return followed


def _place(lane: _native.Lane, stream: Any) -> tuple[int, int] | None:
    place = stream.device_index, stream.cuda_stream
    # Another library's stream has its address for an id. It may be destroyed at any time.
    if stream.stream_id == stream.cuda_stream:
        lane.expect_work_on(place)
        return None
    return place

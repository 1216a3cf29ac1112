"""Shares CUDA buffers with BEAM nodes and other Python processes on this machine, without copying.

>>> import gpu_mat
>>> handle = gpu_mat.share(b"abc")  # bytes: send them any way you like
>>> with gpu_mat.open(handle) as mat:  # in any process
...     mat.shape, mat.dtype, mat.tobytes()
((3,), 'uint8', b'abc')

Times are in milliseconds, as in the Elixir library, and None means no limit. Every call that
waits releases the GIL, and Ctrl-C interrupts a wait for another process.
"""

import atexit
import importlib
import os
from collections.abc import Iterable
from types import ModuleType
from typing import Any, Literal, SupportsIndex

from gpu_mat import _native, _options, _settings, _values
from gpu_mat._cancellation import cancelled
from gpu_mat._channel import Channel, Subscription
from gpu_mat._error import Error
from gpu_mat._native import Mat

# `open` is left out, so that `import *` does not hide the built-in one.
__all__ = [
    "Channel",
    "Error",
    "Mat",
    "Subscription",
    "cancelled",
    "configure",
    "drain",
    "dumps",
    "empty",
    "for_all",
    "loads",
    "revoke",
    "share",
    "stats",
    "trim",
]

__version__: str = _native.__version__

atexit.register(_native.exiting)
os.register_at_fork(
    before=_native.before_fork,
    after_in_parent=_native.forked_in_parent,
    after_in_child=_native.forked_in_child,
)


def __getattr__(name: str) -> ModuleType:
    """`gpu_mat.torch` is imported at its first use, since it imports PyTorch."""
    if name == "torch":
        return importlib.import_module("gpu_mat.torch")
    raise AttributeError(f"module 'gpu_mat' has no attribute {name!r}")


def open(handle: bytes | bytearray | memoryview, *, timeout: int | None = 5_000) -> Mat:
    """Opens a handle in place: the result of `share`, or of `GpuMat.Handle.to_binary/1`.

    A failed open uses none of the handle's opens. The owner must be on this machine.
    """
    limit = _options.milliseconds(timeout, "timeout")
    return _native.open(_options.data(handle, "a handle"), limit, _settings.socket_dir)


def empty(
    shape: SupportsIndex | Iterable[SupportsIndex],
    dtype: object,
    device: object = None,
    *,
    memory: Literal["default", "vmm"] = "default",
) -> Mat:
    """A dense, writable mat with whatever bytes its memory had before.

    `dtype` is a name such as "float32", or NumPy's, PyTorch's or JAX's type. `device` is "host"
    (or "cpu"), "cuda", "cuda:N", "auto" or a `torch.device`; the default is GPU_MAT_DEVICE, else
    "auto": the first GPU, or the host if there is none. "vmm" memory is certain to outlive this
    process where it is open, and is mapped read-only for readers.

    >>> empty((2, 3), "float32", "host")
    <gpu_mat.Mat float32[2, 3] host write>
    """
    vmm = _options.is_second(memory, "memory", "default", "vmm")
    return _native.empty(_options.shape(shape), _options.dtype(dtype), _options.gpu(device), vmm)


def share(
    array: object,
    *,
    access: Literal["read", "write"] | None = None,
    opens: int | None = 1,
    ttl: int | None = 300_000,
    move: bool = False,
    memory: Literal["default", "vmm"] = "default",
    stream: int | None = None,
    timeout: int | None = 5_000,
) -> bytes:
    """A handle that shows every write queued so far, and keeps the memory until it is used up.

    A `Mat`, or any library's view of one, is shared in place: do not write to it while it has
    readers. Any other array is copied once on its device, and so cannot be shared for writing.

    Some arrays are more than their memory:

    - A flipped array is copied, and so is a PyTorch tensor with the conjugate or negative bit, or a
      lazy one of zeroes. On a GPU that waits for the whole device, and a flipped one must be CuPy's.
    - A masked array raises ValueError if any element is masked. Share its `.filled(value)`.
    - TypeError is for dates and durations, big-endian, structured and text types, an array with a
      `unit` or `units`, and one whose `dtype` differs from the one that it exports.
    - BufferError is for a PyTorch tensor that is sparse, quantised, nested, freed, inside a
      `torch.func` transform, or of a subclass with `__torch_dispatch__`.
    - Any other subclass, such as `torch.nn.Parameter`, goes without its class and attributes.

    access: "read" by default, and never wider than the mat's own.
    opens: how often the handle can be opened.
    ttl: how long the remaining opens last. An opened mat never expires.
    move: hands over write access and releases the mat, which must have no tensor left.
    memory: the kind of memory that an array is copied to, as for `empty`.
    stream: the address of the live CUDA stream that has all pending work on the array.
        Without it, this waits for the whole device.
    timeout: how long to wait for the owner of a mat that this process has opened.
    """
    offer = _options.offer(access, opens, ttl, move, memory, stream, timeout)
    return _native.share(array, offer, _settings.socket_dir)


def dumps(
    value: object,
    *,
    access: Literal["read", "write"] | None = None,
    opens: int | None = 1,
    ttl: int | None = 300_000,
    move: bool = False,
    memory: Literal["default", "vmm"] = "default",
    stream: int | None = None,
    timeout: int | None = 5_000,
) -> bytes:
    """A message for `loads` or `GpuMat.Message.decode/2`, with a handle for each array in `value`.

    `value` is made of None, bools, numbers, NumPy's scalars, str, bytes, lists, tuples, mappings,
    dataclasses, and the arrays of any library. Anything else raises an error that says where it
    is. The options are those of `share`, and apply to every array. If this fails, no handle is
    left and no mat is moved.

    >>> loads(dumps({"size": (640, 480), "scores": empty(3, "float32", "host")}))
    {'size': (640, 480), 'scores': <gpu_mat.Mat float32[3] host read>}
    """
    offer = _options.offer(access, opens, ttl, move, memory, stream, timeout)
    return _native.dumps(value, offer, _settings.socket_dir)


def loads(data: bytes | bytearray | memoryview, *, timeout: int | None = 5_000) -> Any:
    """Reads the result of `dumps` or `GpuMat.Message.encode/2`, and opens each handle as a `Mat`.

    If this fails, it has used none of the handles' opens. Bytes that are not a message, or are
    past its limits, raise an `Error` whose reason is "invalid_message".
    """
    limit = _options.milliseconds(timeout, "timeout")
    return _native.loads_with_mats(_options.data(data, "a message"), limit, _settings.socket_dir)[0]


def for_all(value: object) -> object:
    """Marks a value in a batched function's result as one that every caller gets whole.

    It must not depend on the batch's rows. In any other result or message it is just the value.

    >>> loads(dumps({"version": for_all("v2")}))
    {'version': 'v2'}
    """
    return _values.ForAll(value)


def revoke(handle: bytes | bytearray | memoryview, *, timeout: int | None = 5_000) -> None:
    """Ends the opens that a handle has left. Mats that it has opened go on."""
    _native.revoke(
        _options.data(handle, "a handle"),
        _options.milliseconds(timeout, "timeout"),
        _settings.socket_dir,
    )


def drain(timeout: int | None = None, *, leases: bool = False) -> None:
    """Waits until each of this process's handles is used up, revoked or expired.

    Call it before exiting, since a dead owner's handles cannot be opened. `leases=True` also
    waits until other processes have released what they opened.
    """
    _native.drain(bool(leases), _options.milliseconds(timeout, "timeout"))


def stats() -> dict[str, int]:
    """The counters of `GpuMat.stats/0`: "live_bytes", "handles", "leases" and so on."""
    return dict(_native.stats())


def trim() -> None:
    """Frees the cache of unused blocks."""
    _native.trim()


def configure(
    *, socket_dir: str | os.PathLike[str] | None = None, memory_limit: int | None = None
) -> None:
    """Sets both settings, which mean what they do in `config :gpu_mat`.

    socket_dir: a directory that processes in other containers can see too.
    memory_limit: the most bytes that this process allocates. A forked child starts without one.
    """
    folder = None if socket_dir is None else os.fspath(socket_dir)
    if memory_limit is not None:
        memory_limit = _options.integer(memory_limit, "memory_limit", 0, _options.MAX_SIZE)
    _native.set_memory_limit(memory_limit)
    _settings.socket_dir = folder

"""Checks arguments, with errors that say what was expected and what came."""

import functools
import logging
import operator
import os
import re
from collections.abc import Iterable
from typing import SupportsIndex

from gpu_mat._error import Error
from gpu_mat._native import gpu_count

MAX_COUNT = 2**32 - 1
MAX_SIZE = 2**63 - 1

# ((write, opens, ttl, move), vmm, stream, timeout)
Offer = tuple[tuple[bool, int | None, int | None, bool], bool, int | None, int | None]


def integer(value: object, name: str, least: int, most: int, unit: str = "") -> int:
    if type(value) is int and least <= value <= most:
        return value
    expected = f"expected {name} to be a whole number{unit} from {least} to {most}, got {value!r}"
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(expected)
    if not least <= (number := operator.index(value)) <= most:
        raise ValueError(expected)
    return number


def milliseconds(value: object, name: str) -> int | None:
    return None if value is None else integer(value, name, 0, MAX_COUNT, " of milliseconds")


def is_second(value: object, name: str, first: str, second: str) -> bool:
    if value not in (first, second):
        raise ValueError(f"expected {name} to be {first!r} or {second!r}, got {value!r}")
    return value == second


def offer(
    access: object,
    opens: object,
    ttl: object,
    move: object,
    memory: object,
    stream: int | None,
    timeout: object,
) -> Offer:
    """The options of `share` and `dumps`."""
    write = bool(move) if access is None else is_second(access, "access", "read", "write")
    count = None if opens is None else integer(opens, "opens", 1, MAX_COUNT)
    if move and (write, count) != (True, 1):
        raise ValueError("move=True hands write access to one receiver: leave access and opens out")
    terms = (write, count, milliseconds(ttl, "ttl"), bool(move))
    vmm = is_second(memory, "memory", "default", "vmm")
    return terms, vmm, stream, milliseconds(timeout, "timeout")


def data(value: object, what: str) -> bytes:
    if type(value) is bytes:
        return value
    if not isinstance(value, bytes | bytearray | memoryview):
        raise TypeError(f"expected {what}'s bytes, got {type(value).__name__}")
    return bytes(value)


def shape(value: object) -> list[int]:
    sizes = value if isinstance(value, Iterable) else [value]
    return [integer(size, "each size in shape", 0, MAX_SIZE) for size in sizes]


def dtype(value: object) -> str:
    # NumPy's and JAX's scalar types are classes. Dtypes print as their names.
    name = value.__name__ if isinstance(value, type) else str(value).removeprefix("torch.")
    return "bool" if name == "bool_" else name


def gpu(device: object) -> int | None:
    """The GPU's ordinal, or None for the host."""
    name = (os.environ.get("GPU_MAT_DEVICE") or "auto") if device is None else str(device)
    if name in ("host", "cpu"):
        return None
    if name == "auto":
        return _any_gpu()
    if match := re.fullmatch(r"cuda(?::(\d{1,9}))?", name):
        return int(match[1] or 0)
    source = "GPU_MAT_DEVICE" if device is None else "device"
    raise ValueError(f"expected {source} to be auto, host, cpu, cuda or cuda:N, got {name!r}")


@functools.cache
def _any_gpu() -> int | None:
    try:
        gpu_count()
    except Error as error:
        logging.getLogger("gpu_mat").info("using host shared memory, because %s", error.message)
        return None
    return 0

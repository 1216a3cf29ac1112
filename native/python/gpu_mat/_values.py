"""Tells `dumps` what to send for a value that is not of a built-in type, and checks keys."""

import dataclasses
import math
import numbers
import sys
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class ForAll:
    """The result of `gpu_mat.for_all`."""

    value: object


def plain(value: Any) -> tuple[object, bool]:
    """What to send in the value's place, and whether that is an array."""
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    # A library that another thread is still importing has no arrays yet.
    ndarray: Any = getattr(numpy, "ndarray", ())
    scalar: Any = getattr(numpy, "generic", ())
    tensor: Any = getattr(torch, "Tensor", ())
    if isinstance(value, ndarray):
        return value, True
    if isinstance(value, tensor):
        return value.detach() if value.requires_grad else value, True
    if isinstance(value, scalar):
        return _number(value), False
    if isinstance(value, ForAll):
        return value.value, False
    if (named := fields(value)) is not None:
        return named, False
    if _is_array(value):
        return value, True
    raise TypeError(f"a message has no value of type {type(value).__name__}")


def fields(value: Any) -> dict[Any, Any] | None:
    """What is sent for a mapping or a dataclass. None for any other value."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and not _is_array(value):
        return {it.name: getattr(value, it.name) for it in dataclasses.fields(value)}
    return None


def check_keys(mapping: Mapping[object, object]) -> None:
    """Raises if Elixir would take two keys for one. To it a str is its bytes, and NaN is an atom."""
    seen: dict[object, object] = {}
    for key in mapping:
        if (first := seen.setdefault(_received(key), key)) is not key:
            raise ValueError(f"the keys {first!r:.40} and {key!r:.40} would arrive as one")


def _received(key: Any) -> object:
    if isinstance(key, tuple):
        return tuple(map(_received, key))
    if isinstance(key, str):
        return key.encode()
    return math.nan if isinstance(key, numbers.Real) and math.isnan(key) else key


def _number(scalar: Any) -> object:
    # The item of a date or a duration may be a bare count, which has lost its unit.
    if scalar.dtype.kind in "mM" or not isinstance(item := scalar.item(), int | float):
        raise TypeError(f"a message has no value of type {type(scalar).__name__}")
    return item


def _is_array(value: Any) -> bool:
    if hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__"):
        return True
    try:
        memoryview(value).release()
    except TypeError:
        return False
    return True

"""Turns weights into tensors, and finds the tensors that a module can reach."""

import gc
from collections.abc import Iterator, Mapping
from logging import Logger
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef


def check_weights(weights: object) -> None:
    if not isinstance(weights, Mapping):
        raise TypeError(f"expected weights to map names to mats, got {type(weights).__name__}")


def as_tensor(name: str, value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach()
    if not hasattr(value, "__dlpack__"):
        raise TypeError(f"expected weights[{name!r}] to be a mat, got {type(value).__name__}")
    return torch.from_dlpack(value)


def storage(tensor: torch.Tensor) -> StorageWeakRef | None:
    """Equal for tensors that are views of each other. It does not keep their memory."""
    return StorageWeakRef(tensor.untyped_storage()) if tensor.layout == torch.strided else None


def reachable(root: object) -> Iterator[torch.Tensor]:
    """Looks in attributes, containers and closures, but not in classes or global variables."""
    seen, pending = {id(root)}, [root]
    while pending:
        it = pending.pop()
        if isinstance(it, torch.Tensor):
            yield it
            continue
        for part in _parts(it):
            if id(part) not in seen:
                seen.add(id(part))
                pending.append(part)


def _parts(it: object) -> list[Any]:
    if isinstance(it, FunctionType):
        return [it.__closure__, it.__defaults__, it.__kwdefaults__]
    return [] if isinstance(it, type | ModuleType | Logger) else gc.get_referents(it)

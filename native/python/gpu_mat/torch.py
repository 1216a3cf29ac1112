"""Builds PyTorch modules whose parameters are shared memory. Importing this imports PyTorch."""

import fnmatch
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

__all__ = ["attach"]

_Module = TypeVar("_Module", bound=torch.nn.Module)
_NAMES_SHOWN = 20


@dataclass
class _Slot:
    """One parameter or buffer, and every place that has it: several, if it is tied."""

    tensor: torch.Tensor
    places: list[tuple[torch.nn.Module, str]] = field(default_factory=list)
    # Its names in a checkpoint. A buffer that is not persistent has none.
    names: list[str] = field(default_factory=list)


def attach(
    build: Callable[[], _Module], weights: Mapping[str, Any], *, ignore: Iterable[str] = ()
) -> _Module:
    """Calls `build`, and points the module's parameters and buffers at `weights`, without a copy.

    `build` makes the module with no weights loaded. Each parameter moves to the `meta` device as it
    is registered, so it takes no memory and its initialiser does nothing. Buffers that checkpoints
    leave out, such as masks, are computed as usual and moved to the weights' device.

    `weights` maps the names of `state_dict()` to mats or tensors, whose types and devices the module
    takes. Tied parameters stay tied, and need only one of their names.

    `ignore` has patterns, such as "*.attn.bias", for names in `weights` that the module may lack.

    The module is in eval mode, with gradients off. Do not train it or change its weights in place:
    the memory is read-only, and the write would end this process.

    Raises a ValueError that names the missing, unexpected and misshapen tensors.
    """
    if isinstance(build, torch.nn.Module) or not callable(build):
        raise TypeError("expected a function that builds the module, such as `lambda: Net()`")
    if not isinstance(weights, Mapping):
        raise TypeError(f"expected weights to map names to mats, got {type(weights).__name__}")
    module = _build_empty(build)
    slots = _slots(module)
    known = {name for slot in slots for name in slot.names}
    tensors = {name: _tensor(name, value) for name, value in weights.items() if name in known}
    patterns = [ignore] if isinstance(ignore, str) else list(ignore)
    unexpected = [
        str(name)
        for name in weights
        if name not in known and not any(fnmatch.fnmatchcase(str(name), it) for it in patterns)
    ]
    _refuse([*_faults(slots, tensors), *(("unexpected", name) for name in unexpected)])

    device = next((it.device for it in tensors.values()), None)
    for slot in slots:
        tensor = next((tensors[name] for name in slot.names if name in tensors), None)
        if tensor is None:
            tensor = slot.tensor.to(device)
        if isinstance(slot.tensor, torch.nn.Parameter):
            tensor = torch.nn.Parameter(tensor, requires_grad=False)
        for owner, attribute in slot.places:
            setattr(owner, attribute, tensor)
    module.eval()
    return module


def _build_empty(build: Callable[[], _Module]) -> _Module:
    # Building under `torch.device("meta")` would lose the values of buffers too.
    thread, stand_ins = threading.get_ident(), WeakIdKeyDictionary()

    def to_meta(_module: torch.nn.Module, _name: str, parameter: torch.nn.Parameter) -> Any:
        # The hook is global, and other threads may be building modules of their own.
        if threading.get_ident() != thread or parameter.is_meta:
            return None
        if parameter not in stand_ins:
            empty = torch.nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
            vars(empty).update(vars(parameter))
            stand_ins[parameter] = empty
        return stand_ins[parameter]

    with register_module_parameter_registration_hook(to_meta):
        module = build()
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"expected build() to return a module, got {type(module).__name__}")
    return module


def _slots(module: torch.nn.Module) -> list[_Slot]:
    slots: dict[int, _Slot] = {}
    for path, owner in module.named_modules(remove_duplicate=False):
        for attribute, tensor in [*owner._parameters.items(), *owner._buffers.items()]:
            if tensor is not None:
                slot = slots.setdefault(id(tensor), _Slot(tensor))
                slot.places.append((owner, attribute))
                if attribute not in owner._non_persistent_buffers_set:
                    slot.names.append(f"{path}.{attribute}" if path else attribute)
    return list(slots.values())


def _tensor(name: str, value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach()
    if not hasattr(value, "__dlpack__"):
        raise TypeError(f"expected weights[{name!r}] to be a mat, got {type(value).__name__}")
    return torch.from_dlpack(value)


def _faults(slots: list[_Slot], tensors: dict[str, torch.Tensor]) -> Iterator[tuple[str, str]]:
    for slot in slots:
        given = [name for name in slot.names if name in tensors]
        owner, attribute = slot.places[0]
        if not slot.names and slot.tensor.is_meta:
            kind = "buffers with no value, computed from parameters or on the meta device"
            yield kind, f"{type(owner).__name__}.{attribute}"
        # Older checkpoints lack this counter, and `load_state_dict` lets that pass too.
        elif (
            slot.names and not given and (attribute != "num_batches_tracked" or slot.tensor.is_meta)
        ):
            yield "missing", " or ".join(slot.names)
        for name in given:
            found, wanted = tuple(tensors[name].shape), tuple(slot.tensor.shape)
            if found != wanted:
                yield "misshapen", f"{name} is {found} and not {wanted}"
            elif name != given[0] and not _equal(tensors[name], tensors[given[0]]):
                yield "tied in the module, but not equal", f"{given[0]} and {name}"


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Compares bytes, so that a NaN equals itself."""
    x, y = (it.contiguous().view(-1).view(torch.uint8) for it in (a, b.to(a.device)))
    return a.dtype == b.dtype and bool(torch.equal(x, y))


def _refuse(faults: list[tuple[str, str]]) -> None:
    lines = []
    for kind in dict.fromkeys(kind for kind, _ in faults):
        names = [name for other, name in faults if other == kind]
        more = f", and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        advice = " (leave them out with ignore=[pattern])" if kind == "unexpected" else ""
        lines.append(f"  {kind}: {', '.join(names[:_NAMES_SHOWN])}{more}{advice}")
    if lines:
        raise ValueError("\n".join(["the weights do not fit the module:", *lines]))

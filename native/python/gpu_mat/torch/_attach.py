"""Points the parameters of any module at shared weights."""

import fnmatch
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ._pretrained import models_in, needing_f32, restore_generation
from ._tensors import as_tensor, check_weights, reachable, storage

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
    leave out, such as masks, are computed as usual and moved to the weights' device. If the
    constructor needs real parameters, to run a layer or to keep a view of one, `build` is called a
    second time with them. Such a view then shows the weights, as after `load_state_dict`.

    `weights` maps the names of `state_dict()` to mats or tensors, whose types and devices the module
    takes. Tied parameters stay tied, and need only one of their names.

    `ignore` has patterns, such as "*.attn.bias", for names in `weights` that the module may lack.

    The module is in eval mode, with gradients off. Do not train it or change its weights in place:
    the memory is read-only, and the write would end this process.

    Raises a ValueError that names the missing, unexpected and misshapen tensors.
    """
    if isinstance(build, torch.nn.Module) or not callable(build):
        raise TypeError("expected a function that builds the module, such as `lambda: Net()`")
    check_weights(weights)
    patterns = [ignore] if isinstance(ignore, str) else list(ignore)
    replaced: set[Any] = set()
    try:
        module = _build_empty(build, replaced)
    except RuntimeError:
        pass
    else:
        _point(module, weights, patterns)
        if not any(it.is_meta or storage(it) in replaced for it in reachable(module)):
            return module
    with torch.no_grad():
        module = build()
    _point(module, weights, patterns)
    if any(it.is_meta for it in reachable(module)):
        raise ValueError("the module keeps a tensor on the meta device that is not a parameter")
    return module


class _SeemingReal(TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    """Gives the CPU as the device of an empty parameter, since buffers are made on that device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.device) and args and getattr(args[0], "is_meta", False):
            return torch.device("cpu")
        return result


def _build_empty(build: Callable[[], _Module], replaced: set[Any]) -> _Module:
    """Adds to `replaced` the storage of each parameter that an empty one stands in for."""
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
            replaced.add(storage(parameter))
        return stand_ins[parameter]

    with register_module_parameter_registration_hook(to_meta), _SeemingReal():
        return build()


def _point(module: torch.nn.Module, weights: Mapping[str, Any], ignore: list[str]) -> None:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"expected build() to return a module, got {type(module).__name__}")
    slots = _slots(module)
    known = {name for slot in slots for name in slot.names}
    tensors = {name: as_tensor(name, value) for name, value in weights.items() if name in known}
    unexpected = [
        ("unexpected", str(name))
        for name in weights
        if name not in known and not any(fnmatch.fnmatchcase(str(name), it) for it in ignore)
    ]
    halves = [("kept in f32 by Transformers", name) for name in needing_f32(module, tensors)]
    _refuse([*_faults(slots, tensors), *unexpected, *halves], bool(models_in(module)))

    views: dict[Any, list[torch.Tensor]] = {}
    loaded = {id(slot.tensor) for slot in slots if slot.names}
    for it in reachable(module):
        if id(it) not in loaded and not it.is_meta and it.numel():
            views.setdefault(storage(it), []).append(it)
    device = next((it.device for it in tensors.values()), None)
    # Buffers that checkpoints leave out come last, since one may be a view of a weight.
    for slot in sorted(slots, key=lambda it: not it.names):
        tensor = next((tensors[name] for name in slot.names if name in tensors), None)
        if tensor is None:
            tensor = slot.tensor.to(device)
        elif not slot.tensor.is_meta:
            for view in views.get(storage(slot.tensor), []):
                view.data = _same_view(view, slot, tensor)
            # Whatever else has this very tensor gets the weights too.
            slot.tensor.requires_grad_(False).data = tensor
        if isinstance(slot.tensor, torch.nn.Parameter):
            tensor = torch.nn.Parameter(tensor, requires_grad=False)
        for owner, attribute in slot.places:
            setattr(owner, attribute, tensor)
    restore_generation(module)
    module.eval()


def _same_view(view: torch.Tensor, slot: _Slot, weight: torch.Tensor) -> torch.Tensor:
    base = slot.tensor
    is_whole = base.nbytes == base.untyped_storage().nbytes()
    if not (is_whole and base.stride() == weight.stride() and view.dtype == base.dtype):
        raise ValueError(f"the module keeps a view of {slot.names[0]} that its weight cannot give")
    start = int(weight.storage_offset() + view.storage_offset())
    return weight.as_strided(view.shape, view.stride(), start)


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


def _refuse(faults: list[tuple[str, str]], has_transformers: bool) -> None:
    lines = []
    for kind in dict.fromkeys(kind for kind, _ in faults):
        names = [name for other, name in faults if other == kind]
        more = f", and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        advice = " (leave them out with ignore=[pattern])" if kind == "unexpected" else ""
        lines.append(f"  {kind}: {', '.join(names[:_NAMES_SHOWN])}{more}{advice}")
    if lines and has_transformers:
        lines.append("Load a model of Transformers with gpu_mat.torch.from_pretrained.")
    if lines:
        raise ValueError("\n".join(["the weights do not fit the module:", *lines]))

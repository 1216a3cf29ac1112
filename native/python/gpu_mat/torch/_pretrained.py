"""Loads a model of Transformers on shared weights, by that library's own loading."""

import copy
import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ._tensors import as_tensor, check_weights, storage

_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")
_HALVES = {
    "_keep_in_fp32_modules": [torch.float16],
    "_keep_in_fp32_modules_strict": [torch.float16, torch.bfloat16],
}


class _Resident(torch.Tensor):  # type: ignore[misc, unused-ignore]
    """Stays on its device when Transformers moves it to the CPU.

    A `device_map` would keep it there too, but first reserves as much memory as the model has.
    """

    def to(self, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        return self.as_subclass(torch.Tensor).to(*args, **kwargs)


def from_pretrained(
    kind: Any, folder: str | os.PathLike[str], weights: Mapping[str, Any], **options: Any
) -> Any:
    """Gives what `kind.from_pretrained(folder, **options)` gives, with `weights` as its memory.

    `kind` is a model class of Transformers, or an Auto class. `folder` has the model's configuration,
    and may be a name on the hub. `weights` maps the checkpoint's names to mats or tensors. The model
    is on their device, in eval mode, with gradients off.

    A parameter that Transformers casts or fuses as it loads is a copy, which this process alone has.
    One log line counts those. The others are read-only, and a write to one would end this process.
    """
    if not isinstance(kind, type) or not hasattr(kind, "from_pretrained"):
        raise TypeError(f"expected a class of Transformers, such as AutoModel, got {kind!r}")
    check_weights(weights)
    tensors = {name: as_tensor(name, value) for name, value in weights.items()}
    devices = {it.device for it in tensors.values()}
    if len(devices) != 1 or "device_map" in options:
        raise ValueError("expected weights that are on one device, and no device_map")
    hub = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
    kind, config, options = _resolve(kind, options.pop("config", folder), hub, options)
    state = {name: it.as_subclass(_Resident) for name, it in tensors.items()}
    loaded = kind.from_pretrained(None, config=config, state_dict=state, **options)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    model.name_or_path = model.config.name_or_path = os.fspath(folder)
    if model.can_generate() and options.get("generation_config") is None:
        model.generation_config = _generation_config(model, folder, hub)
    # Buffers that the checkpoint leaves out were made on the CPU.
    model.requires_grad_(False).to(*devices)
    _log_copies(model, _share_again(model, tensors))
    return loaded


def _resolve(
    kind: Any, config: Any, hub: dict[str, Any], options: dict[str, Any]
) -> tuple[Any, Any, dict[str, Any]]:
    """The model's own class, its configuration, and the options that this has not taken."""
    from transformers import AutoConfig, PreTrainedConfig

    trust = {it: options[it] for it in ["trust_remote_code"] if it in options}
    if not isinstance(config, PreTrainedConfig):
        dtype = {it: options.pop(it) for it in ("dtype", "torch_dtype") if it in options}
        reader = getattr(kind, "config_class", None) or AutoConfig
        config, rest = reader.from_pretrained(config, return_unused_kwargs=True, **hub, **options)
        options = {name: it for name, it in rest.items() if name in options} | dtype | trust
    if hasattr(kind, "from_config"):
        # An Auto class cannot load without a folder, so it only picks the class.
        with torch.device("meta"):
            kind = type(kind.from_config(copy.deepcopy(config), **trust))
        if kind.config_class is config.sub_configs.get("text_config"):
            config = config.get_text_config()
    return kind, config, options


def _generation_config(model: Any, folder: Any, hub: dict[str, Any]) -> Any:
    from transformers import GenerationConfig

    try:
        saved = GenerationConfig.from_pretrained(folder, **hub)
    except OSError:
        saved = GenerationConfig.from_pretrained(
            folder, "config.json", _from_model_config=True, **hub
        )
    return type(model.generation_config).from_dict(saved.to_dict())


def _share_again(model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, int]:
    """Undoes copies that changed nothing, as of a tied bias. Gives the sizes of the others."""
    shared, copied = {storage(it) for it in tensors.values()}, {}
    for name, it in model.named_parameters():
        if storage(it) not in shared:
            weight = tensors.get(name)
            if weight is not None and weight.dtype == it.dtype and torch.equal(weight, it):
                it.data = weight
            else:
                copied[name] = it.nbytes
    return copied


def _log_copies(model: Any, copied: dict[str, int]) -> None:
    if copied:
        logging.getLogger("gpu_mat").warning(
            "%d of the %d parameters of %s (%.1f MiB, such as %s) were copied and are not shared: "
            "Transformers casts, fuses or initialises them as it loads",
            *(len(copied), len(list(model.parameters())), type(model).__name__),
            *(sum(copied.values()) / 2**20, next(iter(copied))),
        )


def models_in(module: torch.nn.Module) -> list[Any]:
    """The parts of a module that are models of Transformers."""
    return [it for it in module.modules() if hasattr(type(it), "can_generate")]


def needing_f32(module: torch.nn.Module, tensors: dict[str, torch.Tensor]) -> Iterator[str]:
    """The names of the tensors that Transformers would cast to f32, lest they overflow."""
    for attribute, halves in _HALVES.items():
        kept = {part for it in models_in(module) for part in getattr(it, attribute, None) or ()}
        for name, tensor in tensors.items():
            if tensor.dtype in halves and any(f".{part}." in f".{name}." for part in kept):
                yield name


def restore_generation(module: torch.nn.Module) -> None:
    """Reads the settings for `generate` that a model built from a saved configuration lacks."""
    for model in models_in(module):
        if model.can_generate() and model.config.name_or_path:
            built = model.generation_config
            plain = type(built).from_model_config(model.config).to_dict()
            try:
                model.generation_config = _generation_config(model, model.config.name_or_path, {})
            except OSError as error:
                raise ValueError(
                    f"cannot read the generation config of {model.config.name_or_path}: "
                    "load this model with gpu_mat.torch.from_pretrained"
                ) from error
            for name, value in built.to_dict().items():
                if value != plain.get(name):
                    setattr(model.generation_config, name, getattr(built, name))

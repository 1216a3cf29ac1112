"""The Python half of bin/classify: the script of its pool."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import timm
import torch

import gpu_mat

DEFAULT_MODEL = "hf-hub:timm/resnet18.a1_in1k"

net: Any
label: Callable[[int], str]


def setup(folder: str | bytes | None) -> None:
    global net, label
    # timm parses a model's name as a URL, which would cut a folder's path at a ? or a #.
    with contextlib.chdir(folder or "."):
        net = timm.create_model("local-dir:." if folder else DEFAULT_MODEL, pretrained=True)
    net.eval().to(os.environ["GPU_MAT_DEVICE"].replace("host", "cpu"))
    if names := net.pretrained_cfg.get("label_names"):
        label = timm.data.CustomDatasetInfo(names).index_to_label_name
    elif subset := timm.data.infer_imagenet_subset(net):
        label = timm.data.ImageNetInfo(subset).index_to_description
    else:
        label = "class {}".format


def input_config() -> dict[str, Any]:
    """How the model's pictures must be resized and normalised."""
    config: dict[str, Any] = timm.data.resolve_model_data_config(net)
    return config | {key: tuple(config[key]) for key in ("input_size", "mean", "std")}


def top_five(pixels: gpu_mat.Mat) -> list[list[tuple[str, float]]]:
    """For each picture, its labels and their probabilities."""
    with torch.inference_mode():
        probabilities = net(torch.from_dlpack(pixels)).softmax(1)
    best = probabilities.topk(min(5, probabilities.shape[1]))
    return [
        list(zip(map(label, indices), values, strict=True))
        for indices, values in zip(best.indices.tolist(), best.values.tolist(), strict=True)
    ]

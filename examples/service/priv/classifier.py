"""The script of the service's pool: a timm model that was trained on ImageNet."""

import json
from collections.abc import Callable
from typing import Any

import timm
import torch

import gpu_mat

net: Any
label: Callable[[int], str]


def setup(init: dict[str, Any]) -> None:
    global net, label
    config = json.loads(init["config"])
    check_input(config["pretrained_cfg"], init["recipe"])
    net = gpu_mat.torch.attach(
        lambda: timm.create_model(config["architecture"], num_classes=config["num_classes"]),
        init["weights"],
    )
    subset = timm.data.infer_imagenet_subset(config)
    if subset is None:
        raise ValueError(f"the model's {config['num_classes']} classes are not ImageNet's")
    label = timm.data.ImageNetInfo(subset).index_to_description


def check_input(wanted: dict[str, Any], recipe: dict[str, Any]) -> None:
    """Refuses a model that would give wrong answers for the pixels that Elixir prepares."""
    given = {"input_size": [3, *recipe["size"]], "mean": recipe["mean"], "std": recipe["std"]}
    for key, value in given.items():
        if wanted[key] != value:
            raise ValueError(f"the model's {key} is {wanted[key]}, but the service gives {value}")


def top_five(pixels: gpu_mat.Mat) -> list[list[dict[str, str | float]]]:
    """For each picture, its labels and their probabilities."""
    with torch.inference_mode():
        best = net(torch.from_dlpack(pixels)).softmax(1).topk(5)
    return [
        [{"label": label(index), "probability": value} for index, value in zip(*row, strict=True)]
        for row in zip(best.indices.tolist(), best.values.tolist(), strict=True)
    ]

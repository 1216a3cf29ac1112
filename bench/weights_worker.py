"""The worker of weights.exs. It gets its weights from the node, or else loads the file itself."""

import os
import time
from typing import Any

import safetensors.torch
import torch

import gpu_mat

DEVICE = "cpu" if os.environ["GPU_MAT_DEVICE"] == "host" else "cuda"
weights: dict[str, torch.Tensor] = {}


def setup(init: dict[str, Any]) -> None:
    if "weights" in init:
        mats = init["weights"]

        def build() -> torch.nn.Module:
            empty = {name: torch.nn.Parameter(torch.empty(it.shape)) for name, it in mats.items()}
            return torch.nn.ParameterDict(empty)

        weights.update(gpu_mat.torch.attach(build, mats).state_dict())
    else:
        load_file(init["path"])
    # Touches every tensor, and loads the kernels.
    for name in weights:
        answer(name)


def answer(name: str) -> tuple[int, int]:
    return os.getpid(), int(weights[name].view(torch.int64).sum())


def load_file(path: str) -> float:
    """Gives the microseconds that it took."""
    weights.clear()
    torch.cuda.empty_cache()
    start = time.perf_counter()
    weights.update(safetensors.torch.load_file(path, device=DEVICE))
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6


def open_all(message: bytes) -> float:
    """Gives the microseconds from the message to tensors, which must equal the library's."""
    start = time.perf_counter()
    opened = {name: torch.from_dlpack(mat) for name, mat in gpu_mat.loads(message).items()}
    took = (time.perf_counter() - start) * 1e6
    assert opened.keys() == weights.keys()
    for name, tensor in opened.items():
        assert tensor.dtype == weights[name].dtype
        assert torch.equal(tensor.view(torch.int64), weights[name].view(torch.int64))
    return took

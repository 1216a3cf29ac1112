"""The script that `GpuMat.doctor` gives a pool, to check its interpreter."""

import importlib.util
import platform
import sys

import gpu_mat


def interpreter() -> tuple[str, str, str | None, str]:
    # An installed package may be from before it had a version.
    version = getattr(gpu_mat, "__version__", None)
    return platform.python_version(), sys.executable, version, gpu_mat.__path__[0]


def read(mat: gpu_mat.Mat) -> bytes:
    return mat.tobytes()


def pytorch(on_gpu: bool) -> tuple[str, bool] | None:
    """PyTorch's version and whether it can use the worker's device, or None if it is absent."""
    if importlib.util.find_spec("torch") is None:
        return None
    import torch

    return str(torch.__version__), not on_gpu or torch.cuda.is_available()


def invert(mat: gpu_mat.Mat) -> object:
    import torch

    return 255 - torch.from_dlpack(mat)

"""The script of a `GpuMat.Video` pool. Each stream has a thread that reads, decodes and copies."""

import importlib.util
import sys
from collections.abc import AsyncIterator
from typing import Any


def setup(_init: None) -> None:
    if not all(map(importlib.util.find_spec, ["av", "numpy"])):
        raise ImportError(
            f"video needs PyAV and NumPy: run `{sys.executable} -m pip install av numpy`, "
            "and add PyNvVideoCodec to decode on an NVIDIA GPU"
        )
    importlib.import_module("gpu_mat._video.stream")


def frames(source: bytes, **options: Any) -> AsyncIterator[object]:
    from gpu_mat._video.stream import Stream

    return Stream(source, **options).items()

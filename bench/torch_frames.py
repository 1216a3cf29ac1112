"""The peer of frames.exs.

Prints the microseconds of a queued call and of a lone one, and the most levels by which the result
differs from GpuMat's.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from torch.nn.functional import interpolate
from torch_timing import samples
from torchvision.ops import roi_align

DEVICE, FOLDER, QUEUED, RUNS = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])


def per_channel(*values: float) -> torch.Tensor:
    return torch.tensor(values, device=DEVICE).view(1, 3, 1, 1)


STD = per_channel(0.229, 0.224, 0.225)
SCALE, SHIFT = 1 / (255 * STD), -per_channel(0.485, 0.456, 0.406) / STD
# BT.709 with limited range.
LUMA = 255 / 219
FROM_U, FROM_V = per_channel(0, -0.213249, 2.112402), per_channel(1.792741, -0.532909, 0)
BIAS = -16 * LUMA - 128 * (FROM_U + FROM_V)


def read(name: str, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    data = bytearray((FOLDER / name).read_bytes())
    return torch.frombuffer(data, dtype=dtype).view(shape).to(DEVICE)


def measure(call: Callable[[], object]) -> list[float]:
    def repeat() -> None:
        for _ in range(QUEUED):
            call()

    return [median(samples(RUNS + 1, repeat)[1:]) / QUEUED, median(samples(RUNS + 1, call)[1:])]


def levels(difference: torch.Tensor) -> str:
    return f"{float((difference / SCALE).abs().max()):.3f}"


def colors(uv: torch.Tensor) -> torch.Tensor:
    """What each chroma sample adds to red, green and blue."""
    return torch.addcmul(BIAS, uv[:, :1], FROM_U).addcmul_(uv[:, 1:], FROM_V)


def frames() -> None:
    nv12 = read("nv12", torch.uint8, 1, 1620, 1920).repeat(32, 1, 1)
    y, uv = nv12[:, None, :1080], nv12[:, 1080:].unflatten(2, (960, 2)).permute(0, 3, 1, 2)
    batch = torch.empty((32, 3, 640, 640), device=DEVICE)
    rgb = torch.empty((32, 3, 1080, 1920), device=DEVICE)
    blocks, luma = (it.view(32, -1, 540, 2, 960, 2) for it in (rgb, y))

    def convert_first() -> None:
        # Broadcasting gives each chroma sample to its four pixels without a copy.
        torch.add(colors(uv)[:, :, :, None, :, None], luma, alpha=LUMA, out=blocks)
        resized = interpolate(rgb.clamp_(0, 255), (640, 640), mode="bilinear")
        torch.addcmul(SHIFT, resized, SCALE, out=batch)

    def resize_first() -> None:
        planes = (it.to(torch.float32, memory_format=torch.contiguous_format) for it in (y, uv))
        small_y, small_uv = (interpolate(it, (640, 640), mode="bilinear") for it in planes)
        mixed = colors(small_uv).add_(small_y, alpha=LUMA).clamp_(0, 255)
        torch.addcmul(SHIFT, mixed, SCALE, out=batch)

    ours = read("last", torch.float32, 1, 3, 640, 640)
    print("frames", *measure(convert_first), levels(batch[-1:] - ours))
    print("shortcut", *measure(resize_first), levels(batch[-1:] - ours))


def boxes() -> None:
    picture = read("rgb", torch.uint8, 1, 1080, 1920, 3).permute(0, 3, 1, 2)
    # The boxes are on the device already, each behind the index of its picture.
    rois = torch.nn.functional.pad(read("boxes", torch.float32, 100, 4), (1, 0))
    batch = torch.empty((100, 3, 224, 224), device=DEVICE)

    def crop() -> None:
        floats = picture.to(torch.float32, memory_format=torch.contiguous_format)
        # One sample a pixel is the fastest setting, and is a bilinear resize.
        crops = roi_align(floats, rois, (224, 224), sampling_ratio=1, aligned=True)
        torch.addcmul(SHIFT, crops, SCALE, out=batch)

    times, ours = measure(crop), read("crops", torch.float32, 100, 3, 224, 224)
    # At the rim of an enlarged box, roi_align mixes in pixels from outside it.
    print("crops", *times, levels((batch - ours)[..., 3:-3, 3:-3]))


if __name__ == "__main__":
    frames()
    boxes()

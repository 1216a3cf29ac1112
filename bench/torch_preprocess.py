"""The peer of kernels.exs. Prints microseconds a batch, in the faster of two memory formats."""

import sys
from statistics import median

import torch
from torch.nn.functional import interpolate
from torch_timing import samples


def measure(frames: torch.Tensor, form: torch.memory_format, antialias: bool, queued: int) -> float:
    scale = torch.full((1, 3, 1, 1), 4 / 255, device=frames.device)
    shift = torch.full((1, 3, 1, 1), -2.0, device=frames.device)
    batch = torch.empty((len(frames), 3, 640, 640), device=frames.device)

    def preprocess() -> None:
        for _ in range(queued):
            floats = frames.permute(0, 3, 1, 2).to(torch.float32, memory_format=form)
            resized = interpolate(floats, (640, 640), mode="bilinear", antialias=antialias)
            torch.addcmul(shift, resized, scale, out=batch)

    times = samples(8, preprocess)[1:]
    assert abs(batch[0].mean() - (frames[0].float().mean() * 4 / 255 - 2)) < 0.01
    return median(times) / queued


def measure_unlike(frames: torch.Tensor, form: torch.memory_format, antialias: bool) -> float:
    """With the sizes of kernels.exs, no two alike, so that each picture needs calls of its own."""
    scale = torch.full((1, 3, 1, 1), 4 / 255, device=frames.device)
    shift = torch.full((1, 3, 1, 1), -2.0, device=frames.device)
    batch = torch.empty((len(frames), 3, 640, 640), device=frames.device)
    views = [
        frames[n % 32, None, : 1080 - n % 61, : 1920 - n % 67].permute(0, 3, 1, 2)
        for n in range(16 * 32)
    ]
    pictures, places = iter(views), batch.split(1)

    def preprocess() -> None:
        for place in places:
            floats = next(pictures).to(torch.float32, memory_format=form)
            resized = interpolate(floats, (640, 640), mode="bilinear", antialias=antialias)
            torch.addcmul(shift, resized, scale, out=place)

    times = samples(16, preprocess)[1:]
    assert abs(batch[-1].mean() - (views[-1].float().mean() * 4 / 255 - 2)) < 0.01
    return median(times)


def main() -> None:
    device, counts = sys.argv[1], [int(count) for count in sys.argv[2:]]
    frames = torch.randint(256, (32, 1080, 1920, 3), dtype=torch.uint8, device=device)
    forms = torch.contiguous_format, torch.channels_last
    for name, antialias in ("linear", False), ("pillow_bilinear", True):
        alike = [min(measure(frames, form, antialias, n) for form in forms) for n in counts]
        print(name, *alike, min(measure_unlike(frames, form, antialias) for form in forms))


if __name__ == "__main__":
    main()

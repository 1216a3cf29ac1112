"""The model of serving.exs and, run as a program, its peer: the same job in one Python process.

    torch_serving.py DEVICE PHOTOS OUT

makes three sets of 32 pictures in OUT, and prints for each the pictures a second at the best number
of threads, and the first scores of its first picture.
"""

import os
import shutil
import sys
import threading
import time
from pathlib import Path
from typing import Any

import torch
import torchvision
from torchvision.io import ImageReadMode, decode_jpeg, read_file
from torchvision.transforms import v2

BATCH = 32
state: dict[str, Any] = {}


def load(device: str) -> torch.nn.Module:
    """The weights are random, and the same in every process."""
    torch.manual_seed(0)
    net: torch.nn.Module = torchvision.models.resnet18()
    return net.eval().to(device).requires_grad_(False)


def setup(_init: None) -> None:
    device = os.environ["GPU_MAT_DEVICE"].replace("host", "cpu")
    state["net"] = net = load(device)
    # cuDNN plans each batch size when it first sees it.
    for size in range(1, BATCH + 1) if device != "cpu" else []:
        net(torch.zeros(size, 3, 224, 224, device=device))


def predict(pixels: Any) -> torch.Tensor:
    scores: torch.Tensor = state["net"](torch.from_dlpack(pixels))
    return scores


def make_sets(photos: Path, out: Path) -> None:
    from PIL import Image

    files = sorted(photos.glob("*.jpg"))
    first = Image.open(max(files, key=lambda it: it.stat().st_size)).convert("RGB")
    for name in ("small", "1080p", "mixed"):
        (out / name).mkdir()
    for index in range(BATCH):
        turned = first.rotate(11 * index)
        turned.resize((500, 375)).save(out / f"small/{index:02}.jpg", quality=90)
        turned.resize((1920, 1080)).save(out / f"1080p/{index:02}.jpg", quality=90)
        shutil.copy(files[index % len(files)], out / f"mixed/{index:02}.jpg")


def measure(net: torch.nn.Module, device: str, folder: Path) -> None:
    crop = v2.Compose([v2.Resize(256), v2.CenterCrop(224)])
    mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    normalise = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(mean, std)])
    jpegs = [read_file(str(it)) for it in sorted(folder.glob("*.jpg"))]

    def score() -> torch.Tensor:
        pictures = decode_jpeg(jpegs, ImageReadMode.RGB, device=device)
        scores: torch.Tensor = net(normalise(torch.stack([crop(it) for it in pictures])))
        return scores.cpu()

    def loop(rounds: int) -> None:
        with torch.cuda.stream(torch.cuda.Stream() if device != "cpu" else None):
            for _ in range(rounds):
                score()

    def rate(count: int, rounds: int) -> float:
        threads = [threading.Thread(target=loop, args=(rounds,)) for _ in range(count)]
        start = time.perf_counter()
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return BATCH * rounds * count / (time.perf_counter() - start)

    rounds = 1 if device == "cpu" else 20
    print(folder.name, max(max(rate(count, 2), rate(count, rounds)) for count in (1, 2, 3)))
    print(f"{folder.name}_scores", *(f"{it:f}" for it in score()[0, :50].tolist()))


if __name__ == "__main__":
    make_sets(Path(sys.argv[2]), Path(sys.argv[3]))
    model = load(sys.argv[1])
    for subfolder in sorted(Path(sys.argv[3]).iterdir()):
        measure(model, sys.argv[1], subfolder)

"""The peer of jpeg.exs. It prints microseconds for the 64 pictures of each set in a folder."""

import random
import sys
from functools import partial
from pathlib import Path

from torch_timing import samples
from torchvision.io import ImageReadMode, decode_jpeg, read_file


def measure(device: str, folder: Path) -> None:
    jpegs = [read_file(str(path)) for path in sorted(folder.iterdir())]
    decode = partial(decode_jpeg, mode=ImageReadMode.RGB, device=device)
    reference = decode_jpeg(jpegs[-1], ImageReadMode.RGB).float()
    assert (decode(jpegs)[-1].cpu() - reference).abs().mean() < 3
    print(f"batch{folder.name}", *samples(11, lambda: decode(random.sample(jpegs, len(jpegs)))))
    print(f"loop{folder.name}", *samples(4, lambda: [decode(jpeg).shape for jpeg in jpegs]))


if __name__ == "__main__":
    for path in Path(sys.argv[2]).iterdir():
        measure(sys.argv[1], path)

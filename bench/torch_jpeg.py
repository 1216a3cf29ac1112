"""The peer of jpeg.exs. It writes the pictures for both, and prints microseconds for 64 of them."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from PIL import Image, ImageOps
from torch_timing import samples
from torchvision.io import ImageReadMode, decode_jpeg, read_file

COUNT = 64
# Thumbnails, pictures from the web, screens and cameras, and how many of 64 have each size.
SIZES = {
    (160, 120): 6,
    (320, 240): 6,
    (500, 375): 12,
    (640, 480): 10,
    (1024, 768): 10,
    (1280, 720): 6,
    (1920, 1080): 8,
    (2592, 1944): 3,
    (4032, 3024): 3,
}
SAMPLINGS = {"4:2:0": 40, "4:2:2": 8, "4:4:4": 12, "grey": 4}
ORIENTATION = 0x112


def crop(photos: list[Image.Image], size: tuple[int, int], index: int) -> Image.Image:
    photo, chance = photos[index % len(photos)], random.Random(index)
    centre = (chance.random(), chance.random())
    return ImageOps.fit(photo, size, bleed=chance.random() / 10, centering=centre)


def write_alike(photos: list[Image.Image], folder: Path, index: int) -> None:
    height, width = map(int, folder.name.split("x"))
    crop(photos, (width, height), index).save(folder / f"{index}.jpg", quality=90)


def write_mixed(photos: list[Image.Image], folder: Path, index: int) -> None:
    """A quarter are portraits, an eighth are stored turned, and a tenth are progressive."""
    chance = random.Random(index)
    width, height = [size for size, count in SIZES.items() for _ in range(count)][index]
    [sampling] = chance.choices(list(SAMPLINGS), list(SAMPLINGS.values()))
    picture = crop(photos, (height, width) if index % 4 == 1 else (width, height), index)
    exif = Image.Exif()
    exif[ORIENTATION] = 6 if index % 8 == 7 else 1
    picture.convert("L" if sampling == "grey" else "RGB").save(
        folder / f"{index}.jpg",
        quality=chance.choice([75, 85, 90, 95]),
        subsampling=0 if sampling == "grey" else sampling,
        progressive=folder.name == "mixed" and index % 10 == 9,
        optimize=index % 3 == 0,
        exif=exif,
    )


def measure(device: str, folder: Path) -> None:
    jpegs = [read_file(str(path)) for path in sorted(folder.iterdir())]
    decode = partial(decode_jpeg, mode=ImageReadMode.RGB, device=device)
    reference = decode_jpeg(jpegs[-1], ImageReadMode.RGB).float()
    assert (decode(jpegs)[-1].cpu() - reference).abs().mean() < 3
    print(f"batch{folder.name}", *samples(21, lambda: decode(random.sample(jpegs, COUNT))))
    print(f"loop{folder.name}", *samples(6, lambda: [decode(jpeg).shape for jpeg in jpegs]))


def main() -> None:
    device, source, target, *sets = sys.argv[1:]
    opened = (Image.open(path) for path in sorted(Path(source).glob("*.jpg")))
    photos = [photo.convert("RGB") for photo in opened if min(photo.size) >= 360]
    for name in sets:
        (folder := Path(target, name)).mkdir(parents=True)
        write = write_alike if name[0].isdigit() else write_mixed
        with ThreadPoolExecutor() as pool:
            list(pool.map(partial(write, photos, folder), range(COUNT)))
        measure(device, folder)


if __name__ == "__main__":
    main()

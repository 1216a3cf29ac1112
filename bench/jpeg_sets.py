"""Writes the sets of 64 JPEGs that the benchmarks decode: jpeg_sets.py DEVICE PHOTOS FOLDER SET..."""

import random
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

COUNT = 64
# From thumbnails to a phone's 12 megapixels.
SIZES = [(160, 120), (500, 375), (640, 480), (800, 600), (1024, 768), (1280, 720), (1920, 1080)]
PHONE = 4032, 3024
ORIENTATION = 0x112


def tiled(photo: Image.Image, size: tuple[int, int], chance: random.Random) -> Image.Image:
    """An enlarged photograph would have too little detail."""
    canvas, tile = Image.new("RGB", size), photo.rotate(chance.uniform(-4, 4))
    for x in range(-chance.randrange(tile.width // 2), size[0], tile.width):
        for y in range(-chance.randrange(tile.height // 4), size[1], tile.height):
            canvas.paste(tile, (x, y))
    return canvas


def with_grain(picture: Image.Image, index: int) -> Image.Image:
    """A sensor's noise, which is what makes a phone's files large."""
    shape = picture.height, picture.width, 1
    grain = np.random.default_rng(index).integers(-12, 13, shape, np.int16)
    return Image.fromarray((np.asarray(picture) + grain).clip(0, 255).astype(np.uint8))


def write(paths: list[Path], photos: list[Image.Image], folder: Path, index: int) -> None:
    file, chance = folder / f"{index:02}.jpg", random.Random(index)
    largest = max(photos, key=lambda it: it.width * it.height)
    match folder.name:
        case "small":
            photo = ImageOps.fit(photos[index % len(photos)].rotate(index), (500, 375))
            photo.save(file, quality=90)
        case "1080p":
            tiled(largest, (1920, 1080), chance).save(file, quality=90)
        case "photos":
            shutil.copy(paths[index % len(paths)], file)
        case "uploads":
            size = [*SIZES, PHONE][index % 8]
            tiled(largest, size, chance).save(
                file,
                quality=chance.choice([75, 85, 92]),
                subsampling=chance.choice([2, 2, 2, 1, 0]),
                progressive=index % 9 == 0 and size != PHONE,
            )
        case "dense":
            with_grain(tiled(largest, (1920, 1080), chance), index).save(file, quality=92)
        case "phone":
            exif = Image.Exif()
            exif[ORIENTATION] = 6 if index % 2 else 1
            with_grain(tiled(largest, PHONE, chance), index).save(file, quality=92, exif=exif)


def main() -> None:
    _device, source, target, *sets = sys.argv[1:]
    paths = [it for it in sorted(Path(source).glob("*.jpg")) if min(Image.open(it).size) >= 360]
    photos = [Image.open(path).convert("RGB") for path in paths]
    for folder in (Path(target, name) for name in sets):
        folder.mkdir(parents=True)
        with ThreadPoolExecutor() as pool:
            list(pool.map(partial(write, paths, photos, folder), range(COUNT)))


if __name__ == "__main__":
    main()

"""Generated PNG, WebP, GIF and BMP files."""

import io
import random
import struct
import zlib

import cv2
import numpy as np
from PIL import Image, ImageOps

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


def picture(mode="RGB", height=37, width=53, seed=0):
    """Noise over a slope. Its alpha goes down to 0, where the colour must still be kept."""
    noise = np.random.default_rng(seed).integers(0, 100, (height, width, 4))
    pixels = (noise + np.linspace(0, 155, width)[:, None]).astype("uint8")
    pixels[: height // 4, :, 3] = 0
    image = Image.fromarray(pixels)
    return image.convert("RGB").quantize(200) if mode == "P" else image.convert(mode)


def saved(image, format, orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x112] = orientation
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def animated(format, **options):
    return saved(picture(), format, save_all=True, append_images=[picture(seed=1)], **options)


def deep(channels):
    pixels = np.random.default_rng(0).integers(0, 65536, (37, 53, channels), "uint16")
    return cv2.imencode(".png", pixels)[1].tobytes()


def chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def png(width, height, rows, interlaced=False, extra=b""):
    """Of 8-bit grey."""
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, interlaced))
    return (
        PNG_SIGNATURE + header + extra + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    )


def interlaced():
    grey = np.asarray(picture("L"))
    passes = zip((0, 0, 4, 0, 2, 0, 1), (0, 4, 0, 2, 0, 1, 0), (8, 8, 8, 4, 4, 2, 2), strict=True)
    steps = zip(passes, (8, 8, 4, 4, 2, 2, 1), strict=True)
    rows = (row for (y, x, down), across in steps for row in grey[y::down, x::across])
    return png(53, 37, b"".join(b"\0" + row.tobytes() for row in rows), interlaced=True)


def with_late_exif():
    exif, file = Image.Exif(), saved(picture(), "PNG")
    exif[0x112] = 6
    return file[:-12] + chunk(b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0")) + file[-12:]


def overwritten(file, at, new):
    return file[:at] + new + file[at + len(new) :]


def top_down():
    return overwritten(saved(picture(), "BMP"), 22, struct.pack("<i", -37))


KINDS = {
    **{
        f"{format} {mode}": lambda format=format, mode=mode: saved(picture(mode), format)
        for format, modes in [
            ("PNG", "1 L LA P RGB RGBA"),
            ("WEBP", "RGB RGBA"),
            ("GIF", "1 L P RGBA"),
            ("BMP", "1 L P RGB RGBA"),
        ]
        for mode in modes.split()
    },
    **{
        f"{format} turned {n}": lambda format=format, n=n: saved(picture(), format, n)
        for format in ("PNG", "WEBP")
        for n in range(1, 9)
    },
    "PNG of 4 bits": lambda: saved(picture().quantize(16), "PNG", bits=4),
    "PNG with a clear colour": lambda: saved(picture("P"), "PNG", transparency=3),
    "PNG of 16-bit RGB": lambda: deep(3),
    "PNG of 16-bit RGBA": lambda: deep(4),
    "PNG interlaced": interlaced,
    "PNG with late EXIF": with_late_exif,
    "PNG animated": lambda: animated("PNG"),
    "PNG of one pixel": lambda: saved(picture(height=1, width=1), "PNG"),
    "WEBP lossless": lambda: saved(picture(), "WEBP", lossless=True),
    "WEBP lossless RGBA": lambda: saved(picture("RGBA"), "WEBP", lossless=True, exact=True),
    "WEBP animated": lambda: animated("WEBP"),
    "WEBP animated lossless": lambda: animated("WEBP", lossless=True),
    "GIF animated": lambda: animated("GIF"),
    "GIF with a clear colour": lambda: saved(picture("P"), "GIF", transparency=3),
    "BMP top down": top_down,
}


def gif_with_a_huge_frame():
    file = saved(picture("P"), "GIF")
    return overwritten(file, file.index(b",\0\0\0\0\x35\0\x25\0") + 5, b"\xff" * 4)


def webp_with_a_huge_frame():
    file = saved(picture(), "WEBP", 1)
    return overwritten(file, file.index(b"\x9d\x01\x2a") + 3, b"\xff\x3f" * 2)


# Small files that claim gigabytes.
BOMBS = {
    "PNG": lambda: png(60_000, 60_000, bytes(99)),
    "PNG of one row": lambda: png(70_000, 1, bytes(70_001)),
    "GIF": lambda: overwritten(saved(picture("P"), "GIF"), 6, b"\xff" * 4),
    "GIF frame": gif_with_a_huge_frame,
    "BMP": lambda: overwritten(saved(picture(), "BMP"), 18, struct.pack("<ii", 20_000, 20_000)),
    "WEBP": lambda: overwritten(saved(picture(), "WEBP"), 26, b"\xff\x3f" * 2),
    "WEBP frame": webp_with_a_huge_frame,
}


def mutated(seed):
    choose = random.Random(seed)
    file = KINDS[choose.choice(sorted(KINDS))]()
    at = choose.randrange(min(len(file), choose.choice([60, 9999])))
    return overwritten(file, at, choose.randbytes(choose.choice([1, 1, 4])))


def decoded(file, mode="rgb", orient=True):
    image = Image.open(io.BytesIO(file))
    image = (ImageOps.exif_transpose(image) if orient else image).convert("RGB")
    if mode == "gray":
        return np.asarray(image.convert("L"))[..., None]
    return np.asarray(image)[..., :: 1 if mode == "rgb" else -1]

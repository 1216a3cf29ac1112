"""Generated PNG, WebP, GIF, BMP and TIFF files."""

import io
import random
import struct
import zlib

import cv2
import numpy as np
from PIL import Image, ImageOps, PngImagePlugin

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


# Orientation 6 as a LONG, where a SHORT is usual.
WIDE_EXIF = b"II*\0" + struct.pack("<IHHHIII", 8, 1, 0x112, 4, 1, 6, 0)
XMP = '<x:xmpmeta><rdf:Description tiff:Orientation="8"/></x:xmpmeta>'
SIDES = (52).to_bytes(3, "little") + (36).to_bytes(3, "little")


def with_text(keyword, text):
    info = PngImagePlugin.PngInfo()
    info.add_text(keyword, text, zip=True)
    return saved(picture(), "PNG", pnginfo=info)


def riff(name, *parts):
    body = b"".join(parts)
    return name + struct.pack("<I", len(body)) + body + bytes(len(body) % 2)


def extended_webp(flags, *chunks):
    return riff(b"RIFF", b"WEBP", riff(b"VP8X", struct.pack("<I", flags), SIDES), *chunks)


def blended_webp():
    pixels = saved(picture("RGBA"), "WEBP", lossless=True, exact=True)[12:]
    frame = riff(b"ANMF", bytes(6), SIDES, b"d\0\0\0", pixels)
    return extended_webp(0x12, riff(b"ANIM", bytes(6)), frame, frame)


def gif_with(extra):
    file = saved(picture("P"), "GIF")
    at = 13 + (6 << (file[10] & 7))
    return file[:at] + extra + file[at:]


def gif_on_a_screen(width, height):
    return overwritten(saved(picture("P"), "GIF"), 6, struct.pack("<HH", width, height))


def bmp(bits, compression, extra, data, width=53, height=37):
    fields = struct.pack("<IiiHHI20x", 40, width, height, 1, bits, compression)
    return b"BM" + struct.pack("<8xI", 54 + len(extra)) + fields + extra + data


def bmp_of_runs():
    row = b"\x1e\x05" + b"\0\x17" + bytes(range(23)) + b"\0" + b"\0\0"
    return bmp(8, 1, random.Random(0).randbytes(1024), row * 37 + b"\0\1")


def bmp_of_16_bits(compression, masks):
    return bmp(16, compression, masks, random.Random(0).randbytes(108 * 37))


def deep_tiff():
    pixels = np.random.default_rng(0).integers(0, 65536, (37, 53, 3), "uint16")
    return cv2.imencode(".tiff", pixels)[1].tobytes()


KINDS = {
    **{
        f"{format} {mode}": lambda format=format, mode=mode: saved(picture(mode), format)
        for format, modes in [
            ("PNG", "1 L LA P RGB RGBA"),
            ("WEBP", "RGB RGBA"),
            ("GIF", "1 L P RGBA"),
            ("BMP", "1 L P RGB RGBA"),
            ("TIFF", "1 L LA P RGB RGBA CMYK"),
        ]
        for mode in modes.split()
    },
    **{
        f"{format} turned {n}": lambda format=format, n=n: saved(picture(), format, n)
        for format in ("PNG", "WEBP", "TIFF")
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
    "BMP of runs": bmp_of_runs,
    "BMP of 15 bits": lambda: bmp_of_16_bits(0, b""),
    "BMP of 16 bits": lambda: bmp_of_16_bits(3, struct.pack("<III", 0xF800, 0x7E0, 0x1F)),
    "TIFF of 16 bits": deep_tiff,
    "TIFF of two pages": lambda: animated("TIFF"),
    "TIFF big": lambda: saved(picture(), "TIFF", big_tiff=True),
    **{
        f"TIFF {mode} {way}": lambda mode=mode, way=way: saved(
            picture(mode), "TIFF", compression=way
        )
        for mode, ways in [
            ("RGB", "tiff_lzw tiff_adobe_deflate packbits jpeg"),
            ("L", "tiff_lzw jpeg"),
            ("YCbCr", "jpeg"),
            ("P", "tiff_lzw"),
            ("1", "group4"),
        ]
        for way in ways.split()
    },
    **{
        f"{format} with {name}": lambda format=format, its=its: saved(picture(), format, **its)
        for format, name, its in [
            ("PNG", "a wide orientation", {"exif": WIDE_EXIF}),
            ("WEBP", "a wide orientation", {"exif": WIDE_EXIF}),
            ("WEBP", "XMP", {"xmp": XMP.encode()}),
        ]
    },
    "PNG with XMP": lambda: with_text("XML:com.adobe.xmp", XMP),
    "PNG with EXIF as text": lambda: with_text(
        "Raw profile type exif", f"\nexif\n26\n{WIDE_EXIF.hex()}"
    ),
    "PNG without an end": lambda: saved(picture(), "PNG")[:-12],
    "PNG with a wrong checksum": lambda: (
        saved(picture(), "PNG")[:-16] + bytes(4) + chunk(b"IEND", b"")
    ),
    **{
        f"WEBP with a spare flag {it}": lambda it=it: extended_webp(
            it, saved(picture(), "WEBP")[12:]
        )
        for it in (4, 8, 16)
    },
    "WEBP with a blended first frame": blended_webp,
    "GIF with an unknown extension": lambda: gif_with(b"!\x2a\x02ab\0"),
    "GIF with a spare byte": lambda: gif_with(b"\0"),
    "GIF on a small screen": lambda: gif_on_a_screen(10, 6),
    "GIF on a large screen": lambda: gif_on_a_screen(60, 40),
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
    "TIFF": lambda: overwritten(saved(picture(), "TIFF"), 18, struct.pack("<I", 70_000)),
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

"""Generated pictures, and what Pillow and OpenCV make of them."""

import io
import random
import re
from functools import partial

import cv2
import numpy as np
from PIL import Image, ImageOps


def scene(height=149, width=227):
    """Waves of colour, with a bright corner so that no turn or flip looks like another."""
    y, x = np.mgrid[:height, :width]
    waves = [np.sin(x / 31 + y / 47), np.cos(x / 53 - y / 29), np.sin(x * y / 6000)]
    pixels = 120 + 80 * np.stack(waves, -1)
    pixels[: height // 3, : width // 4] += 50
    return Image.fromarray(pixels.astype("uint8"))


def saved(image, format="JPEG", orientation=None, **options):
    file = io.BytesIO()
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x112] = orientation
    image.save(file, format, **{"quality": 90, **options})
    return file.getvalue()


def sampled(name):
    factor = getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{name}")
    options = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factor]
    return cv2.imencode(".jpg", np.asarray(scene()), options)[1].tobytes()


def without_tables(jpeg):
    return jpeg[: jpeg.index(b"\xff\xc4")] + jpeg[jpeg.index(b"\xff\xda") :]


def with_sampling(grey):
    return re.sub(b"(\xff\xc0.{9}).", b"\\1\x22", grey, count=1, flags=re.DOTALL)


def as_ycck(cmyk):
    return re.sub(b"(Adobe.{6}).", b"\\1\x02", cmyk, count=1, flags=re.DOTALL)


def inked():
    """CMYK with some black."""
    *colours, _ = scene().convert("CMYK").split()
    return Image.merge("CMYK", [*colours, colours[0].point(lambda level: level // 3)])


KINDS = {
    **{name: lambda name=name: sampled(name) for name in ("444", "422", "420", "440", "411")},
    **{f"orientation {n}": lambda n=n: saved(scene(), orientation=n) for n in range(1, 9)},
    "progressive": lambda: saved(scene(), progressive=True),
    "grey": lambda: saved(scene().convert("L")),
    "sampled grey": lambda: with_sampling(saved(scene().convert("L"))),
    "progressive grey": lambda: saved(scene().convert("L"), progressive=True, subsampling=2),
    "rgb": lambda: saved(scene(), keep_rgb=True),
    "cmyk": lambda: saved(inked()),
    "ycck": lambda: as_ycck(saved(inked())),
    "mjpeg": lambda: without_tables(saved(scene(), subsampling=1)),
    "restarts": lambda: saved(scene(), restart_marker_blocks=3),
    "stray bytes": lambda: saved(scene()).replace(b"\xff\xc0", b"stray\xff\xc0", 1),
    "trailing": lambda: saved(scene()) + saved(scene(8, 8)) + bytes(99),
    "one pixel": lambda: saved(scene(1, 1)),
}


def markers(jpeg, kinds):
    return [found.start() for found in re.finditer(b"\xff[%s]" % kinds, jpeg)]


def spliced(jpeg, start, end, new=b""):
    return jpeg[:start] + new + jpeg[end:]


def without(jpeg, kinds, index, until=None):
    """Lacks one of these markers, and all up to the next marker in `until`."""
    start = markers(jpeg, kinds)[index]
    end = next(at for at in markers(jpeg, until) if at > start) if until else start + 2
    return spliced(jpeg, start, end)


def inserted(jpeg, kinds, index, new, offset=0):
    at = markers(jpeg, kinds)[index] + offset
    return spliced(jpeg, at, at, new)


def overwritten(jpeg, kinds, index, offset, new):
    at = markers(jpeg, kinds)[index] + offset
    return spliced(jpeg, at, at + len(new), new)


def cut(jpeg, percent):
    return jpeg[: len(jpeg) * percent // 100] + b"\0\xff\xd9"


def with_swapped_tables(jpeg):
    """Luma has the Huffman tables numbered 1, and chroma those numbered 0."""
    for index, at in enumerate(markers(jpeg, b"\xc4")):
        jpeg = overwritten(jpeg, b"\xc4", index, 4, bytes([jpeg[at + 4] ^ 1]))
    return overwritten(jpeg, SCAN, 0, 5, b"\x01\x11\x02\x00\x03\x00")


def with_components(jpeg, sampling):
    """The header of a file from Pillow, up to its scan, with these factors for three components."""
    start, end = markers(jpeg, b"\xc0\xc4")[:2]
    parts = b"".join(bytes([index + 1, factors, 0]) for index, factors in enumerate(sampling))
    frame = b"\xff\xc0\0\x11" + jpeg[start + 4 : start + 9] + b"\3" + parts
    return spliced(jpeg, start, end, frame)[: jpeg.index(b"\xff\xda") + len(frame) - end + start]


def separate_scans(count=3):
    planes = [saved(plane) for plane in scene().convert("YCbCr").split()]
    scans = [
        overwritten(jpeg[jpeg.index(b"\xff\xda") : -2], SCAN, 0, 5, bytes([index + 1]))
        for index, jpeg in enumerate(planes)
    ]
    return with_components(planes[0], [0x11] * 3) + b"".join(scans[:count]) + b"\xff\xd9"


def level_128(sampling, tables):
    """Blocks without coefficients. Each component has its byte of factors and its byte of tables."""
    blocks = [(it >> 4) * (it & 15) for it in sampling]
    unit = "".join(
        ("0000" if ids & 1 else "001010") * n for ids, n in zip(tables, blocks, strict=True)
    )
    across, down = max(it >> 4 for it in sampling), max(it & 15 for it in sampling)
    bits = unit * -(-227 // (8 * across)) * -(-149 // (8 * down))
    bits += "1" * (-len(bits) % 8)
    members = b"".join(bytes([index + 1, ids]) for index, ids in enumerate(tables))
    scan = b"\xff\xda\0\x0c\3" + members + b"\0\x3f\0" + int(bits, 2).to_bytes(len(bits) // 8)
    return with_components(saved(scene()), sampling) + scan + b"\xff\xd9"


def speckled(height, width, **options):
    """Strong colours that change at each pixel, which show how a decoder rounds and interpolates."""
    pixels = np.random.default_rng(width).integers(0, 256, (height, width, 3), "uint8")
    return saved(Image.fromarray(pixels), **options)


def resampled(sampling):
    """A grey file's blocks, dealt out to three components with these factors."""
    across, down = max(it >> 4 for it in sampling), max(it & 15 for it in sampling)
    blocks = sum((it >> 4) * (it & 15) for it in sampling)
    grey = saved(scene(8 * 6, 8 * 5 * blocks).convert("L").point(lambda level: 96 + level // 4))
    grey = overwritten(grey, b"\xc0", 0, 5, bytes([0, 48 * down - 3, 0, 40 * across - 3]))
    data = grey[grey.index(b"\xff\xda") + 10 :]
    return with_components(grey, sampling) + b"\xff\xda\0\x0c\3\1\0\2\0\3\0\0\x3f\0" + data


def lossless(mode, predictor, shift=0, restart_rows=149):
    """The scene in one scan. Each difference has a code of four bits for its size."""
    samples = np.asarray(scene().convert(mode), int).reshape(149, 227, -1) >> shift
    ids, data = range(1, 1 + samples.shape[2]), b""
    for number, part in enumerate(np.split(samples, range(restart_rows, 149, restart_rows))):
        a, b, c = (np.roll(part, step, (0, 1)) for step in [(0, 1), (1, 0), (1, 1)])
        guesses = [a, b, c, a + b - c, a + (b - c >> 1), b + (a - c >> 1), a + b >> 1]
        guess = guesses[predictor - 1].copy()
        guess[0], guess[:, 0], guess[0, 0] = a[0], b[:, 0], 128 >> shift
        bits = ""
        for gap in (part - guess).ravel().tolist():
            size = gap.bit_length()
            bits += f"{size << size | (gap - (gap < 0)) % (1 << size):0{4 + size}b}"
        bits += "1" * (-len(bits) % 8)
        data += bytes([0xFF, 0xD0 + (number - 1) % 8]) if number else b""
        data += int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0")
    segments = {
        0xC3: [8, 0, 149, 0, 227, len(ids), *(n for it in ids for n in (it, 0x11, 0))],
        0xC4: [0, 0, 0, 0, 11, *[0] * 12, *range(11)],
        0xDD: divmod(227 * restart_rows, 256),
        0xDA: [len(ids), *(n for it in ids for n in (it, 0)), predictor, 0, shift],
    }
    header = b"".join(bytes([0xFF, it, 0, 2 + len(body), *body]) for it, body in segments.items())
    return b"\xff\xd8" + header + data + b"\xff\xd9"


def with_one_id(jpeg):
    return overwritten(overwritten(jpeg, b"\xc0", 0, 13, b"\1"), SCAN, 0, 7, b"\1")


RESTART, SCAN, SEGMENT = b"\xd0-\xd7", b"\xda", b"\xc0-\xc4\xd9-\xdd"
baseline, restarts, progressive = KINDS["420"], KINDS["restarts"], KINDS["progressive"]
undeclared = partial(without, restarts(), b"\xdd", 0, SEGMENT)

DAMAGED = {
    "cut": lambda: cut(baseline(), 40),
    "cut grey": lambda: cut(KINDS["grey"](), 70),
    "cut CMYK": lambda: cut(KINDS["cmyk"](), 70),
    "cut with restarts": lambda: cut(restarts(), 60),
    "cut in the first scan": lambda: cut(progressive(), 8),
    "cut in the last scan": lambda: cut(progressive(), 97),
    "hole": lambda: spliced(baseline(), 2000, 3000),
    "other sampling": lambda: overwritten(baseline(), b"\xc0", 0, 11, b"\x11"),
    "unknown code": lambda: spliced(baseline(), 2000, 2000, b"\xff\0" * 8),
    "marker in the data": lambda: spliced(baseline(), 2000, 2000, b"\xff\xd0"),
    "no restart marker": lambda: without(restarts(), RESTART, 9),
    "no restart interval": lambda: without(restarts(), RESTART, 9, RESTART),
    "undeclared interval missing": lambda: without(undeclared(), RESTART, 9, RESTART),
    "lossless and cut": lambda: lossless("RGB", 1)[:-40] + b"\xff\xd9",
    "cut and filled up with zeros": lambda: baseline()[:3000] + bytes(99_999),
    "empty restart interval": lambda: inserted(
        without(restarts(), RESTART, 9, RESTART), RESTART, 9, b"\xff\xd1"
    ),
    "no first scan": lambda: without(progressive(), SCAN, 0, SEGMENT),
    "no middle scan": lambda: without(progressive(), SCAN, 2, SEGMENT),
    "no last scan": lambda: without(progressive(), SCAN, -1, SEGMENT),
    "no scan for a component": lambda: separate_scans(2),
    "no quantisation table": lambda: without(baseline(), b"\xdb", 1, SEGMENT),
    "no Huffman table": lambda: overwritten(baseline(), SCAN, 0, 6, b"\x02"),
    "no Huffman table for a later scan": lambda: without(progressive(), b"\xc4", 2, SEGMENT),
}

UNUSUAL = {
    "bytes before the end": lambda: inserted(baseline(), b"\xd9", -1, bytes(9)),
    "fill before a restart": lambda: inserted(restarts(), RESTART, 9, b"\xff\xff"),
    "comment after the scan": lambda: inserted(baseline(), b"\xd9", -1, b"\xff\xfe\0\3!"),
    "one standard table left out": lambda: without(baseline(), b"\xc4", 3, SEGMENT),
    "separate scans": separate_scans,
    "swapped tables": lambda: with_swapped_tables(baseline()),
    "progressive restarts": lambda: saved(scene(), progressive=True, restart_marker_blocks=5),
    "zeros for an end marker": lambda: baseline()[:-2] + bytes(4096),
    "two components with one id": lambda: with_one_id(baseline()),
    "255 as the last coefficient": lambda: overwritten(baseline(), SCAN, 0, 12, b"\xff"),
    "0 as the last coefficient": lambda: overwritten(baseline(), SCAN, 0, 12, b"\0"),
    "approximation in a baseline scan": lambda: overwritten(baseline(), SCAN, 0, 13, b"\1"),
    "wrong restart marker": lambda: overwritten(restarts(), RESTART, 9, 1, b"\xd5"),
    "restart markers without an interval": undeclared,
    "restart marker one ahead": lambda: overwritten(restarts(), RESTART, 9, 1, b"\xd2"),
    "restart marker at the end": lambda: inserted(restarts(), b"\xd9", -1, b"\xff\xd1"),
    "bytes before a restart": lambda: inserted(restarts(), RESTART, 9, b"\1\2\3"),
    "restart interval of zero": lambda: inserted(baseline(), SCAN, 0, b"\xff\xdd\0\4\0\0"),
    "fill before a segment": lambda: inserted(baseline(), SCAN, 0, b"\xff\xff\xff"),
    "restart marker in the header": lambda: inserted(baseline(), SCAN, 0, b"\xff\xd0"),
    "bytes between scans": lambda: inserted(progressive(), SCAN, 3, b"stray"),
    "empty comment": lambda: inserted(baseline(), SCAN, 0, b"\xff\xfe\0\2"),
    "comment without a length": lambda: inserted(baseline(), SCAN, 0, b"\xff\xfe\0\0"),
    "empty tables": lambda: inserted(baseline(), SCAN, 0, b"\xff\xc4\0\2\xff\xdb\0\2"),
    "number of lines": lambda: inserted(baseline(), b"\xd9", -1, b"\xff\xdc\0\4\0\x95"),
    "extended frame": lambda: overwritten(baseline(), b"\xc0", 0, 1, b"\xc1"),
    "JFIF 2": lambda: overwritten(baseline(), b"\xe0", 0, 9, b"\2"),
    "broken EXIF": lambda: inserted(baseline(), b"\xdb", 0, b"\xff\xe1\0\x0aExif\0\0II"),
    "short ICC segment": lambda: inserted(baseline(), SCAN, 0, b"\xff\xe2\0\x10ICC_PROFILE\0\7\0"),
    **{
        f"JFIF and Adobe's transform {n}": lambda n=n: inserted(
            baseline(), SCAN, 0, b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0" + bytes([n])
        )
        for n in (0, 1, 2, 7)
    },
    "JFIF and components named RGB": lambda: overwritten(
        overwritten(baseline(), b"\xc0", 0, 10, b"R\x22\0G\x11\1B"), SCAN, 0, 5, b"R\0G\x11B"
    ),
    "impossible table that is not used": lambda: inserted(
        baseline(), SCAN, 0, b"\xff\xc4\0\x16\3\3" + bytes(18)
    ),
    "quantisation table defined twice": lambda: inserted(
        baseline(), SCAN, 0, b"\xff\xdb\0\x43\0" + b"\2" * 64
    ),
    "quantisation table between scans": lambda: inserted(
        progressive(), SCAN, 3, b"\xff\xdb\0\x43\0" + b"\1" * 64
    ),
    **{f"lossless, predictor {n}": partial(lossless, "RGB", n) for n in range(1, 8)},
    "lossless grey with restarts": partial(lossless, "L", 4, restart_rows=1),
    "lossless without low bits": partial(lossless, "RGB", 5, shift=2, restart_rows=4),
    "steps of 16 bits": lambda: saved(scene(), quality=50, qtables=[[9] * 9 + [300] * 55]),
    **{
        f"sampling {bytes(factors).hex()}": lambda factors=factors: resampled(factors)
        for factors in [(luma, 0x11, 0x11) for luma in (0x22, 0x31, 0x13, 0x32, 0x14, 0x42, 0x24)]
        + [(0x22, 0x21, 0x21), (0x22, 0x12, 0x12), (0x21, 0x21, 0x21), (0x12, 0x12, 0x12)]
        + [(0x22, 0x21, 0x11), (0x11, 0x22, 0x22), (0x41, 0x21, 0x21)]
    },
    **{
        f"{height} x {width}, subsampling {n}": partial(speckled, height, width, subsampling=n)
        for side in (1, 2, 3, 4, 5, 6, 9, 16, 18)
        for height, width in [(side, side), (40, side), (side, 40)]
        for n in range(3)
    },
    **{
        f"{name}, quality {quality}": partial(make, quality=quality)
        for quality in (1, 2, 3, 5, 8, 12, 20, 100)
        for name, make in [("scene", partial(saved, scene())), ("noise", partial(speckled, 48, 64))]
    },
}


def arbitrary(seed):
    """A valid file, from flat to pure noise."""
    choose, file = random.Random(seed), io.BytesIO()
    shape = (choose.randint(1, 90), choose.randint(1, 90), 3)
    noise = np.random.default_rng(seed).integers(0, choose.choice([1, 9, 256]), shape, "uint8")
    Image.fromarray(noise).convert(choose.choice(["L", "RGB", "RGB"])).save(
        file,
        "JPEG",
        quality=choose.choice([5, 50, 90, 100]),
        subsampling=choose.randrange(3),
        restart_marker_blocks=choose.choice([0, 0, 1, 7]),
        **choose.choice([{}, {"optimize": True}, {"progressive": True}]),
    )
    return file.getvalue()


def mutated(seed):
    """A file with a few bytes changed, added or removed: in a header, a table or the data."""
    choose = random.Random(seed)
    jpeg = KINDS[choose.choice(["420", "444", "422", "grey", "restarts", "progressive"])]()
    near_marker = choose.choice(markers(jpeg, choose.choice([SEGMENT, SEGMENT + RESTART])))
    at = choose.choice([near_marker + choose.randrange(20), choose.randrange(len(jpeg))])
    new = choose.choice([b"", b"\0", b"\1", b"\x11", b"\xff", choose.randbytes(1)])
    return spliced(jpeg, at, at + choose.choice([0, 1, 1, 1, 1, 30]), new)


def decoded(jpeg, mode="rgb", orient=True):
    image = Image.open(io.BytesIO(jpeg))
    image = (ImageOps.exif_transpose(image) if orient else image).convert("RGB")
    if mode == "gray":
        return np.asarray(image.convert("L"))[..., None]
    return np.asarray(image)[..., :: 1 if mode == "rgb" else -1]


def resized(pixels, height, width, filter):
    if filter.startswith("pillow_"):
        resample = Image.Resampling[filter.removeprefix("pillow_").upper()]
        planes = [Image.fromarray(plane) for plane in np.moveaxis(pixels, -1, 0).copy()]
        # Across first, which one call does up to Pillow 12. Version 13 picks the order by size.
        planes = [plane.resize((width, plane.height), resample) for plane in planes]
        return np.stack([plane.resize((width, height), resample) for plane in planes], -1)
    flag = {"nearest": cv2.INTER_NEAREST, "linear": cv2.INTER_LINEAR}[filter]
    return cv2.resize(pixels, (width, height), interpolation=flag).reshape(height, width, -1)


def letterboxed(pixels, side):
    scale = min(side / pixels.shape[0], side / pixels.shape[1])
    height, width = (round(length * scale) for length in pixels.shape[:2])
    pad = [((side - length) // 2, (side - length + 1) // 2) for length in (height, width)]
    return np.pad(resized(pixels, height, width, "linear"), [*pad, (0, 0)], constant_values=114)


def cropped(pixels, shorter, side):
    height, width = (int(shorter * length / min(pixels.shape[:2])) for length in pixels.shape[:2])
    top, left = (round((length - side) / 2) for length in (height, width))
    return resized(pixels, height, width, "pillow_bilinear")[top : top + side, left : left + side]


def difference(expected, shape, data):
    if list(expected.shape) != shape:
        return f"expected the shape {expected.shape}, got {shape}"
    gaps = np.abs(np.frombuffer(data, expected.dtype).reshape(shape) - expected.astype(float))
    return f"{gaps.mean():.9f} {gaps.max():.9f}"

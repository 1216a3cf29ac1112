"""Describes FFmpeg's frames for `GpuMat.Image`, and puts their planes into one array."""

import math
import struct
from typing import Any, NamedTuple

import numpy as np
from av.video.reformatter import Interpolation

# By the numbers of FFmpeg's AVColorSpace. For 2, the file names none.
_MATRICES = {1: "bt709", 2: "auto", 5: "bt601", 6: "bt601", 9: "bt2020"}
_FORMATS = {"yuv420p": "i420", "yuvj420p": "i420", "nv12": "nv12", "yuv420p10le": "p010"}
_FULL_RANGE = _CENTRED = 2
_EXACT = Interpolation.POINT | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


class Yuv(NamedTuple):
    """The options of `GpuMat.Image.from_yuv/2`."""

    format: str
    matrix: str
    is_full: bool
    size: tuple[int, int]
    rotation: int
    mirror: bool


def is_plain(frame: Any) -> bool:
    """Whether `GpuMat.Image` can read its samples as they are."""
    return frame.format.name in _FORMATS and frame.colorspace in _MATRICES


def describe(frame: Any) -> Yuv:
    rotation, mirror = 0, False
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
        mirror = a * d < b * c
        rotation = round(math.atan2(*((-b, -a) if mirror else (b, a))) * 2 / math.pi) % 4 * 90
    is_rgb = frame.format.is_rgb or frame.format.has_palette
    keeps_matrix = frame.colorspace in _MATRICES and not is_rgb
    return Yuv(
        _FORMATS[frame.format.name] if is_plain(frame) else "i444",
        _MATRICES[frame.colorspace] if keeps_matrix else "bt709",
        is_rgb
        or frame.color_range == _FULL_RANGE
        or frame.format.name.startswith(("yuvj", "gray")),
        (frame.height, frame.width),
        rotation,
        mirror,
    )


def pixels(frame: Any, yuv: Yuv, empty: Any) -> Any:
    """The frame in the layout of `yuv`, in what `empty(shape, dtype)` gives."""
    if yuv.format == "i444":
        matrix = {"bt709": "itu709"}.get(yuv.matrix) if frame.colorspace != 1 else None
        # Each chroma sample then serves its own pixels, as it does in the other formats.
        frame.chroma_location = _CENTRED
        levels = "JPEG" if yuv.is_full else "MPEG"
        frame = frame.reformat(
            format="yuv444p", dst_colorspace=matrix, dst_color_range=levels, interpolation=_EXACT
        )
    elif yuv.format == "p010":
        frame = frame.reformat(format="p010le")
    (height, width), dtype = yuv.size, "uint16" if yuv.format == "p010" else "uint8"
    rows = 3 * height if yuv.format == "i444" else height + (height + 1) // 2
    result = empty((rows, width + width % 2), dtype)
    out, even = np.asarray(result).reshape(-1), width + width % 2
    for index, plane in enumerate(frame.planes):
        columns = even // 2 if yuv.format == "i420" and index else even
        samples = np.frombuffer(plane, dtype).reshape(plane.height, -1)[:, :columns]
        target, out = np.split(out, [plane.height * columns])
        target = target.reshape(plane.height, columns)
        target[:, : samples.shape[1]], target[:, samples.shape[1] :] = samples, 0
    return result

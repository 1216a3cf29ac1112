"""The decoder of video.exs: publishes a video's frames on a channel, as 4:2:0 YUV."""

import importlib.util
import itertools
import logging
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import gpu_mat

# The `{height * 3 / 2, width}` bytes, and what `GpuMat.Image` must know to read them.
Frame = tuple[torch.Tensor, dict[str, Any]]
# The matrix, if the file names one, and the range.
Colors = tuple[str | None, str]

channel: gpu_mat.Channel


def setup(address: str) -> None:
    global channel
    channel = gpu_mat.Channel(address)


def play(path: str) -> str:
    """Returns the name of the decoder, once every frame is published."""
    decoder, frames = open_video(path)
    for pixels, meta in frames:
        publish(pixels, meta)
    return decoder


def publish(pixels: torch.Tensor, meta: dict[str, Any]) -> None:
    if pixels.numel() > channel.shape[0]:
        raise ValueError(f"a frame of {meta['size']} does not fit in the channel's buffers")
    # This waits while the detector is behind. The tensor keeps the buffer until it is dropped.
    buffer = torch.from_dlpack(channel.loan(timeout=None))
    view = buffer[: pixels.numel()].view(pixels.shape)
    # Publishing waits for the copy, so the decoder can then use its surface again.
    channel.publish(view.copy_(pixels), meta)


def open_video(path: str) -> tuple[str, Iterator[Frame]]:
    if os.environ["GPU_MAT_DEVICE"] != "host" and importlib.util.find_spec("PyNvVideoCodec"):
        try:
            frames = with_nvdec(path)
            return "NVDEC", itertools.chain([next(frames)], frames)
        except Exception as error:  # noqa: BLE001
            logging.getLogger("video").warning("NVDEC cannot decode %s: %r", path, error)
    return "PyAV", with_pyav(path)


def describe(format: str, size: tuple[int, int], colors: Colors) -> dict[str, Any]:
    # Many files name no matrix. Players then choose by the size.
    matrix = colors[0] or ("bt709" if size[0] > 576 or size[1] >= 1280 else "bt601")
    return {"format": format, "size": size, "matrix": matrix, "range": colors[1]}


def with_nvdec(path: str) -> Iterator[Frame]:
    import PyNvVideoCodec as nvc

    packets = nvc.CreateDemuxer(filename=path)
    # This demuxer knows the container's colour tags. PyAV knows those in the video stream too.
    if importlib.util.find_spec("av"):
        colors = colors_of(next(read(path)))
    else:
        matrix = {"BT_709": "bt709", "BT_601": "bt601"}.get(packets.ColorSpace().name)
        colors = matrix, "full" if packets.ColorRange().name == "JPEG" else "limited"
    # Without a largest size, the decoder fails when the resolution grows within the file.
    decoder = nvc.CreateDecoder(
        codec=packets.GetNvCodecId(), usedevicememory=True, maxwidth=3840, maxheight=2176
    )
    for packet in packets:
        for frame in decoder.Decode(packet):
            pixels = torch.from_dlpack(frame)
            if frame.format.name != "NV12" or len(pixels) % 3:
                raise ValueError(f"its frames are {frame.format.name} of {tuple(pixels.shape)}")
            yield pixels, describe("nv12", (len(pixels) * 2 // 3, pixels.shape[1]), colors)


def with_pyav(path: str) -> Iterator[Frame]:
    for frame in read(path):
        if frame.format.is_rgb or frame.format.has_palette:
            frame = frame.reformat(
                format="yuv420p", dst_colorspace="itu709", dst_color_range="MPEG"
            )
        elif frame.format.name not in ("yuv420p", "yuvj420p"):
            frame = frame.reformat(format="yuv420p", dst_color_range="MPEG")
        y, u, v = (
            np.frombuffer(it, np.uint8).reshape(-1, it.line_size)[: it.height, : it.width]
            for it in frame.planes
        )
        y = np.pad(y, [(0, 0), (0, frame.width % 2)])
        pixels = torch.from_numpy(np.concatenate([y, u, v], axis=None).reshape(-1, y.shape[1]))
        yield pixels, describe("i420", (frame.height, frame.width), colors_of(frame))


def read(path: str) -> Iterator[Any]:
    import av

    with av.open(path) as container:
        if not container.streams.video:
            raise ValueError("the file has no video")
        yield from container.decode(video=0)


def colors_of(frame: Any) -> Colors:
    """The numbers are those of FFmpeg's AVColorSpace and AVColorRange."""
    matrix = {1: "bt709", 5: "bt601", 6: "bt601"}.get(frame.colorspace)
    return matrix, "full" if frame.color_range == 2 else "limited"

"""Turns packets into pictures, on NVDEC where it can and with PyAV otherwise."""

import ctypes
import functools
import logging
import os
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

import gpu_mat
from gpu_mat import _native
from gpu_mat._video import pictures
from gpu_mat._video.bitstream import CODECS, Bitstream, Parameters, Unsupported, copy
from gpu_mat._video.pictures import Yuv

# It keeps the times that NVDEC is given above zero.
_PTS_OFFSET = 1 << 40
_ON_GPU = os.environ.get("GPU_MAT_DEVICE", "host") != "host"


class Picture(NamedTuple):
    pts: int | None
    yuv: Yuv
    # Makes a mat of it. That works only until the decoder gets its next packet.
    copy: Callable[[], gpu_mat.Mat]


class Decoder:
    """Chooses anew at each key frame that changes the stream's parameters, such as its size."""

    def __init__(self, stream: Any, is_live: bool) -> None:
        self._is_live, self._context = is_live, stream.codec_context
        # Threads that work on several frames delay each of them.
        self._context.thread_type = "SLICE" if is_live or _ON_GPU else "AUTO"
        self._codec = self._context.codec.canonical_name
        self._engine: _Engine | None = None
        self._parameters = Parameters(stream)
        self._has_begun = False

    def decode(self, packet: Any) -> Iterator[Picture]:
        if packet.is_keyframe and self._must_choose(packet):
            yield from self.flush()
            try:
                yuv = self._describe(packet)
                self._engine = _Engine(self._parameters.bitstream(), yuv, self._is_live)
                first = self._engine.decode(copy(packet), packet.is_discard)
            except Exception as error:  # noqa: BLE001
                self._engine = None
                _say_why(str(error) if isinstance(error, Unsupported) else repr(error))
            else:
                yield from first
                return
        self._has_begun = True
        yield from (
            self._engine.decode(packet, packet.is_discard) if self._engine else self._on_cpu(packet)
        )

    def flush(self) -> Iterator[Picture]:
        if engine := self._engine:
            self._engine = None
            yield from engine.decode(None)
        elif self._has_begun:
            yield from self._on_cpu(None)
            self._context.flush_buffers()
        self._has_begun = False

    def close(self) -> None:
        self._engine = None

    def _must_choose(self, key_frame: Any) -> bool:
        return self._parameters.change_at(key_frame) if _ON_GPU else not self._has_begun

    def _describe(self, key_frame: Any) -> Yuv:
        """NVDEC tells little of its frames, so FFmpeg decodes this one too."""
        if not _ON_GPU:
            raise Unsupported("the pool's device is the host")
        if self._codec not in CODECS:
            raise Unsupported(f"NVDEC is not used for {self._codec}")
        _library()
        frames = self._context.decode(copy(key_frame)) + self._context.decode(None)
        self._context.flush_buffers()
        frame = frames[0]
        if (
            not pictures.is_plain(frame)
            or frame.interlaced_frame
            or (frame.width | frame.height) % 2
        ):
            kind = "interlaced " * frame.interlaced_frame + frame.format.name
            raise Unsupported(f"NVDEC is not used for {kind} of {frame.width} x {frame.height}")
        yuv = pictures.describe(frame)
        return yuv if yuv.format == "p010" else yuv._replace(format="nv12")

    def _on_cpu(self, packet: Any) -> Iterator[Picture]:
        for frame in self._context.decode(packet):
            yuv = pictures.describe(frame)
            yield Picture(frame.pts, yuv, functools.partial(_copy_frame, frame, yuv))


class _Engine:
    """One NVDEC decoder, for one size and format."""

    def __init__(self, bitstream: Bitstream, yuv: Yuv, is_live: bool) -> None:
        self._nvc, self._driver = nvc, _ = _library()
        latencies = nvc.DisplayDecodeLatencyType
        self._decoder = nvc.CreateDecoder(
            codec=getattr(nvc.cudaVideoCodec, bitstream.codec),
            usedevicememory=True,
            latency=latencies.LOW if is_live else latencies.NATIVE,
        )
        self._bitstream, self._yuv = bitstream, yuv
        # The times of the frames that an edit has hidden, and whether the packets have times at all.
        self._hidden: set[int] = set()
        self._has_times = True

    def decode(self, packet: Any, is_hidden: bool = False) -> list[Picture]:
        """`None` ends the stream."""
        data = self._nvc.PacketData()
        if packet is not None:
            self._has_times &= packet.pts is not None
            data.pts = (packet.pts or 0) + _PTS_OFFSET
            data.decode_flag = self._nvc.VideoPacketFlag.ENDOFPICTURE
            if is_hidden:
                self._hidden.add(data.pts)
            coded = np.frombuffer(self._bitstream.read(packet), np.uint8)
            data.bsl_data, data.bsl = coded.ctypes.data, len(coded)
        return [
            Picture(
                it.getPTS() - _PTS_OFFSET if self._has_times else None,
                self._yuv,
                functools.partial(self._copy, it),
            )
            for it in self._decoder.Decode(data)
            if it.getPTS() not in self._hidden
        ]

    def _copy(self, frame: Any) -> gpu_mat.Mat:
        (height, width), size = self._yuv.size, 2 if self._yuv.format == "p010" else 1
        if frame.framesize() != height * 3 // 2 * width * size:
            raise ValueError(f"NVDEC has made a frame of {frame.shape} for {width} x {height}")
        self._driver.cuEventSynchronize(ctypes.c_void_p(frame.decoder_stream_event))
        surface = {
            "shape": (height * 3 // 2, width),
            "typestr": f"<u{size}" if size > 1 else "|u1",
            "data": (frame.GetPtrToPlane(0), True),
        }
        return _native.copy_to_gpu(SimpleNamespace(__cuda_array_interface__=surface))


def _copy_frame(frame: Any, yuv: Yuv) -> gpu_mat.Mat:
    if _ON_GPU:
        return _native.copy_to_gpu(pictures.pixels(frame, yuv, np.empty))
    mat: gpu_mat.Mat = pictures.pixels(frame, yuv, functools.partial(gpu_mat.empty, device="host"))
    return mat


@functools.cache
def _library() -> tuple[Any, Any]:
    """PyNvVideoCodec, and the driver."""
    try:
        logging.getLogger("PyNvVideoCodec").disabled = True
        import PyNvVideoCodec
    except ImportError:
        raise Unsupported("PyNvVideoCodec is not installed") from None
    return PyNvVideoCodec, ctypes.CDLL("libcuda.so.1")


@functools.cache
def _say_why(why: str) -> None:
    level = logging.WARNING if _ON_GPU else logging.INFO
    logging.getLogger("gpu_mat").log(level, "Video is decoded on the CPU, because %s", why)

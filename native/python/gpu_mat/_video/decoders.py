"""Turns packets into pictures, on NVDEC where it can and with PyAV otherwise."""

import ctypes
import functools
import logging
import os
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import av
import numpy as np

import gpu_mat
from gpu_mat import _native
from gpu_mat._video import pictures
from gpu_mat._video.pictures import Yuv

# NVDEC's name for each codec, and the filter that gives its packets the form that NVDEC reads.
_CODECS = {
    "h264": ("H264", "h264_mp4toannexb"),
    "hevc": ("HEVC", "hevc_mp4toannexb"),
    "av1": ("AV1", "null"),
    "vp9": ("VP9", "null"),
}
# The start of a VP9 key frame has its size and its colours.
_VP9_HEADER_BYTES = 9
# It keeps the times that NVDEC is given above zero.
_PTS_OFFSET = 1 << 40
_ON_GPU = os.environ.get("GPU_MAT_DEVICE", "host") != "host"


class Picture(NamedTuple):
    pts: int | None
    yuv: Yuv
    # Makes a mat of it. That works only until the decoder gets its next packet.
    copy: Callable[[], gpu_mat.Mat]


class Unsupported(Exception):
    """Says why NVDEC is not used."""


class Decoder:
    """Chooses anew at each key frame that changes the stream's parameters, such as its size."""

    def __init__(self, stream: Any, is_live: bool) -> None:
        self._stream, self._is_live, self._context = stream, is_live, stream.codec_context
        # Threads that work on several frames delay each of them.
        self._context.thread_type = "SLICE" if is_live or _ON_GPU else "AUTO"
        self._codec = self._context.codec.canonical_name
        self._engine: _Engine | None = None
        self._parameters: bytes | None = None
        self._extractor: Any = None
        self._has_begun = False

    def decode(self, packet: Any) -> Iterator[Picture]:
        if packet.is_keyframe and self._has_new_parameters(packet):
            yield from self.flush()
            try:
                self._engine = _Engine(self._stream, self._describe(packet), self._is_live)
                first = self._engine.decode(_copy(packet), packet.is_discard)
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

    def _has_new_parameters(self, key_frame: Any) -> bool:
        if not _ON_GPU or self._codec not in _CODECS:
            parameters = b""
        elif self._codec == "vp9":
            parameters = bytes(key_frame)[:_VP9_HEADER_BYTES]
        else:
            filters = f"{_CODECS[self._codec][1]},extract_extradata"
            self._extractor = self._extractor or av.BitStreamFilterContext(filters, self._stream)
            found = self._extractor.filter(_copy(key_frame))
            found = [
                it.get_sidedata("new_extradata") for it in found if it.has_sidedata("new_extradata")
            ]
            parameters = b"".join(map(bytes, found)) or self._parameters or b""
        is_new, self._parameters = parameters != self._parameters, parameters
        return is_new

    def _describe(self, key_frame: Any) -> Yuv:
        """NVDEC tells little of its frames, so FFmpeg decodes this one too."""
        if not _ON_GPU:
            raise Unsupported("the pool's device is the host")
        if self._codec not in _CODECS:
            raise Unsupported(f"NVDEC is not used for {self._codec}")
        _library()
        frames = self._context.decode(_copy(key_frame)) + self._context.decode(None)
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

    def __init__(self, stream: Any, yuv: Yuv, is_live: bool) -> None:
        self._nvc, self._driver = nvc, _ = _library()
        name, form = _CODECS[stream.codec_context.codec.canonical_name]
        latencies = nvc.DisplayDecodeLatencyType
        self._decoder = nvc.CreateDecoder(
            codec=getattr(nvc.cudaVideoCodec, name),
            usedevicememory=True,
            latency=latencies.LOW if is_live else latencies.NATIVE,
        )
        self._filter, self._yuv = av.BitStreamFilterContext(form, stream), yuv
        # An AV1 stream may have its header in the container alone, after four bytes of its own.
        self._prefix = (stream.codec_context.extradata or b"")[4:] if name == "AV1" else b""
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
            coded = np.frombuffer(b"".join([self._prefix, *self._filter.filter(packet)]), np.uint8)
            data.bsl_data, data.bsl, self._prefix = coded.ctypes.data, len(coded), b""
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


def _copy(packet: Any) -> Any:
    """A filter or a decoder empties the packet that it is given."""
    copy = av.Packet(bytes(packet))
    copy.pts, copy.dts, copy.is_keyframe = packet.pts, packet.dts, packet.is_keyframe
    for side_data in packet.iter_sidedata():
        copy.set_sidedata(side_data)
    return copy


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

"""Makes packets into the bytes that NVDEC reads.

NVDEC knows nothing of the container, so those bytes must hold the stream's parameters. If they do
not, it gives no pictures and no error.
"""

from typing import Any

import av

# NVDEC's name for each codec, and the filter that gives its packets the form that NVDEC reads.
CODECS = {
    "h264": ("H264", "h264_mp4toannexb"),
    "hevc": ("HEVC", "hevc_mp4toannexb"),
    "av1": ("AV1", "null"),
    "vp9": ("VP9", "null"),
}
# The start of a VP9 key frame has its size and its colours.
_VP9_HEADER_BYTES = 9
_START_CODES = b"\0\0\1", b"\0\0\0\1"
# MP4 and Matroska put four bytes of their own, of which this is the first, before AV1's header.
_AV1_RECORD = b"\x81"


class Unsupported(Exception):
    """Says why NVDEC is not used."""


class Parameters:
    """Follows a stream's parameters, such as its size, from one key frame to the next."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._codec = stream, stream.codec_context.codec.canonical_name
        # The last that a key frame has had. They are empty if none has had any.
        self._last: bytes | None = None
        self._extractor: Any = None

    def change_at(self, key_frame: Any) -> bool:
        """The first key frame counts as a change."""
        before, self._last = self._last, self._of(key_frame) or self._last or b""
        return before != self._last

    def _of(self, key_frame: Any) -> bytes:
        if self._codec not in CODECS:
            return b""
        if self._codec == "vp9":
            return bytes(key_frame)[:_VP9_HEADER_BYTES]
        filters = f"{CODECS[self._codec][1]},extract_extradata"
        self._extractor = self._extractor or av.BitStreamFilterContext(filters, self._stream)
        return b"".join(
            bytes(it.get_sidedata("new_extradata"))
            for it in self._extractor.filter(copy(key_frame))
            if it.has_sidedata("new_extradata")
        )

    def bitstream(self) -> "Bitstream":
        """For a new decoder, which starts at the key frame of the last change."""
        return Bitstream(self._stream, b"" if self._last else self._from_container())

    def _from_container(self) -> bytes:
        """Many cameras send them only once, when the connection is made."""
        header: bytes = self._stream.codec_context.extradata or b""
        if self._codec == "av1":
            header = header[4:] if header.startswith(_AV1_RECORD) else header
        elif not header.startswith(_START_CODES):
            header = b""
        if not header:
            raise Unsupported("its first key frame lacks the stream's parameters")
        return header


class Bitstream:
    def __init__(self, stream: Any, header: bytes) -> None:
        self.codec, form = CODECS[stream.codec_context.codec.canonical_name]
        self._filter, self._header = av.BitStreamFilterContext(form, stream), header

    def read(self, packet: Any) -> bytes:
        header, self._header = self._header, b""
        return b"".join([header, *self._filter.filter(packet)])


def copy(packet: Any) -> Any:
    """A filter or a decoder empties the packet that it is given."""
    new = av.Packet(bytes(packet))
    new.pts, new.dts, new.is_keyframe = packet.pts, packet.dts, packet.is_keyframe
    for side_data in packet.iter_sidedata():
        new.set_sidedata(side_data)
    return new

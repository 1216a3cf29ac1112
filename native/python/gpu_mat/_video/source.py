"""Opens a file or a URL, and gives the packets of its video. PyAV does this for both decoders."""

import re
from collections.abc import Iterator
from typing import Any

import av

# These may be files as well as live.
_FILE_SCHEMES = "http", "https", "ftp", "sftp", "file"
_TS_PACKET_BYTES = 188, 192, 204
# Matroska's last packet may have no duration.
_SLACK_SECONDS = 0.25


class Failure(Exception):
    """Its arguments are the reason and the message of a `GpuMat.Error`."""


class Source:
    def __init__(self, location: str) -> None:
        """`location` is an absolute path or a URL."""
        self._location, self.is_url = location, not location.startswith("/")
        self.name = location
        if self.is_url:
            # A password may be in any other part, and may hold the characters that end a part.
            scheme, _, rest = location.partition("://")
            plain = re.fullmatch(r"(?:[^@/?#]*@)?([\w.:\[\]-]*)(?:[/?#][^@]*)?", rest)
            self.name = f"{scheme}://{plain[1] if plain else '...'}"
        self.is_live = self.is_url

    def open(self, timeout: float | None) -> Any:
        """The container, which the caller closes."""
        options = {"rtsp_transport": "tcp"} if self._location.startswith("rtsp") else {}
        try:
            # The prefix keeps FFmpeg from taking a part of the path for a protocol.
            url = self._location if self.is_url else f"file:{self._location}"
            container = av.open(url, options=options, timeout=timeout)
        except av.FFmpegError as error:
            raise self.failure(error) from None
        is_file = self._location.partition(":")[0] in _FILE_SCHEMES and container.duration
        self.is_live = self.is_url and not is_file
        return container

    def video(self, container: Any) -> Any:
        streams = container.streams.video
        cover = av.stream.Disposition.attached_pic
        # FFmpeg would play a text file, and a song's cover.
        streams = [it for it in streams if not it.disposition & cover and it.codec_context]
        if not streams or container.format.name == "tty":
            raise Failure("invalid_video", f"{self.name} has no video that FFmpeg can decode")
        best = container.streams.best("video")
        return best if best in streams else streams[0]

    def packets(self, container: Any, stream: Any) -> Iterator[Any]:
        """From the first key frame on. After the last whole one, it raises if the file is cut."""
        held, end, has_begun = None, 0.0, False
        try:
            for packet in container.demux():
                if packet.pts is not None:
                    end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
                if packet.stream_index != stream.index or not packet.size:
                    continue
                if not (has_begun := has_begun or packet.is_keyframe):
                    continue
                # Only the end of a file shows whether its last packet is whole.
                if not self.is_live:
                    packet, held = held, packet
                if packet is not None:
                    yield packet
        except av.FFmpegError as error:
            if held is not None and not held.is_corrupt:
                yield held
            raise self.failure(error, has_begun) from None
        if self.is_live:
            raise Failure("unreachable", f"{self.name} has ended its stream")
        is_torn = held is None or held.is_corrupt or self._ends_in_a_packet(container)
        if not is_torn:
            yield held
        if is_torn or self._is_short(container, stream, end):
            raise Failure("invalid_video", f"{self.name} is cut short")

    def _ends_in_a_packet(self, container: Any) -> bool:
        is_ts = container.format.name == "mpegts" and container.size > 0
        return is_ts and all(container.size % it for it in _TS_PACKET_BYTES)

    def _is_short(self, container: Any, stream: Any, end: float) -> bool:
        if "mp4" in container.format.name and len(stream.index_entries) and container.size > 0:
            last = stream.index_entries[-1]
            return bool(last.pos + last.size > container.size)
        seconds = (container.duration or 0) / av.time_base
        return "matroska" in container.format.name and end < seconds - _SLACK_SECONDS

    def failure(self, error: Any, has_begun: bool = False) -> Failure:
        """FFmpeg's own text has the whole URL, so only the cause is taken from it."""
        cause = error.strerror
        if isinstance(error, (av.ExitError, TimeoutError)):
            return Failure("timeout", f"{self.name} has not answered in time")
        if self.is_url and (self.is_live or not isinstance(error, av.InvalidDataError)):
            return Failure("unreachable", f"{self.name} cannot be read: {cause}")
        if isinstance(error, (FileNotFoundError, PermissionError, IsADirectoryError)):
            reason = "not_found" if isinstance(error, FileNotFoundError) else "system"
            return Failure(reason, f"{self.name} cannot be read: {cause}")
        what = "is damaged" if has_begun else "is not a video, or lacks its index"
        return Failure("invalid_video", f"{self.name} {what}: {cause}")

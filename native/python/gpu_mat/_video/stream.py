"""One stream: a thread makes its frames, and an async generator gives them to the node.

An item is `(mat, index, time, yuv)`, or `(reason, message)` for the error that ends the stream, or
None, which only shows that the worker is alive.
"""

import asyncio
import collections
import contextvars
import logging
import math
import os
import threading
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

import av

from gpu_mat._video.decoders import Decoder, Picture
from gpu_mat._video.source import Failure, Source

_HEARTBEAT_SECONDS = 1.0
_PAUSES_SECONDS = 0.25, 5.0
# The frames that wait for a consumer that takes every one.
_AHEAD = 1


class Stream:
    def __init__(
        self,
        source: bytes,
        mode: str | None,
        fps: float | None,
        timeout: int | None,
        reconnect: bool,
    ) -> None:
        self.source, self.clock = Source(os.fsdecode(source)), _Clock(fps)
        self.timeout = None if timeout is None else timeout / 1000
        self._mode, self._reconnect = mode, reconnect

    @property
    def is_latest(self) -> bool:
        return self._mode == "latest" if self._mode else self.source.is_live

    async def items(self) -> AsyncIterator[object]:
        pause = _PAUSES_SECONDS[0]
        while True:
            reader = _Reader(self)
            try:
                while slot := await reader.next():
                    was_frame = slot[0] is not None
                    yield slot.pop()
                    pause = _PAUSES_SECONDS[0] if was_frame else pause
                    # The worker runs one item ahead. If that were a frame, it would grow old meanwhile.
                    if was_frame and self.is_latest:
                        yield None
                return
            except Failure as failure:
                reason, message = failure.args
            finally:
                reader.stop()
            if not (
                self._reconnect and self.source.is_live and reason in ("timeout", "unreachable")
            ):
                yield reason, message.encode(errors="backslashreplace").decode()
                return
            if pause == _PAUSES_SECONDS[0]:
                logging.getLogger("gpu_mat").warning("Reconnecting, because %s", message)
            for _ in range(steps := math.ceil(pause / _HEARTBEAT_SECONDS)):
                await asyncio.sleep(pause / steps)
                yield None
            pause = min(2 * pause, _PAUSES_SECONDS[1])
            self.clock.skip_gap()


class _Clock:
    """Numbers the frames, gives them times that start at 0 and never go back, and applies `fps`."""

    def __init__(self, fps: float | None) -> None:
        self._fps, self._index, self._slot = fps, -1, -1
        self._time = self._step = 0.0
        # What is added to a frame's own time, and when the last frame came.
        self._offset: float | None = None
        self._seen = time.monotonic()

    def skip_gap(self) -> None:
        self._offset = None

    def place(self, own: float | None, usual_step: float) -> tuple[int, float] | None:
        """A frame's index and its time in ms, unless it is to be skipped."""
        now, self._index = time.monotonic(), self._index + 1
        following = self._time + (self._step or usual_step) if self._index else 0.0
        if own is not None and self._offset is None:
            self._offset = (
                max(following, self._time + (now - self._seen) * 1000) if self._index else 0
            ) - own
        elif own is not None and self._offset is not None and own + self._offset < self._time:
            self._offset = following - own
        at = following if own is None or self._offset is None else own + self._offset
        self._step, self._time, self._seen = min(at - self._time, usual_step), at, now
        if self._fps:
            # Containers round their times, some to a millisecond.
            slot, before = math.floor((at + 0.5) * self._fps / 1000), self._slot
            self._slot = slot
            if slot == before:
                return None
        return self._index, round(at, 3)


class _Reader:
    """One connection, and its thread. That may be stuck in FFmpeg, so nothing ever waits for it."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._loop = stream, asyncio.get_running_loop()
        self._frames: collections.deque[object] = collections.deque()
        self._room = threading.Semaphore(_AHEAD)
        self._changed = asyncio.Event()
        # True after the last frame, or what has gone wrong.
        self._end: bool | Exception = False
        self._is_stopped = False
        self._decoder: Decoder | None = None
        self._heard = time.monotonic()
        run = contextvars.copy_context().run
        threading.Thread(target=run, args=[self._run], name="gpu_mat_video", daemon=True).start()

    async def next(self) -> list[object]:
        """A list of the next item, or an empty one at the end."""
        began, timeout = time.monotonic(), self._stream.timeout
        while not self._frames and self._end is False:
            left = (math.inf if timeout is None else self._heard + timeout) - time.monotonic()
            if left <= 0:
                name = self._stream.source.name
                raise Failure("timeout", f"{name} has sent no video for {timeout} s")
            if (beat := began + _HEARTBEAT_SECONDS - time.monotonic()) <= 0:
                return [None]
            alarm = self._loop.call_later(min(left, beat), self._changed.set)
            await self._changed.wait()
            self._changed.clear()
            alarm.cancel()
        if self._frames:
            # The thread may have been waiting for this room, and not for the source.
            if not self._stream.is_latest:
                self._heard = time.monotonic()
                self._room.release()
            return [self._frames.popleft()]
        if isinstance(self._end, Exception):
            raise self._end
        return []

    def stop(self) -> None:
        self._is_stopped = True
        self._frames.clear()
        self._room.release()
        if self._decoder:
            # A thread that is using the engine keeps it until that step has ended.
            threading.Thread(target=self._decoder.close, daemon=True).start()

    def _run(self) -> None:
        source = self._stream.source
        try:
            with source.open(self._stream.timeout) as container:
                self._read(container, source.video(container))
        except av.FFmpegError as error:
            self._finish(source.failure(error, has_begun=True))
        except Exception as error:  # noqa: BLE001
            self._finish(error.with_traceback(None) if isinstance(error, Failure) else error)
        else:
            self._finish(True)

    def _finish(self, end: bool | Exception) -> None:
        self._end, self._decoder = end, None
        self._loop.call_soon_threadsafe(self._changed.set)

    def _read(self, container: Any, video: Any) -> None:
        if self._stream.is_latest:
            self._frames = collections.deque(maxlen=1)
        tick, step = float(video.time_base) * 1000, 1000 / float(video.guessed_rate or 25)
        for picture in self._pictures(container, video):
            if self._is_stopped:
                return
            self._heard = time.monotonic()
            place = self._stream.clock.place(
                None if picture.pts is None else picture.pts * tick, step
            )
            if place is None:
                continue
            if not self._stream.is_latest:
                self._room.acquire()
            if not self._is_stopped:
                self._frames.append((picture.copy(), *place, tuple(picture.yuv)))
                self._loop.call_soon_threadsafe(self._changed.set)

    def _pictures(self, container: Any, video: Any) -> Iterator[Picture]:
        source = self._stream.source
        decoder = self._decoder = Decoder(video, source.is_live)
        try:
            for index, packet in enumerate(source.packets(container, video)):
                if self._is_stopped:
                    return
                # A camera whose packets make no pictures has stalled too. A file ends by itself.
                if index == 0 or not source.is_live:
                    self._heard = time.monotonic()
                try:
                    yield from decoder.decode(packet)
                except av.InvalidDataError:
                    # A camera recovers at its next key frame.
                    if not source.is_live:
                        raise
        except (Failure, av.FFmpegError):
            yield from decoder.flush()
            raise
        yield from decoder.flush()

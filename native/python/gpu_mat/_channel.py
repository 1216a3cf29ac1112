"""Publishes on, and subscribes to, a channel that an Elixir node has started."""

import base64
import contextlib
import logging
import time
import weakref
from typing import Any, Literal, Self

from gpu_mat import _native, _options, _settings
from gpu_mat._error import Error
from gpu_mat._native import Mat

_PREFIX = "gpumat:"
# A wait of this many milliseconds makes a subscriber ask whether it is starving.
_STARVING = 2_000
# No message starts with this byte. The text after it says why a `meta` could not become one.
_NO_MESSAGE = b"\xc1"


class Subscription:
    """What `Channel.subscribe` returns: an iterable of `(frame, meta)`, for one thread at a time.

    Iterating releases each frame when the next is taken, and ends when the channel is stopped. `seq`
    counts the published frames from 1, and `skipped` is the number missed just before; both are those
    of the last frame taken. The subscription ends with `close`, a `with` block, or its collection.
    """

    __module__ = "gpu_mat"

    def __init__(self, link: _native.Subscriber, latest: bool, timeout: int | None) -> None:
        self.seq = 0
        self.skipped = 0
        self._link = link
        self._latest = latest
        self._timeout = timeout
        self._warnings: set[str] = set()
        # The frame that iteration has lent.
        self._lent: Mat | None = None

    def recv(self, timeout: int | None = 5_000) -> tuple[Mat, Any]:
        """The next frame, which the caller must release, and its `meta`.

        After the last frame the error's reason is "closed" if the channel was stopped, and
        "owner_down" if it crashed. A "timeout" names who holds the frames, if that is its cause. A
        frame that has arrived but did not open in time is the result of the next call. A `meta`
        that no message can carry arrives as the `Error` that says why.
        """
        return self._recv(_options.milliseconds(timeout, "timeout"))

    def _recv(self, limit: int | None) -> tuple[Mat, Any]:
        if not self._link.wait(0):
            limit = self._wait(limit)
        try:
            frame, self.seq, self.skipped, message = self._link.open(limit)
        except Error as error:
            if error.reason != "timeout":
                self._link.give_up()
            raise
        return frame, self._meta(message, limit)

    def _meta(self, message: bytes, limit: int | None) -> Any:
        try:
            if message.startswith(_NO_MESSAGE):
                raise Error("invalid_message", message[1:].decode(errors="replace"))
            return _native.loads_with_mats(message, limit, _settings.socket_dir)[0]
        except Error as error:
            self._warn_once("a frame's meta is an Error in place of its value", str(error))
            return error.with_traceback(None)

    def _warn_once(self, what: str, why: str) -> None:
        if what not in self._warnings:
            self._warnings.add(what)
            logging.getLogger("gpu_mat").warning("%s: %s", what, why)

    def _wait(self, limit: int | None) -> int | None:
        """Waits for a frame, and gives the time that is left."""
        start = time.monotonic()
        if limit is None or limit > _STARVING:
            if self._link.wait(_STARVING):
                return _left(limit, start)
            if why := self._link.explain():
                self._warn_once("a subscriber is starving", why)
        if self._link.wait(_left(limit, start)):
            return _left(limit, start)
        # A caller that polls is not kept waiting for an explanation. A "latest" subscriber's frame
        # comes only on request, so that one waits for the channel's answer in any case.
        why = self._link.explain() if self._latest or limit != 0 else None
        if self._link.wait(0):
            return 0
        raise Error("timeout", f"no frame arrived within {limit} ms" + (f": {why}" if why else ""))

    def close(self) -> None:
        """Ends the subscription. Frames from `recv`, and arrays made from any frame, stay valid."""
        self._link.close()
        self._release_lent()

    def _release_lent(self) -> None:
        lent, self._lent = self._lent, None
        if lent is not None:
            lent.release()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Mat, Any]:
        self._release_lent()
        try:
            received = self._recv(self._timeout)
        except Error as error:
            if error.reason == "closed":
                raise StopIteration from None
            raise
        self._lent = received[0]
        return received

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()


class Channel:
    """A channel of an Elixir node on this machine, by the text from `GpuMat.Channel.address/1`.

    `shape` and `dtype` are those of a whole buffer. Any thread can use a channel, and so can a forked
    child, though not its parent's loans and subscriptions. `timeout` is for reaching the node.
    """

    __module__ = "gpu_mat"

    def __init__(self, address: str, *, timeout: int | None = 5_000) -> None:
        self._address = _parse(address)
        self._timeout = _options.milliseconds(timeout, "timeout")
        self.address = address
        self.shape, self.dtype = _native.describe_channel(self._address)
        self._attach()

    def _attach(self) -> None:
        self._link = _native.Publisher(self._address, self._timeout, _settings.socket_dir)
        # Each slot's last loan, which publishing any view of it releases.
        self._loans: dict[int, weakref.ref[Mat]] = {}

    def subscribe(
        self,
        mode: Literal["every", "latest"] = "every",
        *,
        max_held: int = 2,
        timeout: int | None = None,
    ) -> Subscription:
        """Subscribes to the frames that are published from now on.

        mode: "every" gets all frames, and makes `loan` wait when it falls behind. "latest" gets the
            newest frame each time that it asks, and never holds up the publisher.
        max_held: how many frames it has at once. The default leaves room for an array that still
            holds the last frame while the next is awaited.
        timeout: the longest that iterating waits for a frame.
        """
        latest = _options.is_second(mode, "mode", "every", "latest")
        wanted = (latest, _options.integer(max_held, "max_held", 1, _options.MAX_COUNT))
        limit = _options.milliseconds(timeout, "timeout")
        try:
            link = _native.Subscriber(self._address, wanted, self._timeout, _settings.socket_dir)
        except Error as error:
            if error.reason != "limit":
                raise
            raise Error("limit", f"{error.message}. This one has max_held={max_held}") from None
        return Subscription(link, latest, limit)

    def loan(self, timeout: int | None = 5_000) -> Mat:
        """A writable frame, once one is free. It holds an older frame's bytes.

        The loan ends with `publish`, or when the mat is released. A "timeout" names who holds the
        frames.
        """
        limit = _options.milliseconds(timeout, "timeout")
        try:
            slot, frame = self._link.loan(limit)
        except Error as error:
            if error.reason != "wrong_node":
                raise
            # This is a forked child, which needs a link of its own.
            self._attach()
            slot, frame = self._link.loan(limit)
        self._loans[slot] = weakref.ref(frame)
        return frame

    def publish(self, frame: object, meta: object = None, *, stream: int | None = None) -> None:
        """Waits for the writes to a loaned frame, releases it, and sends it to the subscribers.

        frame: the loan, or a view of it: a `Mat`, or any library's array. Subscribers get that view.
            An array that was made from the loan keeps its buffer from being lent again, and must
            not be written any more.
        meta: a value as for `dumps`, with no arrays in it.
        stream: the address of the live CUDA stream that has all pending work on the frame. Without
            it, this waits for the whole device if the frame was given to another library.
        """
        slot, is_sent = self._link.publish(frame, meta, stream, self._timeout)
        loan = self._loans.pop(slot, None)
        if isinstance(frame, Mat):
            frame.release(stream=stream)
        if loan is not None and (whole := loan()) is not None and whole is not frame:
            whole.release(stream=stream)
        if not is_sent:
            self._link.flush(self._timeout)

    def close(self) -> None:
        """Ends this object's loaning and publishing. Its subscriptions and the channel go on."""
        self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (self.address,)

    def __repr__(self) -> str:
        return f"<gpu_mat.Channel {self.dtype}{list(self.shape)}>"


def _left(limit: int | None, start: float) -> int | None:
    return limit and max(limit - int((time.monotonic() - start) * 1000), 0)


def _parse(address: object) -> bytes:
    expected = "expected the text from GpuMat.Channel.address/1"
    if not isinstance(address, str):
        raise TypeError(f"{expected}, got {type(address).__name__}")
    if (text := address.strip()).startswith(_PREFIX):
        with contextlib.suppress(ValueError):
            return base64.urlsafe_b64decode(text.removeprefix(_PREFIX) + "==")
    raise ValueError(f"{expected}, got {address[:40]!r}")

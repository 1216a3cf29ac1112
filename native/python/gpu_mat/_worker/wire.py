"""The socket to the node, and the packets on it. lib/gpu_mat/python/wire.ex describes each."""

import os
import select
import socket
import struct
import sys
import threading
import time
from typing import NamedTuple, NoReturn

PROTOCOL = 2

# From the node.
CALL, BATCH, LONE_BATCH, STREAM, OBJECT, CLOSE, NEXT, CANCEL, QUIT = b"cblsoznxq"
# To the node.
RESULT, ITEM, DONE, RAISED, BROKEN, UNOPENED = b"rydefu"

# A packet's length, its kind and its request's id. The length counts the last two as well.
_HEADER = struct.Struct(">IBQ")
_COUNTED = _HEADER.size - 4
# A request's patience, its object, and the length of its function's name.
_REQUEST = struct.Struct(">IQI")
_REQUESTS = frozenset([CALL, BATCH, LONE_BATCH, STREAM, OBJECT, CLOSE])
_CHUNK = 1 << 16
# `struct ucred`: the pid, the uid and the gid.
_CREDENTIALS = struct.Struct("iII")


class Packet(NamedTuple):
    kind: int
    id: int
    # A request's message, or an order's further ids.
    body: bytes
    # The others are those of a request.
    function: str = ""
    # How many ms to wait for the owners of the arguments. None is for no limit.
    patience: int | None = None
    # The id of the object to make, use or close. It is 0 for a function of the script.
    object: int = 0

    def ids(self) -> tuple[int, ...]:
        """The requests that an order is for."""
        return self.id, *struct.unpack(f">{len(self.body) // 8}Q", self.body)


def packet(kind: int, request: int, body: bytes) -> bytes:
    return _HEADER.pack(_COUNTED + len(body), kind, request) + body


class Node:
    """Any thread may send. One at a time may receive."""

    def __init__(self, listener: socket.socket) -> None:
        with listener:
            while True:
                self.socket = listener.accept()[0]
                peer = self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                if _CREDENTIALS.unpack(peer)[1] == os.geteuid():
                    break
                self.socket.close()
        # What has been received, and how much of it has been read.
        self._buffer, self._at = b"", 0
        self._sending = threading.Lock()
        self._poll = select.poll()
        self._poll.register(self.socket, select.POLLIN)
        # A child that kept the socket open would hide this process's death from the node.
        os.register_at_fork(after_in_child=self.socket.close)

    def has_buffered(self) -> bool:
        return self._at < len(self._buffer)

    def has_packet(self) -> bool:
        """Whether one has begun to arrive."""
        return self._at < len(self._buffer) or bool(self._poll.poll(0))

    def linger(self, seconds: float) -> None:
        """Polls for the next packet, which often comes sooner than this process could be woken."""
        end = time.monotonic() + seconds
        while time.monotonic() < end and not self.has_packet():
            os.sched_yield()

    def receive(self) -> Packet:
        """Exits if the node has closed the socket."""
        size, kind, request = _HEADER.unpack(self._read(_HEADER.size))
        size -= _COUNTED
        if kind not in _REQUESTS:
            return Packet(kind, request, self._read(size) if size else b"")
        patience, target, length = _REQUEST.unpack(self._read(_REQUEST.size))
        name = self._read(length).decode()
        body = self._read(size - _REQUEST.size - length)
        return Packet(kind, request, body, name, patience or None, target)

    def _read(self, size: int) -> bytes:
        if (missing := self._at + size - len(self._buffer)) > 0:
            parts, large = [self._buffer[self._at :]], missing > _CHUNK
            while missing > 0:
                parts.append(
                    self._recv(missing, socket.MSG_WAITALL) if large else self._recv(_CHUNK, 0)
                )
                missing -= len(parts[-1])
            self._buffer, self._at = b"" if large else b"".join(parts), 0
            if large:
                return b"".join(parts)
        self._at += size
        return self._buffer[self._at - size : self._at]

    def _recv(self, size: int, flags: int) -> bytes:
        try:
            return self.socket.recv(size, flags) or sys.exit()
        except ConnectionError:
            sys.exit()

    def send(self, kind: int, request: int, body: bytes = b"") -> None:
        self.write(packet(kind, request, body))

    def write(self, packets: bytes) -> None:
        try:
            with self._sending:
                self.socket.sendall(packets)
        except ConnectionError:
            sys.exit()

    def send_last(self, kind: int, request: int, body: bytes) -> NoReturn:
        """Waits until the node has read it, since the guard's report of an exit could overtake it."""
        try:
            self.send(kind, request, body)
            while self.receive().kind != QUIT:
                pass
        finally:
            os._exit(1)

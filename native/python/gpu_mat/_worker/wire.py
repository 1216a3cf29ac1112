"""The socket to the node, and the packets on it. lib/gpu_mat/python/wire.ex describes each."""

import io
import os
import select
import socket
import struct
import sys
import time
from typing import NamedTuple, NoReturn

PROTOCOL = 2

# From the node.
CALL, BATCH, LONE_BATCH, STREAM, NEXT, CANCEL, QUIT = b"cblsnxq"
# To the node.
RESULT, ITEM, DONE, RAISED, BROKEN, UNOPENED = b"rydefu"

# A packet's length, its kind and its request's id. The length counts the last two as well.
_HEADER = struct.Struct(">IBQ")
_COUNTED = _HEADER.size - 4
# A request's patience, and the length of its function's name.
_REQUEST = struct.Struct(">II")
# `struct ucred`: the pid, the uid and the gid.
_CREDENTIALS = struct.Struct("iII")


class Packet(NamedTuple):
    kind: int
    id: int
    # A message, if the kind has one.
    body: bytes
    # The last two are those of a request.
    function: str = ""
    # How many ms to wait for the owners of the arguments. None is for no limit.
    patience: int | None = None


class Node:
    def __init__(self, listener: socket.socket) -> None:
        with listener:
            while True:
                self.socket = listener.accept()[0]
                peer = self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                if _CREDENTIALS.unpack(peer)[1] == os.geteuid():
                    break
                self.socket.close()
        self._read = io.BufferedReader(io.FileIO(self.socket.fileno(), closefd=False), 1 << 16).read
        self._poll = select.poll()
        self._poll.register(self.socket, select.POLLIN)
        # A child that kept the socket open would hide this process's death from the node.
        os.register_at_fork(after_in_child=self.socket.close)

    def linger(self, seconds: float) -> None:
        """Polls for the next packet, which often comes sooner than this process could be woken."""
        end = time.monotonic() + seconds
        while time.monotonic() < end and not self._poll.poll(0):
            os.sched_yield()

    def receive(self) -> Packet:
        """Exits if the node has closed the socket."""
        try:
            size, kind, request = _HEADER.unpack(self._read(_HEADER.size))
            size -= _COUNTED
            name, patience = b"", 0
            if kind in (CALL, BATCH, LONE_BATCH, STREAM):
                patience, length = _REQUEST.unpack(self._read(_REQUEST.size))
                name = self._read(length)
                size -= _REQUEST.size + length
            if len(body := self._read(size)) == size:
                return Packet(kind, request, body, name.decode(), patience or None)
        except (ConnectionError, struct.error):
            pass
        sys.exit()

    def send(self, kind: int, request: int, body: bytes = b"") -> None:
        try:
            self.socket.sendall(_HEADER.pack(_COUNTED + len(body), kind, request) + body)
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

"""Runs many calls at once.

The main thread runs the event loop, and each call starts on a thread of a pool. One more thread
reads the socket, so that requests and cancellations arrive even while a coroutine blocks the loop.
"""

import asyncio
import contextlib
import contextvars
import os
import socket
import sys
import threading
from collections.abc import Callable, Coroutine
from types import ModuleType
from typing import Any, NoReturn

from gpu_mat._worker import lanes, script, wire
from gpu_mat._worker.call import Call, Reply
from gpu_mat._worker.threads import Threads


class Parallel:
    def __init__(
        self, node: wire.Node, module: ModuleType, drain: Callable[[], None], concurrency: int
    ) -> None:
        self.node, self.module, self._drain = node, module, drain
        self._loop = script.event_loop()
        self._threads = Threads(_with_this_grad_mode(), concurrency)
        self._calls: dict[int, Call] = {}
        # The loop keeps only weak references to its tasks.
        self._tasks: set[asyncio.Task[None]] = set()
        # The orders for the loop, and the items from it. Each goes in bulk, to save system calls.
        self._orders: list[tuple[Callable[[int], None], int]] = []
        self._items: list[bytes] = []
        self._broken = False
        lanes.start()

    def serve(self) -> None:
        """Returns when the node says to quit."""
        read, job = contextvars.copy_context().run, [self._guarded, self._read]
        threading.Thread(target=read, args=job, name="gpu_mat", daemon=True).start()
        try:
            self._loop.run_forever()
        finally:
            # Python waits for the pool's threads as it exits, and the node must not wait for that.
            for call in list(self._calls.values()):
                call.orders.put(wire.CANCEL)
            with contextlib.suppress(OSError):
                self.node.socket.shutdown(socket.SHUT_RDWR)

    def _read(self) -> None:
        while (packet := self.node.receive()).kind != wire.QUIT:
            if packet.kind not in (wire.NEXT, wire.CANCEL):
                self._calls[packet.id] = Call(self, packet)
                self.off_loop(self._calls[packet.id].run)
            else:
                self._order(packet)
            packet = wire.Packet(0, 0, b"")
            if self._orders and not self.node.has_buffered():
                self._loop.call_soon_threadsafe(_obey, self._orders)
                self._orders = []
        if not self._broken:
            self._drain()
        # The calls that are left are stuck, and would keep Python from exiting.
        if self._broken or self._calls:
            os._exit(1)
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _order(self, packet: wire.Packet) -> None:
        # An order can cross the end of its request.
        for call in filter(None, map(self._calls.get, packet.ids())):
            call.order(packet.kind)

    def _guarded(self, job: Callable[[], None]) -> None:
        """What a call does not catch, such as `sys.exit`, ends the worker from its main thread."""
        try:
            job()
        except BaseException as error:  # noqa: BLE001
            self._loop.call_soon_threadsafe(_exit, error)

    def on_loop(self, rest: Coroutine[Any, Any, None]) -> None:
        self._loop.call_soon_threadsafe(self._start, rest)

    def _start(self, rest: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(rest)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def off_loop(self, job: Callable[[], None]) -> None:
        self._threads.submit(contextvars.copy_context().run, self._guarded, job)

    async def wait(self, job: Callable[[], None]) -> None:
        await self._loop.run_in_executor(self._threads, contextvars.copy_context().run, job)

    def soon(self, job: Callable[[int], None], order: int) -> None:
        self._orders.append((job, order))

    def send_from_loop(self, request: int, item: bytes) -> None:
        if not self._items:
            self._loop.call_soon(self._send_items)
        self._items.append(wire.packet(wire.ITEM, request, item))

    def _send_items(self) -> None:
        items, self._items = self._items, []
        self.node.write(b"".join(items))

    def read_orders(self, call: Call, wait: bool) -> None:
        pass

    def reply(self, request: int, reply: Reply) -> None:
        del self._calls[request]
        self._broken |= reply[0] == wire.BROKEN
        self.node.send(reply[0], request, reply[1])


def _obey(orders: list[tuple[Callable[[int], None], int]]) -> None:
    for job, order in orders:
        job(order)


def _exit(error: BaseException) -> NoReturn:
    if not isinstance(error, SystemExit):
        sys.excepthook(type(error), error, error.__traceback__)
    sys.exit(error.code if isinstance(error, SystemExit) else 1)


def _with_this_grad_mode() -> Callable[[], object]:
    """PyTorch keeps it for each thread, so a `setup` that turns it off would not reach the calls."""
    torch = sys.modules.get("torch")
    enabled = torch is None or torch.is_grad_enabled()
    return lambda: torch and torch.set_grad_enabled(enabled)

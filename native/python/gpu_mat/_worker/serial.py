"""Runs one call at a time on the main thread, which also runs the event loop if there is one."""

import threading
from collections.abc import Callable, Coroutine
from types import ModuleType
from typing import Any

from gpu_mat._worker import script, wire
from gpu_mat._worker.call import Call, Reply

_ORDERS = wire.NEXT, wire.CANCEL


class Serial:
    def __init__(self, node: wire.Node, module: ModuleType, linger: float) -> None:
        self.node, self.module, self._linger = node, module, linger
        self._call: Call | None = None
        self._watching = False
        # The script's threads read the socket too, through `gpu_mat.cancelled`.
        self._reading = threading.RLock()

    def serve(self) -> None:
        """Returns when the node says to quit."""
        while True:
            if script.has_event_loop():
                self._run_loop_until_packet()
            else:
                self.node.linger(self._linger)
            if (packet := self.node.receive()).kind == wire.QUIT:
                return
            # An order can cross the end of its request.
            if packet.kind not in _ORDERS:
                call = self._call = Call(self, packet)
                del packet
                call.run()

    def _run_loop_until_packet(self) -> None:
        loop = script.event_loop()
        # One turn at least, so that calls in close succession do not starve the script's tasks.
        loop.stop()
        loop.run_forever()
        self.node.linger(self._linger)
        if not self.node.has_packet():
            loop.add_reader(self.node.socket, loop.stop)
            loop.run_forever()
            loop.remove_reader(self.node.socket)

    def on_loop(self, rest: Coroutine[Any, Any, None]) -> None:
        loop, call = script.event_loop(), self._call
        assert call is not None
        # To watch the socket costs more than many a call, so it begins with the loop's next turn.
        task = loop.create_task(rest)
        watch = loop.call_soon(self._watch, call)
        task.add_done_callback(lambda _: loop.stop())
        loop.run_forever()
        if not task.cancelled():
            task.result()
        watch.cancel()
        if self._watching:
            loop.remove_reader(self.node.socket)
            self._watching = False

    def _watch(self, call: Call) -> None:
        if call is self._call:
            self._watching = True
            script.event_loop().add_reader(self.node.socket, self.read_orders, call, False)
            if self.node.has_buffered():
                self.read_orders(call, False)

    def off_loop(self, job: Callable[[], None]) -> None:
        job()

    async def wait(self, job: Callable[[], None]) -> None:
        job()

    def soon(self, job: Callable[[int], None], order: int) -> None:
        # A cancellation may be read by the task itself, which must be suspended when it gets one.
        if order == wire.NEXT and threading.current_thread() is threading.main_thread():
            job(order)
        else:
            script.event_loop().call_soon_threadsafe(job, order)

    def send_from_loop(self, request: int, item: bytes) -> None:
        self.node.send(wire.ITEM, request, item)

    def read_orders(self, call: Call, wait: bool) -> None:
        # Whoever has the lock is reading for this call.
        if self._reading.acquire(blocking=wait):
            try:
                while call is self._call and (
                    call.orders.empty() if wait else self.node.has_packet()
                ):
                    if call.id in (packet := self.node.receive()).ids():
                        call.order(packet.kind)
            finally:
                self._reading.release()

    def reply(self, request: int, reply: Reply) -> None:
        # The next packet may be a request, which is for `serve` to read.
        with self._reading:
            self._call = None
        kind, body = reply
        (self.node.send_last if kind == wire.BROKEN else self.node.send)(kind, request, body)

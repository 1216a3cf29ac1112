"""One request, from its arguments to its last reply.

A call starts on a thread. If the script's function turns out to be asynchronous, the rest of the
call moves to the event loop. Its `Host` decides which thread that is, and passes on the node's orders.
"""

import logging
import queue
import traceback
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable
from types import AsyncGeneratorType, CoroutineType, GeneratorType, ModuleType
from typing import TYPE_CHECKING, Any, Protocol

import gpu_mat
from gpu_mat import _cancellation, _native, _settings
from gpu_mat._worker import faults, lanes, rows, script, wire
from gpu_mat._worker.arguments import Arguments, collect_when_idle

if TYPE_CHECKING:
    import asyncio

# A packet's kind and its body.
Reply = tuple[int, bytes]
# A list of one value. Whoever takes the value out is the only one to have it.
_Slot = list[Any]

_DONE = wire.DONE, b""
_END = object()
_objects: dict[int, object] = {}


class Host(Protocol):
    module: ModuleType
    node: wire.Node

    def on_loop(self, rest: Coroutine[Any, Any, None]) -> None:
        """Has the event loop run the rest of a call."""

    def off_loop(self, job: Callable[[], None]) -> None:
        """Runs a job that may block, where it does not delay other calls."""

    async def wait(self, job: Callable[[], None]) -> None:
        """Like `off_loop`, for a coroutine that goes on afterwards."""

    def soon(self, job: Callable[[int], None], order: int) -> None:
        """Has the event loop act on an order."""

    def send_from_loop(self, request: int, item: bytes) -> None: ...

    def read_orders(self, call: "Call", wait: bool) -> None:
        """Passes on the orders that have come for a call, unless a thread does that all the time."""

    def reply(self, request: int, reply: Reply) -> None: ...


class Call:
    _arguments: Arguments | None = None
    _lane: _native.Lane | None = None
    _on_loop = False
    _task: "asyncio.Task[Any] | None" = None
    _asked: "asyncio.Future[None]"
    cancelled = False

    def __init__(self, host: Host, request: wire.Packet) -> None:
        self._host, self._body = host, request.body
        self._kind, self.id, _, self._function, self._patience, self._object = request
        # For a plain generator, whose thread waits here between two items.
        self.orders: queue.SimpleQueue[int] = queue.SimpleQueue()

    def order(self, kind: int) -> None:
        """Takes a NEXT or a CANCEL, on any thread."""
        self.cancelled |= kind == wire.CANCEL
        if self._on_loop:
            self._host.soon(self._obey, kind)
        else:
            self.orders.put(kind)

    def _is_cancelled(self) -> bool:
        self._host.read_orders(self, wait=False)
        return self.cancelled

    def run(self) -> None:
        _cancellation.check.set(self._is_cancelled)
        self._lane = lanes.enter()
        if refusal := self._open():
            return self._host.reply(self.id, refusal)
        try:
            slot = [self._invoke()]
            if self._needs_loop(slot[0]):
                self._on_loop = True
            elif self._kind == wire.STREAM:
                reply = self._stream(slot)
            else:
                reply = (wire.RESULT, _dumps(slot)) if self._take_result(slot) else _DONE
        # A Rust extension's panic and a cancelled task are not of the class Exception.
        except BaseException as error:  # noqa: BLE001
            slot, reply = [], self._failure(error)
        if self._on_loop:
            self._host.on_loop(self._run_on_loop(slot))
        else:
            self._end(reply)

    def _open(self) -> Reply | None:
        body, self._body = self._body, b""
        try:
            if self._kind != wire.CLOSE:
                self._arguments = Arguments(body, self._patience)
        except gpu_mat.Error as error:
            if error.reason in ("timeout", "owner_down"):
                return wire.UNOPENED, gpu_mat.dumps((error.reason, error.message))
            return _describe(error)
        return None

    def _invoke(self) -> Any:
        if self._arguments is None:
            collect_when_idle()
            close = getattr(_objects.pop(self._object, None), "close", None)
            return close() if callable(close) else None
        positional, keywords = self._arguments.take()
        if self._kind == wire.LONE_BATCH:
            rows.make_writable(tuple(positional))
        if self._object and self._kind != wire.OBJECT:
            return getattr(_objects[self._object], self._function)(*positional, **keywords)
        return script.function(self._host.module, self._function)(*positional, **keywords)

    def _needs_loop(self, value: object) -> bool:
        return isinstance(value, CoroutineType) or (self._kind == wire.STREAM and _is_async(value))

    def _take_result(self, slot: _Slot) -> bool:
        """Leaves the value to send in the slot, and tells whether there is one."""
        if self._kind == wire.CLOSE:
            slot.clear()
            return False
        if self._kind == wire.OBJECT:
            _objects[self._object], slot[0] = slot[0], None
        elif isinstance(slot[0], (GeneratorType, AsyncGeneratorType)):
            raise TypeError(f"{self._function} is a generator: use GpuMat.Python.stream/4")
        elif self._kind != wire.CALL:
            slot[0] = rows.marked(slot[0])
        return True

    def _stream(self, source: _Slot) -> Reply:
        items = iter(source.pop())
        try:
            while (slot := [next(items, _END)])[0] is not _END:
                self._host.node.send(wire.ITEM, self.id, _dumps(slot))
                self._host.read_orders(self, wait=True)
                if self.orders.get() == wire.CANCEL:
                    break
        finally:
            if isinstance(items, GeneratorType):
                items.close()
        return _DONE

    async def _run_on_loop(self, slot: _Slot) -> None:
        """Results are encoded here too. On another thread, the next coroutine could overwrite them."""
        import asyncio

        self._task = asyncio.current_task()
        if self.cancelled:
            script.event_loop().call_soon(self._obey, wire.CANCEL)
        try:
            if isinstance(slot[0], CoroutineType):
                slot[0] = await slot[0]
            if self._kind == wire.STREAM:
                reply = await self._stream_on_loop(slot)
            elif self._take_result(slot):
                reply = wire.RESULT, await self._dumps_on_loop(slot)
            else:
                reply = _DONE
        except BaseException as error:  # noqa: BLE001
            slot.clear()
            gave_up = self.cancelled and isinstance(error, asyncio.CancelledError)
            reply = _DONE if gave_up else self._failure(error)
            traceback.clear_frames(error.__traceback__)
        self._task = None
        if (self._arguments and self._arguments.has_mats) or self._has_side_work():
            self._host.off_loop(lambda: self._end(reply))
        else:
            self._end(reply)

    async def _stream_on_loop(self, source: _Slot) -> Reply:
        items = aiter(source.pop()) if _is_async(source[0]) else _asynchronous(source.pop())
        new_future = script.event_loop().create_future
        try:
            while (slot := [await anext(items, _END)])[0] is not _END and not self.cancelled:
                item = await self._dumps_on_loop(slot)
                self._asked = new_future()
                self._host.send_from_loop(self.id, item)
                await self._asked
        finally:
            if isinstance(items, AsyncGeneratorType):
                # A cancellation that is still on its way must not interrupt the generator's cleanup.
                self._task = None
                await items.aclose()
        return _DONE

    async def _dumps_on_loop(self, slot: _Slot) -> bytes:
        message = _native.dumps_result(slot, _settings.socket_dir)
        if isinstance(message, bytes):
            return message
        await self._host.wait(message.wait)
        return message.finish()

    def _has_side_work(self) -> bool:
        return self._lane is not None and self._lane.has_side_work()

    def _obey(self, order: int) -> None:
        if order == wire.CANCEL:
            if self._task:
                self._task.cancel()
            self._task = None
        elif not self._asked.done():
            self._asked.set_result(None)

    def _failure(self, error: BaseException) -> Reply:
        if isinstance(error, SystemExit):
            raise error
        if self._kind == wire.CLOSE:
            # If the object's owner has exited, nobody else hears of it.
            logging.getLogger("gpu_mat").error("An object's close has failed", exc_info=error)
        reply = _describe(error)
        traceback.clear_frames(error.__traceback__)
        return reply

    def _end(self, reply: Reply) -> None:
        arguments, self._arguments = self._arguments, None
        try:
            # A later call may use what this one has left, and knows nothing of its streams.
            if self._lane and self._has_side_work():
                self._lane.finish_side_work()
            if arguments:
                arguments.end()
        except gpu_mat.Error as error:
            if reply[0] != wire.BROKEN:
                # The result's handles end with the worker.
                reply = wire.BROKEN, _describe(error)[1]
        self._host.reply(self.id, reply)


def _describe(error: BaseException) -> Reply:
    code = faults.cuda_breakage(error)
    return wire.BROKEN if code else wire.RAISED, gpu_mat.dumps(faults.describe(error, code))


def _dumps(slot: _Slot) -> bytes:
    message = _native.dumps_result(slot, _settings.socket_dir)
    return message if isinstance(message, bytes) else message.finish()


def _is_async(source: object) -> bool:
    return isinstance(source, AsyncIterable) and not isinstance(source, Iterable)


async def _asynchronous(source: Iterable[Any]) -> AsyncIterator[Any]:
    for item in source:
        yield item

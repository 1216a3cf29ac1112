"""Sets the worker up, and then runs each request and sends its reply."""

import contextlib
import os
import traceback
from collections.abc import AsyncIterable, Iterable, Iterator
from types import AsyncGeneratorType, GeneratorType, ModuleType
from typing import Any

import gpu_mat
from gpu_mat import _native, _settings
from gpu_mat._worker import faults, rows, script, wire
from gpu_mat._worker.arguments import Arguments
from gpu_mat._worker.sources import Sources

_DRAIN_MS = 10_000
_LINGER_SECONDS = 500e-6
_SET_UP = 0

# A packet's kind and its body.
_Reply = tuple[int, bytes]


def answer_all(node: wire.Node) -> None:
    try:
        settings = gpu_mat.loads(node.receive().body)
        module, sources = _set_up(node, settings)
    except SystemExit:
        raise
    except BaseException as error:  # noqa: BLE001
        node.send_last(wire.RAISED, _SET_UP, gpu_mat.dumps(faults.describe(error)))
    node.send(wire.RESULT, _SET_UP, gpu_mat.dumps(sources.files))
    linger = min(settings["busy_wait"] / 1e6, _LINGER_SECONDS)
    while (packet := node.receive()).kind != wire.QUIT:
        # These two can cross the end of their request.
        if packet.kind not in (wire.NEXT, wire.CANCEL):
            kind, body = _answer(node, module, packet)
            (node.send_last if kind == wire.BROKEN else node.send)(kind, packet.id, body)
            node.linger(linger)
    with contextlib.suppress(gpu_mat.Error):
        gpu_mat.drain(_DRAIN_MS)


def _set_up(node: wire.Node, settings: dict[str, Any]) -> tuple[ModuleType, Sources]:
    kind, source = settings["kind"], os.fsdecode(settings["source"])
    gpu_mat.configure(socket_dir=os.fsdecode(settings["socket_dir"]) or None)
    folder = os.path.dirname(source) if kind == "script" else os.getcwd()
    with Sources(folder, source.partition(".")[0], settings["sources"]) as sources:
        module = script.load(kind, source, sources)
        for name in settings["functions"]:
            script.function(module, name)
        init = gpu_mat.loads(node.receive().body, timeout=None)
        if hasattr(module, "setup"):
            script.finished(module.setup(init))
    return module, sources


def _answer(node: wire.Node, module: ModuleType, request: wire.Packet) -> _Reply:
    try:
        arguments = Arguments(request.body, request.patience)
    except gpu_mat.Error as error:
        if error.reason in ("timeout", "owner_down"):
            return wire.UNOPENED, gpu_mat.dumps((error.reason, error.message))
        return _failure(error)
    try:
        if request.kind == wire.STREAM:
            reply = _stream(node, request.id, _invoke(module, request, arguments))
        else:
            reply = wire.RESULT, _dumps([_result(module, request, arguments)])
    except SystemExit:
        raise
    # A Rust extension's panic and a cancelled task are not of the class Exception.
    except BaseException as error:  # noqa: BLE001
        reply = _failure(error)
        traceback.clear_frames(error.__traceback__)
    try:
        arguments.end()
    except gpu_mat.Error as error:
        if reply[0] != wire.BROKEN:
            # The result's handles end with the worker.
            reply = wire.BROKEN, _failure(error)[1]
    return reply


def _failure(error: BaseException) -> _Reply:
    code = faults.cuda_breakage(error)
    return wire.BROKEN if code else wire.RAISED, gpu_mat.dumps(faults.describe(error, code))


def _invoke(module: ModuleType, request: wire.Packet, arguments: Arguments) -> Any:
    positional, keywords = arguments.take()
    if request.kind == wire.LONE_BATCH:
        rows.make_writable(tuple(positional))
    return script.finished(script.function(module, request.function)(*positional, **keywords))


def _result(module: ModuleType, request: wire.Packet, arguments: Arguments) -> object:
    result = _invoke(module, request, arguments)
    if isinstance(result, (GeneratorType, AsyncGeneratorType)):
        raise TypeError(f"{request.function} is a generator: use GpuMat.Python.stream/4")
    return result if request.kind == wire.CALL else rows.marked(result)


def _dumps(slot: list[object]) -> bytes:
    return _native.dumps_result(slot, _settings.socket_dir)


def _stream(node: wire.Node, request: int, source: Any) -> _Reply:
    is_async = isinstance(source, AsyncIterable) and not isinstance(source, Iterable)
    items: Iterator[Any] = script.synchronous(source) if is_async else iter(source)
    end = object()
    try:
        while (slot := [next(items, end)])[0] is not end:
            node.send(wire.ITEM, request, _dumps(slot))
            while (order := node.receive()).id != request:
                pass
            if order.kind != wire.NEXT:
                break
    finally:
        if isinstance(items, GeneratorType):
            items.close()
    return wire.DONE, b""

"""Sets the worker up, and then has each request answered."""

import contextlib
import os
from types import ModuleType
from typing import Any

import gpu_mat
from gpu_mat._worker import faults, script, wire
from gpu_mat._worker.serial import Serial
from gpu_mat._worker.sources import Sources

_DRAIN_MS = 10_000
_LINGER_SECONDS = 500e-6
_SET_UP = 0


def answer_all(node: wire.Node) -> None:
    try:
        settings = gpu_mat.loads(node.receive().body)
        module, sources = _set_up(node, settings)
    except SystemExit:
        raise
    except BaseException as error:  # noqa: BLE001
        node.send_last(wire.RAISED, _SET_UP, gpu_mat.dumps(faults.describe(error)))
    node.send(wire.RESULT, _SET_UP, gpu_mat.dumps(sources.files))
    if settings["concurrency"] == 1:
        # On a lone core, polling takes the time in which the node would send the next call.
        linger = _LINGER_SECONDS if len(os.sched_getaffinity(0)) > 1 else 0
        Serial(node, module, min(settings["busy_wait"] / 1e6, linger)).serve()
        _drain()
    else:
        # It imports asyncio, which other workers may never need.
        from gpu_mat._worker.parallel import Parallel

        Parallel(node, module, _drain, settings["concurrency"]).serve()


def _set_up(node: wire.Node, settings: dict[str, Any]) -> tuple[ModuleType, Sources]:
    kind, source = settings["kind"], os.fsdecode(settings["source"])
    gpu_mat.configure(socket_dir=os.fsdecode(settings["socket_dir"]) or None)
    folder = os.path.dirname(source) if kind == "script" else os.getcwd()
    with Sources(folder, source.partition(".")[0], settings["sources"]) as sources:
        module = script.load(kind, source, sources)
        for name in settings["functions"]:
            script.function(module, name)
        script.set_up(module, gpu_mat.loads(node.receive().body, timeout=None))
    return module, sources


def _drain() -> None:
    """Waits until the last replies have been opened."""
    with contextlib.suppress(gpu_mat.Error):
        gpu_mat.drain(_DRAIN_MS)

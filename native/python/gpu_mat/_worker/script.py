"""Imports the user's script, finds its functions, and keeps its event loop."""

import contextvars
import functools
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from types import CoroutineType, ModuleType
from typing import TYPE_CHECKING, Any

from gpu_mat._worker.sources import Sources

if TYPE_CHECKING:
    import asyncio


def load(kind: str, source: str, sources: Sources) -> ModuleType:
    """`kind` is "script" for a file's path, or "module" for a name."""
    sys.argv[:] = [source]
    sys.path.insert(0, sources.folder)
    if kind == "script":
        return _import_script(source, sources)
    try:
        return importlib.import_module(source)
    except ModuleNotFoundError as error:
        error.add_note(f"Install it for {sys.executable}, or set the pool's python:, cd: or env:")
        raise


def _import_script(path: str, sources: Sources) -> ModuleType:
    """Imports it by its own name, so that its guard does not run and child processes can find it."""
    name = os.path.splitext(os.path.basename(path))[0]
    if name in sys.modules or "." in name:
        name = "__gpu_mat_script__"
    spec = sources.spec(name, path)
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def function(module: ModuleType, name: str) -> Callable[..., Any]:
    found: Callable[..., Any] | None = getattr(module, name, None)
    if found is not None and callable(found):
        return found
    own = [it for it, value in vars(module).items() if inspect.isfunction(value) and it[0] != "_"]
    raise AttributeError(
        f"{getattr(module, '__file__', module.__name__)} has no function {name!r}. "
        f"Define it at the top level, or call one of: {', '.join(own) or '(none)'}"
    )


def set_up(module: ModuleType, init: object) -> None:
    """Runs the script's `setup`, if it has one. Calls see the context variables that it sets."""
    if hasattr(module, "setup") and isinstance(result := module.setup(init), CoroutineType):
        context = contextvars.copy_context()
        _runner().run(result, context=context)
        for variable, value in context.items():
            variable.set(value)


@functools.cache
def _runner() -> Any:
    """It imports asyncio only now, since that would slow the start of every worker."""
    return importlib.import_module("asyncio").Runner()


def event_loop() -> "asyncio.AbstractEventLoop":
    """One for the worker's life, since clients and locks stay bound to the loop that they began on."""
    loop: asyncio.AbstractEventLoop = _runner().get_loop()
    return loop


def has_event_loop() -> bool:
    return _runner.cache_info().currsize > 0

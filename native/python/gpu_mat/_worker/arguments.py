"""Opens a call's arguments, and ends their leases before its reply."""

import gc
import threading
import time
from typing import Any

from gpu_mat import _native, _settings

_IDLE_SECONDS = 1


class Arguments:
    """`take` gives them away, so that nothing here keeps them."""

    def __init__(self, message: bytes, patience: int | None) -> None:
        self._value, mats = _native.loads_with_mats(message, patience, _settings.socket_dir)
        self._mats = _native.Arguments(mats) if mats else None
        self._promotions = _collector.promotions

    @property
    def has_mats(self) -> bool:
        return self._mats is not None

    def take(self) -> tuple[list[Any], dict[str, Any]]:
        """The positional arguments and the keywords."""
        value, self._value = self._value, None
        return value if isinstance(value, tuple) else (value, {})

    def end(self) -> None:
        """Lets the caller write to its mats again, unless the script has kept them on purpose."""
        _collector.calls += 1
        if self._mats is None or self._mats.end():
            return
        # A reference cycle may have them. What the call made is still young, and so quick to collect,
        # unless Python has collected meanwhile.
        promoted = _collector.promotions != self._promotions
        gc.collect(1)
        if not self._mats.end() and promoted:
            gc.collect()
        if not self._mats.end():
            _collector.watch()


def collect_when_idle() -> None:
    """For a closed object, which may be part of a reference cycle."""
    _collector.calls += 1
    _collector.watch()


class _Collector:
    """Collects when the worker falls idle, once a script has kept an argument. A later call may leave
    that in a cycle of old objects, and an idle Python never collects."""

    def __init__(self) -> None:
        self.calls = self.promotions = 0
        self._thread: threading.Thread | None = None
        gc.callbacks.append(self._count)

    def _count(self, _phase: str, info: dict[str, int]) -> None:
        self.promotions += info["generation"] > 0

    def watch(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._collect, name="gpu_mat", daemon=True)
            self._thread.start()

    def _collect(self) -> None:
        collected = None
        while True:
            calls = self.calls
            time.sleep(_IDLE_SECONDS)
            if calls == self.calls != collected:
                gc.collect()
                collected = calls


_collector = _Collector()

"""Gets what the script prints and logs to the guard, a line or a record at a time."""

import functools
import io
import logging
import os
import sys
from typing import Any

from gpu_mat._worker import faults


class _LogPipe(logging.Handler):
    """Sends records to the guard, which passes them on to the node's Logger."""

    def __init__(self, pipe: int) -> None:
        super().__init__()
        self.pipe = pipe
        self.setFormatter(logging.Formatter("%(levelno)d %(name)s: %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        try:
            os.write(
                self.pipe, faults.shorten(self.format(record)).encode().replace(b"\0", b"") + b"\0"
            )
        except Exception:  # noqa: BLE001
            self.handleError(record)


def capture(pipe: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, encoding="utf-8", errors="backslashreplace")
    _capture_logging(pipe)


def _capture_logging(pipe: int) -> None:
    """Adds a handler to the root logger, which by itself would make `basicConfig` do nothing."""
    root, ours, configure = logging.getLogger(), _LogPipe(pipe), logging.basicConfig
    configure(level=logging.INFO, handlers=[ours], force=True)
    configured = False

    @functools.wraps(configure)
    def basic_config(**options: Any) -> None:
        nonlocal configured
        if configured and not options.get("force"):
            return
        configured = True
        root.removeHandler(ours)
        try:
            configure(**options)
        finally:
            # These would log each record a second time.
            for handler in root.handlers[:]:
                if getattr(handler, "stream", None) in (sys.stdout, sys.stderr):
                    root.removeHandler(handler)
            root.addHandler(ours)

    logging.basicConfig = basic_config

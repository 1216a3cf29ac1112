"""One worker of a `GpuMat.Python` pool: loads the user's script, and answers the node's requests."""

import contextlib
import faulthandler
import resource
import socket

from gpu_mat._worker import dispatch, logs, wire
from gpu_mat._worker.wire import PROTOCOL

__all__ = ["PROTOCOL", "serve"]


def serve(listener: socket.socket, log_pipe: int) -> None:
    faulthandler.enable()
    logs.capture(log_pipe)
    # Each result that a caller holds takes a descriptor.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    node = wire.Node(listener)
    # The script's threads may delay the exit. The node should not wait for an answer meanwhile.
    with contextlib.closing(node.socket):
        dispatch.answer_all(node)

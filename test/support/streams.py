"""The script for the tests of calls that share a GPU. `hold` queues about `ms` of work."""

import contextlib
import os

import torch
from many import gate, stats  # noqa: F401

STATIC = torch.zeros(1024, device="cuda")


def hold(ms):
    torch.cuda._sleep(int(ms * 1.5e6))


def on(kind):
    stream = torch.cuda.Stream()
    if kind == "external":
        stream = torch.cuda.ExternalStream(stream.cuda_stream)
    if kind == "default":
        return contextlib.nullcontext()
    return stream if kind == "entered" else torch.cuda.stream(stream)


def late(mat, kind, ms=30):
    """It never joins its stream."""
    with on(kind):
        hold(ms)
        return torch.from_dlpack(mat) + 1


async def late_async(mat, kind, ms=30):
    return late(mat, kind, ms)


async def static(value, kind):
    """Every call has the same output, as with a CUDA graph."""
    with torch.cuda.stream(SHARED if kind == "side" else None):
        hold(5)
        return STATIC.fill_(value)


SHARED = torch.cuda.Stream()
events = []


async def long(mat, started):
    with on("side"):
        result = torch.from_dlpack(mat) + 1
        hold(4_000)
        events.append(torch.cuda.current_stream().record_event())
    os.mkdir(started)
    return result


def is_long_running():
    return not events[-1].query()


def echo(mat):
    """It makes no call to CUDA of its own."""
    return torch.from_dlpack(mat)


def fail(_mat):
    raise ValueError


def capture(started, end):
    data, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = data * 2
        os.mkdir(started)
        gate(end)
        result += 1
    graph.replay()
    return result


def fault():
    data = torch.zeros(4, device="cuda")
    return data[torch.tensor([9], device="cuda")].item()

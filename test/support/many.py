"""The script for the tests of many calls at once, and of objects."""

import asyncio
import os
import sys
import threading
import time

import gpu_mat

events = []


def setup(init):
    global version
    version = init


def seen():
    return sorted(events)


def stats():
    return {**gpu_mat.stats(), "objects": Counter.alive}


def gate(path):
    while not os.path.exists(path):
        time.sleep(0.002)


# These return only if `count` calls are in them at once.
barriers = {}


def meet(count, value):
    barriers.setdefault("threads", threading.Barrier(count)).wait()
    return value


async def meet_async(count, value):
    await barriers.setdefault("tasks", asyncio.Barrier(count)).wait()
    return value


def meet_in_batch(values, count):
    return meet(count, values)


async def start_ticking():
    async def tick(path):
        await asyncio.sleep(0.05)
        os.mkdir(path)

    barriers["tick"] = asyncio.create_task(tick(version))


def numbers(name, limit=sys.maxsize):
    thread = threading.get_ident()
    try:
        for number in range(limit):
            assert threading.get_ident() == thread
            yield name, number
    finally:
        events.append(f"closed {name}")


async def numbers_async(name, limit=sys.maxsize):
    task = asyncio.current_task()
    try:
        for number in range(limit):
            assert asyncio.current_task() is task
            yield name, number
    finally:
        await asyncio.sleep(0)
        events.append(f"closed {name}")


async def wait(name, started, *_mats):
    try:
        os.mkdir(started)
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        events.append(f"cancelled {name}")
        raise


async def wait_to_yield(name, started, *_mats):
    yield await wait(name, started)


def poll(name, started, *_mats):
    os.mkdir(started)
    while not gpu_mat.cancelled():
        time.sleep(0.002)
    events.append(f"cancelled {name}")


async def poll_on_loop(name, started, *_mats):
    poll(name, started)


async def poll_on_thread(name, started, *_mats):
    ended = threading.Event()
    try:
        await asyncio.to_thread(lambda: (poll(name, started), ended.set()))
    finally:
        ended.wait()


def stuck(started):
    os.mkdir(started)
    threading.Event().wait()


async def stuck_on_loop(started):
    stuck(started)


async def reverse(mat):
    await asyncio.sleep(0)
    return np_array(mat.tobytes()[::-1])


def np_array(data):
    import numpy

    return numpy.frombuffer(bytearray(data), "uint8")


def gated_result(path):
    gate(path)
    return np_array(b"whole")


def leave():
    sys.exit(3)


class Counter:
    alive = 0

    def __init__(self, name, kept=None, path=None):
        Counter.alive += 1
        self.name, self.kept, self.count, self.inside = name, kept, 0, False
        if path:
            gate(path)
        if name == "bad":
            raise ValueError(name)

    def __del__(self):
        Counter.alive -= 1

    def add(self):
        assert not self.inside
        self.inside = True
        time.sleep(0)
        self.count, self.inside = self.count + 1, False
        return self.count

    async def where(self):
        return os.getpid(), version

    def gate(self, path):
        gate(path)
        return self.name

    def numbers(self):
        return numbers(self.name)

    def close(self):
        events.append(f"closed object {self.name}")
        if self.name.startswith("/"):
            os.mkdir(self.name)
        if self.name == "bad close":
            raise OSError(self.name)

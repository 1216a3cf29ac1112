"""The script of the tests of GpuMat.Python."""

import ctypes
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np

import gpu_mat

state = {"produced": 0, "closed": 0}


def setup(init):
    state["init"] = init
    if isinstance(init, dict):
        if "once" in init:
            Path(init["once"]).touch(exist_ok=False)
        if Path(init.get("unless", "/nonexistent")).exists():
            raise RuntimeError("the weights are missing")
        if Path(init.get("stuck_if", "/nonexistent")).exists():
            time.sleep(600)
        if "gate" in init:
            gate(init["gate"])
        if "fail" in init:
            fail(init["fail"])


def get(key):
    return state[key]


def echo(*values):
    return list(values)


def first(value, *_others):
    return value


def pid():
    return os.getpid()


def stats():
    return gpu_mat.stats()


def array(mat):
    return np.frombuffer(mat.tobytes(), mat.dtype).reshape(mat.shape)


def doubled(mat):
    return array(mat) * 2


def keep(mat):
    state["kept"] = mat


def kept():
    return state.pop("kept").tobytes()


def fail(how, *_rows):
    print("about to", how)
    if how == "raise":
        raise ValueError("bad input")
    if how == "raise_at_length":
        raise ValueError("bad input\n" * 2_000)
    if how == "raise_sticky":
        raise gpu_mat.Error("cuda", "bad input\n" * 2_000, 700)
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "segfault":
        ctypes.string_at(0)
    if how == "exit":
        sys.exit(3)
    if how == "exit_with_thread":
        threading.Thread(target=time.sleep, args=[600]).start()
        sys.exit(3)
    if how == "linger":
        # As while the kernel frees a large process: it is dead, and its socket is still open.
        threading.Thread(target=time.sleep, args=[600]).start()
        ctypes.CDLL(None).pthread_exit(None)
    if how == "_exit":
        os._exit(4)
    if how == "interrupt":
        raise KeyboardInterrupt
    if how == "stop":
        os.kill(os.getpid(), signal.SIGSTOP)
    while how == "loop":
        pass
    return [np.zeros(3), {"bad": object()}]


def fail_once(path, how="kill"):
    if not Path(path).exists():
        Path(path).touch()
        fail(how)
    return "survived"


def gate(path, *values):
    """Returns once the file exists, and leaves this process's id beside it."""
    while not Path(path).exists():
        time.sleep(0.002)
    Path(f"{path}.passed.{os.getpid()}").touch()
    return np.ones(5), *values


def note(log, path):
    with open(log, "a") as file:
        file.write("x")
    gate(path)


def fail_after(path, how):
    gate(path)
    fail(how)


def rows(mat, names, scale):
    batch, pair = [len(names)] * len(names), gpu_mat.for_all((1, 2, 3))
    return {"values": array(mat) * scale, "names": names, "batch": batch, "pair": pair}


def tagged(mat, tags, alone=False):
    if "all" in tags:
        raise ValueError("all")
    tags = [ValueError(it) if it == "row" and not alone else it for it in tags]
    versions = array(state["init"]).tolist() * len(tags)
    return {"doubled": doubled(mat), "tags": tags, "versions": versions}


def tagged_alone(mat, tags):
    return tagged(mat, tags, alone=True)


def too_few(names):
    return {"names": names[1:]}


def count(limit=None, then=None):
    try:
        while limit is None or state["produced"] < limit:
            state["produced"] += 1
            yield np.full(2, state["produced"] % 256, "uint8")
        if then:
            fail(then)
    finally:
        state["closed"] += 1


def talk():
    print("to stdout")
    os.write(2, b"from C \xff\n")
    logging.getLogger("model").error("two\nlines")


def flood(lines):
    for _ in range(lines // 5_000):
        os.write(1, b"0123456789\n" * 5_000)


def square(number):
    return number * number


def family():
    """Threads and child processes, one of which is left running."""
    results = []
    thread = threading.Thread(target=lambda: results.append(square(2)))
    thread.start()
    thread.join()
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            results += pool.map(square, [3])
    if (child := os.fork()) == 0:
        time.sleep(600)
    return results, [child, subprocess.Popen(["sleep", "600"]).pid]


def cuda_fault():
    import torch

    torch.zeros(1, device="cuda")[torch.tensor([99], device="cuda")].item()


def torch_sum(mat):
    import torch

    return torch.from_dlpack(mat).sum(1)


if __name__ == "__main__":
    raise SystemExit("the guard must not run")


class Tally:
    def __init__(self, mat):
        self.mat, self.count = mat, 0

    def add(self):
        self.count += 1
        return list(self.mat.tobytes()), self.count

    async def keep_adding(self):
        while True:
            yield self.add()

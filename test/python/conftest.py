import gc
import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest

import gpu_mat

# JAX would take most of the GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# A job that a script starts in the background inherits an ignored SIGINT, and Python then installs
# no handler for it. The tests that press Ctrl-C would wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def device():
    return gpu_mat.empty((), "uint8").device


@pytest.fixture
def gpu(device):
    if device == "host":
        pytest.skip("needs a GPU (GPU_MAT_DEVICE=cuda)")
    return device


def wait_until(condition):
    """The limit only ends a hang."""
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline, f"the condition never held: {gpu_mat.stats()}"
        time.sleep(0.005)


@pytest.fixture
def eventually():
    return wait_until


@pytest.fixture(autouse=True)
def leaves_nothing():
    """One test's leak is reported once, not by every test after it."""
    before = gpu_mat.stats()["live_buffers"]
    yield
    wait_until(lambda: gpu_mat.stats()["live_buffers"] <= before or gc.collect() < 0)


class Process:
    """Another Python. Its script has `send` and `receive`, which carry bytes."""

    PRELUDE = """
import os, signal, sys, time, gpu_mat
def send(data): print(bytes(data).hex(), flush=True)
def receive(): return bytes.fromhex(input())
def reason(call):
    try: call()
    except gpu_mat.Error as error: return error.reason.encode()
    return b"no error"
"""

    def __init__(self, script, wrapper=()):
        command = [*wrapper, sys.executable, "-c", self.PRELUDE + textwrap.dedent(script)]
        self.popen = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, process_group=0
        )

    def send(self, data=b""):
        print(data.hex(), file=self.popen.stdin, flush=True)

    def receive(self):
        line = self.popen.stdout.readline()
        assert line, f"the process ended with status {self.popen.wait()}"
        return bytes.fromhex(line)

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def pause(self):
        self.popen.send_signal(signal.SIGSTOP)
        os.waitpid(self.popen.pid, os.WUNTRACED)

    def resume(self):
        self.popen.send_signal(signal.SIGCONT)


@pytest.fixture
def python():
    started = []

    def start(script, **options):
        started.append(Process(script, **options))
        return started[-1]

    yield start
    for process in started:
        try:
            os.killpg(process.popen.pid, signal.SIGKILL)
        except ProcessLookupError:
            pass
        process.popen.communicate()

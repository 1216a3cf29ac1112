"""Starts one worker of a `GpuMat.Python` pool, and guards it.

This process forks the worker and then only watches it, so it still works when the worker is
stopped, stuck or flooding its output. It relays that output at a bounded rate, reports how the
worker ended, and kills the worker and its children when the node goes away.

The node reads our standard output. A line that starts with MARK is a report: a kind, a space and a
text in base64. Our standard input carries the node's answer to the report "hello", and then its
orders: a number of milliseconds after which the worker must have ended. Requests and replies do not
pass through here; see gpu_mat/_worker.
"""

from __future__ import annotations

import base64
import collections
import contextlib
import ctypes
import importlib
import importlib.util
import mmap
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from types import ModuleType

# The version of the messages between the node and gpu_mat/_worker.
PROTOCOL = 2
MARK = b"\x1egpu_mat "
# The copy of the package that was built with the NIF.
BUNDLED = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")

LONGEST_LINE = 16_384
LAST_LINES = 30
LAST_BYTES = 4_096
# Output past this rate is dropped. A line counts for at least LEAST_COST bytes.
BYTES_PER_SECOND = 256 * 1024
BURST_BYTES = 2 * 1024 * 1024
LEAST_COST = 256
# How long a worker has to exit by itself once the node has gone.
GRACE_SECONDS = 0.5
# How long the node has to answer "hello", and the worker's descendants have to die.
GREETING_SECONDS = 5
KILLING_SECONDS = 1
# The package explains a crash in a line that starts so.
EXPLANATION = b"gpu_mat: this process "
PR_SET_CHILD_SUBREAPER = 36
PR_SET_PDEATHSIG = PTHREAD_PROCESS_SHARED = PTHREAD_MUTEX_ROBUST = 1
LIBC = ctypes.CDLL(None)


def report(kind: str, text: bytes) -> None:
    line = MARK + kind.encode() + b" " + base64.b64encode(text) + b"\n"
    with contextlib.suppress(BrokenPipeError):
        while line:
            line = line[os.write(1, line) :]


def greet() -> None:
    """Checks that the node hears us and we hear it. Its answer names the variables that must be
    empty, which a port cannot set."""
    report("hello", b"")
    answer = b""
    while not answer.endswith(b"\n"):
        data = select.select([0], [], [], GREETING_SECONDS)[0] and os.read(0, 1 << 16)
        if not data:
            raise ImportError(
                "the :python command does not pass standard input and output through while Python "
                "runs: give `conda run` the option --no-capture-output, and `docker run` -i"
            )
        answer += data
    for name in filter(None, base64.b64decode(answer).split(b"=")):
        os.environb[name] = b""


def outlast_sigterm() -> None:
    """A service manager may signal every process at once. The node then finishes its calls, and ends
    its workers itself. Child processes get the usual behaviour."""
    signal.signal(signal.SIGTERM, ignore)
    signal.siginterrupt(signal.SIGTERM, False)


def ignore(*_: object) -> None:
    """Unlike SIG_IGN, a handler is not passed on to the programs that the worker runs."""


def spare_forks() -> None:
    """Restores SIGTERM in a forked child. It is blocked meanwhile, so that an early one is not lost."""

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def in_child() -> None:
        if signal.getsignal(signal.SIGTERM) is ignore:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        unblock()

    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]),
        after_in_parent=unblock,
        after_in_child=in_child,
    )


def load_package() -> ModuleType:
    """Imports gpu_mat._worker, or raises an ImportError that says what to do."""
    python = f"{sys.executable} (Python {sys.version.split()[0]})"
    if sys.version_info < (3, 11):  # noqa: UP036
        raise ImportError(f"{python} is too old: give the pool Python 3.11 or later as `python:`")
    if "t" in sys.abiflags:
        raise ImportError(
            f"{python} is a free-threaded build, which cannot load GpuMat's extension: give the pool "
            "a build with the GIL as `python:`"
        )
    installed = importlib.util.find_spec("gpu_mat")
    # A folder of that name without __init__.py, such as a checkout, is not the package.
    if installed is None or installed.origin is None:
        if not os.path.isdir(os.path.join(BUNDLED, "gpu_mat")):
            raise ImportError(
                f"{python} has no gpu_mat package, and none was built with the NIF: install it with "
                "pip, or put libgpu_mat_python.so beside the file that GPU_MAT_NIF names"
            )
        sys.path.append(BUNDLED)
        os.environ["PYTHONPATH"] = os.pathsep.join(
            filter(None, [os.environ.get("PYTHONPATH"), BUNDLED])
        )
    try:
        worker = importlib.import_module("gpu_mat._worker")
        cause = f"its workers speak protocol {worker.PROTOCOL}, not {PROTOCOL}"
        if worker.PROTOCOL == PROTOCOL:
            return worker
    except ImportError as error:
        cause = str(error)
    raise ImportError(
        f"the gpu_mat package of {python}, {installed.origin if installed else BUNDLED}, does not "
        f"match this GpuMat ({cause}): install the matching version, or `pip uninstall gpu_mat` to "
        "use the copy that was built with the NIF"
    )


class Output:
    """Cuts what the worker writes into lines, keeps the last, and relays them at a bounded rate."""

    def __init__(self) -> None:
        self.partial: dict[str, bytes] = collections.defaultdict(bytes)
        self.last: collections.deque[bytes] = collections.deque(maxlen=LAST_LINES)
        self.allowance = float(BURST_BYTES)
        self.checked = self.confessed = time.monotonic()
        self.dropped = 0
        self.explanation = b""

    def add(self, kind: str, data: bytes) -> None:
        """`kind` is the pipe that the data came from. Empty data is the end of that pipe."""
        # A record of `logging` may have several lines, and starts with its level and a space.
        *lines, rest = (self.partial[kind] + data).split(b"\0" if kind == "log" else b"\n")
        if rest and (not data or (len(rest) > LONGEST_LINE and kind != "log")):
            lines, rest = [*lines, rest], b""
        self.partial[kind] = rest
        if kind == "err" and EXPLANATION in data:
            explanations = (it.partition(EXPLANATION)[2] for it in lines)
            self.explanation = next(filter(None, explanations), self.explanation)
        now = time.monotonic()
        self.allowance = min(self.allowance + (now - self.checked) * BYTES_PER_SECOND, BURST_BYTES)
        self.checked = now
        self.last.extend(
            it.partition(b" ")[2] if kind == "log" else it for it in lines[-LAST_LINES:]
        )
        for index, line in enumerate(lines):
            cost = min(max(len(line), LEAST_COST), LONGEST_LINE)
            if cost > self.allowance:
                self.dropped += len(lines) - index
                break
            self.allowance -= cost
            report(kind, line[:LONGEST_LINE])
        if now - self.confessed > 1:
            self.confess()

    def confess(self) -> None:
        if self.dropped:
            report("err", b"(%d lines were dropped: the output comes too fast)" % self.dropped)
            self.dropped, self.confessed = 0, time.monotonic()

    def finish(self) -> bytes:
        """Relays what is left, and returns the last output."""
        for kind in list(self.partial):
            self.add(kind, b"")
        self.confess()
        return b"\n".join(self.last)[-LAST_BYTES:]


class Pulse:
    """Shows the guard at once that the worker is dying.

    The kernel closes a dead process's sockets only after it has freed its memory, which takes about
    100 ms with PyTorch and CUDA. But the first thing that it does is to give up its robust mutexes.
    """

    def __init__(self) -> None:
        self.mutex = (ctypes.c_char * 64).from_buffer(mmap.mmap(-1, 64))
        # The kernel must find the mutex even after Python has freed everything else.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.mutex))
        attributes = ctypes.byref(ctypes.c_uint64())
        LIBC.pthread_mutexattr_init(attributes)
        LIBC.pthread_mutexattr_setpshared(attributes, PTHREAD_PROCESS_SHARED)
        LIBC.pthread_mutexattr_setrobust(attributes, PTHREAD_MUTEX_ROBUST)
        LIBC.pthread_mutex_init(self.mutex, attributes)
        self.started, self.starter = os.pipe()

    def start(self) -> None:
        """In the worker's main thread."""
        LIBC.pthread_mutex_lock(self.mutex)
        os.close(self.started)
        os.close(self.starter)

    def watch(self) -> int:
        """In the guard. Returns a pipe that is closed when the pulse stops."""
        os.close(self.starter)
        stopped, stopper = os.pipe()

        def wait() -> None:
            os.read(self.started, 1)
            LIBC.pthread_mutex_lock(self.mutex)
            os.close(stopper)

        threading.Thread(target=wait, daemon=True).start()
        return stopped


def has_ended(worker: int) -> bool:
    """Reaps the orphans that have come to us, but not the worker: its pid must go on naming its
    process group."""
    while child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if child.si_pid == worker:
            return True
        os.waitpid(child.si_pid, 0)
    return False


def children() -> set[int]:
    found = set()
    with contextlib.suppress(ChildProcessError):
        # This raises if there is no child, which spares the search.
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as it:
                if int(it.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    found.add(int(pid))
    return found


def kill_orphans(spared: set[int]) -> None:
    """Kills the worker's descendants that had left its process group. Each becomes our child when
    its parent dies."""
    deadline = time.monotonic() + KILLING_SECONDS
    while (orphans := children() - spared) and time.monotonic() < deadline:
        for pid in orphans:
            with contextlib.suppress(PermissionError):
                os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, os.WNOHANG)
        time.sleep(0.002)


def guard(worker: int, pipes: dict[int, str], dying: int, spared: set[int]) -> None:
    """Returns when the worker and its children have ended, and the node knows it. `spared` has the
    children that the :python command had started, such as a relay of our output."""
    output, kill_at, killed = Output(), float("inf"), False
    woken, wake = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, ignore)
    sources = [0, woken, dying, *pipes]
    while not has_ended(worker):
        if kill_at <= time.monotonic():
            os.kill(worker, signal.SIGKILL)
            kill_at, killed = float("inf"), True
        pause = min(kill_at - time.monotonic(), 1 if output.dropped else float("inf"))
        ready = select.select(sources, [], [], None if pause == float("inf") else max(pause, 0))[0]
        for source in ready:
            data = os.read(source, 1 << 16)
            if source == 0:
                seconds = min(map(int, data.split())) / 1000 if data else GRACE_SECONDS
                kill_at = min(kill_at, time.monotonic() + seconds)
            elif source in pipes:
                output.add(pipes[source], data)
            elif source == dying:
                report("dying", b"")
            if not data:
                sources.remove(source)
        if not ready:
            output.confess()
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(worker, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    kill_orphans(spared)
    for pipe in select.select(list(pipes), [], [], 0)[0]:
        output.add(pipes[pipe], os.read(pipe, 1 << 20))
    how = f"exited with status {status}"
    if killed and status == -signal.SIGKILL:
        how = "was killed by its pool, since it did not answer or exit in time"
    elif status < 0:
        names = {it.value: it.name for it in signal.Signals}
        how = f"was killed by signal {-status} ({names.get(-status, 'unnamed')})"
        if status == -signal.SIGSEGV and output.explanation:
            how += f", because it {output.explanation.decode(errors='replace')}"
    report("ended", how.encode() + b"\n" + output.finish())
    # The node closes our input once it has read that. If we exited first, a late order would break
    # its port, and the reports that it had not yet read would be lost.
    while os.read(0, 1 << 16):
        pass


def main() -> None:
    # A command such as `uv run` may have left a line unfinished, and a report must start one.
    os.write(1, b"\n")
    # This folder holds nothing that a script should import.
    sys.path[:] = [it for it in sys.path if it != os.path.dirname(os.path.realpath(__file__))]
    outlast_sigterm()
    try:
        greet()
        package = load_package()
    except Exception as error:  # noqa: BLE001
        text = str(error) if isinstance(error, ImportError) else traceback.format_exc()
        return report("unavailable", text.encode(errors="replace"))

    name, parent = f"gpu_mat-worker-{os.urandom(16).hex()}", os.getpid()
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    listener.bind("\0" + name)
    listener.listen()
    pipes = {kind: os.pipe() for kind in ("out", "err", "log")}
    pulse, spared = Pulse(), children()
    LIBC.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if worker := os.fork():
        listener.close()
        for _, end in pipes.values():
            os.close(end)
        report("started", f"{worker} {name}".encode())
        ends = {end: kind for kind, (end, _) in pipes.items()}
        return guard(worker, ends, pulse.watch(), spared)

    pulse.start()
    os.setpgid(0, 0)
    # Even if the guard is killed, the worker must not outlive it.
    LIBC.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return None
    with open(os.devnull) as nothing:
        for number, source in enumerate([nothing.fileno(), pipes["out"][1], pipes["err"][1]]):
            os.dup2(source, number)
    for end in (*pipes["out"], *pipes["err"], pipes["log"][0]):
        os.close(end)
    spare_forks()
    package.serve(listener, pipes["log"][1])
    return None


if __name__ == "__main__":
    main()

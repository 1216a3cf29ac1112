"""Python processes among themselves: deaths, forks and waits."""

import signal
import subprocess
import threading

import numpy as np
import pytest

import gpu_mat

OWNER = """
    mat = gpu_mat.empty(4, "uint8", "host")
    memoryview(mat)[:] = b"abcd"
    send(gpu_mat.share(mat, opens=2))
"""


def reason(call, *args, **options):
    """Not with pytest.raises, whose result keeps the arguments alive in a cycle."""
    try:
        call(*args, **options)
    except gpu_mat.Error as error:
        return error.reason
    return None


def stat(name):
    return gpu_mat.stats()[name]


def test_another_process_writes_in_place_and_forwards(python):
    mat = gpu_mat.empty(4, "uint8", "host")
    holder = python("""
        with gpu_mat.open(receive()) as mat:
            memoryview(mat)[:] = b"wxyz"
            forwarded = gpu_mat.share(memoryview(mat)[1:])
        send(forwarded)
    """)
    holder.send(gpu_mat.share(mat, access="write"))
    forwarded = holder.receive()
    assert holder.popen.wait() == 0
    assert (mat.tobytes(), gpu_mat.open(forwarded).tobytes()) == (b"wxyz", b"xyz")


def test_a_killed_holder_gives_its_leases_back(python, eventually):
    holder = python("""
        handle = receive()
        tensors = [gpu_mat.open(handle).__dlpack__(copy=False) for _ in range(100)]
        send(b"")
        receive()
    """)
    holder.send(gpu_mat.share(gpu_mat.empty(4096, "uint8"), opens=100))
    holder.receive()
    assert (stat("leases"), stat("live_buffers")) == (100, 1)
    gpu_mat.drain(0)
    assert reason(gpu_mat.drain, 10, leases=True) == "timeout"
    holder.kill()
    eventually(lambda: stat("leases") == stat("live_buffers") == 0)


def test_an_array_outlives_its_killed_owner(python, eventually):
    owner = python(OWNER + "    receive()")
    handle = owner.receive()
    with gpu_mat.open(handle) as mat:
        seen = np.from_dlpack(mat)
    owner.kill()
    assert gpu_mat.open(gpu_mat.share(seen)).tobytes() == seen.tobytes()
    assert reason(gpu_mat.open, handle) == "owner_down"
    assert seen.tobytes() == b"abcd"
    del seen
    eventually(lambda: stat("mapped_bytes") == 0)


def test_drain_keeps_an_owner_until_its_handle_is_used(python):
    owner = python(OWNER + "    gpu_mat.drain()")
    handle = owner.receive()
    assert [gpu_mat.open(handle).tobytes() for _ in range(2)] == [b"abcd"] * 2
    assert owner.popen.wait() == 0


def test_a_holder_collects_its_garbage_for_a_full_owner(python, request):
    request.addfinalizer(gpu_mat.configure)
    gpu_mat.configure(memory_limit=8 << 20)
    holder = python("""
        import gc
        gc.disable()
        while True:
            cycle = [gpu_mat.open(receive())]
            cycle.append(cycle)
            del cycle
            send(b"ok")
    """)
    for _ in range(20):
        holder.send(gpu_mat.share(gpu_mat.empty(2 << 20, "uint8")))
        assert holder.receive() == b"ok"


def test_other_threads_run_while_open_and_drain_wait(python):
    owner = python(OWNER + "    send(gpu_mat.open(receive()).tobytes())")
    handle = owner.receive()
    owner.pause()
    assert reason(gpu_mat.open, handle, timeout=20) == "timeout"
    threading.Timer(0.1, owner.resume).start()
    assert [gpu_mat.open(handle, timeout=10_000).tobytes() for _ in range(2)] == [b"abcd"] * 2

    threading.Timer(0.1, owner.send, [gpu_mat.share(b"ours")]).start()
    gpu_mat.drain(10_000)
    assert owner.receive() == b"ours"


def test_an_interrupted_open_is_given_back(python, eventually):
    owner = python(OWNER + "    receive()")
    handle = owner.receive()
    owner.pause()
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        gpu_mat.open(handle, timeout=None)
    signal.signal(signal.SIGALRM, previous)
    owner.resume()

    opened = []

    def open_both():
        try:
            opened.append(gpu_mat.open(handle))
        except gpu_mat.Error as error:
            assert error.reason == "expired"
        return len(opened) == 2

    eventually(open_both)


def test_a_forked_child_cannot_use_or_release_its_parents_lease(python):
    holder = python("""
        with gpu_mat.open(receive()) as mat:
            tensor = mat.__dlpack__()
            if os.fork() == 0:
                uses = mat.tobytes, mat.__dlpack__, lambda: memoryview(mat), lambda: gpu_mat.share(mat)
                send(b" ".join(map(reason, uses)))
                del tensor
                sys.exit()
            send([os.wait()[1]])
            receive()
            send(mat.tobytes())
    """)
    holder.send(gpu_mat.share(b"abcd"))
    assert holder.receive().split() == [b"wrong_node"] * 4
    assert holder.receive() == b"\0"
    assert (stat("leases"), stat("live_buffers")) == (1, 1)
    holder.send()
    assert holder.receive() == b"abcd"


def test_a_forked_childs_array_keeps_its_lease_until_the_child_exits(python, eventually):
    parent = python("""
        view = memoryview(gpu_mat.open(receive()))
        gate, opener = os.pipe()
        if os.fork() == 0:
            os.read(gate, 1)
            send(view)
            os._exit(0)
        del view
        send(b"dropped"), receive()
        os.write(opener, b".")
        os.wait(), receive()
    """)
    parent.send(gpu_mat.share(b"a" * 9000))
    assert parent.receive() == b"dropped"
    for _ in range(4):
        gpu_mat.revoke(gpu_mat.share(b"b" * 9000))
    parent.send()
    assert parent.receive() == b"a" * 9000
    eventually(lambda: stat("leases") == 0)


def test_a_foreign_array_cannot_be_shared_for_writing():
    assert reason(gpu_mat.share, np.zeros(2), access="write") == "not_exportable"


def test_many_small_arrays_map_their_slab_once(python):
    owner = python("""
        import numpy as np
        send(gpu_mat.dumps([np.array([it]) for it in range(2000)]))
        receive()
    """)
    mats = gpu_mat.loads(owner.receive())
    assert [int(np.from_dlpack(it)[0]) for it in mats] == list(range(2000))
    assert stat("mapped_bytes") < 20 << 20


def test_a_forked_child_keeps_only_the_memory_that_its_arrays_point_at(python):
    parent = python("""
        def held():
            files = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
            return [sum("memfd:gpu_mat" in it for it in its) for its in (files, open("/proc/self/maps"))]

        own, cached, opened = gpu_mat.empty(9000, "uint8", "host"), gpu_mat.empty(1, "uint8", "host"), gpu_mat.open(receive())
        memoryview(cached).release()
        cached.release()
        view = memoryview(gpu_mat.open(receive()))
        if os.fork() == 0:
            send(held())
            send(view)
            os._exit(0)
        os.wait()
    """)
    parent.send(gpu_mat.share(b"only opened"))
    parent.send(gpu_mat.share(b"exported"))
    assert list(parent.receive()) == [0, 1]
    assert parent.receive() == b"exported"


@pytest.mark.parametrize("call", ["share(mat, move=True, timeout=", "revoke(handle, timeout="])
def test_a_wait_for_a_stopped_owner_ends_at_its_timeout_or_with_ctrl_c(python, call):
    owner = python("""
        send(gpu_mat.share(gpu_mat.empty(4, "uint8", "host"), move=True))
        receive()
        send([gpu_mat.stats()["leases"]])
        gpu_mat.drain(10_000)
        send(b"no handle is left")
    """)
    holder = python(f"""
        mat = gpu_mat.open(handle := receive())
        send(b""), receive()
        send(reason(lambda: gpu_mat.{call}20)))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        try:
            gpu_mat.{call}None)
        except KeyboardInterrupt:
            send([len(mat.tobytes())])
        receive()
    """)
    holder.send(owner.receive())
    holder.receive()
    owner.pause()
    holder.send()
    assert [holder.receive(), holder.receive()] == [b"timeout", bytes([4])]
    owner.resume()
    owner.send()
    assert [owner.receive(), owner.receive()] == [bytes([1]), b"no handle is left"]


def test_a_forked_child_does_not_hide_its_parents_death(python, eventually):
    both = python(
        OWNER
        + """
    held = gpu_mat.open(receive())
    if os.fork() == 0:
        send(b"")
    time.sleep(60)
    """
    )
    handle = both.receive()
    mat = gpu_mat.open(handle)
    both.send(gpu_mat.share(b"ours"))
    both.receive()
    both.kill()
    eventually(lambda: stat("leases") == 0)
    assert reason(gpu_mat.open, handle) == "owner_down"
    assert gpu_mat.open(gpu_mat.share(mat)).tobytes() == b"abcd"


def test_children_forked_from_a_busy_parent_share_on_their_own(python):
    parent = python("""
        import multiprocessing, threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)

        def churn():
            while True:
                gpu_mat.open(gpu_mat.share(bytes(100_000))), gpu_mat.stats(), gpu_mat.trim()

        def child(handle, pipe):
            assert gpu_mat.stats()["live_buffers"] == 0
            pipe.send(gpu_mat.share(gpu_mat.open(handle).tobytes().upper()))
            gpu_mat.drain(10_000)

        threading.Thread(target=churn, daemon=True).start()
        context = multiprocessing.get_context("fork")
        for _ in range(40):
            ours, theirs = context.Pipe()
            process = context.Process(target=child, args=(gpu_mat.share(b"abc"), theirs))
            process.start()
            assert ours.poll(20)
            send(gpu_mat.open(ours.recv()).tobytes())
            process.join()
    """)
    assert [parent.receive() for _ in range(40)] == [b"ABC"] * 40
    assert parent.popen.wait() == 0


def test_a_forked_child_is_told_that_cuda_is_its_parents(gpu, python):
    parent = python("""
        mat = gpu_mat.open(receive())
        if os.fork() == 0:
            send(reason(mat.__dlpack__) + b" " + reason(lambda: gpu_mat.empty(1, "uint8", "cuda")))
            send(gpu_mat.open(gpu_mat.share(b"host")).tobytes())
            os._exit(0)
        os.wait()
        tensor = mat.__dlpack__()
        send(mat.tobytes())
    """)
    mat = gpu_mat.empty(4, "uint8", gpu)
    parent.send(gpu_mat.share(mat))
    assert [parent.receive() for _ in range(3)] == [b"wrong_node no_cuda", b"host", mat.tobytes()]
    assert parent.popen.wait() == 0


def test_a_socket_dir_reaches_another_network_namespace(python, tmp_path, request):
    if subprocess.call("unshare --net true", shell=True):
        pytest.skip("needs leave to make a network namespace")
    script = f"    gpu_mat.configure(socket_dir={str(tmp_path)!r})" + OWNER + "    receive()"
    handle = python(script, wrapper=["unshare", "--net"]).receive()
    assert reason(gpu_mat.open, handle) == "unreachable"
    request.addfinalizer(gpu_mat.configure)
    gpu_mat.configure(socket_dir=tmp_path)
    assert gpu_mat.open(handle).tobytes() == b"abcd"

"""A read-only mat goes to another library in place only if a write to it would fault."""

import logging
import signal

import pytest

import gpu_mat

torch = pytest.importorskip("torch", reason="needs PyTorch")


def opened(python, memory, size=4):
    owner = python(f"""
        send(gpu_mat.share(gpu_mat.empty(({size},), "uint8", memory={memory!r})))
        receive()
    """)
    return gpu_mat.open(owner.receive())


def is_in_place(mat, **options):
    tensors = torch.from_dlpack(mat, **options), torch.from_dlpack(mat, copy=False)
    return tensors[0].data_ptr() == tensors[1].data_ptr()


@pytest.mark.parametrize("memory", ["default", "vmm"])
def test_only_protected_memory_goes_in_place(python, device, memory):
    with opened(python, memory) as mat:
        assert is_in_place(mat) == (device == "host" or memory == "vmm")
        assert is_in_place(mat, copy=False) and not is_in_place(mat, copy=True)


def test_a_write_through_a_reader_of_our_own_memory_changes_only_a_copy():
    original = gpu_mat.empty((3,), "uint8")
    torch.from_dlpack(original).fill_(1)
    with gpu_mat.open(gpu_mat.share(original)) as mat:
        assert torch.from_dlpack(mat).add_(1).tolist() == [2, 2, 2]
        assert mat.tobytes() == original.tobytes() == bytes([1, 1, 1])


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_the_buffer_protocol_keeps_the_same_rule():
    with gpu_mat.open(gpu_mat.share(bytes(3))) as mat:
        torch.frombuffer(mat, dtype=torch.uint8).fill_(1)
        assert mat.tobytes() == bytes(3)


def test_cupy_gets_a_copy_by_its_own_protocol_too(python, gpu):
    cupy = pytest.importorskip("cupy", reason="needs CuPy")
    with opened(python, "default") as mat:
        before = mat.tobytes()
        cupy.asarray(mat)[:] += 1
        assert mat.tobytes() == before


def test_only_the_first_large_copy_is_logged(python, gpu, caplog):
    with opened(python, "default", 16 << 20) as mat, caplog.at_level(logging.WARNING):
        for view in mat[:1024], mat, mat:
            torch.from_dlpack(view)
    assert ["memory: :vmm" in it.message for it in caplog.records] == [True]


def test_a_write_to_protected_memory_is_explained(python, device, capfd):
    mat = gpu_mat.empty((4,), "uint8", memory="vmm")
    writer = python("""
        import torch
        torch.from_dlpack(gpu_mat.open(receive())).add_(1).tolist()
    """)
    writer.send(gpu_mat.share(mat, ttl=None))
    assert writer.popen.wait() == (-signal.SIGSEGV if device == "host" else 1)
    output = capfd.readouterr().err
    assert "read-only mat" in output and ".clone()" in output


def test_another_crash_is_not_blamed_on_a_mat(python, capfd):
    crasher = python("""
        import ctypes, numpy
        array = numpy.from_dlpack(gpu_mat.open(receive()))
        ctypes.memset(8, 0, 1)
    """)
    crasher.send(gpu_mat.share(gpu_mat.empty((4,), "uint8", "host"), ttl=None))
    assert crasher.popen.wait() == -signal.SIGSEGV
    assert "read-only" not in capfd.readouterr().err

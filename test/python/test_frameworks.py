"""PyTorch, CuPy and JAX, each where it is installed, on the device under test."""

import types

import numpy as np
import pytest

import gpu_mat

SECOND_IN_CYCLES = 1_500_000_000


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch", reason="needs PyTorch")


@pytest.fixture
def cupy(gpu):
    return pytest.importorskip("cupy", reason="needs CuPy")


@pytest.fixture(scope="module")
def jax():
    return pytest.importorskip("jax", reason="needs JAX")


@pytest.fixture
def where(device):
    return "cpu" if device == "host" else device


def address(torch, mat):
    return torch.from_dlpack(mat, copy=False).data_ptr()


@pytest.mark.parametrize("memory", ["default", "vmm"])
def test_pytorch_writes_another_processs_memory_in_place(torch, where, python, memory):
    owner = python(f"""
        mat = gpu_mat.empty((2, 3), "uint8", memory={memory!r})
        send(gpu_mat.share(mat, access="write"))
        gpu_mat.drain(leases=True)
        send(mat.tobytes())
    """)
    with gpu_mat.open(owner.receive()) as mat:
        tensor = torch.from_dlpack(mat)
    assert tensor.device == torch.device(where)
    tensor.copy_(torch.arange(6).reshape(2, 3))
    del tensor
    assert owner.receive() == bytes(range(6))


@pytest.mark.parametrize(
    "name",
    ["uint8", "uint16", "int8", "int64", "float16", "bfloat16", "float32", "float64"]
    + ["bool", "float8_e5m2", "float8_e4m3fn", "complex64", "complex128"],
)
def test_pytorch_types_arrive_as_such(torch, where, device, name):
    dtype = getattr(torch, name)
    values = torch.arange(24, device=where).reshape(2, 3, 4).to(dtype).permute(2, 0, 1)[1:]
    with gpu_mat.open(gpu_mat.share(values)) as mat:
        assert (mat.dtype, mat.shape, mat.device) == (name, (3, 2, 3), device)
        seen = torch.from_dlpack(mat)
    assert seen.dtype == dtype and seen.tolist() == values.tolist()
    assert gpu_mat.empty((), dtype, values.device).dtype == name


def test_pytorchs_view_of_our_mat_is_shared_in_place(torch):
    tensor = torch.from_dlpack(gpu_mat.empty((4, 6), torch.float32))
    tensor.copy_(torch.arange(24).reshape(4, 6))
    view = tensor[1:, ::2].T
    seen = torch.from_dlpack(gpu_mat.open(gpu_mat.share(view)), copy=False)
    assert (seen.data_ptr(), seen.stride()) == (view.data_ptr(), view.stride())
    assert seen.tolist() == view.tolist()
    assert torch.from_dlpack(gpu_mat.open(gpu_mat.share(tensor[:0]))).shape == (0, 6)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_what_pytorch_cannot_give_is_named(torch, where):
    with pytest.raises(TypeError, match="no dtype complex32"):
        gpu_mat.share(torch.ones(2, dtype=torch.float16, device=where).view(torch.complex32))
    with pytest.raises(BufferError, match="detach"):
        gpu_mat.share(torch.ones(1, device=where, requires_grad=True))


def shared_values(torch, tensor, **options):
    return torch.from_dlpack(gpu_mat.open(gpu_mat.share(tensor, **options))).tolist()


def test_what_pytorch_has_put_off_is_applied(torch, where):
    z = torch.tensor([1 + 2j, 3 - 4j], device=where)
    assert z.conj().imag.is_neg()
    assert shared_values(torch, z.conj().imag) == [-2, 4]
    assert shared_values(torch, z.conj().real) == [1, 3]
    assert shared_values(torch, torch._efficientzerotensor(3, device=where)) == [0, 0, 0]
    assert shared_values(torch, z.conj()) == [1 - 2j, 3 + 4j]
    assert shared_values(torch, z.reshape(1, 2).mH) == [[1 - 2j], [3 + 4j]]

    ours = torch.from_dlpack(gpu_mat.empty((1, 2), "float32")).fill_(5)
    assert shared_values(torch, torch.view_as_complex(ours).conj().imag) == [-5]
    assert shared_values(torch, torch.view_as_complex(ours).conj()) == [5 - 5j]
    assert ours.tolist() == [[5, 5]]


@pytest.mark.parametrize("named", [False, True], ids=["any stream", "named stream"])
def test_a_negation_comes_after_a_slow_kernel_on_a_side_stream(torch, gpu, named):
    z = torch.zeros(4, dtype=torch.complex64, device=gpu)
    assert shared_values(torch, z.fill_(1j).conj().imag) == [-1] * 4
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(SECOND_IN_CYCLES // 5)
        z.fill_(7j)
    stream = side.cuda_stream if named else None
    assert shared_values(torch, z.conj().imag, stream=stream) == [-7] * 4


@pytest.mark.filterwarnings("ignore")
def test_a_tensor_whose_memory_is_not_its_values_is_refused(torch, where):
    ones = torch.ones(2, 2, device=where)
    freed = ones.clone()[1]
    freed.untyped_storage().resize_(0)
    for tensor, message in [
        (ones.to_sparse(), "to_dense"),
        (ones.to_sparse_csr(), "to_dense"),
        (torch.quantize_per_tensor(ones, 0.5, 3, torch.quint8), "dequantize"),
        (torch.nested.nested_tensor([ones, ones[:1]]), "nested"),
        (torch.nested.nested_tensor([ones, ones[:1]], layout=torch.jagged), "NestedTensor"),
        (torch.masked.masked_tensor(ones, ones > 1), "MaskedTensor"),
        (freed, "freed"),
    ]:
        with pytest.raises(BufferError, match=message):
            gpu_mat.share(tensor)
    for transform in torch.func.vmap, torch.func.functionalize:
        with pytest.raises(BufferError, match="torch.func"):
            transform(gpu_mat.share)(ones)
    with pytest.raises((TypeError, BufferError), match="(?i)int"):
        gpu_mat.share(ones.to(torch.uint8).view(torch.uint4))
    with pytest.raises(ValueError, match="meta"):
        gpu_mat.share(ones.to("meta"))


def test_a_subclass_whose_memory_is_its_values_is_shared(torch, where):
    class Tagged(torch.Tensor):
        pass

    values = torch.arange(3.0, device=where)
    for tensor in values.as_subclass(Tagged), torch.nn.Parameter(values, requires_grad=False):
        assert shared_values(torch, tensor) == [0, 1, 2]


def test_a_scalar_of_one_of_jaxs_own_types_does_not_arrive_as_bytes(jax):
    for scalar in np.dtype(jax.numpy.bfloat16).type(1), np.dtype(jax.numpy.int4).type(-1):
        with pytest.raises(TypeError, match=scalar.dtype.name):
            gpu_mat.share(scalar)


@pytest.mark.parametrize("ours", [False, True], ids=["foreign", "ours"])
@pytest.mark.parametrize("named", [False, True], ids=["any stream", "named stream"])
def test_a_slow_kernel_on_a_side_stream_is_in_the_handle(torch, gpu, python, ours, named):
    tensor = torch.from_dlpack(gpu_mat.empty(1 << 20, "uint8"))
    tensor = (tensor if ours else tensor.clone()).fill_(0)
    torch.cuda.synchronize()
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(SECOND_IN_CYCLES // 5)
        tensor.fill_(7)
    assert not side.query()
    handle = gpu_mat.share(tensor, stream=side.cuda_stream if named else None)
    assert side.query()
    assert set(gpu_mat.open(handle).tobytes()) == {7}


def test_a_consumers_stream_sees_earlier_writes(torch, gpu):
    mat = gpu_mat.empty(1 << 20, "uint8")
    written = torch.from_dlpack(mat).fill_(0)
    total = written.sum()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SECOND_IN_CYCLES // 5)
        written.fill_(1)
    with torch.cuda.stream(torch.cuda.Stream()):
        total = torch.from_dlpack(mat).sum()
        assert total.item() == 1 << 20


def test_a_lease_lasts_until_the_consumers_kernels_are_done(torch, gpu, eventually):
    handle = gpu_mat.share(torch.ones(1 << 20, dtype=torch.uint8, device=gpu))
    result, side = torch.zeros(1 << 20, dtype=torch.uint8, device=gpu), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        with gpu_mat.open(handle) as mat:
            tensor = torch.from_dlpack(mat, copy=False)
        torch.cuda._sleep(SECOND_IN_CYCLES // 3)
        result.copy_(tensor)
        del tensor
    eventually(lambda: gpu_mat.stats()["live_buffers"] == 0)
    assert side.query() and result.min().item() == 1


def test_a_gpu_mat_reaches_the_host_only_by_copy(torch, gpu):
    mat = gpu_mat.open(gpu_mat.share(torch.arange(4, device=gpu)))
    assert np.from_dlpack(mat, device="cpu").tolist() == [0, 1, 2, 3]
    with pytest.raises(BufferError, match="is on a GPU"):
        np.asarray(mat)
    copy = torch.from_dlpack(mat, copy=True)
    assert copy.data_ptr() != address(torch, mat) and copy.tolist() == [0, 1, 2, 3]
    assert gpu_mat.open(gpu_mat.share(torch.arange(4).pin_memory())).device == "host"


def test_a_thread_keeps_the_cuda_context_that_it_had(gpu, python):
    process = python("""
        import ctypes
        gpu_mat.empty(1, "uint8").tobytes()
        context = ctypes.c_void_p(1)
        status = ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context))
        send([status, context.value is None])
    """)
    assert process.receive() == bytes([0, True])


@pytest.mark.parametrize("protocol", ["from_dlpack", "asarray"])
def test_cupy_works_in_place_and_holds_the_lease(cupy, eventually, protocol):
    with gpu_mat.empty((3, 4), "float16") as mat:
        array = getattr(cupy, protocol)(mat)
        array[...] = cupy.arange(12).reshape(3, 4)
        assert mat.tobytes() == np.arange(12, dtype="float16").tobytes()
        handle = gpu_mat.share(array[1:, ::2], access="write")
        strided = getattr(cupy, protocol)(gpu_mat.open(handle))
    assert (strided.data.ptr, strided.tolist()) == (array[1:].data.ptr, [[4, 6], [8, 10]])
    del mat, strided
    gpu_mat.trim()
    assert gpu_mat.stats()["live_buffers"] == 1 and array.sum() == 66
    del array
    eventually(lambda: gpu_mat.stats()["live_buffers"] == 0)


@pytest.mark.parametrize("name", ["bool", "complex64", "complex128"])
def test_cupy_has_masks_and_complex_numbers_by_both_protocols(cupy, name):
    values = cupy.asarray(np.array([0, 1, 2]).astype(name))
    only_interface = types.SimpleNamespace(__cuda_array_interface__=values.__cuda_array_interface__)
    for source, protocol in (values, cupy.from_dlpack), (only_interface, cupy.asarray):
        seen = protocol(gpu_mat.open(gpu_mat.share(source)))
        assert (seen.dtype, seen.tolist()) == (values.dtype, values.tolist())


def test_cupys_arrays_are_copied_on_the_gpu(cupy, gpu):
    values = cupy.arange(24, dtype="int16").reshape(4, 6)[1:, ::2]
    only_interface = types.SimpleNamespace(__cuda_array_interface__=values.__cuda_array_interface__)
    for source in values, only_interface:
        mat = gpu_mat.open(gpu_mat.share(source))
        assert (mat.device, mat.tobytes()) == (gpu, values.get().tobytes())
    flipped = types.SimpleNamespace(__cuda_array_interface__=values[::-1].__cuda_array_interface__)
    with pytest.raises(ValueError, match="negative strides"):
        gpu_mat.share(flipped)


@pytest.mark.parametrize(
    "name",
    [
        "uint8",
        "float16",
        "bfloat16",
        "float32",
        "bool",
        "float8_e5m2",
        "float8_e4m3fn",
        "complex64",
    ],
)
def test_jax_reads_in_place_and_is_read(jax, torch, device, name):
    place = jax.devices("cpu" if device == "host" else "gpu")[0]
    values = jax.device_put(np.arange(24).reshape(4, 6), place).astype(jax.numpy.dtype(name))
    with gpu_mat.open(gpu_mat.share(values, move=True)) as mat:
        assert (mat.dtype, mat.device, mat.tobytes()) == (name, device, values.tobytes())
        seen = jax.numpy.from_dlpack(mat)
        assert seen.unsafe_buffer_pointer() == address(torch, mat)
    assert (seen.dtype, seen.tolist()) == (values.dtype, values.tolist())


def test_a_pinned_tensor_is_shared_once_its_download_has_ended(torch, gpu):
    for value in range(1, 4):
        late = torch.zeros(1024, dtype=torch.uint8, device="cuda")
        torch.cuda._sleep(SECOND_IN_CYCLES // 10)
        pinned = late.fill_(value).to("cpu", non_blocking=True)
        with gpu_mat.open(gpu_mat.share(pinned)) as mat:
            assert mat.tobytes() == bytes([value]) * 1024


def test_an_array_of_another_context_is_shared_once_it_is_written(gpu, python):
    owner = python("""
        import ctypes as c, types
        gpu_mat.empty(1, "uint8").release()
        cuda, context, address, size = c.CDLL("libcuda.so.1"), c.c_void_p(), c.c_uint64(), c.c_size_t(1 << 30)
        assert not (cuda.cuCtxCreate_v2(c.byref(context), 0, 0) or cuda.cuMemAlloc_v2(c.byref(address), size))
        for value in [0] * 200 + [7]:
            cuda.cuMemsetD8Async(address, value, size, None)
        interface = {"shape": (4,), "typestr": "|u1", "data": (address.value, False), "version": 3}
        send(gpu_mat.share(types.SimpleNamespace(__cuda_array_interface__=interface)))
        receive()
    """)
    with gpu_mat.open(owner.receive()) as mat:
        assert mat.tobytes() == bytes([7]) * 4

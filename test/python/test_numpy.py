"""Arrays in host memory, within one process."""

import array
import ctypes
import doctest
import gc
import hashlib
import pickle

import numpy as np
import pytest

import gpu_mat

DTYPES = [f"{kind}{bits}" for kind in ("uint", "int") for bits in (8, 16, 32, 64)]
DTYPES += ["float16", "float32", "float64"]
PROTOCOLS = [np.from_dlpack, np.asarray]
VIEWS = {
    "whole": lambda a: a,
    "offset": lambda a: a[2:],
    "stepped": lambda a: a[1::2, ::3, 1],
    "transposed": lambda a: a.transpose(2, 0, 1),
    "scalar": lambda a: a[1, 2, 3, ...],
    "broadcast": lambda a: np.broadcast_to(a[0, 0], (3, 4)),
    "one row backwards": lambda a: a[:1][::-1],
    "empty": lambda a: a[:, :0],
}


class OnlyDlpack:
    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


class OldDlpack(OnlyDlpack):
    def __init__(self, inner):
        super().__init__(inner)
        self.__dlpack__ = lambda stream=None: inner.__dlpack__(stream=stream)


def noise(dtype="uint8", shape=(5, 7, 4)):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(bytearray(np.random.default_rng(size).bytes(size)), dtype).reshape(shape)


def own(values):
    mat = gpu_mat.empty(values.shape, values.dtype, "host")
    np.asarray(mat)[...] = values
    return mat


def fails(reason, call, *args, **options):
    with pytest.raises(gpu_mat.Error) as caught:
        call(*args, **options)
    assert caught.value.reason == reason
    return caught.value


def test_the_examples_in_the_docs():
    failed, attempted = doctest.testmod(gpu_mat)
    assert failed == 0 < attempted


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("producer", [lambda a: a, OnlyDlpack, OldDlpack])
@pytest.mark.parametrize("consumer", PROTOCOLS)
def test_every_type_goes_both_ways(dtype, producer, consumer):
    values = noise(dtype)
    with gpu_mat.open(gpu_mat.share(producer(values))) as mat:
        assert (mat.shape, mat.dtype, mat.device, mat.access) == ((5, 7, 4), dtype, "host", "read")
        seen = consumer(mat)
    assert (seen.dtype, seen.tobytes(), seen.flags.writeable) == (dtype, values.tobytes(), False)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("producer", [lambda a: a, OnlyDlpack])
@pytest.mark.parametrize("consumer", PROTOCOLS)
def test_views_are_copied_if_foreign_and_shared_if_ours(view, producer, consumer):
    foreign = noise("int32")
    ours = np.asarray(own(foreign))
    for source in foreign, ours:
        # A reader of this process's own memory would be given a copy.
        access = "write" if source is ours else "read"
        seen = consumer(gpu_mat.open(gpu_mat.share(producer(view(source)), access=access)))
        np.testing.assert_array_equal(seen, view(source), strict=True)
        assert np.shares_memory(seen, source) == (source is ours and seen.size > 0)


def test_any_buffer_is_an_array():
    fields = np.array([(1, 2.5), (3, 4.5)], "u1,f4")["f1"]
    for source in b"abc", array.array("q", [1, -2]), memoryview(b"abcdef")[::2], fields:
        with gpu_mat.open(gpu_mat.share(source)) as mat:
            assert np.asarray(mat).tolist() == list(source)
            assert hashlib.md5(mat).digest() == hashlib.md5(mat.tobytes()).digest()


@pytest.mark.parametrize("export", [*PROTOCOLS, memoryview, lambda mat: mat.__dlpack__()])
def test_an_export_holds_the_lease_after_the_block(export):
    source = own(noise())
    with gpu_mat.open(gpu_mat.share(source, access="write")) as mat:
        exported = export(mat)
    mat.release()
    fails("released", export, mat)
    fails("shared", gpu_mat.share, source)
    source.release()
    assert gpu_mat.stats()["live_buffers"] == 1
    del exported
    assert gpu_mat.stats()["live_buffers"] == 0


def test_an_array_is_right_while_its_block_is_wanted():
    with gpu_mat.open(gpu_mat.share(noise())) as mat:
        seen = np.from_dlpack(mat, copy=False)
    others = [own(np.full((5, 7, 4), 0xEE, "uint8")) for _ in range(8)]
    gpu_mat.trim()
    assert seen.tobytes() == noise().tobytes() != others[0].tobytes()


def test_dlpack_copies_only_when_asked():
    mat = gpu_mat.open(gpu_mat.share(noise()))
    copy, same = np.from_dlpack(mat, copy=True), np.from_dlpack(mat, device="cpu", copy=False)
    assert copy.flags.writeable and not np.shares_memory(copy, same)
    assert copy.tobytes() == same.tobytes() == noise().tobytes()
    assert mat.__dlpack_device__() == (1, 0) and not hasattr(mat, "__cuda_array_interface__")
    assert '"dltensor"' in repr(mat.__dlpack__())
    assert '"dltensor_versioned"' in repr(mat.__dlpack__(max_version=(1, 0)))
    for options in {"dl_device": (2, 0), "copy": False}, {"dl_device": (8, 0)}:
        with pytest.raises(BufferError, match="copy=False|CPU or a CUDA"):
            mat.__dlpack__(**options)


def test_a_view_that_dlpack_cannot_describe_is_refused_or_copied():
    fields = np.asarray(own(noise("uint8", (20,)))).view("u1,u4")["f1"]
    mat = gpu_mat.open(gpu_mat.share(fields, access="write"))
    with pytest.raises(BufferError, match=r"byte strides \(5,\).*copy=True"):
        np.from_dlpack(mat)
    assert np.from_dlpack(mat, copy=True).tolist() == np.asarray(mat).tolist() == fields.tolist()
    with pytest.raises(BufferError, match="not contiguous"):
        hashlib.md5(mat)


def test_the_terms_of_a_handle_hold(eventually):
    mat = own(noise())
    twice, brief = gpu_mat.share(mat, opens=2), gpu_mat.share(mat, opens=None, ttl=20)
    assert gpu_mat.open(twice).tobytes() == gpu_mat.open(bytearray(twice)).tobytes()
    fails("expired", gpu_mat.open, twice)
    eventually(lambda: gpu_mat.stats()["handles"] == 0)
    fails("expired", gpu_mat.open, brief)

    lasting = gpu_mat.share(mat, access="write", opens=None, ttl=None)
    np.from_dlpack(gpu_mat.open(lasting))[...] = 7
    assert set(mat.tobytes()) == {7}
    assert "1 unopened handle" in fails("timeout", gpu_mat.drain, 10).message
    gpu_mat.revoke(lasting)
    gpu_mat.drain(0)
    reader = gpu_mat.open(gpu_mat.share(mat))
    mat.release()
    for read_only in reader, np.from_dlpack(reader, copy=False):
        fails("read_only", gpu_mat.share, read_only, access="write")


def test_a_move_needs_a_mat_without_tensors():
    mat = own(noise())
    tensor = np.from_dlpack(mat)
    for source in mat, tensor:
        fails("shared", gpu_mat.share, source, move=True)
    del tensor, source
    gc.collect()  # The errors' tracebacks hold them.
    moved = gpu_mat.open(gpu_mat.share(mat, move=True))
    fails("released", mat.tobytes)
    assert (moved.access, moved.tobytes()) == ("write", noise().tobytes())
    assert gpu_mat.open(gpu_mat.share(noise(), move=True)).access == "write"


def test_garbage_is_collected_before_memory_runs_out(request):
    request.addfinalizer(lambda: (gc.enable(), gpu_mat.configure()))
    gc.disable()
    gpu_mat.configure(memory_limit=4 << 20)
    for _ in range(20):
        cycle = [gpu_mat.empty(1 << 20, "uint8", "host")]
        cycle.append(cycle)
    assert "memory_limit" in fails("out_of_memory", gpu_mat.empty, 5 << 20, "uint8", "host").message


def test_a_damaged_handle_is_refused_and_uses_no_open():
    handle = gpu_mat.share(b"abc")
    flipped = [handle[:n] + bytes([handle[n] ^ 1]) + handle[n + 1 :] for n in range(len(handle))]
    for damaged in [b"", handle[:-1], handle + b"x", *flipped]:
        error = fails("invalid_handle", gpu_mat.open, damaged)
    assert str(pickle.loads(pickle.dumps(error))) == str(error) and "checksum" in str(error)
    assert gpu_mat.open(handle).tobytes() == b"abc"


class Metres(np.ndarray):
    unit = "m"


class Tagged(np.ndarray):
    pass


class Overlaid(ctypes.Union):
    _fields_ = [("whole", ctypes.c_int32), ("real", ctypes.c_float)]


class Mislabelled(OnlyDlpack):
    """Exports the memory under its values, as a library with types of its own may."""

    def __init__(self, inner, dtype):
        super().__init__(inner)
        self.dtype = np.dtype(dtype)


MORE_THAN_MEMORY = {
    "masked": (np.ma.array([1.0, 2.0], mask=[0, 1]), ValueError, "masked.*filled"),
    "masked scalar": (np.ma.masked, ValueError, "masked"),
    "masked records": (np.ma.array(np.zeros(1, "u1,u1"), mask=[(0, 1)]), TypeError, "each field"),
    "date": (np.datetime64("2020-01-01"), TypeError, r"no dtype datetime64\[D\].*int64"),
    "dates": (np.zeros(2, "M8[s]"), TypeError, r"no dtype datetime64\[s\]"),
    "duration": (np.timedelta64(3, "ms"), TypeError, r"no dtype timedelta64\[ms\]"),
    "durations": (np.zeros(2, "m8[s]"), TypeError, r"no dtype timedelta64\[s\]"),
    "big-endian": (np.ones(2, ">f4"), TypeError, "no dtype >f4.*newbyteorder"),
    "big-endian buffer": ((ctypes.c_int32.__ctype_be__ * 2)(1, 2), TypeError, "no dtype"),
    "big-endian by DLPack": (Mislabelled(np.ones(2, "i4"), ">i4"), TypeError, "no dtype >i4"),
    "another type by DLPack": (Mislabelled(np.ones(2, "u1"), "S1"), TypeError, "as uint8"),
    "records": (np.zeros(2, "u1,u1"), TypeError, "each field"),
    "record": (np.zeros(2, "u1,u1")[0], TypeError, "each field"),
    "opaque": (np.void(b"abcd"), TypeError, "dtype"),
    "text": (np.str_("a"), TypeError, "dtype"),
    "texts": (np.array([b"a", b"b"]), TypeError, "dtype"),
    "long double": (np.longdouble(1), TypeError, "dtype"),
    "union": ((Overlaid * 2)(), TypeError, "4-byte elements"),
    "unit": (np.ones(2).view(Metres), TypeError, "no units.*'m'"),
}


@pytest.mark.parametrize("value, error, message", MORE_THAN_MEMORY.values(), ids=MORE_THAN_MEMORY)
def test_an_array_that_means_more_than_its_memory_is_refused(value, error, message):
    with pytest.raises(error, match=message):
        gpu_mat.share(value)


def test_scalars_and_subclasses_whose_memory_is_their_values_are_shared():
    values = np.arange(4, dtype="int16")
    unmasked = [np.ma.array(values), np.ma.array(values, mask=[0, 0, 0, 1])[:3]]
    scalars = [np.dtype(name).type(3) for name in DTYPES]
    for source in values.view(Tagged), *unmasked, *scalars, (ctypes.c_long * 2)(1, -2):
        seen = np.asarray(gpu_mat.open(gpu_mat.share(source)))
        np.testing.assert_array_equal(seen, np.asarray(source), strict=True)
    assert gpu_mat.open(gpu_mat.share(np.bytes_(b"abc"))).tobytes() == b"abc"


class OnMetal:
    __dlpack__ = None

    def __dlpack_device__(self):
        return 8, 0


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: gpu_mat.share(np.zeros(2, np.longdouble)), TypeError, "no dtype float128"),
        (lambda: gpu_mat.share(np.zeros(2, np.clongdouble)), TypeError, "no dtype complex256"),
        (lambda: gpu_mat.share(np.zeros(2, ">u2")), TypeError, "no dtype >u2"),
        (lambda: gpu_mat.share(np.zeros(2, object)), TypeError, "no dtype object"),
        (lambda: gpu_mat.share(np.zeros((1,) * 9)), ValueError, "rank 9"),
        (lambda: gpu_mat.share([1]), TypeError, "got list"),
        (lambda: gpu_mat.share(OnMetal()), gpu_mat.Error, "DLPack type 8"),
        (lambda: gpu_mat.share(b"a", access="all"), ValueError, "'read' or 'write'"),
        (lambda: gpu_mat.share(b"a", opens=0), ValueError, "opens"),
        (lambda: gpu_mat.share(b"a", ttl=0.5), TypeError, "milliseconds"),
        (lambda: gpu_mat.share(b"a", move=True, opens=2), ValueError, "one receiver"),
        (lambda: gpu_mat.open("text"), TypeError, "got str"),
        (lambda: gpu_mat.empty((-1,), "uint8"), ValueError, "shape"),
        (lambda: gpu_mat.empty((1,) * 9, "uint8"), ValueError, "at most 8"),
        (lambda: gpu_mat.empty((2**62, 4), "uint8"), gpu_mat.Error, "overflows"),
        (lambda: gpu_mat.empty(2**50, "uint8", "host"), gpu_mat.Error, "out_of_memory"),
        (lambda: gpu_mat.empty(1, "u8"), TypeError, 'no dtype "u8"'),
        (lambda: gpu_mat.empty(1, "uint8", "tpu"), ValueError, "device"),
        (lambda: gpu_mat.empty(1, "uint8", "cuda:99"), gpu_mat.Error, "no_cuda"),
        (lambda: np.asarray(gpu_mat.empty(1, "bfloat16", "host")), BufferError, "bfloat16"),
        (lambda: pickle.dumps(gpu_mat.empty(1, np.uint8)), TypeError, "gpu_mat.share"),
    ],
)
def test_bad_input_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()

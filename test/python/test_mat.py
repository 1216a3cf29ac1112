"""What a Mat offers beside the protocols: sizes, views, and the orders that it grants."""

import ctypes
import os

import numpy as np
import pytest
from test_numpy import OnlyDlpack, fails, noise, own

import gpu_mat

F_CONTIGUOUS, C_CONTIGUOUS, ANY_CONTIGUOUS, NO_STRIDES = 0x58, 0x38, 0x98, 0x08


def on_device(values):
    """A mat with these values on the default device."""
    mat = gpu_mat.open(gpu_mat.share(values))
    if gpu_mat.empty((), "uint8").device == "host":
        return mat

    class Copy:
        def __dlpack__(self, **_options):
            return mat.__dlpack__(dl_device=(2, 0))

        def __dlpack_device__(self):
            return 2, 0

    return gpu_mat.open(gpu_mat.share(Copy()))


def random_index(random, shape):
    def bound(size):
        return None if random.random() < 0.4 else int(random.integers(-size - 2, size + 3))

    parts = [
        int(random.integers(-size, size))
        if random.random() < 0.3
        else slice(bound(size), bound(size), [None, 1, 2, 3, 2**62][random.integers(5)])
        for size in shape
    ]
    start, end = sorted(random.integers(len(shape) + 1, size=2))
    parts[start:end] = [...]
    if random.random() < 0.3:
        parts.insert(random.integers(len(parts) + 1), None)
    return tuple(parts)


def test_indexing_agrees_with_numpy():
    random, values = np.random.default_rng(1), noise("int16", (5, 7, 4))
    mat = on_device(values)
    for _ in range(300):
        index = random_index(random, values.shape)
        view, expected = mat[index], values[index]
        assert (view.shape, view.ndim) == (expected.shape, expected.ndim), index
        assert (view.nbytes, view.tobytes()) == (expected.nbytes, expected.tobytes()), index
        assert gpu_mat.open(gpu_mat.share(view)).tobytes() == expected.tobytes(), index
    assert mat[1:][np.int8(-1)][::2].tobytes() == values[-1, ::2].tobytes()
    assert len(mat) == 5 and [row.tobytes() for row in mat] == [row.tobytes() for row in values]
    assert mat[:0] and mat[0, 0, 0]


def test_reshape_agrees_with_numpy():
    values = noise("int16", (5, 7, 4))
    mat = on_device(values)
    for sizes in [(28,), (2, 14), ((4, 1, 7),), ([14, 2],)]:
        view, expected = mat[3].reshape(*sizes), values[3].reshape(*sizes)
        assert (view.shape, view[-1].tobytes()) == (expected.shape, expected[-1].tobytes())


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda mat: mat.reshape(3), ValueError, "sizes differ"),
        (lambda mat: mat[:2, 0, 0].reshape(1, 2), gpu_mat.Error, "dense"),
        (lambda mat: mat[5], IndexError, "index 5 is outside an axis of size 5"),
        (lambda mat: mat[-6], IndexError, "index -6"),
        (lambda mat: mat[2**200], IndexError, "outside"),
        (lambda mat: mat[0, 0, 0, 0], IndexError, "names 4 axes"),
        (lambda mat: mat[..., ...], IndexError, "one ellipsis"),
        (lambda mat: mat[::-1], ValueError, "negative steps"),
        (lambda mat: mat[::0], ValueError, "zero"),
        (lambda mat: mat[(None,) * 6], ValueError, "at most 8 axes"),
        (lambda mat: mat[[0, 1]], TypeError, "got list"),
        (lambda mat: mat[True], TypeError, "got bool"),
        (lambda mat: len(mat[0, 0, 0]), TypeError, "no length"),
        (lambda mat: list(mat[0, 0, 0]), TypeError, "no length"),
        (lambda mat: 1 in mat, TypeError, "container"),
    ],
)
def test_a_bad_index_is_refused(call, kind, words):
    with own(noise()) as mat, pytest.raises(kind, match=words):
        call(mat)


def test_a_view_writes_through_and_keeps_the_memory():
    mat = own(np.zeros((3, 4), "uint8"))
    first, last = mat[0], mat[2, ::2]
    np.asarray(last)[...] = 7
    first.release()
    assert mat.tobytes() == bytes([0] * 8 + [7, 0, 7, 0])
    fails("shared", gpu_mat.share, mat, move=True)
    mat.release()
    fails("released", mat.__getitem__, 0)
    others = [own(np.ones((3, 4), "uint8")) for _ in range(8)]
    assert others and last.tobytes() == b"\7\7"
    reader = gpu_mat.open(gpu_mat.share(last))
    assert reader[:1].access == "read" and not np.asarray(reader[:1]).flags.writeable


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64"])
@pytest.mark.parametrize("wrap", [lambda it: it, OnlyDlpack, memoryview])
def test_flipped_arrays_are_shared_with_their_values(dtype, wrap):
    for values in noise(dtype), np.asarray(own(noise(dtype))):
        for flipped in (
            values[..., ::-1],
            values[::-1],
            values[::-2, ::-1, ::-3],
            values[:, ::-1, :1],
            np.rot90(values),
            np.broadcast_to(values[0, ::-1], (2, 7, 4)),
        ):
            shared = gpu_mat.open(gpu_mat.share(wrap(flipped)))
            for mat in shared, *gpu_mat.loads(gpu_mat.dumps([wrap(flipped)])):
                assert (mat.shape, mat.tobytes()) == (flipped.shape, flipped.tobytes())


def test_a_flipped_array_of_cupys_is_shared_with_its_values(gpu):
    values = pytest.importorskip("cupy").arange(60, dtype="int16").reshape(4, 5, 3)[::-1, :, ::-1]
    mat = gpu_mat.open(gpu_mat.share(values))
    assert (mat.device, mat.tobytes()) == (gpu, values.get().tobytes())


def grants(exporter, flags):
    view = ctypes.create_string_buffer(256)
    try:
        ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(exporter), view, flags)
    except (BufferError, ValueError):
        return False
    ctypes.pythonapi.PyBuffer_Release(view)
    return True


def test_a_mat_grants_the_orders_that_numpy_would():
    values = np.asarray(own(noise()))
    for view in values, values.T, values[:, ::2], values[:1, :1], values[0, 0, ::2], values.T[:0]:
        mat = gpu_mat.open(gpu_mat.share(view, access="write"))
        for flags in F_CONTIGUOUS, C_CONTIGUOUS, ANY_CONTIGUOUS, NO_STRIDES:
            assert grants(mat, flags) == grants(view, flags), (view.strides, flags)


@pytest.mark.parametrize("wanted", [(2, 999), (2, -1), (1, 3), (3, 0), (13, 0), (99, 0), (-1, 0)])
def test_an_impossible_dl_device_is_a_buffer_error(wanted):
    with gpu_mat.empty(4, "uint8") as mat, pytest.raises(BufferError, match="dl_device"):
        mat.__dlpack__(dl_device=wanted)


def test_an_error_names_the_tensor_that_outlives_a_with_block(eventually):
    mat = gpu_mat.empty(4, "uint8")
    with gpu_mat.open(gpu_mat.share(mat)) as reader:
        tensor = reader.__dlpack__(copy=False)
    message = fails("shared", gpu_mat.share, mat, access="write").message
    assert f"python (OS pid {os.getpid()})" in message and "`with` block" in message
    del tensor

    def is_free():
        try:
            return gpu_mat.open(gpu_mat.share(mat, access="write"))
        except gpu_mat.Error:
            return False

    eventually(is_free)

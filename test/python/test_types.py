"""Masks and complex numbers with NumPy, and the form of shapes in errors."""

import types

import numpy as np
import pytest

import gpu_mat


@pytest.mark.parametrize("dtype", [np.bool_, np.complex64, np.complex128])
def test_numpy_keeps_the_type_by_either_protocol(dtype):
    values = np.array([[0, 1, 2], [3, 0, 5]]).astype(dtype).T
    only_dlpack = types.SimpleNamespace(
        __dlpack__=values.__dlpack__, __dlpack_device__=values.__dlpack_device__
    )
    for source in values, only_dlpack:
        for protocol in np.asarray, np.from_dlpack:
            seen = protocol(gpu_mat.open(gpu_mat.share(source)))
            assert (seen.dtype, seen.tolist()) == (values.dtype, values.tolist())
    assert gpu_mat.empty(1, dtype).dtype == values.dtype.name


def test_a_mask_selects():
    ids = np.array([5, 6, 7])
    assert ids[np.asarray(gpu_mat.open(gpu_mat.share(ids != 6)))].tolist() == [5, 7]


def test_numpy_is_told_that_it_lacks_8_bit_floats():
    with pytest.raises(BufferError, match="float8_e4m3fn"):
        np.asarray(gpu_mat.empty(1, "float8_e4m3fn", "host"))


def test_an_error_prints_a_shape_as_python_does():
    with pytest.raises(gpu_mat.Error, match=rf"shape \({2**62},\) with strides \(8,\)"):
        gpu_mat.empty(2**62, "float64")

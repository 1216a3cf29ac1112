"""Finds the arrays whose memory alone does not give their values.

The buffer protocol, DLPack and the CUDA array interface describe memory. They drop whatever a
library keeps beside it: a mask, a unit, a pending negation. `prepare` applies such a thing or
refuses the array. No library is imported here, since an array's own library is loaded already.
"""

import sys
from typing import Any

from gpu_mat import _native


def prepare(array: Any) -> tuple[object, str | None]:
    """An array whose memory holds the values of `array`, and the dtype that it declares, if any.

    The caller refuses the array if its protocol then reports another dtype.
    """
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    # A library that another thread is still importing has no arrays yet.
    ndarray: Any = getattr(numpy, "ndarray", ())
    tensor: Any = getattr(torch, "Tensor", ())
    if isinstance(array, tensor):
        return _resolve_tensor(torch, array), str(array.dtype).removeprefix("torch.")
    if isinstance(array, bytes):
        return array, None
    dtype: Any = getattr(array, "dtype", None)
    like_numpy = hasattr(dtype, "kind") and hasattr(dtype, "isnative")
    if like_numpy:
        _check_dtype(dtype)
    if type(array) is ndarray:
        return array, None
    if isinstance(array, ndarray):
        _check_mask(array)
    _check_unit(array)
    if isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ())):
        array = _straighten_cupy(array)
    return array, dtype.name if like_numpy else None


def _check_dtype(dtype: Any) -> None:
    if dtype.kind in ("m", "M"):
        remedy = "share its .astype('int64'), and send the unit beside it"
    elif not dtype.isnative:
        remedy = "share its .astype(dtype.newbyteorder('='))"
    elif getattr(dtype, "names", None):
        remedy = "share each field by itself"
    else:
        return
    raise TypeError(f"GpuMat has no dtype {dtype}: {remedy}")


def _check_mask(array: Any) -> None:
    mask = getattr(array, "mask", None)
    if mask is not None and hasattr(mask, "any") and mask.any():
        raise ValueError(
            "GpuMat has no masked arrays, and this one hides some of its elements: "
            "share its .filled(value), or its data and its mask apart"
        )


def _check_unit(array: object) -> None:
    for name in "unit", "units":
        unit = getattr(array, name, None)
        if unit is not None and not callable(unit):
            raise TypeError(
                f"GpuMat has no units, and this {type(array).__name__} is in {str(unit)!r}: "
                "share its bare numbers, and send the unit beside them"
            )


def _straighten_cupy(array: Any) -> Any:
    """GpuMat's kernels take no negative strides, so CuPy copies a flipped array first."""
    if all(stride >= 0 for stride in array.strides):
        return array
    # As in `_resolve_tensor`, the copy runs on a stream that we do not know.
    with array.device as device:
        device.synchronize()
        copy = array.copy(order="C")
        device.synchronize()
    return copy


def _resolve_tensor(torch: Any, tensor: Any) -> object:
    _check_tensor(torch, tensor)
    if tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor():
        # The copy runs on PyTorch's current stream, which need not be the one with the tensor's
        # pending work, nor the one that `share` waits for.
        _synchronize(tensor)
        tensor = tensor.clone()
        _synchronize(tensor)
    elif tensor.numel() and not tensor.untyped_storage().nbytes():
        raise BufferError("the tensor's storage has been freed")
    return tensor


def _check_tensor(torch: Any, tensor: Any) -> None:
    kind = type(tensor)
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        what = f"a {kind.__name__}, which computes its values in __torch_dispatch__"
        remedy = "a plain tensor with those values"
    elif tensor.is_nested:
        what, remedy = "nested", "its .to_padded_tensor(value), or each of its .unbind()"
    elif tensor.layout != torch.strided:
        what, remedy = f"in the layout {tensor.layout}", "its .to_dense()"
    elif tensor.is_quantized:
        what, remedy = "quantised", "its .dequantize(), or its .int_repr()"
    elif torch._is_functional_tensor(tensor) or not torch._C._has_storage(tensor):
        what, remedy = "inside a torch.func transform", "the transform's result"
    else:
        return
    raise BufferError(f"the tensor is {what}, so its memory is not its values: share {remedy}")


def _synchronize(tensor: Any) -> None:
    if tensor.is_cuda:
        _native.finish_foreign(tensor.device.index)

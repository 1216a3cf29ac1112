"""Describes exceptions for the node, and finds out whether CUDA has survived them."""

import ctypes
import os
import traceback

import gpu_mat
from gpu_mat import _native
from gpu_mat._worker import lanes

_LONGEST_TEXT = 16_000
# After one of these CUDA errors, such as an illegal address, every later CUDA call fails.
_STICKY = frozenset([214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721])
_PER_THREAD_STREAM = 2
_HERE = os.path.dirname(__file__)


def describe(error: BaseException, cuda_code: int | None = None) -> tuple[str, str]:
    """The exception's class, and a text with its traceback, without the frames of this package."""
    trace = error.__traceback__
    while trace and os.path.dirname(trace.tb_frame.f_code.co_filename) == _HERE:
        trace = trace.tb_next
    summary = "".join(traceback.format_exception_only(error))
    cause = _native.explain_cuda_code(cuda_code) if cuda_code else None
    if isinstance(error, ValueError) and "is read-only" in summary:
        cause = "A read-only mat gives a read-only array. Write to its .copy()"
    if cause and cause not in summary:
        summary += f"{cause}.\n"
    details = "".join(traceback.format_exception(type(error), error, trace)) if trace else ""
    return type(error).__name__, shorten(f"{summary}\n{details}".rstrip())


def shorten(text: str) -> str:
    """Also escapes what UTF-8 lacks."""
    if len(text) > _LONGEST_TEXT:
        text = f"{text[: _LONGEST_TEXT // 2]}\n...\n{text[-_LONGEST_TEXT // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def cuda_breakage(error: BaseException) -> int | None:
    """The code of the error that has broken CUDA in this process, if any."""
    if isinstance(error, gpu_mat.Error) and error.cuda_code in _STICKY:
        return error.cuda_code
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return None
    # Every call reports such an error, and this one neither waits nor disturbs a graph capture.
    probe = ctypes.c_void_p(_PER_THREAD_STREAM), ctypes.byref(ctypes.c_int())
    code: int = driver.cuStreamIsCapturing(*probe) if lanes.are_used else driver.cuCtxSynchronize()
    return code if code in _STICKY else None

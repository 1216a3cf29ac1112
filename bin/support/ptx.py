"""Compiles the CUDA C under native/ to PTX with NVRTC.

A driver loads PTX from its own CUDA version or an older one, so requirements.txt pins NVRTC
to 12.0, the oldest driver that GpuMat supports.
"""

import ctypes
import re
import sys
import sysconfig
from pathlib import Path

OPTIONS = [b"--gpu-architecture=compute_50", b"--std=c++17"]
DTYPE_TABLE = Path("native/core/src/array/dtype_table.rs")


def dtypes_header() -> str:
    """The text that a kernel gets from `#include "dtypes.h"`, made from the table of types.

    `Type` has the values of Rust's `DType`. A `Types` is a set of them, and there is one for each
    kind, such as `FLOAT_TYPES`. A kernel compares these with the types that it has code for in a
    `static_assert`, so that a new row in the table stops it from compiling.
    """
    rows = re.findall(r"^\s*(\w+) = \((\w+), (\d+),", DTYPE_TABLE.read_text(), re.MULTILINE)
    sets: dict[str, list[str]] = {}
    for name, kind, bits in rows:
        for group in "ALL", kind.upper(), f"BITS_{bits}":
            sets.setdefault(group, []).append(name)
    widths = sorted({int(bits) for _, _, bits in rows})
    size = " + ".join(f"has(BITS_{bits}_TYPES, type) * {bits // 8}" for bits in widths)
    function = "__host__ __device__ constexpr"
    lines = [
        f"enum Type {{ {', '.join(sets['ALL'])} }};",
        "typedef unsigned Types;",
        f"template <class... T> {function} Types set_of(T... it) {{ return (... | (1u << it)); }}",
        f"{function} bool has(Types set, Type type) {{ return set >> type & 1; }}",
        *(f"constexpr Types {it}_TYPES = set_of({', '.join(sets[it])});" for it in sets),
        f"{function} int size_of(Type type) {{ return {size}; }}",
    ]
    return "\n".join(lines) + "\n"


def load_nvrtc() -> ctypes.CDLL:
    folder = Path(sysconfig.get_paths()["purelib"]) / "nvidia/cuda_nvrtc/lib"
    ctypes.CDLL(str(folder / "libnvrtc-builtins.so.12.0"))
    return ctypes.CDLL(str(folder / "libnvrtc.so.12"))


def read_output(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> str:
    size = ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{what}")(program, text)
    return text.value.decode()


def compile_ptx(nvrtc: ctypes.CDLL, source: Path) -> str:
    program = ctypes.c_void_p()
    name = source.name.encode()
    texts = {it.name.encode(): it.read_bytes() for it in sorted(source.parent.glob("*.cuh"))}
    texts[b"dtypes.h"] = dtypes_header().encode()
    strings = ctypes.c_char_p * len(texts)
    headers = len(texts), strings(*texts.values()), strings(*texts)
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), name, *headers)
    options = (ctypes.c_char_p * len(OPTIONS))(*OPTIONS)
    if nvrtc.nvrtcCompileProgram(program, len(OPTIONS), options) != 0:
        sys.exit(read_output(nvrtc, program, "ProgramLog"))
    return read_output(nvrtc, program, "PTX").rstrip() + "\n"


def main() -> None:
    if sys.argv[1:] not in ([], ["--check"]):
        sys.exit("usage: bin/ptx [--check]")
    nvrtc = load_nvrtc()
    for source in sorted(Path("native").glob("*/src/**/*.cu")):
        target, ptx = source.with_suffix(".ptx"), compile_ptx(nvrtc, source)
        if not sys.argv[1:]:
            target.write_text(ptx)
        elif not target.exists() or target.read_text() != ptx:
            sys.exit(f"{target} is stale: run bin/ptx")
        print(f"{target} is current")


if __name__ == "__main__":
    main()

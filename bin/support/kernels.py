"""Compiles the CUDA C under native/ with NVRTC.

A .gpu file is `GMK1` and then images. Each image is a byte for its compute capability, three bytes
for its length, and zlib data. Machine code for common GPUs comes first, since a driver needs
seconds to compile PTX. The last image is PTX for all other GPUs, with a capability of 0.

A driver loads code from its own CUDA version or an older one, so requirements.txt pins NVRTC
to 12.0, the oldest driver that GpuMat supports.
"""

import ctypes
import re
import sys
import sysconfig
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TARGETS = [90, 80, 75, 0]
MAGIC = b"GMK1"
DTYPE_TABLE = Path("native/core/src/array/dtype_table.rs")
GATHER_HEADER = Path("native/core/src/memory/cuda/gather.cuh")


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


def read_output(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    output = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{what}")(program, output)
    return output.raw


def compile_for(nvrtc: ctypes.CDLL, source: Path, target: int) -> bytes:
    program = ctypes.c_void_p()
    name = source.name.encode()
    files = [GATHER_HEADER, *sorted(source.parent.glob("*.cuh"))]
    texts = {it.name.encode(): it.read_bytes() for it in files}
    texts[b"dtypes.h"] = dtypes_header().encode()
    strings = ctypes.c_char_p * len(texts)
    headers = len(texts), strings(*texts.values()), strings(*texts)
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), name, *headers)
    architecture = b"sm_%d" % target if target else b"compute_50"
    options = (ctypes.c_char_p * 2)(b"--gpu-architecture=" + architecture, b"--std=c++17")
    if nvrtc.nvrtcCompileProgram(program, len(options), options) != 0:
        sys.exit(read_output(nvrtc, program, "ProgramLog").decode())
    return read_output(nvrtc, program, "CUBIN" if target else "PTX")


def pack(images: dict[int, bytes]) -> bytes:
    packed = {target: zlib.compress(image, 9) for target, image in images.items()}
    parts = (bytes([key]) + len(it).to_bytes(3, "little") + it for key, it in packed.items())
    return MAGIC + b"".join(parts)


def unpack(archive: bytes) -> dict[int, bytes]:
    images, rest = {}, archive.removeprefix(MAGIC)
    while rest:
        end = 4 + int.from_bytes(rest[1:4], "little")
        images[rest[0]], rest = zlib.decompress(rest[4:end]), rest[end:]
    return images


def update(nvrtc: ctypes.CDLL, source: Path, only_check: bool) -> None:
    # The test kit stands for another library, and loads plain PTX by itself.
    is_plain = source.parts[1] == "testkit"
    file = source.with_suffix(".ptx" if is_plain else ".gpu")
    old = file.read_bytes() if file.exists() else b""
    if is_plain:
        new = compile_for(nvrtc, source, 0).rstrip(b"\0\n") + b"\n"
    else:
        images = {target: compile_for(nvrtc, source, target) for target in TARGETS}
        # Two versions of zlib may pack the same images differently.
        new = old if unpack(old) == images else pack(images)
    if new != old:
        if only_check:
            sys.exit(f"{file} is stale: run bin/kernels")
        file.write_bytes(new)
    print(f"{file} is current")


def main() -> None:
    if sys.argv[1:] not in ([], ["--check"]):
        sys.exit("usage: bin/kernels [--check]")
    nvrtc, sources = load_nvrtc(), sorted(Path("native").glob("*/src/**/*.cu"))
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda it: update(nvrtc, it, len(sys.argv) > 1), sources))


if __name__ == "__main__":
    main()

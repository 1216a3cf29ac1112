"""The peers of sweep.exs, and the calls of the Python package. It runs as a pool's script.

Each row gives the peer's name, its time in µs and, if GpuMat promises the same bytes, their CRC.
"""

import io
import os
import pickle
import statistics
import struct
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from typing import Any

DEVICE = os.environ.get("GPU_MAT_DEVICE", "host").replace("host", "cpu")
Job = Callable[[], Any]
# The peer, its job, and whether the result is exactly GpuMat's.
Row = tuple[str, Job, bool]


def echo(value: object) -> object:
    return value


def median(job: Job, wait: Job = lambda: None) -> float:
    times: list[float] = []
    end = time.perf_counter() + 0.05
    while len(times) < 5 or (time.perf_counter() < end and len(times) < 300):
        start = time.perf_counter()
        job()
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) * 1e6


def encoded(picture: Any, kind: str) -> bytes:
    picture.save(file := io.BytesIO(), kind, **({"quality": 90} if kind != "tiff" else {}))
    return file.getvalue()


def mat_rows(pixels: Any, folder: str) -> dict[str, Row]:
    import safetensors.torch
    import torch

    frame = torch.from_numpy(pixels).to(DEVICE)
    blank, host = torch.empty_like(frame), torch.from_numpy(pixels)
    planar, floats = frame.permute(2, 0, 1).contiguous(), frame.float()
    matrix, halves, row = floats.flatten(1), floats.half(), floats[:, :, 0][:300].contiguous()
    values, path = row.tolist(), f"{folder}/peer.safetensors"
    turn = torch.tensor([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]], device=DEVICE)
    shift = torch.tensor([1.0, 2, 3], device=DEVICE)
    jobs: dict[str, Job] = {
        "new": lambda: torch.zeros_like(frame),
        "upload": lambda: host.to(DEVICE, copy=True),
        "write": lambda: blank.copy_(host),
        "download": lambda: frame.to("cpu", copy=True),
        "fill": lambda: blank.fill_(3),
        "fill one channel": lambda: blank[:, :, 1].fill_(3),
        "copy": lambda: blank.copy_(frame),
        "clone": frame.clone,
        "clone every other pixel": lambda: frame[::2, ::2].contiguous(),
        "clone, to planes": lambda: frame.permute(2, 0, 1).contiguous(),
        "clone, from planes": lambda: planar.permute(1, 2, 0).contiguous(),
        "clone, transposed": lambda: matrix.T.contiguous(),
        "convert u8 to f32": frame.float,
        "convert f32 to f16": floats.half,
        "convert f32 to bf16": floats.bfloat16,
        "convert f16 to bf16": halves.bfloat16,
        "convert u8 to s64": frame.long,
        "convert f32 to u8, scaled": lambda: (floats * 0.5).round_().byte(),
        "convert a crop": lambda: frame[1:-2, 3:-2].float(),
        "stack 8": lambda: torch.stack([frame] * 8),
        "concatenate 2": lambda: torch.cat([floats, floats]),
        "to_list": row.tolist,
        "from_list": lambda: torch.tensor(values, device=DEVICE),
        "PointCloud.transform": lambda: torch.addmm(shift, floats.view(-1, 3), turn.T),
        "Safetensors.save": lambda: safetensors.torch.save_file({"a": floats}, path),
        # On the host, the library only maps the file.
        "Safetensors.load": lambda: safetensors.torch.load_file(path)["a"].to(DEVICE, copy=True),
    }
    inexact = "fill one channel", "to_list", "Safetensors.save"
    return {name: ("PyTorch", job, name not in inexact) for name, job in jobs.items()}


def picture_rows(pixels: Any, files: dict[str, bytes], size: tuple[int, int]) -> dict[str, Row]:
    import cv2
    import numpy as np
    import torch
    import torchvision
    from PIL import Image

    def decode(kind: str) -> Job:
        data = np.frombuffer(files[kind], np.uint8)
        return lambda: torch.from_numpy(cv2.imdecode(data, cv2.IMREAD_COLOR_RGB)).to(DEVICE)

    rows: dict[str, Row] = {f"decode {it}": ("OpenCV", decode(it), True) for it in files}
    rows["info"] = "Pillow", lambda: Image.open(io.BytesIO(files["jpeg"])).size, False
    frame = torch.from_numpy(pixels).to(DEVICE)
    planar, (height, width) = frame.permute(2, 0, 1).contiguous(), pixels.shape[:2]
    rows["to_png"] = "OpenCV", lambda: cv2.imencode(".png", frame.cpu().numpy()), False
    rows["JPEG.encode"] = "torchvision", lambda: torchvision.io.encode_jpeg(planar, 90).cpu(), False
    boxes = [(it, it, width - 2 * it, height - it) for it in range(1, 9)]
    if DEVICE != "cpu":
        data = torch.frombuffer(bytearray(files["jpeg"]), dtype=torch.uint8)
        floats, resize = planar[None].float(), torch.nn.functional.interpolate
        rois = [torch.tensor(boxes, dtype=torch.float, device=DEVICE)]
        jobs: dict[str, Job] = {
            "decode jpeg": lambda: torchvision.io.decode_jpeg(data, device=DEVICE),
            "resize, nearest": lambda: resize(planar[None], size),
            "resize, linear": lambda: resize(planar[None].float(), size, mode="bilinear").byte(),
            "resize, bicubic": lambda: resize(
                planar[None].float(), size, mode="bicubic", antialias=True
            ).byte(),
            "resize f32": lambda: resize(floats, size, mode="bilinear"),
            "preprocess": lambda: resize(planar[None].float(), size, mode="bilinear") / 255,
            "crops": lambda: torchvision.ops.roi_align(planar[None].float(), rois, 31, 1, 1) / 255,
        }
        return rows | {name: ("PyTorch", job, False) for name, job in jobs.items()}
    photo, floats, canvas = Image.fromarray(pixels), pixels.astype(np.float32), pixels.copy()
    yuv = pixels.reshape(-1)[: height // 2 * 3 * (width & ~1)].reshape(height // 2 * 3, -1)
    blob = cv2.dnn.blobFromImages
    return rows | {
        "resize, nearest": (
            "OpenCV",
            lambda: cv2.resize(pixels, size[::-1], interpolation=0),
            True,
        ),
        "resize, linear": ("OpenCV", lambda: cv2.resize(pixels, size[::-1]), False),
        "resize, bicubic": ("Pillow", lambda: photo.resize(size[::-1], 3), True),
        "resize f32": ("OpenCV", lambda: cv2.resize(floats, size[::-1]), False),
        "preprocess": ("OpenCV", lambda: blob([pixels], 1 / 255, size[::-1]), False),
        "crops": (
            "OpenCV",
            lambda: blob([pixels[t:b, x:r] for x, t, r, b in boxes], 1 / 255, (31, 31)),
            False,
        ),
        "from_yuv": ("OpenCV", lambda: cv2.cvtColor(yuv, cv2.COLOR_YUV2RGB_NV12), False),
        "draw_boxes": (
            "OpenCV",
            lambda: [cv2.rectangle(canvas, it[:2], it[2:], (255, 0, 0), 2) for it in boxes],
            False,
        ),
    }


def package_rows(pixels: Any) -> dict[str, tuple[str, Job, Job]]:
    """The peer, its job, and the package's."""
    import msgpack
    import torch

    import gpu_mat

    frame, device = torch.from_numpy(pixels).to(DEVICE), DEVICE.replace("cpu", "host")
    mat = gpu_mat.empty(pixels.shape, "uint8", device=device)
    torch.from_dlpack(mat).copy_(frame)
    maps = [{"label": "cat", "score": it / 7, "box": [1, 2, 3, it]} for it in range(len(pixels))]
    assert mat[:, ::2].tobytes() == pixels[:, ::2].tobytes()
    assert gpu_mat.loads(gpu_mat.dumps(maps)) == maps
    return {
        "empty": (
            "PyTorch",
            lambda: torch.empty_like(frame),
            lambda: gpu_mat.empty(pixels.shape, "uint8", device=device),
        ),
        "indexing": ("PyTorch", lambda: frame[1:, ::2], lambda: mat[1:, ::2]),
        "from_dlpack": (
            "PyTorch",
            lambda: torch.from_dlpack(frame),
            lambda: torch.from_dlpack(mat),
        ),
        "tobytes": ("PyTorch", lambda: frame.cpu().numpy().tobytes(), mat.tobytes),
        "dumps and loads of maps": (
            "msgpack",
            lambda: msgpack.unpackb(msgpack.packb(maps)),
            lambda: gpu_mat.loads(gpu_mat.dumps(maps)),
        ),
        "dumps and loads of a tensor": (
            "pickle",
            lambda: pickle.loads(pickle.dumps(frame)),
            lambda: gpu_mat.loads(gpu_mat.dumps(frame)).release(),
        ),
    }


def measure(photo: str, shape: tuple[int, int], size: tuple[int, int]) -> dict[str, Any]:
    """The inputs, the peers' rows, and the package's rows with their peer and their ratio."""
    import cv2
    import numpy as np
    import torch
    from PIL import Image

    cores = len(os.sched_getaffinity(0))
    torch.set_num_threads(cores)
    cv2.setNumThreads(cores)
    picture = Image.open(photo).convert("RGB").resize(shape[::-1])
    pixels, wait = np.array(picture), torch.cuda.synchronize if DEVICE != "cpu" else lambda: None
    files = {it: encoded(picture, it) for it in ("jpeg", "png", "webp", "gif", "bmp", "tiff")}

    def crc(result: Any) -> int:
        is_tensor = isinstance(result, torch.Tensor)
        return zlib.crc32(
            (result.cpu().view(torch.uint8).numpy() if is_tensor else result).tobytes()
        )

    with tempfile.TemporaryDirectory() as folder:
        peers = {
            name: (peer, median(job, wait), crc(job()) if is_exact else None)
            for name, (peer, job, is_exact) in (
                mat_rows(pixels, folder) | picture_rows(pixels, files, size)
            ).items()
        }
    package = [
        (f"Python: {name}", peer, median(theirs) / median(ours))
        for name, (peer, theirs, ours) in package_rows(pixels).items()
    ]
    return {"pixels": pixels.tobytes(), "files": files, "peers": peers, "package": package}


if __name__ == "__main__":
    # A bare echo, for a Port.
    while header := sys.stdin.buffer.read(4):
        sys.stdout.buffer.writelines([header, sys.stdin.buffer.read(*struct.unpack(">I", header))])
        sys.stdout.buffer.flush()

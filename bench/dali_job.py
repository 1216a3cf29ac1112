"""The peer of dali.exs: NVIDIA DALI feeds pool_model.py's model in the same process, with no server.

For each set in a folder it prints the pictures a second with each share of the JPEG engines, and
the first picture's scores.
"""

import collections
import importlib.util
import random
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pool_model
import torch

SIZE = 128
SHARES = 0.5, 0.65, 0.8


def build(files: list[Any], share: float) -> Any:
    from nvidia.dali import fn, pipeline_def, types

    def jpegs() -> list[Any]:
        return [files[0], *random.choices(files, k=SIZE - 1)]

    def graph() -> Any:
        encoded = fn.external_source(jpegs, no_copy=True)
        pictures = fn.decoders.image(encoded, device="mixed", hw_decoder_load=share)
        return fn.crop_mirror_normalize(
            fn.resize(pictures, resize_shorter=256),
            crop=(224, 224),
            dtype=types.FLOAT16,
            output_layout="HWC",
            mean=[255 * it for it in (0.485, 0.456, 0.406)],
            std=[255 * it for it in (0.229, 0.224, 0.225)],
        )

    return pipeline_def(graph)(batch_size=SIZE, num_threads=12, device_id=0, prefetch_queue_depth=3)


def measure(pipeline: Any) -> tuple[float, list[float]]:
    pending: collections.deque[Any] = collections.deque()

    def step() -> None:
        """Two batches are under way, so that the GPU never waits for Python."""
        stream = torch.cuda.current_stream()
        batch = pipeline.run(stream)[0].as_tensor()
        scores = pool_model.predict(batch).to("cpu", non_blocking=True)
        pending.append((stream.record_event(), batch, scores))
        if len(pending) > 2:
            pending.popleft()[0].synchronize()

    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(6):
            step()
        torch.cuda.synchronize()
        start, steps = time.perf_counter(), 0
        while time.perf_counter() - start < 1.2:
            step()
            steps += 1
        torch.cuda.synchronize()
    return SIZE * steps / (time.perf_counter() - start), pending[-1][2][0].tolist()


def main() -> None:
    if not (importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali")):
        return
    pool_model.load(SIZE)
    for folder in Path(sys.argv[2]).iterdir():
        files = [np.fromfile(it, np.uint8) for it in sorted(folder.iterdir())]
        rates, scores = zip(*(measure(build(files, share)) for share in SHARES), strict=True)
        print(folder.name, *rates)
        print(f"{folder.name}_scores", *scores[0])


if __name__ == "__main__":
    main()

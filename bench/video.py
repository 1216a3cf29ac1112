"""The videos and the peers of video.exs.

    video.py DEVICE PHOTO FOLDER STREAMS

It writes FOLDER/clip.mp4, and prints the frames a second of PyNvVideoCodec alone, and of the whole
job in this process.
"""

import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import av
import numpy as np
import pool_model
from PIL import Image

FRAMES, LOOPS, BATCH, SIDE = 60, 40, 64, 224
WARM_UP_SECONDS, SECONDS = 1, 3


def write(photo: str, path: str) -> None:
    """A pan across a photograph, at 4 Mbit/s with B-frames. It is encoded once, and repeated."""
    pixels = np.array(Image.open(photo).convert("RGB").resize((1920 + 4 * FRAMES, 1080)))
    with av.open(path, "w") as output:
        stream: Any = output.add_stream("libx264", 30, options={"preset": "veryfast", "b": "4M"})
        stream.codec_context.width, stream.codec_context.height, packets = 1920, 1080, []
        for index in range(FRAMES):
            window = np.ascontiguousarray(pixels[:, 4 * index :][:, :1920])
            packets += stream.encode(av.VideoFrame.from_ndarray(window, format="rgb24"))
        coded = [(bytes(it), it.pts, it.dts, it.is_keyframe) for it in packets + stream.encode()]
        for start in range(0, LOOPS * FRAMES, FRAMES):
            for data, pts, dts, is_keyframe in coded:
                packet: Any = av.Packet(data)
                packet.pts, packet.dts, packet.is_keyframe = start + pts, start + dts, is_keyframe
                packet.stream, packet.time_base = stream, stream.codec_context.time_base
                output.mux(packet)


def rate(path: str, streams: int, use: Callable[[Any], None], **options: Any) -> float:
    import PyNvVideoCodec as nvc

    counts, done = [0] * streams, threading.Event()

    def decode(number: int) -> None:
        packets = nvc.CreateDemuxer(filename=path)
        decoder = nvc.CreateDecoder(codec=packets.GetNvCodecId(), usedevicememory=True, **options)
        for packet in packets:
            for frame in decoder.Decode(packet):
                use(frame)
                counts[number] += 1
            if done.is_set():
                return

    threads = [threading.Thread(target=decode, args=[it]) for it in range(streams)]
    for thread in threads:
        thread.start()
    while not all(counts):
        time.sleep(0.1)
    time.sleep(WARM_UP_SECONDS)
    before, start = sum(counts), time.perf_counter()
    time.sleep(SECONDS)
    result = (sum(counts) - before) / (time.perf_counter() - start)
    done.set()
    for thread in threads:
        thread.join()
    return result


def whole_job(path: str, streams: int) -> float:
    """NVDEC gives RGB planes. Each thread copies its frame, and one more resizes and scores batches."""
    import PyNvVideoCodec as nvc
    import torch

    pool_model.load(BATCH)
    frames: queue.Queue[Any] = queue.Queue(2 * BATCH)
    mean = torch.tensor([0.485, 0.456, 0.406], device="cuda").view(3, 1, 1)
    std = torch.tensor([0.229, 0.224, 0.225], device="cuda").view(3, 1, 1)

    def score() -> None:
        while True:
            batch = torch.stack([frames.get() for _ in range(BATCH)])
            small = torch.nn.functional.interpolate(batch.half(), (126, SIDE), mode="bilinear")
            boxed = torch.nn.functional.pad(small, (0, 0, 49, 49), value=114)
            pool_model.predict(((boxed / 255 - mean) / std).half().permute(0, 2, 3, 1)).cpu()

    threading.Thread(target=score, daemon=True).start()
    keep = lambda frame: frames.put(torch.from_dlpack(frame).clone())
    return rate(path, streams, keep, outputColorType=nvc.OutputColorType.RGBP)


if __name__ == "__main__":
    device, photo, folder, streams = sys.argv[1:]
    write(photo, clip := f"{folder}/clip.mp4")
    if device != "cpu":
        print("alone", rate(clip, int(streams), lambda _: None))
        print("whole", whole_job(clip, int(streams)), flush=True)
        # The scoring thread never ends, and would abort an ordinary exit.
        os._exit(0)

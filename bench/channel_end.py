"""A Python end of channel.exs. Each line of input is a job, and gets one line in answer.

`work` is "none", "tensor" (each frame becomes a PyTorch tensor), or "kernels" (which also writes
or reads it on the GPU).
"""

import contextlib
import functools
import sys

import gpu_mat

with contextlib.suppress(ImportError):
    import torch


@functools.lru_cache(maxsize=1)
def attach(address: str) -> gpu_mat.Channel:
    return gpu_mat.Channel(address)


def publish(address: str, work: str, frames: int) -> str:
    channel = attach(address)
    for index in range(frames):
        frame = channel.loan()
        if work != "none":
            tensor = torch.from_dlpack(frame)
            if work == "kernels":
                tensor.fill_(index % 256)
            del tensor
        channel.publish(frame, {"value": index % 256, "checked": False})
    return "published"


def subscribe(address: str, work: str, max_held: int) -> str:
    """The number of frames, and the bytes that were mapped at each checked one."""
    count, mapped = 0, []
    with gpu_mat.Channel(address).subscribe(max_held=max_held) as subscription:
        for count, (frame, meta) in enumerate(subscription, start=1):
            assert subscription.seq == count
            if work != "none":
                tensor = torch.from_dlpack(frame)
                if work == "kernels":
                    assert tensor[::8, ::8].contiguous()[-1, -1].tolist() == [meta["value"]] * 3
                del tensor
            if meta["checked"]:
                assert frame[-1, -1].tobytes() == bytes([meta["value"]] * 3)
                mapped.append(gpu_mat.stats()["mapped_bytes"])
    return " ".join(map(str, [count, *mapped]))


def main() -> None:
    # CUDA starts before anything is timed.
    gpu_mat.empty((), "uint8").release()
    print("ready", flush=True)
    for line in sys.stdin:
        job, address, work, number = line.split()
        run = {"publish": publish, "subscribe": subscribe}[job]
        print(run(address, work, int(number)), flush=True)


if __name__ == "__main__":
    main()

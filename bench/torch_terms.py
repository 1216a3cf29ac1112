"""The peer of terms.exs: send a dict of tensors, open it, drop it and acknowledge.

Prints microseconds for each round trip.
"""

import sys
import time
from multiprocessing.connection import Connection

import torch.multiprocessing as mp
from torch_handoff import stamped


def receive(pipe: Connection) -> None:
    while (message := pipe.recv()) is not None:
        tensors, check = message
        answer = [int(tensor[-1]) for tensor in tensors.values()] if check else None
        del message, tensors
        pipe.send(answer)


def main() -> None:
    device, sizes = sys.argv[1], [int(size) for size in sys.argv[2:]]
    context = mp.get_context("spawn")
    pipe, other_end = context.Pipe()
    receiver = context.Process(target=receive, args=(other_end,))
    receiver.start()
    tensors = {f"mat{n}": stamped(size, device) for n, size in enumerate(sizes)}
    times = []
    for _ in range(400):
        start = time.perf_counter_ns()
        pipe.send((tensors, False))
        pipe.recv()
        times.append((time.perf_counter_ns() - start) / 1000)
    pipe.send((tensors, True))
    assert pipe.recv() == [size % 251 for size in sizes]
    print("warm", *times[100:])
    pipe.send(None)
    receiver.join()


if __name__ == "__main__":
    main()

"""The functions that pool.exs and dali.exs call. The model is ResNet-18 as it is tuned for speed: half precision,
folded batch norms, and a CUDA graph for each of several batch sizes."""

import threading
import time
from typing import Any

# The graph, its input and its output, by their number of rows. A graph does not keep its model.
graphs: dict[int, tuple[Any, Any, Any]] = {}
models: list[Any] = []
# Two batches are in the worker at once, and share the graphs' buffers.
turn = threading.Lock()


def echo(numbers: list[int]) -> list[int | ValueError]:
    return [it if it > 0 else ValueError(it) for it in numbers]


def load(size: int) -> float:
    """Gives the pictures a second that the model alone takes, in batches of `size`."""
    import torch
    import torchvision
    from torch.fx.experimental.optimization import fuse

    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    net = fuse(torchvision.models.resnet18().eval()).requires_grad_(False)
    models.append(net.to(device="cuda", dtype=torch.half, memory_format=torch.channels_last))
    for rows in (8, size // 4, size // 2, size * 3 // 4, size):
        pixels = torch.rand(rows, 3, 224, 224, device="cuda", dtype=torch.half)
        pixels = pixels.to(memory_format=torch.channels_last)
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            for _ in range(3):
                net(pixels)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            graphs[rows] = graph, pixels, net(pixels)
    start = time.perf_counter()
    for _ in range(300):
        graph.replay()
    torch.cuda.synchronize()
    return 300 * size / (time.perf_counter() - start)


def predict(batch: Any) -> Any:
    """The batch is {n, height, width, 3}, which is the order that the model's memory has."""
    import torch

    batch = torch.from_dlpack(batch)
    graph, pixels, scores = graphs[min(it for it in graphs if it >= len(batch))]
    with turn:
        pixels[: len(batch)].copy_(batch.permute(0, 3, 1, 2))
        graph.replay()
        return scores[: len(batch)].clone()

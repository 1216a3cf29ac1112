"""The models of bench/language.exs. They have real shapes and random weights."""

import asyncio
import itertools
import os
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

import numpy as np
import torch
import transformers

DEVICE = os.environ["GPU_MAT_DEVICE"].replace("host", "cpu")
TYPE = torch.float32 if DEVICE == "cpu" else torch.half
SMOL_LM2_135M = {
    "vocab_size": 49_152,
    "hidden_size": 576,
    "intermediate_size": 1_536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
MINI_LM_L6 = {
    "hidden_size": 384,
    "intermediate_size": 1_536,
    "num_hidden_layers": 6,
    "num_attention_heads": 12,
}

# The shapes that get a CUDA graph.
ROWS, LENGTHS = (16, 32, 64), (8, 16, *range(32, 513, 32))

model: Any
# The graph, its input and its output, for each shape.
graphs: dict[tuple[int, int], tuple[Any, Any, Any]] = {}


def setup(name: str) -> None:
    global model
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    # cuDNN's attention plans anew for each shape, which takes far longer than a step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if name != "chat":
        bert = transformers.BertModel(transformers.BertConfig(**MINI_LM_L6))
        model = bert.to(DEVICE, TYPE).eval()
        if name == "graphs":
            capture()
        return
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMOL_LM2_135M))
    model = llama.to(DEVICE, TYPE).init_continuous_batching(
        transformers.GenerationConfig(do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(block_size=32, num_blocks=512, max_batch_tokens=512),
    )
    model.start()


async def chat(prompt: list[int], count: int) -> AsyncIterator[int]:
    name, outputs, seen = uuid.uuid4().hex, asyncio.Queue[Any](), 0
    model.register_result_handler(name, outputs.put_nowait)
    model.add_request(prompt, name, count, streaming=True)
    while seen < count:
        output = await outputs.get()
        assert not output.error, output.error
        for token in output.generated_tokens[seen:count]:
            seen += 1
            yield token


async def chat_inside(prompts: list[list[int]], count: int) -> float:
    """The tokens a second of these chats, with no pool."""

    async def read(prompt: list[int]) -> int:
        return len([token async for token in chat(prompt, count)])

    start = time.perf_counter()
    return sum(await asyncio.gather(*map(read, prompts))) / (time.perf_counter() - start)


def means(ids: Any) -> Any:
    """One number of each text's mean embedding."""
    mask = ids > 0
    states = model(ids, mask[:, None, None]).last_hidden_state[..., 0].float()
    return (states * mask).sum(1) / mask.sum(1)


def capture() -> None:
    memory = torch.cuda.graph_pool_handle()
    for shape in itertools.product(ROWS, LENGTHS):
        means(ids := torch.ones(shape, dtype=torch.long, device=DEVICE))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), memory):
            graphs[shape] = graph, ids, means(ids)


def embed(texts: list[list[int]]) -> list[float]:
    count, longest = len(texts), max(map(len, texts))
    shape = next((it for it in graphs if it[0] >= count and it[1] >= longest), (count, longest))
    padded = np.zeros(shape, np.int64)
    for row, text in zip(padded, texts, strict=False):
        row[: len(text)] = text
    if not graphs:
        return list(means(torch.from_numpy(padded).to(DEVICE)).tolist())
    graph, ids, results = graphs[shape]
    ids.copy_(torch.from_numpy(padded))
    graph.replay()
    return list(results[:count].tolist())

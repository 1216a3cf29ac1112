"""The models of bench/language.exs. They have real shapes and random weights."""

import asyncio
import os
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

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

model: Any


def setup(name: str) -> None:
    global model
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    # cuDNN's attention plans anew for each shape, which takes far longer than a step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if name == "embed":
        model = (
            transformers.BertModel(transformers.BertConfig(**MINI_LM_L6)).to(DEVICE, TYPE).eval()
        )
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


def embed(texts: list[list[int]]) -> list[float]:
    """One number of each text's mean embedding."""
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, texts)), True).to(DEVICE)
    mask = ids > 0
    states = model(ids, mask).last_hidden_state[..., 0].float()
    return list(((states * mask).sum(1) / mask.sum(1)).tolist())

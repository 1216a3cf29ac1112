"""A chat model behind an async generator. Transformers' engine generates all replies together."""

import asyncio
import uuid
from collections.abc import AsyncIterator
from typing import Any

import torch
from tokenizers.decoders import DecodeStream
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig

import gpu_mat

# The engine's cache holds this many tokens of all chats together, in blocks of 32.
CACHE_TOKENS = 16_384
LONGEST_REPLY = 256

tokenizer: Any
engine: Any


def setup(init: dict[str, Any]) -> None:
    global tokenizer, engine
    # cuDNN's attention plans anew for each length, which takes far longer than a step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    tokenizer = AutoTokenizer.from_pretrained(init["folder"])
    # The weights stay in shared memory, unless a "dtype" makes this worker cast them.
    model = gpu_mat.torch.from_pretrained(
        AutoModelForCausalLM, init["folder"], init["weights"], dtype=init.get("dtype", "auto")
    )
    model.generation_config.do_sample = False
    config = ContinuousBatchingConfig(
        block_size=32, num_blocks=CACHE_TOKENS // 32, max_batch_tokens=512
    )
    engine = model.init_continuous_batching(continuous_batching_config=config)
    engine.start()


async def reply(
    messages: list[dict[str, str]], max_tokens: int = LONGEST_REPLY
) -> AsyncIterator[str]:
    """The pieces of the assistant's next message."""
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    if len(prompt) + max_tokens > CACHE_TOKENS // 2:
        raise ValueError(f"a chat and its reply may have {CACHE_TOKENS // 2} tokens")
    name, outputs = uuid.uuid4().hex, asyncio.Queue[Any]()
    decoder, seen = DecodeStream(skip_special_tokens=True), 0
    engine.register_result_handler(name, outputs.put_nowait)
    try:
        if not engine.add_request(prompt, name, max_tokens, streaming=True):
            raise SystemExit("The engine has stopped.")  # The pool starts another worker.
        while True:
            output = await outputs.get()
            if output.error:
                raise RuntimeError(output.error)
            tokens, seen = output.generated_tokens[seen:], len(output.generated_tokens)
            if text := "".join(
                decoder.step(tokenizer.backend_tokenizer, it) or "" for it in tokens
            ):
                yield text
            if output.is_finished():
                return
    finally:
        # This also runs when the user has left. The engine would keep the handler and late outputs.
        engine.cancel_request(name)
        engine.output_router.result_handlers.pop(name, None)
        while engine.get_result(timeout=0):
            pass

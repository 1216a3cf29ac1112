defmodule GpuMat.ChatTest do
  # The script of examples/chat, with the real model.
  use GpuMat.Test.Case
  import GpuMat.Test.Pools
  alias GpuMat.Python

  @moduletag needs([:transformers, :hub])
  @moduletag :tmp_dir
  @moduletag :capture_log
  @moduletag timeout: 600_000

  @probes """
  def alone(folder, messages, max_tokens):
      like = engine.model
      model = AutoModelForCausalLM.from_pretrained(folder, dtype=like.dtype).to(like.device)
      inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(like.device)
      tokens = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
      return tokenizer.decode(tokens[0, inputs["input_ids"].shape[1]:], skip_special_tokens=True)
  def steps(): return engine.current_batch
  def working(): return engine.batch_processor.has_pending_requests() or bool(engine.output_router.result_handlers)
  """

  test "replies are generated together and equal generate's, and a user who leaves costs nothing more",
       %{tmp_dir: dir} do
    folder = pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    # In half precision, the rounding in a batch can change a token.
    init = fn ->
      %{folder: folder, dtype: "float32", weights: GpuMat.Safetensors.load!(folder)}
    end

    pool =
      start_script(dir, File.read!("examples/chat/chat.py") <> @probes,
        init: init,
        concurrency: 8
      )

    ask = &Python.call!(pool, &1, &2, timeout: 300_000)
    reply = &Python.stream(pool, :reply, [&1, &2], timeout: 300_000)

    chats =
      for text <- [
            "Hi",
            "What is a GPU?",
            "Écris un poème sur l'été.",
            String.duplicate("Count on: 1 2 3. ", 9)
          ],
          do: [%{role: "user", content: text}]

    replies =
      Task.await_many(
        for(it <- chats, do: Task.async(fn -> Enum.join(reply.(it, 12)) end)),
        :infinity
      )

    assert ask.(:steps, []) < 24
    assert replies == for(it <- chats, do: ask.(:alone, [folder, it, 12]))

    before = ask.(:steps, [])

    assert [_, _] =
             Enum.take(reply.([%{role: "user", content: "Tell a very long story."}], 500), 2)

    eventually(fn -> not ask.(:working, []) end)
    assert ask.(:steps, []) - before < 30
  end
end

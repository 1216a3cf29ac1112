# Streams a chat model's replies to many users at once, from one Python worker.
#
#     pip install torch transformers psutil
#     hf download HuggingFaceTB/SmolLM2-135M-Instruct --local-dir smol
#     mix run examples/chat.exs smol "What is a GPU?" "Name three rivers."
#
# docs/concurrency.md explains it.
alias GpuMat.{Python, Safetensors}

{folder, questions} =
  case System.argv() do
    [folder | [_ | _] = questions] -> {Path.expand(folder), questions}
    _ -> Mix.raise("Usage: mix run examples/chat.exs MODEL_FOLDER QUESTION...")
  end

load = fn -> %{folder: folder, weights: Safetensors.load!(folder)} end
script = Path.expand("chat/chat.py", __DIR__)
pool = {Python, name: Chat, script: script, init: load, concurrency: 64}
{:ok, _} = Supervisor.start_link([pool], strategy: :one_for_one)

# Each user is a process. A web server would send each piece on as it comes.
chat = fn question ->
  messages = [%{role: "user", content: question}]
  {question, Chat |> Python.stream(:reply, [messages], timeout: 60_000) |> Enum.join()}
end

questions
|> Task.async_stream(chat, max_concurrency: 64, ordered: false, timeout: :infinity)
|> Enum.each(fn {:ok, {question, reply}} -> IO.puts("> #{question}\n#{reply}\n") end)

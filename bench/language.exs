# Language models in one worker: many chats at once, and embeddings of texts of unlike lengths.
#
#     mix run bench/language.exs
Code.require_file("support/bench.exs", __DIR__)

defmodule LanguageBench do
  alias GpuMat.Python

  @script Path.expand("language.py", __DIR__)
  @long [timeout: 600_000]
  @chats 64

  @spec run() :: :ok
  def run do
    Bench.header("Language models in one worker")
    :rand.seed(:exsss, 1)
    {tokens, texts} = if Bench.device() == :host, do: {16, 256}, else: {128, 8_192}

    {inside, together} =
      with_pool([init: "chat", concurrency: @chats], fn pool ->
        inside = fn -> Python.call!(pool, :chat_inside, [prompts(@chats), tokens], @long) end
        inside.()
        {inside.(), chat(pool, @chats, tokens)}
      end)

    in_turn = with_pool([init: "chat"], &(chat(&1, 1, tokens) && chat(&1, 4, tokens)))

    texts = for _ <- 1..texts, do: text(round(5 * 100 ** :rand.uniform()))
    longest = fn [texts] -> texts |> Enum.map(&length/1) |> Enum.max() end
    cost = fn [texts] = args -> length(texts) * longest.(args) end
    by_length = [group_by: &ceil(:math.log2(longest.(&1))), cost: cost, budget: 32_768]
    graphs = if Bench.device() == :host, do: [], else: [{"graphs", ", as CUDA graphs"}]

    embeddings =
      for {model, name} <- [{"plain", ""} | graphs],
          do: {name, for(options <- [[], by_length], do: embed(texts, model, options))}

    [{_, expected} | others] = Enum.flat_map(embeddings, &elem(&1, 1))

    for {_, answers} <- others,
        do: true = Enum.all?(Enum.zip_with(expected, answers, &(abs(&1 - &2) < 0.02)))

    Bench.table([
      ["What", "A second"],
      ["Tokens of #{@chats} chats, driven inside Python", inside],
      ["The same, streamed to #{@chats} processes", together],
      ["The same, with `concurrency: 1`", in_turn]
      | Enum.flat_map(embeddings, fn {name, [{mixed, _}, {grouped, _}]} ->
          [
            ["Embeddings of 5 to 500 tokens#{name}", mixed],
            ["The same, with `group_by:` and `cost:`", grouped]
          ]
        end)
    ])

    Bench.target("chats through the pool / inside Python", together / inside, :>=, 0.9)
    Bench.target("chats together / in turn", together / in_turn, :>=, 10)

    for {name, [{mixed, _}, {grouped, _}]} <- embeddings,
        do: Bench.target("embeddings by length / mixed#{name}", grouped / mixed, :>=, 2)

    :ok
  end

  defp with_pool(opts, fun) do
    {:ok, pool} = Python.start_link([script: @script] ++ opts)
    tap(fun.(pool), fn _ -> GenServer.stop(pool) end)
  end

  defp text(length), do: for(_ <- 1..length, do: :rand.uniform(30_000))
  defp prompts(count), do: for(_ <- 1..count, do: text(8 + :rand.uniform(24)))

  defp chat(pool, chats, tokens) do
    read = &(^tokens = Enum.count(Python.stream(pool, :chat, [&1, tokens], @long)))
    {time, _} = :timer.tc(fn prompts -> each(prompts, read) end, [prompts(chats)])
    chats * tokens * 1.0e6 / time
  end

  defp embed(texts, model, options) do
    with_pool([init: model, batch: [embed: [size: 64] ++ options]], fn pool ->
      call = &hd(Python.call!(pool, :embed, [[&1]], @long))
      each(Enum.take(texts, div(length(texts), 8)), call)
      {time, answers} = :timer.tc(fn -> each(texts, call) end)
      {length(texts) * 1.0e6 / time, answers}
    end)
  end

  defp each(items, fun),
    do: for({:ok, it} <- Task.async_stream(items, fun, [max_concurrency: 512] ++ @long), do: it)
end

LanguageBench.run()

defmodule GpuMat.Python.ScriptsTest do
  # Scripts as people write them.
  use GpuMat.Test.Case
  import ExUnit.CaptureLog
  import GpuMat.Test.Pools
  alias GpuMat.Python

  @moduletag needs(:python)
  @moduletag :tmp_dir

  # The worker's output has all been logged once its pool has stopped.
  defp log_of(dir, source) do
    capture_log(fn ->
      pool = start_script(dir, source)
      Python.call!(pool, :f, [])
      GenServer.stop(pool)
    end)
  end

  test "a BOM, Latin-1 and CRLF are read as Python reads them", %{tmp_dir: dir} do
    for source <- [
          "\uFEFFdef f(): return 'é'",
          "# coding: latin-1\ndef f(): return '\xE9'\n",
          "def f():\r\n\treturn 'é'\r\n"
        ],
        do: assert(Python.call(start_script(dir, source), :f, []) == {:ok, "é"})
  end

  test "reading standard input or closing the output harms no call", %{tmp_dir: dir} do
    pool =
      start_script(dir, """
      import os, sys
      def ask(): return input("name? ")
      def close():
          sys.stdout.close()
          os.close(1)
          os.close(2)
      def f(): return 1
      """)

    assert {:error, %{reason: :python, message: message}} = Python.call(pool, :ask, [])
    assert message =~ "EOFError"
    assert {Python.call(pool, :close, []), Python.call(pool, :f, [])} == {{:ok, nil}, {:ok, 1}}
  end

  test "logging.basicConfig sets the level and adds a file, and no record comes twice", %{
    tmp_dir: dir
  } do
    log =
      log_of(dir, """
      import logging, pathlib
      logging.basicConfig(level=logging.DEBUG)
      logging.basicConfig(level=logging.ERROR)
      def f():
          logging.debug("first")
          logging.basicConfig(filename=pathlib.Path(__file__).with_name("log"), force=True)
          logging.error("second")
      """)

    assert [["[debug]", "first"], ["[error]", "second"]] =
             Regex.scan(~r/(\[\w+\]).*(first|second)/, log, capture: :all_but_first)

    assert File.read!("#{dir}/log") == "ERROR:root:second\n"
  end

  test "async functions and generators share one event loop", %{tmp_dir: dir} do
    pool =
      start_script(dir, """
      import asyncio
      closed = []
      async def setup(_):
          global loop
          loop = asyncio.get_running_loop()
      async def state(): return loop is asyncio.get_running_loop(), closed
      async def count(limit):
          try:
              for number in range(limit):
                  await asyncio.sleep(0)
                  yield number
          finally:
              await asyncio.sleep(0)
              closed.append(limit)
      """)

    assert Enum.to_list(Python.stream(pool, :count, [3])) == [0, 1, 2]
    assert Enum.take(Python.stream(pool, :count, [99]), 2) == [0, 1]
    assert Python.call(pool, :state, []) == {:ok, {true, [3, 99]}}
    assert {:error, %{message: message}} = Python.call(pool, :count, [1])
    assert message =~ "GpuMat.Python.stream"
  end

  test "a command may leave a line unfinished before Python starts" do
    pool = start_pool(python: ["sh", "-c", ~S(printf resolving; exec python3 "$0")])
    assert Python.call(pool, :square, [3]) == {:ok, 9}
  end

  test "a command that keeps Python's input or output to itself is named as the cause" do
    for command <- [~S(python3 "$0" </dev/null), ~S[out=$(python3 "$0"); echo "$out"]] do
      assert {:error, error} = Python.start_link(module: "math", python: ["sh", "-c", command])
      assert error.reason == :unavailable and error.message =~ "--no-capture-output"
    end
  end

  test "a free-threaded Python is named as the cause" do
    code =
      "import runpy, sys; sys.abiflags = 't'; runpy.run_path(sys.argv[1], run_name='__main__')"

    assert {:error, error} = Python.start_link(module: "math", python: ["python3", "-c", code])
    assert error.reason == :unavailable and error.message =~ "free-threaded"
  end

  test "env: sets any text, an empty one too, whatever the node's locale" do
    env = [EMPTY: "", HOME: nil, NAMÉ: "日本語 é $HOME"]

    for locale <- ["C", "C.UTF-8"] do
      values =
        run(Peer.start(env: [LC_ALL: locale, LANG: locale]), fn ->
          {:ok, pool} = Python.start_link(module: "os", env: env)
          for {name, _} <- env, do: Python.call!(pool, :getenv, [name])
        end)

      assert values == Keyword.values(env)
    end
  end

  test "a replacement finds the script after the node has changed its folder", %{tmp_dir: dir} do
    pool = start_pool(script: Path.relative_to_cwd(script()))
    assert File.cd!(dir, fn -> Python.reload(pool) end) == :ok
  end

  test "a halted stream leaves no message, even if its worker has died" do
    pool = start_pool()

    wait_for_item_and_error = fn _ ->
      pending = fn -> Enum.flat_map(:sys.get_state(pool).scheduler.jobs, &elem(&1, 1).pending) end
      eventually(fn -> match?([{:item, _}], pending.()) end)
      signal(hd(os_pids(pool)), "KILL")
      eventually(fn -> match?([{:item, _}, {:error, %{reason: :worker_down}}], pending.()) end)
    end

    pool |> Python.stream(:count, []) |> Stream.each(wait_for_item_and_error) |> Enum.take(1)
    refute_received _
  end

  @tag needs([:transformers, :hub])
  @tag timeout: 600_000
  test "a language model takes maps of uneven batches, and streams its tokens", %{tmp_dir: dir} do
    source = """
    import gpu_mat, torch, transformers
    name, device = "distilbert/distilgpt2", gpu_mat.empty(1, "uint8").device.replace("host", "cpu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    net = transformers.AutoModelForCausalLM.from_pretrained(name).to(device)

    def encode(texts): return tokenizer(texts, return_tensors="pt").to(device)

    def next_words(inputs):
        logits = net(**{key: torch.from_dlpack(mat) for key, mat in inputs.items()}).logits
        return [tokenizer.decode(token) for token in logits[:, -1].argmax(1)]

    def words(text):
        while True:
            [word] = next_words(encode([text]))
            text += word
            yield word
    """

    pool = start_script(dir, source, batch: [next_words: [size: 4]])
    call = &Python.call!(pool, &1, [&2], timeout: :infinity)

    cases = [
      {"The United States of", " America"},
      {"Thank you very", " much"},
      {"She flew from New York to Hong", " Kong"}
    ]

    for(rows <- 1..6, {text, word} <- cases, do: {List.duplicate(text, rows), word})
    |> Task.async_stream(
      fn {texts, word} ->
        assert call.(:next_words, call.(:encode, texts)) == Enum.map(texts, fn _ -> word end)
      end,
      max_concurrency: 18,
      timeout: :infinity
    )
    |> Stream.run()

    assert [" America", _, _] =
             Enum.take(Python.stream(pool, :words, [elem(hd(cases), 0)], timeout: :infinity), 3)
  end
end

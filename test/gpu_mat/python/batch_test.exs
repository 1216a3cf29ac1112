defmodule GpuMat.Python.BatchTest do
  use GpuMat.Test.Case
  import GpuMat.Test.Pools
  alias GpuMat.Python

  @moduletag needs(:python)
  @moduletag :tmp_dir

  # Calls `rows` with these bytes, `width` to a row. Gives them as they came back, and the batch's size.
  defp rows(pool, bytes, width \\ 1, scale \\ 1) do
    count = div(byte_size(bytes), width)
    names = for n <- 1..count//1, do: "#{bytes} #{n}"
    mat = GpuMat.upload!(bytes, :u8, {count, width})

    with {:ok, result} <- Python.call(pool, :rows, [mat, names, scale], timeout: 30_000) do
      assert %{"values" => values, "names" => ^names, "pair" => {1, 2, 3}} = result
      assert GpuMat.fill(mat, 0) == :ok

      tap({GpuMat.download!(values), Enum.max(result["batch"], fn -> 0 end)}, fn _ ->
        GpuMat.release!(values)
      end)
    end
  end

  test "calls that queue are joined up to the size, and each gets its own rows", %{tmp_dir: dir} do
    pool = start_pool(batch: [rows: [size: 8]])
    assert rows(pool, "alone") == {"alone", 5}
    open = occupy(pool, dir)
    calls = for bytes <- ["a", "", "bcd", "ef"], do: fn -> rows(pool, bytes) end
    others = [fn -> rows(pool, "wide", 2) end, fn -> rows(pool, <<1, 2>>, 1, 3) end]
    tasks = enqueue(pool, calls ++ others)
    open.()

    assert Task.await_many(tasks) ==
             [{"a", 6}, {"", 0}, {"bcd", 6}, {"ef", 6}, {"wide", 2}, {<<3, 6>>, 2}]

    assert_worker_empty(pool)
  end

  test "a call with more rows than the size is sent in parts" do
    assert rows(start_pool(batch: [rows: [size: 4]]), "ten bytes!") == {"ten bytes!", 4}
  end

  test "group_by: joins only like calls, and budget: bounds a batch's cost", %{tmp_dir: dir} do
    short? = fn [[text | _]] -> byte_size(text) < 3 end
    cost = fn [texts] -> IO.iodata_length(texts) end
    script = "def f(texts): return ['+'.join(texts)] * len(texts)"
    pool = start_script(dir, script, batch: [f: [group_by: short?, cost: cost, budget: 8]])

    # The pool then takes all of these calls in one step.
    :sys.suspend(pool)

    tasks =
      for {text, count} <- Enum.with_index(~w(a long b more five5 over-budget c), 1) do
        task = Task.async(fn -> hd(Python.call!(pool, :f, [[text]])) end)

        submitted = fn ->
          for {:submit, call} <- elem(Process.info(pool, :messages), 1), do: call
        end

        eventually(fn -> length(submitted.()) == count end)
        task
      end

    :sys.resume(pool)

    assert Task.await_many(tasks) ==
             ~w(a+b+c long+more a+b+c long+more five5 over-budget a+b+c)

    assert Python.call!(pool, :f, [~w(long more a over-budget b c)]) ==
             ~w(long+more long+more a over-budget b+c b+c)

    assert {:error, %{reason: :prepare, message: ":group_by failed" <> _}} =
             Python.call(pool, :f, [[]])

    assert {:error, %{reason: :prepare, message: ":cost failed" <> _}} =
             Python.call(pool, :f, [["a", nil]])

    assert_raise ArgumentError, ~r/both :cost and :budget/, fn ->
      Python.start_link(module: "math", batch: [f: [budget: 1]])
    end
  end

  test "under load no batch is over the size, and nobody gets another's rows" do
    pool = start_pool(workers: 2, batch: [rows: [size: 16]])

    call = fn n ->
      {bytes, batch} = rows(pool, "#{n}")
      bytes == "#{n}" and batch
    end

    sizes =
      for {:ok, size} <- Task.async_stream(1..2_000, call, max_concurrency: 100, timeout: 60_000),
          do: size

    assert Enum.all?(sizes, &(&1 in 1..16)) and Enum.max(sizes) > 4
  end

  test "with wait:, a batch goes when it is full or when the wait ends" do
    pool = start_pool(batch: [rows: [size: 2, wait: 600_000], echo: [wait: 20]])
    [first] = enqueue(pool, [fn -> rows(pool, "a") end])
    assert Python.call(pool, :echo, [[1]]) == {:ok, [[1]]}
    assert {rows(pool, "b"), Task.await(first)} == {{"b", 2}, {"a", 2}}
  end

  test "a result with other rows is an error, and so are arguments that disagree" do
    pool = start_pool(batch: [too_few: [], rows: []])
    assert {:error, %{reason: :python, message: message}} = Python.call(pool, :too_few, [[1, 2]])
    assert message =~ ~s(2 row\(s\), but result["names"] has 1)

    assert_raise ArgumentError, ~r/got: 2, 1/, fn ->
      Python.call(pool, :rows, [GpuMat.new!(:u8, {2}), [1], 1])
    end

    assert_raise ArgumentError, ~r/needs a mat or a list/, fn -> Python.call(pool, :rows, [1]) end
  end

  describe "a result" do
    @results """
    import dataclasses, gpu_mat, numpy as np
    Pair = dataclasses.make_dataclass("Pair", ["rows", "name"])
    def evaluate(xs, code): return eval(code, {**globals(), "xs": xs})
    """

    test "that is neither rows nor for all is refused, alone too", %{tmp_dir: dir} do
      pool = start_script(dir, @results, batch: [evaluate: []])

      for {code, path} <- [
            {"sum(xs)", "result has no rows"},
            {"tuple(xs)", "result[0] has no rows"},
            {"{str(x): x for x in xs}", ~s(result["7"] has no rows)},
            {"Pair(xs, 'a')", ~s(result["name"] has no rows)},
            {"{'a': (xs, np.array(1))}", ~s(result["a"][1] has no rows)},
            {"{'a': np.zeros(3)}", ~s(result["a"] has 3)}
          ] do
        assert {:error, %{reason: :python} = error} = Python.call(pool, :evaluate, [[7], code])
        assert error.message =~ path
        assert error.message =~ "one row for each" and error.message =~ "gpu_mat.for_all"
      end
    end

    test "for all goes whole to each caller, unless a call's parts disagree", %{tmp_dir: dir} do
      pool = start_script(dir, @results, batch: [evaluate: [size: 2]])
      code = "Pair(xs, gpu_mat.for_all(['cat', 'dog'])), None"
      calls = for x <- [1, 2], do: fn -> Python.call!(pool, :evaluate, [[x], code]) end
      expected = &{%{"rows" => &1, "name" => ["cat", "dog"]}, nil}
      open = occupy(pool, dir)
      tasks = Enum.map(calls, &Task.async/1)
      eventually(fn -> map_size(:sys.get_state(pool).scheduler.started) == 3 end)
      open.()
      assert Task.await_many(tasks) == [expected.([1]), expected.([2])]
      assert Python.call!(pool, :evaluate, [[1, 2, 3], code]) == expected.([1, 2, 3])

      for code <- ["sum(xs)", "np.array(xs[0])"] do
        code = "{'a': xs, 'b': gpu_mat.for_all(#{code})}"
        assert {:error, error} = Python.call(pool, :evaluate, [[1, 2, 4], code])
        assert error.message =~ ~s(result["b"] differs)
      end

      mat = Python.call!(pool, :evaluate, [[1, 2, 3], "gpu_mat.for_all(np.arange(2))"])
      assert GpuMat.to_list!(mat) == [0, 1]
    end
  end

  describe "a bad input fails its own caller alone" do
    @parsers """
    runs = []
    def count(): return len(runs)
    def raising(texts): return [int(it) for it in texts]
    def dropping(texts): return [int(it) for it in texts if it.isdigit()]
    def unsendable(texts): return [int(it) if it.isdigit() else object() for it in texts]
    def by_row(texts):
        runs.append(1)
        return [int(it) if it.isdigit() else ValueError(it) for it in texts]
    def dying(texts):
        import os
        return [int(it) if it.isdigit() else os._exit(1) for it in texts]
    """

    defp parse(pool, dir, function, opts \\ []) do
      opts = [timeout: 50_000] ++ opts

      calls =
        for texts <- [["1"], ["2", "bob"], ["3", "4"], ["eve"], ["5"]],
            do: fn -> Python.call(pool, function, [texts], opts) end

      assert [{:ok, [1]}, {:error, bob}, {:ok, [3, 4]}, {:error, eve}, {:ok, [5]}] =
               together(pool, dir, calls)

      refute bob.message =~ "eve'" or eve.message =~ "bob"
      {bob.reason, bob.exception}
    end

    test "whether the function raises, or returns a wrong result", %{tmp_dir: dir} do
      pool = start_script(dir, @parsers, batch: [raising: [], dropping: [], unsendable: []])
      assert parse(pool, dir, :raising) == {:python, "ValueError"}
      assert parse(pool, dir, :dropping) == {:python, nil}
      assert parse(pool, dir, :unsendable) == {:python, "TypeError"}
    end

    test "and an exception as a row needs no second run", %{tmp_dir: dir} do
      pool = start_script(dir, @parsers, batch: [by_row: []])
      assert parse(pool, dir, :by_row) == {:python, "ValueError"}
      assert Python.call!(pool, :count, []) == 1
    end

    test "even if prepare reorders the rows, and finish trips over or hides the exception", %{
      tmp_dir: dir
    } do
      for {each, runs} <- [
            {& &1, 1..1},
            {&(&1 + 0), 2..20},
            {&if(is_integer(&1), do: &1, else: 0), 2..20}
          ] do
        prepare = fn [texts] -> {[Enum.reverse(texts)], :reversed} end
        finish = fn rows, :reversed -> rows |> Enum.reverse() |> Enum.map(each) end
        pool = start_script(dir, @parsers, batch: [by_row: [prepare: prepare, finish: finish]])
        assert parse(pool, dir, :by_row) == {:python, "ValueError"}
        assert Python.call!(pool, :count, []) in runs
      end
    end

    test "if finish raises", %{tmp_dir: dir} do
      finish = fn {texts}, nil -> Enum.map(texts, &String.to_integer/1) end

      pool =
        start_script(dir, "def wrap(texts): return (texts,)", batch: [wrap: [finish: finish]])

      assert parse(pool, dir, :wrap) == {:finish, nil}
    end

    test "if it kills the worker, and one retry is enough for the others", %{tmp_dir: dir} do
      pool = start_script(dir, @parsers, batch: [dying: []])
      assert parse(pool, dir, :dying, retries: 1) == {:worker_down, nil}
    end
  end

  test "calls are joined only if their kwargs and plain values are equal", %{tmp_dir: dir} do
    source =
      "def f(xs, plain, by=1, text=''): return [(x * by, plain, len(text), len(xs)) for x in xs]"

    pool = start_script(dir, source, batch: [f: []])
    long = &(:binary.copy("a", 100_000) <> &1)

    cases = [
      {0, [by: 2], {2, 0, 0, 2}},
      {0, [by: 100], {100, 0, 0, 1}},
      {0, %{"by" => 2}, {2, 0, 0, 2}},
      {0, [by: 2.0], {2.0, 0, 0, 1}},
      {1, [by: 2], {2, 1, 0, 1}},
      {0, [text: long.("b")], {1, 0, 100_001, 2}},
      {0, [text: long.("cc")], {1, 0, 100_002, 1}},
      {0, [text: long.("b")], {1, 0, 100_001, 2}}
    ]

    calls =
      for {plain, kwargs, _} <- cases,
          do: fn -> Python.call!(pool, :f, [[1], plain], kwargs: kwargs) end

    assert together(pool, dir, calls) === for({_, _, row} <- cases, do: [row])
  end

  test "a keyword list among the arguments is refused, and a list of bytes is rows" do
    pool = start_pool(batch: [first: []])

    for args <- [[[1], [by: 2]], [[1, 2], %{options: [by: 2]}]] do
      assert {:error, %{reason: :not_rows, message: message}} = Python.call(pool, :first, args)
      assert message =~ "kwargs: [by:"
    end

    assert Python.call(pool, :first, [[bytes: <<255>>, bytes: "a"]]) == {:ok, [<<255>>, "a"]}
  end

  test "a call's parts all run on one model, whenever a reload comes", %{tmp_dir: dir} do
    test = self()

    prepare = fn [[n]] ->
      if n == 2 and Process.put(:asked, true) == nil,
        do: send(test, {:second_part, self()}) && receive(do: (:go -> :ok))

      [[n]]
    end

    source = "def setup(init):\n global v\n v = init\ndef f(xs): return [(x, v) for x in xs]"
    pool = start_script(dir, source, init: "old", batch: [f: [size: 1, prepare: prepare]])
    task = Task.async(fn -> Python.call!(pool, :f, [[1, 2, 3]], timeout: 50_000) end)
    assert_receive {:second_part, batch}
    :ok = Python.reload(pool, init: "new")
    send(batch, :go)
    assert Task.await(task) == [{1, "new"}, {2, "new"}, {3, "new"}]
  end

  test "calls that fail before they are sent take no place in the queue", %{tmp_dir: dir} do
    pool = start_pool(max_queue: 2, batch: [first: []])
    released = tap(GpuMat.new!(:u8, {1}), &GpuMat.release!/1)

    refused = fn ->
      for _ <- 1..100 do
        assert reason(Python.call(pool, :square, [released])) == :released
        assert_raise ArgumentError, fn -> Python.call(pool, :first, [1]) end
      end

      Python.call(pool, :square, [3])
    end

    assert together(pool, dir, [fn -> Python.call(pool, :square, [2]) end, refused]) == [
             ok: 4,
             ok: 9
           ]
  end

  test "a call with many values reaches its batch and comes back whole" do
    {pool, mat} = {start_pool(batch: [first: []]), GpuMat.upload!("abc", :u8, {3})}
    numbers = Enum.to_list(1..50_000)
    assert [{^numbers, back}] = Python.call!(pool, :first, [[{numbers, mat}]])
    assert GpuMat.download!(back) == "abc"
  end

  test "prepare runs while the worker is busy, and fails only the call that breaks it", %{
    tmp_dir: dir
  } do
    test = self()

    prepare = fn [texts] ->
      send(test, {:preparing, texts})
      if "kill" in texts, do: Process.exit(self(), :kill)
      numbers = Enum.map(texts, &String.to_integer/1)
      [GpuMat.upload!(numbers, :u8, {length(numbers)})]
    end

    pool = start_pool(batch: [doubled: [size: 4, prepare: prepare]])
    open = occupy(pool, dir)
    call = &with({:ok, mat} <- Python.call(pool, :doubled, [[&1]]), do: GpuMat.download!(mat))
    tasks = enqueue(pool, for(text <- ["1", "x", "kill"], do: fn -> call.(text) end))
    last = Task.async(fn -> call.("4") end)
    assert_receive {:preparing, ["1", "x", "kill", "4"]}
    open.()

    assert [<<2>>, {:error, raised}, {:error, killed}, <<8>>] = Task.await_many(tasks ++ [last])
    assert {raised.reason, killed.reason} == {:prepare, :prepare}
    assert raised.message =~ "ArgumentError"
  end

  test "a prepare that hangs ends when its callers have left" do
    test = self()
    hang = fn _ -> send(test, {:preparing, self()}) && Process.sleep(:infinity) end
    pool = start_pool(batch: [doubled: [prepare: hang], echo: []])
    assert reason(Python.call(pool, :doubled, [GpuMat.new!(:u8, {1})], timeout: 100)) == :timeout
    assert_receive {:preparing, pid}
    eventually(fn -> not Process.alive?(pid) end)
    assert Python.call(pool, :echo, [[1]]) == {:ok, [[1]]}
  end

  test "a caller that dies, or releases its mat, does not fail the rest of its batch", %{
    tmp_dir: dir
  } do
    pool = start_pool(batch: [doubled: []])
    open = occupy(pool, dir)
    mats = for n <- 1..3, do: GpuMat.upload!(<<n>>, :u8, {1})
    call = &GpuMat.download!(Python.call!(pool, :doubled, [&1]))
    [first, second, third] = enqueue(pool, for(mat <- mats, do: fn -> call.(mat) end))
    Task.shutdown(first, :brutal_kill)
    GpuMat.release_all!(mats)
    open.()
    assert Task.await_many([second, third]) == [<<4>>, <<6>>]
    assert_worker_empty(pool)
  end
end

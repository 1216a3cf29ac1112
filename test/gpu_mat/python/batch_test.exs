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
      tap({GpuMat.download!(values), result["batch"]}, fn _ -> GpuMat.release!(values) end)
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
             [{"a", 6}, {"", 6}, {"bcd", 6}, {"ef", 6}, {"wide", 2}, {<<3, 6>>, 2}]

    assert_worker_empty(pool)
  end

  test "a call with more rows than the size is sent in parts" do
    assert rows(start_pool(batch: [rows: [size: 4]]), "ten bytes!") == {"ten bytes!", 4}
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

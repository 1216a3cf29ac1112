defmodule GpuMat.Python.LanesTest do
  use GpuMat.Test.Case
  import GpuMat.Test.Pools
  alias GpuMat.Python

  @moduletag needs([:gpu, :torch])
  @moduletag :tmp_dir
  @long [timeout: 60_000]

  setup do
    %{pool: start_pool(script: Path.expand("../../support/streams.py", __DIR__), concurrency: 8)}
  end

  defp call(pool, function, args) do
    result = Python.call!(pool, function, args, @long)
    tap(Enum.uniq(GpuMat.to_list!(result)), fn _ -> GpuMat.release!(result) end)
  end

  defp full(value, memory, length \\ 1024) do
    tap(GpuMat.new!(:f32, {length}, memory: memory), &GpuMat.fill!(&1, value))
  end

  defp at_once(items, fun),
    do: items |> Enum.map(&Task.async(fn -> fun.(&1) end)) |> Task.await_many(60_000)

  test "work on a stream that is never joined is in the result, and reads its own argument", %{
    pool: pool
  } do
    for kind <- ~w(default side entered external),
        function <- [:late, :late_async],
        memory <- [:default, :vmm] do
      at_once(1..6, fn n ->
        mat = full(n, memory)
        assert call(pool, function, [mat, kind]) == [n + 1.0]
        assert GpuMat.fill(mat, 0) == :ok
        GpuMat.release!(mat)
      end)
    end

    assert_worker_empty(pool)
  end

  test "coroutines that return one buffer each get their own values", %{pool: pool} do
    for kind <- ~w(default side),
        do: at_once(1..24, &assert(call(pool, :static, [&1, kind]) == [&1 * 1.0]))
  end

  test "a call does not wait for the GPU work of another", %{pool: pool, tmp_dir: dir} do
    {mats, started} = {[full(1, :vmm), full(1, :default)], new_path(dir)}

    others = fn ->
      for mat <- mats, function <- [:late, :late_async] do
        assert call(pool, function, [mat, "default", 0]) == [2.0]
        assert {:error, %{exception: "ValueError"}} = Python.call(pool, :fail, [mat], @long)
      end
    end

    # To load a kernel, or to map memory, the driver may wait for the whole GPU.
    others.()
    long = Task.async(fn -> call(pool, :long, [hd(mats), started]) end)
    await_path(started)
    others.()
    assert Python.call(pool, :is_long_running, []) == {:ok, true}
    assert Task.await(long, 60_000) == [2.0]
  end

  test "arguments, results and errors do not break another call's graph capture", %{
    pool: pool,
    tmp_dir: dir
  } do
    {started, gate} = {new_path(dir), new_path(dir)}
    capture = Task.async(fn -> call(pool, :capture, [started, gate]) end)
    await_path(started)

    for memory <- [:default, :vmm], length <- [4, 3_000_000] do
      mat = full(7, memory, length)
      assert call(pool, :echo, [mat]) == [7.0]
      assert {:error, %{exception: "ValueError"}} = Python.call(pool, :fail, [mat], @long)
      GpuMat.release!(mat)
      GpuMat.trim()
    end

    File.touch!(gate)
    assert Task.await(capture, 60_000) == [3.0]
  end

  @tag :capture_log
  test "a call that breaks CUDA gets its worker replaced", %{pool: pool} do
    old = os_pids(pool)
    assert {:error, _} = Python.call(pool, :fault, [], @long)
    assert call(pool, :late, [full(1, :default), "side"]) == [2.0]
    assert os_pids(pool) != old
  end
end

defmodule GpuMat.Python.OwnershipTest do
  # Promise 9: neither side of a call can change what the other holds, or keep it by accident.
  use GpuMat.Test.Case
  import GpuMat.Test.Pools
  alias GpuMat.Python

  @moduletag needs(:python)
  @moduletag :tmp_dir

  describe "an argument" do
    test "cannot be written while its call waits, batched or not", %{tmp_dir: dir} do
      pool =
        start_script(dir, "def plain(rows, **more): pass\nbatched = plain", batch: [batched: []])

      for function <- [:plain, :batched], place <- [:joined, :row, :kwarg] do
        mat = GpuMat.upload!(<<1>>, :u8, {1})

        {args, kwargs} =
          [joined: {[mat], []}, row: {[[mat]], []}, kwarg: {[[1]], [m: mat]}][place]

        open = occupy(pool, dir)
        [task] = enqueue(pool, [fn -> Python.call(pool, function, args, kwargs: kwargs) end])
        assert reason(GpuMat.fill(mat, 9)) == :shared
        open.()
        assert {Task.await(task), GpuMat.fill(mat, 9)} == {{:ok, nil}, :ok}
      end
    end

    test "cannot be changed by prepare, nor through what prepare passes on", %{tmp_dir: dir} do
      constant = GpuMat.upload!(<<5>>, :u8, {1}, device: :host)

      source =
        "def f(joined, rows, constant): return [(joined.access, rows[0].access, constant.access)]"

      prepare = fn [joined, [row]] ->
        :ok = GpuMat.fill(joined, 9)
        :read_only = reason(GpuMat.fill(row, 9))
        [joined, [row], constant]
      end

      pool = start_script(dir, source, batch: [f: [prepare: prepare]])
      mat = GpuMat.upload!(<<1>>, :u8, {1})
      assert Python.call(pool, :f, [mat, [mat]]) == {:ok, [{"write", "read", "read"}]}
      assert GpuMat.download!(mat) == <<1>>
    end

    @tag needs(:torch)
    @tag timeout: 300_000
    test "that PyTorch writes to stays as it was, and the error says why", %{
      tmp_dir: dir,
      device: device
    } do
      source =
        "import torch\ndef plain(m): return torch.from_dlpack(m).div_(2).tolist()\nbatched = plain"

      pool = start_script(dir, source, batch: [batched: []])

      for memory <- if(device == :host, do: [:default], else: [:default, :vmm]) do
        mat = GpuMat.from_list!([8], :f32, memory: memory)
        assert Python.call(pool, :batched, [mat], timeout: 100_000) == {:ok, [4.0]}
        answer = Python.call(pool, :plain, [mat], timeout: 100_000)

        if device != :host and memory == :default do
          assert answer == {:ok, [4.0]}
        else
          assert {:error, %{message: message}} = answer
          assert message =~ "read-only mat" and message =~ ".clone()"
        end

        assert GpuMat.to_list!(mat) == [8.0]
      end
    end

    test "that NumPy would write to gives an error with the remedy", %{tmp_dir: dir} do
      pool = start_script(dir, "import numpy as np\ndef f(m): np.from_dlpack(m)[0] = 1")
      assert {:error, error} = Python.call(pool, :f, [GpuMat.new!(:u8, {1}, device: :host)])
      assert error.message =~ "read-only" and error.message =~ ".copy()"
    end

    test "is let go before the reply, even from a cycle or an exception", %{tmp_dir: dir} do
      pool =
        start_script(dir, """
        import gc
        def cycle(m): it = [m]; it.append(it)
        def old_cycle(m): it = [m]; it.append(it); gc.collect()
        def view(m): it = [m[0]]; it.append(it)
        def caught(m):
            try: raise ValueError(m)
            except ValueError as error: kept = error
        def raised(m): it = [m]; it.append(it); raise ValueError(it)
        def keep(m): global kept; kept = [m]; kept.append(kept); gc.collect()
        def drop(): global kept; del kept
        """)

      mat = GpuMat.new!(:u8, {2})

      for function <- ~w(cycle old_cycle view caught raised) do
        Python.call(pool, function, [mat])
        assert {function, GpuMat.fill(mat, 1)} == {function, :ok}
      end

      Python.call!(pool, :keep, [mat])
      assert reason(GpuMat.fill(mat, 1)) == :shared
      Python.call!(pool, :drop, [])
      eventually(fn -> GpuMat.fill(mat, 1) == :ok end)
    end

    @tag needs(:cupy)
    @tag timeout: 300_000
    test "is let go before the reply, whichever protocol has GPU work pending on it", %{
      tmp_dir: dir
    } do
      pool =
        start_script(dir, """
        import cupy
        def square(x): [x @ x for _ in range(4)]
        def dlpack(m): square(cupy.from_dlpack(m))
        def interface(m): square(cupy.asarray(m))
        def view(m): square(cupy.asarray(m[:]))
        """)

      for function <- ~w(dlpack interface view), memory <- [:default, :vmm], _ <- 1..20 do
        mat = GpuMat.new!(:f32, {1024, 1024}, memory: memory)
        Python.call!(pool, function, [mat], timeout: 100_000)
        assert {function, memory, GpuMat.fill(mat, 1)} == {function, memory, :ok}
      end
    end

    test "that is not finite arrives as a float" do
      values = [:nan, :infinity, :neg_infinity]
      pool = start_pool()
      assert Python.call(pool, :square, [:neg_infinity]) == {:ok, :infinity}
      assert Python.call(pool, :echo, values ++ [%{nan: 1}]) == {:ok, values ++ [%{nan: 1}]}
    end
  end

  describe "a result" do
    test "does not change when the script writes to its output again", %{tmp_dir: dir} do
      pool =
        start_script(dir, """
        import gpu_mat, numpy as np
        own = gpu_mat.empty(1, "uint8", "host")
        out = np.from_dlpack(own)
        def array(n): out[:] = n; return out
        def mat(n): out[:] = n; return own
        def view(n): out[:] = n; return own[:]
        def tensor_kept(n):
            global out
            fresh = gpu_mat.empty(1, "uint8", "host")
            out[:] = 99
            out = np.from_dlpack(fresh)
            out[:] = n
            return fresh
        def items(): yield from map(array, [1, 2, 3])
        """)

      for function <- ~w(array mat view tensor_kept) do
        results = for n <- 1..3, do: Python.call!(pool, function, [n])
        assert Enum.map(results, &GpuMat.download!/1) == [<<1>>, <<2>>, <<3>>]
      end

      items = Enum.to_list(Python.stream(pool, :items, []))
      assert Enum.map(items, &GpuMat.download!/1) == [<<1>>, <<2>>, <<3>>]
    end

    test "goes in place if the script has let go of it", %{tmp_dir: dir} do
      source = """
      import gpu_mat
      def fresh(): return {"mat": gpu_mat.empty(1000, "uint8")}
      def buffers():
          stats = gpu_mat.stats()
          return stats["live_buffers"], stats["cached_bytes"]
      """

      pool = start_script(dir, source)
      result = Python.call!(pool, :fresh, [])
      assert Python.call!(pool, :buffers, []) == {1, 0}
      GpuMat.release_all!(result)
    end

    test "can be an argument, be stored and be shared after its worker has gone", %{tmp_dir: dir} do
      {pool, other} = {start_pool(batch: [first: []]), start_pool()}
      store = start_supervised!(GpuMat.Store)
      result = Python.call!(pool, :doubled, [GpuMat.upload!(<<1, 2>>, :u8, {2})])
      [worker] = os_pids(pool)
      doubled = &GpuMat.download!(Python.call!(&1, :doubled, [result], timeout: 50_000))

      # This call's handle is the old worker's, and is dead by the time that it is opened.
      open = occupy(other, dir)
      [queued] = enqueue(other, [fn -> doubled.(other) end])
      signal(worker, "KILL")
      eventually(fn -> worker not in os_pids(pool) end)
      open.()

      assert {Task.await(queued), doubled.(pool)} == {<<4, 8>>, <<4, 8>>}
      assert [row] = Python.call!(pool, :first, [[result]])
      :ok = GpuMat.Store.put(store, :result, result)
      kept = [row, GpuMat.Store.fetch!(store, :result), GpuMat.open!(GpuMat.share!(result))]
      assert Enum.map(kept, &GpuMat.download!/1) == [<<2, 4>>, <<2, 4>>, <<2, 4>>]
    end

    test "that is a small part keeps no large whole", %{tmp_dir: dir} do
      source = """
      import gpu_mat, numpy as np
      def rows(xs): return np.repeat(np.array(xs, "uint8")[:, None], 1 << 20, 1)
      def part(): return gpu_mat.empty((8, 1 << 20), "uint8")[0]
      def text(): return ["a" * 100, bytes(1 << 20)]
      def live(): return gpu_mat.stats()["live_bytes"]
      """

      pool = start_script(dir, source, batch: [rows: []])
      rows = together(pool, dir, for(n <- 1..8, do: fn -> Python.call!(pool, :rows, [[n]]) end))
      eventually(fn -> Python.call!(pool, :live, []) == 0 end)

      assert Enum.map(rows, &{&1.access, GpuMat.download!(&1)}) ==
               for(n <- 1..8, do: {:read, :binary.copy(<<n>>, 2 ** 20)})

      part = Python.call!(pool, :part, [])
      eventually(fn -> Python.call!(pool, :live, []) == 2 ** 20 end)
      GpuMat.release!(part)
      assert :binary.referenced_byte_size(hd(Python.call!(pool, :text, []))) == 100
    end
  end
end

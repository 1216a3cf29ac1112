defmodule GpuMat.Memory.PointerTest do
  use GpuMat.Test.Case

  describe "to_pointer" do
    test ":local is the first element's address, as 8 little-endian bytes" do
      mat = GpuMat.new!(:f32, {4, 4})
      assert {:ok, bytes} = GpuMat.to_pointer(GpuMat.slice(mat, [1]), mode: :local)
      assert :binary.list_to_bin(bytes) == <<address(mat) + 16::64-little>>
    end

    @tag needs(:foreign)
    test "returns once queued writes are done", %{device: device} do
      mat = GpuMat.new!(:u32, {4096, 4096}, pitch: 16_388)
      for value <- 1..50, do: GpuMat.fill!(mat, value)

      assert Foreign.read(Foreign.gpu(device), address(GpuMat.slice(mat, [-1, -1])), 4) ==
               <<50::32-native>>
    end

    test "refuses a strided mat unless told" do
      mat = GpuMat.new!(:u8, {4, 6}, pitch: 8)

      for mode <- [:local, :cuda_ipc] do
        assert {:error, %{reason: :not_contiguous, message: message}} =
                 GpuMat.to_pointer(mat, mode)

        assert message =~ "clone"
      end

      assert [%{pins: []}] = GpuMat.buffers()
      assert {:ok, _} = GpuMat.to_pointer(mat, :local, strided: true)
    end

    test ":cuda_ipc refuses host memory, :vmm memory and a view with an offset" do
      for mat <- [
            GpuMat.new!(:u8, {8}, device: :host),
            GpuMat.new!(:u8, {8}, memory: :vmm),
            GpuMat.slice(GpuMat.new!(:u8, {8}), [1..7])
          ] do
        assert reason(GpuMat.to_pointer(mat, :cuda_ipc)) == :not_exportable
      end
    end

    @tag needs(:gpu)
    test ":cuda_ipc memory opens on its own node, and is never recycled" do
      {mat, bytes} = noise_mat({4096})
      assert {:ok, ipc} = GpuMat.to_pointer(mat, :cuda_ipc)
      assert length(ipc) == 64
      again = GpuMat.from_pointer!(ipc, :u8, {4096})
      GpuMat.release(mat)
      assert GpuMat.download!(again) == bytes
      GpuMat.release(again)
      assert %{live_bytes: 0, cached_bytes: 0} = GpuMat.stats()
      assert reason(GpuMat.from_pointer(ipc, :u8, {4096})) == :invalid_pointer
    end
  end

  describe "a pin" do
    defp pin_and_drop(opts) do
      in_process(fn -> GpuMat.to_pointer!(GpuMat.upload!("pinned", :u8, {6}), :local, opts) end)
    end

    test "outlasts every term, until its process exits" do
      keeper = spawn(fn -> receive(do: (:stop -> :ok)) end)
      pointer = pin_and_drop(pin: keeper)
      collect_everything()
      churn({6})
      assert [%{pins: [^keeper]}] = GpuMat.buffers()

      assert in_process(fn -> GpuMat.download!(GpuMat.from_pointer!(pointer, :u8, {6})) end) ==
               "pinned"

      send(keeper, :stop)
      eventually(fn -> stat(:live_buffers) == 0 end)
    end

    test "ends with a task that returns the pointer, which is then refused" do
      for opts <- [[], [pin: false]] do
        pointer = pin_and_drop(opts)
        eventually(fn -> stat(:live_buffers) == 0 end)
        assert reason(GpuMat.from_pointer(pointer, :u8, {6}, device: :host)) == :invalid_pointer
      end
    end

    test "is one for each process, and ends with unpin or release" do
      mat = GpuMat.new!(:u8, {1})
      other = spawn_link(fn -> Process.sleep(:infinity) end)
      for pid <- [self(), self(), other], do: GpuMat.to_pointer!(mat, :local, pin: pid)
      assert hd(GpuMat.buffers()).pins == [self(), other]
      assert GpuMat.unpin(mat) == :ok
      assert GpuMat.unpin(mat) == :ok
      assert hd(GpuMat.buffers()).pins == [other]
      GpuMat.release(mat)
      assert GpuMat.buffers() == []
    end

    test "of with_pointer survives release, and ends even if the function raises" do
      {mat, bytes} = noise_mat({4096})

      assert_raise RuntimeError, fn ->
        GpuMat.with_pointer(mat, :local, fn pointer ->
          GpuMat.release(mat)
          churn({4096})
          again = GpuMat.from_pointer!(pointer, :u8, {4096})
          assert GpuMat.download!(again) == bytes
          GpuMat.release(again)
          raise "done"
        end)
      end

      assert stat(:live_buffers) == 0
    end
  end

  describe "from_pointer of this node's memory" do
    test "takes a list, a binary or an address, and keeps the buffer" do
      {mat, bytes} = noise_mat({64})
      list = GpuMat.to_pointer!(mat, :local)

      mats =
        for form <- [list, :binary.list_to_bin(list), address(mat)],
            do: GpuMat.from_pointer!(form, :u8, {64})

      GpuMat.release(mat)
      churn({64})

      assert Enum.map(mats, &{&1.origin, GpuMat.download!(&1)}) ==
               List.duplicate({:borrowed, bytes}, 3)
    end

    test "is bounded by the size asked for, from an inner address too" do
      {mat, bytes} = noise_mat({100})

      assert GpuMat.download!(GpuMat.from_pointer!(address(mat) + 90, :u8, {10})) ==
               binary_part(bytes, 90, 10)

      assert reason(GpuMat.from_pointer(address(mat) + 90, :u8, {11})) == :out_of_bounds
      assert reason(GpuMat.from_pointer(address(mat), :u8, {10}, offset: 91)) == :out_of_bounds
      assert reason(GpuMat.from_pointer(address(mat), :u8, {2 ** 40, 2 ** 40})) == :out_of_bounds

      assert reason(GpuMat.from_pointer(address(mat), :u8, {1}, device: {:cuda, 7})) ==
               :wrong_device
    end

    test "never widens access, and keeps the lease" do
      opened =
        GpuMat.open!(GpuMat.share!(GpuMat.new!(:u8, {8}), move: true))
        |> GpuMat.share!()
        |> GpuMat.open!()

      again = GpuMat.from_pointer!(address(opened), :u8, {8}, access: :write)
      assert again.access == :read
      assert reason(GpuMat.fill(%{again | access: :write}, 1)) == :read_only
      GpuMat.release(opened)
      assert Enum.any?(hd(GpuMat.buffers()).holders, &(&1.access == :read))
    end

    test "obeys the buffer's readers, and is shared in place" do
      {mat, bytes} = noise_mat({64})
      inner = GpuMat.from_pointer!(address(mat) + 8, :u8, {8}, offset: 8)
      handle = GpuMat.share!(inner, copy: :never)
      assert reason(GpuMat.fill(inner, 0)) == :shared
      assert reason(GpuMat.fill(mat, 0)) == :shared
      assert read!(handle) == binary_part(bytes, 16, 8)
    end
  end

  describe "from_pointer of foreign memory" do
    # A 2 x 3 x 4 x 5 f32 tensor in rows that another library has pitched.
    defp foreign_tensor(device) do
      gpu = Foreign.gpu(device)
      {address, pitch} = Foreign.allocate(gpu, 20, 24)

      rows =
        for row <- 0..23, do: for(x <- 0..4, into: <<>>, do: <<row * 5 + x::float-32-native>>)

      whole = Enum.map_join(rows, &(&1 <> :binary.copy(<<0xEE>>, pitch - 20)))
      Foreign.write(gpu, address, whole)
      on_exit(fn -> collect_everything() && Foreign.free(gpu, address, 24 * pitch) end)
      %{gpu: gpu, address: address, pitch: pitch, dense: Enum.join(rows), whole: whole}
    end

    defp wrap(tensor, device, opts \\ []) do
      GpuMat.from_pointer!(
        tensor.address,
        :f32,
        {2, 3, 4, 5},
        [step: {2, tensor.pitch}, device: device] ++ opts
      )
    end

    @tag needs(:foreign)
    test "reads a pitched NCHW tensor, and leaves it intact when released", %{device: device} do
      %{pitch: pitch} = tensor = foreign_tensor(device)
      strides = {12 * pitch, 4 * pitch, pitch, 4}

      mat =
        GpuMat.from_pointer!(tensor.address, :f32, {2, 3, 4, 5}, strides: strides, device: device)

      assert {mat.origin, mat.device, wrap(tensor, device).strides} ==
               {:borrowed, device, strides}

      assert GpuMat.download!(mat) == tensor.dense
      assert stat(:live_bytes) == 0

      GpuMat.release(mat)
      GpuMat.trim()
      churn({24 * pitch})
      assert Foreign.read(tensor.gpu, tensor.address, 24 * pitch) == tensor.whole
    end

    @tag needs(:foreign)
    test "writes through, and leaves the padding alone", %{device: device} do
      tensor = foreign_tensor(device)
      GpuMat.fill!(wrap(tensor, device), 0)
      row = <<0::160>> <> :binary.copy(<<0xEE>>, tensor.pitch - 20)
      assert Foreign.read(tensor.gpu, tensor.address, 24 * tensor.pitch) == :binary.copy(row, 24)
      assert reason(GpuMat.fill(wrap(tensor, device, access: :read), 0)) == :read_only
    end

    @tag needs(:foreign)
    test "refuses a layout that passes the allocation", %{device: device} do
      tensor = foreign_tensor(device)

      assert reason(
               GpuMat.from_pointer(tensor.address, :u8, {24 * tensor.pitch + 1}, device: device)
             ) == :out_of_bounds
    end

    @tag needs(:foreign)
    test "needs device: :host for host memory" do
      assert {:error, error} = GpuMat.from_pointer(foreign_tensor(:host).address, :u8, {1})
      assert {error.reason, error.message =~ "device: :host"} == {:invalid_pointer, true}
    end

    @tag needs(:foreign)
    test "is copied once when shared", %{device: device} do
      tensor = foreign_tensor(device)
      mat = wrap(tensor, device)
      assert reason(GpuMat.share(mat, copy: :never)) == :not_exportable
      [kept, revoked] = [GpuMat.share!(mat), GpuMat.share!(mat)]
      GpuMat.fill!(mat, 0)
      assert read!(kept) == tensor.dense
      GpuMat.revoke!(mat)
      assert reason(GpuMat.open(revoked)) == :expired
    end

    @tag needs(:foreign)
    test "holds keep_alive, and holds notify back, until the last reference", %{device: device} do
      %{address: address} = tensor = foreign_tensor(device)
      test = self()

      mat =
        in_process(fn ->
          wrap(tensor, device, keep_alive: {GpuMat.new!(:u8, {1})}, notify: test)
        end)

      second = GpuMat.from_pointer!(address(mat), :f32, {5})
      GpuMat.release(mat)
      assert %{live_buffers: 1} = collect_everything()
      refute_received {:gpu_mat_released, _}

      GpuMat.release(second)
      assert_received {:gpu_mat_released, ^address}
      eventually(fn -> stat(:live_buffers) == 0 end)
    end

    @tag needs([:gpu, :foreign])
    test "waits for a slow foreign kernel before reading, sharing and recycling", %{
      device: {:cuda, gpu}
    } do
      stream = Foreign.stream(gpu)
      {src, bytes} = noise_mat({4096})

      for finish <- [
            &GpuMat.download!/1,
            &read!(GpuMat.share!(&1)),
            &GpuMat.download!(GpuMat.clone!(&1))
          ] do
        dst = GpuMat.new!(:u8, {4096})
        Foreign.slow_copy(gpu, stream, {address(dst), address(src), 4096}, 100)
        assert finish.(dst) == bytes
      end

      dst = GpuMat.new!(:u8, {4096})
      Foreign.slow_copy(gpu, stream, {address(dst), address(src), 4096}, 100)
      GpuMat.release(src)
      assert Foreign.idle(gpu, stream)
    end
  end

  describe "bad pointers" do
    test "null and unmapped ones are refused, and nobody is notified", %{device: device} do
      for pointer <- [0, 8, 0x7F00_0000_0000 - 2 ** 44, 2 ** 64 - 1, List.duplicate(0, 8)],
          opts <- [[], [device: device]] do
        assert reason(GpuMat.from_pointer(pointer, :u8, {16}, [notify: self()] ++ opts)) ==
                 :invalid_pointer
      end

      refute_receive {:gpu_mat_released, _}, 50
    end

    test "read-only host memory gives a read-only mat" do
      [_, start] =
        Regex.run(~r/^([0-9a-f]+)-\S+ r--p 00000000 .*beam/m, File.read!("/proc/self/maps"))

      start = String.to_integer(start, 16)
      mat = GpuMat.from_pointer!(start, :u8, {4}, device: :host)
      assert {mat.access, GpuMat.download!(mat)} == {:read, "\dELF"}

      assert reason(GpuMat.from_pointer(start, :u8, {4}, device: :host, access: :write)) ==
               :read_only
    end

    @tag needs(:gpu)
    test "64 bytes that are no IPC handle are refused, and the next call works" do
      for bytes <- [<<0::512>>, noise(64), :binary.copy(<<255>>, 64)] do
        assert reason(GpuMat.from_pointer(bytes, :u8, {16})) == :invalid_pointer
      end

      assert GpuMat.download!(GpuMat.new!(:u8, {1})) == <<0>>
    end

    @tag needs(:no_gpu)
    test "an IPC handle needs CUDA" do
      assert reason(GpuMat.from_pointer(noise(64), :u8, {16})) == :no_cuda
    end

    test "malformed ones raise" do
      for {pointer, opts} <- [
            {[1, 2, 3], []},
            {[], []},
            {List.duplicate(256, 8), []},
            {<<0::72>>, []},
            {-1, []},
            {2 ** 64, []},
            {<<1::64>>, mode: :cuda_ipc},
            {<<1::512>>, mode: :local},
            {4096, strides: {1}},
            {4096, strides: {-2, 1}},
            {4096, strides: {2, 1}, step: 2},
            {4096, step: 1},
            {4096, offset: -1},
            {4096, notify: :me}
          ] do
        assert_raise ArgumentError, fn -> GpuMat.from_pointer(pointer, :u8, {2, 2}, opts) end
      end

      assert_raise ArgumentError, fn -> GpuMat.to_pointer(GpuMat.new!(:u8, {1}), :host_ipc) end
    end
  end
end

defmodule GpuMat.Nx.ExlaTest do
  # What is particular to EXLA, against the stand-in in test/support/exla_stand_in.exs.
  use GpuMat.Test.Case, peer: true

  import GpuMat.Nx,
    only: [from_tensor: 2, from_tensor!: 2, to_tensor!: 2, with_tensor: 3, with_tensor!: 3]

  alias GpuMat.Nx.Backend

  @compile {:no_warn_undefined, Nx}
  @host {EXLA.Backend, client: :host}
  @cpu_only %{host: 1}
  @two_gpus %{host: 1, cuda: 2}

  @bytes {:u, 8}
  @in_place [backend: @host, copy: :never]

  setup %{b: b} = context do
    run(b, fn -> GpuMat.Test.StandIns.exla(donation: context[:donation]) end)
  end

  defp tensor(bytes), do: Nx.from_binary(bytes, @bytes, backend: @host)

  defp place(options, device) do
    {{EXLA.Backend, placed}, here?} = Backend.place({EXLA.Backend, options}, device)
    {Enum.sort(placed), here?}
  end

  test "a GPU mat gets the CUDA client only if EXLA has it and it is wanted", %{b: b} do
    run(b, fn ->
      for platforms <- [@cpu_only, %{host: 1, cuda: 0}, %{host: 1, cuda: 1}] do
        Process.put(:platforms, platforms)
        assert place([], {:cuda, 1}) == {[], false}
        assert place([client: :cuda], {:cuda, 1}) == {[client: :cuda], false}
      end

      Process.put(:platforms, @two_gpus)
      assert place([], {:cuda, 1}) == {[client: :cuda, device_id: 1], true}
      assert place([device_id: 0], {:cuda, 1}) == {[device_id: 0], false}
      assert place([client: :host], {:cuda, 1}) == {[client: :host], false}
      assert place([], :host) == {[client: :host], true}

      Application.put_env(:exla, :default_client, :host)
      assert place([], {:cuda, 1}) == {[], false}
      assert place([client: :cuda], {:cuda, 1}) == {[client: :cuda, device_id: 1], true}
      assert Process.get(:clients) == nil
    end)
  end

  test "a client under another name is kept, and gets copies", %{b: b} do
    run(b, fn ->
      Process.put(:platforms, @two_gpus)
      Application.put_env(:exla, :clients, small: [platform: :cuda, memory_fraction: 0.1])
      Application.put_env(:exla, :default_client, :small)
      assert place([], {:cuda, 1}) == {[client: :small, device_id: 1], false}
      assert place([], :host) == {[], false}
    end)
  end

  test "no CUDA client starts where EXLA lacks one or defaults to the host", %{b: b} do
    run(b, fn ->
      {mat, bytes} = noise_mat({4, 16})
      cuda = [backend: {EXLA.Backend, client: :cuda}]
      assert reason(with_tensor(mat, cuda, & &1)) == :no_cuda
      assert reason(GpuMat.Nx.to_tensor(mat, cuda)) == :no_cuda
      assert with_tensor!(mat, [backend: EXLA.Backend], &Nx.to_binary/1) == bytes

      Process.put(:platforms, @two_gpus)
      Application.put_env(:exla, :default_client, :host)
      assert with_tensor!(mat, [backend: EXLA.Backend], &Nx.to_binary/1) == bytes
      assert Nx.to_binary(to_tensor!(mat, backend: EXLA.Backend)) == bytes
      assert Process.get(:clients) == [:host]
    end)
  end

  test "a mat shows an upload that EXLA had only queued", %{b: b} do
    run(b, fn ->
      for size <- [1, 64, 2_000_000], opts <- [[copy: :never], [copy: :always]] do
        tensor = tensor(noise(size))
        assert GpuMat.download!(from_tensor!(tensor, opts)) == noise(size)
      end

      tensor = tensor("abcd")
      opts = [device: :host, keep_alive: tensor]
      mat = GpuMat.Nx.from_pointer!(Nx.to_pointer(tensor), :u8, {4}, opts)
      assert GpuMat.download!(mat) == "abcd"
    end)
  end

  test "nothing on the host computes, which would wait for other callers", %{b: b} do
    run(b, fn ->
      bytes = noise(2_000_000)
      mat = from_tensor!(%{tensor(bytes) | donatable?: true}, copy: :never)
      assert Nx.to_binary(to_tensor!(mat, backend: @host)) == bytes
      assert Process.get(:computations) == nil
    end)
  end

  @tag needs(:gpu)
  test "the zeroes of a new tensor do not land on top of the mat's values", %{b: b} do
    run(b, fn ->
      Process.put(:platforms, %{cuda: 1})

      for shape <- [{}, {1}, {1, 1}] do
        tensor = to_tensor!(GpuMat.upload!("abcd", :u32, shape), backend: EXLA.Backend)
        assert {tensor.shape, Nx.to_binary(tensor)} == {shape, "abcd"}
      end
    end)
  end

  test "a mat outlasts its tensor's deallocation, and cannot write to a binary", %{b: b} do
    run(b, fn ->
      tensor = tensor("abcd")

      pointer =
        &GpuMat.Nx.from_pointer(Nx.to_pointer(tensor), :u8, {4}, [keep_alive: tensor] ++ &1)

      assert reason(from_tensor(tensor, access: :write)) == :read_only
      assert reason(pointer.(device: :host, access: :write)) == :read_only
      assert {:ok, %{access: :read}} = pointer.(device: :host)

      mat = from_tensor!(tensor, [])
      Nx.backend_deallocate(tensor)
      assert {mat.device, GpuMat.download!(mat)} == {:host, "abcd"}
    end)
  end

  test "copy: :never names the real cause", %{b: b} do
    run(b, fn ->
      gone = tap(tensor("abcd"), &Nx.backend_deallocate/1)
      assert_raise RuntimeError, ~r/deleted/, fn -> from_tensor(gone, copy: :never) end

      assert_raise ArgumentError, ~r/clint/, fn ->
        with_tensor(
          GpuMat.new!(:u8, {1}),
          [backend: {EXLA.Backend, clint: :host}, copy: :never],
          & &1
        )
      end
    end)
  end

  test "the default is the mat's own memory, which is let go of at once", %{b: b} do
    run(b, fn ->
      collect_everything()
      {mat, _} = noise_mat({64}, device: :host)
      assert with_tensor!(mat, [backend: @host], &Nx.to_pointer(&1).address) == address(mat)
      assert Enum.all?(GpuMat.buffers(), &(&1.references == 1))
    end)
  end

  for ending <- [:killed, :raises] do
    test "a buffer that another process has keeps its memory, when the caller #{ending}", %{b: b} do
      run(b, fn ->
        me = self()

        {caller, ref} =
          spawn_monitor(fn ->
            mat = GpuMat.upload!(noise(4096), :u8, {4096}, device: :host)

            with_tensor(mat, @in_place, fn tensor ->
              send(me, tensor.data.buffer)
              GpuMat.release!(mat)
              if unquote(ending == :killed), do: Process.exit(self(), :kill), else: exit(:timeout)
            end)
          end)

        assert_receive {:DOWN, ^ref, _, ^caller, _}, 10_000
        assert_received %{address: _} = buffer
        collect_everything()
        GpuMat.trim()
        for _ <- 1..8, do: GpuMat.fill!(GpuMat.new!(:u8, {4096}, device: :host), 0)

        assert Nx.to_binary(%{type: @bytes, shape: {4096}, data: %{buffer: buffer}}) ==
                 noise(4096)
      end)
    end
  end

  @tag donation: true
  test "a donation leaves the mat as it was, or is an error under copy: :never", %{b: b} do
    run(b, fn ->
      mat = GpuMat.upload!(<<1, 2>>, :u8, {2}, device: :host)
      invert = &Nx.bitwise_not(Nx.donatable(&1))
      assert with_tensor!(mat, [backend: @host], &Nx.to_binary(invert.(&1))) == <<254, 253>>
      assert GpuMat.download!(mat) == <<1, 2>>
      assert_raise ArgumentError, ~r/donated/, fn -> with_tensor(mat, @in_place, invert) end
    end)
  end

  test "a copy to another device that leaves in a message shows no later write", %{b: b} do
    run(b, fn ->
      Process.put(:platforms, %{host: 2})
      {mat, bytes} = noise_mat({64}, device: :host)
      move = &send(self(), {:copy, Nx.backend_copy(&1, {EXLA.Backend, device_id: 1})})
      with_tensor!(mat, [backend: @host], &(move.(&1) && :sent))
      GpuMat.fill!(mat, 0)
      assert_received {:copy, copy}
      assert Nx.to_binary(copy) == bytes
    end)
  end

  test "with_tensor waits for a copy to another of EXLA's devices", %{b: b} do
    run(b, fn ->
      {mat, bytes} = noise_mat({64}, device: :host)
      move = &%{copy: Nx.backend_copy(&1, {EXLA.Backend, client: :host, device_id: 1})}
      %{copy: copy} = with_tensor!(mat, [backend: @host, copy: :never], move)
      GpuMat.fill!(mat, 0)
      assert Nx.to_binary(copy) == bytes
    end)
  end
end

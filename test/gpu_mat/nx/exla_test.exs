defmodule GpuMat.Nx.ExlaTest do
  # What is particular to EXLA, against the stand-in in test/support/exla_stand_in.exs.
  use GpuMat.Test.Case, peer: true

  import GpuMat.Nx, only: [from_tensor!: 2, to_tensor!: 2, with_tensor: 3, with_tensor!: 3]
  alias GpuMat.Nx.Backend

  @compile {:no_warn_undefined, Nx}
  @host {EXLA.Backend, client: :host}
  @cpu_only %{host: 1}
  @two_gpus %{host: 1, cuda: 2}

  setup %{b: b} do
    run(b, &GpuMat.Test.StandIns.exla/0)
  end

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

  @tag needs(:nx)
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

  @tag needs(:nx)
  test "a mat shows an upload that EXLA had only queued", %{b: b} do
    run(b, fn ->
      for size <- [1, 64, 2_000_000], opts <- [[copy: :never], [copy: :always]] do
        tensor = Nx.from_binary(noise(size), :u8, backend: @host)
        assert GpuMat.download!(from_tensor!(tensor, opts)) == noise(size)
      end

      tensor = Nx.from_binary("abcd", :u8, backend: @host)
      opts = [device: :host, keep_alive: tensor]
      mat = GpuMat.Nx.from_pointer!(Nx.to_pointer(tensor), :u8, {4}, opts)
      assert GpuMat.download!(mat) == "abcd"
    end)
  end

  @tag needs(:nx)
  test "the wait neither downloads a large tensor nor donates it", %{b: b} do
    run(b, fn ->
      bytes = noise(2_000_000)
      tensor = Map.replace(Nx.from_binary(bytes, :u8, backend: @host), :donatable?, true)
      assert GpuMat.download!(from_tensor!(tensor, copy: :never)) == bytes
      assert Process.get(:downloaded) == 1
      assert Nx.to_binary(tensor) == bytes
    end)
  end

  @tag needs(:nx)
  test "the zeroes of a new tensor do not land on top of the mat's values", %{b: b} do
    run(b, fn ->
      for shape <- [{}, {1}, {1, 1}] do
        tensor = to_tensor!(GpuMat.upload!("abcd", :u32, shape), backend: @host)
        assert {Nx.shape(tensor), Nx.to_binary(tensor)} == {shape, "abcd"}
      end
    end)
  end

  @tag needs(:nx)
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

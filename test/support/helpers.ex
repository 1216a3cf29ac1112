defmodule GpuMat.Test.Helpers do
  @moduledoc false

  import ExUnit.Assertions
  alias GpuMat.Test.Foreign

  @doc "Bytes with no short period, different for each seed."
  def noise(count, seed \\ 0) do
    {block, _} = :rand.bytes_s(min(count, 65_521), :rand.seed_s(:exsss, seed))
    binary_part(:binary.copy(block, div(count, 65_521) + 1), 0, count)
  end

  def noise_mat(shape, opts \\ []) do
    bytes = noise(Tuple.product(shape), System.unique_integer([:positive]))
    {GpuMat.upload!(bytes, :u8, shape, opts), bytes}
  end

  def reason({:error, %GpuMat.Error{reason: reason}}), do: reason
  def reason(other), do: flunk("expected an error, got: #{inspect(other)}")

  def read!(handle, opts \\ []), do: GpuMat.with_open!(handle, opts, &GpuMat.download!/1)

  def address(mat) do
    {:ok, bytes} = GpuMat.to_pointer(mat, :local, pin: false, strided: true)
    bytes |> :binary.list_to_bin() |> :binary.decode_unsigned(:little)
  end

  def types,
    do:
      for(kind <- [:u, :s], bits <- [8, 16, 32, 64], do: {kind, bits}) ++
        [f: 16, f: 32, f: 64, bf: 16]

  def floats(mat), do: for(<<value::float-32-native <- GpuMat.download!(mat)>>, do: value)

  @doc "Holds up whatever is queued on a GPU's stream next."
  def stall(%{device: {:cuda, gpu}} = stream),
    do: Foreign.slow_copy(gpu, raw(stream), {0, 0, 0}, 300)

  def busy?(%{device: {:cuda, gpu}} = stream), do: not Foreign.idle(gpu, raw(stream))

  def raw(stream),
    do: GpuMat.Args.BarePointer.parse!(GpuMat.CudaStream.to_pointer!(stream), :local)

  def stat(name), do: Map.fetch!(GpuMat.stats(), name)

  @doc "Waits until `fun` is truthy and raises no assertion error. The limit only ends a hang."
  def eventually(fun, deadline \\ System.monotonic_time(:second) + 10) do
    fun.() || flunk("the condition never held")
  rescue
    error in ExUnit.AssertionError ->
      if System.monotonic_time(:second) > deadline, do: reraise(error, __STACKTRACE__)
      Process.sleep(5)
      eventually(fun, deadline)
  end

  @doc "Runs `fun` in a process that has exited, and been collected, when this returns."
  def in_process(fun) do
    {pid, ref} = spawn_monitor(fn -> exit({:shutdown, fun.()}) end)
    assert_receive {:DOWN, ^ref, _, ^pid, {:shutdown, result}}, 60_000
    result
  end

  def collect_everything do
    Enum.each(Process.list(), &:erlang.garbage_collect/1)
    # Destructors run when each scheduler next has a moment.
    Process.sleep(20)
    GpuMat.stats()
  end

  @doc "Takes over whatever memory is free, so that a dangling reference shows wrong bytes."
  def churn(shape) do
    mats = for _ <- 1..8, do: tap(GpuMat.new!(:u8, shape), &GpuMat.fill!(&1, 0xEE))
    Enum.each(mats, &GpuMat.release/1)
  end

  @doc "The folder of a model from Hugging Face."
  def pretrained(repository) do
    code = """
    import huggingface_hub, sys
    print(huggingface_hub.snapshot_download(sys.argv[1], allow_patterns=["config.json", "generation_config.json", "tokenizer*.json", "model.safetensors"]))
    """

    options = [env: [{"HF_HUB_DISABLE_PROGRESS_BARS", "1"}]]
    assert {folder, 0} = System.cmd("python3", ["-c", code, repository], options)
    String.trim(folder)
  end

  def configure(key, value) do
    Application.put_env(:gpu_mat, key, value)
    ExUnit.Callbacks.on_exit(fn -> Application.delete_env(:gpu_mat, key) end)
  end
end

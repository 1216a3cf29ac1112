# Loads a checkpoint, shares it with PyTorch workers, and kills them.
#
#     mix run bench/weights.exs [MiB]
#
# The checkpoint has 8 GiB by default, and is written to TMPDIR.
Code.require_file("support/bench.exs", __DIR__)

defmodule Weights do
  alias GpuMat.{Message, Python, Safetensors}

  @tensors 512
  @script Path.expand("weights_worker.py", __DIR__)
  @patient [timeout: 300_000, retries: 1]

  @spec run(pos_integer(), Path.t()) :: :ok
  def run(bytes, path) do
    Bench.header("Weights")
    # Each kill would be logged.
    Logger.configure(level: :critical)
    write(bytes, path)

    empty = used()
    {:ok, alone} = Python.start_link(script: @script, init: %{path: path})
    worker_bytes = used() - empty - bytes
    {loads, opens} = Enum.unzip(for _ <- 1..5, do: load_and_open(path, alone))
    theirs = Bench.median(for _ <- 1..3, do: Python.call!(alone, :load_file, [path], @patient))
    [_, expected] = answer(alone)
    cold = kill_and_ask(alone, expected)
    GenServer.stop(alone)

    settle(empty)
    init = %{weights: Safetensors.load!(path)}
    {:ok, pool} = Python.start_link(script: @script, init: init, spares: 3)
    four = used() - empty
    copies = (four - 4 * worker_bytes) / bytes

    failovers =
      for _ <- 1..3, do: tap(kill_and_ask(pool, expected), fn _ -> Process.sleep(500) end)

    GenServer.stop(pool)

    [load, open, failover] = Enum.map([loads, opens, failovers], &Bench.median/1)
    gib = &(&1 / 1024 ** 3)

    Bench.table([
      [
        "#{div(bytes, 1024 ** 2)} MiB in #{@tensors} tensors",
        "GpuMat",
        "The first time",
        "safetensors.torch"
      ],
      ["Load, ms", load / 1000, hd(loads) / 1000, theirs / 1000],
      ["Load, GB/s", bytes / load / 1000, bytes / hd(loads) / 1000, bytes / theirs / 1000],
      ["Open all as tensors in a worker, ms", open / 1000, hd(opens) / 1000, nil],
      ["From kill -9 to the next answer, ms", failover / 1000, hd(failovers) / 1000, cold / 1000],
      ["Memory with one worker, GiB", nil, nil, gib.(bytes + worker_bytes)],
      ["Memory with four workers, GiB", gib.(four), nil, nil]
    ])

    Bench.target("load_file / load", theirs / load, :>=, 5)
    Bench.target("ms to open all, the slowest time", Enum.max(opens) / 1000, :<=, 50)
    Bench.target("copies of the weights for four workers", copies, :<=, 1.05)

    Bench.target(
      "ms from kill -9 to an answer, the slowest time",
      Enum.max(failovers) / 1000,
      :<=,
      100
    )
  end

  # Each tensor is another window on the same noise.
  defp write(bytes, path) do
    size = div(bytes, @tensors)

    noise =
      GpuMat.upload!(:rand.bytes(size + 8 * @tensors), :u8, {size + 8 * @tensors}, device: :host)

    tensors =
      for n <- 0..(@tensors - 1), into: %{} do
        window = GpuMat.slice(noise, [(8 * n)..(8 * n + size - 1)])
        {"layer#{n}", window |> GpuMat.bitcast(:bf16) |> GpuMat.reshape({div(size, 2048), 1024})}
      end

    Safetensors.save!(tensors, path)
    GpuMat.release!(noise)
  end

  # The cache is emptied, so each load allocates anew, and the worker maps anew.
  defp load_and_open(path, pool) do
    {load, weights} = :timer.tc(fn -> Safetensors.load!(path) end)
    open = Python.call!(pool, :open_all, [{:bytes, Message.encode!(weights)}], @patient)
    GpuMat.release_all!(weights)
    :ok = GpuMat.drain(60_000, leases: true)
    GpuMat.trim()
    {load, open}
  end

  defp kill_and_ask(pool, expected) do
    [victim, ^expected] = answer(pool)

    # Starting the shell is no part of the time.
    shell =
      Port.open({:spawn_executable, "/bin/sh"}, args: ["-c", "echo; read p; kill -9 $p; echo"])

    receive(do: ({^shell, {:data, _}} -> :ok))

    Bench.time(fn ->
      Port.command(shell, "#{victim}\n")
      receive(do: ({^shell, {:data, _}} -> :ok))
      [other, ^expected] = answer(pool)
      true = other != victim
    end)
  end

  defp answer(pool), do: pool |> Python.call!(:answer, ["layer7"], @patient) |> Tuple.to_list()

  # By the driver's count, which includes every process.
  defp used do
    device = Enum.find(GpuMat.devices(), &(&1.device == Bench.device()))
    device.total_bytes - device.free_bytes
  end

  # The driver takes a moment to free the memory of a process that has ended.
  defp settle(empty) do
    Enum.find(1..50, fn _ -> used() <= empty + 64 * 1024 ** 2 or Process.sleep(100) != :ok end)
  end
end

mib = String.to_integer(List.first(System.argv(), "8192"))
path = Path.join(System.tmp_dir!(), "gpu_mat_bench_#{System.pid()}.safetensors")

try do
  Weights.run(mib * 1024 ** 2, path)
after
  File.rm(path)
end

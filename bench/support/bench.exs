defmodule Bench do
  @moduledoc false
  # What the benchmarks share. Times are in microseconds.

  @spec device() :: GpuMat.device()
  def device, do: GpuMat.Args.Device.option!([])

  @doc "The options of `preprocess` for the tuned ResNet-18."
  @spec tuned_recipe() :: keyword()
  def tuned_recipe do
    [
      size: {224, 224},
      fit: :crop,
      crop_fraction: 0.875,
      filter: :pillow_bilinear,
      type: :f16,
      layout: :nhwc,
      mean: [0.485, 0.456, 0.406],
      std: [0.229, 0.224, 0.225]
    ]
  end

  @spec header(String.t()) :: :ok
  def header(title) do
    name = Enum.find(GpuMat.devices(), &(&1.device == device())).name
    telemetry = if load_telemetry(), do: ", with :telemetry"

    IO.puts(
      "\n#{title}\n#{name}, #{System.schedulers_online()} cores, OTP #{System.otp_release()}#{telemetry}\n"
    )
  end

  # As in an application that has it, with no handler for our events.
  defp load_telemetry(node \\ node()) do
    match?({:ok, _}, :erpc.call(node, Application, :ensure_all_started, [:telemetry])) and
      :erpc.call(node, Code, :ensure_loaded?, [:telemetry])
  end

  @doc "Starts a node that has the modules of these `defmodule` results."
  @spec peer([tuple()], keyword()) :: GpuMat.Runtime.LocalNode.t()
  def peer(modules, opts \\ []) do
    peer = GpuMat.Runtime.LocalNode.start!(opts)
    load_telemetry(peer.node)

    for {:module, name, code, _} <- modules do
      {:module, _} = :erpc.call(peer.node, :code, :load_binary, [name, ~c"bench", code])
    end

    peer
  end

  @doc "Sends a message, and gives the next one that arrives."
  @spec exchange(pid(), term()) :: term()
  def exchange(pid, message) do
    send(pid, message)
    receive(do: (answer -> answer))
  end

  @spec time((-> term())) :: float()
  def time(fun) do
    start = :erlang.monotonic_time(:nanosecond)
    fun.()
    (:erlang.monotonic_time(:nanosecond) - start) / 1000
  end

  @spec samples(pos_integer(), (-> term())) :: [float()]
  def samples(count, fun), do: for(_ <- 1..count, do: time(fun))

  @spec median([number()]) :: number()
  def median(samples), do: quantile(samples, 0.5)

  @spec p99([number()]) :: number()
  def p99(samples), do: quantile(samples, 0.99)

  defp quantile(samples, q), do: samples |> Enum.sort() |> Enum.at(trunc(q * length(samples)))

  @doc "Runs a script in bench/ whose lines are a name and numbers. Its first argument is the device."
  @spec python(String.t(), [term()]) :: %{String.t() => [float()]}
  def python(script, args) do
    kind = with {:cuda, n} <- device(), do: "cuda:#{n}"
    args = [Path.expand("../#{script}", __DIR__), if(kind == :host, do: "cpu", else: kind) | args]
    {output, 0} = System.cmd("python3", Enum.map(args, &to_string/1))

    for line <- String.split(output, "\n", trim: true),
        [name | numbers] = String.split(line),
        into: %{} do
      {name, Enum.map(numbers, &elem(Float.parse(&1), 0))}
    end
  end

  @doc "Like `python/2`. Gives nil, and says so, if Python lacks PyTorch."
  @spec pytorch(String.t(), [term()]) :: %{String.t() => [float()]} | nil
  def pytorch(script, args) do
    # Importing it would take seconds.
    probe = "import importlib.util as u, sys; sys.exit(not u.find_spec('torch'))"

    if match?({_, 0}, System.cmd("python3", ["-c", probe])) do
      python(script, args)
    else
      IO.puts("PyTorch is not installed, so its figures are missing.\n")
      nil
    end
  end

  @spec table([[term()]]) :: :ok
  def table([head | rows]) do
    for row <- [head, Enum.map(head, fn _ -> "---" end) | rows] do
      IO.puts("| " <> Enum.map_join(row, " | ", &cell/1) <> " |")
    end

    IO.puts("")
  end

  @doc "Prints a figure beside its target."
  @spec target(String.t(), number(), :>= | :<=, number()) :: :ok
  def target(what, value, comparison, bound) do
    verdict = if apply(Kernel, comparison, [value, bound]), do: "met   ", else: "MISSED"
    IO.puts("#{verdict} #{what}: #{cell(value)} (target #{comparison} #{cell(bound)})")
  end

  defp cell(nil), do: "-"
  defp cell(value) when is_float(value) and value >= 200, do: cell(round(value))

  defp cell(value) when is_integer(value),
    do: String.replace("#{value}", ~r/\B(?=(\d{3})+$)/, ",")

  defp cell(value) when is_float(value),
    do: :erlang.float_to_binary(value, decimals: if(value < 10, do: 2, else: 1))

  defp cell(value), do: to_string(value)
end

# Frames a second through a channel of 1080p frames, with Elixir or Python at either end, beside a
# torch.multiprocessing queue.
#
#     pip install . torch
#     mix run bench/channel.exs
Code.require_file("support/bench.exs", __DIR__)
alias GpuMat.Channel

subscriber =
  defmodule Subscriber do
    @doc """
    The number of frames, and the bytes that were mapped at each checked one. With `:kernels`, it
    reads each frame on the GPU and checks what it read.
    """
    @spec run(pid(), atom(), pos_integer()) :: [non_neg_integer()]
    def run(channel, work, max_held) do
      sample = GpuMat.new!(:u8, {135, 240, 3})
      frames = Channel.stream(channel, max_held: max_held)

      Enum.reduce(frames, [0], fn {frame, meta}, [count | mapped] ->
        %{"value" => value, "checked" => checked?} = meta
        %{seq: seq, skipped: 0} = frame.frame
        true = seq == count + 1

        if work == :kernels or checked? do
          GpuMat.copy!(GpuMat.slice(frame, [0..-1//8, 0..-1//8]), sample)
          true = GpuMat.download!(GpuMat.slice(sample, [-1, -1])) == :binary.copy(<<value>>, 3)
        end

        [seq | if(checked?, do: [GpuMat.stats().mapped_bytes | mapped], else: mapped)]
      end)
    end
  end

defmodule Python do
  @spec start() :: port()
  def start do
    options = [:binary, :exit_status, line: 1024, args: [Path.expand("channel_end.py", __DIR__)]]
    Port.open({:spawn_executable, System.find_executable("python3")}, options)
  end

  @spec begin(port(), [term()]) :: port()
  def begin(port, words), do: tap(port, &Port.command(&1, Enum.join(words, " ") <> "\n"))

  @spec answer(port()) :: String.t()
  def answer(port) do
    receive do
      {^port, {:data, {:eol, line}}} -> line
      {^port, {:exit_status, _}} -> raise "channel_end.py failed: it needs the package gpu_mat"
    end
  end
end

defmodule Run do
  @capacity 16

  @spec capacity() :: pos_integer()
  def capacity, do: @capacity

  @doc """
  The median of five runs, in frames a second. The publisher is `:elixir` or a Python's port, and
  each subscriber is a node or a Python's port.
  """
  @spec rate(:elixir | port(), [node() | port()], pos_integer(), atom()) :: float()
  def rate(publisher, subscribers, frames, work) do
    {:ok, channel} = Channel.start_link(type: :u8, shape: {1080, 1920, 3}, capacity: @capacity)
    requests = Enum.map(subscribers, &subscribe(&1, channel, work))
    await(channel, &(&1.subscribers == length(subscribers)))
    burst(publisher, channel, 4 * @capacity, work)
    # Or an idle block could expire between the checkpoints.
    GpuMat.trim()
    before = checkpoint(channel)
    times = Bench.samples(5, fn -> burst(publisher, channel, frames, work) end)

    # Nothing was allocated or mapped once warm, and every subscriber saw every frame in order.
    ^before = checkpoint(channel)
    total = 4 * @capacity + 5 * frames + 2
    GenServer.stop(channel)
    for request <- requests, do: [^total, mapped, mapped] = seen(request)
    frames / Bench.median(times) * 1.0e6
  end

  defp subscribe(port, channel, work) when is_port(port),
    do: Python.begin(port, [:subscribe, Channel.address!(channel), work, @capacity - 1])

  defp subscribe(node, channel, work),
    do: :erpc.send_request(node, Subscriber, :run, [channel, work, @capacity - 1])

  defp seen(port) when is_port(port),
    do: port |> Python.answer() |> String.split() |> Enum.map(&String.to_integer/1)

  defp seen(request), do: :erpc.receive_response(request)

  defp burst(:elixir, channel, frames, work) do
    Enum.each(1..frames, &publish(channel, rem(&1, 256), work == :kernels, false))
    await(channel, &(&1.free == @capacity))
  end

  defp burst(port, channel, frames, work) do
    job = [:publish, Channel.address!(channel), work, frames]
    "published" = port |> Python.begin(job) |> Python.answer()
    await(channel, &(&1.free == @capacity))
  end

  defp checkpoint(channel) do
    publish(channel, 77, true, true)
    await(channel, &(&1.free == @capacity))
    Map.take(GpuMat.stats(), [:live_bytes, :cached_bytes, :freeing_bytes])
  end

  defp publish(channel, value, write?, checked?) do
    frame = Channel.loan!(channel)
    if write?, do: GpuMat.fill!(frame, value)
    Channel.publish!(channel, frame, %{"value" => value, "checked" => checked?})
  end

  defp await(channel, done?, deadline \\ System.monotonic_time(:second) + 10) do
    if System.monotonic_time(:second) > deadline, do: raise("a subscriber has failed")
    done?.(Channel.info!(channel)) or await(channel, done?, deadline)
  end
end

Bench.header("Channel of 1080p frames, ring of #{Run.capacity()}")
[writer, reader] = pythons = for _ <- 1..2, do: Python.start()
# Nine nodes share the machine, so each subscriber has few schedulers.
[node | _] = nodes = for _ <- 1..8, do: Bench.peer([subscriber], args: ~w(+S 2)).node
# CUDA starts in every process before anything is timed.
for result <- :erpc.multicall(nodes, GpuMat, :new, [:u8, {1}]),
    do: {:ok, {:ok, _}} = result

for port <- pythons, do: "ready" = Python.answer(port)
torch = Bench.pytorch("torch_queue.py", [Run.capacity()])
[idle, busy] = for name <- ~w(idle kernels), do: torch && Bench.median(torch[name])

[{_, one} | others] =
  pairs = [
    {"Elixir to Elixir", Run.rate(:elixir, [node], 20_000, :none)},
    {"Elixir to Python", Run.rate(:elixir, [reader], 20_000, :none)},
    {"Python to Elixir", Run.rate(writer, [node], 20_000, :none)},
    {"Python to Python", Run.rate(writer, [reader], 20_000, :none)}
  ]

eight = Run.rate(:elixir, nodes, 10_000, :none)
tensors = torch && Run.rate(writer, [reader], 3_000, :tensor)
kernels = Run.rate(:elixir, [node], 500, :kernels)
torch_kernels = torch && Run.rate(writer, [reader], 500, :kernels)

Bench.table(
  [
    ["Frames a second", "GpuMat", "torch.multiprocessing queue"],
    ["1 subscriber, no GPU work", one, idle]
  ] ++
    for({pair, rate} <- others, do: ["The same, #{pair}", rate, idle]) ++
    [
      ["The same, with a PyTorch tensor of each frame at both ends", tensors, idle],
      ["8 subscribing nodes, no GPU work", eight, nil],
      ["1 subscriber, both sides run kernels", kernels, busy],
      ["The same, PyTorch to PyTorch", torch_kernels, busy]
    ]
)

if torch,
  do: for({pair, rate} <- pairs, do: Bench.target("#{pair} / PyTorch", rate / idle, :>=, 12))

Bench.target("8 subscribers / 1", eight / one, :>=, 0.5)

# Hand-offs as a stream makes them: of frames whose size keeps changing, and with kernels at the ends.
# A GPU runs one process at a time, so the peer is two processes that use nothing but the driver.
#
#     mix run bench/streaming.exs
Code.require_file("support/bench.exs", __DIR__)

receiver =
  defmodule Receiver do
    @spec start(pid()) :: no_return()
    def start(sender), do: loop(sender, GpuMat.new!(:u8, {1080, 1920, 3}))

    @spec spin(pos_integer()) :: :ok
    def spin(us), do: spin_until(System.monotonic_time(:microsecond) + us)

    defp spin_until(time),
      do: if(System.monotonic_time(:microsecond) < time, do: spin_until(time), else: :ok)

    defp loop(sender, own) do
      receive(do: (message -> send(sender, handle(message, own))))
      loop(sender, own)
    end

    defp handle(:nothing, _own), do: :ok
    defp handle({:spin, us}, _own), do: spin(us)
    defp handle(:fill, own), do: with(:ok <- GpuMat.fill(own, 1), do: GpuMat.synchronize(own))
    defp handle({:shape, handle}, _own), do: GpuMat.with_open!(handle, & &1.shape)
    defp handle({:fill, handle}, _own), do: GpuMat.with_open!(handle, &GpuMat.fill(&1, 9))
  end

defmodule Streaming do
  @frames 2_000
  @turn 150

  @spec run(tuple()) :: :ok
  def run(receiver) do
    Bench.header("Streams of hand-offs, µs")
    pid = Node.spawn(Bench.peer([receiver]).node, Receiver, :start, [self()])
    :ok = Bench.exchange(pid, :nothing)
    sizes(pid)
    IO.puts("")
    if Bench.device() != :host, do: kernels(pid)
    :ok
  end

  defp sizes(pid) do
    :rand.seed(:exsss, 1)

    streams = [
      {"1080p throughout", fn _ -> {1080, 1920, 3} end},
      {"Growing from 240p to 1080p",
       &{240 + div(840 * &1, @frames), 426 + div(1494 * &1, @frames), 3}},
      {"Any size between those", fn _ -> {Enum.random(240..1080), Enum.random(426..1920), 3} end}
    ]

    runs = for _ <- 1..5, do: for({_, shape} <- streams, do: stream(pid, shape))
    [one | changing] = means = Enum.zip_with(runs, &Bench.median/1)
    rows = Enum.zip_with(streams, means, &[elem(&1, 0), &2])
    Bench.table([["#{@frames} new frames, from an empty cache", "Mean"] | rows])
    Bench.target("changing sizes / one size", Enum.max(changing) / one, :<=, 1.5)
  end

  defp stream(pid, shape) do
    shapes = Enum.map(1..@frames, shape)
    GpuMat.trim()

    send_frame = fn shape ->
      frame = GpuMat.new!(:u8, shape, zero: false)
      ^shape = Bench.exchange(pid, {:shape, GpuMat.share!(frame)})
      GpuMat.release!(frame)
    end

    Bench.time(fn -> Enum.each(shapes, send_frame) end) / @frames
  end

  defp kernels(pid) do
    frame = GpuMat.new!(:u8, {1080, 1920, 3})
    fill = fn -> :ok = GpuMat.fill(frame, 7) end
    finish = fn -> fill.() && GpuMat.synchronize!(frame) end

    [paused, one, own, shared] =
      for round_trip <- [
            fn -> Receiver.spin(@turn) && Bench.exchange(pid, {:spin, @turn}) end,
            fn -> finish.() && Bench.exchange(pid, :nothing) end,
            fn -> finish.() && Bench.exchange(pid, :fill) end,
            fn ->
              fill.() && Bench.exchange(pid, {:fill, GpuMat.share!(frame, access: :write)})
            end
          ],
          do: Bench.median(Bench.samples(1_000, round_trip))

    <<9, 9, 9>> = GpuMat.download!(GpuMat.slice(frame, [-1, -1]))
    bare = Bench.python("bare_turns.py", [])
    [bare_one, bare_both] = for name <- ~w(one both), do: Bench.median(bare[name])

    Bench.table([
      ["Round trip with a fill of 1080p", "GpuMat", "The driver alone, over a pipe"],
      ["The messages alone, if each side takes #{@turn} µs", paused - 2 * @turn, nil],
      ["Only the sender fills", one, bare_one],
      ["Both fill, each its own buffer", own, bare_both],
      ["Both fill the frame that is handed over", shared, nil]
    ])
  end
end

Streaming.run(receiver)

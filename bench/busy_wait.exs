# What `:busy_wait` gains and costs: a node uploads frames and hands them to another, with the
# setting on and off. Run it under a CPU quota too, such as that of `docker run --cpus 1`.
# A busy node also runs a process that never waits on each scheduler, and so does not poll.
#
#     mix run bench/busy_wait.exs
Code.require_file("support/bench.exs", __DIR__)

receiver =
  defmodule Receiver do
    @spec loop() :: no_return()
    def loop do
      receive do
        {from, handle} -> send(from, GpuMat.with_open!(handle, &GpuMat.download!/1))
      end

      loop()
    end
  end

defmodule BusyWait do
  @ms 300

  @spec run(tuple()) :: :ok
  def run(receiver) do
    Bench.header("Polling for results")

    if GpuMat.Runtime.Config.cpu_quota?(),
      do: IO.puts("The CPU quota is #{:erlang.system_info(:cpu_quota)} cores.\n")

    peer = Bench.peer([receiver]).node
    pid = Node.spawn(peer, Receiver, :loop, [])

    rows =
      for {load, workers} <- [idle: 0, busy: System.schedulers_online()],
          {name, bytes} <- [{"4 KiB", 4096}, {"4K frames", 2160 * 3840 * 3}] do
        job = hand_off(pid, :rand.bytes(bytes))
        job.()

        runs =
          for _ <- 1..5 do
            for ms <- [2, 0] do
              :erpc.multicall([node(), peer], Application, :put_env, [:gpu_mat, :busy_wait, ms])
              measure(job, workers, peer)
            end
          end

        [on, off] = Enum.zip_with(runs, &Enum.zip_with(&1, fn all -> Bench.median(all) end))
        ["#{name}, #{load} node" | Enum.concat(Enum.zip_with(on, off, &[&1, &2]))]
      end

    columns = ["Hand-offs a second", "Cores used", "Other work, millions a second"]
    Bench.table([["" | Enum.flat_map(columns, &["#{&1}: on", "off"])] | rows])
  end

  defp hand_off(pid, bytes) do
    last = binary_part(bytes, byte_size(bytes), -8)

    fn ->
      mat = GpuMat.upload!(bytes, :u8, {byte_size(bytes)})
      send(pid, {self(), GpuMat.share!(GpuMat.slice(mat, [-8..-1]))})
      ^last = receive(do: (answer -> answer))
      GpuMat.release!(mat)
    end
  end

  defp measure(job, workers, peer) do
    work = :counters.new(1, [:write_concurrency])
    others = for _ <- 1..workers//1, do: spawn(fn -> churn(work) end)
    cpu = fn -> Enum.sum(for it <- [node(), peer], do: cpu_ms(it)) end
    {before, deadline} = {cpu.(), GpuMat.Runtime.Deadline.new(@ms)}
    going? = fn _ -> GpuMat.Runtime.Deadline.left(deadline) > 0 end

    {us, done} =
      :timer.tc(fn -> Enum.count(Stream.take_while(Stream.repeatedly(job), going?)) end)

    figures = [
      (done + 1) * 1.0e6 / us,
      (cpu.() - before) * 1000 / us,
      :counters.get(work, 1) / us
    ]

    Enum.each(others, &Process.exit(&1, :kill))
    figures
  end

  defp churn(work) do
    :counters.add(work, 1, length(Enum.shuffle(1..100)))
    churn(work)
  end

  # User and system time, which the kernel counts in hundredths of a second.
  defp cpu_ms(node) do
    [_, fields] = String.split(:erpc.call(node, File, :read!, ["/proc/self/stat"]), ") ")

    10 *
      (fields
       |> String.split()
       |> Enum.slice(11, 2)
       |> Enum.map(&String.to_integer/1)
       |> Enum.sum())
  end
end

BusyWait.run(receiver)

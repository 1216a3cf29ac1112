# How soon a killed holder's leases return, whether cost grows with load, and whether the
# schedulers and file I/O stay responsive.
#
#     MIX_ENV=test mix run bench/robustness.exs
Code.require_file("support/bench.exs", __DIR__)

holder =
  defmodule Holder do
    @spec loop(pid(), list()) :: no_return()
    def loop(owner, held) do
      receive do
        {:keep, handle, count} ->
          mats = for _ <- 1..count, do: GpuMat.open!(handle)
          send(owner, :ack)
          loop(owner, mats)

        {:connect, handle, count} ->
          sockets = for _ <- 1..count, do: {:ok, _} = GpuMat.Test.RawPeer.open(handle)
          send(owner, :ack)
          loop(owner, sockets)

        handle ->
          send(owner, GpuMat.with_open!(handle, fn _ -> :ack end))
          loop(owner, held)
      end
    end
  end

defmodule Robustness do
  @spec deaths(tuple()) :: :ok
  def deaths(holder) do
    mat = GpuMat.new!(:u8, {1080, 1920, 3})

    times =
      for _ <- 1..8 do
        {peer, pid} = start(holder)
        exchange(pid, {:keep, GpuMat.share!(mat, opens: 100), 100})
        100 = GpuMat.stats().leases
        shell = Port.open({:spawn, "sh"}, [])
        Process.sleep(50)

        Bench.time(fn ->
          Port.command(shell, "kill -9 #{peer.os_pid}; exit\n") && await_no_leases()
        end) / 1000
      end

    Bench.table([
      ["kill -9 until its 100 leases are back", "ms"],
      ["median", Bench.median(times)],
      ["worst", Enum.max(times)]
    ])

    Bench.target("worst, ms", Enum.max(times), :<=, 100)
  end

  defp await_no_leases, do: GpuMat.stats().leases == 0 or await_no_leases()

  @spec flatness(tuple()) :: :ok
  def flatness(holder) do
    {peer, pid} = start(holder)
    [mat, other] = for _ <- 1..2, do: GpuMat.new!(:u8, {4096})

    hand_off = fn ->
      Bench.median(Bench.samples(10_000, fn -> exchange(pid, GpuMat.share!(mat)) end))
    end

    local = fn ->
      Bench.median(
        Bench.samples(10_000, fn -> GpuMat.release(GpuMat.open!(GpuMat.share!(mat))) end)
      )
    end

    hand_off.()
    empty = ["nothing else", hand_off.(), local.()]

    Enum.each(1..260_000, fn _ -> GpuMat.share!(other) end)
    exchange(pid, {:connect, GpuMat.share!(other, opens: 1_000), 1_000})
    %{handles: 260_000, leases: 1_000} = GpuMat.stats()
    full = ["260,000 handles and 1,000 peers", hand_off.(), local.()]
    GpuMat.revoke!(other)
    GpuMat.Runtime.LocalNode.stop(peer)

    IO.puts("")

    Bench.table([
      ["Median µs, with", "Hand-off", "Share, open and release on one node"],
      empty,
      full
    ])

    Bench.target("hand-off, full / empty", Enum.at(full, 1) / Enum.at(empty, 1), :<=, 1.25)
  end

  @spec schedulers() :: :ok
  def schedulers do
    data = :rand.bytes(1_048_576)

    ours = fn ->
      mat = GpuMat.upload!(data, :u8, {1024, 1024})
      copy = GpuMat.clone!(GpuMat.permute(mat, [1, 0]))
      GpuMat.copy!(GpuMat.permute(copy, [1, 0]), mat)
      true = GpuMat.download!(mat) == data
    end

    # The monitor counts wall time, so it also fires when the OS runs another thread instead.
    control = fn ->
      Enum.each(1..20, fn _ -> :erlang.crc32(binary_part(data, 0, 65_536)) && Process.sleep(1) end)
    end

    ours.()

    rows =
      for {name, work} <- [{"no GpuMat", control}, {"allocate, copy, drop", ours}],
          do: [name | under_load(work)]

    IO.puts("")

    Bench.table([
      [
        "1,000 processes, 10 rounds each",
        "Schedules over 1 ms",
        "Longest, ms",
        "File read p99, µs"
      ]
      | rows
    ])

    Bench.target("long schedules", Enum.at(List.last(rows), 1), :<=, 0)
  end

  defp under_load(work) do
    reader = Task.async(fn -> read_files([]) end)
    monitor = Task.async(fn -> long_schedules([]) end)
    :erlang.system_monitor(monitor.pid, long_schedule: 1)
    tasks = for _ <- 1..1_000, do: Task.async(fn -> Enum.each(1..10, fn _ -> work.() end) end)
    Task.await_many(tasks, :infinity)
    :erlang.system_monitor(:undefined)

    [reads, long] =
      Task.await_many(for task <- [reader, monitor], do: tap(task, &send(&1.pid, :stop)))

    workers = MapSet.new(tasks, & &1.pid)
    long = for {pid, ms} <- long, pid in workers, do: ms
    [length(long), Enum.max(long, fn -> nil end), Bench.p99(reads)]
  end

  defp read_files(times) do
    receive do
      :stop -> times
    after
      1 -> read_files([Bench.time(fn -> File.read!("mix.exs") end) | times])
    end
  end

  defp long_schedules(seen) do
    receive do
      {:monitor, pid, :long_schedule, info} -> long_schedules([{pid, info[:timeout]} | seen])
      :stop -> seen
    end
  end

  defp start(holder) do
    peer = Bench.peer([holder])
    Process.unlink(peer.control)
    {peer, Node.spawn(peer.node, Holder, :loop, [self(), []])}
  end

  defp exchange(pid, message) do
    send(pid, message)
    receive(do: (:ack -> :ok))
  end
end

Bench.header("Robustness")
Robustness.deaths(holder)
Robustness.flatness(holder)
Robustness.schedulers()

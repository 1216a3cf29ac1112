# A message with many mats: share, send, open, release and acknowledge, between two nodes.
# The 8 mats are of 1 KiB to 3 MiB, and the others of 4 KiB.
#
#     mix run bench/terms.exs
Code.require_file("support/bench.exs", __DIR__)

receiver =
  defmodule Receiver do
    @spec loop(pid()) :: no_return()
    def loop(sender) do
      receive do
        %GpuMat.Handle{} = handle ->
          GpuMat.release!(GpuMat.open!(handle))
          send(sender, :ack)

        {:check, handles} ->
          mats = GpuMat.open_all!(handles, timeout: 60_000)
          send(sender, Map.new(mats, fn {name, mat} -> {name, GpuMat.download!(mat)} end))
          GpuMat.release_all!(mats)

        {:bare, _handles} ->
          send(sender, :ack)

        handles ->
          GpuMat.release_all!(GpuMat.open_all!(handles))
          send(sender, :ack)
      end

      loop(sender)
    end
  end

defmodule Terms do
  # As in a transformer's input and cache: from a few token ids to a few megabytes.
  @sizes [1024, 1024, 4096, 65_536, 786_432, 786_432, 3_145_728, 3_145_728]
  @counts [100, 1_000, 10_000]

  @spec run(tuple()) :: :ok
  def run(receiver) do
    Bench.header("Round trip of a message with many mats, µs")
    torch = Bench.pytorch("torch_terms.py", @sizes)
    pid = Node.spawn(Bench.peer([receiver]).node, Receiver, :loop, [self()])
    eight = checked(pid, @sizes)
    single = eight["mat0"]
    stale = tap(GpuMat.share_all!(eight), &GpuMat.revoke_all!/1)

    # The cases take turns, so that a drift in the machine's speed reaches both alike.
    rounds =
      for _ <- 0..20 do
        {Bench.samples(300, fn -> Bench.exchange(pid, GpuMat.share!(single)) end),
         Bench.samples(300, fn -> Bench.exchange(pid, GpuMat.share_all!(eight)) end),
         Bench.samples(300, fn -> Bench.exchange(pid, {:bare, stale}) end)}
      end

    [one, many, bare] =
      for side <- 0..2, do: rounds |> tl() |> Enum.flat_map(&elem(&1, side)) |> Bench.median()

    long =
      for count <- @counts do
        term = checked(pid, List.duplicate(4096, count))
        times = Bench.samples(15, fn -> Bench.exchange(pid, GpuMat.share_all!(term)) end)
        GpuMat.release_all!(term)
        {count, Bench.median(times)}
      end

    theirs = torch && Bench.median(torch["warm"])

    Bench.table(
      [["What", "Warm median", "For each mat"], ["GpuMat, 1 mat", one, one]] ++
        [["GpuMat, 8 mats", many, many / 8], ["Their 8 handles alone, unopened", bare, bare / 8]] ++
        if(torch, do: [["torch.multiprocessing, 8 tensors", theirs, theirs / 8]], else: []) ++
        for({count, time} <- long, do: ["GpuMat, #{count} mats", time, time / count])
    )

    Bench.target("8 mats / 1 mat", many / one, :<=, 2)
    if torch, do: Bench.target("PyTorch / 8 mats", theirs / many, :>=, 10)
    [{_, fewest}, _, {_, most}] = long
    Bench.target("for each mat: 10,000 / 100", most / fewest / 100, :<=, 2)
  end

  # A map of mats, which the receiver has been seen to read correctly.
  defp checked(pid, sizes) do
    contents = for {size, n} <- Enum.with_index(sizes), do: {"mat#{n}", :rand.bytes(size)}

    term =
      Map.new(contents, fn {name, it} -> {name, GpuMat.upload!(it, :u8, {byte_size(it)})} end)

    true = Bench.exchange(pid, {:check, GpuMat.share_all!(term)}) == Map.new(contents)
    term
  end
end

Terms.run(receiver)

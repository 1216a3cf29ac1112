# Allocation, transfers to and from the host, and strided copies, beside PyTorch.
# Both downloads go to pages that are mapped already. The link's speed is PyTorch's with a pinned tensor.
# GpuMat first copies each byte to pinned memory, so its speed follows the free memory bandwidth.
#
#     mix run bench/memory.exs
Code.require_file("support/bench.exs", __DIR__)

defmodule Memory do
  @size 256 * 1024 ** 2

  @spec run() :: :ok
  def run do
    Bench.header("Memory")
    torch = Bench.pytorch("torch_transfer.py", [@size])
    allocation()
    transfers(torch)
    clones()
  end

  defp allocation do
    cycle = fn ->
      Enum.each(1..100, fn _ -> GpuMat.release(GpuMat.new!(:u8, {1080, 1920, 3}, zero: false)) end)
    end

    time = Bench.median(Bench.samples(1_000, cycle)) / 100
    Bench.table([["From the cache", "µs"], ["`new` and `release` of a 1080p frame", time]])
    Bench.target("warm new and release, µs", time, :<=, 5)
  end

  defp transfers(torch) do
    data = :binary.copy(:rand.bytes(4096), div(@size, 4096))
    true = GpuMat.download!(mat = GpuMat.upload!(data, :u8, {@size})) == data

    up =
      for _ <- 1..15, do: timed(fn -> GpuMat.upload!(data, :u8, {@size}) end, &GpuMat.release/1)

    down = for _ <- 1..15, do: timed(fn -> GpuMat.download!(mat) end, &(true = &1 == data))
    rate = &(@size / Bench.median(&1) / 1000)

    # The VM reuses a freed binary's pages, so the fair peer of a download is a reused tensor.
    rows = [
      ["upload", rate.(up), torch && rate.(torch["upload"]), torch && rate.(torch["link_up"])],
      [
        "download",
        rate.(down),
        torch && rate.(torch["reused"]),
        torch && rate.(torch["link_down"])
      ]
    ]

    fresh = ["download to a new tensor", nil, torch && rate.(torch["download"]), nil]

    IO.puts("")

    Bench.table(
      [
        ["256 MiB of pageable memory, GB/s", "GpuMat", "PyTorch", "The link, from pinned memory"]
        | rows
      ] ++ [fresh]
    )

    for [name, ours, theirs, link] <- rows, torch do
      Bench.target("#{name}, GpuMat / PyTorch", ours / theirs, :>=, 2)
      Bench.target("#{name}, GpuMat / the link", ours / link, :>=, 0.8)
    end
  end

  defp timed(make, finish) do
    {time, result} = :timer.tc(make)
    finish.(result)
    :erlang.garbage_collect()
    time
  end

  defp clones do
    rows =
      for {height, width} <- [
            {576, 768},
            {606, 517},
            {1080, 1920},
            {16_384, 7_680},
            {16_384, 7_681}
          ] do
        row = :rand.bytes(width * 3)
        data = :binary.copy(row, height)

        [dense, pitched] =
          for pitch <- [nil, (div(width * 3, 512) + 1) * 512],
              do: GpuMat.upload!(data, :u8, {height, width, 3}, pitch: pitch)

        true = GpuMat.download!(GpuMat.clone!(pitched)) == data

        samples =
          for _ <- 1..if(height > 2_000, do: 40, else: 1_000), do: {clone(dense), clone(pitched)}

        [dense, pitched] = samples |> Enum.unzip() |> Tuple.to_list() |> Enum.map(&Bench.median/1)
        ["#{height} x #{width} x 3", dense, pitched, dense / pitched]
      end

    IO.puts("")
    Bench.table([["clone and wait, µs", "Dense", "Pitched", "Pitched speed / dense"] | rows])
    for [name, _, _, ratio] <- rows, do: Bench.target("pitched / dense, #{name}", ratio, :>=, 0.8)
  end

  defp clone(mat), do: Bench.time(fn -> mat |> GpuMat.clone!() |> GpuMat.release!() end)
end

Memory.run()

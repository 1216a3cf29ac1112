# Preprocessing beside PyTorch, and a point cloud's transform beside a copy. Needs a GPU and NVRTC.
#
#     mix run bench/kernels.exs
Code.require_file("support/bench.exs", __DIR__)
alias GpuMat.{CudaKernel, Image, PointCloud}

Bench.header("Kernels, µs")
queued = 20

# The GPU's own time for each of many calls. They are queued behind a kernel that waits, so the
# time that the CPU takes to queue them does not count.
clock =
  CudaKernel.compile!(
    """
    __global__ void mark(unsigned long long *time, unsigned long long wait) {
      unsigned long long start;
      asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
      do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(*time)); while (*time - start < wait);
    }
    """,
    "mark"
  )

on_device = fn calls ->
  marks = GpuMat.new!(:u64, {2})
  mark = &CudaKernel.launch!(clock, [GpuMat.slice(marks, [&1]), &2], grid: 1, block: 1)

  Bench.median(
    for _ <- 1..5 do
      mark.(0, 30_000_000)
      Enum.each(calls, & &1.())
      mark.(1, 0)
      <<start::64-native, finish::64-native>> = GpuMat.download!(marks)
      (finish - start) / 1000 / length(calls)
    end
  )
end

# From the first of `count` calls until the work of all is done.
on_clock = fn count, call, result ->
  run = fn -> for(_ <- 1..count, do: call.()) && GpuMat.synchronize!(result) end
  Bench.median(tl(Bench.samples(16, run))) / count
end

[source, target] = for _ <- 1..2, do: GpuMat.new!(:u8, {256 * 1024 * 1024})

bytes_per_us =
  2 * 256 * 1024 * 1024 /
    on_device.(List.duplicate(fn -> GpuMat.copy!(source, target) end, queued))

IO.puts("A copy reads and writes #{round(bytes_per_us / 1000)} GB/s.\n")

frames = for _ <- 1..32, do: GpuMat.upload!(:rand.bytes(1080 * 1920 * 3), :u8, {1080, 1920, 3})
batch = GpuMat.new!(:f32, {32, 3, 640, 640})
floor = 32 * 3 * (1080 * 1920 + 640 * 640 * 4) / bytes_per_us
theirs = Bench.pytorch("torch_preprocess.py", [queued, 1]) || System.halt(1)

# Batches in which no size comes twice: views that lack some of a frame's rows and columns.
sizes =
  for run <- 0..15,
      do: for(n <- 0..31, do: {1080 - rem(run * 32 + n, 61), 1920 - rem(run * 32 + n, 67)})

unlike =
  for batch <- sizes,
      do:
        Enum.zip_with(frames, batch, fn frame, {h, w} ->
          GpuMat.slice(frame, [0..(h - 1), 0..(w - 1)])
        end)

rows =
  for filter <- [:linear, :pillow_bilinear] do
    opts = [size: {640, 640}, filter: filter, mean: 0.5, std: 0.25]
    run = &Image.preprocess!(&1, [into: batch] ++ opts)
    call = fn -> run.(frames) end

    check = fn pictures ->
      {expected, _} = Image.preprocess!(GpuMat.clone!(List.last(pictures), device: :host), opts)
      true = GpuMat.download!(GpuMat.slice(batch, [31..31])) == GpuMat.download!(expected)
    end

    [ours, ours_alone] = for count <- [queued, 1], do: on_clock.(count, call, batch)
    check.(frames)

    times =
      for pictures <- unlike,
          do: Bench.time(fn -> run.(pictures) && GpuMat.synchronize!(batch) end)

    check.(List.last(unlike))
    [peer, peer_alone, peer_unlike] = theirs["#{filter}"]
    kernel = on_device.(List.duplicate(call, queued))

    [
      filter,
      ours,
      peer,
      ours_alone,
      peer_alone,
      Bench.median(tl(times)),
      peer_unlike,
      kernel / floor
    ]
  end

Bench.table([
  [
    "32 x 1080p to 640 x 640 f32",
    "Queued",
    "PyTorch",
    "One call and a wait",
    "PyTorch",
    "The same, every size new",
    "PyTorch",
    "Kernels / memory floor of #{round(floor)}"
  ]
  | rows
])

for [filter, ours, peer, ours_alone, peer_alone, ours_unlike, peer_unlike, over_floor] <- rows do
  Bench.target("#{filter}, queued, PyTorch / GpuMat", peer / ours, :>=, 5)

  Bench.target(
    "#{filter}, one call and a wait, PyTorch / GpuMat",
    peer_alone / ours_alone,
    :>=,
    5.5
  )

  Bench.target("#{filter}, every size new, PyTorch / GpuMat", peer_unlike / ours_unlike, :>=, 5.5)
  Bench.target("#{filter}, kernels / memory floor", over_floor, :<=, 2)
end

# Eight in turn, so that none stays in the GPU's cache.
points =
  :binary.copy(
    <<1.0::float-32-native, 2.0::float-32-native, 3.0::float-32-native, "rgba">>,
    2208 * 1242
  )

clouds = for _ <- 1..8, do: GpuMat.upload!(points, :f32, {1242, 2208, 4})
others = Enum.map(clouds, &GpuMat.clone!/1)
swap = [[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0]]
PointCloud.transform!(hd(clouds), swap)
swapped = <<2.0::float-32-native, 1.0::float-32-native, 3.0::float-32-native, "rgba">>
true = GpuMat.download!(hd(clouds)) == :binary.copy(swapped, 2208 * 1242)

transforms = for _ <- 1..8, cloud <- clouds, do: fn -> PointCloud.transform!(cloud, swap) end
copies = for _ <- 1..8, {a, b} <- Enum.zip(clouds, others), do: fn -> GpuMat.copy!(a, b) end

rows =
  for {name, calls, result} <- [
        {"transform", transforms, hd(clouds)},
        {"copy", copies, hd(others)}
      ] do
    time = on_device.(calls)
    [name, time, 2 * byte_size(points) / time / 1000, on_clock.(1, hd(calls), result)]
  end

IO.puts("")
Bench.table([["2208 x 1242 x 4 cloud", "On the GPU", "GB/s", "One call and a wait"] | rows])

[[_, transform | _], [_, copy | _]] = rows
Bench.target("transform, share of the bandwidth of copying the cloud", copy / transform, :>=, 0.7)

Bench.target(
  "transform, share of a large copy's bandwidth",
  Enum.at(hd(rows), 2) * 1000 / bytes_per_us,
  :>=,
  0.7
)

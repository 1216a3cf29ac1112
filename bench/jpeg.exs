# Decodes crops of the photographs in a folder, beside torchvision.
#
#     mix run bench/jpeg.exs FOLDER
Code.require_file("support/bench.exs", __DIR__)
alias GpuMat.JPEG

[photos] = System.argv()
folder = Path.join(System.tmp_dir!(), "gpu_mat_bench_#{System.pid()}")
# Each set's folder, its name, and the target for a batch of it.
sets = [
  {"mixed", "Mixed", 1.3},
  {"baseline", "Mixed, none progressive", 1.3},
  {"606x517", "517 x 606", 1.4},
  {"1080x1920", "1920 x 1080", 1.4}
]

Bench.header("JPEG decoding, 64 different pictures in each set")

theirs =
  Bench.pytorch("torch_jpeg.py", [photos, folder | Enum.map(sets, &elem(&1, 0))]) ||
    System.halt(1)

rows =
  for {set, title, batch_target} <- sets do
    jpegs = Enum.map(Path.wildcard("#{folder}/#{set}/*.jpg"), &File.read!/1)
    pixels = Enum.sum(for jpeg <- jpegs, info = JPEG.info!(jpeg), do: info.height * info.width)

    for {mat, jpeg} <- jpegs |> JPEG.decode_batch!() |> Enum.zip(jpegs) |> Enum.take_every(9) do
      levels = &(&1 |> GpuMat.slice([0..-1//97]) |> GpuMat.download!() |> :binary.bin_to_list())

      gaps =
        Enum.zip_with(levels.(mat), levels.(JPEG.decode!(jpeg, device: :host)), &abs(&1 - &2))

      true = Enum.sum(gaps) < length(gaps)
    end

    one = &GpuMat.release!(JPEG.decode!(&1))
    batch = fn -> Enum.each(JPEG.decode_batch!(Enum.shuffle(jpegs)), &GpuMat.release!/1) end

    crowd = fn ->
      # Each process decodes ten pictures, and each picture is decoded ten times.
      shares =
        jpegs |> List.duplicate(10) |> Enum.concat() |> Enum.shuffle() |> Enum.chunk_every(10)

      tasks = for share <- shares, do: Task.async(fn -> Enum.each(share, one) end)
      Task.await_many(tasks, :infinity)
    end

    # Images a second. Each first run warms up.
    rate = fn [_ | times], images -> images * 1.0e6 / Bench.median(times) end
    alone = rate.(theirs["loop#{set}"], 64)
    :erlang.garbage_collect()

    rows = [
      {"batch of 64", rate.(Bench.samples(21, batch), 64), rate.(theirs["batch#{set}"], 64),
       batch_target},
      {"64 processes, one image a call", rate.(Bench.samples(6, crowd), 640), alone, 4},
      {"one at a time", rate.(Bench.samples(6, fn -> Enum.each(jpegs, one) end), 64), alone, 1}
    ]

    for {name, ours, peer, target} <- rows,
        do: {"#{title}, #{name}", ours, peer, target, pixels / 64.0e6}
  end

rows = Enum.concat(rows)

Bench.table([
  ["", "Images/s", "Mpx/s", "torchvision images/s", "Mpx/s"]
  | for({name, a, b, _, megapixels} <- rows, do: [name, a, a * megapixels, b, b * megapixels])
])

for {name, ours, peer, target, _} <- rows,
    do: Bench.target("#{name}, GpuMat / torchvision", ours / peer, :>=, target)

%{hardware: hardware, hybrid: hybrid} = JPEG.stats()
IO.puts("\nThe engines decoded #{hardware} pictures, and the hybrid back end #{hybrid}.")
File.rm_rf!(folder)

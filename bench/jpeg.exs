# Decodes crops of the photographs in a folder, beside torchvision.
#
#     mix run bench/jpeg.exs FOLDER
Code.require_file("support/bench.exs", __DIR__)
alias GpuMat.JPEG

[photos] = System.argv()
folder = Path.join(System.tmp_dir!(), "gpu_mat_bench_#{System.pid()}")
sizes = [{606, 517}, {1080, 1920}]
Bench.header("JPEG decoding, 64 different pictures of each size")

theirs =
  Bench.pytorch("torch_jpeg.py", [photos, folder | for({h, w} <- sizes, do: "#{h}x#{w}")]) ||
    System.halt(1)

rows =
  for {h, w} <- sizes, size = "#{h}x#{w}" do
    jpegs = Enum.map(Path.wildcard("#{folder}/#{size}/*.jpg"), &File.read!/1)

    for {mat, jpeg} <- jpegs |> JPEG.decode_batch!() |> Enum.zip(jpegs) |> Enum.take_every(9) do
      levels = &(&1 |> GpuMat.slice([0..-1//37]) |> GpuMat.download!() |> :binary.bin_to_list())

      gaps =
        Enum.zip_with(levels.(mat), levels.(JPEG.decode!(jpeg, device: :host)), &abs(&1 - &2))

      true = Enum.sum(gaps) < length(gaps)
    end

    one = &GpuMat.release!(JPEG.decode!(&1))
    batch = fn -> Enum.each(JPEG.decode_batch!(jpegs), &GpuMat.release!/1) end

    crowd = fn ->
      tasks = for jpeg <- jpegs, do: Task.async(fn -> for _ <- 1..10, do: one.(jpeg) end)
      Task.await_many(tasks, :infinity)
    end

    # Images a second. Each first run warms up.
    rate = fn [_ | times], images -> images * 1.0e6 / Bench.median(times) end
    alone = rate.(theirs["loop#{size}"], 64)
    :erlang.garbage_collect()

    rows = [
      {"batch of 64", rate.(Bench.samples(21, batch), 64), rate.(theirs["batch#{size}"], 64),
       1.15},
      {"64 processes, one image a call", rate.(Bench.samples(6, crowd), 640), alone, 4},
      {"one at a time", rate.(Bench.samples(6, fn -> Enum.each(jpegs, one) end), 64), alone, 1}
    ]

    for {name, ours, peer, target} <- rows,
        do: {"#{w} x #{h}, #{name}", ours, peer, target, h * w / 1.0e6}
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

# Decodes sets that are made from the photographs in a folder, beside torchvision.
#
#     mix run bench/jpeg.exs FOLDER
Code.require_file("support/bench.exs", __DIR__)
Code.require_file("support/sets.exs", __DIR__)
alias GpuMat.JPEG

Bench.header("JPEG decoding, 64 different pictures in each set")
# Pictures a second. Each first run warms up.
rate = fn [_ | times], pictures -> pictures * 1.0e6 / Bench.median(times) end

measure = fn %{files: jpegs} = set, theirs ->
  for {mat, jpeg} <- jpegs |> JPEG.decode_batch!() |> Enum.zip(jpegs) |> Enum.take_every(21),
      do: true = GpuMat.download!(mat) == GpuMat.download!(JPEG.decode!(jpeg, device: :host))

  :erlang.garbage_collect()
  pixels = Enum.sum(for jpeg <- jpegs, info = JPEG.info!(jpeg), do: info.height * info.width)
  one = &GpuMat.release!(JPEG.decode!(&1))
  batch = fn -> GpuMat.release_all!(JPEG.decode_batch!(Enum.shuffle(jpegs))) end

  # Each process decodes ten pictures, and each picture is decoded ten times.
  crowd = fn ->
    shares =
      jpegs |> List.duplicate(10) |> Enum.concat() |> Enum.shuffle() |> Enum.chunk_every(10)

    Task.await_many(for(it <- shares, do: Task.async(fn -> Enum.each(it, one) end)), :infinity)
  end

  Map.merge(set, %{
    bits: 8 * IO.iodata_length(jpegs) / pixels,
    batch: rate.(Bench.samples(21, batch), 64),
    their_batch: rate.(theirs["batch#{set.name}"], 64),
    lone: rate.(Bench.samples(4, fn -> Enum.each(jpegs, one) end), 64),
    their_lone: rate.(theirs["loop#{set.name}"], 64),
    crowd: rate.(Bench.samples(4, crowd), 640)
  })
end

rows =
  Bench.Sets.with_sets(hd(System.argv()), fn folder, sets ->
    theirs = Bench.pytorch("torch_jpeg.py", [folder]) || exit({:shutdown, 1})
    Enum.map(sets, &measure.(&1, theirs))
  end)

Bench.table([
  [
    "Pictures a second",
    "Bits a pixel",
    "A batch of 64",
    "torchvision",
    "One at a time",
    "torchvision",
    "From 64 processes"
  ]
  | for(
      it <- rows,
      do: [it.title, it.bits, it.batch, it.their_batch, it.lone, it.their_lone, it.crowd]
    )
])

for it <- rows do
  Bench.target("#{it.title}, a batch, GpuMat / torchvision", it.batch / it.their_batch, :>=, 3)
  lone = if it.name == :phone, do: 2, else: 1

  Bench.target(
    "#{it.title}, one at a time, GpuMat / torchvision",
    it.lone / it.their_lone,
    :>=,
    lone
  )
end

%{cuda: cuda, hybrid: hybrid} = JPEG.stats()
IO.puts("\nThe `:cuda` back end decoded #{cuda} pictures, and `:hybrid` #{hybrid}.")

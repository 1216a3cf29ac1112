# The whole job: JPEGs are decoded and preprocessed here, and a model in a Python process scores
# them. It runs with the pixels on the GPU throughout, and again by way of the CPU and a pipe.
#
#     pip install . numpy      # and torch and torchvision, for a GPU
#     mix run examples/classify.exs [picture.jpg ...]
alias GpuMat.{Image, JPEG}

made = fn level ->
  mat = GpuMat.new!(:u8, {720, 1280, 3})
  GpuMat.fill!(GpuMat.slice(mat, [level..500, (2 * level)..900]), level)
  JPEG.encode!(mat)
end

pictures =
  if System.argv() == [],
    do: Enum.map(8..255//8, made),
    else: Enum.map(System.argv(), &File.read!/1)

jpegs = pictures |> Stream.cycle() |> Enum.take(32)
%{device: device} = GpuMat.new!(:u8, {})
name = with {:cuda, n} <- device, do: "cuda:#{n}"
%{name: hardware} = Enum.find(GpuMat.devices(), &(&1.device == device))
IO.puts("Scoring 32 pictures\n#{hardware}, #{System.schedulers_online()} cores\n")

model =
  Port.open(
    {:spawn_executable, System.find_executable("python3")},
    [:binary, :exit_status, packet: 4, args: [Path.expand("classify.py", __DIR__), "#{name}"]]
  )

job = fn device, pack ->
  mats = JPEG.decode_batch!(jpegs, device: device)

  {batch, _placements} =
    Image.preprocess!(mats,
      size: {224, 224},
      fit: :crop,
      crop_fraction: 0.875,
      filter: :pillow_bilinear,
      mean: [0.485, 0.456, 0.406],
      std: [0.229, 0.224, 0.225]
    )

  Port.command(model, pack.(batch))
  Enum.each([batch | mats], &GpuMat.release!/1)

  receive do
    {^model, {:data, scores}} -> for <<score::float-32-native <- scores>>, do: score
    {^model, {:exit_status, status}} -> raise "the model exited with status #{status}"
  end
end

ways = [
  {"on #{name}, by handle", device, &["h", GpuMat.Handle.to_binary(GpuMat.share!(&1))]},
  {"on the CPU, by pipe", :host, &["b", GpuMat.download!(&1)]}
]

[direct, copied] =
  for {way, device, pack} <- ways do
    # The first runs load the model and the decoders.
    runs = Enum.drop(for(_ <- 1..9, do: :timer.tc(fn -> job.(device, pack) end)), 2)
    {microseconds, scores} = runs |> Enum.sort() |> Enum.at(3)
    IO.puts("- #{way}: #{Float.round(microseconds / 1000, 1)} ms for #{length(scores)} pictures")
    scores
  end

gap = Enum.max(Enum.zip_with(direct, copied, &abs(&1 - &2))) / Enum.max(Enum.map(copied, &abs/1))
IO.puts("- the scores differ by at most #{Float.round(100 * gap, 2)}% of the largest")

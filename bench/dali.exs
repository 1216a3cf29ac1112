# The whole job with a tuned model: 512 processes each send one JPEG at a time to a pool, and get
# ResNet-18's scores. The peer is NVIDIA DALI, if Python has it.
#
#     mix run bench/dali.exs FOLDER
for name <- ~w(bench load sets), do: Code.require_file("support/#{name}.exs", __DIR__)

defmodule DaliBench do
  alias Bench.Load
  alias GpuMat.{Image, Python}

  @callers 512
  @size 128
  @targets [small: 1.5, "1080p": 2, photos: 1.7, uploads: 3, dense: 2, phone: 2]
  @recipe Bench.tuned_recipe()

  @spec run(Path.t(), [map()]) :: :ok
  def run(folder, sets) do
    Bench.header("From JPEG to a tuned ResNet-18's scores, pictures a second")
    dali = Bench.pytorch("dali_job.py", [folder]) || exit({:shutdown, 1})
    prepare = fn [files] -> [elem(Image.preprocess!(files, @recipe), 0)] end
    script = Path.expand("pool_model.py", __DIR__)

    {:ok, _} =
      Python.start_link(
        name: Model,
        script: script,
        concurrency: 2,
        batch: [predict: [size: @size, prepare: prepare]]
      )

    alone = Python.call!(Model, :load, [@size], timeout: :infinity)
    start = start(hd(sets).files)

    rows =
      for set <- sets,
          do: {set, measure(set, dali), dali["#{set.name}"] && Enum.max(dali["#{set.name}"])}

    {set, whole, _} = Enum.find(rows, &(elem(&1, 0).name == :"1080p"))
    flawed = measure(set, dali, 0.01)

    Bench.table(
      [
        ["Pictures", "GpuMat", "DALI"]
        | for({set, ours, theirs} <- rows, do: [set.title, ours, theirs])
      ] ++
        [
          ["1080p, where 1 file in 100 is damaged", flawed, nil],
          ["The model alone", alone, alone]
        ]
    )

    Bench.table([["In a node that has just started CUDA", "ms"] | start])

    for {set, ours, theirs} <- rows,
        theirs,
        do: Bench.target("#{set.title}: GpuMat / DALI", ours / theirs, :>=, @targets[set.name])

    Bench.target("with damaged files / without", flawed / whole, :>=, 0.75)
    {calls, [first, warm]} = start |> Enum.map(&List.last/1) |> Enum.split(-2)
    Bench.target("the slowest first call, ms", Enum.max(calls), :<=, 200)
    Bench.target("the longest wait, first burst / warm", first / warm, :<=, 3)
  end

  # The kernels are machine code already, so the driver's cache plays no part.
  defp start([file | _] = files) do
    [picture, frame] = for shape <- [{375, 500, 3}, {720, 640}], do: GpuMat.new!(:u8, shape)
    ms = &(Bench.time(fn -> GpuMat.synchronize!(&1.()) end) / 1000)

    calls = [
      ["The first `decode`", ms.(fn -> Image.decode!(file) end)],
      ["The first `preprocess`", ms.(fn -> elem(Image.preprocess!(picture, @recipe), 0) end)],
      [
        "The first of YUV",
        ms.(fn -> elem(Image.preprocess!(frame, [yuv: [format: :nv12]] ++ @recipe), 0) end)
      ]
    ]

    scores(file)
    [first, _, warm] = for _ <- 1..3, do: burst(files)
    calls ++ [["The longest wait in the first burst", first], ["The same, in a warm burst", warm]]
  end

  defp burst(files) do
    waits = fn file -> Enum.max(Bench.samples(5, fn -> {:ok, _} = scores(file) end)) / 1000 end

    tasks =
      for file <- Enum.take(Stream.cycle(files), @callers), do: Task.async(fn -> waits.(file) end)

    Enum.max(Task.await_many(tasks, :infinity))
  end

  defp measure(%{name: name, files: [first | _] = files}, dali, damaged \\ 0) do
    input = &GpuMat.download!(elem(Image.preprocess!(&1, @recipe), 0))

    true =
      input.(first) ==
        input.(GpuMat.clone!(Image.decode!(first, device: :host), device: Bench.device()))

    if theirs = dali["#{name}_scores"],
      do: true = close?(floats(elem(scores(first), 1)), theirs, 0.05)

    known = List.to_tuple(for file <- files, do: {file, sample(elem(scores(file), 1))})

    Load.closed_loop(@callers, fn ->
      {file, expected} = elem(known, :rand.uniform(tuple_size(known)) - 1)

      if :rand.uniform() < damaged do
        {:error, %{reason: :invalid_image}} =
          scores(binary_part(file, 0, div(byte_size(file), 2)))

        :failed_as_meant
      else
        # Batches of other sizes use other kernels, which round differently.
        {:ok, bytes} = scores(file)
        {:ok, true = close?(sample(bytes), expected, 0.01)}
      end
    end)
  end

  defp scores(file) do
    with {:ok, scores} <- Python.call(Model, :predict, [[file]], timeout: 60_000),
         do: tap({:ok, GpuMat.download!(scores)}, fn _ -> GpuMat.release!(scores) end)
  end

  defp sample(<<first::binary-size(32), _::binary>>), do: floats(first)
  defp floats(bytes), do: for(<<score::float-16-native <- bytes>>, do: score)

  defp close?(ours, theirs, share) do
    gap = Enum.max(Enum.zip_with(ours, theirs, &abs(&1 - &2)))
    gap < share * Enum.max(Enum.map(theirs, &abs/1))
  end
end

Bench.Sets.with_sets(hd(System.argv()), &DaliBench.run/2)

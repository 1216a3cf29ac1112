# The whole job: 256 processes each send one JPEG at a time, and get ResNet-18's scores.
#
#     mix run bench/serving.exs FOLDER
Code.require_file("support/bench.exs", __DIR__)
Code.require_file("support/load.exs", __DIR__)

defmodule Serving do
  alias Bench.Load
  alias GpuMat.{Image, JPEG, Python}

  @callers 256
  @workers 2
  @sets [{"small", "500 x 375", 3.5}, {"1080p", "1920 x 1080", 1.8}, {"mixed", "Mixed", 2.5}]
  @recipe [
    size: {224, 224},
    fit: :crop,
    crop_fraction: 0.875,
    filter: :pillow_bilinear,
    mean: [0.485, 0.456, 0.406],
    std: [0.229, 0.224, 0.225]
  ]

  @spec run(Path.t()) :: :ok
  def run(photos) do
    Bench.header("From JPEG to ResNet-18's scores, pictures a second")
    folder = Path.join(System.tmp_dir!(), "gpu_mat_serving_#{System.pid()}")
    File.mkdir!(folder)
    peer = Bench.pytorch("torch_serving.py", [photos, folder]) || exit({:shutdown, 1})
    read = &Enum.map(Path.wildcard("#{folder}/#{&1}/*.jpg"), fn it -> File.read!(it) end)
    sets = Map.new(@sets, fn {name, _, _} -> {name, List.to_tuple(read.(name))} end)
    File.rm_rf!(folder)

    prepare = fn [files] -> [elem(Image.preprocess!(files, @recipe), 0)] end

    {:ok, _} =
      Python.start_link(
        name: Model,
        script: Path.expand("torch_serving.py", __DIR__),
        workers: @workers,
        batch: [predict: [size: 32, prepare: prepare]]
      )

    rates =
      for {name, _, _} <- @sets, into: %{} do
        check!(elem(sets[name], 0), peer["#{name}_scores"])
        job = fn -> classify(pick(sets[name])) end
        {name, Load.closed_loop(@callers, job)}
      end

    decoding =
      &Load.closed_loop(@callers, fn -> {:ok, GpuMat.release!(JPEG.decode!(pick(sets[&1])))} end)

    Bench.table([
      ["Pictures", "GpuMat", "All in Python", "GpuMat's decoding alone"]
      | for({name, title, _} <- @sets, do: [title, rates[name], hd(peer[name]), decoding.(name)])
    ])

    calm = Load.open_loop(0.7 * rates["small"], fn -> classify(pick(sets["small"])) end)

    Bench.table([
      ["Load", "Calls a second", "Median ms", "p99 ms"],
      ["70%, 500 x 375", calm.offered, Bench.median(calm.times), Bench.p99(calm.times)]
    ])

    for {name, title, bound} <- @sets,
        do: Bench.target("#{title}: GpuMat / Python", rates[name] / hd(peer[name]), :>=, bound)

    Bench.target(
      "70% load: p99 / median",
      Bench.p99(calm.times) / Bench.median(calm.times),
      :<=,
      3
    )
  end

  defp pick(set), do: elem(set, :rand.uniform(tuple_size(set)) - 1)

  defp classify(jpeg) do
    with {:ok, scores} <- Python.call(Model, :predict, [[jpeg]], timeout: 60_000) do
      tap({:ok, GpuMat.download!(scores)}, fn _ -> GpuMat.release!(scores) end)
    end
  end

  # The two sides decode and resize a little differently.
  defp check!(jpeg, expected) do
    {:ok, bytes} = classify(jpeg)
    scores = for <<score::float-32-native <- bytes>>, do: score
    gap = Enum.max(Enum.zip_with(scores, expected, &abs(&1 - &2)))
    true = gap < 0.03 * Enum.max(Enum.map(expected, &abs/1))
  end
end

Serving.run(hd(System.argv()))

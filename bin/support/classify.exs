# The Elixir half of bin/classify. Its argument is a file of paths, each ended by a zero: the user's
# working folder, the model's folder (empty for the default model), and the photos.
defmodule Classify do
  @moduledoc false
  alias GpuMat.{Image, Python}

  @batch_size 16
  @filters %{"bicubic" => :pillow_bicubic, "bilinear" => :pillow_bilinear, "nearest" => :nearest}

  @doc "Whether every photo was classified."
  @spec run([binary()]) :: boolean()
  def run([here, model | photos]) do
    case start(if model != "", do: Path.absname(model, here)) do
      {:ok, pool} ->
        # Two batches' worth, so that one is decoded while the model scores the other.
        options = [max_concurrency: 2 * @batch_size, timeout: :infinity]

        photos
        |> Task.async_stream(&{&1, classify(pool, Path.absname(&1, here))}, options)
        |> Enum.map(fn {:ok, {photo, result}} -> print(printable(photo), result) end)
        |> Enum.all?()

      error ->
        print("The model", error)
    end
  end

  defp start(folder) do
    batch = [top_five: [size: @batch_size, prepare: &prepare/1]]
    script = Path.expand("classify.py", __DIR__)

    with {:ok, pool} <- Python.start_link(script: script, init: folder, batch: batch),
         {:ok, config} <- Python.call(pool, :input_config, [], timeout: :infinity) do
      :persistent_term.put(__MODULE__, recipe(config))
      {:ok, pool}
    end
  end

  defp recipe(%{"input_size" => {_channels, height, width}} = config) do
    [
      size: {height, width},
      fit: :crop,
      crop_fraction: min(config["crop_pct"], 1),
      filter: Map.get(@filters, config["interpolation"], :pillow_bicubic),
      mean: Tuple.to_list(config["mean"]),
      std: Tuple.to_list(config["std"])
    ]
  end

  defp prepare([files]),
    do: [elem(Image.preprocess!(files, :persistent_term.get(__MODULE__)), 0)]

  defp classify(pool, path) do
    with {:ok, file} <- File.read(path),
         {:ok, [labels]} <- Python.call(pool, :top_five, [[file]], timeout: :infinity),
         do: {:ok, labels}
  end

  defp print(name, {:ok, labels}) do
    lines =
      for {label, probability} <- labels do
        percent = :erlang.float_to_binary(100 * probability, decimals: 1)
        "\n#{String.pad_leading(percent, 7)}%  #{label}"
      end

    IO.puts([name | lines])
    true
  end

  defp print(name, {:error, error}) do
    why =
      if is_atom(error),
        do: :file.format_error(error),
        else: String.replace_prefix(error.message, "row 0: ", "")

    IO.puts(:stderr, "#{name}: #{why}")
    false
  end

  defp printable(path),
    do: if(String.valid?(path), do: path, else: inspect(path, binaries: :as_strings))
end

# Logger writes to standard output, which is for the labels. Each failure is printed above.
Logger.configure(level: :none)
paths = System.argv() |> hd() |> File.read!() |> :binary.split(<<0>>, [:global]) |> Enum.drop(-1)
unless Classify.run(paths), do: exit({:shutdown, 1})

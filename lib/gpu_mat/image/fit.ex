defmodule GpuMat.Image.Fit do
  @moduledoc false
  # Computes a picture's size and position in the output, for each value of the option `:fit`.
  # A letterbox is rounded as Ultralytics rounds it, and a crop as torchvision's Resize and
  # CenterCrop or Hugging Face's processors do, because a model notices a shift of one pixel.

  alias GpuMat.Args.Options
  alias GpuMat.Image.Picture

  @type how :: :stretch | :letterbox | {:crop, number(), :even | :floor}
  @typedoc "The resized height and width, and the top and left edge."
  @type t :: {[pos_integer()], [integer()]}

  @spec options!(keyword()) :: how()
  def options!(opts) do
    case Options.get!(opts, :fit, :stretch, {:in, [:stretch, :letterbox, :crop]}) do
      :crop ->
        {:crop, fraction!(opts[:crop_fraction]),
         Options.get!(opts, :crop_rounding, :even, {:in, [:even, :floor]})}

      fit ->
        for key <- [:crop_fraction, :crop_rounding],
            opts[key] != nil,
            do: Options.malformed!("#{inspect(key)} only with fit: :crop", fit)

        fit
    end
  end

  defp fraction!(nil), do: 1
  defp fraction!(fraction) when fraction >= 0.001 and fraction <= 1, do: fraction
  defp fraction!(other), do: Options.malformed!(":crop_fraction to be from 0.001 to 1", other)

  @spec place(Picture.size(), Picture.size(), how()) :: t()
  def place(_picture, {height, width}, :stretch), do: {[height, width], [0, 0]}

  def place({h, w}, {height, width}, :letterbox) do
    scale = min(height / h, width / w)
    {rows, columns} = {max(round_to_even(h * scale), 1), max(round_to_even(w * scale), 1)}
    {[rows, columns], [div(height - rows, 2), div(width - columns, 2)]}
  end

  def place({h, w}, {height, width}, {:crop, fraction, rounding}) do
    # The small addend keeps a rounding error from turning 224 / 0.875 into 255.
    {high, wide} = {floor(height / fraction + 1.0e-6), floor(width / fraction + 1.0e-6)}

    [rows, columns] =
      if high * w >= wide * h, do: [high, div(high * w, h)], else: [div(wide * h, w), wide]

    {[rows, columns], [-half(rows - height, rounding), -half(columns - width, rounding)]}
  end

  defp half(excess, :even), do: round_to_even(excess / 2)
  defp half(excess, :floor), do: div(excess, 2)

  @doc "Edges, `{left, top, right, bottom}`, that enclose every pixel that any filter reads."
  @spec window(Picture.size(), Picture.size(), t()) :: tuple()
  def window({h, w}, {height, width}, {[rows, columns], [y, x]}) do
    {{top, bottom}, {left, right}} = {needed(h, rows, y, height), needed(w, columns, x, width)}
    {left, top, right, bottom}
  end

  defp needed(from, to, corner, frame) do
    reach = 2 * max(from / to, 1) + 1

    {max(floor(-corner * from / to - reach), 0),
     min(ceil((frame - corner) * from / to + reach), from)}
  end

  @spec placement(Picture.size(), t()) :: GpuMat.Image.placement()
  def placement({h, w}, {[rows, columns], [top, left]}),
    do: %{scale_x: columns / w, scale_y: rows / h, pad_x: left, pad_y: top}

  defp round_to_even(value),
    do: if(value - floor(value) == 0.5, do: 2 * round(value / 2), else: round(value))
end

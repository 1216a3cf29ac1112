defmodule GpuMat.Image.Fit do
  @moduledoc false
  # Computes a picture's size and position in the output, for each value of the option `:fit`.
  # A letterbox is rounded as Ultralytics rounds it, and a crop as torchvision's Resize and
  # CenterCrop do, because a model notices a shift of one pixel.

  alias GpuMat.Args.Options

  @type size :: {pos_integer(), pos_integer()}
  @type how :: :stretch | :letterbox | {:crop, number()}
  @typedoc "The resized height and width, and the top and left edge."
  @type t :: {[pos_integer()], [integer()]}

  @spec options!(keyword()) :: how()
  def options!(opts) do
    case {Options.get!(opts, :fit, :stretch, {:in, [:stretch, :letterbox, :crop]}),
          opts[:crop_fraction]} do
      {:crop, nil} ->
        {:crop, 1}

      {:crop, fraction} when fraction >= 0.001 and fraction <= 1 ->
        {:crop, fraction}

      {fit, nil} ->
        fit

      {_, other} ->
        Options.malformed!(":crop_fraction to be from 0.001 to 1, with fit: :crop", other)
    end
  end

  @spec place(size(), size(), how()) :: t()
  def place(_picture, {height, width}, :stretch), do: {[height, width], [0, 0]}

  def place({h, w}, {height, width}, :letterbox) do
    scale = min(height / h, width / w)
    [rows, columns] = for side <- [h, w], do: max(round_to_even(side * scale), 1)
    {[rows, columns], [div(height - rows, 2), div(width - columns, 2)]}
  end

  def place({h, w}, {height, width}, {:crop, fraction}) do
    # The small addend keeps a rounding error from turning 224 / 0.875 into 255.
    [high, wide] = for side <- [height, width], do: floor(side / fraction + 1.0e-6)

    [rows, columns] =
      if high * w >= wide * h, do: [high, div(high * w, h)], else: [div(wide * h, w), wide]

    {[rows, columns],
     [-round_to_even((rows - height) / 2), -round_to_even((columns - width) / 2)]}
  end

  @spec placement(GpuMat.t(), t()) :: GpuMat.Image.placement()
  def placement(%{shape: {h, w, _}}, {[rows, columns], [top, left]}),
    do: %{scale_x: columns / w, scale_y: rows / h, pad_x: left, pad_y: top}

  defp round_to_even(value),
    do: if(value - floor(value) == 0.5, do: 2 * round(value / 2), else: round(value))
end

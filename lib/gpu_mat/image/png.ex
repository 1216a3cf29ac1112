defmodule GpuMat.Image.PNG do
  @moduledoc false
  # Encodes a picture of any type and size as a small PNG for a person to look at. The picture is
  # scaled down on its device, and only the result is downloaded.

  alias GpuMat.{CudaStream, Native}
  alias GpuMat.Args.Options
  alias GpuMat.Diagnostics.Sample
  alias GpuMat.Image.{Picture, Preprocess}
  alias GpuMat.Memory.{Buffer, View}
  alias GpuMat.Native.{Call, Mat}
  alias GpuMat.Runtime.Result

  @spec encode(term(), keyword()) :: Result.t(binary())
  def encode(mat, opts) do
    Options.check!(opts, [:max_side, :range, :mode, :stream])
    %{shape: {h, w, c}} = picture = Picture.check!(Mat.well_formed!(mat), 1..4, :any)
    scale = min(Options.get!(opts, :max_side, 1024, {:range, 1..8192}) / max(h, w), 1)
    {height, width} = {max(round(h * scale), 1), max(round(w * scale), 1)}
    bgr? = Options.get!(opts, :mode, :rgb, {:in, [:rgb, :bgr]}) == :bgr and c >= 3
    channels = Enum.take(if(bgr?, do: [2, 1, 0, 3], else: [0, 1, 2, 3]), c)
    stream = Keyword.take(opts, [:stream])

    resizing = [
      size: {height, width},
      channels: channels,
      filter: :pillow_bilinear,
      type: :u8,
      layout: :nhwc
    ]

    shrink = fn levels ->
      with {:ok, small, _placements} <- Preprocess.preprocess(levels, resizing ++ stream),
           do: Buffer.using(small, &file(View.reshape(&1, {height, width, c}), stream))
    end

    with_levels(picture, range!(opts[:range]), stream, shrink)
  end

  defp file(picture, stream) do
    with {:ok, src} <- Mat.to_native(picture),
         do: Call.run(&Native.png_encode(&1, src, CudaStream.only_option!(stream)))
  end

  defp range!(nil), do: nil

  defp range!({low, high} = range) when is_number(low) and is_number(high) and low < high do
    Enum.each([low, high], &Options.cast!(&1, :number, :range))
    range
  end

  defp range!(other),
    do: Options.malformed!(":range to be {black, white}, in rising order", other)

  defp with_levels(%{type: {:u, 8}} = picture, nil, _stream, fun), do: fun.(picture)

  defp with_levels(picture, range, stream, fun) do
    with {:ok, range} <- if(range, do: {:ok, range}, else: Sample.range(picture, stream)),
         {:ok, levels} <- Buffer.convert(picture, :u8, factors(range || {0, 1}) ++ stream),
         do: Buffer.using(levels, fun)
  end

  # The scale and shift that map the range to 0..255. The bounds are halved before they are
  # subtracted, since the difference of two doubles may overflow.
  defp factors({low, high}) do
    half = high / 2 - low / 2
    scale = if half > 1.0e-300, do: 127.5 / half, else: 255 / max(abs(low), 1)
    [scale: scale, shift: -low * scale]
  end
end

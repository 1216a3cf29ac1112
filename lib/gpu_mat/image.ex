defmodule GpuMat.Image do
  @moduledoc """
  Turns pictures into a model's input, in one pass and on the device that has them.

  A picture is a `:u8` mat of `{height, width}` or `{height, width, channels}`, with 1 to 4
  channels, sides of at most 65,535 and any strides. A model is most accurate with the resize that
  it was trained with:

      # YOLO
      preprocess(pictures, size: {640, 640}, fit: :letterbox)

      # ResNet, as torchvision has it
      preprocess(pictures, size: {224, 224}, fit: :crop, crop_fraction: 0.875, filter: :pillow_bilinear,
                 mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225])
  """

  alias GpuMat.{CudaStream, Error, Native}
  alias GpuMat.Args.{Options, Placement, Type}
  alias GpuMat.Image.{Fit, Picture, PNG}
  alias GpuMat.Memory.{Buffer, Data}
  alias GpuMat.Native.{Call, Mat}

  @typedoc """
  Where a picture went: its `x` is `x * scale_x + pad_x` in the output, and likewise `y`. A crop's
  padding is negative.
  """
  @type placement :: %{scale_x: float(), scale_y: float(), pad_x: integer(), pad_y: integer()}

  @max_batch 1_024
  @resizing [:fit, :crop_fraction, :filter, :pad]
  @filters [:nearest, :linear, :pillow_bilinear, :pillow_bicubic]
  @types [u: 8, f: 16, bf: 16, f: 32]

  @doc """
  A batch of one picture, a list of up to 1,024 of any sizes, or an `{n, height, width, channels}`
  mat; and each picture's placement, to map boxes back.

  Each is resized to whole levels, and then a level becomes `(level * scale - mean) / std`.

    * `:size` - `{height, width}` of the output; required
    * `:fit` - `:stretch` (default); `:letterbox`, which pads; or `:crop`, which takes the centre
    * `:crop_fraction` - how much of the largest possible crop is taken; 1 by default
    * `:pad` - the level around a letterbox; 114 by default
    * `:filter` - OpenCV's `:linear` (default) or `:nearest`; or `:pillow_bilinear` or
      `:pillow_bicubic`, which antialias
    * `:channels` - the source channel of each output channel: `[2, 1, 0]` swaps RGB and BGR. By
      default all, in order. A grey picture gives its one channel to each
    * `:scale` - `1 / 255` by default, and 1 for `:u8`
    * `:mean`, `:std` - 0 and 1 by default. These two, `:scale` and `:pad` take a number, or a list
      with one for each output channel
    * `:type` - `:f32` (default), `:f16`, `:bf16` or `:u8`
    * `:layout` - `:nchw` (default) or `:nhwc`
    * `:into`, `:stream`, `:pitch`, `:memory`, `:label` - as for `GpuMat.new/3`

  ## Examples

      iex> picture = GpuMat.upload!(<<10, 20>>, :u8, {1, 2})
      iex> {:ok, batch, [placement]} = GpuMat.Image.preprocess(picture, size: {4, 4}, fit: :letterbox, type: :u8, pad: 0)
      iex> {batch.shape, placement}
      {{1, 1, 4, 4}, %{scale_x: 2.0, scale_y: 2.0, pad_x: 0, pad_y: 1}}
      iex> GpuMat.download!(batch)
      <<0, 0, 0, 0, 10, 12, 17, 20, 10, 12, 17, 20, 0, 0, 0, 0>>
  """
  @spec preprocess(GpuMat.t() | [GpuMat.t()], keyword()) ::
          {:ok, GpuMat.t(), [placement()]} | {:error, Error.t()}
  def preprocess(pictures, opts) do
    Options.check!(
      opts,
      [:size, :channels, :scale, :mean, :std, :type, :layout] ++
        @resizing ++ Placement.derived_options()
    )

    {pictures, {height, width} = size} = {pictures!(pictures), Picture.size!(opts[:size])}
    {type, channels} = {type!(opts), channels!(pictures, opts[:channels])}
    {n, c, fit} = {length(pictures), length(channels), Fit.options!(opts)}
    fits = for %{shape: {h, w, _}} <- pictures, do: Fit.place({h, w}, size, fit)

    {shape, axes} =
      case Options.get!(opts, :layout, :nchw, {:in, [:nchw, :nhwc]}) do
        :nchw -> {{n, c, height, width}, [0, 1, 2, 3]}
        :nhwc -> {{n, height, width, c}, [0, 3, 1, 2]}
      end

    with {:ok, batch} <-
           run(
             pictures,
             fits,
             {type, shape},
             &GpuMat.permute(&1, axes),
             recipe!(channels, type, opts),
             opts
           ),
         do: {:ok, batch, Enum.zip_with(pictures, fits, &Fit.placement/2)}
  end

  @doc """
  A picture of another `{height, width}`. Takes `:fit`, `:crop_fraction`, `:pad`, `:filter` and the
  options for a new mat, as `preprocess/2` does.

      iex> GpuMat.upload!(<<10, 20>>, :u8, {1, 2}) |> GpuMat.Image.resize!({1, 4}, filter: :nearest) |> GpuMat.download!()
      <<10, 10, 20, 20>>
  """
  @spec resize(GpuMat.t(), {pos_integer(), pos_integer()}, keyword()) :: GpuMat.result(GpuMat.t())
  def resize(mat, size, opts \\ []) do
    Options.check!(opts, @resizing ++ Placement.derived_options())

    {%{shape: {h, w, c}} = picture, {height, width}} =
      {Picture.check!(mat, 1..4), Picture.size!(size)}

    shape = mat.shape |> put_elem(0, height) |> put_elem(1, width)

    as_batch = fn dst ->
      %{strides: {row, column, channel}} = Picture.check!(dst, 1..4)
      %{dst | shape: {1, c, height, width}, strides: {0, channel, row, column}}
    end

    recipe = recipe!(channels!([picture], nil), {:u, 8}, opts)

    run(
      [picture],
      [Fit.place({h, w}, size, Fit.options!(opts))],
      {:u8, shape},
      as_batch,
      recipe,
      opts
    )
  end

  @doc """
  A PNG to look at, as with `Kino.Image.new(png, :png)` in Livebook. The picture may have any type.
  It is scaled down on its device, so a large one costs little more than a small one. Two channels
  are grey and alpha, and four are RGBA; `GpuMat.permute/2` makes a picture of planes.

    * `:max_side` - the most pixels across or down, up to 8,192; 1,024 by default
    * `:range` - `{black, white}`. By default `{0, 255}` for `:u8`, and otherwise the least and
      greatest finite value on a grid of up to 128 by 128 pixels. NaN is black
    * `:mode` - the order of the colours: `:rgb` (default) or `:bgr`
    * `:stream`

  ## Examples

      iex> {:ok, png} = GpuMat.Image.to_png(GpuMat.new!(:f32, {1080, 1920}), max_side: 320)
      iex> <<_::binary-12, "IHDR", width::32, height::32, _::binary>> = png
      iex> {height, width}
      {180, 320}
  """
  @spec to_png(GpuMat.t(), keyword()) :: GpuMat.result(binary())
  defdelegate to_png(mat, opts \\ []), to: PNG, as: :encode

  defp run(pictures, fits, output, as_nchw, recipe, opts) do
    {natives, stream} = {Enum.map(pictures, &Mat.to_native/1), CudaStream.option!(opts)}

    with nil <- List.keyfind(natives, :error, 0), {:ok, device} <- Mat.device(hd(pictures)) do
      sources =
        Enum.zip_with(natives, fits, fn {:ok, mat}, {resized, corner} ->
          {mat, resized, corner}
        end)

      Buffer.produce(output, device, opts, fn dst ->
        Data.change(as_nchw.(dst), &Native.preprocess(&1, sources, &2, recipe, stream))
      end)
    end
  end

  defp pictures!(%GpuMat{shape: {n, _, _, _}} = batch) when n in 1..@max_batch,
    do: pictures!(Picture.unstack(batch))

  defp pictures!(%GpuMat{shape: shape} = mat) when tuple_size(shape) != 4, do: pictures!([mat])

  defp pictures!(list) when length(list) in 1..@max_batch,
    do: Enum.map(list, &Picture.check!(&1, 1..4))

  defp pictures!(other), do: Options.malformed!("1 to #{@max_batch} pictures", other)

  defp type!(opts),
    do:
      opts |> Keyword.get(:type, :f32) |> Type.normalize!() |> Options.cast!({:in, @types}, :type)

  defp channels!(pictures, wanted) do
    counts = for %{shape: {_, _, count}} when count > 1 <- pictures, uniq: true, do: count
    fewest = Enum.min(counts, fn -> 4 end)

    case {wanted, counts} do
      {nil, []} ->
        [0]

      {nil, [count]} ->
        Enum.to_list(0..(count - 1))

      {nil, _} ->
        raise ArgumentError,
              "the pictures have #{Enum.join(counts, " and ")} channels: choose with :channels"

      _ when length(wanted) in 1..4 ->
        Enum.map(wanted, &Options.cast!(&1, {:range, 0..(fewest - 1)}, :channels))

      _ ->
        Options.malformed!(":channels to be a list of 1 to 4 indices", wanted)
    end
  end

  defp recipe!(channels, type, opts) do
    each = &each!(Keyword.get(opts, &1, &2), &1, &3, length(channels))

    {scale, mean, std} =
      {each.(:scale, if(type == {:u, 8}, do: 1, else: 1 / 255), :float), each.(:mean, 0, :float),
       each.(:std, 1, :float)}

    if Enum.any?(std, &(abs(&1) < 1.0e-30)), do: Options.malformed!(":std not to be zero", std)
    four = &Enum.take(&1 ++ [&2, &2, &2], 4)
    over_std = &four.(Enum.zip_with(&1, std, fn value, std -> value / std end), 0.0)

    {Options.get!(opts, :filter, :linear, {:in, @filters}), four.(channels, 0),
     four.(each.(:pad, 114, {:range, 0..255}), 0), over_std.(scale),
     over_std.(Enum.map(mean, &(-&1)))}
  end

  defp each!(values, name, kind, count) when length(values) == count,
    do: Enum.map(values, &Options.cast!(&1, kind, name))

  defp each!(value, name, kind, count) when is_number(value),
    do: each!(List.duplicate(value, count), name, kind, count)

  defp each!(other, name, _kind, count),
    do: Options.malformed!("#{inspect(name)} to be a number or a list of #{count}", other)

  @doc "Like `preprocess/2`, but returns `{batch, placements}` or raises."
  @spec preprocess!(GpuMat.t() | [GpuMat.t()], keyword()) :: {GpuMat.t(), [placement()]}
  def preprocess!(pictures, opts), do: Call.unwrap!(preprocess(pictures, opts))

  @doc "Like `resize/3`, but raises."
  @spec resize!(GpuMat.t(), {pos_integer(), pos_integer()}, keyword()) :: GpuMat.t()
  def resize!(mat, size, opts \\ []), do: Call.unwrap!(resize(mat, size, opts))

  @doc "Like `to_png/2`, but raises."
  @spec to_png!(GpuMat.t(), keyword()) :: binary()
  def to_png!(mat, opts \\ []), do: Call.unwrap!(to_png(mat, opts))
end

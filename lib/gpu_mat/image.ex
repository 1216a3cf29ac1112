defmodule GpuMat.Image do
  @moduledoc """
  Decodes picture files, and turns pictures into a model's input in one pass, on the device that
  has them.

  A picture is a `:u8` mat of `{height, width}` or `{height, width, channels}`, with 1 to 4
  channels, sides of at most 65,535 and any strides. A model is most accurate with the resize that
  it was trained with, and the manual has [recipes for common models](images.md#recipes):

      # YOLO
      preprocess(pictures, size: {640, 640}, fit: :letterbox)

      # ResNet-50, with torchvision's default weights
      preprocess(pictures, size: {224, 224}, fit: :crop, crop_fraction: 224 / 232, filter: :pillow_bilinear,
                 mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225])
  """

  alias GpuMat.Error
  alias GpuMat.Image.{Decode, PNG, Preprocess}
  alias GpuMat.Native.Call

  @typedoc """
  Where a picture went: its `x` is `x * scale_x + pad_x` in the output, and likewise `y`. A crop's
  padding is negative.
  """
  @type placement :: %{scale_x: float(), scale_y: float(), pad_x: integer(), pad_y: integer()}

  @doc """
  A `{height, width, channels}` mat of `:u8` from a JPEG, PNG, WebP, GIF or BMP file, which is
  recognised by its content. Takes the options of `GpuMat.JPEG.decode/2`, and gives its errors.
  Other formats give `:invalid_image`.

  The picture is what Pillow's `exif_transpose` and `convert("RGB")` give: alpha is dropped, and an
  animation gives its first frame. The manual lists [the exceptions](images.md#other-formats). Only
  JPEGs are decoded on a GPU; the others are decoded on the CPU and uploaded.

      iex> png = GpuMat.Image.to_png!(GpuMat.upload!(<<10, 20>>, :u8, {1, 2}))
      iex> {:ok, picture} = GpuMat.Image.decode(png)
      iex> GpuMat.to_list!(picture)
      [[[10, 10, 10], [20, 20, 20]]]
  """
  @spec decode(iodata(), keyword()) :: GpuMat.result(GpuMat.t())
  defdelegate decode(file, opts \\ []), to: Decode

  @doc """
  A result for each file, in order: one bad file does not fail the others. Takes the options of
  `decode/2`; `:into` is a list of mats, or one `{n, height, width, channels}` mat.

      iex> picture = GpuMat.new!(:u8, {8, 8, 3})
      iex> files = [GpuMat.Image.to_png!(picture), "%PDF-1.7", GpuMat.JPEG.encode!(picture)]
      iex> [{:ok, _}, {:error, error}, {:ok, _}] = GpuMat.Image.decode_batch(files)
      iex> error.message
      "this is a PDF file, not a JPEG, PNG, WebP, GIF or BMP"
  """
  @spec decode_batch([iodata()], keyword()) :: [GpuMat.result(GpuMat.t())]
  defdelegate decode_batch(files, opts \\ []), to: Decode

  @doc """
  A batch of one picture, a list of up to 1,024 of any sizes, or an `{n, height, width, channels}`
  mat; and each picture's placement, to map boxes back.

  Each is resized to whole levels, and then a level becomes `(level * scale - mean) / std`.

    * `:size` - `{height, width}` of the output; required
    * `:fit` - `:stretch` (default); `:letterbox`, which pads; or `:crop`, which takes the centre
    * `:crop_fraction` - how much of the largest possible crop is taken; 1 by default
    * `:crop_rounding` - how half of an odd margin is rounded: to `:even` (default) as torchvision
      does, or by `:floor` as Hugging Face's processors do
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
  defdelegate preprocess(pictures, opts), to: Preprocess

  @doc """
  A picture of another `{height, width}`. Takes `:fit`, `:crop_fraction`, `:crop_rounding`, `:pad`,
  `:filter` and the options for a new mat, as `preprocess/2` does.

  The picture may also be `:u16` or `:f32`, as masks and depth are. The result has its type, and
  `:pad` is then 0 by default.

      iex> GpuMat.upload!(<<10, 20>>, :u8, {1, 2}) |> GpuMat.Image.resize!({1, 4}, filter: :nearest) |> GpuMat.download!()
      <<10, 10, 20, 20>>
      iex> GpuMat.from_list!([[1.0, 2.0]], :f32) |> GpuMat.Image.resize!({1, 4}) |> GpuMat.to_list!()
      [[1.0, 1.25, 1.75, 2.0]]
  """
  @spec resize(GpuMat.t(), {pos_integer(), pos_integer()}, keyword()) :: GpuMat.result(GpuMat.t())
  defdelegate resize(mat, size, opts \\ []), to: Preprocess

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

  @doc "Like `decode/2`, but raises."
  @spec decode!(iodata(), keyword()) :: GpuMat.t()
  def decode!(file, opts \\ []), do: Call.unwrap!(decode(file, opts))

  @doc "Like `decode_batch/2`, but returns the mats or raises the first error."
  @spec decode_batch!([iodata()], keyword()) :: [GpuMat.t()]
  def decode_batch!(files, opts \\ []), do: Enum.map(decode_batch(files, opts), &Call.unwrap!/1)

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

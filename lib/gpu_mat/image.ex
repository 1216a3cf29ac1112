defmodule GpuMat.Image do
  @moduledoc """
  Decodes picture files, turns pictures and YUV frames into a model's input in one pass, and crops
  and draws a detector's boxes. The work is done on the device that has the picture.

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
  alias GpuMat.Image.{Boxes, Decode, PNG, Preprocess}
  alias GpuMat.Runtime.Result

  @typedoc """
  Where a picture went: its `x` is `x * scale_x + pad_x` in the output, and likewise `y`. A crop's
  padding is negative. The padding is in whole pixels, except from `crops/3`, which also adds `box`.
  """
  @type placement :: %{
          :scale_x => float(),
          :scale_y => float(),
          :pad_x => number(),
          :pad_y => number(),
          optional(:box) => {integer(), integer(), integer(), integer()} | nil
        }

  @type info :: %{
          format: :jpeg | :png | :webp | :gif | :bmp | :tiff,
          height: pos_integer(),
          width: pos_integer(),
          orientation: 1..8
        }

  @typedoc "A picture, or an encoded file."
  @type source :: GpuMat.t() | binary()

  @type coordinate :: number() | :nan | :infinity | :neg_infinity

  @typedoc """
  Two opposite corners, `{x1, y1, x2, y2}`, as a tuple or a list. They lie between pixels, so
  `{0, 0, width, height}` is a whole picture.
  """
  @type box :: {coordinate(), coordinate(), coordinate(), coordinate()} | [coordinate()]

  @typedoc "A list of boxes, or an `{n, 4}` mat of any real type and on any device."
  @type boxes :: [box()] | GpuMat.t()

  @doc """
  A `{height, width, channels}` mat of `:u8` from a JPEG, PNG, WebP, GIF, BMP or TIFF file, which is
  recognised by its content. Other formats give `:invalid_image`, and so does a file that lacks a
  part of its picture. Other damage to a JPEG gives a spoilt picture, since a JPEG has no checksum.

  The picture is what Pillow's `exif_transpose` and `convert("RGB")` give: alpha is dropped, and an
  animation gives its first frame. The manual lists [the details](decoding.md#other-formats). Only
  JPEGs are decoded on a GPU; the others are decoded on the CPU and uploaded.

  The node's queue holds 65,536 pictures, and a call past that gets `:limit` at once. A picture gets
  its memory when its turn comes, and is dropped if its caller has exited by then.

    * `:mode` - `:rgb` (default), `:bgr`, or `:gray`, which has one channel
    * `:orient` - `false` ignores the EXIF orientation
    * `:max_pixels` - a header that declares more gives `:limit`; 100,000,000 by default
    * `:backend` - the only one of `GpuMat.JPEG`'s to try; it gives `:unavailable` for what it refuses
    * `:into` - a mat to fill. A picture of another shape gives `:out_of_bounds`
    * `:device`, `:pitch`, `:memory`, `:label`, `:stream` - as for `GpuMat.new/3`. A pitch costs a
      copy on the device

  ## Examples

      iex> png = GpuMat.Image.to_png!(GpuMat.upload!(<<10, 20>>, :u8, {1, 2}))
      iex> {:ok, picture} = GpuMat.Image.decode(png)
      iex> GpuMat.to_list!(picture)
      [[[10, 10, 10], [20, 20, 20]]]
  """
  @spec decode(iodata(), keyword()) :: GpuMat.result(GpuMat.t())
  def decode(file, opts \\ []), do: Decode.one(file, opts, :any)

  @doc """
  A result for each file, in order: one bad file does not fail the others. Takes the options of
  `decode/2`; `:into` is a list of mats, or one `{n, height, width, channels}` mat.

      iex> picture = GpuMat.new!(:u8, {8, 8, 3})
      iex> files = [GpuMat.Image.to_png!(picture), "%PDF-1.7", GpuMat.JPEG.encode!(picture)]
      iex> [{:ok, _}, {:error, error}, {:ok, _}] = GpuMat.Image.decode_batch(files)
      iex> error.message
      "this is a PDF file, not a JPEG, PNG, WebP, GIF, BMP or TIFF"
  """
  @spec decode_batch([iodata()], keyword()) :: [GpuMat.result(GpuMat.t())]
  def decode_batch(files, opts \\ []), do: Decode.batch(files, opts, :any)

  @doc """
  A file's format and size, from its header alone. `height` and `width` are those of the upright
  picture, which `decode/2` gives. A file that is damaged further on passes here.

      iex> GpuMat.Image.info(GpuMat.Image.to_png!(GpuMat.new!(:u8, {48, 64, 3})))
      {:ok, %{format: :png, height: 48, width: 64, orientation: 1}}
  """
  @spec info(iodata()) :: GpuMat.result(info())
  def info(file),
    do: with({:ok, info} <- Decode.info(file, :any), do: {:ok, Map.delete(info, :jpeg)})

  @doc """
  A batch of one picture, a list of up to 1,024 of any sizes, or an `{n, height, width, channels}`
  mat; and each picture's placement, for `unmap/2`. An empty list gives a batch with no rows, on
  the default device.

  A binary in the place of a picture is an encoded file, and gives what its `decode/2` would. A bad
  one is an error whose `row` is its place in the list.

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
    * `:yuv` - the pictures are YUV frames, with these options of `from_yuv/2`, or with a list of
      options for each. The result is what their RGB pictures would give, but those are never made
    * `:orient`, `:max_pixels`, `:backend` - for files, as for `decode/2`
    * `:device` - where files are decoded. By default that is where `:into` or the other pictures are
    * `:into`, `:stream`, `:pitch`, `:memory`, `:label` - as for `GpuMat.new/3`

  ## Examples

      iex> picture = GpuMat.upload!(<<10, 20>>, :u8, {1, 2})
      iex> {:ok, batch, [placement]} = GpuMat.Image.preprocess(picture, size: {4, 4}, fit: :letterbox, type: :u8, pad: 0)
      iex> {batch.shape, placement}
      {{1, 1, 4, 4}, %{scale_x: 2.0, scale_y: 2.0, pad_x: 0, pad_y: 1}}
      iex> GpuMat.download!(batch)
      <<0, 0, 0, 0, 10, 12, 17, 20, 10, 12, 17, 20, 0, 0, 0, 0>>
  """
  @spec preprocess(source() | [source()], keyword()) ::
          {:ok, GpuMat.t(), [placement()]} | {:error, Error.t()}
  defdelegate preprocess(pictures, opts), to: Preprocess

  @doc """
  An upright RGB picture from a YUV frame, which is a mat with any strides. `GpuMat.Video` gives these
  options with each frame. HDR is not tone-mapped.

    * `:format` - required. `:nv12`, `:i420` and `:p010` are `{height * 3 / 2, width}`, `:i444` is
      `{height * 3, width}`, and `:yuyv` is `{height, width, 2}`. `:p010` is `:u16`, and the others `:u8`
    * `:matrix` - `:bt601`, `:bt709` or `:bt2020`. The default, `:auto`, chooses as players do: BT.709
      for a picture that is over 576 high or at least 1,280 wide, and BT.601 for a smaller one
    * `:range` - `:limited` (default) or `:full`
    * `:size` - the `{height, width}` of the picture at the top left of a padded frame
    * `:rotation` - the degrees by which it is turned clockwise: 0 (default), 90, 180 or 270
    * `:mirror` - `true` swaps its left and right before that
    * `:mode` - the order of the colours: `:rgb` (default) or `:bgr`
    * `:into`, `:stream`, `:pitch`, `:memory`, `:label` - as for `GpuMat.new/3`

  The manual covers [odd sizes and padded frames](video.md#yuv-frames).

      iex> frame = GpuMat.from_list!([[16, 235], [126, 126], [128, 128]], :u8)
      iex> {:ok, picture} = GpuMat.Image.from_yuv(frame, format: :nv12)
      iex> GpuMat.to_list!(picture)
      [[[0, 0, 0], [255, 255, 255]], [[128, 128, 128], [128, 128, 128]]]
  """
  @spec from_yuv(GpuMat.t(), keyword()) :: GpuMat.result(GpuMat.t())
  defdelegate from_yuv(frame, opts), to: Preprocess

  @doc """
  A batch with a row for each of up to 1,024 boxes of one picture, and each row's placement. Takes
  the options of `preprocess/2`, `:yuv` included.

  A box is clamped to the picture and widened to whole pixels, and its corners may be in any order.
  Its placement has those pixels' edges as `box`. A box that has a NaN, or no area inside the picture,
  gives a row of `:pad` and `box: nil`. So the rows always match the boxes.

      iex> picture = GpuMat.upload!(<<10, 20, 30, 40>>, :u8, {1, 4})
      iex> boxes = [{-3, 0, 1.6, 1}, {9, 9, 2, 0}, {:nan, 0, 1, 1}]
      iex> {:ok, batch, placements} = GpuMat.Image.crops(picture, boxes, size: {1, 2}, type: :u8, pad: 0)
      iex> {GpuMat.download!(batch), Enum.map(placements, & &1.box)}
      {<<10, 20, 30, 40, 0, 0>>, [{0, 0, 2, 1}, {2, 0, 4, 1}, nil]}
  """
  @spec crops(GpuMat.t(), boxes(), keyword()) ::
          {:ok, GpuMat.t(), [placement()]} | {:error, Error.t()}
  defdelegate crops(picture, boxes, opts), to: Preprocess

  @doc """
  Up to 65,536 boxes of a model's input, as tuples in the coordinates of the picture that has this
  placement. None is dropped, clamped or reordered, and what is not finite stays so.

  A mat of boxes is read as by `GpuMat.to_list!/2`, which raises if it cannot be read.

      iex> {_batch, [placement]} = GpuMat.Image.preprocess!(GpuMat.new!(:u8, {72, 128}), size: {64, 64}, fit: :letterbox)
      iex> GpuMat.Image.unmap([[0, 14, 32, 32.5]], placement)
      [{0.0, 0.0, 64.0, 37.0}]
  """
  @spec unmap(boxes(), placement()) :: [box()]
  defdelegate unmap(boxes, placement), to: Boxes

  @doc """
  Draws the outlines of up to 65,536 boxes on a picture, in place. Boxes are clamped as for
  `crops/3`, and the empty ones are left out.

    * `:color` - a tuple with a level for each channel, or one level for all. Three levels leave a
      fourth channel alone. Red by default, or white with fewer than three channels
    * `:thickness` - in pixels, inwards from the box's edges; 2 by default
    * `:stream`

  ## Examples

      iex> picture = GpuMat.new!(:u8, {3, 5})
      iex> :ok = GpuMat.Image.draw_boxes(picture, [{1.5, -2, 4, 9}], color: 7, thickness: 1)
      iex> GpuMat.to_list!(picture)
      [[0, 7, 7, 7, 0], [0, 7, 0, 7, 0], [0, 7, 7, 7, 0]]
  """
  @spec draw_boxes(GpuMat.t(), boxes(), keyword()) :: GpuMat.status()
  defdelegate draw_boxes(picture, boxes, opts \\ []), to: Boxes, as: :draw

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
  def decode!(file, opts \\ []), do: Result.unwrap!(decode(file, opts))

  @doc "Like `decode_batch/2`, but returns the mats or raises the first error."
  @spec decode_batch!([iodata()], keyword()) :: [GpuMat.t()]
  def decode_batch!(files, opts \\ []), do: Enum.map(decode_batch(files, opts), &Result.unwrap!/1)

  @doc "Like `info/1`, but raises."
  @spec info!(iodata()) :: info()
  def info!(file), do: Result.unwrap!(info(file))

  @doc "Like `preprocess/2`, but returns `{batch, placements}` or raises."
  @spec preprocess!(source() | [source()], keyword()) :: {GpuMat.t(), [placement()]}
  def preprocess!(pictures, opts), do: Result.unwrap!(preprocess(pictures, opts))

  @doc "Like `from_yuv/2`, but raises."
  @spec from_yuv!(GpuMat.t(), keyword()) :: GpuMat.t()
  def from_yuv!(frame, opts), do: Result.unwrap!(from_yuv(frame, opts))

  @doc "Like `crops/3`, but returns `{batch, placements}` or raises."
  @spec crops!(GpuMat.t(), boxes(), keyword()) :: {GpuMat.t(), [placement()]}
  def crops!(picture, boxes, opts), do: Result.unwrap!(crops(picture, boxes, opts))

  @doc "Like `draw_boxes/3`, but raises."
  @spec draw_boxes!(GpuMat.t(), boxes(), keyword()) :: :ok
  def draw_boxes!(picture, boxes, opts \\ []),
    do: Result.unwrap!(draw_boxes(picture, boxes, opts))

  @doc "Like `resize/3`, but raises."
  @spec resize!(GpuMat.t(), {pos_integer(), pos_integer()}, keyword()) :: GpuMat.t()
  def resize!(mat, size, opts \\ []), do: Result.unwrap!(resize(mat, size, opts))

  @doc "Like `to_png/2`, but raises."
  @spec to_png!(GpuMat.t(), keyword()) :: binary()
  def to_png!(mat, opts \\ []), do: Result.unwrap!(to_png(mat, opts))
end

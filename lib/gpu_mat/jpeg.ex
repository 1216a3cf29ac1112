defmodule GpuMat.JPEG do
  @moduledoc """
  Encodes mats as JPEGs, and decodes JPEGs as `GpuMat.Image.decode/2` does, but no other format.

      iex> jpeg = GpuMat.JPEG.encode!(GpuMat.new!(:u8, {48, 64, 3}), quality: 80)
      iex> {:ok, mat} = GpuMat.JPEG.decode(jpeg, mode: :gray)
      iex> {mat.type, mat.shape}
      {{:u, 8}, {48, 64, 1}}

  A file gives libjpeg-turbo's bytes on every device. On a GPU it goes to the first back end that
  takes it: `:cuda`, GpuMat's own kernels; `:hybrid`, where libjpeg first reads the codes; and `:cpu`,
  followed by an upload. `:hardware`, the JPEG engines of some GPUs, is used only if it is named.
  The manual has [the details](decoding.md#jpeg).

  Calls that come at the same time, from any processes, are decoded as one batch.
  """

  alias GpuMat.{CudaStream, Native}
  alias GpuMat.Args.Options
  alias GpuMat.Image.{Decode, Picture}
  alias GpuMat.Memory.Pressure
  alias GpuMat.Native.Mat
  alias GpuMat.Runtime.Result

  @type backend :: :cuda | :hybrid | :hardware | :cpu
  @type info :: %{
          height: pos_integer(),
          width: pos_integer(),
          orientation: 1..8,
          color: :gray | :ycbcr | :rgb | :cmyk | :ycck,
          sampling: [{non_neg_integer(), non_neg_integer()}],
          progressive: boolean()
        }

  @doc """
  Like `GpuMat.Image.decode/2`, with its options, but a file of another format gives
  `:invalid_image`.
  """
  @spec decode(iodata(), keyword()) :: GpuMat.result(GpuMat.t())
  def decode(jpeg, opts \\ []), do: Decode.one(jpeg, opts, :jpeg)

  @doc """
  Like `GpuMat.Image.decode_batch/2`, for JPEGs alone.

      iex> good = GpuMat.JPEG.encode!(GpuMat.new!(:u8, {8, 8, 3}))
      iex> [{:ok, _mat}, {:error, error}] = GpuMat.JPEG.decode_batch([good, "GIF89a"])
      iex> error.message
      "this is a GIF file, not a JPEG"
  """
  @spec decode_batch([iodata()], keyword()) :: [GpuMat.result(GpuMat.t())]
  def decode_batch(jpegs, opts \\ []), do: Decode.batch(jpegs, opts, :jpeg)

  @doc """
  What the header says, without decoding. `height` and `width` are those of the upright picture,
  and `sampling` has each component's horizontal and vertical factor.

      iex> GpuMat.JPEG.info(GpuMat.JPEG.encode!(GpuMat.new!(:u8, {48, 64, 3})))
      {:ok, %{height: 48, width: 64, orientation: 1, color: :ycbcr, progressive: false, sampling: [{2, 2}, {1, 1}, {1, 1}]}}
  """
  @spec info(iodata()) :: GpuMat.result(info())
  def info(jpeg) do
    with {:ok, info} <- Decode.info(jpeg, :jpeg),
         do: {:ok, Map.merge(info.jpeg, Map.take(info, [:height, :width, :orientation]))}
  end

  @doc """
  A baseline JPEG of a `:u8` mat, after the work that is queued on it. The mat is `{height, width}`
  or has 1 or 3 channels, and sides of at most 65,500.

    * `:quality` - from 1 to 100; 90 by default
    * `:mode` - the order of three channels: `:rgb` (default) or `:bgr`
    * `:subsample` - `false` keeps colour at full resolution (4:4:4) instead of half (4:2:0)
    * `:stream` - where any foreign work on the mat is
  """
  @spec encode(GpuMat.t(), keyword()) :: GpuMat.result(binary())
  def encode(mat, opts \\ []) do
    Options.check!(opts, [:quality, :mode, :subsample, :stream])
    %{shape: {_, _, channels}} = picture = Picture.check!(mat, [1, 3])
    mode = Options.get!(opts, :mode, :rgb, {:in, [:rgb, :bgr]})

    how = %{
      mode: if(channels == 1, do: :gray, else: mode),
      quality: Options.get!(opts, :quality, 90, {:range, 1..100}),
      subsample: Options.get!(opts, :subsample, true, :boolean)
    }

    with {:ok, src} <- Mat.to_native(picture),
         {:ok, {jpeg, why}} <-
           Pressure.run(&Native.jpeg_encode(&1, src, how, CudaStream.option!(opts))),
         :ok <- Decode.log_fallback("encoding", why),
         do: {:ok, jpeg}
  end

  @doc """
  How many JPEGs each back end has decoded on this node.

      iex> before = GpuMat.JPEG.stats().cpu
      iex> GpuMat.new!(:u8, {8, 8}) |> GpuMat.JPEG.encode!() |> GpuMat.JPEG.decode!(backend: :cpu)
      iex> GpuMat.JPEG.stats().cpu - before
      1
  """
  @spec stats() :: %{backend() => non_neg_integer()}
  def stats, do: Native.jpeg_counts()

  @doc "Like `decode/2`, but raises."
  @spec decode!(iodata(), keyword()) :: GpuMat.t()
  def decode!(jpeg, opts \\ []), do: Result.unwrap!(decode(jpeg, opts))

  @doc "Like `decode_batch/2`, but returns the mats or raises the first error."
  @spec decode_batch!([iodata()], keyword()) :: [GpuMat.t()]
  def decode_batch!(jpegs, opts \\ []), do: Enum.map(decode_batch(jpegs, opts), &Result.unwrap!/1)

  @doc "Like `info/1`, but raises."
  @spec info!(iodata()) :: info()
  def info!(jpeg), do: Result.unwrap!(info(jpeg))

  @doc "Like `encode/2`, but raises."
  @spec encode!(GpuMat.t(), keyword()) :: binary()
  def encode!(mat, opts \\ []), do: Result.unwrap!(encode(mat, opts))
end

defmodule GpuMat.JPEG do
  @moduledoc """
  Decodes JPEGs straight into mats, and encodes mats.

      iex> jpeg = GpuMat.JPEG.encode!(GpuMat.new!(:u8, {48, 64, 3}), quality: 80)
      iex> {:ok, mat} = GpuMat.JPEG.decode(jpeg, mode: :gray)
      iex> {mat.type, mat.shape}
      {{:u, 8}, {48, 64, 1}}

  On a GPU each picture goes to the first back end that takes it: `:hardware`, the JPEG engines
  that some GPUs have; `:hybrid`, nvJPEG's kernels; and `:cpu`, followed by an upload. Each reason
  for using the CPU is logged once, and `stats/0` counts the pictures. The back ends' results
  differ slightly, as any two decoders' do.

  Calls that come at the same time, from any processes, are decoded as one batch. A picture's pixels
  do not depend on the others in its batch.

  The node's queue holds 65,536 pictures, and a call past that gets `:limit` at once. A picture gets
  its memory when its turn comes, and is dropped if its caller has exited by then.
  """

  import GpuMat.Native.MatStruct
  alias GpuMat.{CudaStream, Native}
  alias GpuMat.Args.{Device, Layout, Options, Placement}
  alias GpuMat.Diagnostics.Events
  alias GpuMat.Image.{Files, Picture}
  alias GpuMat.Memory.{Buffer, Pressure}
  alias GpuMat.Native.{Call, Mat}
  alias GpuMat.Runtime.Config

  @type backend :: :hardware | :hybrid | :cpu
  @type info :: %{
          height: pos_integer(),
          width: pos_integer(),
          orientation: 1..8,
          color: :gray | :ycbcr | :rgb | :cmyk | :ycck,
          sampling: [{non_neg_integer(), non_neg_integer()}],
          progressive: boolean()
        }

  @decoding ~w(mode orient max_pixels backend into device pitch memory label stream)a
  @max_pixels 100_000_000
  @colors Map.new([:gray, :ycbcr, :rgb, :cmyk, :ycck], &{"#{&1}", &1})

  @doc """
  A `{height, width, channels}` mat of `:u8`. A file of another format gives `:invalid_image`, and
  so does one that lacks a block, a scan, a restart marker or a table. Other damage gives a spoilt
  picture, since a JPEG has no checksum. No result depends on the pictures decoded before it.

    * `:mode` - `:rgb` (default), `:bgr`, or `:gray`, which has one channel
    * `:orient` - `false` ignores the EXIF orientation
    * `:max_pixels` - a header that declares more gives `:limit`; 100,000,000 by default
    * `:backend` - the only one to try; it gives `:unavailable` for what it refuses
    * `:into` - a mat to fill. A picture of another shape gives `:out_of_bounds`
    * `:device`, `:pitch`, `:memory`, `:label`, `:stream` - as for `GpuMat.new/3`. A pitch costs a
      copy on the device
  """
  @spec decode(iodata(), keyword()) :: GpuMat.result(GpuMat.t())
  def decode(jpeg, opts \\ []) do
    {into, opts} = opts |> Options.check!(@decoding) |> Keyword.pop(:into)
    hd(decode_all([{jpeg, into}], opts, into != nil))
  end

  @doc """
  A result for each JPEG, in order: one bad file does not fail the others. Takes the options of
  `decode/2`; `:into` is a list of mats, or one `{n, height, width, channels}` mat.

      iex> good = GpuMat.JPEG.encode!(GpuMat.new!(:u8, {8, 8, 3}))
      iex> [{:ok, _mat}, {:error, error}] = GpuMat.JPEG.decode_batch([good, "GIF89a"])
      iex> error.message
      "this is a GIF file, not a JPEG"
  """
  @spec decode_batch([iodata()], keyword()) :: [GpuMat.result(GpuMat.t())]
  def decode_batch(jpegs, opts \\ [])

  def decode_batch(jpegs, opts) when length(jpegs) >= 0 do
    {into, opts} = opts |> Options.check!(@decoding) |> Keyword.pop(:into)
    decode_all(Enum.zip(jpegs, targets!(into, length(jpegs))), opts, into != nil)
  end

  def decode_batch(other, _opts), do: Options.malformed!("a list of JPEGs", other)

  defp targets!(nil, count), do: List.duplicate(nil, count)
  defp targets!(mats, count) when length(mats) == count, do: mats

  defp targets!(mat_struct(shape: {count, _, _, _}) = batch, count), do: Picture.unstack(batch)

  defp targets!(other, count), do: Options.malformed!(":into to have #{count} pictures", other)

  defp decode_all(pairs, opts, into?) do
    if into?, do: Placement.refuse_new!(opts)

    label = Placement.label!(opts[:label])

    how =
      {Options.get!(opts, :mode, :rgb, {:in, [:rgb, :bgr, :gray]}),
       Options.get!(opts, :orient, true, :boolean),
       Options.get!(opts, :max_pixels, @max_pixels, :count),
       Options.get!(opts, :backend, :auto, {:in, [:auto, :hardware, :hybrid, :cpu]}),
       if(into?, do: :host, else: Device.option!(opts)), Placement.memory!(opts), label}

    stream = CudaStream.option!(opts)
    nif = &Native.jpeg_decode(&1, &2, how, stream)

    pairs =
      for {jpeg, into} <- pairs,
          do: {Options.binary!(jpeg), if(into != nil, do: Files.target!(into))}

    results = Files.decode(pairs, nif, &finish/2)

    for {:ok, mat} when not into? <- results,
        do: Events.allocated(mat, Layout.bytes(mat.type, mat.shape), label)

    if opts[:pitch], do: Enum.map(results, &pitched(&1, opts)), else: results
  end

  defp pitched(result, opts) do
    with {:ok, dense} <- result,
         do:
           Buffer.using(dense, &Buffer.clone(&1, Keyword.take(opts, Placement.derived_options())))
  end

  defp finish({made, why}, into) do
    log_fallback("decoding", why)

    with {made, {type, shape, _, _} = layout} <- made do
      Pressure.acquired(Layout.bytes(type, shape))
      {:ok, Mat.from_native(made, layout)}
    else
      nil -> {:ok, into}
    end
  end

  defp log_fallback(_doing, nil), do: :ok

  defp log_fallback(doing, why),
    do:
      Config.log_once(
        {doing, why},
        :warning,
        "GpuMat is #{doing} a JPEG on the CPU, because #{why}"
      )

  @doc """
  What the header says, without decoding. `height` and `width` are those of the upright picture,
  and `sampling` has each component's horizontal and vertical factor.

      iex> GpuMat.JPEG.info(GpuMat.JPEG.encode!(GpuMat.new!(:u8, {48, 64, 3})))
      {:ok, %{height: 48, width: 64, orientation: 1, color: :ycbcr, progressive: false, sampling: [{2, 2}, {1, 1}, {1, 1}]}}
  """
  @spec info(iodata()) :: GpuMat.result(info())
  def info(jpeg) do
    binary = Options.binary!(jpeg)

    with {:ok, {{rows, columns}, orientation, color, sampling, progressive?}} <-
           Call.run(&Native.jpeg_info(&1, binary)) do
      {height, width} = if orientation > 4, do: {columns, rows}, else: {rows, columns}

      {:ok,
       %{
         height: height,
         width: width,
         orientation: orientation,
         color: @colors[color],
         sampling: sampling,
         progressive: progressive?
       }}
    end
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

    how =
      {if(channels == 1, do: :gray, else: mode),
       Options.get!(opts, :quality, 90, {:range, 1..100}),
       Options.get!(opts, :subsample, true, :boolean)}

    with {:ok, src} <- Mat.to_native(picture),
         {:ok, {jpeg, why}} <-
           Pressure.run(&Native.jpeg_encode(&1, src, how, CudaStream.option!(opts))),
         :ok <- log_fallback("encoding", why),
         do: {:ok, jpeg}
  end

  @doc """
  How many pictures each back end has decoded on this node.

      iex> before = GpuMat.JPEG.stats().cpu
      iex> GpuMat.new!(:u8, {8, 8}) |> GpuMat.JPEG.encode!() |> GpuMat.JPEG.decode!(backend: :cpu)
      iex> GpuMat.JPEG.stats().cpu - before
      1
  """
  @spec stats() :: %{backend() => non_neg_integer()}
  def stats, do: Map.new(Enum.zip([:hardware, :hybrid, :cpu], Native.jpeg_counts()))

  @doc "Like `decode/2`, but raises."
  @spec decode!(iodata(), keyword()) :: GpuMat.t()
  def decode!(jpeg, opts \\ []), do: Call.unwrap!(decode(jpeg, opts))

  @doc "Like `decode_batch/2`, but returns the mats or raises the first error."
  @spec decode_batch!([iodata()], keyword()) :: [GpuMat.t()]
  def decode_batch!(jpegs, opts \\ []), do: Enum.map(decode_batch(jpegs, opts), &Call.unwrap!/1)

  @doc "Like `info/1`, but raises."
  @spec info!(iodata()) :: info()
  def info!(jpeg), do: Call.unwrap!(info(jpeg))

  @doc "Like `encode/2`, but raises."
  @spec encode!(GpuMat.t(), keyword()) :: binary()
  def encode!(mat, opts \\ []), do: Call.unwrap!(encode(mat, opts))
end

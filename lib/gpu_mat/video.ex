defmodule GpuMat.Video do
  @moduledoc """
  Frames from files and cameras, as mats. One Python worker decodes many sources at once: on NVDEC
  where it can, and with FFmpeg on the CPU otherwise. [The guide](video.md) shows the whole job.

      children = [{GpuMat.Video, name: Decoder}]

      for {frame, info} <- GpuMat.Video.stream(Decoder, "clip.mp4", fps: 5) do
        GpuMat.Image.preprocess!(frame, yuv: info.yuv, size: {640, 640})
      end

  Its Python needs `av` and `numpy`, and `PyNvVideoCodec` for NVDEC.

  It is a `GpuMat.Python` pool, and takes a pool's options, except `:script`, `:module`, `:init` and
  `:batch`. `:concurrency` is the most streams that a worker has, and is 1,024 by default. `:shutdown`
  is 0, since a camera's stream never ends by itself. `:kill_after` is 30,000, since a worker answers
  slowly while it opens many NVDEC decoders.
  """

  alias GpuMat.{Error, Python}
  alias GpuMat.Args.Options
  alias GpuMat.Memory.Buffer
  alias GpuMat.Runtime.Deadline

  @typedoc """
  `index` is the frame's number in the source, from 0, and `time` its ms since the first frame. `yuv` is
  what `GpuMat.Image` needs to read it.
  """
  @type info :: %{index: non_neg_integer(), time: float(), yuv: keyword()}

  @names ~w(i420 nv12 p010 i444 auto bt601 bt709 bt2020 invalid_video not_found system timeout unreachable)a
  @atoms Map.new(@names, &{Atom.to_string(&1), &1})

  @doc """
  The child specification. Its id is the `:name`.

      iex> GpuMat.Video.child_spec(name: Decoder).id
      Decoder
  """
  @spec child_spec(keyword()) :: Supervisor.child_spec()
  def child_spec(opts),
    do: %{Python.child_spec(pool_options!(opts)) | id: Keyword.get(opts, :name, __MODULE__)}

  @doc """
  Starts the decoder. If Python lacks a package, the error says what to install.

      iex> {:ok, decoder} = GpuMat.Video.start_link()
      iex> GenServer.stop(decoder)
      :ok
  """
  @spec start_link(keyword()) :: GenServer.on_start()
  def start_link(opts \\ []), do: Python.start_link(pool_options!(opts))

  defp pool_options!(opts) do
    if not Keyword.keyword?(opts) or Keyword.take(opts, [:script, :module, :init, :batch]) != [],
      do: Options.malformed!("a pool's options, without :script, :module, :init or :batch", opts)

    defaults = [module: "gpu_mat._video", concurrency: 1_024, shutdown: 0, kill_after: 30_000]
    Keyword.merge(defaults, opts)
  end

  @doc """
  A lazy stream of `{frame, info}` from a file, or from a URL such as `rtsp://camera/main`.

  Each frame is released when the next is taken. To keep one, use `GpuMat.retain/1`: nothing overwrites
  it. Halting the stream, or exiting, frees its decoder.

    * `:mode` - `:every` gives all frames, and is the default for a file. `:latest` gives the newest
      one each time, and is the default for a live source
    * `:fps` - the most frames for each second of the video. The others are decoded, but not copied
    * `:timeout` - the ms for which the source may send no picture: 10,000 by default
    * `:reconnect` - `true` opens a live source again whenever it stalls or is lost, for as long as that takes

  A failure raises a `GpuMat.Error`, after all the whole frames: `:invalid_video` for a file that is
  cut, damaged or no video, `:not_found` or `:system` for one that cannot be read, and `:timeout` or `:unreachable`
  for a camera. An error or a log line shows only the scheme and the host of a URL.

      iex> {:ok, decoder} = GpuMat.Video.start_link()
      iex> frames = GpuMat.Video.stream(decoder, "missing.mp4")
      iex> try(do: Enum.count(frames), rescue: (error in GpuMat.Error -> error.reason))
      :not_found
      iex> GenServer.stop(decoder)
      :ok
  """
  @spec stream(Python.pool(), Path.t(), keyword()) :: Enumerable.t()
  def stream(decoder, source, opts \\ []) do
    Options.check!(opts, [:mode, :fps, :timeout, :reconnect])
    timeout = Options.get!(opts, :timeout, 10_000, :timeout)

    kwargs = [
      mode: Options.get!(opts, :mode, nil, {:in, [nil, :every, :latest]}),
      fps: fps!(opts[:fps]),
      timeout: if(timeout != :infinity, do: timeout),
      reconnect: Options.get!(opts, :reconnect, false, :boolean)
    ]

    # The worker watches the source, and sends an item every second. This limit is for the worker itself.
    patience =
      if timeout == :infinity, do: timeout, else: max(timeout, Deadline.default_timeout())

    decoder
    |> Python.stream(:frames, [{:bytes, location!(source)}], kwargs: kwargs, timeout: patience)
    |> Stream.flat_map(&take/1)
  end

  defp fps!(fps) when fps == nil or (is_number(fps) and fps > 0 and fps < 1.0e6), do: fps
  defp fps!(other), do: Options.malformed!(":fps to be a positive number", other)

  # The error does not show the source, which may have a password.
  defp location!(source) do
    source = if is_list(source), do: IO.chardata_to_string(source), else: source

    cond do
      not is_binary(source) or source == "" or source =~ <<0>> ->
        raise ArgumentError, "expected the video's source to be a path or a URL, as a string"

      source =~ ~r{\A[a-zA-Z][a-zA-Z0-9+.-]*://} ->
        source

      true ->
        Path.absname(source)
    end
  end

  defp take(nil), do: []
  defp take({reason, message}), do: raise(%Error{reason: @atoms[reason], message: message})

  defp take({frame, index, time, {format, matrix, full?, size, rotation, mirror?}}) do
    yuv = [
      format: @atoms[format],
      matrix: @atoms[matrix],
      range: if(full?, do: :full, else: :limited),
      size: size,
      rotation: rotation,
      mirror: mirror?
    ]

    once = fn
      :held -> {[{frame, %{index: index, time: time, yuv: yuv}}], :taken}
      :taken -> {:halt, :taken}
    end

    Stream.resource(fn -> :held end, once, fn _ -> Buffer.release(frame) end)
  end
end

defmodule GpuMat.Image.Decode do
  @moduledoc false
  # Passes picture files of any format to the NIF's decoder, so that each fails alone.

  alias GpuMat.{CudaStream, Native}
  alias GpuMat.Args.{Device, Layout, Options, Placement}
  alias GpuMat.Diagnostics.Events
  alias GpuMat.Image.Picture
  alias GpuMat.Memory.{Buffer, Data, Pressure}
  alias GpuMat.Native.{Call, Mat}
  alias GpuMat.Runtime.{Config, Result}

  @typedoc "The formats that a call takes."
  @type formats :: :any | :jpeg

  @options ~w(mode orient max_pixels backend into device pitch memory label stream)a
  @max_pixels 100_000_000
  # The most files in one call of the NIF, which reads its arguments on a normal scheduler.
  @chunk 512

  @spec one(term(), keyword(), formats()) :: Result.t(GpuMat.t())
  def one(file, opts, formats) do
    Options.check!(opts, @options)
    hd(whole([file], if(opts[:into] != nil, do: [opts[:into]]), opts, formats))
  end

  @spec batch(term(), keyword(), formats()) :: [Result.t(GpuMat.t())]
  def batch(files, opts, formats) when length(files) >= 0,
    do: whole(files, Options.check!(opts, @options)[:into], opts, formats)

  def batch(other, _opts, _formats), do: Options.malformed!("a list of files", other)

  @doc """
  Pictures of which only a window, `{left, top, right, bottom}`, is sure to be filled. They may share
  buffers, so releasing one can release others.
  """
  @spec windows([{binary(), tuple()}], keyword()) :: [Result.t(GpuMat.t())]
  def windows(files, opts) do
    inputs = for {file, window} <- files, do: {file, nil, window}

    decode(inputs, how!(opts, :any), nil, fn {made, layout} ->
      {:ok, Mat.from_native(made, layout)}
    end)
  end

  @doc "What a file's header says. `:jpeg` is nil for other formats."
  @spec info(term(), formats()) :: Result.t(map())
  def info(file, formats), do: hd(infos([Options.binary!(file)], formats))

  @spec infos([binary()], formats()) :: [Result.t(map())]
  def infos(files, formats),
    do: Enum.map(answers(files, &Native.picture_info(&1, &2, formats == :jpeg)), &Call.wrap/1)

  @doc "Logs each reason for using the CPU in a GPU's place once."
  @spec log_fallback(String.t(), String.t() | nil) :: :ok
  def log_fallback(_doing, nil), do: :ok

  def log_fallback(doing, why) do
    message = "GpuMat is #{doing} a JPEG on the CPU, because #{why}"
    Config.log_once({doing, why}, :warning, message)
  end

  defp whole(files, into, opts, formats) do
    if into != nil, do: Placement.refuse_new!(opts)
    how = how!(if(into != nil, do: [device: :host] ++ opts, else: opts), formats)
    inputs = Enum.zip_with(files, targets!(into, length(files)), &{Options.binary!(&1), &2, nil})
    decode(inputs, how, CudaStream.option!(opts), &adopt(&1, how.label, opts))
  end

  defp how!(opts, formats) do
    %{
      only_jpeg: formats == :jpeg,
      mode: Options.get!(opts, :mode, :rgb, {:in, [:rgb, :bgr, :gray]}),
      orient: Options.get!(opts, :orient, true, :boolean),
      max_pixels: Options.get!(opts, :max_pixels, @max_pixels, :count),
      backend:
        Options.get!(opts, :backend, :auto, {:in, [:auto, :cuda, :hybrid, :hardware, :cpu]}),
      device: Device.option!(opts),
      memory: Placement.memory!(opts),
      label: Placement.label!(opts[:label])
    }
  end

  defp decode(inputs, how, stream, adopt) do
    nif = &Native.picture_decode(&1, &2, how, stream)

    for chunk <- Enum.chunk_every(inputs, @chunk),
        {result, {_file, target, _window}} <- Enum.zip(decode_chunk(chunk, nif), chunk) do
      with {:ok, {made, why}} <- result,
           :ok <- log_fallback("decoding", why),
           do: if(target, do: {:ok, target}, else: adopt.(made))
    end
  end

  defp targets!(nil, count), do: List.duplicate(nil, count)
  defp targets!(mats, count) when length(mats) == count, do: Enum.map(mats, &target!/1)

  defp targets!(%GpuMat{shape: {count, _, _, _}} = batch, count),
    do: Picture.unstack(target!(batch))

  defp targets!(other, count), do: Options.malformed!(":into to have #{count} pictures", other)

  defp target!(mat) do
    if Mat.well_formed!(mat).type == {:u, 8},
      do: mat,
      else: Options.malformed!(":into to be of :u8", mat)
  end

  # A file that finds memory short is tried again by itself.
  defp decode_chunk(chunk, nif) do
    inputs = Enum.map(chunk, &input/1)
    Pressure.prepare()

    {results, []} =
      Enum.map_reduce(inputs, answers(for({:ok, input} <- inputs, do: input), nif), fn
        {:ok, input}, [answer | rest] ->
          {Pressure.retry(answer, fn _tag -> hd(answers([input], nif)) end), rest}

        error, answers ->
          {error, answers}
      end)

    results
  end

  defp input({_file, nil, _window} = input), do: {:ok, input}

  defp input({file, into, window}) do
    with {:ok, native, _device} <- Mat.located(into),
         :ok <- Data.resume([native]),
         do: {:ok, {file, native, window}}
  end

  defp answers(inputs, nif) do
    case Call.await(&nif.(&1, inputs)) do
      {:ok, answers} -> answers
      error -> List.duplicate(error, length(inputs))
    end
  end

  defp adopt({made, {type, shape, _, _} = layout}, label, opts) do
    mat = Mat.from_native(made, layout)
    Events.allocated(mat, Layout.bytes(type, shape), label)

    if opts[:pitch],
      do: Buffer.using(mat, &Buffer.clone(&1, Keyword.take(opts, Placement.derived_options()))),
      else: {:ok, mat}
  end
end

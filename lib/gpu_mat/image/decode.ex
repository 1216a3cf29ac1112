defmodule GpuMat.Image.Decode do
  @moduledoc false
  # Decodes files of any format. `GpuMat.JPEG` gets the JPEGs, and the NIF tells the others apart.

  import GpuMat.Native.MatStruct
  alias GpuMat.{CudaStream, JPEG, Native}
  alias GpuMat.Args.{Device, Layout, Options, Placement}
  alias GpuMat.Diagnostics.Events
  alias GpuMat.Image.{Files, Picture}
  alias GpuMat.Memory.{Buffer, Pressure}
  alias GpuMat.Native.{Call, Mat}

  @options ~w(mode orient max_pixels backend into device pitch memory label stream)a
  @max_pixels 100_000_000

  @spec decode(term(), keyword()) :: Call.result(GpuMat.t())
  def decode(file, opts) do
    {into, opts} = opts |> Options.check!(@options) |> Keyword.pop(:into)
    hd(decode_batch([file], [into: if(into != nil, do: [into])] ++ opts))
  end

  @spec decode_batch(term(), keyword()) :: [Call.result(GpuMat.t())]
  def decode_batch(files, opts) when length(files) >= 0 do
    {into, opts} = opts |> Options.check!(@options) |> Keyword.pop(:into)
    if into, do: Placement.refuse_new!(opts)
    files = Enum.map(files, &Options.binary!/1)

    {jpegs, others} =
      files |> Enum.zip(targets!(into, length(files))) |> Enum.split_with(&jpeg?(elem(&1, 0)))

    {jpegs, targets} = Enum.unzip(jpegs)

    # This also checks the options, even if there is no JPEG.
    decoded = JPEG.decode_batch(jpegs, [into: into && targets] ++ opts)
    merge(files, decoded, decode_others(others, into != nil, opts))
  end

  def decode_batch(other, _opts), do: Options.malformed!("a list of files", other)

  defp jpeg?(file), do: match?(<<0xFF, 0xD8, _::binary>>, file)

  defp merge([], [], []), do: []

  defp merge([file | files], jpegs, others) do
    if jpeg?(file),
      do: [hd(jpegs) | merge(files, tl(jpegs), others)],
      else: [hd(others) | merge(files, jpegs, tl(others))]
  end

  defp targets!(nil, count), do: List.duplicate(nil, count)
  defp targets!(mats, count) when length(mats) == count, do: Enum.map(mats, &Files.target!/1)

  defp targets!(mat_struct(shape: {count, _, _, _}) = batch, count),
    do: targets!(Picture.unstack(batch), count)

  defp targets!(other, count), do: Options.malformed!(":into to have #{count} pictures", other)

  defp decode_others([], _into?, _opts), do: []

  defp decode_others(pairs, into?, opts) do
    {label, stream} = {Placement.label!(opts[:label]), CudaStream.option!(opts)}

    how =
      {Keyword.get(opts, :mode, :rgb), Keyword.get(opts, :orient, true),
       Keyword.get(opts, :max_pixels, @max_pixels), opts[:backend] in [nil, :auto, :cpu],
       if(into?, do: :host, else: Device.option!(opts)), Placement.memory!(opts), label}

    nif = &Native.picture_decode(&1, &2, how, stream)

    Files.decode(pairs, nif, fn
      made, nil -> adopt(made, label, opts)
      _nothing, into -> {:ok, into}
    end)
  end

  defp adopt({made, {type, shape, _, _} = layout}, label, opts) do
    {mat, bytes} = {Mat.from_native(made, layout), Layout.bytes(type, shape)}
    Pressure.acquired(bytes)
    Events.allocated(mat, bytes, label)

    if opts[:pitch],
      do: Buffer.using(mat, &Buffer.clone(&1, Keyword.take(opts, Placement.derived_options()))),
      else: {:ok, mat}
  end
end

defmodule GpuMat.Image.Files do
  @moduledoc false
  # Passes a list of picture files to one of the NIF's decoders, so that each fails alone.

  alias GpuMat.Native
  alias GpuMat.Args.Options
  alias GpuMat.Memory.{Data, Pressure}
  alias GpuMat.Native.{Call, Mat}
  alias GpuMat.Runtime.Config

  # The most files in one call of the NIF, which reads its arguments on a normal scheduler.
  @chunk 512

  @typedoc "A file, and the mat to decode it into, if any."
  @type pair :: {binary(), GpuMat.t() | nil}
  @typep nif :: (reference(), list() -> Native.answer([Native.result(term())]))

  @spec target!(term()) :: GpuMat.t()
  def target!(mat) do
    if Mat.well_formed!(mat).type == {:u, 8},
      do: mat,
      else: Options.malformed!(":into to be of :u8", mat)
  end

  @doc """
  Gives what `finish` makes of each picture and its target, or the picture's error. A file that finds
  memory short is tried again by itself.
  """
  @spec decode([pair()], nif(), (term(), GpuMat.t() | nil -> Call.result(GpuMat.t()))) ::
          [Call.result(GpuMat.t())]
  def decode(pairs, nif, finish) do
    for chunk <- Enum.chunk_every(pairs, @chunk),
        {result, {_file, into}} <- Enum.zip(decode_chunk(chunk, nif), chunk),
        do: with({:ok, picture} <- result, do: finish.(picture, into))
  end

  defp decode_chunk(pairs, nif) do
    inputs = Enum.map(pairs, &input/1)
    Pressure.collect_if_due()
    Config.apply_memory_limit()

    {results, []} =
      Enum.map_reduce(inputs, answers(for({:ok, input} <- inputs, do: input), nif), fn
        {:ok, input}, [answer | rest] ->
          {Pressure.retry(answer, fn _tag -> hd(answers([input], nif)) end), rest}

        error, answers ->
          {error, answers}
      end)

    results
  end

  defp input({file, nil}), do: {:ok, {file, nil}}

  defp input({file, into}) do
    with {:ok, native, _device} <- Mat.located(into),
         :ok <- Data.resume([native]),
         do: {:ok, {file, native}}
  end

  defp answers(inputs, nif) do
    case Call.await(&nif.(&1, inputs)) do
      {:ok, answers} -> answers
      error -> List.duplicate(error, length(inputs))
    end
  end
end

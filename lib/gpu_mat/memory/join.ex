defmodule GpuMat.Memory.Join do
  @moduledoc false
  # Joins mats along their first axis. The shapes are checked here, so that an error can name the
  # mat that differs.

  alias GpuMat.{CudaStream, Native}
  alias GpuMat.Args.{Options, Placement}
  alias GpuMat.Memory.{Buffer, Data}
  alias GpuMat.Native.{Call, Mat}
  alias GpuMat.Runtime.Result

  @spec concatenate(term(), keyword()) :: Result.t(GpuMat.t())
  def concatenate(mats, opts) do
    [first | _] = mats = mats!(mats)

    if first.shape == {},
      do: raise(ArgumentError, "a mat of shape {} has no axis to join along: use GpuMat.stack/2")

    alike!(mats, "one type, and one shape after the first axis", &rows(&1.shape, 0))
    join(mats, opts)
  end

  @spec stack(term(), keyword()) :: Result.t(GpuMat.t())
  def stack(mats, opts) do
    mats = mats!(mats)
    alike!(mats, "one type and shape", & &1.shape)
    mats |> Enum.map(&as_row/1) |> join(opts)
  end

  defp as_row(%{shape: shape, strides: strides} = mat),
    do: %{mat | shape: Tuple.insert_at(shape, 0, 1), strides: Tuple.insert_at(strides, 0, 0)}

  defp rows({}, _count), do: {}
  defp rows(shape, count), do: put_elem(shape, 0, count)

  defp mats!([_ | _] = mats), do: Enum.map(mats, &Mat.well_formed!/1)
  defp mats!(other), do: Options.malformed!("a list of at least one mat", other)

  defp alike!([first | _] = mats, expected, shape) do
    wanted = {first.type, shape.(first)}

    if index = Enum.find_index(mats, &({&1.type, shape.(&1)} != wanted)) do
      raise ArgumentError,
            "expected mats of #{expected}, but mat 0 is #{describe(first)} " <>
              "and mat #{index} is #{describe(Enum.at(mats, index))}"
    end
  end

  defp describe(mat), do: "#{inspect(mat.type)} #{inspect(mat.shape)}"

  defp join([first | _] = mats, opts) do
    Options.check!(opts, Placement.derived_options())
    stream = CudaStream.option!(opts)
    shape = rows(first.shape, Enum.reduce(mats, 0, &(elem(&1.shape, 0) + &2)))
    # `stack/2` may have added a ninth axis.
    Mat.well_formed!(first)

    with {:ok, sources} <- Result.map(mats, &Mat.to_native/1),
         {:ok, device} <- Mat.device(first) do
      Buffer.produce({first.type, shape}, device, opts, fn dst ->
        Data.change(dst, &Native.concatenate(&1, Call.list(sources), &2, stream))
      end)
    end
  end
end

defmodule GpuMat.PointCloud do
  @moduledoc """
  Points as depth cameras give them: `:f32` mats of `{height, width, lanes}` or `{n, lanes}`, with
  any strides. The first three lanes are x, y and z. A fourth, often packed RGBA, is never read as
  a number, and is a picture through a view:

      iex> cloud = GpuMat.upload!(<<0::96, 10, 20, 30, 255>>, :f32, {1, 1, 4})
      iex> picture = cloud |> GpuMat.bitcast(:u8) |> GpuMat.slice([0..-1//1, 0..-1//1, 12..14])
      iex> {picture.shape, GpuMat.download!(picture)}
      {{1, 1, 3}, <<10, 20, 30>>}
  """

  alias GpuMat.{CudaStream, Native}
  alias GpuMat.Args.{Options, Placement}
  alias GpuMat.Memory.Data
  alias GpuMat.Native.Mat
  alias GpuMat.Runtime.Result

  @doc """
  Moves each point by an affine matrix, in place. The matrix is a list of 3 or 4 rows of 4 numbers,
  and a fourth row must be `[0, 0, 0, 1]`.

  A point with a coordinate that is not finite, before or after, becomes three NaNs. A fourth lane
  keeps its bits. Takes `:stream`, and `:into` to write there and leave the cloud as it is.

      iex> cloud = GpuMat.upload!(for(n <- [1, 2, 3], do: <<n::float-32-native>>), :f32, {1, 3})
      iex> :ok = GpuMat.PointCloud.transform(cloud, [[0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0.5]])
      iex> for <<value::float-32-native <- GpuMat.download!(cloud)>>, do: value
      [-2.0, 1.0, 3.5]
  """
  @spec transform(GpuMat.t(), [[number()]], keyword()) :: GpuMat.status()
  def transform(cloud, matrix, opts \\ []) do
    Options.check!(opts, [:into, :stream])
    {points, matrix, stream} = {rows!(cloud), matrix!(matrix), CudaStream.option!(opts)}
    dst = rows!(Placement.into!(opts, :f32, cloud.shape) || cloud)

    with {:ok, src} <- Mat.to_native(points),
         do: Data.change(dst, &Native.transform(&1, src, &2, matrix, stream))
  end

  @doc "Like `transform/3`, but raises."
  @spec transform!(GpuMat.t(), [[number()]], keyword()) :: :ok
  def transform!(cloud, matrix, opts \\ []), do: Result.unwrap!(transform(cloud, matrix, opts))

  defp rows!(%GpuMat{type: {:f, 32}, shape: {_, _, lanes}} = cloud) when lanes in 3..4, do: cloud

  defp rows!(%GpuMat{type: {:f, 32}, shape: {n, lanes}, strides: {point, lane}} = cloud)
       when lanes in 3..4,
       do: %{cloud | shape: {1, n, lanes}, strides: {0, point, lane}}

  defp rows!(other),
    do: Options.malformed!("an :f32 mat of {height, width, 3 | 4} or {n, 3 | 4}", other)

  defp matrix!([x, y, z, last]) when last == [0, 0, 0, 1], do: matrix!([x, y, z])

  defp matrix!([[_, _, _, _], [_, _, _, _], [_, _, _, _]] = rows),
    do: for(row <- rows, value <- row, do: Options.cast!(value, :float, :matrix) / 1)

  defp matrix!(other),
    do:
      Options.malformed!("a matrix of 3 rows of 4 numbers, and perhaps [0, 0, 0, 1] below", other)
end

defmodule GpuMat.Image.Picture do
  @moduledoc false
  # Checks that a mat is a picture that the image functions can take, and splits a batch into
  # pictures.

  alias GpuMat.Args.Options
  alias GpuMat.Memory.View

  @max_side 65_535

  @typedoc "The height and the width."
  @type size :: {pos_integer(), pos_integer()}

  @doc "Returns the mat as `{height, width, channels}`. A mat of two axes gets one channel."
  @spec check!(term(), Enumerable.t(), :u8 | :any) :: GpuMat.t()
  def check!(mat, channels, types \\ :u8)

  def check!(%GpuMat{shape: {h, w}, strides: {row, column}} = mat, channels, types),
    do: check!(%{mat | shape: {h, w, 1}, strides: {row, column, 1}}, channels, types)

  # The usual picture. A batch has many, and the general clause takes several times as long.
  def check!(%GpuMat{shape: {h, w, 3}, type: {:u, 8}} = mat, 1..4//1, _types)
      when h in 1..@max_side and w in 1..@max_side,
      do: mat

  def check!(mat, channels, types) do
    with %GpuMat{shape: {h, w, c}} when h in 1..@max_side and w in 1..@max_side <- mat,
         true <- c in channels and (types == :any or mat.type == {:u, 8}) do
      mat
    else
      _ ->
        Options.malformed!(
          "a #{if types == :u8, do: ":u8 "}mat of {height, width} or {height, width, channels}, " <>
            "with sides of 1 to #{@max_side} and #{Enum.join(channels, " or ")} channels",
          mat
        )
    end
  end

  @spec size!(term()) :: size()
  def size!({height, width} = size) when height in 1..@max_side and width in 1..@max_side,
    do: size

  def size!(other),
    do: Options.malformed!("the size as {height, width}, each from 1 to #{@max_side}", other)

  @doc "A view of each picture or frame along a batch's first axis."
  @spec unstack(GpuMat.t()) :: [GpuMat.t()]
  def unstack(%GpuMat{shape: shape}) when elem(shape, 0) == 0, do: []

  def unstack(batch) do
    {first, step} = {View.slice(batch, [0]), elem(batch.strides, 0)}
    for index <- 0..(elem(batch.shape, 0) - 1), do: %{first | offset: first.offset + index * step}
  end
end

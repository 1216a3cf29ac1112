defmodule GpuMat.Image.Yuv do
  @moduledoc false
  # Checks the options that describe YUV frames, and that a mat can be such a frame.

  alias GpuMat.Args.Options
  alias GpuMat.Image.Picture

  @max_side 65_535
  @shapes %{
    nv12: "{height * 3 / 2, width}",
    i420: "{height * 3 / 2, width}",
    yuyv: "{height, width, 2}"
  }

  @typedoc "The format, the matrix, whether the range is full, and the size that is shown."
  @type t :: {:nv12 | :i420 | :yuyv, :bt601 | :bt709 | :auto, boolean(), Picture.size() | nil}

  @spec keys() :: [atom()]
  def keys, do: [:format, :matrix, :range, :size]

  @spec options!(term()) :: t()
  def options!(opts) do
    Options.check!(opts, keys())

    {Options.cast!(opts[:format], {:in, [:nv12, :i420, :yuyv]}, :format),
     Options.get!(opts, :matrix, :auto, {:in, [:auto, :bt601, :bt709]}),
     Options.get!(opts, :range, :limited, {:in, [:limited, :full]}) == :full,
     if(opts[:size] != nil, do: Picture.size!(opts[:size]))}
  end

  @doc "What the NIF is told of a picture of this size. Players choose the matrix in this way."
  @spec coding(t() | nil, Picture.size()) :: {atom(), :bt601 | :bt709, boolean()} | nil
  def coding(nil, _size), do: nil

  def coding({format, :auto, full?, _}, {height, width}),
    do: {format, if(height > 576 or width >= 1280, do: :bt709, else: :bt601), full?}

  def coding({format, matrix, full?, _}, _size), do: {format, matrix, full?}

  @doc "Whether a mat has an axis more than a frame has."
  @spec batch?(term(), t()) :: boolean()
  def batch?(%GpuMat{shape: {_, _, _, _}}, _yuv), do: true

  def batch?(%GpuMat{shape: {_, _, width}}, {format, _, _, _}),
    do: format != :yuyv and width > 1

  def batch?(_other, _yuv), do: false

  @doc "Returns the mat with three axes, and the height and width of the picture in it."
  @spec frame!(term(), t()) :: {GpuMat.t(), Picture.size()}
  def frame!(%GpuMat{shape: {rows, w}, strides: {row, column}} = mat, {format, _, _, _} = yuv)
      when format != :yuyv,
      do: check!(%{mat | shape: {rows, w, 1}, strides: {row, column, 1}}, mat, yuv)

  def frame!(mat, yuv), do: check!(mat, mat, yuv)

  defp check!(frame, given, {format, _, _, shown}) do
    with %GpuMat{shape: shape, type: {:u, 8}} <- frame,
         {h, w} when h in 1..@max_side and w in 1..@max_side and rem(w, 2) == 0 <-
           stored(shape, format) do
      {frame, shown!(shown, {h, w})}
    else
      _ ->
        Options.malformed!(
          "a frame of #{inspect(format)} as a :u8 mat of #{@shapes[format]}, with sides of 1 to " <>
            "#{@max_side} and an even width (for an odd one, pad the rows and give :size)",
          given
        )
    end
  end

  defp stored({h, w, 2}, :yuyv), do: {h, w}

  # An odd number of luma rows has a chroma row for the last one alone.
  defp stored({rows, w, 1}, format) when format != :yuyv and rem(rows, 3) != 1,
    do: {div(2 * rows, 3), w}

  defp stored(_shape, _format), do: nil

  defp shown!(nil, stored), do: stored
  defp shown!({height, width} = size, {h, w}) when height <= h and width <= w, do: size

  defp shown!(size, stored),
    do: Options.malformed!("the YUV :size to be within the frame's #{inspect(stored)}", size)
end

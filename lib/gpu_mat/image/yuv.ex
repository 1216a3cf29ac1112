defmodule GpuMat.Image.Yuv do
  @moduledoc false
  # Checks the options that describe YUV frames, and that a mat can be such a frame.

  alias GpuMat.Args.Options
  alias GpuMat.Image.Picture

  @max_side 65_535
  @mats %{
    nv12: ":u8 mat of {height * 3 / 2, width}",
    i420: ":u8 mat of {height * 3 / 2, width}",
    p010: ":u16 mat of {height * 3 / 2, width}",
    i444: ":u8 mat of {height * 3, width}",
    yuyv: ":u8 mat of {height, width, 2}"
  }

  @typedoc """
  `quarters` are clockwise turns, and `shown` is the size of the picture before them. The NIF takes the
  same map, once `frame!/2` has chosen its matrix.
  """
  @type t :: %{
          format: :nv12 | :i420 | :p010 | :i444 | :yuyv,
          matrix: :bt601 | :bt709 | :bt2020 | :auto,
          full_range: boolean(),
          quarters: 0..3,
          mirror: boolean(),
          shown: Picture.size() | nil
        }

  @spec keys() :: [atom()]
  def keys, do: [:format, :matrix, :range, :size, :rotation, :mirror]

  @spec options!(term()) :: t()
  def options!(opts) do
    Options.check!(opts, keys())

    %{
      format: Options.cast!(opts[:format], {:in, [:nv12, :i420, :p010, :i444, :yuyv]}, :format),
      matrix: Options.get!(opts, :matrix, :auto, {:in, [:auto, :bt601, :bt709, :bt2020]}),
      full_range: Options.get!(opts, :range, :limited, {:in, [:limited, :full]}) == :full,
      quarters: div(Options.get!(opts, :rotation, 0, {:in, [0, 90, 180, 270]}), 90),
      mirror: Options.get!(opts, :mirror, false, :boolean),
      shown: if(opts[:size] != nil, do: Picture.size!(opts[:size]))
    }
  end

  @doc "Whether a mat has an axis more than a frame has."
  @spec batch?(term(), t()) :: boolean()
  def batch?(%GpuMat{shape: {_, _, _, _}}, _yuv), do: true
  def batch?(%GpuMat{shape: {_, _, width}}, yuv), do: yuv.format != :yuyv and width > 1
  def batch?(_other, _yuv), do: false

  @doc "The mat's bytes with three axes, the size of its upright picture, and what the NIF is told of it."
  @spec frame!(term(), t()) :: {GpuMat.t(), Picture.size(), t()}
  def frame!(mat, %{format: format} = yuv) do
    with %GpuMat{shape: shape} = frame <- bytes(mat, format),
         {h, w} when h in 1..@max_side and w in 1..@max_side and rem(w, 2) == 0 <-
           stored(shape, format) do
      {height, width} = size = shown!(yuv.shown, {h, w})
      # Players choose the matrix in this way.
      usual = if height > 576 or width >= 1280, do: :bt709, else: :bt601
      matrix = with :auto <- yuv.matrix, do: usual
      # Frames of unlike sizes can share a launch, unless their padding moves.
      shown = if yuv.quarters > 0 or yuv.mirror, do: size
      upright = if rem(yuv.quarters, 2) == 1, do: {width, height}, else: size
      {frame, upright, %{yuv | matrix: matrix, shown: shown}}
    else
      _ ->
        Options.malformed!(
          "a frame of #{inspect(format)} as a #{@mats[format]}, with sides of 1 to " <>
            "#{@max_side} and an even width (for an odd one, pad the rows and give :size)",
          mat
        )
    end
  end

  defp bytes(%GpuMat{shape: {rows, w}, strides: {row, column}} = mat, format)
       when format != :yuyv,
       do: bytes(%{mat | shape: {rows, w, 1}, strides: {row, column, 1}}, format)

  defp bytes(
         %GpuMat{type: {:u, 16}, shape: {rows, w, 1}, strides: {row, column, _}} = mat,
         :p010
       ),
       do: %{mat | type: {:u, 8}, shape: {rows, w, 2}, strides: {row, column, 1}}

  defp bytes(%GpuMat{type: {:u, 8}} = mat, format) when format != :p010, do: mat
  defp bytes(_other, _format), do: nil

  defp stored({h, w, 2}, :yuyv), do: {h, w}
  defp stored({rows, w, 1}, :i444) when rem(rows, 3) == 0, do: {div(rows, 3), w}

  # An odd number of luma rows has a chroma row for the last one alone.
  defp stored({rows, w, bytes}, format)
       when ((format in [:nv12, :i420] and bytes == 1) or format == :p010) and rem(rows, 3) != 1,
       do: {div(2 * rows, 3), w}

  defp stored(_shape, _format), do: nil

  defp shown!(nil, stored), do: stored
  defp shown!({height, width} = size, {h, w}) when height <= h and width <= w, do: size

  defp shown!(size, stored),
    do: Options.malformed!("the YUV :size to be within the frame's #{inspect(stored)}", size)
end

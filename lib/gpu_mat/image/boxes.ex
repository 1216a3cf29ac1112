defmodule GpuMat.Image.Boxes do
  @moduledoc false
  # Turns a detector's boxes into whole pixels of a picture, maps them back from a model's input,
  # and draws them.

  alias GpuMat.{CudaStream, Native}
  alias GpuMat.Args.Options
  alias GpuMat.Image.Picture
  alias GpuMat.Memory.{Data, Lists}
  alias GpuMat.Runtime.Result

  @max_boxes 65_536
  # Far outside any picture, and small enough that no arithmetic here overflows.
  @far 1.0e30
  @special [:nan, :infinity, :neg_infinity]

  @typedoc "The left, top, right and bottom edge of a part of a picture that is not empty."
  @type edges :: {non_neg_integer(), non_neg_integer(), pos_integer(), pos_integer()}

  @doc "The pixels that each box touches in a picture of this size, or nil where there are none."
  @spec clamp(term(), Picture.size(), pos_integer(), keyword()) :: Result.t([edges() | nil])
  def clamp(boxes, {height, width}, most, opts) do
    {height, width} = {height / 1, width / 1}

    with {:ok, list} <- read(boxes, most, opts),
         do: {:ok, for(box <- list, do: edges(corners!(box), height, width))}
  end

  defp read(list, most, _opts) when length(list) <= most, do: {:ok, list}

  # An empty tensor often has no second axis.
  defp read(%GpuMat{shape: shape} = mat, most, opts)
       when shape == {0} or
              (tuple_size(shape) == 2 and elem(shape, 1) == 4 and elem(shape, 0) <= most),
       do: Lists.to_list(mat, Keyword.take(opts, [:stream]))

  defp read(other, most, _opts),
    do: Options.malformed!("a list or an {n, 4} mat of at most #{most} boxes", other)

  defguardp is_coordinate(value) when is_number(value) or value in @special

  defp corners!({x1, y1, x2, y2} = box)
       when is_coordinate(x1) and is_coordinate(y1) and is_coordinate(x2) and is_coordinate(y2),
       do: box

  defp corners!([x1, y1, x2, y2]), do: corners!({x1, y1, x2, y2})
  defp corners!(other), do: Options.malformed!("a box of four numbers: x1, y1, x2 and y2", other)

  # The usual box. The launch waits for all boxes, and the general clause takes twice as long.
  defp edges({x1, y1, x2, y2}, height, width)
       when is_float(x1) and is_float(y1) and is_float(x2) and is_float(y2) and x1 >= 0.0 and
              y1 >= 0.0 and x1 < x2 and y1 < y2 and x2 <= width and y2 <= height,
       do: {floor(x1), floor(y1), ceil(x2), ceil(y2)}

  defp edges({x1, y1, x2, y2}, _height, _width) when :nan in [x1, y1, x2, y2], do: nil

  defp edges({x1, y1, x2, y2}, height, width) do
    with {left, right} <- span(within(x1, width), within(x2, width)),
         {top, bottom} <- span(within(y1, height), within(y2, height)),
         do: {left, top, right, bottom}
  end

  defp within(:neg_infinity, _side), do: 0
  defp within(value, side) when value == :infinity or value > side, do: side
  defp within(value, _side) when value < 0, do: 0
  defp within(value, _side), do: value

  defp span(a, b) when a < b, do: {floor(a), ceil(b)}
  defp span(a, b) when a > b, do: {floor(b), ceil(a)}
  defp span(_a, _same), do: nil

  @spec unmap(term(), term()) :: [GpuMat.Image.box()]
  def unmap(boxes, %{scale_x: across, scale_y: down, pad_x: left, pad_y: top})
      when is_number(across) and across > 1 / @far and is_number(down) and down > 1 / @far and
             abs(left) < @far and abs(top) < @far do
    for box <- Result.unwrap!(read(boxes, @max_boxes, [])) do
      {x1, y1, x2, y2} = corners!(box)
      {back(x1, left, across), back(y1, top, down), back(x2, left, across), back(y2, top, down)}
    end
  end

  def unmap(_boxes, other), do: Options.malformed!("one placement", other)

  defp back(value, _pad, _scale) when value in @special, do: value
  defp back(value, _pad, _scale) when value > @far, do: :infinity
  defp back(value, _pad, _scale) when value < -@far, do: :neg_infinity
  defp back(value, pad, scale), do: (value - pad) / scale

  @spec draw(term(), term(), keyword()) :: GpuMat.status()
  def draw(mat, boxes, opts) do
    Options.check!(opts, [:color, :thickness, :stream])
    %{shape: {h, w, c}} = picture = Picture.check!(mat, 1..4)
    levels = color!(Keyword.get(opts, :color, if(c < 3, do: 255, else: {255, 0, 0})), c)
    thickness = Options.get!(opts, :thickness, 2, {:range, 1..65_535})
    {color, stream} = {Enum.take(levels ++ [0, 0, 0], 4), CudaStream.option!(opts)}

    with {:ok, clamped} <- clamp(boxes, {h, w}, @max_boxes, opts) do
      words =
        for {left, top, right, bottom} <- clamped,
            into: <<>>,
            do: <<left::64-native, top::64-native, right::64-native, bottom::64-native>>

      painted = %{picture | shape: {h, w, length(levels)}}
      Data.change(painted, &Native.draw_boxes(&1, &2, words, color, thickness, stream))
    end
  end

  defp color!(level, channels) when is_integer(level),
    do: color!(List.duplicate(level, channels), channels)

  defp color!(levels, channels) when is_tuple(levels), do: color!(Tuple.to_list(levels), channels)

  defp color!(levels, channels)
       when length(levels) == channels or {length(levels), channels} == {3, 4},
       do: Enum.map(levels, &Options.cast!(&1, {:range, 0..255}, :color))

  defp color!(other, channels),
    do: Options.malformed!(":color to be a level, or one for each of #{channels} channels", other)
end

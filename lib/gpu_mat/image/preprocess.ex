defmodule GpuMat.Image.Preprocess do
  @moduledoc false
  # Checks the options of `GpuMat.Image.preprocess/2`, `crops/3`, `resize/3` and `from_yuv/2`, and
  # turns them into one call of the NIF. All write through a view of the output in NCHW order.
  #
  # A *source* is a mat of three axes, the size of the picture in it, and the coding of a YUV frame.
  # The NIF gets the mats, and a *place* for each image of the output: a window of a picture, and where that goes.

  alias GpuMat.{CudaStream, Error, Native}
  alias GpuMat.Args.{Device, Options, Placement, Type}
  alias GpuMat.Image.{Boxes, Files, Fit, Picture, Yuv}
  alias GpuMat.Memory.{Buffer, Data, View}
  alias GpuMat.Native.Mat
  alias GpuMat.Runtime.Result

  @max_batch 1_024
  @resizing [:fit, :crop_fraction, :crop_rounding, :filter, :pad]
  @batching [:size, :channels, :scale, :mean, :std, :type, :layout, :yuv] ++ @resizing
  @filters [:nearest, :linear, :pillow_bilinear, :pillow_bicubic]
  @types [u: 8, f: 16, bf: 16, f: 32]
  # The types that `resize/3` takes, each with its default padding and the values that it can hold.
  @pads %{
    {:u, 8} => {114, {:range, 0..255}},
    {:u, 16} => {0, {:range, 0..65_535}},
    {:f, 32} => {0, :float}
  }

  @typep batch :: {:ok, GpuMat.t(), [GpuMat.Image.placement()]} | {:error, Error.t()}

  @spec preprocess(term(), keyword()) :: batch()
  def preprocess(file, opts) when is_binary(file), do: preprocess([file], opts)

  def preprocess(items, opts) do
    Options.check!(opts, Files.options() ++ @batching ++ Placement.derived_options())

    if is_list(items) and has_file?(items),
      do: from_files(items, opts),
      else: from_pictures(items, opts)
  end

  defp has_file?(items) when length(items) <= @max_batch, do: Enum.any?(items, &is_binary/1)
  defp has_file?(_items), do: false

  # The files are decoded where the other pictures or `:into` are, unless `:device` says otherwise.
  defp from_files(items, opts) do
    if opts[:yuv] != nil, do: Options.malformed!("frames, and no encoded file, with :yuv", items)
    {size, fit} = {Picture.size!(opts[:size]), Fit.options!(opts)}
    window = &Fit.window(&1, size, Fit.place(&1, size, fit))
    near = for %GpuMat{device: device} <- [opts[:into] | items], do: {:device, device}
    decoding = Keyword.take(opts, Files.options()) ++ Enum.take(near, 1)
    Files.with_pictures(items, window, decoding, &from_pictures(&1, opts))
  end

  defp from_pictures(pictures, opts) do
    {mats, sizes, codings} = :lists.unzip3(sources!(pictures, yuv!(opts[:yuv])))
    {size, fit} = {Picture.size!(opts[:size]), Fit.options!(opts)}
    fits = for from <- sizes, do: Fit.place(from, size, fit)
    places = Enum.zip_reduce(sizes, fits, <<>>, &place(&3, {0, 0}, &1, &2))

    with {:ok, batch} <-
           batch(
             {mats, places, codings},
             List.first(mats, pictures),
             length(sizes),
             size,
             opts
           ),
         do: {:ok, batch, Enum.zip_with(sizes, fits, &Fit.placement/2)}
  end

  @spec crops(term(), term(), keyword()) :: batch()
  def crops(picture, boxes, opts) do
    Options.check!(opts, @batching ++ Placement.derived_options())
    yuv = if opts[:yuv] != nil, do: Yuv.options!(opts[:yuv])
    {mat, sides, coding} = source!(picture, yuv)
    {size, fit} = {Picture.size!(opts[:size]), Fit.options!(opts)}

    with {:ok, boxes} <- Boxes.clamp(boxes, sides, @max_batch, opts),
         places = Enum.reduce(boxes, <<>>, &place_box(&2, &1, size, fit)),
         {:ok, batch} <- batch({[mat], places, [coding]}, mat, length(boxes), size, opts),
         # The GPU is already at work while the placements are made.
         do: {:ok, batch, Enum.map(boxes, &box_placement(&1, size, fit))}
  end

  # One pixel just outside the output leaves only padding.
  defp place_box(places, nil, _size, _fit), do: place(places, {0, 0}, {1, 1}, {[1, 1], [-1, -1]})

  defp place_box(places, {left, top, right, bottom}, size, fit) do
    from = {bottom - top, right - left}
    place(places, {top, left}, from, Fit.place(from, size, fit))
  end

  defp box_placement(nil, _size, _fit),
    do: %{scale_x: 1.0, scale_y: 1.0, pad_x: 0.0, pad_y: 0.0, box: nil}

  defp box_placement({left, top, right, bottom} = box, size, fit) do
    from = {bottom - top, right - left}

    %{scale_x: across, scale_y: down, pad_x: x, pad_y: y} =
      Fit.placement(from, Fit.place(from, size, fit))

    %{scale_x: across, scale_y: down, pad_x: x - left * across, pad_y: y - top * down, box: box}
  end

  defp place(places, {y, x}, {h, w}, {[rows, columns], [top, left]}) do
    <<places::binary, y::64-native, x::64-native, h::64-native, w::64-native, rows::64-native,
      columns::64-native, top::64-native, left::64-native>>
  end

  # `like` is a mat on the device of the result, or `[]`. An empty batch has no picture to say so.
  defp batch({mats, _places, _codings} = job, like, n, {height, width}, opts) do
    layout = Options.get!(opts, :layout, :nchw, {:in, [:nchw, :nhwc]})

    counts = counts(if(mats == [], do: like, else: mats), opts[:yuv], opts)
    {type, channels} = {type!(opts), channels!(counts, opts[:channels])}

    {shape, axes} =
      case layout do
        :nchw -> {{n, length(channels), height, width}, nil}
        :nhwc -> {{n, height, width, length(channels)}, [0, 3, 1, 2]}
      end

    as_nchw = &if(axes, do: View.permute(&1, axes), else: &1)
    run(job, like, {type, shape}, as_nchw, recipe!(channels, {{:u, 8}, type}, opts), opts)
  end

  @spec from_yuv(term(), keyword()) :: Result.t(GpuMat.t())
  def from_yuv(mat, opts) do
    Options.check!(opts, [:mode | Yuv.keys()] ++ Placement.derived_options())
    yuv = Yuv.options!(Keyword.take(opts, Yuv.keys()))
    {frame, {h, w} = size, coding} = Yuv.frame!(mat, yuv)
    rgb? = Options.get!(opts, :mode, :rgb, {:in, [:rgb, :bgr]}) == :rgb

    recipe =
      recipe!(if(rgb?, do: [0, 1, 2], else: [2, 1, 0]), {frame.type, frame.type},
        filter: :nearest
      )

    places = place(<<>>, {0, 0}, size, Fit.place(size, size, :stretch))
    run({[frame], places, [coding]}, frame, {frame.type, {h, w, 3}}, &as_batch/1, recipe, opts)
  end

  @spec resize(term(), term(), keyword()) :: Result.t(GpuMat.t())
  def resize(mat, size, opts) do
    Options.check!(opts, @resizing ++ Placement.derived_options())

    {%{shape: {h, w, _}} = picture, {height, width}} =
      {Picture.check!(mat, 1..4, :any), Picture.size!(size)}

    unless is_map_key(@pads, mat.type),
      do: Options.malformed!("a :u8 mat, or one of :u16 or :f32", mat)

    shape = mat.shape |> put_elem(0, height) |> put_elem(1, width)

    recipe = recipe!(channels!(counts([picture], nil, opts), nil), {mat.type, mat.type}, opts)
    places = place(<<>>, {0, 0}, {h, w}, Fit.place({h, w}, size, Fit.options!(opts)))
    run({[picture], places, [nil]}, picture, {mat.type, shape}, &as_batch/1, recipe, opts)
  end

  defp as_batch(picture) do
    %{shape: {h, w, c}, strides: {row, column, channel}} = Picture.check!(picture, 1..4, :any)
    %{picture | shape: {1, c, h, w}, strides: {0, channel, row, column}}
  end

  defp run({mats, places, codings}, like, output, as_nchw, recipe, opts) do
    stream = CudaStream.option!(opts)

    with {:ok, refs, layouts} <- pack(mats, [], <<>>),
         {:ok, device} <- if(like == [], do: {:ok, Device.option!(opts)}, else: Mat.device(like)) do
      sources = {if(mats == [], do: {:u, 8}, else: hd(mats).type), refs, layouts, places}

      write = fn {sources, dst, coding} ->
        Data.change(dst, &Native.preprocess(&1, sources, &2, recipe, coding, stream))
      end

      Buffer.produce(output, device, opts, fn dst ->
        sources
        |> calls(as_nchw.(dst), codings)
        |> Stream.map(write)
        |> Enum.find(:ok, &(&1 != :ok))
      end)
    end
  end

  # The frames of one call of the NIF share their coding, so a mix of them takes a call for each.
  defp calls({type, refs, layouts, places} = sources, dst, codings) do
    if match?([_, _ | _], Enum.dedup(codings)) do
      part =
        &binary_part(&1, &2 * div(byte_size(&1), length(refs)), div(byte_size(&1), length(refs)))

      for {{ref, coding}, at} <- Enum.with_index(Enum.zip(refs, codings)),
          do:
            {{type, [ref], part.(layouts, at), part.(places, at)}, View.slice(dst, [at..at]),
             coding}
    else
      [{sources, dst, List.first(codings)}]
    end
  end

  # The pictures' resources, and their layouts as the words that the NIF reads.
  defp pack([], refs, layouts), do: {:ok, Enum.reverse(refs), layouts}

  defp pack([picture | pictures], refs, layouts) do
    with %{shape: {h, w, c}, strides: {row, column, channel}, offset: offset} <- picture,
         {:ok, ref} <- Mat.ref(picture) do
      pack(pictures, [ref | refs], <<
        layouts::binary,
        h::64-native,
        w::64-native,
        c::64-native,
        word!(row)::64-native,
        word!(column)::64-native,
        word!(channel)::64-native,
        word!(offset)::64-native
      >>)
    else
      {:error, _} = error -> error
      malformed -> Options.malformed!("a mat with a stride for each axis", malformed)
    end
  end

  # One that does not fit becomes the largest, which is out of any buffer's bounds.
  defp word!(bytes) when bytes in 0..0x00FF_FFFF_FFFF_FFFF, do: bytes
  defp word!(bytes) when is_integer(bytes), do: -1
  defp word!(other), do: Options.malformed!("the mat's strides and offset to be integers", other)

  defp yuv!(nil), do: nil

  defp yuv!([first | _] = each) when is_list(first) and length(each) > 0,
    do: Enum.map(each, &Yuv.options!/1)

  defp yuv!(opts), do: Yuv.options!(opts)

  defp sources!(frames, each) when is_list(each) do
    if is_list(frames) and length(frames) == length(each) and length(frames) <= @max_batch,
      do: Enum.zip_with(frames, each, &Yuv.frame!/2),
      else:
        Options.malformed!(
          "a list of #{length(each)} frames, as :yuv has, and at most #{@max_batch}",
          frames
        )
  end

  defp sources!(list, yuv) when length(list) <= @max_batch, do: Enum.map(list, &source!(&1, yuv))

  defp sources!(%GpuMat{shape: shape} = mat, yuv) do
    cond do
      not if(yuv, do: Yuv.batch?(mat, yuv), else: match?({_, _, _, _}, shape)) ->
        [source!(mat, yuv)]

      elem(shape, 0) in 0..@max_batch ->
        sources!(Picture.unstack(mat), yuv)

      true ->
        too_many!(mat)
    end
  end

  defp sources!(other, _yuv), do: too_many!(other)

  @spec too_many!(term()) :: no_return()
  defp too_many!(other), do: Options.malformed!("at most #{@max_batch} pictures", other)

  defp source!(mat, nil) do
    %{shape: {h, w, _}} = picture = Picture.check!(mat, 1..4)
    {picture, {h, w}, nil}
  end

  defp source!(mat, yuv), do: Yuv.frame!(mat, yuv)

  defp type!(opts),
    do:
      opts |> Keyword.get(:type, :f32) |> Type.normalize!() |> Options.cast!({:in, @types}, :type)

  # The numbers of channels among the pictures that are not grey.
  defp counts(_mats, yuv, _opts) when yuv != nil, do: [3]

  defp counts(%GpuMat{shape: {0, _, _, count}}, nil, _opts),
    do: Enum.filter([count], &(&1 in 2..4))

  # Without a picture, the options say what the pictures would have had.
  defp counts([], nil, opts) do
    lists =
      for {key, list} when key in [:mean, :std, :scale, :pad] and length(list) in 1..4 <- opts,
          do: length(list)

    if opts[:channels], do: [], else: [List.first(lists, 3)]
  end

  defp counts(mats, nil, _opts),
    do: for(%{shape: {_, _, count}} when count > 1 <- mats, uniq: true, do: count)

  defp channels!(counts, wanted) do
    fewest = Enum.min(counts, fn -> 4 end)

    case {wanted, counts} do
      {nil, []} ->
        [0]

      {nil, [count]} ->
        Enum.to_list(0..(count - 1))

      {nil, _} ->
        raise ArgumentError,
              "the pictures have #{Enum.join(counts, " and ")} channels: choose with :channels"

      _ when length(wanted) in 1..4 ->
        Enum.map(wanted, &Options.cast!(&1, {:range, 0..(fewest - 1)}, :channels))

      _ ->
        Options.malformed!(":channels to be a list of 1 to 4 indices", wanted)
    end
  end

  # The filter, then four values each of: the source channel, the padding, and the factor and
  # addend that turn a level into `(level * scale - mean) / std`.
  defp recipe!(channels, {from, to}, opts) do
    {pad, pads} = @pads[from]
    each = &each!(Keyword.get(opts, &1, &2), &1, &3, length(channels))

    {scale, mean, std} =
      {each.(:scale, if(to == from, do: 1, else: 1 / 255), :float), each.(:mean, 0, :float),
       each.(:std, 1, :float)}

    if Enum.any?(std, &(abs(&1) < 1.0e-30)), do: Options.malformed!(":std not to be zero", std)
    four = &Enum.take(&1 ++ [&2, &2, &2], 4)
    over_std = &four.(Enum.zip_with(&1, std, fn value, std -> value / std end), 0.0)

    {Options.get!(opts, :filter, :linear, {:in, @filters}), four.(channels, 0),
     four.(Enum.map(each.(:pad, pad, pads), &(&1 / 1)), 0.0), over_std.(scale),
     over_std.(Enum.map(mean, &(-&1)))}
  end

  defp each!(values, name, kind, count) when length(values) == count,
    do: Enum.map(values, &Options.cast!(&1, kind, name))

  defp each!(value, name, kind, count) when is_number(value),
    do: each!(List.duplicate(value, count), name, kind, count)

  defp each!(other, name, _kind, count),
    do: Options.malformed!("#{inspect(name)} to be a number or a list of #{count}", other)
end

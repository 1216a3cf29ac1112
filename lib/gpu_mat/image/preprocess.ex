defmodule GpuMat.Image.Preprocess do
  @moduledoc false
  # Checks the options of `GpuMat.Image.preprocess/2` and `resize/3`, and turns them into one call
  # of the NIF. Both write through a view of the output in NCHW order.

  import GpuMat.Native.MatStruct
  alias GpuMat.{CudaStream, Error, Native}
  alias GpuMat.Args.{Options, Placement, Type}
  alias GpuMat.Image.{Fit, Picture}
  alias GpuMat.Memory.{Buffer, Data, View}
  alias GpuMat.Native.{Call, Mat}

  @max_batch 1_024
  @resizing [:fit, :crop_fraction, :crop_rounding, :filter, :pad]
  @filters [:nearest, :linear, :pillow_bilinear, :pillow_bicubic]
  @types [u: 8, f: 16, bf: 16, f: 32]
  # The types that `resize/3` takes, each with its default padding and the values that it can hold.
  @pads %{
    {:u, 8} => {114, {:range, 0..255}},
    {:u, 16} => {0, {:range, 0..65_535}},
    {:f, 32} => {0, :float}
  }

  @spec preprocess(term(), keyword()) ::
          {:ok, GpuMat.t(), [GpuMat.Image.placement()]} | {:error, Error.t()}
  def preprocess(pictures, opts) do
    Options.check!(
      opts,
      [:size, :channels, :scale, :mean, :std, :type, :layout] ++
        @resizing ++ Placement.derived_options()
    )

    {pictures, {height, width} = size} = {pictures!(pictures), Picture.size!(opts[:size])}
    {type, channels} = {type!(opts), channels!(pictures, opts[:channels])}
    {n, c, fit} = {length(pictures), length(channels), Fit.options!(opts)}
    fits = for %{shape: {h, w, _}} <- pictures, do: Fit.place({h, w}, size, fit)

    {shape, axes} =
      case Options.get!(opts, :layout, :nchw, {:in, [:nchw, :nhwc]}) do
        :nchw -> {{n, c, height, width}, [0, 1, 2, 3]}
        :nhwc -> {{n, height, width, c}, [0, 3, 1, 2]}
      end

    with {:ok, batch} <-
           run(
             pictures,
             fits,
             {type, shape},
             &View.permute(&1, axes),
             recipe!(channels, {{:u, 8}, type}, opts),
             opts
           ),
         do: {:ok, batch, Enum.zip_with(pictures, fits, &Fit.placement/2)}
  end

  @spec resize(term(), term(), keyword()) :: Call.result(GpuMat.t())
  def resize(mat, size, opts) do
    Options.check!(opts, @resizing ++ Placement.derived_options())

    {%{shape: {h, w, c}} = picture, {height, width}} =
      {Picture.check!(mat, 1..4, :any), Picture.size!(size)}

    unless is_map_key(@pads, mat.type),
      do: Options.malformed!("a :u8 mat, or one of :u16 or :f32", mat)

    shape = mat.shape |> put_elem(0, height) |> put_elem(1, width)

    as_batch = fn dst ->
      %{strides: {row, column, channel}} = Picture.check!(dst, 1..4, :any)
      %{dst | shape: {1, c, height, width}, strides: {0, channel, row, column}}
    end

    recipe = recipe!(channels!([picture], nil), {mat.type, mat.type}, opts)

    run(
      [picture],
      [Fit.place({h, w}, size, Fit.options!(opts))],
      {mat.type, shape},
      as_batch,
      recipe,
      opts
    )
  end

  defp run([first | _] = pictures, fits, output, as_nchw, recipe, opts) do
    stream = CudaStream.option!(opts)

    with {:ok, refs, numbers} <- pack(pictures, fits, [], <<>>),
         {:ok, device} <- Mat.device(first) do
      Buffer.produce(output, device, opts, fn dst ->
        Data.change(
          as_nchw.(dst),
          &Native.preprocess(&1, {first.type, refs, numbers}, &2, recipe, stream)
        )
      end)
    end
  end

  # The pictures' resources, and their layouts and places as the words that the NIF reads.
  defp pack([], [], refs, numbers), do: {:ok, Enum.reverse(refs), numbers}

  defp pack([picture | pictures], [{[rows, columns], [top, left]} | fits], refs, numbers) do
    with %{shape: {h, w, c}, strides: {row, column, channel}, offset: offset} <- picture,
         {:ok, ref} <- Mat.ref(picture) do
      pack(pictures, fits, [ref | refs], <<
        numbers::binary,
        h::64-native,
        w::64-native,
        c::64-native,
        word!(row)::64-native,
        word!(column)::64-native,
        word!(channel)::64-native,
        word!(offset)::64-native,
        rows::64-native,
        columns::64-native,
        top::64-native,
        left::64-native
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

  defp pictures!(mat_struct(shape: {n, _, _, _}) = batch) when n in 1..@max_batch,
    do: pictures!(Picture.unstack(batch))

  defp pictures!(mat_struct(shape: shape) = mat) when tuple_size(shape) != 4, do: pictures!([mat])

  defp pictures!(list) when length(list) in 1..@max_batch,
    do: Enum.map(list, &Picture.check!(&1, 1..4))

  defp pictures!(other), do: Options.malformed!("1 to #{@max_batch} pictures", other)

  defp type!(opts),
    do:
      opts |> Keyword.get(:type, :f32) |> Type.normalize!() |> Options.cast!({:in, @types}, :type)

  defp channels!(pictures, wanted) do
    counts = for %{shape: {_, _, count}} when count > 1 <- pictures, uniq: true, do: count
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

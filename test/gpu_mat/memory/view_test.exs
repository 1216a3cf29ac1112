defmodule GpuMat.Memory.ViewTest do
  use GpuMat.Test.Case

  # The oracle is nested lists, on which views are plain list operations.
  defp nest(list, []), do: hd(list)

  defp nest(list, [size | rest]),
    do: list |> Enum.chunk_every(div(length(list), size)) |> Enum.map(&nest(&1, rest))

  defp cut(nested, []), do: nested

  defp cut(nested, [index | rest]) when is_integer(index),
    do: nested |> Enum.at(index) |> cut(rest)

  defp cut(nested, [range | rest]), do: nested |> Enum.slice(range) |> Enum.map(&cut(&1, rest))
  defp flat(nested), do: nested |> List.wrap() |> List.flatten()

  defp random_cut(size) do
    first = Enum.random(0..(size - 1))

    Enum.random([
      first,
      first - size,
      0..-1//1,
      0..-1//1,
      first..Enum.random(first..(size - 1))//Enum.random(1..3)
    ])
  end

  defp random_view(mat, nested) do
    cuts = for size <- Tuple.to_list(mat.shape), do: random_cut(size)
    {sliced, nested} = {GpuMat.slice(mat, cuts), cut(nested, cuts)}
    order = Enum.shuffle(0..(tuple_size(sliced.shape) - 1)//1)
    view = GpuMat.permute(sliced, order)

    positions =
      List.foldr(Tuple.to_list(view.shape), [[]], fn size, rest ->
        for i <- 0..(size - 1), r <- rest, do: [i | r]
      end)

    {view,
     for(
       at <- positions,
       do: cut(nested, order |> Enum.zip(at) |> Enum.sort() |> Enum.map(&elem(&1, 1)))
     )}
  end

  test "random views download, clone, fill and write exactly their own elements" do
    :rand.seed(:exsss, 1)

    for _ <- 1..250 do
      bits = Enum.random([16, 32, 64])
      sizes = for _ <- 1..Enum.random(0..4)//1, do: Enum.random([1, 2, 3, 4, 8])
      values = Enum.to_list(1..Enum.product(sizes))
      pack = &for(value <- &1, into: <<>>, do: <<value::size(bits)-native>>)

      pitch =
        if sizes != [] and :rand.uniform(2) == 1,
          do: {Enum.random(0..(length(sizes) - 1)), :aligned}

      mat = GpuMat.upload!(pack.(values), {:u, bits}, List.to_tuple(sizes), pitch: pitch)
      {view, inside} = random_view(mat, nest(values, sizes))
      chosen = MapSet.new(flat(inside))

      assert GpuMat.download!(view) == pack.(inside)
      assert GpuMat.download!(GpuMat.clone!(view)) == pack.(inside)
      assert GpuMat.download!(GpuMat.clone!(view, device: :host)) == pack.(inside)
      GpuMat.fill!(view, 0xABCD)

      assert GpuMat.download!(mat) ==
               pack.(for value <- values, do: if(value in chosen, do: 0xABCD, else: value))

      GpuMat.write!(view, pack.(inside))
      assert GpuMat.download!(mat) == pack.(values)
    end
  end

  test "a permutation of eight axes reverses the bits of each index" do
    mat = GpuMat.upload!(Enum.to_list(0..255), :u8, Tuple.duplicate(2, 8))

    reversed =
      for i <- 0..255, into: <<>>, do: for(bit <- 0..7, into: <<>>, do: <<div(i, 2 ** bit)::1>>)

    assert mat |> GpuMat.permute(Enum.to_list(7..0//-1)) |> GpuMat.clone!() |> GpuMat.download!() ==
             reversed
  end

  test "a view shares its mat's reference" do
    mat = GpuMat.new!(:u8, {4, 4})
    view = mat |> GpuMat.slice([1..2]) |> GpuMat.reshape({8}) |> GpuMat.bitcast(:u32)
    assert {view.ref, view.shape, view.offset} == {mat.ref, {2}, 4}
    GpuMat.release(view)
    assert reason(GpuMat.download(mat)) == :released
  end

  test "reshape splits and joins strided axes where there is no gap" do
    {mat, bytes} = noise_mat({4, 6, 2}, pitch: 16)

    for {shape, strides} <- [{{4, 12}, {16, 1}}, {{2, 2, 3, 4}, {32, 16, 4, 1}}] do
      view = GpuMat.reshape(mat, shape)
      assert {view.strides, GpuMat.download!(view)} == {strides, bytes}
    end

    assert GpuMat.download!(GpuMat.reshape(mat, {1, 4, 1, :auto, 1})) == bytes
    assert_raise ArgumentError, ~r/clone it first/, fn -> GpuMat.reshape(mat, {48}) end
    assert_raise ArgumentError, ~r/48 elements/, fn -> GpuMat.reshape(mat, {5, :auto}) end
  end

  test "bitcast rescales the last axis and keeps the bytes" do
    {mat, bytes} = noise_mat({3, 8}, pitch: 12)
    wide = GpuMat.bitcast(mat, :f32)
    assert {wide.type, wide.shape, wide.strides} == {{:f, 32}, {3, 2}, {12, 4}}
    assert GpuMat.download!(wide) == bytes
    assert GpuMat.bitcast(wide, :u8) == mat
    assert GpuMat.bitcast(GpuMat.slice(wide, [0, 0]), :s32).shape == {}
  end

  test "an empty slice is a usable mat" do
    empty = GpuMat.slice(GpuMat.new!(:u8, {4, 4}), [4..3//1, 4..3//1])
    assert {empty.shape, GpuMat.download!(empty), GpuMat.contiguous?(empty)} == {{0, 0}, "", true}
  end

  test "an impossible view raises" do
    mat = GpuMat.new!(:u8, {4, 6})

    for impossible <- [
          &GpuMat.slice(&1, [4]),
          &GpuMat.slice(&1, [-5]),
          &GpuMat.slice(&1, [0..4]),
          &GpuMat.slice(&1, [3..0//-1]),
          &GpuMat.slice(&1, [0, 0, 0]),
          &GpuMat.slice(&1, :all),
          &GpuMat.permute(&1, [0, 0]),
          &GpuMat.permute(&1, [0]),
          &GpuMat.reshape(&1, {:auto, :auto}),
          &GpuMat.reshape(&1, [24]),
          &GpuMat.bitcast(&1, :u32),
          &GpuMat.bitcast(GpuMat.permute(&1, [1, 0]), :u16),
          &GpuMat.bitcast(GpuMat.slice(&1, [0, 1..4]), :u16),
          &GpuMat.slice(%{&1 | strides: {1}}, [0])
        ] do
      assert_raise ArgumentError, fn -> impossible.(mat) end
    end
  end
end

defmodule GpuMat.Memory.ConvertTest do
  use GpuMat.Test.Case
  alias GpuMat.Args.Type

  defp bytes(values, type), do: Enum.map_join(values, &Type.encode!(&1, type))
  defp mat(values, type), do: GpuMat.upload!(bytes(values, type), type, {length(values)})
  defp converted(mat, type, opts \\ []), do: GpuMat.download!(GpuMat.convert!(mat, type, opts))

  defp range({:u, bits}), do: {0, 2 ** bits - 1}
  defp range({:s, bits}), do: {-(2 ** (bits - 1)), 2 ** (bits - 1) - 1}
  defp saturate(value, type), do: value |> max(elem(range(type), 0)) |> min(elem(range(type), 1))
  defp integer_types, do: Enum.filter(types(), &(elem(&1, 0) in [:u, :s]))

  test "every pair of types scales and shifts" do
    for from <- types(), to <- types() do
      assert converted(mat([0, 1, 50], from), to, scale: 2, shift: 3) == bytes([3, 5, 103], to)
    end
  end

  test "between integers it is exact, and saturates" do
    for from <- integer_types(), to <- integer_types() do
      {low, high} = range(from)
      values = [low, low + 1, 0, 100, high - 1, high]
      assert converted(mat(values, from), to) == bytes(Enum.map(values, &saturate(&1, to)), to)
    end
  end

  test "floats round to even and saturate, and NaN is 0" do
    source = mat([0.5, 1.5, 2.5, -1.5, 1.0e30, :infinity, :neg_infinity, :nan], {:f, 32})

    for to <- integer_types() do
      assert converted(source, to) ==
               bytes(
                 Enum.map([0, 2, 2, -2, 2 ** 70, 2 ** 70, -(2 ** 70), 0], &saturate(&1, to)),
                 to
               )
    end
  end

  test "a double is rounded once to each smaller float" do
    values = [
      1 + 2 ** -11 + 2 ** -40,
      1 + 2 ** -8 + 2 ** -40,
      1 + 2 ** -11,
      -0.1,
      65_520.0,
      3.0e-8,
      1.0e-300,
      1.0e300,
      :neg_infinity
    ]

    for to <- [f: 16, bf: 16, f: 32] do
      assert converted(mat(values, {:f, 64}), to) == bytes(values, to)
      nan = GpuMat.convert!(mat([:nan], {:f, 64}), to)
      assert converted(nan, :u8, shift: 9) == <<0>>
    end
  end

  test "views, a scalar, an empty mat and the mat itself are taken" do
    {source, _} = noise_mat({5, 6, 7}, pitch: :aligned)
    view = source |> GpuMat.permute([2, 0, 1]) |> GpuMat.slice([1..6//2, 1..4])
    into = GpuMat.new!(:f32, {3, 4, 6}, pitch: 512)
    assert GpuMat.convert(view, :f32, into: into, stream: GpuMat.CudaStream.new!()) == {:ok, into}
    GpuMat.convert!(into, :f32, scale: 0.5, into: into)
    assert floats(into) == for(<<level <- GpuMat.download!(view)>>, do: level / 2)

    assert converted(GpuMat.new!(:u8, {}), :s16, shift: -2) == <<-2::16-native>>
    assert converted(GpuMat.new!(:u8, {0, 3}), :f32) == ""
    large = GpuMat.convert!(GpuMat.new!(:u8, {3_000_001}), :u16, shift: 258)
    assert GpuMat.download!(large) == :binary.copy(<<258::16-native>>, 3_000_001)
  end

  test "views of many blocks, at any alignment, are cloned and converted as their dense bytes are" do
    :rand.seed(:exsss, 2)
    {levels, _} = noise_mat({41, 67, 3, 5})

    for from <- [:u8, :f16, :bf16, :f32, :s32, :s64], _ <- 1..12 do
      mat = GpuMat.convert!(levels, from)
      cuts = for size <- [41, 67, 3, 5], do: Enum.random(0..1)..(size - 1)//Enum.random([1, 1, 2])
      {order, to} = {Enum.shuffle(0..3), Enum.random([:u8, :f16, :bf16, :f32, :s32, :s64])}
      view = &(&1 |> GpuMat.slice(cuts) |> GpuMat.permute(order))
      bytes = GpuMat.download!(view.(GpuMat.clone!(mat, device: :host)))
      dense = GpuMat.upload!(bytes, from, view.(mat).shape, device: :host)

      assert GpuMat.download!(GpuMat.clone!(view.(mat))) == bytes
      assert GpuMat.download!(view.(mat)) == bytes

      for opts <- [[], [scale: 0.5]],
          do: assert(converted(view.(mat), to, opts) == converted(dense, to, opts))
    end
  end

  test "a float gives the 16-bit float that its double gives" do
    :rand.seed(:exsss, 3)
    # Ties, and their neighbours, among all finite exponents.
    ends = [0, 1, 0x0FFF, 0x1000, 0x1001, 0x7FFF, 0x8000, 0x8001]
    bits = for _ <- 1..4_001, do: Enum.random([0, 0x8000]) + Enum.random(0..0x7F7F)
    bytes = for high <- bits, into: <<>>, do: <<high * 65_536 + Enum.random(ends)::32-native>>
    floats = GpuMat.upload!(bytes, :f32, {4_001})

    for to <- [:f16, :bf16],
        do: assert(converted(floats, to) == converted(GpuMat.convert!(floats, :f64), to))
  end

  test "bad input is refused" do
    square = GpuMat.new!(:u16, {4, 4})

    assert_raise ArgumentError, ~r/overlap/, fn ->
      GpuMat.convert(square, :u16, into: GpuMat.permute(square, [1, 0]))
    end

    assert_raise ArgumentError, ~r/aligned/, fn ->
      GpuMat.convert(%{square | shape: {1, 1}, offset: 1}, :u8)
    end

    assert_raise ArgumentError, ~r/:scale/, fn -> GpuMat.convert(square, :u8, scale: :two) end
    assert stat(:live_buffers) == 1
    handle = GpuMat.share!(square)
    assert reason(GpuMat.convert(square, :u16, into: square)) == :shared
    GpuMat.revoke!(handle)
  end
end

defmodule GpuMat.Args.TypeTest do
  use ExUnit.Case, async: true
  alias GpuMat.Args.Type

  test "floats are encoded as the VM encodes them" do
    :rand.seed(:exsss, 1)

    for _ <- 1..5_000 do
      x = (:rand.uniform() - 0.5) * :math.pow(2, Enum.random(-160..127))
      assert Type.encode!(x, {:f, 32}) == <<x::float-32-native>>
      assert Type.encode!(x, {:f, 64}) == <<x::float-64-native>>
    end
  end

  test "the table has the documented types, and no other type is taken for one of them" do
    assert Type.all() ==
             GpuMat.Test.Helpers.types() ++ [bool: 8, f: 8, f8_e4m3fn: 8, c: 64, c: 128]

    for type <- [{:f, 4}, {:bf, 32}, {:u, 128}, {:c, 32}] do
      assert_raise ArgumentError, ~r/a type/, fn -> Type.encode!(1, type) end
      assert_raise FunctionClauseError, fn -> Type.size(type) end
    end
  end

  defp decode(bytes, type) do
    mat = GpuMat.upload!(bytes, type, {div(byte_size(bytes), Type.size(type))}, device: :host)
    tap(GpuMat.to_list!(mat), fn _ -> GpuMat.release!(mat) end)
  end

  test "floats are decoded as the VM decodes them, subnormals and signed zeroes included" do
    :rand.seed(:exsss, 1)

    for bits <- [16, 32, 64],
        word <- [0, 1, 2 ** (bits - 1) | for(_ <- 1..5_000, do: :rand.uniform(2 ** bits) - 1)],
        <<(expected::float-size(bits) <- <<word::size(bits)>>)>> do
      assert [value] = decode(<<word::size(bits)-native>>, {:f, bits})
      assert <<value::float>> == <<expected::float>>
    end
  end

  test "decode is the inverse of encode" do
    for type <- GpuMat.Test.Helpers.types(), {kind, bits} = type do
      values =
        case kind do
          :u -> [0, 1, 2 ** bits - 1]
          :s -> [-(2 ** (bits - 1)), -1, 2 ** (bits - 1) - 1]
          _ -> [-2.5, 0.0, 1024.0, :nan, :infinity, :neg_infinity]
        end

      assert decode(Enum.map_join(values, &Type.encode!(&1, type)), type) === values
    end
  end

  test "16-bit floats round to nearest, ties to even, and overflow to infinity" do
    for {value, type, bits} <- [
          {1, {:f, 16}, 0x3C00},
          {-2.0, {:f, 16}, 0xC000},
          {65_519, {:f, 16}, 0x7BFF},
          {65_520, {:f, 16}, 0x7C00},
          {5.960464477539063e-8, {:f, 16}, 0x0001},
          {0, {:f, 16}, 0},
          {:nan, {:f, 16}, 0x7E00},
          {1.00390625, {:bf, 16}, 0x3F80},
          {1.01171875, {:bf, 16}, 0x3F82},
          {3.14159, {:bf, 16}, 0x4049},
          {:neg_infinity, {:bf, 16}, 0xFF80}
        ] do
      assert {value, Type.encode!(value, type)} == {value, <<bits::16-native>>}
    end
  end

  test "an integer must fit" do
    assert Type.encode!(-128, {:s, 8}) == <<128>>
    assert Type.encode!(2.0, {:u, 8}) == <<2>>

    for {value, type} <- [
          {256, {:u, 8}},
          {-1, {:u, 64}},
          {128, {:s, 8}},
          {0.5, {:s, 32}},
          {:nan, {:u, 8}}
        ] do
      assert_raise ArgumentError, ~r/whole number/, fn -> Type.encode!(value, type) end
    end
  end
end

defmodule GpuMat.Memory.ListsTest do
  use GpuMat.Test.Case
  import GpuMat, only: [from_list!: 2, to_list!: 1]

  defp message(call), do: assert_raise(ArgumentError, call).message

  test "lists of any depth, a single value and empty lists go there and back" do
    for {values, shape} <- [
          {7, {}},
          {[], {0}},
          {[[], []], {2, 0}},
          {[[[1, 2]], [[3, -4]]], {2, 1, 2}}
        ] do
      mat = from_list!(values, :s64)
      assert {mat.shape, to_list!(mat)} == {shape, values}
    end

    assert to_list!(GpuMat.new!(:u8, {0, 10 ** 12})) == []
    assert reason(GpuMat.to_list(GpuMat.new!(:u8, {10 ** 12, 0}))) == :limit
    assert to_list!(from_list!([0.1], :f32)) == [0.10000000149011612]
  end

  test "a ragged list or a bad value is named by its indices" do
    for {values, expected} <- [
          {[[[1], [2]], [[3], [4, 5]]], "a list of 1 at [1, 1], got: [4, 5]"},
          {[[1], 2], "a list of 1 at [1], got: 2"},
          {[1, [2]], "a single value at [1], got: [2]"},
          {[1 | 2], "ragged"},
          {[[1, 256]], "at [0, 1], expected a whole number from 0 to 255"},
          {[[[[[[[[[1]]]]]]]]], "at most 8"}
        ],
        do: assert(message(fn -> from_list!(values, :u8) end) =~ expected)
  end

  test "upload points a list of numbers to from_list" do
    for numbers <- [[101, 7592], [1, 2], [[0.5], [1.5]]],
        do: assert(message(fn -> GpuMat.upload(numbers, :s64, {2}) end) =~ "from_list")

    refute message(fn -> GpuMat.upload("ab", :s64, {2}) end) =~ "from_list"
  end

  test "fill takes a value for each channel, at any strides" do
    for type <- [:u8, :s16, :f32, :f64, :c128] do
      whole = GpuMat.new!(type, {2, 2, 3}, pitch: :aligned)
      GpuMat.fill!(whole, [1, 2, 3])
      GpuMat.fill!(whole |> GpuMat.slice([1, 0..1, 0..2//2]) |> GpuMat.permute([1, 0]), [8, 9])
      GpuMat.fill!(GpuMat.slice(whole, [0, 0]), [4, 5, 6])
      expected = [[[4, 5, 6], [1, 2, 3]], [[8, 2, 8], [9, 2, 9]]]
      assert to_list!(whole) == to_list!(from_list!(expected, type))
    end

    assert GpuMat.fill(GpuMat.new!(:u8, {2, 0}), []) == :ok
    assert GpuMat.fill(GpuMat.new!(:u8, {0, 2}), [1, 2]) == :ok

    for shape <- [{}, {4, 3}] do
      assert message(fn -> GpuMat.fill(GpuMat.new!(:u8, shape), [1]) end) =~
               "last axis of #{inspect(shape)}"
    end
  end

  test "errors from the native library print shapes as tuples" do
    mat = GpuMat.new!(:u8, {2, 3}, pitch: 4)
    assert message(fn -> GpuMat.write(mat, "a") end) =~ "shape {2, 3}"

    assert message(fn -> GpuMat.copy(mat, GpuMat.new!(:f32, {6})) end) =~
             "{:u, 8} {2, 3} to {:f, 32} {6}"

    assert {:error, error} = GpuMat.to_pointer(mat)
    assert error.message =~ "strides {4, 1}"
  end
end

defmodule GpuMat.PointCloudTest do
  use GpuMat.Test.Case
  import GpuMat.PointCloud

  @matrix [[0, -1, 0, 10], [2, 0, 0, 20], [0, 0.5, 1, -30], [0.0, 0.0, 0.0, 1.0]]

  defp f32(values), do: Enum.map_join(values, &GpuMat.Args.Type.encode!(&1, {:f, 32}))

  # The colours are signalling NaNs, which any arithmetic would change.
  defp points(count, lanes, move) do
    for n <- 1..count, into: "" do
      f32(move.([n, -2 * n, n / 4])) <>
        if(lanes == 4, do: <<0xFF800000 + n::32-native>>, else: "")
    end
  end

  defp moved([x, y, z]), do: [10 - y, 2 * x + 20, y / 2 + z - 30]

  test "each layout is moved in place, and a fourth lane keeps its bits" do
    for {shape, opts} <- [
          {{1001, 3}, []},
          {{1001, 4}, []},
          {{1001, 3}, [pitch: 16]},
          {{13, 77, 3}, [pitch: :aligned]},
          {{13, 77, 4}, [pitch: :aligned]},
          {{13, 77, 4}, [pitch: 77 * 16 + 4]}
        ] do
      lanes = elem(shape, tuple_size(shape) - 1)
      cloud = GpuMat.upload!(points(1001, lanes, & &1), :f32, shape, opts)
      into = GpuMat.new!(:f32, shape)
      assert transform(cloud, @matrix, into: into, stream: GpuMat.CudaStream.new!()) == :ok
      assert GpuMat.download!(cloud) == points(1001, lanes, & &1)
      transform!(cloud, Enum.take(@matrix, 3))

      for result <- [into, cloud],
          do: assert(GpuMat.download!(result) == points(1001, lanes, &moved/1))
    end
  end

  test "a view changes nothing around it" do
    whole = GpuMat.upload!(points(12, 4, & &1), :f32, {3, 4, 4})
    transform!(GpuMat.slice(whole, [1..1, 1..2]), @matrix)
    transform!(GpuMat.slice(whole, [2, 0..0, 0..2]), @matrix)
    transform!(GpuMat.slice(whole, [1..0//1]), @matrix)

    assert GpuMat.download!(whole) ==
             points(12, 4, &if(hd(&1) in [6, 7, 9], do: moved(&1), else: &1))
  end

  test "a point that is or becomes not finite is NaN throughout" do
    for colour <- ["", "rgba"] do
      odd =
        for point <- [[:nan, 1, 1], [1, :infinity, 1], [1, 1, :neg_infinity], [3.0e38, 1, 1]],
            do: [f32(point), colour]

      cloud = GpuMat.upload!(odd, :f32, {4, 3 + div(byte_size(colour), 4)})
      transform!(cloud, @matrix)
      assert GpuMat.download!(cloud) == :binary.copy(f32([:nan, :nan, :nan]) <> colour, 4)
    end
  end

  test "bad input is refused" do
    cloud = GpuMat.new!(:f32, {2, 4})

    assert GpuMat.with_open!(
             GpuMat.share!(cloud),
             &{reason(transform(&1, @matrix)), reason(transform(cloud, @matrix))}
           ) == {:read_only, :shared}

    for {mat, matrix} <- [
          {GpuMat.new!(:f32, {2, 5}), @matrix},
          {GpuMat.new!(:f64, {2, 3}), @matrix},
          {%{cloud | shape: {1, 4}, offset: 2}, @matrix},
          {cloud, List.flatten(@matrix)},
          {cloud, List.replace_at(@matrix, 3, [0, 0, 1, 1])},
          {cloud, List.replace_at(@matrix, 0, [1.0e39, 0, 0, 0])}
        ],
        do: assert_raise(ArgumentError, fn -> transform(mat, matrix) end)
  end
end

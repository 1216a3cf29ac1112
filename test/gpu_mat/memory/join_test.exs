defmodule GpuMat.Memory.JoinTest do
  use GpuMat.Test.Case

  defp joined(mats), do: Enum.map_join(mats, &GpuMat.download!/1)

  test "mats of any strides, alignment and number of rows are joined" do
    {source, _} = noise_mat({9, 6, 16}, pitch: {1, 32})
    {other, _} = noise_mat({16, 5, 6})
    dense = GpuMat.clone!(source)

    views = [
      source,
      GpuMat.slice(dense, [1..0//1]),
      GpuMat.slice(dense, [2..8//3]),
      GpuMat.permute(other, [1, 2, 0]),
      %{dense | shape: {2, 6, 16}, offset: 3},
      %{dense | strides: {0, 0, 1}},
      dense
    ]

    for type <- [:u8, :u16, :f32, :s64] do
      mats =
        for %{strides: {_, _, 1}} = view <- views do
          cast = GpuMat.bitcast(%{view | offset: 0}, type)
          %{cast | offset: view.offset}
        end

      assert GpuMat.download!(GpuMat.concatenate!(mats)) == joined(mats)
    end

    assert %{shape: {37, 6, 16}} = batch = GpuMat.concatenate!(views, pitch: {1, :aligned})
    assert GpuMat.download!(batch) == joined(views)

    into = GpuMat.permute(GpuMat.new!(:u8, {6, 16, 37}), [2, 0, 1])
    assert GpuMat.concatenate(views, into: into, stream: GpuMat.CudaStream.new!()) == {:ok, into}
    assert GpuMat.download!(into) == joined(views)
  end

  test "ten thousand mats, and large ones beside small ones, are joined" do
    {source, bytes} = noise_mat({10_000, 3, 4})
    rows = for row <- 0..9_999, do: GpuMat.slice(source, [row])
    assert GpuMat.download!(GpuMat.stack!(rows)) == bytes
    turned = GpuMat.stack!(Enum.map(rows, &GpuMat.permute(&1, [1, 0])))
    assert GpuMat.download!(GpuMat.permute(turned, [0, 2, 1])) == bytes

    mats = for size <- [1, 3_000_001, 14, 2 ** 22], do: elem(noise_mat({size}), 0)
    assert GpuMat.download!(GpuMat.concatenate!(mats)) == joined(mats)
  end

  test "scalars are stacked, and empty mats give an empty one" do
    scalars = for byte <- 1..3, do: GpuMat.upload!(<<byte>>, :u8, {})
    assert %{shape: {3}} = stacked = GpuMat.stack!(scalars)
    assert GpuMat.download!(stacked) == <<1, 2, 3>>
    empty = GpuMat.new!(:f32, {2, 0})
    assert GpuMat.concatenate!([empty, empty]).shape == {4, 0}
    assert_raise ArgumentError, ~r/stack/, fn -> GpuMat.concatenate(scalars) end
  end

  test "an error names the mat that differs, and leaves nothing" do
    [a, b, c] =
      mats = [GpuMat.new!(:u8, {2, 3}), GpuMat.new!(:u8, {1, 3}), GpuMat.new!(:s8, {2, 3})]

    for {message, call} <- [
          {"mat 2 is {:s, 8} {2, 3}", fn -> GpuMat.concatenate([a, b, c]) end},
          {"mat 1 is {:u, 8} {3}", fn -> GpuMat.concatenate([a, GpuMat.slice(a, [0])]) end},
          {"mat 1 is {:u, 8} {1, 3}", fn -> GpuMat.stack([a, b]) end},
          {"at least one mat", fn -> GpuMat.stack([]) end},
          {"at most 8", fn -> GpuMat.stack([GpuMat.reshape(b, {1, 1, 1, 1, 1, 1, 1, 3})]) end},
          {"overlap", fn -> GpuMat.concatenate([b, GpuMat.slice(a, [0..0])], into: a) end}
        ],
        do: assert(assert_raise(ArgumentError, call).message =~ message)

    GpuMat.release!(b)
    assert reason(GpuMat.concatenate([a, b])) == :released
    GpuMat.release_all!(mats)
    assert stat(:live_buffers) == 0
  end

  @tag needs(:gpu)
  test "mats on two devices are refused" do
    mats = [GpuMat.new!(:u8, {2}), GpuMat.new!(:u8, {2}, device: :host)]
    assert reason(GpuMat.concatenate(mats)) == :wrong_device
  end
end

defmodule GpuMat.PreviewTest do
  use GpuMat.Test.Case
  alias GpuMat.Image
  alias GpuMat.Args.Type
  alias GpuMat.Test.Python

  defp mat(values, type, shape),
    do: GpuMat.upload!(Enum.map(values, &Type.encode!(&1, Type.normalize!(type))), type, shape)

  defp values(mat, opts \\ []), do: GpuMat.preview!(mat, opts).values
  defp count(values), do: values |> List.wrap() |> List.flatten() |> Enum.count(&(&1 != :...))

  describe "preview" do
    test "shows all of a small mat, through any view" do
      small = mat(1..24, :s16, {2, 3, 4})
      assert values(GpuMat.slice(small, [1, 0..2//2])) == [[13, 14, 15, 16], [21, 22, 23, 24]]
      assert values(small |> GpuMat.permute([2, 1, 0]) |> GpuMat.slice([3, 2])) == [12, 24]
      assert values(GpuMat.slice(small, [1, 1, 1])) == 18
      assert values(GpuMat.new!(:u8, {2, 0})) == [[], []]
      assert values(GpuMat.new!(:u8, {0, 2})) == []
    end

    test "shows the ends of a large one, within the limit at any rank" do
      assert values(mat(1..900, :u32, {30, 30}), edge: 1) == [
               [1, :..., 30],
               :...,
               [871, :..., 900]
             ]

      assert values(mat(1..9, :u8, {9}), limit: 3) == [1, 2, :..., 9]

      for shape <- [{7, 7, 7, 7, 7, 7, 7, 7}, {1080, 1920, 3}, {10 ** 8}], limit <- [1, 7, 200] do
        assert count(values(GpuMat.new!(:u8, shape), limit: limit)) in 1..limit
      end

      assert values(GpuMat.new!(:u8, {10 ** 12, 0}), edge: 1) == [[], :..., []]
    end

    test "gives floats their shortest form, and names the others" do
      for type <- [:f16, :bf16, :f32, :f64] do
        given = [0.1, -2.5, 300.0, :nan, :infinity, :neg_infinity]
        assert values(mat(given, type, {6})) === given
      end
    end

    test "prints, and keeps no memory", %{device: device} do
      preview = in_process(fn -> GpuMat.preview!(mat(1..250, :u8, {2, 125}), edge: 2) end)
      eventually(fn -> stat(:live_buffers) == 0 end)

      assert inspect(preview, pretty: true, width: 30) == """
             #GpuMat.Preview<
               u8[2][125] on #{inspect(device)}
               [
                 [1, 2, ..., 124, 125],
                 [126, 127, ..., 249, 250]
               ]
             >\
             """
    end
  end

  describe "to_png" do
    @describetag needs(:pillow)

    setup do: [python: Python.start_with_pictures()]

    defp seen(python, mat, opts \\ []) do
      code = "it = Image.open(io.BytesIO(data)); reply = f'{it.mode} {np.asarray(it).tolist()}'"
      Python.ask(python, code, Image.to_png!(mat, opts))
    end

    test "Pillow reads the same pixels, with any channels", %{python: python} do
      assert seen(python, mat(1..4, :u8, {2, 2})) == "L [[1, 2], [3, 4]]"
      assert seen(python, mat(1..4, :u8, {1, 2, 2})) == "LA [[[1, 2], [3, 4]]]"

      assert seen(python, GpuMat.permute(mat(1..6, :u8, {3, 1, 2}), [1, 2, 0])) ==
               "RGB [[[1, 3, 5], [2, 4, 6]]]"

      assert seen(python, mat(1..4, :u8, {1, 1, 4}), mode: :bgr) == "RGBA [[[3, 2, 1, 4]]]"
    end

    test "other types are stretched over their range, or the one given", %{python: python} do
      assert seen(python, mat([-1, 0.2, 1, :nan, :infinity], :f32, {1, 5})) ==
               "L [[0, 153, 255, 0, 255]]"

      assert seen(python, mat([1000, 1200, 2000], :u16, {1, 3})) == "L [[0, 51, 255]]"
      assert seen(python, mat([0, 1, 9], :u8, {1, 3}), range: {0, 1}) == "L [[0, 255, 255]]"
      assert seen(python, mat([-1.0e308, 1.0e308], :f64, {1, 2})) == "L [[0, 255]]"
      assert seen(python, mat([5, 5], :s32, {1, 2})) == "L [[0, 0]]"
      assert seen(python, mat([:nan], :f16, {1, 1})) == "L [[0]]"
    end

    test "a large picture is scaled down, and nothing is left over", %{python: python} do
      wide = GpuMat.new!(:f32, {2, 60_000})
      GpuMat.fill!(GpuMat.slice(wide, [0..1, 30_000..-1//1]), 1)
      assert seen(python, wide, max_side: 4) == "L [[0, 32, 223, 255]]"
      assert stat(:live_buffers) == 1

      for opts <- [[range: {1, 1}], [range: 5], [max_side: 0], [mode: :gray]],
          do: assert_raise(ArgumentError, fn -> Image.to_png(wide, opts) end)
    end
  end
end

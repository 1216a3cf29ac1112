defmodule GpuMat.Image.FilesTest do
  # Encoded files in `preprocess`, by itself and in a pool.
  use GpuMat.Test.Case
  import GpuMat.Test.Pools
  alias GpuMat.{Image, JPEG, Python}

  defp jpeg({height, width}, orientation \\ 1, opts \\ []) do
    mat = GpuMat.upload!(noise(height * width * 3, width), :u8, {height, width, 3}, device: :host)
    <<0xFF, 0xD8, rest::binary>> = JPEG.encode!(mat, opts)
    GpuMat.release!(mat)

    exif =
      <<"Exif", 0, 0, "MM", 0, 42, 8::32, 1::16, 0x112::16, 3::16, 1::32, orientation::16, 0::48>>

    <<0xFF, 0xD8, 0xFF, 0xE1, byte_size(exif) + 2::16, exif::binary, rest::binary>>
  end

  defp cut(file), do: binary_part(file, 0, byte_size(file) - 300)
  defp decoded, do: Enum.sum(Map.values(JPEG.stats()))

  defp result(items, opts) do
    {batch, placements} = Image.preprocess!(items, opts)
    tap({GpuMat.download!(batch), placements}, fn _ -> GpuMat.release!(batch) end)
  end

  test "files give what their pictures give, for any size, orientation, fit and filter" do
    :rand.seed(:exsss, 1)
    side = fn most -> Enum.random([1, 7, :rand.uniform(most), :rand.uniform(most)]) end

    for _ <- 1..60 do
      files =
        for _ <- 1..4,
            do: jpeg({side.(400), side.(400)}, :rand.uniform(8), subsample: :rand.uniform(3) > 1)

      fit = Enum.random([[], [fit: :letterbox], [fit: :crop], [fit: :crop, crop_fraction: 0.3]])
      filter = Enum.random([:nearest, :linear, :pillow_bilinear, :pillow_bicubic])
      opts = [size: {side.(90), side.(90)}, filter: filter, type: :u8] ++ fit
      orient = [orient: :rand.uniform(4) > 1]
      from_files = result(files, orient ++ opts)
      pictures = Image.decode_batch!(files, orient)
      assert {opts, from_files == result(pictures, opts)} == {opts, true}
      GpuMat.release_all!(pictures)
    end

    assert stat(:live_buffers) == 0
  end

  test "files of any format go beside pictures, and on their device" do
    picture = GpuMat.upload!(noise(20 * 30 * 3), :u8, {20, 30, 3}, device: :host)
    {png, jpeg} = {Image.to_png!(picture), jpeg({33, 17})}
    {batch, _} = Image.preprocess!([png, picture, jpeg], size: {8, 8})
    assert batch.device == :host
    assert [same, same, last] = GpuMat.to_list!(batch)

    assert [^last] =
             GpuMat.to_list!(elem(Image.preprocess!(jpeg, size: {8, 8}, device: :host), 0))

    assert_raise ArgumentError, fn ->
      Image.preprocess([jpeg], size: {8, 8}, yuv: [format: :nv12])
    end
  end

  test "a bad file is an error that names its row, and leaves nothing" do
    {good, into} = {jpeg({64, 64}), GpuMat.new!(:f32, {3, 3, 8, 8})}

    for {bad, opts, reason} <- [
          {cut(good), [], :invalid_image},
          {"%PDF-1.7", [], :invalid_image},
          {jpeg({65, 64}), [max_pixels: 64 * 64], :limit}
        ] do
      assert {:error, %{reason: ^reason, row: 1, message: "row 1: " <> _}} =
               Image.preprocess([good, bad, good], [size: {8, 8}, into: into] ++ opts)
    end

    assert_raise ArgumentError, fn -> Image.preprocess([good], size: {8, 8}, std: 0) end
    eventually(fn -> assert stat(:live_buffers) == 1 end)
    assert Enum.uniq(floats(into)) == [0.0]
  end

  describe "in a pool" do
    @describetag needs(:python)
    @describetag :tmp_dir

    defp start(dir) do
      prepare = fn [files] ->
        {pixels, _} = Image.preprocess!(files, size: {1, 1}, type: :u8)
        [GpuMat.to_list!(pixels)]
      end

      start_script(dir, "def same(rows): return rows", batch: [same: [prepare: prepare]])
    end

    defp answers(pool, dir, rows) do
      calls = for files <- rows, do: fn -> Python.call(pool, :same, [files], timeout: 30_000) end
      {Enum.map(calls, & &1.()), decoded(), together(pool, dir, calls), decoded()}
    end

    test "bad files fail their own callers, and no good one is decoded twice", %{tmp_dir: dir} do
      [a, b, c, d] = for width <- 40..43, do: jpeg({40, width})
      rows = [[a], [b, cut(a)], ["text"], [c, d], [cut(b)], [a]]
      {alone, before, together, later} = answers(start(dir), dir, rows)
      assert [{:ok, _}, {:error, %{row: 1}}, {:error, %{row: 0}}, {:ok, _} | _] = alone
      assert together == alone
      assert later - before == 5
    end

    test "a prepare that moves the rows blames no other caller", %{tmp_dir: dir} do
      [a, b] = for width <- 40..41, do: jpeg({40, width})

      prepare = fn [files] ->
        {pixels, _} = Image.preprocess!(Enum.reverse(files), size: {1, 1}, type: :u8)
        [Enum.reverse(GpuMat.to_list!(pixels))]
      end

      pool = start_script(dir, "def same(rows): return rows", batch: [same: [prepare: prepare]])
      {alone, _, together, _} = answers(pool, dir, [[cut(a)], [a], [b]])
      assert [{:error, _}, {:ok, _}, {:ok, _}] = together
      assert together == alone
    end
  end
end

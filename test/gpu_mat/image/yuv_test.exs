defmodule GpuMat.Image.YuvTest do
  use GpuMat.Test.Case
  alias GpuMat.Image
  alias GpuMat.Test.Python

  @formats [:nv12, :i420, :yuyv]
  @filters [:nearest, :linear, :pillow_bilinear, :pillow_bicubic]

  defp shape(:yuyv, h, w), do: {h, w, 2}
  defp shape(_planar, h, w), do: {h + div(h + 1, 2), w}

  test "a turned frame gives the turned picture, in each format, filter and crop" do
    turn = fn rows -> rows |> Enum.reverse() |> Enum.zip_with(& &1) end

    for format <- [:p010, :i444 | @formats],
        rotation <- [0, 90, 180, 270],
        mirror? <- [false, true] do
      shape = if format == :i444, do: {42, 22}, else: shape(format, 14, 22)
      type = if format == :p010, do: :u16, else: :u8

      frame =
        GpuMat.upload!(
          noise(Tuple.product(shape) * if(type == :u16, do: 2, else: 1)),
          type,
          shape
        )

      stored = [format: format, size: {11, 19}]
      yuv = [rotation: rotation, mirror: mirror?] ++ stored
      rows = GpuMat.to_list!(Image.from_yuv!(frame, stored))
      rows = if mirror?, do: Enum.map(rows, &Enum.reverse/1), else: rows
      rows = Enum.at(Stream.iterate(rows, turn), div(rotation, 90))
      assert GpuMat.to_list!(Image.from_yuv!(frame, yuv)) == rows
      picture = GpuMat.from_list!(rows, :u8)

      for filter <- @filters, opts = [size: {7, 9}, filter: filter, fit: :letterbox] do
        both = &{GpuMat.download!(elem(&1, 0)), elem(&1, 1)}

        assert both.(Image.preprocess!(frame, [yuv: yuv] ++ opts)) ==
                 both.(Image.preprocess!(picture, opts))

        boxes = [{1, 2, 8, 9}, {3, 0, 11, 5}]

        assert both.(Image.crops!(frame, boxes, [yuv: yuv] ++ opts)) ==
                 both.(Image.crops!(picture, boxes, opts))
      end
    end
  end

  test "each frame of a batch may have options of its own" do
    {{wide, _}, deep} = {noise_mat({12, 20}), GpuMat.upload!(noise(2 * 9 * 6), :u16, {9, 6})}
    each = [[format: :nv12], [format: :p010, matrix: :bt2020], [format: :i420, rotation: 90]]
    pixels = &GpuMat.download!(elem(Image.preprocess!(&1, size: {5, 5}, yuv: &2), 0))

    assert pixels.([wide, deep, wide], each) ==
             Enum.join(Enum.zip_with([wide, deep, wide], each, pixels))

    assert_raise ArgumentError, ~r/a list of 3 frames/, fn -> pixels.([wide], each) end
  end

  defp start_python,
    do: tap(Python.start_with_pictures(), &("" = Python.ask(&1, "from frames import *")))

  # Noise within these levels. Python gets it as `a`.
  defp frame(python, shape, low..high//1) do
    bytes =
      for <<n <- noise(Tuple.product(shape))>>, into: "", do: <<low + rem(n, high - low + 1)>>

    sides = Enum.join(Tuple.to_list(shape), ",")
    "" = Python.ask(python, "a = np.frombuffer(data, 'uint8').reshape(#{sides}).copy()", bytes)
    GpuMat.upload!(bytes, :u8, shape, pitch: :aligned)
  end

  defp worst(python, mat, code), do: elem(Python.difference(python, mat, code), 1)

  test "the default matrix goes by each frame's size, in a batch too" do
    frames =
      for {{h, w}, matrix} <- [{{576, 720}, :bt601}, {{578, 8}, :bt709}, {{4, 1280}, :bt709}] do
        {frame, _} = noise_mat(shape(:nv12, h, w))
        picture = &GpuMat.download!(Image.from_yuv!(frame, [format: :nv12] ++ &1))
        assert picture.([]) == picture.(matrix: matrix)
        {frame, matrix}
      end

    pixels = &GpuMat.download!(elem(Image.preprocess!(&1, size: {9, 9}, yuv: &2), 0))
    alone = for {frame, matrix} <- frames, do: pixels.([frame], format: :nv12, matrix: matrix)
    assert pixels.(Enum.map(frames, &elem(&1, 0)), format: :nv12) == Enum.join(alone)
  end

  @tag needs(:pillow)
  test "each format is within a level of OpenCV's picture" do
    python = start_python()

    # OpenCV raises luma under 16 to 16, and FFmpeg does not. 70 rows split I420's planes mid-row.
    for format <- @formats, {h, w} <- [{2, 2}, {70, 130}, {360, 640}] do
      mat = frame(python, shape(format, h, w), 16..255)
      picture = Image.from_yuv!(mat, format: format, matrix: :bt601)
      assert worst(python, picture, "by_opencv(a, '#{format}')") <= 1
    end
  end

  @tag needs([:pillow, :av])
  test "each format, matrix and range is within a level of FFmpeg's picture" do
    python = start_python()

    # FFmpeg's sums overflow for luma and chroma that are both past the limited range.
    for format <- @formats, matrix <- [:bt601, :bt709], range <- [:limited, :full] do
      mat = frame(python, shape(format, 120, 200), 0..if(range == :full, do: 255, else: 235))
      picture = Image.from_yuv!(mat, format: format, matrix: matrix, range: range)
      expected = "by_ffmpeg(wrapped(a, '#{format}'), '#{matrix}', '#{range}')"
      assert worst(python, picture, expected) <= 1, inspect({format, matrix, range})
    end
  end

  @tag needs([:pillow, :av])
  test "FFmpeg's own planes of an odd size are a frame, with :size" do
    python = start_python()

    for format <- @formats do
      "" = Python.ask(python, "f = converted(scene(149, 227), '#{format}')")
      pitch = String.to_integer(Python.ask(python, "reply = f.planes[0].line_size"))

      # Each plane's rows are cut or padded to the pitch that the luma's implies.
      planes = """
      pitches = [#{pitch}] + [#{pitch} // max(len(f.planes) - 1, 1)] * 2
      rows = [np.frombuffer(it, 'uint8').reshape(-1, it.line_size) for it in f.planes]
      reply = b''.join(np.pad(it, [(0, 0), (0, n)])[:, :n].tobytes() for it, n in zip(rows, pitches))
      """

      width = if format == :yuyv, do: div(pitch, 2), else: pitch
      mat = GpuMat.upload!(Python.ask(python, planes), :u8, shape(format, 149, width))
      picture = Image.from_yuv!(mat, format: format, matrix: :bt601, size: {149, 227})

      # Chroma has half the resolution, which shows at the edges of the scene's bright corner.
      assert {mean, most} = Python.difference(python, picture, "np.asarray(scene(149, 227))")
      assert mean < 1.5 and most < 20
    end
  end

  test "levels outside the range are clamped, and :mode orders the colours" do
    frame = GpuMat.from_list!([[[0, 0], [255, 0]], [[0, 255], [255, 255]]], :u8)
    rgb = [[[0, 77, 0], [49, 255, 8]], [[209, 0, 250], [255, 184, 255]]]
    assert GpuMat.to_list!(Image.from_yuv!(frame, format: :yuyv, matrix: :bt709)) == rgb

    assert GpuMat.to_list!(Image.from_yuv!(frame, format: :yuyv, matrix: :bt709, mode: :bgr)) ==
             for(row <- rgb, do: Enum.map(row, &Enum.reverse/1))
  end

  test "one pass gives the bytes that the host gives by way of RGB pictures" do
    :rand.seed(:exsss, 17)
    side = fn -> :rand.uniform(Enum.random([3, 40, 200])) end

    # 55 frames need a second launch. The last size shrinks too much for a tile.
    for format <- @formats, filter <- @filters, count <- [1, 1, 3, 55, :tall] do
      sizes =
        if count == :tall, do: [{901, 30}], else: for(_ <- 1..count, do: {side.(), 2 * side.()})

      frames =
        for {h, w} <- sizes,
            do: elem(noise_mat(shape(format, h, w), Enum.random([[], [pitch: :aligned]])), 0)

      yuv = [
        format: format,
        matrix: Enum.random([:bt601, :bt709]),
        range: Enum.random([:limited, :full])
      ]

      opts = [
        size: if(count in [55, :tall], do: {9, 35}, else: {side.(), side.()}),
        filter: filter,
        fit: Enum.random([:stretch, :letterbox, :crop]),
        channels: for(_ <- 1..Enum.random(1..4), do: Enum.random(0..2)),
        type: Enum.random([:u8, :f16, :f32]),
        layout: Enum.random([:nchw, :nhwc])
      ]

      pictures = for it <- frames, do: Image.from_yuv!(GpuMat.clone!(it, device: :host), yuv)
      {expected, placements} = Image.preprocess!(pictures, opts)
      assert {batch, ^placements} = Image.preprocess!(frames, [yuv: yuv] ++ opts)
      assert GpuMat.download!(batch) == GpuMat.download!(expected), inspect({sizes, yuv, opts})
      GpuMat.release_all([frames, pictures, batch, expected])
    end
  end

  test "a mat with one more axis is a batch, and a padded frame shows only its :size" do
    for format <- @formats do
      {frames, _} = noise_mat(Tuple.insert_at(shape(format, 16, 24), 0, 2))
      opts = [size: {11, 21}, type: :u8, layout: :nhwc, yuv: [format: format, size: {11, 21}]]
      {batch, [_, _]} = Image.preprocess!(frames, opts)
      whole = Image.from_yuv!(GpuMat.slice(frames, [1]), format: format)

      assert GpuMat.download!(GpuMat.slice(batch, [1])) ==
               GpuMat.download!(GpuMat.slice(whole, [0..10, 0..20]))
    end
  end

  test "what is no frame is refused, and nothing is left" do
    for {shape, opts, message} <- [
          {{6, 4}, [], ":format"},
          {{6, 4}, [format: :p016], ":format"},
          {{7, 4}, [format: :nv12], "height \\* 3 / 2"},
          {{6, 5}, [format: :i420], "even width"},
          {{0, 4}, [format: :nv12], "sides of 1"},
          {{6, 4}, [format: :yuyv], "height, width, 2"},
          {{4, 4, 3}, [format: :nv12], "a frame of :nv12"},
          {{6, 4}, [format: :nv12, size: {5, 4}], "within the frame's"},
          {{6, 4}, [format: :nv12, size: false], "the size"},
          {{6, 4}, [format: :nv12, matrix: :bt2100], ":matrix"},
          {{6, 4}, [format: :nv12, range: :tv], ":range"}
        ],
        mat = GpuMat.new!(:u8, shape),
        call <- [
          fn -> Image.from_yuv(mat, opts) end,
          fn -> Image.preprocess([mat], size: {2, 2}, yuv: opts) end,
          fn -> Image.crops(mat, [], size: {2, 2}, yuv: opts) end
        ] do
      assert_raise ArgumentError, ~r/#{message}/, call
    end

    deep = GpuMat.new!(:u16, {6, 4})
    assert_raise ArgumentError, ~r/:u8 mat/, fn -> Image.from_yuv(deep, format: :nv12) end

    for yuv <- [:nv12, false] do
      assert_raise ArgumentError, ~r/keyword list/, fn ->
        Image.preprocess(deep, size: {2, 2}, yuv: yuv)
      end
    end

    short = %{GpuMat.new!(:u8, {4, 4}) | shape: {6, 4}}
    assert reason(Image.from_yuv(short, format: :nv12)) == :out_of_bounds
  end
end

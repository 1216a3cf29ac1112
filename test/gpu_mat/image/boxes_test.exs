defmodule GpuMat.Image.BoxesTest do
  use GpuMat.Test.Case
  alias GpuMat.Image

  @filters [:nearest, :linear, :pillow_bilinear, :pillow_bicubic]

  # Boxes of a picture that is 30 high and 40 wide, and the pixels that each stands for.
  @awkward [
    {{2, 3, 10, 20}, {2, 3, 10, 20}},
    {[2.7, 3.2, 9.1, 19.9], {2, 3, 10, 20}},
    {{-3, -0.5, 5, 5}, {0, 0, 5, 5}},
    {{35, 25, 1.0e30, 99}, {35, 25, 40, 30}},
    {{10, 20, 2, 3}, {2, 3, 10, 20}},
    {{:neg_infinity, 4, :infinity, 5}, {0, 4, 40, 5}},
    {{7.25, 7.25, 7.5, 7.5}, {7, 7, 8, 8}},
    {{1, 1, :nan, 9}, nil},
    {{5, 1, 5.0, 9}, nil},
    {{-9, 1, -2, 9}, nil},
    {{1, 30, 9, 31}, nil}
  ]

  defp random_boxes(count, {h, w}) do
    at = fn side -> (:rand.uniform() * 1.4 - 0.2) * side end
    for _ <- 1..count, do: {at.(w), at.(h), at.(w), at.(h)}
  end

  defp cut(picture, {left, top, right, bottom}),
    do: GpuMat.slice(picture, [top..(bottom - 1), left..(right - 1)])

  test "a detector's boxes become pixels of the picture, from a list or a mat" do
    {picture, _} = noise_mat({30, 40, 3})
    {boxes, edges} = Enum.unzip(@awkward)
    lists = for box <- boxes, do: if(is_tuple(box), do: Tuple.to_list(box), else: box)
    with_scores = GpuMat.from_list!(Enum.map(lists, &(&1 ++ [0.9])), :f32)

    for boxes <- [
          boxes,
          GpuMat.slice(with_scores, [0..-1//1, 0..3]),
          GpuMat.from_list!(lists, :f64, device: :host)
        ] do
      {batch, placements} = Image.crops!(picture, boxes, size: {4, 6})
      assert {batch.shape, Enum.map(placements, & &1.box)} == {{11, 3, 4, 6}, edges}
    end
  end

  test "each row is what the host makes of that part of the picture, or else padding" do
    :rand.seed(:exsss, 17)

    # A launch takes 120 boxes.
    for filter <- @filters,
        fit <- [:stretch, :letterbox, :crop],
        count <- [1, 9, 121],
        yuv <- [nil, [format: Enum.random([:nv12, :i420])]] do
      {mat, _} = noise_mat(if(yuv, do: {135, 110}, else: {90, 110, 3}), pitch: :aligned)
      on_host = GpuMat.clone!(mat, device: :host)
      picture = if yuv, do: Image.from_yuv!(on_host, yuv), else: on_host
      opts = [size: {17, 35}, filter: filter, fit: fit, type: :u8, pad: 9]
      {batch, placements} = Image.crops!(mat, random_boxes(count, {90, 110}), [yuv: yuv] ++ opts)
      blank = GpuMat.upload!(<<9, 9, 9>>, :u8, {1, 1, 3}, device: :host)
      parts = for %{box: box} <- placements, do: if(box, do: cut(picture, box), else: blank)

      assert GpuMat.download!(batch) == GpuMat.download!(elem(Image.preprocess!(parts, opts), 0)),
             inspect({opts, count, yuv})
    end

    for filter <- @filters do
      opts = [size: {1, 2}, filter: filter, pad: 51, mean: 0.2]
      {batch, _} = Image.crops!(GpuMat.new!(:u8, {4, 4}), [{:nan, 0, 1, 1}], opts)
      assert [a, a] = floats(batch)
      assert_in_delta a, 0, 1.0e-6
    end
  end

  test "no boxes and no pictures give a batch without rows", %{device: device} do
    picture = GpuMat.new!(:u8, {30, 40, 3})

    for none <- [[], GpuMat.new!(:f32, {0, 4}), GpuMat.new!(:f32, {0})], filter <- @filters do
      assert {%{shape: {0, 3, 4, 6}}, []} =
               Image.crops!(picture, none, size: {4, 6}, filter: filter)

      assert Image.unmap(none, %{scale_x: 1, scale_y: 1, pad_x: 0, pad_y: 0}) == []
      assert Image.draw_boxes(picture, none) == :ok
    end

    assert GpuMat.download!(picture) == <<0::(30*40)*24>>

    for {pictures, opts, shape} <- [
          {[], [], {0, 3, 4, 6}},
          {[], [layout: :nhwc, channels: [3, 0]], {0, 4, 6, 2}},
          {[], [mean: [0.5]], {0, 1, 4, 6}},
          {[], [yuv: [format: :nv12]], {0, 3, 4, 6}},
          {GpuMat.new!(:u8, {0, 9, 9, 4}), [], {0, 4, 4, 6}}
        ] do
      assert {%{shape: ^shape, device: ^device} = batch, []} =
               Image.preprocess!(pictures, [size: {4, 6}] ++ opts)

      assert GpuMat.download!(batch) == ""
    end
  end

  test "unmap undoes each fit, of a picture and of a box" do
    picture = GpuMat.new!(:u8, {90, 160, 3})

    for {fit, corners} <- [
          stretch: {0, 0, 64, 64},
          letterbox: {0, 14, 64, 50},
          crop: {-24, 0, 89, 64}
        ] do
      {_, [whole]} = Image.preprocess!(picture, size: {64, 64}, fit: fit)
      {_, [part]} = Image.crops!(picture, [{40, 30, 120, 75}], size: {64, 64}, fit: fit)

      for {placement, expected} <- [{whole, [0, 0, 160, 90]}, {part, [40, 30, 120, 75]}],
          [box] = Image.unmap([corners], placement),
          {found, wanted} <- Enum.zip(Tuple.to_list(box), expected),
          do: assert_in_delta(found, wanted, 1.0e-9)
    end

    halved = %{scale_x: 0.5, scale_y: 0.5, pad_x: 0, pad_y: 2}

    assert Image.unmap([{9, :nan, -3, 1}, [1.7e308, :neg_infinity, -(10 ** 400), 2]], halved) ==
             [{18.0, :nan, -6.0, -2.0}, {:infinity, :neg_infinity, :neg_infinity, 0.0}]

    assert Image.unmap(GpuMat.from_list!([[1, 2, 3, 4]], :s64), halved) == [{2.0, 0.0, 6.0, 4.0}]
  end

  test "outlines lie just inside the edges, and nothing else is written" do
    :rand.seed(:exsss, 17)
    # A launch takes 500 boxes.
    many = List.duplicate({0, 0, 1, 1}, 500) ++ random_boxes(3, {30, 40})

    for boxes <- [Enum.map(@awkward, &elem(&1, 0)), many], thickness <- [1, 3, 65_535] do
      {canvas, bytes} = noise_mat({32, 42, 4})
      picture = cut(canvas, {1, 1, 41, 31})
      {_, placements} = Image.crops!(picture, Enum.uniq(boxes), size: {1, 1})
      :ok = Image.draw_boxes(picture, boxes, color: {1, 2, 3}, thickness: thickness)

      drawn? = fn x, y ->
        Enum.any?(placements, fn %{box: box} ->
          with {left, top, right, bottom} <- box,
               do:
                 Enum.min([x - left, y - top, right - 1 - x, bottom - 1 - y]) in 0..(thickness - 1)
        end)
      end

      expected =
        for y <- 0..31, x <- 0..41, into: "" do
          <<color::binary-3, alpha>> = binary_part(bytes, (y * 42 + x) * 4, 4)
          if drawn?.(x - 1, y - 1), do: <<1, 2, 3, alpha>>, else: <<color::binary, alpha>>
        end

      assert GpuMat.download!(canvas) == expected
    end
  end

  test "bad boxes and pens are refused, and nothing is drawn or left" do
    picture = GpuMat.new!(:u8, {4, 4, 3})
    placement = %{scale_x: 1.0, scale_y: 1.0, pad_x: 0, pad_y: 0}

    for boxes <- [
          [{0, 0, 2, 2}, {0, 0, 2}],
          [{0, 0, 2, nil}],
          {0, 0, 2, 2},
          [0, 0, 2, 2],
          List.duplicate({0, 0, 2, 2}, 65_537),
          GpuMat.new!(:f32, {2, 6}),
          GpuMat.new!(:bool, {2, 4})
        ],
        call <- [
          &Image.crops(picture, &1, size: {2, 2}),
          &Image.draw_boxes(picture, &1),
          &Image.unmap(&1, placement)
        ],
        do: assert_raise(ArgumentError, ~r/box/, fn -> call.(boxes) end)

    assert_raise ArgumentError, ~r/at most 1024/, fn ->
      Image.crops(picture, List.duplicate({0, 0, 1, 1}, 1_025), size: {1, 1})
    end

    for bad <- [[placement], %{placement | scale_x: 0}],
        do: assert_raise(ArgumentError, ~r/one placement/, fn -> Image.unmap([], bad) end)

    for {key, value} <- [color: {1, 2}, color: 256, color: :red, thickness: 0] do
      assert_raise ArgumentError, ~r/#{key}/, fn ->
        Image.draw_boxes(picture, [{0, 0, 2, 2}], [{key, value}])
      end
    end

    released = tap(GpuMat.new!(:f32, {1, 4}), &GpuMat.release!/1)
    assert reason(Image.crops(picture, released, size: {1, 1})) == :released
    assert reason(Image.draw_boxes(picture, released)) == :released
    assert GpuMat.download!(picture) == <<0::48*8>>
  end
end

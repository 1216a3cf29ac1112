defmodule GpuMat.ImageTest do
  use GpuMat.Test.Case
  alias GpuMat.{CudaStream, Image}
  alias GpuMat.Test.Python

  @filters [:nearest, :linear, :pillow_bilinear, :pillow_bicubic]

  # Noise is the hardest picture to resize alike. Python gets it as `name`.
  defp picture(python, name, shape, opts \\ []) do
    {mat, bytes} = noise_mat(shape, opts)

    "" =
      Python.ask(
        python,
        "#{name} = np.frombuffer(data, 'uint8').reshape(#{Enum.join(Tuple.to_list(shape), ",")})",
        bytes
      )

    mat
  end

  defp worst(python, mat, code), do: elem(Python.difference(python, mat, code), 1)

  @tag needs(:pillow)
  test "resizes are within a level of OpenCV's and Pillow's" do
    python = Python.start_with_pictures()

    gaps =
      for {from, {h, w}} <- [
            {{534, 800, 3}, {224, 224}},
            {{941, 941, 3}, {10, 10}},
            {{1080, 1920, 3}, {640, 640}},
            {{64, 48, 4}, {32, 24}},
            {{37, 53, 1}, {101, 259}},
            {{37, 53, 2}, {37, 53}},
            {{1, 1, 3}, {5, 7}},
            {{300, 7, 3}, {1, 90}}
          ],
          mat = picture(python, "a", from, pitch: :aligned),
          filter <- @filters,
          do:
            {from, filter,
             worst(
               python,
               Image.resize!(mat, {h, w}, filter: filter),
               "resized(a, #{h}, #{w}, '#{filter}')"
             )}

    assert Enum.filter(gaps, &(elem(&1, 2) > 1)) == []
  end

  @tag needs(:pillow)
  test "a letterboxed batch of mixed sizes is YOLO's input" do
    python = Python.start_with_pictures()

    mats =
      for {name, shape} <- [a: {534, 800, 3}, b: {301, 100, 3}, c: {40, 77, 1}],
          do: picture(python, name, shape)

    {batch, placements} =
      Image.preprocess!(mats, size: {160, 160}, fit: :letterbox, channels: [2, 1, 0])

    expected =
      "np.stack([letterboxed(it, 160)[..., ::-1] for it in (a, b, c.repeat(3, -1))]).transpose(0, 3, 1, 2)"

    assert worst(python, batch, "(#{expected} / 255).astype('float32')") < 1.001 / 255

    assert [%{scale_x: 0.2, pad_x: 0, pad_y: 26}, %{pad_x: 53, pad_y: 0} = tall, %{pad_y: 38}] =
             placements

    assert {100 * tall.scale_x + tall.pad_x, round(301 * tall.scale_y)} == {106.0, 160}
  end

  @tag needs(:pillow)
  test "a centre crop is ResNet's input, in each type and layout" do
    python = Python.start_with_pictures()

    mats =
      for {name, shape} <- [a: {534, 800, 3}, b: {606, 517, 3}], do: picture(python, name, shape)

    "" = Python.ask(python, "levels = np.stack([cropped(it, 256, 224) for it in (a, b)])")

    "" =
      Python.ask(
        python,
        "normal = (levels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]"
      )

    crop = [size: {224, 224}, fit: :crop, crop_fraction: 224 / 256, filter: :pillow_bilinear]
    opts = crop ++ [mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]]

    {nchw, [%{pad_x: -80, pad_y: -16}, _]} = Image.preprocess!(mats, opts)
    assert worst(python, nchw, "normal.transpose(0, 3, 1, 2).astype('float32')") < 1.0e-5
    {bytes, _} = Image.preprocess!(mats, [type: :u8, layout: :nhwc] ++ crop)
    assert worst(python, bytes, "levels") == 0

    for type <- [:f16, :bf16] do
      {half, _} = Image.preprocess!(mats, [type: type] ++ opts)
      assert GpuMat.download!(half) == GpuMat.download!(GpuMat.convert!(nchw, type))
    end
  end

  test "any strides in and out give the same bytes as the host's dense ones" do
    {mat, _} = noise_mat({3, 90, 70})
    view = mat |> GpuMat.permute([2, 1, 0]) |> GpuMat.slice([1..69//2, 3..88])
    dense = GpuMat.clone!(view, device: :host)

    for filter <- @filters, fit <- [:stretch, :letterbox, :crop] do
      opts = [size: {45, 33}, filter: filter, fit: fit, pad: [1, 2, 3], mean: 0.3, std: 0.7]
      canvas = GpuMat.new!(:f32, {2, 47, 35, 3})
      into = canvas |> GpuMat.slice([0..1, 1..45, 1..33]) |> GpuMat.permute([0, 3, 1, 2])

      assert {^into, _} =
               Image.preprocess!([view, view], [into: into, stream: CudaStream.new!()] ++ opts)

      assert floats(into) == floats(elem(Image.preprocess!([dense, dense], opts), 0))
      GpuMat.fill!(into, 0)
      assert Enum.uniq(floats(canvas)) == [0.0]
    end
  end

  test "a crop's odd margin is rounded to even, or down" do
    row = GpuMat.upload!(<<1, 2, 3, 4>>, :u8, {1, 4})
    crop = &GpuMat.download!(Image.resize!(row, {1, 1}, [fit: :crop] ++ &1))
    assert {crop.([]), crop.(crop_rounding: :floor)} == {<<3>>, <<2>>}
  end

  @tag needs(:gpu)
  # The host mixes eight columns at once, unless it has fewer.
  test "a narrow crop has the bytes of a wider one, for any channels" do
    for c <- 1..4, picked <- [1, c], height <- [5, 29], width <- [9, 17, 23] do
      {mat, _} = noise_mat({11, 61, c})
      channels = Enum.take((c - 1)..0//-1, picked)
      opts = [fit: :crop, crop_rounding: :floor, type: :u8, channels: channels]
      {wide, _} = Image.preprocess!(mat, [size: {height, width}] ++ opts)
      {narrow, _} = Image.preprocess!(mat, [size: {height, 5}] ++ opts)
      first = div(width - 5, 2)
      middle = GpuMat.slice(wide, [0..-1//1, 0..-1//1, 0..-1//1, first..(first + 4)])
      assert GpuMat.download!(narrow) == GpuMat.download!(middle)
    end
  end

  test "a GPU gives the host's bytes for any sizes, alignments and channels" do
    :rand.seed(:exsss, 16)
    side = fn -> :rand.uniform(Enum.random([4, 70, 300, 700])) end
    {bytes, _} = noise_mat({720 * 720 * 5})
    on_host = GpuMat.clone!(bytes, device: :host)

    for filter <- @filters, count <- [41, 90 | List.duplicate(1, 60)] ++ [2, 3, 5] do
      c = Enum.random(1..4)

      layouts =
        for _ <- 1..count, {h, w, pixel} = {side.(), side.(), c + Enum.random([0, 0, 1])} do
          %{
            shape: {h, w, c},
            strides: {w * pixel + Enum.random(0..3), pixel, 1},
            offset: Enum.random(0..3)
          }
        end

      opts = [
        size: if(count > 5, do: {47, 70}, else: {side.(), side.()}),
        filter: filter,
        fit: Enum.random([:stretch, :letterbox, :crop]),
        channels: for(_ <- 1..Enum.random(1..4), do: Enum.random(0..(c - 1))),
        type: :u8
      ]

      [ours, expected] =
        for base <- [bytes, on_host] do
          {batch, _} = Image.preprocess!(Enum.map(layouts, &Map.merge(base, &1)), opts)
          :erlang.md5(GpuMat.download!(batch))
        end

      assert ours == expected, inspect({layouts, opts})
    end
  end

  @tag needs(:pillow)
  test "depth in :f32 and :u16 is resized as OpenCV and Pillow resize it" do
    python = Python.start_with_pictures()
    levels = for <<level::16 <- noise(2 * 97 * 131)>>, do: 16_384 + div(level, 2)

    for {type, dtype, gap} <- [{:u16, "uint16", 1}, {:f32, "float32", 0.05}] do
      mat = levels |> GpuMat.from_list!(type) |> GpuMat.reshape({97, 131, 1})

      "" =
        Python.ask(
          python,
          "a = np.frombuffer(data, '#{dtype}').reshape(97, 131, 1)",
          GpuMat.download!(mat)
        )

      for filter <- @filters, {h, w} <- [{20, 33}, {150, 200}] do
        resized = Image.resize!(mat, {h, w}, filter: filter)
        assert resized.type == mat.type
        # OpenCV's versions place the taps in single or in double precision.
        gap = %{nearest: 0, linear: 1}[filter] || gap
        assert worst(python, resized, "resized(a, #{h}, #{w}, '#{filter}')") <= gap
      end
    end
  end

  test "wide pictures take strides, channels and padding, and give the host's bytes" do
    for type <- [:u16, :f32], filter <- @filters, fit <- [:letterbox, :crop] do
      {mat, _} = noise_mat({3, 40, 50})
      view = mat |> GpuMat.convert!(type, scale: 257) |> GpuMat.permute([2, 1, 0])

      resize =
        &GpuMat.download!(Image.resize!(&1, {21, 67}, filter: filter, fit: fit, pad: [1, 999, 3]))

      assert resize.(view) == resize.(GpuMat.clone!(view, device: :host))
    end

    depth = GpuMat.from_list!([[1.5, :nan, :infinity]], :f32)
    boxed = &GpuMat.to_list!(Image.resize!(depth, {2, 3}, [fit: :letterbox] ++ &1))

    for filter <- @filters,
        do: assert(boxed.(filter: filter) == [[1.5, :nan, :infinity], [0.0, 0.0, 0.0]])

    assert [_, [-0.5, -0.5, -0.5]] = boxed.(pad: -0.5)

    assert_raise ArgumentError, ~r/:u16 or :f32/, fn ->
      Image.resize(GpuMat.new!(:s32, {2, 2}), {1, 1})
    end

    assert_raise ArgumentError, ~r/:pad/, fn ->
      Image.resize(GpuMat.new!(:u16, {2, 2}), {1, 1}, pad: -1)
    end

    askew = %{depth | shape: {1, 2}, offset: 1}
    assert_raise ArgumentError, ~r/aligned/, fn -> Image.resize(askew, {1, 1}) end
  end

  test "a batch, a grey picture and chosen channels are all pictures" do
    batch = GpuMat.upload!(Enum.to_list(1..8), :u8, {2, 1, 1, 4})

    {result, [_, _]} =
      Image.preprocess!(batch, size: {1, 2}, channels: [3, 0], scale: [100, -1], type: :u8)

    assert GpuMat.download!(result) == <<255, 255, 0, 0, 255, 255, 0, 0>>
    assert Image.resize!(GpuMat.new!(:u8, {4, 4}), {2, 3}, pitch: :aligned).strides == {512, 1}

    {many, _} =
      Image.preprocess!(List.duplicate(GpuMat.upload!(<<51>>, :u8, {1, 1}), 1_024),
        size: {2, 2},
        channels: [0, 0, 0]
      )

    assert many.shape == {1_024, 3, 2, 2}
    assert [level] = Enum.uniq(floats(many))
    assert_in_delta level, 0.2, 1.0e-6
  end

  @tag needs([:gpu, :foreign])
  test "it is queued in order, and keeps what it reads" do
    {slow, other, mat} = {CudaStream.new!(), CudaStream.new!(), GpuMat.new!(:u8, {64, 64, 3})}
    GpuMat.release!(Image.resize!(mat, {8, 8}))
    stall(slow)
    GpuMat.fill!(mat, 7, stream: slow)
    small = Image.resize!(mat, {8, 8}, stream: other)
    assert busy?(other)
    GpuMat.fill!(mat, 9)
    assert GpuMat.download!(small) == :binary.copy(<<7>>, 192)

    assert reason(Image.preprocess([mat, GpuMat.clone!(mat, device: :host)], size: {1, 1})) ==
             :wrong_device
  end

  test "bad input is refused, and nothing is left" do
    {mat, rgba} = {GpuMat.new!(:u8, {4, 4, 3}), GpuMat.new!(:u8, {4, 4, 4})}
    released = tap(GpuMat.clone!(mat), &GpuMat.release!/1)
    assert reason(Image.preprocess([mat, released], size: {2, 2})) == :released

    assert reason(Image.preprocess([mat, %{mat | shape: {5, 4, 3}}], size: {2, 2})) ==
             :out_of_bounds

    for offset <- [-1, 2 ** 64],
        do:
          assert(
            reason(Image.preprocess([mat, %{mat | offset: offset}], size: {2, 2})) ==
              :out_of_bounds
          )

    assert stat(:live_buffers) == 2

    assert GpuMat.with_open!(GpuMat.share!(mat), &reason(Image.resize(mat, {4, 4}, into: &1))) ==
             :read_only

    for {pictures, opts, message} <- [
          {List.duplicate(mat, 1_025), [], "at most 1024 pictures"},
          {GpuMat.new!(:f32, {4, 4}), [], "a :u8 mat"},
          {GpuMat.new!(:u8, {0, 4}), [], "sides of 1 to"},
          {[mat, %{mat | strides: {1}}], [], "a stride for each axis"},
          {[mat, %{mat | offset: 0.5}], [], "integers"},
          {[mat, rgba], [], "3 and 4 channels"},
          {mat, [size: {0, 1}], "the size"},
          {mat, [channels: [3]], ":channels"},
          {mat, [mean: [1, 2]], "a list of 3"},
          {mat, [std: 0], "zero"},
          {mat, [type: :f64], ":type"},
          {mat, [crop_fraction: 0.5], "fit: :crop"},
          {mat, [crop_rounding: :floor], "fit: :crop"},
          {mat, [fit: :crop, crop_rounding: :up], ":crop_rounding"},
          {mat, [into: GpuMat.reshape(mat, {1, 4, 4, 3}), type: :u8, layout: :nhwc], "overlap"},
          {mat,
           [
             into: %{
               GpuMat.new!(:f32, {49})
               | shape: {1, 3, 4, 4},
                 strides: {0, 64, 16, 4},
                 offset: 1
             }
           ], "aligned"}
        ] do
      assert_raise ArgumentError, ~r/#{message}/, fn ->
        Image.preprocess(pictures, opts ++ [size: {4, 4}])
      end
    end
  end
end

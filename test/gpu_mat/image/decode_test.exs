defmodule GpuMat.Image.DecodeTest do
  use GpuMat.Test.Case
  alias GpuMat.{Image, JPEG}
  alias GpuMat.Test.Python

  defp python do
    python = Python.start_with_pictures()
    assert Python.ask(python, "import formats") == ""
    python
  end

  defp names(python, table),
    do: python |> Python.ask("reply = '|'.join(formats.#{table})") |> String.split("|")

  # Python keeps it as `file`.
  defp file(python, code), do: Python.ask(python, "reply = file = formats.#{code}")

  defp png(shape) do
    {mat, bytes} = noise_mat(shape, device: :host)
    {tap(Image.to_png!(mat, max_side: 8192), fn _ -> GpuMat.release!(mat) end), bytes}
  end

  @tag needs(:pillow)
  test "every kind of file gives Pillow's pixels, in each mode" do
    python = python()

    gaps =
      for kind <- names(python, "KINDS"),
          file = file(python, "KINDS['#{kind}']()"),
          # Pillow turns a TIFF as it loads it.
          {mode, orient} <- [rgb: true, bgr: kind =~ "TIFF", gray: true] do
        expected = "formats.decoded(file, '#{mode}', #{if orient, do: 1, else: 0})"

        {kind, mode,
         Python.difference(python, Image.decode!(file, mode: mode, orient: orient), expected)}
      end

    assert length(gaps) > 100
    assert Enum.reject(gaps, &(elem(&1, 2) == {0.0, 0.0})) == []
  end

  @tag needs(:pillow)
  test "info gives each kind of file's format, and the size that decoding gives" do
    python = python()

    formats =
      for kind <- names(python, "KINDS"), uniq: true do
        file = file(python, "KINDS['#{kind}']()")
        %{format: format, height: height, width: width} = Image.info!(file)
        assert {kind, Image.decode!(file).shape} == {kind, {height, width, 3}}

        assert Python.ask(python, "reply = Image.open(io.BytesIO(file)).format.lower()") ==
                 "#{format}"

        format
      end

    assert Enum.sort(formats -- [:jpeg]) == [:bmp, :gif, :png, :tiff, :webp]
    jpeg = JPEG.encode!(GpuMat.new!(:u8, {3, 5, 3}))
    assert Image.info!(jpeg) == %{format: :jpeg, height: 3, width: 5, orientation: 1}
    assert reason(JPEG.info(elem(png({2, 2}), 0))) == :invalid_image

    for bad <- ["", "%PDF-1.7", binary_part(jpeg, 0, 20)],
        do: assert(reason(Image.info(bad)) == :invalid_image)
  end

  @tag needs(:pillow)
  test "16-bit grey is scaled where Pillow clips it" do
    python = python()
    grey = Image.decode!(file(python, "deep(1)"), mode: :gray)
    upper = "(np.asarray(Image.open(io.BytesIO(file))) >> 8).astype('uint8')[..., None]"
    assert Python.difference(python, grey, upper) == {0.0, 0.0}
  end

  @tag needs(:pillow)
  test "a file that is cut short is an error, and leaves :into as it was" do
    python = python()
    into = GpuMat.new!(:u8, {37, 53, 3})

    for kind <- names(python, "KINDS"),
        not (kind =~ ~r/one pixel|large screen/),
        file = file(python, "KINDS['#{kind}']()"),
        length <- [4, 13, 30, div(byte_size(file), 3)] do
      result = Image.decode(binary_part(file, 0, length), into: into, orient: false)
      assert {^kind, ^length, {:error, %{reason: :invalid_image}}} = {kind, length, result}
    end

    assert GpuMat.download!(into) == <<0::size(37 * 53 * 3)-unit(8)>>
  end

  @tag needs(:pillow)
  test "a small file that claims gigabytes is refused, and a damaged one harms nothing" do
    python = python()

    for kind <- names(python, "BOMBS") do
      expected = if kind == "WEBP frame", do: :invalid_image, else: :limit
      assert {kind, reason(Image.decode(file(python, "BOMBS['#{kind}']()")))} == {kind, expected}
    end

    files = for seed <- 1..300, do: file(python, "mutated(#{seed})")

    outcomes =
      for result <- Image.decode_batch(files, max_pixels: 1_000_000), uniq: true do
        with {:ok, mat} <- result, do: GpuMat.release!(mat), else: (error -> reason(error))
      end

    assert Enum.sort(outcomes) == [:invalid_image, :limit, :ok]
  end

  @tag needs(:pillow)
  test "other formats are refused by name" do
    python = python()

    for {format, name} <- [ICO: "an ICO", JPEG2000: "a JPEG 2000"] do
      assert {:error, error} = Image.decode(file(python, "saved(formats.picture(), '#{format}')"))
      assert {error.reason, error.message =~ "this is #{name} file"} == {:invalid_image, true}
    end

    assert reason(Image.decode("")) == :invalid_image
  end

  @tag needs(:pillow)
  test "a JPEG is turned by an orientation in XMP alone" do
    python = python()
    jpeg = file(python, "saved(formats.picture(), 'JPEG', xmp=formats.XMP.encode())")
    assert Image.decode!(jpeg).shape == {53, 37, 3}
  end

  test "a picture that does not fit in the address space is an error, and the node lives" do
    screen = <<10_000::16-little, 10_000::16-little, 0x80, 0, 0, 0::48>>
    gif = ["GIF89a", screen, ",", <<0::32, 1, 0, 1, 0, 0, 2, 2, 0x44, 1, 0>>, ";"]
    {png, _} = png({2, 2, 3})

    run(Peer.start(env: [GPU_MAT_DEVICE: "host"]), fn ->
      tall = GpuMat.new!(:u8, {60_000, 1, 3})
      Image.resize!(Image.decode!(png), {3, 3})
      [_, kib] = Regex.run(~r/VmSize:\s+(\d+)/, File.read!("/proc/self/status"))
      limit = "--as=#{(String.to_integer(kib) + 250_000) * 1024}"
      {_, 0} = System.cmd("prlimit", ["--pid", System.pid(), "--core=0", limit])

      assert reason(Image.decode(gif)) == :out_of_memory
      assert {:ok, _} = Image.resize(tall, {1, 4000}, filter: :pillow_bilinear)
    end)
  end

  test "a batch of mixed formats keeps its order, and a bad file fails alone" do
    {{png, pixels}, {other, _}} = {png({8, 9, 3}), png({9, 8, 3})}
    jpeg = JPEG.encode!(Image.decode!(png))
    expected = [pixels, GpuMat.download!(JPEG.decode!(jpeg, backend: :cpu)), :invalid_image]
    outcome = &with({:ok, mat} <- &1, do: GpuMat.download!(mat), else: (error -> reason(error)))
    many = &Enum.concat(List.duplicate(&1, 150))

    assert Enum.map(Image.decode_batch(many.([png, jpeg, "GIF89a"]), backend: :cpu), outcome) ==
             many.(expected)

    into = GpuMat.new!(:u8, {4, 8, 9, 3})
    results = Image.decode_batch([png, jpeg, "GIF89a", other], into: into, backend: :cpu)
    assert Enum.map(results, outcome) == expected ++ [:out_of_bounds]
    assert GpuMat.download!(GpuMat.slice(into, [0])) == pixels
    assert Image.decode_batch([]) == []
  end

  test "it has the options and limits of JPEG.decode" do
    {png, _} = png({8, 9, 3})
    assert reason(Image.decode(png, max_pixels: 71)) == :limit
    assert reason(Image.decode(png, backend: :hybrid)) == :unavailable
    assert %{device: :host} = Image.decode!([png], max_pixels: 72, device: :host)

    for opts <- [
          [mode: :cmyk],
          [orient: 1],
          [max_pixels: 0],
          [backend: :gpu],
          [into: GpuMat.new!(:f32, {8, 9, 3})]
        ],
        do: assert_raise(ArgumentError, fn -> Image.decode(png, opts) end)

    assert_raise ArgumentError, fn -> Image.decode(:png) end
    assert_raise ArgumentError, fn -> Image.decode_batch(png) end
    assert_raise ArgumentError, fn -> Image.decode_batch([png], into: []) end
  end

  test "the files of a caller that has exited are dropped" do
    blank = GpuMat.new!(:u8, {1000, 1000, 3})
    GpuMat.fill!(blank, 9)
    {png, into} = {Image.to_png!(blank), GpuMat.new!(:u8, {1000, 1000, 3})}
    last = GpuMat.clone!(into)

    caller =
      spawn(fn ->
        Image.decode_batch(List.duplicate(png, 256), into: List.duplicate(into, 255) ++ [last])
      end)

    first_level = &GpuMat.download!(GpuMat.slice(&1, [0, 0, 0..0]))
    eventually(fn -> assert first_level.(into) == <<9>> end)
    Process.exit(caller, :kill)
    refute Process.alive?(caller)

    # The queue is served in order, so this comes after all of them.
    Image.decode!(png)
    assert first_level.(last) == <<0>>
  end
end

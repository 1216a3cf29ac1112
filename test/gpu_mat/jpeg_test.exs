defmodule GpuMat.JPEGTest do
  use GpuMat.Test.Case
  alias GpuMat.{CudaStream, JPEG}
  alias GpuMat.Test.{Needs, Python}

  defp flat(level, shape \\ {64, 96, 3}) do
    mat = GpuMat.new!(:u8, shape, device: :host)
    GpuMat.fill!(mat, level)
    tap(JPEG.encode!(mat, quality: 100), fn _ -> GpuMat.release!(mat) end)
  end

  # Turns them into comments.
  defp without_segments(jpeg, marker, opts),
    do: :binary.replace(jpeg, <<0xFF, marker>>, <<0xFF, 0xFE>>, opts)

  # Overwrites a byte of the first segment with this marker.
  defp patched(jpeg, marker, at, byte) do
    size = elem(:binary.match(jpeg, <<0xFF, marker>>), 0) + at
    <<head::binary-size(size), _, tail::binary>> = jpeg
    <<head::binary, byte, tail::binary>>
  end

  defp noisy do
    mat = GpuMat.upload!(noise(128 * 192 * 3), :u8, {128, 192, 3}, device: :host)
    tap(JPEG.encode!(mat), fn _ -> GpuMat.release!(mat) end)
  end

  defp flat?(mat, level),
    do: mat |> GpuMat.download!() |> :binary.bin_to_list() |> Enum.all?(&(abs(&1 - level) <= 1))

  # The mean difference from Pillow, which has the JPEG as `jpeg`.
  defp gap(python, jpeg, opts) do
    mat = JPEG.decode!(jpeg, opts)

    reference =
      "decoded(jpeg, '#{opts[:mode] || :rgb}', #{if opts[:orient] == false, do: 0, else: 1})"

    tap(elem(Python.difference(python, mat, reference), 0), fn _ -> GpuMat.release!(mat) end)
  end

  defp counted(fun) do
    before = JPEG.stats()
    fun.()
    Map.merge(JPEG.stats(), before, fn _, now, earlier -> now - earlier end)
  end

  @tag needs(:pillow)
  test "every kind of JPEG is Pillow's upright picture, in each mode" do
    python = Python.start_with_pictures()
    backends = if Needs.met?(:gpu), do: [:auto, :hybrid, :cpu], else: [:auto]

    gaps =
      for kind <- String.split(Python.ask(python, "reply = ','.join(KINDS)"), ","),
          jpeg = Python.ask(python, "reply = jpeg = KINDS['#{kind}']()"),
          backend <- backends,
          opts <- [[mode: :rgb], [mode: :bgr], [mode: :gray], [orient: false]],
          do: {kind, backend, opts, gap(python, jpeg, [backend: backend] ++ opts)}

    assert length(gaps) >= 88
    assert Enum.filter(gaps, &(elem(&1, 3) > 0)) == []
  end

  @tag needs([:pillow, :photos])
  test "each JPEG in a folder is Pillow's upright picture" do
    python = Python.start_with_pictures()

    gaps =
      for path <- Path.wildcard(Path.join(System.fetch_env!("GPU_MAT_TEST_JPEGS"), "*.jpg")) do
        "" = Python.ask(python, "jpeg = data", File.read!(path))
        {gap(python, File.read!(path), []), Path.basename(path)}
      end

    assert gaps != []
    assert Enum.filter(gaps, &(elem(&1, 0) > 0)) == []
  end

  @tag needs(:pillow)
  test "info reads the header, and a PNG is called a PNG" do
    python = Python.start_with_pictures()
    info = &JPEG.info!(Python.ask(python, "reply = KINDS['#{&1}']()"))
    assert %{height: 227, width: 149, orientation: 6, color: :ycbcr} = info.("orientation 6")

    assert %{height: 149, progressive: true, sampling: [{2, 2}, {1, 1}, {1, 1}]} =
             info.("progressive")

    assert Enum.map(~w(grey rgb cmyk ycck), &info.(&1).color) == [:gray, :rgb, :cmyk, :ycck]

    png = Python.ask(python, "reply = saved(scene(), 'PNG')")

    for result <- [JPEG.decode(png), JPEG.info(png)],
        do:
          assert(
            {:error, %{reason: :invalid_image, message: "this is a PNG file, not a JPEG"}} =
              result
          )
  end

  test "good, truncated, good in one batch gives ok, error, ok", %{device: device} do
    whole = noisy()
    batch = [flat(50), binary_part(whole, 0, div(byte_size(whole), 2)), flat(200)]
    assert [{:ok, first}, {:error, error}, {:ok, last}] = JPEG.decode_batch(batch)
    assert error.reason == :invalid_image and error.message =~ "truncated"
    assert flat?(first, 50) and flat?(last, 200) and first.device == device
    assert JPEG.decode_batch([]) == []
  end

  test "a file that is cut anywhere before its end marker is an error" do
    jpeg = flat(9, {16, 16, 3})
    cut = for size <- 0..(byte_size(jpeg) - 3), do: binary_part(jpeg, 0, size)
    assert cut |> JPEG.decode_batch() |> Enum.map(&reason/1) |> Enum.uniq() == [:invalid_image]
  end

  test "a file that lacks a table does not get another picture's" do
    jpeg = flat(9)
    lacking = for marker <- [0xDB, 0xC4], do: without_segments(jpeg, marker, [])

    assert [{:ok, _}, no_quantiser, {:ok, standard_codes}] =
             JPEG.decode_batch([noisy() | lacking])

    assert reason(no_quantiser) == :invalid_image and flat?(standard_codes, 9)
  end

  test "a long batch of large pictures keeps its order" do
    levels = Enum.take(Stream.cycle([40, 80, 120]), 33)
    jpegs = Map.new([40, 80, 120], &{&1, flat(&1, {1024, 1024, 3})})

    corners =
      for mat <- JPEG.decode_batch!(Enum.map(levels, &jpegs[&1])),
          do: GpuMat.slice(mat, [-1, -8..-1])

    assert Enum.all?(Enum.zip_with(corners, levels, &flat?/2))
  end

  test "damaged files give a picture or an error, and spoil no other" do
    {jpeg, good} = {noisy(), flat(77)}
    :rand.seed(:exsss, 1)

    for _ <- 1..10 do
      damaged =
        for limit <- [700, byte_size(jpeg)], _ <- 1..10 do
          at = :rand.uniform(limit - 3)
          <<head::binary-size(at), _, tail::binary>> = jpeg
          <<head::binary, Enum.random([0, 255, :rand.uniform(255)]), tail::binary>>
        end

      [{:ok, first} | results] = JPEG.decode_batch([good | damaged], max_pixels: 1_000_000)
      assert flat?(first, 77)
      for {:error, error} <- results, do: assert(error.reason in [:invalid_image, :limit])
    end
  end

  test "grey and colour of any size go in one batch" do
    jpegs = [flat(10, {64, 96}), flat(20), flat(30, {71, 53, 1}), flat(40, {53, 71, 3})]

    for {mode, channels} <- [rgb: 3, gray: 1] do
      mats = JPEG.decode_batch!(jpegs, mode: mode)

      assert Enum.map(mats, & &1.shape) ==
               for({h, w} <- [{64, 96}, {64, 96}, {71, 53}, {53, 71}], do: {h, w, channels})

      assert Enum.all?(Enum.zip_with(mats, [10, 20, 30, 40], &flat?/2))
    end
  end

  test "many processes each get their own picture, in their own mode" do
    jpegs = for level <- 1..100, do: {2 * level, flat(2 * level)}

    decode = fn {level, jpeg} ->
      Enum.all?([:rgb, :gray, :bgr], &flat?(JPEG.decode!(jpeg, mode: &1), level))
    end

    assert Enum.uniq(Task.async_stream(jpegs, decode, max_concurrency: 100, timeout: 50_000)) == [
             ok: true
           ]
  end

  test "a header that declares too many pixels is refused before anything is allocated" do
    [head, <<start::binary-3, _size::binary-4, tail::binary>>] =
      :binary.split(flat(1), <<0xFF, 0xC0>>)

    bomb = <<head::binary, 0xFF, 0xC0, start::binary, 60_000::16, 60_000::16, tail::binary>>
    small = flat(1)
    GpuMat.trim()

    assert {:error, %{reason: :limit, message: message}} = JPEG.decode(bomb)
    assert message =~ "60000 x 60000" and message =~ "100000000"
    assert reason(JPEG.decode(small, max_pixels: 64 * 96 - 1)) == :limit
    assert %{live_bytes: 0, cached_bytes: 0} = GpuMat.stats()
    assert JPEG.info!(bomb).width == 60_000
  end

  @tag :alone
  test "memory is flat over 5,000 decodes and 5,000 failures", %{device: device} do
    jpeg = flat(99)
    # They lack their end, lack their tables, and have a malformed header.
    bad = [
      binary_part(jpeg, 0, 700),
      without_segments(jpeg, 0xDB, [:global]),
      patched(jpeg, 0xC0, 11, 0x05)
    ]

    # It is found to be cut only after it has been given a buffer and decoded.
    late = binary_part(noisy(), 0, 9000) <> <<0xFF, 0xD9>>
    backend = if Needs.met?(:gpu), do: :cuda, else: :cpu
    peer = Peer.start()

    {before, later} =
      run(peer, fn ->
        Logger.configure(level: :error)

        rounds = fn count ->
          for _ <- 1..count do
            for mat <- JPEG.decode_batch!(List.duplicate(jpeg, 50)), do: GpuMat.release!(mat)

            for result <- JPEG.decode_batch(List.flatten(List.duplicate(bad, 25))),
                do: :invalid_image = reason(result)

            for result <- JPEG.decode_batch(List.duplicate(late, 50), backend: backend),
                do: assert(elem(result, 1).message =~ "truncated")
          end

          collect_everything()
          GpuMat.trim()
          [_, kilobytes] = Regex.run(~r/RssAnon:\s+(\d+)/, File.read!("/proc/self/status"))
          free = Enum.find(GpuMat.devices(), &(&1.device == device)).free_bytes
          %{resident: String.to_integer(kilobytes) * 1024, free: free, live: stat(:live_bytes)}
        end

        {rounds.(20), rounds.(100)}
      end)

    # A leak of each picture would be 92 MB.
    assert later.live == 0 and later.resident - before.resident < 16_000_000
    assert device == :host or before.free - later.free < 16_000_000
  end

  test "a process that drops its pictures never runs out of memory" do
    {jpeg, huge} = {flat(5, {512, 512, 3}), flat(5, {2000, 2000})}
    configure(:memory_limit, 8 * 1024 * 1024)
    for _ <- 1..20, do: assert(length(JPEG.decode_batch!([jpeg, jpeg, jpeg])) == 3)
    assert reason(JPEG.decode(huge)) == :out_of_memory
  end

  test "pitch pads the rows, and leaves one buffer" do
    jpeg = flat(10)
    mat = JPEG.decode!(jpeg, pitch: :aligned, label: :padded)
    assert mat.strides == {512, 3, 1} and flat?(mat, 10)
    assert_raise ArgumentError, ~r/:pitch/, fn -> JPEG.decode(jpeg, pitch: 1) end
    assert [%{label: :padded}] = GpuMat.buffers()
    GpuMat.release!(mat)
  end

  test "into takes views, lists and a batch, on a stream" do
    {stream, jpegs} = {CudaStream.new!(), [flat(10), flat(20, {8, 8, 3}), flat(30)]}
    planes = GpuMat.new!(:u8, {3, 3, 64, 96})

    assert [{:ok, first}, {:error, error}, {:ok, _}] =
             JPEG.decode_batch(jpegs, into: GpuMat.permute(planes, [0, 2, 3, 1]), stream: stream)

    assert error.reason == :out_of_bounds and error.message =~ "{8, 8, 3}"
    assert first.ref == planes.ref

    for {level, index} <- Enum.with_index([10, 0, 30]),
        do: assert(flat?(GpuMat.slice(planes, [index]), level))

    pitched = GpuMat.new!(:u8, {64, 96, 3}, pitch: :aligned)
    assert JPEG.decode_batch([hd(jpegs)], into: [pitched]) == [ok: pitched] and flat?(pitched, 10)
    handle = GpuMat.share!(pitched)
    assert reason(JPEG.decode(flat(99), into: pitched)) == :shared
    GpuMat.revoke!(handle)
    GpuMat.release!(pitched)
    assert reason(JPEG.decode(flat(99), into: pitched)) == :released
  end

  @tag needs([:gpu, :foreign])
  test "a slow kernel that still reads a buffer sees no new picture in it" do
    {stream, old, new} = {CudaStream.new!(), flat(10, {512, 512, 3}), flat(200, {512, 512, 3})}

    for reuse <- [:recycled, :into] do
      {mat, seen} = {JPEG.decode!(old), GpuMat.new!(:u8, {512, 512, 3})}
      stall(stream)
      GpuMat.copy!(mat, seen, stream: stream)
      if reuse == :recycled, do: spawn(GpuMat, :release, [mat])
      assert busy?(stream)
      opts = if reuse == :into, do: [into: mat], else: []
      fresh = for _ <- 1..4, do: JPEG.decode!(new, opts)
      assert flat?(seen, 10) and Enum.all?(fresh, &flat?(&1, 200))
    end
  end

  @tag needs(:pillow)
  test "encode gives what Pillow reads back, for each layout" do
    python = Python.start_with_pictures()

    mat =
      GpuMat.upload!(Python.ask(python, "reply = scene().tobytes()"), :u8, {149, 227, 3},
        pitch: :aligned
      )

    {green, pixel} =
      {GpuMat.slice(mat, [0..-1//1, 0..-1//1, 1..1]), GpuMat.slice(mat, [0..0, 0..0])}

    for {view, mode, opts} <- [
          {mat, :rgb, []},
          {mat, :bgr, [mode: :bgr, subsample: false]},
          {GpuMat.permute(mat, [1, 0, 2]), :rgb, []},
          {green, :gray, []},
          {pixel, :rgb, []}
        ] do
      "" = Python.ask(python, "jpeg = data", JPEG.encode!(view, [quality: 95] ++ opts))
      assert {mean, _} = Python.difference(python, view, "decoded(jpeg, '#{mode}')")
      assert mean < 1.5
    end

    assert JPEG.info!(JPEG.encode!(mat, subsample: false)).sampling == [{1, 1}, {1, 1}, {1, 1}]
    assert JPEG.info!(JPEG.encode!(green)).color == :gray
    assert byte_size(JPEG.encode!(mat, quality: 30)) < byte_size(JPEG.encode!(mat))
  end

  test "encoding straight after a kernel, from many processes, shows its writes", %{
    device: device
  } do
    encode = fn level ->
      {mat, stream} = {GpuMat.new!(:u8, {64, 96, 3}), CudaStream.new!()}
      if device != :host and Needs.met?(:foreign) and rem(level, 8) == 0, do: stall(stream)
      GpuMat.fill!(mat, 5 * level, stream: stream)
      flat?(JPEG.decode!(JPEG.encode!(mat, quality: 100), device: :host), 5 * level)
    end

    assert Enum.uniq(Task.async_stream(1..32, encode, max_concurrency: 32, timeout: 50_000)) == [
             ok: true
           ]
  end

  @tag needs([:gpu, :pillow])
  test "the kernels take all that they can" do
    python = Python.start_with_pictures()

    jpegs =
      for kind <- ~w(420 mjpeg grey progressive cmyk restarts 411),
          do: Python.ask(python, "reply = KINDS['#{kind}']()")

    assert counted(fn -> JPEG.decode_batch!(jpegs) end) == %{
             cuda: 6,
             hybrid: 1,
             hardware: 0,
             cpu: 0
           }

    assert reason(JPEG.decode(Enum.at(jpegs, 3), backend: :cuda)) == :unavailable
    assert reason(JPEG.decode(Enum.at(jpegs, 3), backend: :hardware)) == :unavailable
  end

  @tag needs(:pillow)
  test "a picture has the same pixels alone and at any place in a mixed batch" do
    python = Python.start_with_pictures()
    kinds = for kind <- ~w(420 422 444 grey), do: Python.ask(python, "reply = KINDS['#{kind}']()")
    jpegs = kinds ++ for(level <- 1..12, do: flat(20 * level, {40 * level, 96, 3}))
    alone = Map.new(jpegs, &{&1, GpuMat.download!(JPEG.decode!(&1))})

    for _ <- 1..3, batch = Enum.shuffle(Enum.concat(List.duplicate(jpegs, 4))) do
      pixels = Enum.map(JPEG.decode_batch!(batch), &GpuMat.download!/1)
      assert Enum.count(Enum.zip(batch, pixels), fn {jpeg, got} -> got != alone[jpeg] end) == 0
    end
  end

  @tag needs(:gpu)
  test "without nvJPEG, the GPU decodes, and the CPU encodes and says so once", %{device: device} do
    {jpeg, peer} = {flat(60), Peer.start(env: [GPU_MAT_NVJPEG: "/missing.so"])}

    run(peer, fn ->
      Application.ensure_all_started(:ex_unit)

      log =
        ExUnit.CaptureLog.capture_log(fn ->
          mat = JPEG.decode!(JPEG.encode!(JPEG.decode!(jpeg)))
          assert mat.device == device and flat?(mat, 60)
        end)

      assert [["encoding"]] =
               Regex.scan(~r/(?<=is )\w+(?= a JPEG on the CPU, because GPU_MAT_NVJPEG)/, log)

      assert JPEG.stats() == %{cuda: 2, hardware: 0, hybrid: 0, cpu: 0}
    end)
  end

  @tag needs([:gpu, :pillow])
  test "large files, and streams that never fall into step, have the host's pixels" do
    python = Python.start_with_pictures()

    for code <- [
          "speckled(2000, 3001, quality=100, subsampling=0)",
          "speckled(1500, 1999, orientation=7, restart_marker_rows=1)",
          "speckled(1000, 1500, progressive=True)",
          "saved(Image.new('RGB', (4032, 3024), 'white'), optimize=True)"
        ] do
      jpeg = Python.ask(python, "reply = #{code}")
      pixels = &GpuMat.download!(JPEG.decode!(jpeg, &1))
      assert {code, pixels.([]) == pixels.(device: :host)} == {code, true}
    end
  end

  @tag needs(:gpu)
  test "the decoder's working memory counts against the limit, and the CPU steps in" do
    jpeg = flat(5, {1024, 1024, 3})
    GpuMat.trim()
    configure(:memory_limit, 4 * 1024 * 1024)
    assert reason(JPEG.decode(jpeg, backend: :cuda)) == :out_of_memory
    assert %{cpu: 1, cuda: 0} = counted(fn -> assert flat?(JPEG.decode!(jpeg), 5) end)
  end

  test "malformed arguments raise" do
    {jpeg, mat} = {flat(1), GpuMat.new!(:u8, {64, 96, 3})}
    assert reason(JPEG.decode(jpeg, device: :host, backend: :hardware)) == :unavailable

    for call <- [
          fn -> JPEG.decode(:jpeg) end,
          fn -> JPEG.decode(jpeg, mode: :cmyk) end,
          fn -> JPEG.decode(jpeg, into: mat, device: :host) end,
          fn -> JPEG.decode(jpeg, into: GpuMat.bitcast(mat, :s8)) end,
          fn -> JPEG.decode_batch(jpeg) end,
          fn -> JPEG.decode_batch([jpeg, jpeg], into: [mat]) end,
          fn -> JPEG.encode(mat, quality: 0) end,
          fn -> JPEG.encode(GpuMat.new!(:u8, {2, 2, 4})) end,
          fn -> JPEG.encode(GpuMat.new!(:u8, {1, 65_501})) end
        ],
        do: assert_raise(ArgumentError, call)
  end
end

defmodule GpuMat.VideoTest do
  use GpuMat.Test.Case
  import GpuMat.Test.Pools
  alias GpuMat.{Error, Image, Python, Video}

  @moduletag needs([:python, :av])
  @moduletag :tmp_dir
  @moduletag :capture_log
  @script Path.expand("../support/videos.py", __DIR__)
  @long [timeout: 60_000]

  doctest Video

  setup do
    decoder = start_supervised!(Video)
    %{decoder: decoder, ffmpeg: start_pool(script: @script)}
  end

  defp write(%{ffmpeg: ffmpeg, tmp_dir: dir}, name, how \\ []),
    do: tap("#{dir}/#{name}", &Python.call!(ffmpeg, :write, [&1], [kwargs: how] ++ @long))

  # Gives each frame's info, once it has compared the picture with FFmpeg's.
  defp check(%{decoder: decoder, ffmpeg: ffmpeg}, path, turn \\ {0, false}) do
    times = Python.call!(ffmpeg, :load, [path], @long)

    infos =
      for {frame, info} <- Video.stream(decoder, path, @long) do
        picture = Image.from_yuv!(frame, info.yuv)
        assert Python.call!(ffmpeg, :difference, [info.index, picture, turn], @long) <= 3, path
        GpuMat.release!(picture)
        info
      end

    assert Enum.map(infos, & &1.index) == Enum.to_list(0..(length(times) - 1)), path
    {infos, times}
  end

  # The indices that come before the stream raises, and the error.
  defp until_error(stream) do
    error =
      assert_raise Error, fn -> Enum.each(stream, &send(self(), {:index, elem(&1, 1).index})) end

    next = fn -> receive(do: ({:index, index} -> index), after: (0 -> nil)) end
    {Enum.take_while(Stream.repeatedly(next), & &1), error}
  end

  defp threads(decoder), do: length(File.ls!("/proc/#{hd(os_pids(decoder))}/task"))

  @tag needs(:av19)
  test "frames are FFmpeg's, in order and at its times, whatever the file", context do
    uneven = [0, 40, 50, 200, 233, 266, 1_000, 1_010, 1_500]

    for {name, how} <- [
          {"b-frames.mp4", []},
          {"uneven.mp4", times: uneven},
          {"uneven.mkv", times: uneven, matrix: "itu601", full: true},
          {"edited.mp4", times: Enum.to_list(-120..400//40)},
          {"hevc.mp4", codec: "libx265"},
          {"deep.mov", codec: "libx265", pixels: "yuv420p10le", matrix: "bt2020"},
          {"parameters-apart.nut", options: %{bf: "0"}},
          {"vp9.webm", codec: "libvpx-vp9"},
          {"av1.mp4", codec: "libsvtav1"},
          {"odd.webm", codec: "libvpx-vp9", size: {131, 173}, pixels: "yuv444p"},
          {"422.mkv", pixels: "yuv422p"},
          {"rgb.mkv", codec: "ffv1", pixels: "bgr0", size: {65, 99}},
          {"grey.mkv", codec: "ffv1", pixels: "gray"},
          {"motion.avi", codec: "mjpeg", pixels: "yuvj420p", matrix: "itu601", full: true},
          {"mpeg2.ts", codec: "mpeg2video"},
          {"a|b: %d 'é'.ts", []}
        ] do
      {infos, times} = check(context, write(context, name, how))
      assert Enum.map(infos, &round(&1.time)) == times, name
    end
  end

  test "NVDEC decodes what it can, and one line says why not otherwise", context do
    nvdec? =
      context.device != :host and
        match?(
          {_, 0},
          System.cmd("python3", ["-c", "import PyNvVideoCodec"], stderr_to_stdout: true)
        )

    format = fn path ->
      elem(Enum.at(Video.stream(context.decoder, path, @long), 0), 1).yuv[:format]
    end

    for {name, codec} <- [
          {"a.mp4", "libx264"},
          {"b.mp4", "libx265"},
          {"c.webm", "libvpx-vp9"}
        ],
        do:
          assert(
            {codec, format.(write(context, name, codec: codec))} ==
              {codec, if(nvdec?, do: :nv12, else: :i420)}
          )

    {path, other} =
      {write(context, "e.mkv", codec: "ffv1"), start_supervised!({Video, name: Other})}

    log =
      ExUnit.CaptureLog.capture_log(fn ->
        for _ <- 1..2, do: Stream.run(Video.stream(other, path, @long))
        stop_supervised!(Other)
      end)

    assert [_] = Regex.scan(~r/decoded on the CPU, because/, log)
  end

  @tag needs(:av19)
  test "a phone's clip is upright", context do
    for degrees <- [0, 90, 180, 270], mirror? <- [false, true], turn = {degrees, mirror?} do
      path =
        write(context, "#{degrees}#{mirror?}.mp4", turn: turn, times: [0, 40], size: {182, 322})

      assert {[_, _], _} = check(context, path, turn)
    end
  end

  @tag needs(:av19)
  test "a change of resolution gives frames of the new size, and times that go on", context do
    parts =
      for size <- [{240, 320}, {360, 480}, {144, 176}],
          do: File.read!(write(context, "part.ts", size: size))

    File.write!(path = "#{context.tmp_dir}/joined.ts", parts)
    {infos, _} = check(context, path)
    assert Enum.dedup(for it <- infos, do: it.yuv[:size]) == [{240, 320}, {360, 480}, {144, 176}]
    assert Enum.map(infos, &round(&1.time)) == Enum.to_list(0..1_400//40)
  end

  @tag needs(:av19)
  test "a stream with no times gets them from its rate", context do
    {infos, _} = check(context, write(context, "raw.h264"))
    assert Enum.map(infos, &round(&1.time)) == Enum.to_list(0..440//40)
  end

  test "fps keeps the first frame of each interval", context do
    path = write(context, "a.mkv", times: Enum.to_list(0..1_960//40))

    indices =
      &for({_, info} <- Video.stream(context.decoder, path, [fps: &1] ++ @long), do: info.index)

    assert indices.(5) == Enum.to_list(0..45//5)
    assert indices.(0.75) == [0, 34]
    assert indices.(25) == Enum.to_list(0..49)
  end

  test "a frame is released when the next is taken, and one that is retained keeps its pixels",
       context do
    stream = Video.stream(context.decoder, write(context, "a.mp4"), @long)
    kept = for {frame, _} <- stream, do: {frame, GpuMat.retain!(frame), GpuMat.download!(frame)}

    for {frame, retained, bytes} <- kept,
        do:
          assert(
            {reason(GpuMat.download(frame)), GpuMat.download!(retained)} == {:released, bytes}
          )

    GpuMat.release_all(kept)
    assert [{halted, _}] = Enum.take(stream, 1)
    assert reason(GpuMat.download(halted)) == :released
  end

  test "a cut file gives its whole frames, and then an error", context do
    for name <- ~w(a.mp4 a.mkv a.ts),
        boundary? <- [true, false],
        name != "a.ts" or not boundary? do
      path = write(context, name, times: Enum.to_list(0..1_960//40), options: %{bf: "0"})

      cut =
        Enum.at(Python.call!(context.ffmpeg, :packet_ends, [path]), 29) +
          if(boundary?, do: 0, else: -9)

      File.write!(path, binary_part(File.read!(path), 0, cut))
      {indices, error} = until_error(Video.stream(context.decoder, path, @long))
      whole = if boundary? and name == "a.mp4", do: 0..29, else: 0..28
      assert {name, indices, error.reason} == {name, Enum.to_list(whole), :invalid_video}
      assert error.message =~ "#{name} is cut short"
    end
  end

  test "what is no video gives an error that says so", %{decoder: decoder, tmp_dir: dir} do
    for {name, bytes} <- [
          {"a.mp4", "not a video"},
          {"b.txt", :binary.copy("text\n", 999)},
          {"c.mkv", ""}
        ] do
      File.write!("#{dir}/#{name}", bytes)

      assert {[], %{reason: :invalid_video, message: message}} =
               until_error(Video.stream(decoder, "#{dir}/#{name}", @long))

      assert message =~ ~r/#{name} (is not a|has no) video/
    end

    assert {[], %{reason: :not_found}} = until_error(Video.stream(decoder, "concat:a|b", @long))
    assert_raise ArgumentError, fn -> Video.stream(decoder, nil) end
    assert_raise ArgumentError, fn -> Video.stream(decoder, "a.mp4", fps: 0) end
  end

  test "without PyAV, the error says what to install" do
    Process.flag(:trap_exit, true)
    assert {:error, %{message: message}} = Video.start_link(python: ["python3", "-S"])
    assert message =~ "pip install av"
  end

  test "streams that are halted, or whose callers are killed, leave nothing",
       %{decoder: decoder} = context do
    stream = Video.stream(decoder, write(context, "a.mp4"), @long)

    run = fn ->
      Task.await_many(for(_ <- 1..16, do: Task.async(fn -> Enum.count(stream) end)), 60_000)
    end

    assert Enum.uniq(run.()) == [12]
    {worker, test} = {os_pids(decoder), self()}

    callers =
      for _ <- 1..16,
          do:
            spawn(fn ->
              Enum.each(stream, fn _ -> send(test, :has) && Process.sleep(:infinity) end)
            end)

    for _ <- callers, do: assert_receive(:has, 60_000)
    busy = threads(decoder)
    Enum.each(callers, &Process.exit(&1, :kill))
    eventually(fn -> states(decoder) == [:idle] and threads(decoder) <= busy - 16 end)
    assert os_pids(decoder) == worker
  end

  describe "from an RTSP server," do
    @describetag needs(:rtsp)

    setup %{tmp_dir: dir} do
      {:ok, socket} = :gen_tcp.listen(0, ip: {127, 0, 0, 1})
      {{:ok, port}, :ok} = {:inet.port(socket), :gen_tcp.close(socket)}

      File.write!("#{dir}/server.yml", """
      {rtspAddress: "127.0.0.1:#{port}", rtspTransports: [tcp], rtmp: no, hls: no, webrtc: no, srt: no,
       paths: {all_others: {}},
       authInternalUsers: [{user: me, pass: hunter2, permissions: [{action: publish}, {action: read}]}]}
      """)

      program("mediamtx", ["#{dir}/server.yml"], "listener opened")
      %{url: "rtsp://me:hunter2@127.0.0.1:#{port}"}
    end

    # Starts a program, and gives its pid once it has printed these words.
    defp program(name, args, words) do
      port =
        Port.open({:spawn_executable, System.find_executable(name)}, [
          :binary,
          line: 999,
          args: args
        ])

      {:os_pid, pid} = Port.info(port, :os_pid)
      on_exit(fn -> signal(pid, "KILL") end)

      line = fn ->
        receive(
          do: ({^port, {:data, {_, line}}} -> line),
          after: (60_000 -> flunk("#{name} is silent"))
        )
      end

      Enum.find(Stream.repeatedly(line), &(&1 =~ words)) && pid
    end

    defp camera(url), do: program("python3", [@script, url], "ready")

    test "a slow consumer gets the newest frame, and delays no other camera", %{
      decoder: decoder,
      url: url
    } do
      Enum.each(~w(a b), &camera("#{url}/#{&1}"))

      indices =
        &(decoder |> Video.stream("#{url}/#{&1}", &2) |> Stream.map(fn {_, it} -> it.index end))

      steady = Task.async(fn -> Enum.take(indices.("b", [mode: :every] ++ @long), 150) end)

      # Only the pause after the second frame is long. A frame that was fetched ahead would follow it closely.
      slow =
        for {index, pause} <- Stream.zip(indices.("a", @long), [0, 1_500, 0]),
            do: Process.sleep(pause) && index

      assert [_, before, later] = slow
      assert later - before > 25
      assert Task.await(steady, 60_000) == Enum.to_list(0..149)
    end

    test "a camera that stalls, sends nonsense or goes away gives an error with no password", %{
      decoder: decoder,
      url: url
    } do
      worker = os_pids(decoder)

      for {name, reasons} <- [
            {"STOP", [:timeout]},
            {"USR1", [:timeout]},
            {"KILL", [:unreachable]}
          ] do
        pid = camera("#{url}/#{name}")

        stream =
          decoder
          |> Video.stream("#{url}/#{name}", timeout: 4_000)
          |> Stream.each(fn _ -> signal(pid, name) end)

        assert {[_ | _], error} = until_error(stream)

        assert error.reason in reasons and error.message =~ "rtsp://127.0.0.1:" and
                 not (error.message =~ "hunter")
      end

      for url <- [
            "#{url}/absent?key=hunter2",
            String.replace(url, "hunter2", "hunter@3/#?") <> "/a"
          ] do
        assert {[], %{reason: :unreachable, message: message}} =
                 until_error(Video.stream(decoder, url))

        refute message =~ "hunter"
      end

      assert os_pids(decoder) == worker
    end

    test "with reconnect, the stream goes on when the camera is back", %{
      decoder: decoder,
      url: url
    } do
      {first, test} = {camera("#{url}/a"), self()}
      stream = Video.stream(decoder, "#{url}/a", reconnect: true, mode: :every)

      log =
        ExUnit.CaptureLog.capture_log(fn ->
          reader = spawn(fn -> for {_, info} <- stream, do: send(test, info) end)
          assert_receive %{index: 5, time: before}, 60_000
          signal(first, "KILL")
          Process.sleep(1_000)
          camera("#{url}/a")
          assert_receive %{index: 300, time: later}, 60_000
          assert later - before > 295 * 20 + 500
          Process.exit(reader, :kill)
          eventually(fn -> states(decoder) == [:idle] end)
        end)

      assert log =~ "Reconnecting" and not (log =~ "hunter")
    end
  end
end

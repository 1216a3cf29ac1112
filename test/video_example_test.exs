defmodule GpuMat.VideoExampleTest do
  # examples/video.exs, run as a user runs it.
  use GpuMat.Test.Case
  alias GpuMat.Test.{Needs, Python}

  @moduletag :tmp_dir
  @moduletag timeout: 600_000

  # Where the dog is in Darknet's photograph, as fractions of its sides.
  @dog [0.17, 0.39, 0.41, 0.94]

  defp start(args) do
    Port.open({:spawn_executable, System.find_executable("mix")}, [
      :binary,
      :exit_status,
      :stderr_to_stdout,
      line: 65_536,
      args: ~w(run --no-compile examples/video.exs) ++ args,
      env: [{~c"MIX_ENV", ~c"test"}]
    ])
  end

  # The output up to a line that matches, or up to the exit status.
  defp read(port, until, text \\ "") do
    receive do
      {^port, {:data, {_, line}}} ->
        text = text <> line <> "\n"
        if is_struct(until, Regex) and line =~ until, do: text, else: read(port, until, text)

      {^port, {:exit_status, status}} ->
        assert status == until, "it exited with #{status}:\n#{text}"
        text
    after
      300_000 -> flunk("it has stalled:\n#{text}")
    end
  end

  defp signal(name, pid), do: System.cmd("kill", ["-#{name}", pid], stderr_to_stdout: true)

  defp write_video(python, path, arguments) do
    photo = Needs.photo("dog.jpg")
    File.write!(path, Python.ask(python, "reply = video(data, #{arguments})", photo))
    path
  end

  @tag needs([:transformers, :timm, :av, :pillow, :hub, :dog])
  test "it finds the dog in every frame, through new sizes, a bad file, a stopped preview and a killed detector",
       %{tmp_dir: dir, device: device} do
    python = Python.start_with_pictures()
    "" = Python.ask(python, "from frames import *")
    # Enough frames that the signals come well before the last.
    n = if device == :host, do: 4, else: 100
    two = write_video(python, "#{dir}/two sizes.ts", "[(360, 480), (576, 768)], #{n}")
    odd = "[(301, 403)], 1, 'libvpx-vp9', 'yuv444p', 'webm'"
    File.write!("#{dir}/bad.mp4", "not a video")
    videos = [two, "#{dir}/bad.mp4", write_video(python, "#{dir}/odd.webm", odd)]

    model = pretrained("facebook/detr-resnet-50")
    port = start(["--preview", "#{dir}/p.jpg", "--model", model, "--side", "480" | videos])
    {:os_pid, main} = Port.info(port, :os_pid)
    first = read(port, ~r/^Source 1, frame 1 /)
    [_, detector, preview] = Regex.run(~r/kill -9 (\d+) .* kill -STOP (\d+)/, first)

    middle =
      try do
        assert {{_, 0}, {_, 0}} = {signal("STOP", preview), signal("KILL", detector)}
        read(port, ~r/^Source 1, frame #{2 * n - 2} /)
      rescue
        error -> signal("KILL", "#{main}") && reraise(error, __STACKTRACE__)
      after
        signal("CONT", preview)
      end

    output = first <> middle <> read(port, 1)
    assert output =~ "bad.mp4 is not a video"

    frames =
      for [_ | numbers] <-
            Regex.scan(~r/^Source (\d), frame (\d+) .* dog (\d+),(\d+),(\d+),(\d+)/m, output),
          do: Enum.map(numbers, &String.to_integer/1)

    assert Enum.sort(Enum.map(frames, &Enum.take(&1, 2))) ==
             for(at <- 0..(2 * n - 1), do: [1, at]) ++ [[3, 0]],
           output

    for [source, index | box] <- frames,
        {w, h} =
          if(source == 3, do: {403, 301}, else: Enum.at([{480, 360}, {768, 576}], div(index, n))),
        {edge, side, expected} <- Enum.zip([box, [w, h, w, h], @dog]),
        do: assert_in_delta(edge / side, expected, 0.05)

    # The preview is a letterboxed frame, with the dog's outline.
    picture = GpuMat.JPEG.decode!(File.read!("#{dir}/p.jpg"))
    row = GpuMat.to_list!(GpuMat.slice(picture, [370, 60..110]))
    assert Enum.any?(row, fn [red, green, blue] -> red > 180 and green < 80 and blue > 180 end)
    eventually(fn -> not File.exists?("/proc/#{preview}/exe") end)
  end

  test "without a source, it says how to use it" do
    assert read(start([]), 1) =~ "Usage"
  end
end

# Many videos at once: each frame of 64 streams of 1080p H.264 is letterboxed, batched, and scored by a
# tuned ResNet-18. It needs a GPU, PyAV and PyNvVideoCodec.
#
#     mix run bench/video.exs FOLDER
Code.require_file("support/bench.exs", __DIR__)
Code.require_file("support/load.exs", __DIR__)

defmodule VideoBench do
  alias GpuMat.{Image, Python, Video}

  @streams 64
  @batch 64
  @recipe [fit: :letterbox] ++
            Keyword.take(Bench.tuned_recipe(), [:size, :type, :layout, :mean, :std])

  @spec run(Path.t()) :: :ok
  def run(photos) do
    Bench.header("#{@streams} streams of 1080p H.264, frames a second")
    folder = Path.join(System.tmp_dir!(), "gpu_mat_video_#{System.pid()}")
    File.mkdir!(folder)
    System.at_exit(fn _ -> File.rm_rf!(folder) end)
    photo = hd(Path.wildcard(Path.join(photos, "*.jpg")))

    %{"alone" => [alone], "whole" => [whole]} =
      Bench.python("video.py", [photo, folder, @streams])

    prepare = fn [frames, infos] ->
      [elem(Image.preprocess!(frames, [yuv: Enum.map(infos, & &1.yuv)] ++ @recipe), 0)]
    end

    {:ok, _} = Video.start_link(name: Decoder)
    script = Path.expand("pool_model.py", __DIR__)

    {:ok, _} =
      Python.start_link(
        name: Model,
        script: script,
        batch: [predict: [size: @batch, prepare: prepare]]
      )

    Python.call!(Model, :load, [@batch], timeout: :infinity)
    stream = Video.stream(Decoder, "#{folder}/clip.mp4", timeout: 60_000)

    # The clip repeats after 60 frames. Batches of other sizes use other kernels, which round differently.
    expected = stream |> Stream.take(60) |> Enum.map(&norm/1) |> List.to_tuple()

    check = fn {_, info} = item ->
      true = abs(norm(item) / elem(expected, rem(info.index, 60)) - 1) < 0.01
    end

    jobs = [fn {_, info} -> :nv12 = info.yuv[:format] end, check]
    one = rates(stream, jobs)
    :ok = Python.reload(Decoder, workers: 2)
    [decoded, scored] = rates(stream, jobs)

    Bench.table([
      ["Frames a second", "GpuMat", "With `workers: 2`", "One Python process"],
      ["Decoding alone", hd(one), decoded, alone],
      ["Decoding, letterboxing and scoring", List.last(one), scored, whole]
    ])

    Bench.target(
      "the whole job with two workers / PyNvVideoCodec's decoding alone",
      scored / alone,
      :>=,
      0.8
    )
  end

  defp norm({frame, info}) do
    scores = Python.call!(Model, :predict, [[frame], [info]], timeout: 60_000)
    <<first::binary-size(32), _::binary>> = GpuMat.download!(scores)
    GpuMat.release!(scores)
    Enum.sum(for <<score::float-16-native <- first>>, do: abs(score))
  end

  # Opening the streams takes long, so they stay open from job to job. The counts are those of the
  # frames, of the streams that have begun, and of the jobs that are done.
  defp rates(stream, jobs) do
    counts = :counters.new(3, [:write_concurrency])

    step = fn {_, info} = item ->
      job = Enum.at(jobs, :counters.get(counts, 3))
      if job, do: job.(item)
      :counters.add(counts, if(info.index == 0, do: 2, else: 1), 1)
      job == nil
    end

    readers = for _ <- 1..@streams, do: Task.async(fn -> Enum.find(stream, step) end)
    Enum.find(Stream.interval(100), fn _ -> :counters.get(counts, 2) == @streams end)

    rates =
      for _job <- jobs do
        Process.sleep(1_000)
        tap(Bench.Load.rate(counts, 3_000), fn _ -> :counters.add(counts, 3, 1) end)
      end

    # A stream that had ended would have left the others more room.
    true = Enum.all?(Task.await_many(readers, :infinity))
    rates
  end
end

VideoBench.run(hd(System.argv()))

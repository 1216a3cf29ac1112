# Finds the objects in some videos or cameras at once, prints them, and keeps a JPEG of the newest frame.
#
#     pip install torch timm transformers av   # and PyNvVideoCodec, to decode on an NVIDIA GPU
#     mix run examples/video.exs clip.mp4 rtsp://camera/main
#
# docs/video.md explains it, and lists the options.
alias GpuMat.{Channel, Image, Python, Video}

{options, sources} =
  OptionParser.parse!(System.argv(),
    strict: [preview: :string, model: :string, side: :integer, fps: :float]
  )

if sources == [], do: Mix.raise("Usage: mix run examples/video.exs [OPTION...] VIDEO_OR_URL...")
side = options[:side] || 640
# DETR misplaces its boxes on the default grey padding.
letterbox = [size: {side, side}, fit: :letterbox, pad: 0]
imagenet = [mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]]

prepare = fn [frames, infos] ->
  {pixels, placements} =
    Image.preprocess!(frames, [yuv: Enum.map(infos, & &1.yuv)] ++ letterbox ++ imagenet)

  {[pixels], placements}
end

finish = fn rows, placements ->
  Enum.zip_with(rows, placements, &{&1["labels"], Image.unmap(&1["boxes"], &2), &1["boxes"]})
end

children = [
  {Video, name: Decoder},
  {Python,
   name: Detector,
   script: Path.expand("video/detector.py", __DIR__),
   init: options[:model] || "facebook/detr-resnet-50",
   spares: 1,
   batch: [detect: [size: 16, prepare: prepare, finish: finish]]},
  {Channel, name: Detected, type: :u8, shape: {1, side, side, 3}, capacity: length(sources) + 2}
]

{:ok, _} = Supervisor.start_link(children, strategy: :one_for_one)
Code.require_file("video/preview.exs", __DIR__)
preview = Preview.start(Detected, options[:preview] || "preview.jpg")
%{os_pid: detector} = Enum.find(Python.info!(Detector).workers, &(&1.state == :idle))
IO.puts("Try kill -9 #{detector} on the detector, or kill -STOP #{preview} on the preview.")

watch = fn {source, number} ->
  try do
    for {frame, info} <- Video.stream(Decoder, source, fps: options[:fps], reconnect: true) do
      # If the detector dies, the spare gets this frame.
      [{labels, boxes, letterboxed}] =
        Python.call!(Detector, :detect, [[frame], [info]], retries: 2, timeout: 300_000)

      objects =
        for {label, box} <- Enum.zip(labels, boxes),
            do: "  #{label} #{box |> Tuple.to_list() |> Enum.map_join(",", &round/1)}"

      IO.puts(["Source #{number}, frame #{info.index} at #{round(info.time)} ms:" | objects])
      picture = Channel.loan!(Detected)

      Image.preprocess!(
        frame,
        [yuv: info.yuv, type: :u8, layout: :nhwc, into: picture] ++ letterbox
      )

      Channel.publish!(Detected, picture, letterboxed)
    end
  rescue
    error in GpuMat.Error -> IO.puts(:stderr, error.message) && :error
  end
end

results =
  sources
  |> Enum.with_index(1)
  |> Task.async_stream(watch, max_concurrency: length(sources), timeout: :infinity)
  |> Enum.to_list()

if {:ok, :error} in results, do: exit({:shutdown, 1})

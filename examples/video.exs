# Finds the objects in each frame of some videos, prints them, and keeps a JPEG of the newest.
#
#     pip install torch timm transformers av   # and PyNvVideoCodec, to decode on an NVIDIA GPU
#     mix run examples/video.exs VIDEO...
#
# docs/video.md explains it, and lists the options.
defmodule Video do
  @moduledoc false
  alias GpuMat.{Channel, Image, Python}

  @usage """
  Usage: mix run examples/video.exs [--preview FILE] [--model NAME_OR_FOLDER] [--side PIXELS]
           [--threshold SCORE] VIDEO...\
  """
  @switches [preview: :string, model: :string, side: :integer, threshold: :float]
  @defaults %{preview: "preview.jpg", model: "facebook/detr-resnet-50", side: 640, threshold: 0.9}
  @imagenet [mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]]
  @names Map.new(~w(nv12 i420 bt601 bt709 limited full)a, &{Atom.to_string(&1), &1})
  # Frames of any shape are published as views of these bytes, which hold a 4K frame.
  @ring [type: :u8, shape: {div(4096 * 2304 * 3, 2)}]
  @loopback {127, 0, 0, 1}

  @doc "Whether every video was decoded to its end."
  @spec main([String.t()]) :: boolean()
  def main(argv) do
    {options, videos} = parse(argv)
    start!(Channel, [name: Decoded, capacity: 4] ++ @ring)
    start!(Channel, [name: Detected, capacity: 3] ++ @ring)
    start!(Python, name: Decoder, script: file("decoder.py"), init: Channel.address!(Decoded))
    start!(Python, name: Detector, script: file("detector.py"), init: options.model, spares: 1)
    {preview, preview_pid} = start_preview(options.preview)

    %{os_pid: detector_pid} = Enum.find(Python.info!(Detector).workers, &(&1.state == :idle))

    IO.puts(
      "Try kill -9 #{detector_pid} on the detector, or kill -STOP #{preview_pid} on the preview."
    )

    subscription = Channel.subscribe!(Decoded, mode: :every)
    decoding = Task.async(fn -> decode(videos) end)
    {microseconds, count} = :timer.tc(fn -> detect_all(subscription, options, 0) end)
    GenServer.stop(Detected)

    IO.puts("Detected #{count} frames, #{Float.round(count * 1.0e6 / microseconds, 1)} a second.")
    IO.puts("Replaced #{Python.info!(Detector).restarts} detector(s).")
    IO.puts(await_preview(preview))
    Task.await(decoding)
  end

  defp parse(argv) do
    with {given, [_ | _] = videos, []} <- OptionParser.parse(argv, strict: @switches),
         %{side: side} = options when side in 32..4096 <- Enum.into(given, @defaults) do
      if missing = Enum.find(videos, &(not File.regular?(&1))),
        do: Mix.raise("There is no file #{missing}")

      unless File.dir?(Path.dirname(options.preview)),
        do: Mix.raise("There is no folder for #{options.preview}")

      {options, videos}
    else
      _ -> Mix.raise(@usage)
    end
  end

  defp file(name), do: Path.expand("video/#{name}", __DIR__)

  # An application would list these in its supervisor.
  defp start!(module, opts),
    do: with({:error, error} <- module.start_link(opts), do: Mix.raise(error.message))

  # Stopping the channel ends the subscription, once all that was published has been delivered.
  defp decode(videos) do
    results =
      for video <- videos do
        case Python.call(Decoder, :play, [Path.expand(video)], timeout: :infinity) do
          {:ok, decoder} -> IO.puts("Decoded #{video} with #{decoder}.")
          {:error, error} -> IO.puts(:stderr, "#{video}: #{error.message}") && :error
        end
      end

    GenServer.stop(Decoded)
    :error not in results
  end

  defp detect_all(subscription, options, count) do
    case Channel.recv(subscription, :infinity) do
      {:ok, frame, meta} ->
        detect(frame, meta, options)
        GpuMat.release!(frame)
        detect_all(subscription, options, count + 1)

      {:error, %{reason: :closed}} ->
        count
    end
  end

  defp detect(frame, %{"size" => {height, width} = size} = meta, %{side: side} = options) do
    yuv = [size: size] ++ for key <- [:format, :matrix, :range], do: {key, @names[meta["#{key}"]]}
    # DETR misplaces its boxes on the default grey padding.
    recipe = [yuv: yuv, size: {side, side}, fit: :letterbox, pad: 0] ++ @imagenet
    {input, [placement]} = Image.preprocess!(frame, recipe)

    # If the detector dies, the spare gets this frame.
    found =
      Python.call!(Detector, :detect, [input, options.threshold], retries: 2, timeout: 300_000)

    GpuMat.release!(input)
    boxes = Image.unmap(found["boxes"], placement)

    objects =
      for {label, box} <- Enum.zip(found["labels"], boxes),
          do: "  #{label} #{box |> Tuple.to_list() |> Enum.map_join(",", &round/1)}"

    IO.puts(["Frame #{frame.frame.seq}, #{width} x #{height}:" | objects])
    republish(frame, %{yuv: yuv, boxes: boxes})
  end

  # A channel's frames are its own, so this is a copy on the device. The only subscriber is `:latest`,
  # and so the loan never waits.
  defp republish(frame, meta) do
    bytes = GpuMat.slice(Channel.loan!(Detected), [0..(Tuple.product(frame.shape) - 1)])
    copy = GpuMat.reshape(bytes, frame.shape)
    GpuMat.copy!(frame, copy)
    Channel.publish!(Detected, copy, meta)
  end

  # A second node stands in for your own cluster. It ends with this one. Starting it starts epmd too.
  defp start_preview(path) do
    {:ok, peer, node} =
      :peer.start(%{
        name: ~c"preview_#{System.pid()}",
        host: :inet.ntoa(@loopback),
        longnames: true,
        connection: :standard_io,
        wait_boot: 60_000,
        args: [~c"-kernel", ~c"inet_dist_use_interface", ~c"#{inspect(@loopback)}"],
        env: [{~c"ERL_EPMD_ADDRESS", :inet.ntoa(@loopback)}]
      })

    Application.put_env(:kernel, :inet_dist_use_interface, @loopback)
    {:ok, _} = :net_kernel.start([:"video_#{System.pid()}@127.0.0.1", :longnames])
    :peer.call(peer, :code, :add_paths, [:code.get_path()], :infinity)
    {:ok, _} = :erpc.call(node, Application, :ensure_all_started, [:gpu_mat])
    :erpc.call(node, Code, :require_file, [file("preview.exs")])

    request = :erpc.send_request(node, Video.Preview, :run, [{Detected, node()}, path])
    Enum.find(1..1_000, fn _ -> Process.sleep(10) && Channel.info!(Detected).subscribers == 1 end)
    {request, :erpc.call(node, System, :pid, [])}
  end

  defp await_preview(request) do
    "Previewed #{:erpc.receive_response(request, 10_000)} frames."
  catch
    kind, reason -> "The preview failed: #{Exception.format_banner(kind, reason)}"
  end
end

unless Video.main(System.argv()), do: exit({:shutdown, 1})

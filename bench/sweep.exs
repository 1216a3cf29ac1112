# Each call beside what a user would call instead, on a small and a large picture of odd sizes: on the
# GPU if there is one, on one core of the host, and on all its cores.
#
#     mix run bench/sweep.exs FOLDER
Code.require_file("support/bench.exs", __DIR__)

defmodule Sweep do
  alias GpuMat.{Image, JPEG, Message, PointCloud, Python, Safetensors}

  @script Path.expand("sweep.py", __DIR__)
  # A picture's height and width, those after resizing, and a share of the large messages.
  @sizes [{{37, 45}, {19, 23}, 0.001}, {{1_999, 2_803}, {487, 683}, 1}]

  @spec run([String.t()]) :: :ok
  def run([photos]) do
    Bench.header("Times as fast as a peer, for a small input and a large one")
    [_, cpu] = Regex.run(~r/Cpus_allowed_list:\s+(\d+)/, File.read!("/proc/self/status"))
    gpu = if Bench.device() == :host, do: [], else: [{"GPU", "cuda", []}]
    columns = gpu ++ [{"One core", "host", ~w(taskset -c #{cpu})}, {"All cores", "host", []}]
    results = for {_, device, prefix} <- columns, do: column(photos, device, prefix)

    rows =
      for {name, _, _} <- hd(List.last(results)) do
        found =
          for sizes <- results, do: for(rows <- sizes, row <- rows, elem(row, 0) == name, do: row)

        peers = found |> Enum.concat() |> Enum.map(&elem(&1, 1)) |> Enum.uniq() |> Enum.join(", ")
        [name, peers | Enum.map(found, &cell/1)]
      end

    Bench.table([["Call", "Peer" | Enum.map(columns, &elem(&1, 0))] | rows])
  end

  def run([photos, result]) do
    photo = hd(Path.wildcard(Path.join(photos, "dog.jpg")) ++ Path.wildcard("#{photos}/*.jpg"))
    {:ok, pool} = Python.start_link(script: @script)

    peers =
      for {shape, size, _} <- @sizes,
          do: Python.call!(pool, :measure, [photo, shape, size], timeout: :infinity)

    rows =
      for {sizes, peers} <- Enum.zip(@sizes, peers),
          do: calls(sizes, peers, result) ++ messages(sizes, pool) ++ peers["package"]

    File.write!(result, :erlang.term_to_binary(rows))
  end

  defp cell([]), do: nil

  defp cell(rows) do
    Enum.map_join(rows, " / ", fn {_, _, ratio} ->
      text = :erlang.float_to_binary(ratio, decimals: if(ratio < 1, do: 2, else: 1))
      if ratio < 0.995, do: "*#{text}*", else: text
    end)
  end

  defp column(photos, device, prefix) do
    result = Path.join(System.tmp_dir!(), "gpu_mat_sweep_#{System.pid()}")
    [program | args] = prefix ++ ["mix", "run", "--no-compile", __ENV__.file, photos, result]
    {_, 0} = System.cmd(program, args, env: [{"GPU_MAT_DEVICE", device}])
    tap(:erlang.binary_to_term(File.read!(result)), fn _ -> File.rm!(result) end)
  end

  defp calls({{h, w}, size, _}, %{"pixels" => pixels, "files" => files, "peers" => peers}, path) do
    frame = GpuMat.upload!(pixels, :u8, {h, w, 3})
    floats = GpuMat.convert!(frame, :f32)

    for {name, job} <-
          mat_jobs(frame, floats, pixels, path) ++ picture_jobs(frame, floats, size, files),
        {peer, theirs, crc} <- [peers[name]] do
      if crc && crc != :erlang.crc32(bytes(job.())), do: raise("#{name} differs from #{peer}")
      {name, peer, theirs / time(job)}
    end
  end

  defp bytes({:in_place, mat}), do: GpuMat.download!(mat)
  defp bytes(%GpuMat{} = mat), do: GpuMat.download!(mat)
  defp bytes(binary), do: binary

  defp mat_jobs(%{shape: {h, w, 3}} = frame, floats, pixels, path) do
    [blank, moved, halves] = [
      GpuMat.clone!(frame),
      GpuMat.clone!(floats),
      GpuMat.convert!(floats, :f16)
    ]

    planar = GpuMat.clone!(GpuMat.permute(frame, [2, 0, 1]))
    row = GpuMat.clone!(GpuMat.slice(floats, [0..(min(h, 300) - 1), 0..-1//1, 0]))
    # It is kept off the heap, as the messages are.
    :persistent_term.put(:values, GpuMat.to_list!(row))
    {turn, weights} = {[[0, -1, 0, 1], [1, 0, 0, 2], [0, 0, 1, 3]], path <> ".safetensors"}
    System.at_exit(fn _ -> File.rm(weights) end)
    into = fn :ok, mat -> {:in_place, mat} end

    [
      {"new", fn -> GpuMat.new!(:u8, {h, w, 3}) end},
      {"upload", fn -> GpuMat.upload!(pixels, :u8, {h, w, 3}) end},
      {"write", fn -> into.(GpuMat.write!(blank, pixels), blank) end},
      {"download", fn -> GpuMat.download!(frame) end},
      {"fill", fn -> into.(GpuMat.fill!(blank, 3), blank) end},
      {"fill one channel",
       fn -> into.(GpuMat.fill!(GpuMat.slice(blank, [0..-1//1, 0..-1//1, 1]), 3), blank) end},
      {"copy", fn -> into.(GpuMat.copy!(frame, blank), blank) end},
      {"clone", fn -> GpuMat.clone!(frame) end},
      {"clone every other pixel",
       fn -> GpuMat.clone!(GpuMat.slice(frame, [0..-1//2, 0..-1//2])) end},
      {"clone, to planes", fn -> GpuMat.clone!(GpuMat.permute(frame, [2, 0, 1])) end},
      {"clone, from planes", fn -> GpuMat.clone!(GpuMat.permute(planar, [1, 2, 0])) end},
      {"clone, transposed",
       fn -> GpuMat.clone!(GpuMat.permute(GpuMat.reshape(floats, {h, 3 * w}), [1, 0])) end},
      {"convert u8 to f32", fn -> GpuMat.convert!(frame, :f32) end},
      {"convert f32 to f16", fn -> GpuMat.convert!(floats, :f16) end},
      {"convert f32 to bf16", fn -> GpuMat.convert!(floats, :bf16) end},
      {"convert f16 to bf16", fn -> GpuMat.convert!(halves, :bf16) end},
      {"convert u8 to s64", fn -> GpuMat.convert!(frame, :s64) end},
      {"convert f32 to u8, scaled", fn -> GpuMat.convert!(floats, :u8, scale: 0.5) end},
      {"convert a crop",
       fn -> GpuMat.convert!(GpuMat.slice(frame, [1..-3//1, 3..-3//1]), :f32) end},
      {"stack 8", fn -> GpuMat.stack!(List.duplicate(frame, 8)) end},
      {"concatenate 2", fn -> GpuMat.concatenate!([floats, floats]) end},
      {"to_list", fn -> GpuMat.to_list!(row) end},
      {"from_list", fn -> GpuMat.from_list!(:persistent_term.get(:values), :f32) end},
      {"PointCloud.transform",
       fn -> into.(PointCloud.transform!(floats, turn, into: moved), moved) end},
      {"Safetensors.save", fn -> Safetensors.save!(%{"a" => floats}, weights) end},
      {"Safetensors.load", fn -> Safetensors.load!(weights)["a"] end}
    ]
  end

  defp picture_jobs(%{shape: {h, w, 3}} = frame, floats, size, files) do
    {rows, columns} = {div(h, 2) * 3, div(w, 2) * 2}

    yuv =
      frame
      |> GpuMat.reshape({h * w * 3})
      |> GpuMat.slice([0..(rows * columns - 1)])
      |> GpuMat.reshape({rows, columns})

    {boxes, canvas} = {for(n <- 1..8, do: {n, n, w - 2 * n, h - n}), GpuMat.clone!(frame)}

    for({kind, file} <- files, do: {"decode #{kind}", fn -> Image.decode!(file) end}) ++
      [
        {"info", fn -> {:ok, _} = Image.info(files["jpeg"]) end},
        {"JPEG.encode", fn -> JPEG.encode!(frame, quality: 90) end},
        {"to_png", fn -> Image.to_png!(frame, max_side: 8_192) end},
        {"resize, nearest", fn -> Image.resize!(frame, size, filter: :nearest) end},
        {"resize, linear", fn -> Image.resize!(frame, size) end},
        {"resize, bicubic", fn -> Image.resize!(frame, size, filter: :pillow_bicubic) end},
        {"resize f32", fn -> Image.resize!(floats, size) end},
        {"preprocess", fn -> elem(Image.preprocess!(frame, size: size), 0) end},
        {"crops", fn -> elem(Image.crops!(frame, boxes, size: {31, 31}), 0) end},
        {"from_yuv", fn -> Image.from_yuv!(yuv, format: :nv12) end},
        {"draw_boxes", fn -> Image.draw_boxes!(canvas, boxes) && {:in_place, canvas} end}
      ]
  end

  defp messages({_, _, share}, pool) do
    terms = [
      floats: for(n <- 1..round(100_000 * share), do: n / 7),
      maps:
        for(
          n <- 1..round(10_000 * share),
          do: %{"label" => "cat", "score" => n / 7, "box" => [1, 2, 3, n]}
        ),
      text: String.duplicate("héllo wörld ", round(715_000 * share))
    ]

    Enum.each(terms, fn {name, term} -> :persistent_term.put(name, term) end)

    coded =
      for {name, _} <- terms, term = :persistent_term.get(name), Bench.device() == :host do
        ours = fn -> Message.decode!(Message.encode!(term)) end
        ^term = ours.()
        floor = time(fn -> :erlang.binary_to_term(:erlang.term_to_binary(term)) end)
        {"A message of #{name}, and back", "term_to_binary", floor / time(ours)}
      end

    python = {:spawn_executable, System.find_executable("python3")}

    bare = fn ->
      port =
        Process.get(:port) ||
          tap(Port.open(python, [:binary, packet: 4, args: [@script]]), &Process.put(:port, &1))

      Port.command(port, terms[:text])
      receive(do: ({^port, {:data, _}} -> :ok))
    end

    coded ++
      for {name, term} <- [text: terms[:text], bytes: {:bytes, terms[:text]}],
          Bench.device() == :host do
        true = Python.call!(pool, :echo, [term]) == terms[:text]

        {"A pool's echo of #{name}", "a Port",
         time(bare) / time(fn -> Python.call!(pool, :echo, [term]) end)}
      end
  end

  # The median time of a job, its wait and its release, in a process with nothing else on its heap.
  defp time(job) do
    once = fn ->
      case job.() do
        {:in_place, mat} -> GpuMat.synchronize!(mat)
        # A release waits for the mat's work.
        %GpuMat{} = mat -> GpuMat.release!(mat)
        _other -> :ok
      end
    end

    task =
      Task.async(fn ->
        once.()
        Bench.median(Bench.samples(round(50_000 / Bench.time(once)) |> max(4) |> min(300), once))
      end)

    Task.await(task, :infinity)
  end
end

Sweep.run(System.argv())

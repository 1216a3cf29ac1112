# The whole job: 256 processes each send one JPEG at a time, and get ResNet-18's scores.
#
#     mix run bench/serving.exs FOLDER
Code.require_file("support/bench.exs", __DIR__)

defmodule Serving do
  alias GpuMat.{Image, JPEG, Python}

  @callers 256
  @workers 2
  @sets [{"small", "500 x 375", 3.5}, {"1080p", "1920 x 1080", 1.8}, {"mixed", "Mixed", 2.5}]
  @recipe [
    size: {224, 224},
    fit: :crop,
    crop_fraction: 0.875,
    filter: :pillow_bilinear,
    mean: [0.485, 0.456, 0.406],
    std: [0.229, 0.224, 0.225]
  ]

  @spec run(Path.t()) :: :ok
  def run(photos) do
    Bench.header("From JPEG to ResNet-18's scores, pictures a second")
    folder = Path.join(System.tmp_dir!(), "gpu_mat_serving_#{System.pid()}")
    File.mkdir!(folder)
    peer = Bench.pytorch("torch_serving.py", [photos, folder]) || exit({:shutdown, 1})
    read = &Enum.map(Path.wildcard("#{folder}/#{&1}/*.jpg"), fn it -> File.read!(it) end)
    sets = Map.new(@sets, fn {name, _, _} -> {name, List.to_tuple(read.(name))} end)
    File.rm_rf!(folder)

    prepare = fn [pictures] -> [elem(Image.preprocess!(pictures, @recipe), 0)] end

    {:ok, _} =
      Python.start_link(
        name: Model,
        script: Path.expand("torch_serving.py", __DIR__),
        workers: @workers,
        batch: [predict: [size: 32, prepare: prepare]]
      )

    rates =
      for {name, _, _} <- @sets, into: %{} do
        check!(elem(sets[name], 0), peer["#{name}_scores"])
        job = fn -> classify(pick(sets[name])) end
        # This run makes nvJPEG's decoders for the set, as the peer's first rounds do.
        closed_loop(job)
        {name, closed_loop(job)}
      end

    decoding = &closed_loop(fn -> {:ok, GpuMat.release!(JPEG.decode!(pick(sets[&1])))} end)

    Bench.table([
      ["Pictures", "GpuMat", "All in Python", "GpuMat's decoding alone"]
      | for({name, title, _} <- @sets, do: [title, rates[name], hd(peer[name]), decoding.(name)])
    ])

    calm = open_loop(0.7 * rates["small"], fn -> classify(pick(sets["small"])) end)

    # Decoding is not what refuses a call, so the overload is of pictures that are decoded already.
    picture = JPEG.decode!(elem(sets["small"], 0))
    capacity = closed_loop(fn -> score(picture) end)
    flood = open_loop(10 * capacity, fn -> score(picture) end)

    Bench.table([
      [
        "Load",
        "Calls a second",
        "Answered a second",
        "Median ms",
        "p99 ms",
        "Peak MiB, 1st second",
        "3rd second"
      ],
      ["70%, 500 x 375" | row(calm)],
      ["Full, decoded pictures", capacity, capacity, nil, nil, nil, nil],
      ["10 times that" | row(flood)]
    ])

    for {name, title, bound} <- @sets,
        do: Bench.target("#{title}: GpuMat / Python", rates[name] / hd(peer[name]), :>=, bound)

    Bench.target(
      "70% load: p99 / median",
      Bench.p99(calm.times) / Bench.median(calm.times),
      :<=,
      3
    )

    Bench.target("overload: answered / full load", flood.answered / capacity, :>=, 0.9)
    Bench.target("overload: peak memory, 3rd second / 1st", flood.last / flood.first, :<=, 1.2)
  end

  defp row(load),
    do: [
      load.offered,
      load.answered,
      Bench.median(load.times),
      Bench.p99(load.times),
      load.first,
      load.last
    ]

  defp pick(set), do: elem(set, :rand.uniform(tuple_size(set)) - 1)

  defp classify(jpeg) do
    picture = JPEG.decode!(jpeg)
    tap(score(picture), fn _ -> GpuMat.release!(picture) end)
  end

  defp score(picture) do
    with {:ok, scores} <- Python.call(Model, :predict, [[picture]], timeout: 60_000) do
      tap({:ok, GpuMat.download!(scores)}, fn _ -> GpuMat.release!(scores) end)
    end
  end

  # The two sides decode and resize a little differently.
  defp check!(jpeg, expected) do
    {:ok, bytes} = classify(jpeg)
    scores = for <<score::float-32-native <- bytes>>, do: score
    gap = Enum.max(Enum.zip_with(scores, expected, &abs(&1 - &2)))
    true = gap < 0.03 * Enum.max(Enum.map(expected, &abs/1))
  end

  # Each caller sends its next picture when it has its answer. Gives the answers a second.
  defp closed_loop(job) do
    # The answers, and whether to stop.
    counts = :counters.new(2, [:write_concurrency])

    step = fn ->
      {:ok, _} = job.()
      :counters.add(counts, 1, 1)
    end

    loop = fn -> Enum.find(Stream.repeatedly(step), fn _ -> :counters.get(counts, 2) > 0 end) end
    callers = for _ <- 1..@callers, do: Task.async(loop)
    Process.sleep(700)
    before = :counters.get(counts, 1)
    time = Bench.time(fn -> Process.sleep(2_000) end)
    rate = (:counters.get(counts, 1) - before) * 1.0e6 / time
    :counters.add(counts, 2, 1)
    Task.await_many(callers, :infinity)
    rate
  end

  # Callers arrive at this rate for 3 s, whatever becomes of the earlier ones. The first second is
  # not counted.
  defp open_loop(rate, job) do
    {test, start, sources} = {self(), System.monotonic_time(:microsecond), 8}
    now = fn -> System.monotonic_time(:microsecond) - start end

    call = fn ->
      began = now.()
      with {:ok, _} <- job.(), do: send(test, {:answered, now.(), (now.() - began) / 1000})
    end

    arrive = fn _tick, sent ->
      Process.sleep(1)
      due = trunc(min(now.(), 3.0e6) * rate / 1.0e6 / sources)
      for _ <- (sent + 1)..due//1, do: spawn_link(call)
      if now.() < 3.0e6, do: {:cont, due}, else: {:halt, due}
    end

    tasks =
      for _ <- 1..sources,
          do: Task.async(fn -> Enum.reduce_while(Stream.cycle([0]), 0, arrive) end)

    [first, _, last] = for second <- 1..3, do: peak_memory(fn -> now.() < second * 1.0e6 end)
    sent = Enum.sum(Task.await_many(tasks, :infinity))
    times = for {at, ms} <- answers(), at > 1.0e6 and at < 3.0e6, do: ms

    %{
      offered: sent * 1.0e6 / 3.0e6,
      answered: length(times) / 2,
      times: times,
      first: first,
      last: last
    }
  end

  defp answers,
    do: receive(do: ({:answered, at, ms} -> [{at, ms} | answers()]), after: (500 -> []))

  # One sample would say little: memory rises and falls by a batch's size many times a second.
  defp peak_memory(go_on?) do
    Stream.interval(25)
    |> Stream.take_while(fn _ -> go_on?.() end)
    |> Stream.map(fn _ -> (:erlang.memory(:total) + GpuMat.stats().live_bytes) / 1024 ** 2 end)
    |> Enum.max()
  end
end

Serving.run(hd(System.argv()))

# The parts of examples/service that need no Hex package.
for name <- ~w(service/model service/answer service/drain service),
    do: Code.require_file("examples/service/lib/#{name}.ex")

defmodule GpuMat.ServiceExampleTest do
  use GpuMat.Test.Case
  import ExUnit.CaptureLog
  alias GpuMat.{Error, Image, Python}
  alias GpuMat.Test.{Needs, Pools}
  alias Service.{Answer, Model}

  @moduletag :tmp_dir

  # Its label is the text of config.json. It waits while a file named for the step exists.
  @script """
  import os, time

  def pause(step):
      while os.path.exists(step):
          open(step + ".reached", "w").close()
          time.sleep(0.002)

  def setup(init):
      global name
      pause("setup")
      name = init["config"]
      assert name != "broken" and list(init["weights"]) == ["bias"]

  def top_five(pixels):
      pause("run")
      assert not os.path.exists("fail"), "a secret"
      assert tuple(pixels.shape[1:]) == (3, 224, 224)
      return [[name]] * len(pixels)
  """

  defmodule Server do
    @moduledoc false
    # In the place of Bandit: it answers one last request as it stops.
    use GenServer

    def start_link(request), do: GenServer.start_link(__MODULE__, request)

    @impl true
    def init(request) do
      Process.flag(:trap_exit, true)
      {:ok, request}
    end

    @impl true
    def terminate(_reason, request), do: request.()
  end

  setup %{tmp_dir: dir} do
    header = ~S({"bias":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}})
    File.write!("#{dir}/model.safetensors", [<<byte_size(header)::64-little>>, header, <<0::32>>])
    File.write!("#{dir}/config.json", "first")
    File.write!("#{dir}/labels.py", @script)
    {picture, _bytes} = noise_mat({48, 64, 3})
    on_exit(fn -> GpuMat.release(picture) end)
    [png: Image.to_png!(picture)]
  end

  defp start(dir, model \\ [], opts \\ []) do
    defaults = [
      metrics: {Agent, fn -> nil end},
      model: Keyword.merge([folder: dir, script: "#{dir}/labels.py", cd: dir], model),
      server: {Server, fn -> :ok end},
      drain: 0
    ]

    start = {Service, :start_link, [Keyword.merge(defaults, opts)]}
    start_supervised!(%{id: Service, start: start, type: :supervisor, restart: :temporary})
  end

  defp start_ready(dir, model \\ [], opts \\ []),
    do: tap(start(dir, model, opts), fn _ -> eventually(&Service.ready?/0) end)

  defp upload(file), do: Task.async(fn -> Answer.classify(file) end)

  # An upload that the worker holds until the file "run" is removed.
  defp held_upload(dir, file) do
    File.touch!("#{dir}/run")
    tap(upload(file), fn _ -> Pools.await_path("#{dir}/run.reached") end)
  end

  defp labelled(name), do: {200, %{labels: [name]}}

  defp resized(<<start::binary-12, "IHDR", _::64, kind::binary-5, _::32, rest::binary>>, side) do
    header = <<"IHDR", side::32, side::32, kind::binary>>
    <<start::binary, header::binary, :erlang.crc32(header)::32, rest::binary>>
  end

  @tag needs(:python)
  test "it starts before the model has loaded, and answers 503 until then", %{
    tmp_dir: dir,
    png: png
  } do
    File.touch!("#{dir}/setup")
    start(dir)
    Pools.await_path("#{dir}/setup.reached")
    refute Service.ready?()
    assert Answer.classify(png) == {503, %{error: "the model is not loaded"}}

    File.rm!("#{dir}/setup")
    eventually(&Service.ready?/0)
    assert Answer.classify(png) == labelled("first")
  end

  @tag needs(:python)
  test "each bad upload gets its own status, and spoils no other", %{tmp_dir: dir, png: png} do
    start_ready(dir)
    cut = binary_part(png, 0, 1000)
    files = [png, "", cut, resized(png, 6_000), resized(png, 70_000), "%PDF-1.7", "text", png]
    answers = files |> Enum.map(&upload/1) |> Task.await_many(:infinity)

    assert Enum.map(answers, &elem(&1, 0)) == [200, 400, 400, 413, 413, 415, 415, 200]
    assert {415, %{error: "this is a PDF file" <> _}} = Enum.at(answers, 5)
    for {_, %{error: text}} <- answers, do: refute(text =~ ~r/^row/)
  end

  @tag needs(:python)
  test "a full queue gives 503, and the uploads in it are answered", %{tmp_dir: dir, png: png} do
    start_ready(dir, max_queue: 1)
    held = held_upload(dir, png)
    queued = upload(png)
    eventually(fn -> Python.info(Model).queued == 1 end)
    assert Answer.classify(png) == {503, %{error: "try again later (overloaded)"}}

    File.rm!("#{dir}/run")
    assert Task.await_many([held, queued], :infinity) == [labelled("first"), labelled("first")]
  end

  @tag needs(:python)
  test "an exception gives 500 and is only logged; a killed worker costs no upload", %{
    tmp_dir: dir,
    png: png
  } do
    start_ready(dir)
    File.touch!("#{dir}/fail")
    assert {answer, log} = with_log(fn -> Answer.classify(png) end)
    assert answer == {500, %{error: "the model has failed"}}
    assert log =~ "a secret"

    File.rm!("#{dir}/fail")
    held = held_upload(dir, png)
    Pools.signal(hd(Pools.os_pids(Model)), "KILL")
    eventually(fn -> Python.info(Model).restarts == 1 end)
    File.rm!("#{dir}/run")
    assert Task.await(held, :infinity) == labelled("first")
  end

  test "the node's own limits and failures give 503, without their messages" do
    for reason <- [:limit, :out_of_memory, :timeout, :unreachable, :worker_down] do
      assert Answer.failure(%Error{reason: reason, message: "a secret"}) ==
               {503, %{error: "try again later (#{reason})"}}
    end
  end

  @tag needs(:python)
  test "the old model answers during a reload, and after one that fails", %{
    tmp_dir: dir,
    png: png
  } do
    start_ready(dir)
    File.write!("#{dir}/config.json", "second")
    File.touch!("#{dir}/setup")
    reload = Task.async(&Model.reload!/0)
    Pools.await_path("#{dir}/setup.reached")
    assert Service.ready?()
    assert Answer.classify(png) == labelled("first")

    File.rm!("#{dir}/setup")
    assert Task.await(reload, :infinity) == :ok
    assert Answer.classify(png) == labelled("second")

    File.write!("#{dir}/config.json", "broken")
    assert_raise Error, ~r/AssertionError/, &Model.reload!/0
    File.rm!("#{dir}/config.json")
    assert_raise Error, ~r/config.json/, &Model.reload!/0
    assert Answer.classify(png) == labelled("second")
  end

  @tag needs(:python)
  test "a stop fails the readiness check first, and the pool outlasts the server", %{
    tmp_dir: dir,
    png: png
  } do
    test = self()
    last = fn -> send(test, {:last, Answer.classify(png)}) end
    service = start_ready(dir, [], server: {Server, last}, drain: 600_000)
    drain = Process.whereis(Service.Drain)
    stop = Task.async(fn -> Supervisor.stop(service) end)

    eventually(fn -> not Service.ready?() end)
    assert Answer.classify(png) == labelled("first")
    refute_received {:last, _}

    # Ends the wait, in the place of the clock.
    Process.exit(drain, :kill)
    assert Task.await(stop, :infinity) == :ok
    assert_received {:last, answer}
    assert answer == labelled("first")
    refute Model.ready?()
  end

  @tag needs([:timm, :hub, :dog])
  @tag timeout: 300_000
  test "the real script labels a photograph" do
    script = Path.expand("examples/service/priv/classifier.py")
    start(pretrained("timm/resnet18.a1_in1k"), script: script)
    eventually(&Service.ready?/0, System.monotonic_time(:second) + 240)

    assert {200, %{labels: [best, _, _, _, last]}} =
             Answer.classify(File.read!(Needs.photo("dog.jpg")))

    assert best["label"] =~ "malamute"
    assert best["probability"] > last["probability"]
  end

  test "the metrics of the example and of the reference name events that exist" do
    events = GpuMat.Telemetry.events() ++ GpuMat.Telemetry.python_events()

    for file <- ["examples/service/lib/service/metrics.ex", "lib/gpu_mat/telemetry.ex"] do
      named =
        for [_, event] <- Regex.scan(~r/"(gpu_mat[\w.]+)\.\w+"/, File.read!(file)), do: event

      assert named != []
      assert Enum.uniq(named) -- Enum.map(events, &Enum.join(&1, ".")) == []
    end
  end

  test "the lock file takes every package from PyPI" do
    lock = File.read!("examples/service/python/uv.lock")

    places =
      Regex.scan(~r{(?:url|registry|path) = "(\w+://[^/]*|[^"]*)}, lock, capture: :all_but_first)

    assert places |> Enum.concat() |> Enum.uniq() |> Enum.sort() ==
             ["https://files.pythonhosted.org", "https://pypi.org"]
  end
end

defmodule GpuMat.ManualTest do
  # The examples run on a peer, which takes their modules, names and mats with it.
  use GpuMat.Test.Case
  alias GpuMat.Test.{Manual, Python, StandIns}

  @compile {:no_warn_undefined, :telemetry}

  @public [
            GpuMat
            | Enum.map(
                ~w(Channel Channel.Subscription Cluster CudaKernel CudaStream Error Evision Handle
    Image JPEG Message Nx PointCloud Preview Python Python.Object Release Safetensors Store Telemetry Video),
                &Module.concat(GpuMat, &1)
              )
          ] ++ [Mix.Tasks.GpuMat.Demo, Mix.Tasks.GpuMat.Doctor]
  @pages ["README.md", "CHANGELOG.md", "CONTRIBUTING.md" | Path.wildcard("docs/*.md")]

  def tell(_event, _measurements, _metadata, pid), do: send(pid, :expired)

  # Gives what `check` makes of the variables.
  defp run_page(page, given, check) do
    blocks = Enum.reject(Manual.blocks("docs/#{page}.md"), &String.starts_with?(&1, "# Terminal"))

    run(Peer.start(), fn ->
      blocks |> Manual.evaluate(given.()) |> elem(1) |> Map.new() |> check.()
    end)
  end

  test "each page with examples has a test, and each link leads somewhere" do
    assert Enum.filter(@pages, &(Manual.blocks(&1) != [])) ==
             [
               "README.md"
               | for(
                   page <-
                     ~w(channels concurrency deployment erlang images libraries pointers serving sharing video weights),
                   do: "docs/#{page}.md"
                 )
             ]

    for page <- @pages, [_, link] <- Regex.scan(~r/\]\(([^):]+)\)/, File.read!(page)) do
      [file | anchor] = String.split(link, "#")
      path = if file == "", do: page, else: Path.expand(file, Path.dirname(page))
      assert File.exists?(path) and anchor -- anchors(path) == [], "#{page} links to #{link}"
    end
  end

  defp anchors(path) do
    for [_, title] <- Regex.scan(~r/^#+ (.*)/m, File.read!(path)),
        do:
          title
          |> String.downcase()
          |> String.replace(~r/[^\w -]/, "")
          |> String.replace(" ", "-")
  end

  test "mix docs has each page and each public module in a group" do
    docs = Mix.Project.config()[:docs]
    assert @pages -- docs[:extras] == []
    grouped = Enum.concat(Keyword.values(docs[:groups_for_modules]))
    assert @public -- grouped == [GpuMat, Mix.Tasks.GpuMat.Demo, Mix.Tasks.GpuMat.Doctor]
  end

  test "sharing between two terminals" do
    b = Peer.start()
    [receiver, sender] = Manual.hand_off(b.node)
    viewer = :erpc.send_request(b.node, Manual, :evaluate, [[receiver]])
    eventually(fn -> :erpc.call(b.node, Process, :whereis, [:viewer]) end)
    Manual.evaluate([sender])
    assert elem(:erpc.receive_response(viewer), 1)[:meta] == %{frame: 1}
  end

  @tag needs(:python)
  @tag :tmp_dir
  test "serving", %{tmp_dir: dir} do
    File.write!(Path.join(dir, "model.py"), Manual.blocks("docs/serving.md", "python"))
    given = fn -> File.cd!(dir) && [] end
    assert run_page("serving", given, & &1.scaled.shape) == {1, 3}
  end

  @tag needs(:python)
  @tag :tmp_dir
  test "many calls at once", %{tmp_dir: dir} do
    File.write!(Path.join(dir, "many.py"), Manual.blocks("docs/concurrency.md", "python"))
    given = fn -> File.cd!(dir) && [] end
    assert run_page("concurrency", given, &GpuMat.Python.close(&1.yard)) == :ok
  end

  @tag needs(:torch)
  @tag :tmp_dir
  @tag timeout: 300_000
  test "weights", %{tmp_dir: dir} do
    File.write!(Path.join(dir, "model.py"), Manual.blocks("docs/weights.md", "python"))
    given = fn -> File.cd!(dir) && Logger.configure(level: :none) && [] end
    assert run_page("weights", given, &GpuMat.Python.info(&1.pool).restarts) == 1
  end

  @tag needs([:timm, :hub, :dog])
  @tag :tmp_dir
  @tag timeout: 300_000
  test "the README's model", %{tmp_dir: dir} do
    File.write!("#{dir}/model.py", Manual.blocks("README.md", "python"))
    File.cp!(GpuMat.Test.Needs.photo("dog.jpg"), "#{dir}/dog.jpg")
    File.ln_s!(pretrained("timm/resnet18.a1_in1k"), "#{dir}/resnet18")
    [code] = Manual.blocks("README.md")

    %{node: node} = Peer.start()
    :erpc.call(node, File, :cd!, [dir])

    assert {[[label]], _} = :erpc.call(node, Manual, :evaluate, [[code], [other_node: node()]])
    assert label =~ "malamute"
  end

  test "sharing" do
    assert run_page("sharing", fn -> [] end, &GpuMat.download!(&1.mat)) == <<0, 0, 0, 0>>
  end

  test "pointers" do
    given = fn ->
      {stream, input} = {GpuMat.CudaStream.new!(), GpuMat.new!(:u8, {1080, 1920, 3})}
      frame = tap(GpuMat.new!(:u8, {1080, 1920, 3}), &GpuMat.fill!(&1, 7))
      keep(:theirs, {stream, input})

      [
        other_library: &length/1,
        image: GpuMat.new!(:u8, {576, 2560}),
        frame: frame,
        their_stream: GpuMat.CudaStream.to_pointer!(stream),
        their_address: GpuMat.to_pointer!(input)
      ]
    end

    assert run_page("pointers", given, &GpuMat.download!(GpuMat.slice(&1.input, [-1, -1]))) ==
             <<7, 7, 7>>
  end

  test "channels" do
    given = fn -> [camera_node: node(), pixels: noise(1080 * 1920 * 3)] end

    seen =
      run_page("channels", given, fn %{preview: preview, supervisor: supervisor} ->
        me = self()

        {:ok, _} =
          GenServer.start(Detector, {Camera, fn _frame, meta -> send(me, {:detected, meta}) end})

        task = Task.async(fn -> preview.(fn frame, meta -> {frame.shape, meta} end) end)
        eventually(fn -> GpuMat.Channel.info!(Camera).subscribers == 2 end)
        GpuMat.Channel.publish!(Camera, GpuMat.Channel.loan!(Camera), :second)
        assert_receive {:detected, :second}, 10_000
        Supervisor.stop(supervisor)
        Task.await(task)
      end)

    assert seen == [{{1080, 1920, 3}, :second}]
  end

  test "images" do
    given = fn ->
      StandIns.kino()

      jpegs =
        for shape <- [{720, 1280, 3}, {50, 40}], do: GpuMat.JPEG.encode!(GpuMat.new!(:u8, shape))

      [files: jpegs]
    end

    assert [%{pad_y: 140}, _] = run_page("images", given, & &1.placements)
  end

  @tag needs([:python, :av])
  @tag :tmp_dir
  test "video", %{tmp_dir: dir} do
    ffmpeg = GpuMat.Test.Pools.start_pool(script: Path.expand("support/videos.py", __DIR__))
    GpuMat.Python.call!(ffmpeg, :write, ["#{dir}/clip.mp4"], timeout: 60_000)

    given = fn ->
      File.cd!(dir)
      Logger.configure(level: :none)

      [
        stream_format: %{pixel_format: :I420, width: 1920, height: 1080},
        buffer: %{payload: noise(1620 * 1920)},
        surface: GpuMat.new!(:u8, {1632, 2048})
      ]
    end

    assert run_page("video", given, & &1.batch.shape) == {1, 3, 640, 640}
  end

  test "deployment" do
    log =
      run_page("deployment", fn -> StandIns.telemetry() && [] end, fn _ ->
        Application.ensure_all_started(:ex_unit)
        :telemetry.attach_many(:test, [[:gpu_mat, :expire]], &__MODULE__.tell/4, self())

        ExUnit.CaptureLog.capture_log(fn ->
          GpuMat.share!(GpuMat.new!(:u8, {3}, label: :lost), ttl: 0)
          assert_receive :expired, 10_000
          # The other handlers have run when it answers.
          :sys.get_state(GpuMat.Diagnostics.Events)
        end)
      end)

    assert log =~ ~r/expire: %{bytes: 3} .*:lost/
  end

  @tag needs(:nx)
  test "libraries: Nx" do
    assert run_page(
             "libraries",
             fn -> Application.ensure_all_started(:nx) && [] end,
             & &1.mat.shape
           ) == {2, 2}
  end

  @tag needs(:torch)
  test "libraries: Python" do
    {python, [code, _messages]} = {Python.start(), Manual.blocks("docs/libraries.md", "python")}
    handle = GpuMat.Handle.to_binary(GpuMat.share!(GpuMat.upload!(<<1, 2, 3>>, :u8, {3})))
    reply = Python.ask(python, "handle, model = data, lambda frame: frame * 2\n" <> code, handle)
    assert read!(GpuMat.Handle.from_binary!(reply)) == <<2, 4, 6>>
  end

  @tag needs(:python)
  test "the notebook's cells" do
    [setup | cells] = Manual.blocks("examples/tour.livemd")
    assert setup =~ ~r/\AMix.install\(.*\)\n\z/

    pictures =
      run(Peer.start(), fn ->
        StandIns.kino()
        Logger.configure(level: :none)
        for %{mime_type: "image/png", content: png} <- elem(Manual.evaluate(cells), 0), do: png
      end)

    assert for(<<137, "PNG", _::binary>> = png <- pictures, uniq: true, do: png) |> length() == 3
  end

  test "only the listed modules are public" do
    shown =
      for module <- Application.spec(:gpu_mat, :modules) -- [:gpu_mat, :gpu_mat_python],
          match?({_, _, _, _, %{}, _, _}, Code.fetch_docs(module)),
          do: module

    assert Enum.sort(shown) == Enum.sort(@public)
  end

  test "each public function has docs, a spec and a doctest" do
    for module <- @public,
        {_, _, _, _, %{"en" => about}, _, entries} = Code.fetch_docs(module),
        {:ok, specs} = Code.Typespec.fetch_specs(module),
        text = Enum.join([about | for({_, _, _, %{"en" => doc}, _} <- entries, do: doc)], "\n"),
        {{:function, name, arity}, _, _, doc, _} when doc != :hidden and name != :__struct__ <-
          entries do
      what = Exception.format_mfa(module, name, arity)
      call = Regex.escape("#{inspect(module)}.#{String.trim_trailing("#{name}", "!")}")
      assert is_map(doc), "#{what} has no docs"
      assert List.keymember?(specs, {name, arity}, 0), "#{what} has no spec"
      # The doctor prints what differs on each machine, and `with_image` needs Evision.
      assert name in [:doctor, :doctor!, :with_image, :with_image!] or
               text =~ ~r/iex> .*#{call}!?[(\/]/,
             "#{what} has no doctest"
    end
  end
end

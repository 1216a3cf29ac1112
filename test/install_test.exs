defmodule GpuMat.InstallTest do
  # Each install is outside the checkout, from a snapshot of the working tree. Only cargo's build
  # folder stays in the checkout.
  use ExUnit.Case
  import GpuMat.Test.Helpers, only: [eventually: 2]
  import GpuMat.Test.Needs, only: [needs: 1]
  alias GpuMat.Test.Manual

  @moduletag timeout: 1_200_000
  @loopback "-kernel inet_dist_use_interface {127,0,0,1}"
  @ours ~w(MIX_ENV MIX_BUILD_ROOT MIX_BUILD_PATH GPU_MAT_NIF PYTHONPATH ERL_LIBS CARGO_TARGET_DIR BINDIR ROOTDIR)

  setup_all do
    root = Path.join(System.tmp_dir!(), "gpu_mat_install_#{System.pid()}")
    repo = Path.join(root, "repo")
    on_exit(fn -> File.rm_rf!(root) end)
    listed = sh!("git ls-files -z --cached --others --exclude-standard", File.cwd!())

    for file <- String.split(listed, <<0>>, trim: true), File.exists?(file) do
      File.mkdir_p!(Path.dirname(Path.join(repo, file)))
      File.cp!(file, Path.join(repo, file))
    end

    sh!(
      "git init -q && git add -A && git -c user.name=test -c user.email=test@localhost commit -qm snapshot",
      repo
    )

    # With one build folder that is kept, cargo compiles only our own crates after the first time.
    # Optimising them would take minutes for each install; the other tests run the optimised build.
    cargo = [
      CARGO_TARGET_DIR: Path.expand(".tools/install-target"),
      CARGO_PROFILE_RELEASE_INCREMENTAL: "true",
      CARGO_PROFILE_RELEASE_OPT_LEVEL: "0",
      CARGO_PROFILE_RELEASE_LTO: "off"
    ]

    [root: root, repo: repo, cargo: cargo]
  end

  defp sh!(command, dir, env \\ []) do
    env = for({name, value} <- env, do: {"#{name}", value})

    env =
      Enum.to_list(
        Map.merge(Map.new(@ours, &{&1, nil}), Map.new([{"ERL_AFLAGS", @loopback} | env]))
      )

    {output, status} =
      System.shell(command <> " </dev/null", cd: dir, env: env, stderr_to_stdout: true)

    assert status == 0, "#{command} exited with #{status}:\n#{output}"
    output
  end

  # A PATH with every program of this one but those named.
  defp path_without(root, names) do
    bin = Path.join(root, "bin_#{System.unique_integer([:positive])}")
    File.mkdir_p!(bin)

    for folder <- String.split(System.get_env("PATH"), ":"),
        {:ok, programs} <- [File.ls(folder)],
        name <- programs -- names,
        do: File.ln_s(Path.join(folder, name), Path.join(bin, name))

    bin
  end

  defp new_app(root, name, dependency) do
    sh!("mix new #{name}", root)
    app = Path.join(root, name)
    project = File.read!("#{app}/mix.exs")

    File.write!(
      "#{app}/mix.exs",
      String.replace(project, ~r/# {:dep_from_hexpm.*/, inspect(dependency))
    )

    File.mkdir_p!("#{app}/priv")

    File.write!("#{app}/priv/model.py", """
    import gpu_mat
    def look(mat): return gpu_mat.__file__, mat.tobytes(), mat
    """)

    app
  end

  # Calls the app's script in a Python with no package at all. `run` takes a script's path, and
  # the package must come from under `home`.
  defp assert_worker(root, name, home, run) do
    sh!("python3 -m venv --without-pip bare_python", root)

    File.write!("#{root}/worker.exs", """
    {:ok, _} = Application.ensure_all_started(:gpu_mat)
    script = Application.app_dir(:#{name}, "priv/model.py")
    {:ok, pool} = GpuMat.Python.start_link(script: script, python: "#{root}/bare_python/bin/python")
    {package, seen, mat} = GpuMat.Python.call!(pool, :look, [GpuMat.upload!("in place", :u8, {8})])
    IO.puts(Enum.join([package, seen, GpuMat.download!(mat)], ", "))
    """)

    assert run.("#{root}/worker.exs") =~
             ~r/#{Regex.escape(home)}\/.*priv\/python\/site\/gpu_mat\/__init__.py, in place, in place/
  end

  # Runs the sharing guide's two terminals. `run` takes a node's name and a script's path.
  defp assert_hand_off(dir, run, prelude \\ "") do
    [a, b] =
      for name <- ~w(a b),
          do: "#{name}_#{System.pid()}_#{System.unique_integer([:positive])}@127.0.0.1"

    [receiver, sender] = Manual.hand_off(b)

    report =
      ~s|IO.inspect({mat.origin, GpuMat.download!(mat), meta}, label: "got")\nGpuMat.release(mat)|

    File.write!(
      "#{dir}/b.exs",
      (prelude <> String.replace(receiver, "GpuMat.release(mat)", report))
      |> String.replace(":infinity", "120_000")
    )

    File.write!("#{dir}/a.exs", """
    #{prelude}
    Enum.find(Stream.take(Stream.interval(100), 1200), fn _ -> is_pid(:rpc.call(:"#{b}", Process, :whereis, [:viewer])) end)
    #{sender}
    GpuMat.drain!(60_000, leases: true)
    """)

    viewer = Task.async(fn -> run.(b, "#{dir}/b.exs") end)
    run.(a, "#{dir}/a.exs")
    assert Task.await(viewer, :infinity) =~ "got: {:shared, <<1, 2, 3, 4, 5, 6>>, %{frame: 1}}"
  end

  defp assert_app(app, env) do
    output = sh!("mix deps.get && mix compile --warnings-as-errors", app, env)
    refute output =~ "warning"

    assert_hand_off(
      app,
      &sh!("elixir --name #{&1} --cookie test -S mix run --no-compile #{&2}", app, env)
    )

    assert sh!("mix gpu_mat.doctor", app, env) =~ ~r/^ok +Hand-off/m
    run = &sh!("mix run --no-compile #{&1}", app, env)
    assert_worker(Path.dirname(app), Path.basename(app), app, run)
  end

  # The release is moved, and what it was built from is gone.
  defp assert_release(root, app, env) do
    {name, moved} = {Path.basename(app), app <> "_release"}
    sh!("mix release", app, [MIX_ENV: "prod"] ++ env)
    File.rename!("#{app}/_build/prod/rel/#{name}", moved)
    File.rm_rf!(app)

    bare = [
      PATH: path_without(root, ~w(cargo rustc mix elixir iex erl epmd)),
      RELEASE_DISTRIBUTION: "name"
    ]

    assert_hand_off(moved, fn node, script ->
      call = &sh!("bin/#{name} #{&1}", moved, [RELEASE_NODE: node] ++ bare)
      server = Task.async(fn -> call.("start") end)

      try do
        eventually(fn -> call.("pid") end, System.monotonic_time(:second) + 60)
        assert call.("rpc 'GpuMat.doctor!()'") =~ ~r/^ok +Hand-off/m
        call.(~s|rpc 'Code.eval_file("#{script}")'|)
      after
        call.("stop")
        Task.await(server, 60_000)
      end
    end)

    assert sh!("bin/#{name} eval 'GpuMat.doctor!()'", moved, bare) =~ ~r/^ok +Hand-off/m
    run = &sh!(~s|bin/#{name} eval 'Code.eval_file("#{&1}")'|, moved, bare)
    assert_worker(root, name, moved, run)
  end

  defp assert_python(root, venv) do
    handle = GpuMat.share!(GpuMat.upload!("in place", :u8, {8}))
    hex = Base.encode16(GpuMat.Handle.to_binary(handle))

    code =
      ~s|import gpu_mat; print(gpu_mat.__file__, gpu_mat.open(bytes.fromhex("#{hex}")).tobytes())|

    assert sh!("#{venv}/bin/python -c '#{code}'", root) =~ ~r/#{venv}\/lib\/.* b'in place'/
    assert [_] = Path.wildcard("#{root}/#{venv}/lib/*/site-packages/gpu_mat/py.typed")
  end

  @tag :quick
  @tag needs(:install)
  test "a git dependency, and its release", %{root: root, repo: repo, cargo: cargo} do
    app = new_app(root, "from_git", {:gpu_mat, git: repo})
    assert_app(app, cargo)
    assert_release(root, app, cargo)
  end

  @tag needs(:install)
  test "the package and its wheel, with no compiler, and the package's own sources", %{
    root: root,
    cargo: cargo
  } do
    [cpu | _] = String.split("#{:erlang.system_info(:system_architecture)}", "-")
    sh!("bin/package #{root}/dist #{cpu}", File.cwd!(), cargo)
    File.mkdir!("#{root}/package")
    sh!("(tar -xOf dist/gpu_mat-*.tar contents.tar.gz | tar -xz -C package)", root)
    bare = [PATH: path_without(root, ~w(cargo rustc rustup cc gcc))]
    app = new_app(root, "from_package", {:gpu_mat, path: "#{root}/package"})
    assert_app(app, bare)
    built = sh!("mix compile && mix gpu_mat.doctor", app, [GPU_MAT_BUILD: "1"] ++ cargo)
    assert built =~ "because GPU_MAT_BUILD is set"
    assert_release(root, app, bare)

    wheel = "dist/gpu_mat-*-manylinux_2_28_#{cpu}.whl"
    sh!("python3 -m venv by_wheel && by_wheel/bin/pip install -q --no-index #{wheel}", root, bare)
    assert_python(root, "by_wheel")

    name = "THIRD_PARTY_NOTICES.txt"
    [in_wheel] = Path.wildcard("#{root}/by_wheel/lib/*/*/gpu_mat-*.dist-info/licenses/#{name}")
    notices = File.read!("#{root}/package/#{name}")
    assert File.read!(in_wheel) == notices

    for text <- ["Tom Lane", "D. R. Commander", "Google Inc", "libloading", "pyo3", "rustler"],
        do: assert(notices =~ text, "the notices lack #{text}")
  end

  @tag needs(:install)
  test "a Mix.install script", %{root: root, repo: repo, cargo: cargo} do
    install = "Mix.install([{:gpu_mat, git: #{inspect(repo)}}])\n"
    File.write!("#{root}/first.exs", install <> "GpuMat.doctor!()")

    assert sh!("elixir first.exs", root, [MIX_INSTALL_DIR: "#{root}/first"] ++ cargo) =~
             ~r/^ok +Hand-off/m

    # Each node has a folder of its own, since Mix insists on Hex before it reuses one.
    [built] = Path.wildcard("#{root}/first/**/_build/dev/lib/gpu_mat/priv/gpu_mat_nif.so")
    env = &[MIX_INSTALL_DIR: "#{root}/#{&1}", GPU_MAT_NIF: built]

    assert_hand_off(
      root,
      &sh!("elixir --name #{&1} --cookie test #{&2}", root, env.(&1)),
      install
    )
  end

  @tag needs(:install)
  test "the Python package, from a git URL", %{root: root, repo: repo, cargo: cargo} do
    sh!("python3 -m venv by_url && by_url/bin/pip install -q git+file://#{repo}", root, cargo)
    assert_python(root, "by_url")
  end
end

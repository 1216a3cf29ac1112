defmodule GpuMat.Release do
  @moduledoc """
  Builds Python and its locked packages into a Mix release, so that the machine that runs it needs
  neither Python nor pip.

  Keep a [uv](https://docs.astral.sh/uv/) project in the folder `python`, with its `pyproject.toml`,
  `.python-version` and `uv.lock`. Add the step in `mix.exs`, and give the pool the result:

      releases: [my_app: [steps: [:assemble, &GpuMat.Release.bundle_python/1]]]

      {GpuMat.Python, script: script, python: GpuMat.Release.python()}

  Outside a release, `python: ~w(uv run --locked --project python python)` has the same packages.
  """

  @folder "priv/interpreter"

  @doc """
  A release step, for after `:assemble` and before `:tar`. It needs `uv` on `PATH`.

  uv downloads the interpreter that `.python-version` names, and installs the packages of `uv.lock`
  into it, without the `dev` group. The release can then be moved to any folder. Build it on the
  target's kind of CPU, with a glibc no newer than the target's. Run a package's command as
  `python -m NAME`, since the scripts that packages install keep the builder's path.

  A lock file that does not match `pyproject.toml` fails the build.

    * `:project` - the uv project's folder; `"python"` by default

  ## Examples

      iex> GpuMat.Release.bundle_python(%Mix.Release{}, project: "/absent")
      ** (Mix.Error) /absent has no pyproject.toml. Run `uv init --bare --name NAME` there, or give :project
  """
  @spec bundle_python(Mix.Release.t(), keyword()) :: Mix.Release.t()
  def bundle_python(%Mix.Release{} = release, opts \\ []) do
    project = opts |> Keyword.validate!(project: "python") |> Keyword.fetch!(:project)
    check_project!(project)
    home = Path.join(library!(release), @folder)
    install_interpreter(project, home)

    # The packages go into the interpreter itself, because a virtual environment cannot be moved
    # with its interpreter. They are copied, so that the release shares no file with uv's cache.
    sync = ~w(sync --locked --no-dev --no-editable --compile-bytecode --link-mode copy --python)
    uv!(project, sync ++ [executable(home)], [{"UV_PROJECT_ENVIRONMENT", home}])
    release
  end

  @doc """
  The command of the interpreter that `bundle_python/2` has put in this release, for a pool's `:python`.

  It runs in Python's isolated mode, which ignores the user's packages and variables such as
  `PYTHONPATH`.

      iex> [interpreter, "-I"] = GpuMat.Release.python()
      iex> Path.relative_to(interpreter, Application.app_dir(:gpu_mat))
      "priv/interpreter/bin/python3"
  """
  @spec python() :: [String.t()]
  def python, do: [executable(Application.app_dir(:gpu_mat, @folder)), "-I"]

  defp executable(home), do: Path.join(home, "bin/python3")

  defp check_project!(project) do
    for {file, advice} <- [
          {"pyproject.toml", "Run `uv init --bare --name NAME` there, or give :project"},
          {".python-version", "Run `uv python pin VERSION` there"},
          {"uv.lock", "Run `uv lock` there"}
        ],
        not File.regular?(Path.join(project, file)),
        do: Mix.raise("#{project} has no #{file}. #{advice}")
  end

  defp library!(release) do
    folder = Path.expand("lib/gpu_mat-#{release.applications[:gpu_mat][:vsn]}", release.path)

    if File.dir?(folder),
      do: folder,
      else: Mix.raise("The release has no :gpu_mat yet. Put bundle_python after :assemble")
  end

  defp install_interpreter(project, home) do
    downloads = home <> ".downloads"
    Enum.each([home, downloads], &File.rm_rf!/1)
    uv!(project, ~w(python install --no-bin --install-dir) ++ [downloads], [])

    # uv adds hidden files, and a link that is named for the minor version.
    installed =
      for name <- File.ls!(downloads),
          path = Path.join(downloads, name),
          File.lstat!(path).type == :directory and File.exists?(executable(path)),
          do: path

    case installed do
      [path] -> File.rename!(path, home)
      _ -> Mix.raise("#{project}/.python-version must name exactly one version of Python")
    end

    File.rm_rf!(downloads)
  end

  defp uv!(project, args, env) do
    uv =
      System.find_executable("uv") ||
        Mix.raise("Building Python into a release takes uv, which is not on PATH")

    options = [cd: project, env: env, into: IO.stream(), stderr_to_stdout: true]
    {_, status} = System.cmd(uv, args, options)
    status == 0 or Mix.raise("`uv #{Enum.join(args, " ")}` failed; its output is above")
  end
end

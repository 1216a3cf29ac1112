defmodule Mix.Tasks.Compile.GpuMatNif do
  @moduledoc false
  # Puts the NIF in priv/: the one that GPU_MAT_NIF names, or else the package's own if it suits this
  # machine and these sources, or else one that cargo builds. The Python package goes there too, for
  # workers whose interpreter lacks it.
  use Mix.Task.Compiler

  @root Path.expand("..", __DIR__)
  @sources ~w(Cargo.{toml,lock} native/{core,imaging,message,nif,python,weights}/{Cargo.toml,build.rs}
              native/*/src/**/*.{rs,gpu})
  @oldest_glibc [2, 28]
  @python_sources ~w(native/python/launch.py native/python/gpu_mat/**/*.py)

  @impl true
  @spec run([String.t()]) :: {:ok | :noop, []}
  def run(args) do
    check_os!()
    prebuilt = named() || if(why_build() == nil, do: packaged())

    stamp =
      stamp(
        if(prebuilt, do: libraries(prebuilt), else: files(@sources)) ++ files(@python_sources)
      )

    if "--force" in args or not File.exists?(library()) or File.read(manifest()) != {:ok, stamp} do
      install(prebuilt || build())
      File.mkdir_p!(Path.dirname(manifest()))
      File.write!(manifest(), stamp)
      {:ok, []}
    else
      {:noop, []}
    end
  end

  @impl true
  @spec manifests() :: [Path.t()]
  def manifests, do: [manifest()]

  @impl true
  @spec clean() :: :ok
  def clean, do: Enum.each([library(), python(), manifest()], &File.rm_rf/1)

  @doc "What bin/package stores beside the libraries that it builds."
  @spec source_stamp() :: String.t()
  def source_stamp, do: stamp(files(@sources))

  defp library, do: Path.join(Mix.Project.app_path(), "priv/gpu_mat_nif.so")
  defp python, do: Path.join(Mix.Project.app_path(), "priv/python")
  defp manifest, do: Path.join(Mix.Project.manifest_path(), "compile.gpu_mat_nif")

  defp files(patterns) do
    # Relative, because the project's own path may hold wildcard characters.
    for pattern <- patterns, file <- :filelib.wildcard(~c"#{pattern}", ~c"#{@root}") do
      Path.join(@root, file)
    end
  end

  # The NIF, and the Python extension if there is one beside it.
  defp libraries(nif) do
    extension = Path.join(Path.dirname(nif), "libgpu_mat_python.so")
    if File.regular?(extension), do: [nif, extension], else: [nif]
  end

  defp stamp(paths) do
    paths |> Enum.map(&:erlang.md5(File.read!(&1))) |> :erlang.md5() |> Base.encode16()
  end

  defp check_os! do
    unless :os.type() == {:unix, :linux} and :erlang.system_info(:wordsize) == 8 do
      Mix.raise(
        "GpuMat runs on 64-bit Linux only; this is #{:erlang.system_info(:system_architecture)}."
      )
    end
  end

  defp named do
    case System.get_env("GPU_MAT_NIF", "") do
      "" ->
        nil

      path ->
        # Mix compiles a dependency in its own folder; PWD is still where the user stands.
        path = Path.expand(path, System.get_env("PWD", "."))

        if File.regular?(path),
          do: path,
          else: Mix.raise("GPU_MAT_NIF names #{path}, which is not a file.")
    end
  end

  defp packaged, do: Path.join(@root, "native/prebuilt/#{cpu()}/libgpu_mat_nif.so")
  defp cpu, do: hd(String.split("#{:erlang.system_info(:system_architecture)}", "-"))

  defp why_build do
    cond do
      System.get_env("GPU_MAT_BUILD", "") not in ["", "0", "false"] ->
        "GPU_MAT_BUILD is set"

      not File.regular?(packaged()) ->
        "this copy has no prebuilt one for #{cpu()}"

      File.read(Path.join(@root, "native/prebuilt/sources")) != {:ok, source_stamp()} ->
        "the sources differ from those of the prebuilt one"

      glibc() < @oldest_glibc ->
        "the prebuilt one needs glibc #{Enum.join(@oldest_glibc, ".")} or later"

      true ->
        nil
    end
  end

  # Empty with another C library, such as Alpine's.
  defp glibc do
    case :os.cmd(~c"getconf GNU_LIBC_VERSION") do
      ~c"glibc " ++ version ->
        for [n] <- Regex.scan(~r/\d+/, "#{version}"), do: String.to_integer(n)

      _ ->
        []
    end
  end

  defp build do
    cargo =
      System.find_executable("cargo") ||
        Mix.raise(
          "GpuMat must build its native library, because #{why_build()}. That takes cargo, which " <>
            "is not on PATH. Install Rust 1.91 or later (https://rustup.rs), or use the package " <>
            "that bin/package makes, or set GPU_MAT_NIF to a prebuilt libgpu_mat_nif.so."
        )

    target = Path.expand(System.get_env("CARGO_TARGET_DIR", "target"), @root)
    args = ~w(build --release --locked --quiet -p gpu_mat_nif -p gpu_mat_python --target-dir)
    # The extension uses Python's stable ABI, so building it needs no interpreter.
    # `build_native` in bin/support/setup.sh must run the same command.
    options = [
      cd: @root,
      env: [{"PYO3_NO_PYTHON", "1"}],
      into: IO.stream(),
      stderr_to_stdout: true
    ]

    Mix.shell().info("Compiling GpuMat's native library with cargo, because #{why_build()}")

    case System.cmd(cargo, args ++ [target], options) do
      {_, 0} -> Path.join(target, "release/libgpu_mat_nif.so")
      _ -> Mix.raise("cargo could not build GpuMat's native library; its output is above.")
    end
  end

  defp install(nif) do
    [nif | extensions] = libraries(nif)
    [launcher | package] = files(@python_sources)
    replace(library(), nif)
    replace(Path.join(python(), "launch.py"), launcher)

    # An earlier build's extension may not match this NIF.
    if extensions == [], do: File.rm_rf!(Path.join(python(), "site"))

    for extension <- extensions do
      site = Path.join(python(), "site/gpu_mat")
      replace(Path.join(site, "_native.abi3.so"), extension)
      folder = Path.join(@root, "native/python/gpu_mat")
      Enum.each(package, &replace(Path.join(site, Path.relative_to(&1, folder)), &1))
    end
  end

  # Writing in place would crash the processes that have the old library loaded.
  defp replace(path, source) do
    fresh = "#{path}.#{System.pid()}"
    File.mkdir_p!(Path.dirname(fresh))
    File.cp!(source, fresh)
    File.rename!(fresh, path)
  end
end

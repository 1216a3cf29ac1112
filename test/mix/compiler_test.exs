defmodule Mix.Tasks.Compile.GpuMatNifTest do
  use ExUnit.Case, async: true

  @moduletag :tmp_dir

  defp compile(dir, env) do
    env = [{"MIX_BUILD_PATH", Path.join(dir, "build")} | env]
    System.cmd("mix", ["compile.gpu_mat_nif"], env: env, stderr_to_stdout: true)
  end

  test "a prebuilt library is installed by rename, and only when it has changed", %{tmp_dir: dir} do
    prebuilt = Path.join(dir, "prebuilt.so")
    installed = Path.join(dir, "build/lib/gpu_mat/priv/gpu_mat_nif.so")

    install = fn content ->
      File.write!(prebuilt, content)
      assert {_, 0} = compile(dir, [{"GPU_MAT_NIF", prebuilt}])
      assert File.read!(installed) == content
      File.stat!(installed).inode
    end

    first = install.("one")
    loaded = File.open!(installed)
    assert install.("one") == first
    assert install.("two") != first
    assert IO.binread(loaded, 3) == "one"

    assert {output, 1} = compile(dir, [{"GPU_MAT_NIF", "absent.so"}])
    assert output =~ "absent.so, which is not a file"
  end

  test "the Python package is made from the extension beside a prebuilt library, if there is one",
       %{tmp_dir: dir} do
    env = [{"GPU_MAT_NIF", Path.join(dir, "libgpu_mat_nif.so")}]
    python = Path.join(dir, "build/lib/gpu_mat/priv/python")
    extension = Path.join(dir, "libgpu_mat_python.so")
    File.write!(Path.join(dir, "libgpu_mat_nif.so"), "nif")

    for content <- ["one", "two"] do
      File.write!(extension, content)
      assert {_, 0} = compile(dir, env)
      assert File.read!("#{python}/site/gpu_mat/_native.abi3.so") == content
    end

    for source <- Path.wildcard("native/python/gpu_mat/**/*.py") do
      assert File.read!("#{python}/site/#{Path.relative_to(source, "native/python")}") ==
               File.read!(source)
    end

    # The last extension may not match this library.
    File.rm!(extension)
    assert {_, 0} = compile(dir, env)
    assert File.ls!(python) == ["launch.py"]
  end

  test "a package's library is taken only if it suits the machine and the sources", %{
    tmp_dir: dir
  } do
    [cpu | _] = String.split("#{:erlang.system_info(:system_architecture)}", "-")
    copied = ~w(mix.exs native/compiler.exs native/python/launch.py)

    write = fn name, text ->
      File.mkdir_p!(Path.dirname("#{dir}/#{name}"))
      File.write!("#{dir}/#{name}", text)
      File.chmod!("#{dir}/#{name}", 0o755)
    end

    for name <- copied, do: write.(name, File.read!(name))
    write.("Cargo.toml", "sources")
    write.("native/prebuilt/sources", Base.encode16(:erlang.md5(:erlang.md5("sources"))))
    write.("bin/cargo", "#!/bin/sh\nexit 1")
    write.("old/getconf", "#!/bin/sh\necho glibc 2.27")
    write.("musl/getconf", "#!/bin/sh\nexit 1")

    compile = fn folder, env ->
      path = Enum.join(["#{dir}/bin", "#{dir}/#{folder}", System.get_env("PATH")], ":")
      env = [{"PATH", path}, {"GPU_MAT_NIF", nil}, {"MIX_BUILD_PATH", "#{dir}/build"} | env]

      elem(
        System.cmd("mix", ["compile.gpu_mat_nif"], cd: dir, env: env, stderr_to_stdout: true),
        0
      )
    end

    assert compile.("bin", []) =~ "no prebuilt one for #{cpu}"
    write.("native/prebuilt/#{cpu}/libgpu_mat_nif.so", "packaged")
    assert compile.("bin", []) == ""
    assert File.read!("#{dir}/build/lib/gpu_mat/priv/gpu_mat_nif.so") == "packaged"
    assert compile.("bin", [{"GPU_MAT_BUILD", "1"}]) =~ "because GPU_MAT_BUILD is set"
    for libc <- ~w(old musl), do: assert(compile.(libc, []) =~ "needs glibc 2.28")
    write.("Cargo.toml", "edited")
    assert compile.("bin", []) =~ "the sources differ"
  end

  test "a missing cargo gets a plain message", %{tmp_dir: dir} do
    folders = String.split(System.get_env("PATH"), ":")
    path = folders |> Enum.reject(&File.exists?(Path.join(&1, "cargo"))) |> Enum.join(":")
    script = ~s|System.put_env("PATH", #{inspect(path)}); Mix.start(); Mix.CLI.main(["compile"])|
    env = [{"GPU_MAT_NIF", nil}, {"MIX_BUILD_PATH", dir}]
    assert {output, 1} = System.cmd("elixir", ["-e", script], env: env, stderr_to_stdout: true)
    assert output =~ "cargo, which is not on PATH"
    refute output =~ "compiler.exs"
  end
end

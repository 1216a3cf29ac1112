defmodule GpuMat.ReleaseTest do
  use ExUnit.Case
  import ExUnit.CaptureIO
  alias GpuMat.Release

  @moduletag :tmp_dir

  doctest Release

  # The real uv downloads from GitHub. This lays out its files as it does, and records the sync.
  @uv ~S"""
  #!/bin/sh
  PATH=/usr/bin:/bin
  if [ "$1" = python ]; then
    for folder; do :; done
    mkdir -p "$folder/.temp"
    for version in $(cat .python-version); do
      mkdir -p "$folder/cpython-$version.9/bin"
      echo "$version" > "$folder/cpython-$version.9/bin/python3"
      ln -s "$folder/cpython-$version.9" "$folder/cpython-$version"
    done
  else
    grep -q current uv.lock || { echo "The lockfile needs to be updated" >&2; exit 1; }
    printf '%s\n' "$@" > "$UV_PROJECT_ENVIRONMENT/synced"
  fi
  """

  setup %{tmp_dir: dir} do
    {project, library} = {"#{dir}/a project", "#{dir}/a release/lib/gpu_mat-1.2.3"}
    Enum.each([project, "#{library}/priv"], &File.mkdir_p!/1)

    for {file, text} <- [
          {"pyproject.toml", ""},
          {".python-version", "3.12"},
          {"uv.lock", "current"}
        ],
        do: File.write!("#{project}/#{file}", text)

    File.write!("#{dir}/uv", @uv)
    File.chmod!("#{dir}/uv", 0o755)
    path = System.fetch_env!("PATH")
    System.put_env("PATH", dir)
    on_exit(fn -> System.put_env("PATH", path) end)

    release = %Mix.Release{path: "#{dir}/a release", applications: %{gpu_mat: [vsn: ~c"1.2.3"]}}
    bundle = fn -> Release.bundle_python(release, project: project) end
    [project: project, library: library, release: release, bundle: bundle]
  end

  test "the locked packages go into the interpreter that python/0 names", context do
    assert context.bundle.() == context.release
    relative = Path.relative_to(hd(Release.python()), Application.app_dir(:gpu_mat))
    interpreter = Path.join(context.library, relative)
    assert File.read!(interpreter) == "3.12\n"
    assert File.ls!("#{context.library}/priv") == ["interpreter"]

    args = String.split(File.read!("#{context.library}/priv/interpreter/synced"), "\n")
    assert ["sync", "--locked", "--no-dev", interpreter] -- args == []

    File.write!("#{context.project}/.python-version", "3.13")
    context.bundle.()
    assert File.read!(interpreter) == "3.13\n"
  end

  test "a failure of uv fails the build, and its output is shown", context do
    File.write!("#{context.project}/uv.lock", "old")
    build = fn -> assert_raise Mix.Error, ~r/`uv sync --locked .* failed/, context.bundle end
    assert capture_io(build) =~ "The lockfile needs to be updated"
  end

  test "each mistake in the set-up says what to do", %{bundle: bundle} = context do
    File.write!("#{context.project}/.python-version", "3.12\n3.13")
    assert_raise Mix.Error, ~r/exactly one version/, bundle
    File.rm!("#{context.tmp_dir}/uv")
    assert_raise Mix.Error, ~r/uv, which is not on PATH/, bundle
    File.rm_rf!(context.library)
    assert_raise Mix.Error, ~r/after :assemble/, bundle
    File.rm!("#{context.project}/uv.lock")
    assert_raise Mix.Error, ~r/Run `uv lock`/, bundle
    File.rm!("#{context.project}/.python-version")
    assert_raise Mix.Error, ~r/uv python pin/, bundle
  end
end

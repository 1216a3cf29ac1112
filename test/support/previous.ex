defmodule GpuMat.Test.Previous do
  @moduledoc false
  # Finds the previous version, which bin/support/previous.sh builds from git history.

  def available?, do: File.exists?(nif())

  @doc "The folder that holds its Python package."
  def site, do: Path.join(folder(), "site")

  @doc "Compiles its modules with the Elixir that is running, and returns their folder."
  def compile! do
    build =
      Path.join([
        Mix.Project.build_path(),
        "part#{System.get_env("MIX_TEST_PARTITION")}",
        "previous"
      ])

    env = [{"MIX_ENV", "prod"}, {"MIX_BUILD_PATH", build}, {"GPU_MAT_NIF", nif()}]

    case System.cmd("mix", ["compile"], cd: folder(), env: env, stderr_to_stdout: true) do
      {_, 0} -> Path.join(build, "lib/gpu_mat/ebin")
      {output, _} -> raise "the previous version does not compile:\n#{output}"
    end
  end

  defp nif, do: Path.join(folder(), "libgpu_mat_nif.so")
  defp folder, do: Path.expand(System.get_env("GPU_MAT_TEST_PREVIOUS", ".tools/previous"))
end

defmodule GpuMat.Test.Released do
  @moduledoc false
  # Finds the released version, which bin/support/released.sh builds from git history.

  def available?, do: File.exists?(nif())

  @doc "The folder that holds its Python package."
  def site, do: Path.join(folder(), "site")

  @doc "Compiles its modules with the Elixir that is running, and returns their folder."
  def compile! do
    build = Path.join(Mix.Project.build_path(), "released")
    env = [{"MIX_ENV", "prod"}, {"MIX_BUILD_PATH", build}, {"GPU_MAT_NIF", nif()}]

    case System.cmd("mix", ["compile"], cd: folder(), env: env, stderr_to_stdout: true) do
      {_, 0} -> Path.join(build, "lib/gpu_mat/ebin")
      {output, _} -> raise "the released version does not compile:\n#{output}"
    end
  end

  defp nif, do: Path.join(folder(), "libgpu_mat_nif.so")
  defp folder, do: Path.expand(System.get_env("GPU_MAT_TEST_RELEASED", ".tools/released"))
end

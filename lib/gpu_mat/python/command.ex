defmodule GpuMat.Python.Command do
  @moduledoc false
  # The OS process of a worker's launcher: its program, folder and environment, and killing it.

  alias GpuMat.Native
  alias GpuMat.Native.Call
  alias GpuMat.Python.{Generation, Settings}
  alias GpuMat.Runtime.Result

  # Each descendant of a launcher inherits this variable, whose value names that launcher.
  @marker "GPU_MAT_WORKER"
  @visible "CUDA_VISIBLE_DEVICES"

  @doc "A value for `open/3` and `kill/2` that no other launcher on this machine has."
  @spec marker() :: String.t()
  def marker, do: Base.encode16(elem(:rand.bytes_s(8, :rand.seed_s(:exsss)), 0))

  @spec open(Generation.t(), GpuMat.device(), String.t()) :: Result.t(port())
  def open(%{launch: %{python: [python | args], cd: cd} = launch} = generation, device, marker) do
    launcher = Application.app_dir(:gpu_mat, "priv/python/launch.py")

    env =
      for {name, value} <- Map.new(device_variables(device) ++ launch.env ++ [{@marker, marker}]),
          do: {native(name), value != nil and native(value)}

    with :ok <- check(File.dir?(cd), "the folder in :cd, #{cd}, does not exist"),
         :ok <- if(generation.sources == %{}, do: check_script(source(launch)), else: :ok),
         executable = find(python, launch),
         :ok <- check(executable, no_python(python)) do
      options = [:binary, :exit_status, :stderr_to_stdout, line: 65_536, env: env]

      {:ok,
       Port.open({:spawn_executable, executable}, options ++ [args: args ++ [launcher], cd: cd])}
    end
  rescue
    error in [ErlangError, SystemLimitError] ->
      Result.error(
        :system,
        "cannot start #{hd(generation.launch.python)}: #{Exception.message(error)}"
      )
  end

  @doc "The line that answers the launcher's greeting. A port removes a variable that is empty."
  @spec greeting(Settings.launch()) :: iodata()
  def greeting(launch),
    do: [Base.encode64(Enum.join(for({name, ""} <- Map.new(launch.env), do: name), "=")), ?\n]

  @spec source(Settings.launch()) :: {String.t(), String.t()}
  def source(%{source: {:script, path}, cd: cd}), do: {"script", Path.expand(path, cd)}
  def source(%{source: {:module, name}}), do: {"module", name}

  @doc "Kills a process group, and whatever else has come from the launcher with this marker."
  @spec kill(pos_integer(), String.t()) :: term()
  def kill(group, marker) do
    kin =
      for name <- File.ls!("/proc"),
          {pid, ""} <- [Integer.parse(name)],
          {:ok, environment} <- [File.read("/proc/#{pid}/environ")],
          String.contains?(environment, "#{@marker}=#{marker}"),
          do: pid

    :os.cmd(~c"kill -KILL -#{group} #{Enum.join(kin, " ")}")
  end

  # Under LANG=C the VM takes each character for a byte.
  defp native(text),
    do:
      if(:file.native_name_encoding() == :utf8,
        do: to_charlist(text),
        else: :binary.bin_to_list(text)
      )

  defp check(ok, message), do: if(ok, do: :ok, else: Result.error(:unavailable, message))

  defp check_script({"script", path}) do
    advice = "in a release, use Application.app_dir/2 for a file in priv"
    check(File.regular?(path), "the script #{path} does not exist: #{advice}")
  end

  defp check_script(_module), do: :ok

  defp find(python, %{cd: cd, env: env}) do
    name = if python =~ "/", do: Path.expand(python, cd), else: python
    path = Map.new(env)["PATH"]
    :os.find_executable(native(name), if(path, do: native(path), else: :os.getenv(~c"PATH", [])))
  end

  defp no_python(python),
    do:
      "#{python} was not found: install Python 3.11 or later, or name an interpreter with :python"

  defp device_variables(:host), do: [{"GPU_MAT_DEVICE", "host"}]

  # The worker sees the GPUs that the node does, so that it can open any mat, but its own first. The
  # node's variables may have changed since its driver read them.
  defp device_variables({:cuda, ordinal}) do
    with {:ok, variables} <- Call.run(&Native.gpu_numbering/1),
         {:ok, {_version, gpus}} when ordinal < length(gpus) <- Call.run(&Native.driver/1) do
      variables = Map.new([{"GPU_MAT_DEVICE", "cuda:0"} | variables])
      Map.to_list(Map.update!(variables, @visible, &put_first(&1, ordinal, length(gpus))))
    else
      _no_such_gpu -> [{"GPU_MAT_DEVICE", "cuda:#{ordinal}"}]
    end
  end

  defp put_first(visible, 0, _count), do: visible

  defp put_first(visible, ordinal, count) do
    gpus = if visible, do: String.split(visible, ","), else: 0..(count - 1)
    {own, others} = gpus |> Enum.take(count) |> List.pop_at(ordinal)
    Enum.join([own | others], ",")
  end
end

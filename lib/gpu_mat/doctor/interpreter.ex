defmodule GpuMat.Doctor.Interpreter do
  @moduledoc false
  # Checks a Python interpreter by running probe.py in a real pool, on the default device. The worker
  # reads a mat, and then its PyTorch computes a result from it. Both are compared.

  alias GpuMat.{Error, Python}
  alias GpuMat.Doctor.{Checks, Remedy}
  alias GpuMat.Memory.{Buffer, Data, View}
  alias GpuMat.Python.Command
  alias GpuMat.Runtime.Result

  # A release has no lib/, so the module carries the script.
  @external_resource probe = Path.join(__DIR__, "probe.py")
  @probe File.read!(probe)

  @bytes 256 * 1024
  # Some ways of sharing lose a view's offset.
  @offset 4096
  @start_timeout 30_000
  # The first import of PyTorch can take a minute.
  @patience 80_000
  @wrong "saw wrong bytes, so sharing is broken on this platform. Try the other kind of :memory"

  @spec check(String.t() | [String.t()]) :: [Checks.finding()]
  def check(python) do
    case start(python) do
      {:ok, pool} ->
        try do
          examine(pool)
        after
          GenServer.stop(pool)
        end

      {:error, error} ->
        [{:fail, "Python", "no worker could be started: #{String.trim(error.message)}"}]
    end
  end

  # A pool has read its script once it has started.
  defp start(python) do
    folder = Path.join(System.tmp_dir() || "/tmp", "gpu_mat_doctor_#{Command.marker()}")
    script = Path.join(folder, "gpu_mat_probe.py")

    try do
      with :ok <- File.mkdir(folder),
           :ok <- File.chmod(folder, 0o700),
           :ok <- File.write(script, @probe, [:exclusive]) do
        Python.start_link(script: script, python: python, start_timeout: @start_timeout)
      else
        {:error, why} ->
          advice = "Set TMPDIR to a folder that this user can write"
          Result.error(:system, "cannot write #{script}: #{:file.format_error(why)}. #{advice}")
      end
    after
      File.rm_rf(folder)
    end
  end

  defp examine(pool) do
    bytes = :rand.bytes(@bytes)
    padded = :binary.copy(<<0>>, @offset) <> bytes
    mat = Result.unwrap!(Buffer.upload(padded, :u8, {byte_size(padded)}, []))

    Buffer.using(View.slice(mat, [@offset..-1//1]), fn view ->
      case package(pool, view, bytes) do
        {:fail, _, _} = failure -> [failure]
        finding -> [finding, pytorch(pool, view, bytes)]
      end
    end)
  end

  defp package(pool, view, bytes) do
    ours = "#{Application.spec(:gpu_mat, :vsn)}"

    with {:ok, {python, executable, version, folder}} <- call(pool, :interpreter, []),
         {:ok, ^bytes} <- call(pool, :read, [view]) do
      text = "#{python} at #{executable} runs a worker, with gpu_mat #{version || "0.2 or older"}"
      advice = "Install #{ours}, or uninstall it so that the pool provides its own"

      if version == ours,
        do: {:ok, "Python", text},
        else: {:note, "Python", "#{text} from #{folder}. #{advice}"}
    else
      {:ok, _other} -> {:fail, "Python", "the worker #{@wrong}"}
      {:error, error} -> {:fail, "Python", explain(error)}
    end
  end

  defp pytorch(pool, view, bytes) do
    inverted = for <<byte <- bytes>>, into: <<>>, do: <<255 - byte>>
    memory = if view.device == :host, do: "host memory", else: "memory of #{inspect(view.device)}"

    with {:ok, {version, true}} <- call(pool, :pytorch, [view.device != :host]),
         {:ok, result} <- call(pool, :invert, [view]),
         {:ok, ^inverted} <- Buffer.using(result, &Data.download(&1, [])) do
      {:ok, "PyTorch", "#{version} took #{memory}, and its result came back right"}
    else
      {:ok, nil} ->
        {:note, "PyTorch",
         "is not installed for this interpreter. If your script needs it, run `pip install torch` there"}

      {:ok, {version, false}} ->
        {:fail, "PyTorch",
         "#{version} cannot use the GPU. Install a build for a CUDA that the driver runs, or set the device to host"}

      {:ok, _other} ->
        {:fail, "PyTorch", @wrong}

      {:error, error} ->
        {:fail, "PyTorch", explain(error)}
    end
  end

  defp call(pool, function, args), do: Python.call(pool, function, args, timeout: @patience)

  defp explain(%Error{reason: reason, message: message}) when reason in [:python, :worker_down],
    do: "#{String.trim(message)}\nRepair or reinstall that interpreter's packages"

  defp explain(error), do: Remedy.explain(error)
end

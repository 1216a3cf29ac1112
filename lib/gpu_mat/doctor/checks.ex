defmodule GpuMat.Doctor.Checks do
  @moduledoc false
  # Runs the checks of `GpuMat.doctor/2`, and prints what they find.

  alias GpuMat.Args.Options
  alias GpuMat.Doctor.{HandOff, Interpreter, Machine, Remedy}
  alias GpuMat.Python.Settings
  alias GpuMat.Runtime.Result

  @typedoc "`:note` is for what works, but not as well as it could. All but `:ok` say what to do."
  @type finding :: {:ok | :note | :fail, topic :: String.t(), String.t()}

  @patience 120_000
  @marks %{ok: "ok", note: "note", fail: "FAIL"}

  @spec run(term(), keyword()) :: GpuMat.status()
  def run([{_, _} | _] = opts, []), do: run(nil, opts)
  def run([], []), do: run(nil, [])

  def run(node, opts) when is_atom(node) do
    Options.check!(opts, [:python])
    python = if opts[:python] != nil, do: Settings.changes!(opts).python

    Application.load(:gpu_mat)
    version = Application.spec(:gpu_mat, :vsn)
    IO.puts("GpuMat #{version}, Elixir #{System.version()}, OTP #{System.otp_release()}")

    stages = [
      [Library: &Machine.library/0],
      [Driver: &Machine.driver/0, Descriptors: &Machine.descriptors/0, Device: &Machine.device/0],
      [
        JPEG: &Machine.jpeg/0,
        nvJPEG: &Machine.nvjpeg/0,
        NVRTC: &Machine.nvrtc/0,
        "Hand-off": &HandOff.to_new_process/0
      ] ++
        if(python, do: [Python: fn -> Interpreter.check(python) end], else: []) ++
        if(node, do: [Node: fn -> HandOff.with_node(node) end], else: [])
    ]

    # A failure skips the later stages, whose checks would all fail for the same reason.
    findings =
      Enum.reduce(stages, [], fn checks, found ->
        if List.keymember?(found, :fail, 0), do: found, else: found ++ examine(checks)
      end)

    case for({:fail, topic, text} <- findings, do: "#{topic}: #{text}") do
      [] -> :ok
      failures -> Result.error(:unhealthy, Enum.join(failures, "\n"))
    end
  end

  def run(other, _opts), do: Options.malformed!("a node's name", other)

  defp examine(checks),
    do:
      for(
        {topic, check} <- checks,
        finding <- isolated("#{topic}", check),
        do: tap(finding, &print/1)
      )

  # Each check runs in a process of its own, since what is broken may crash or hang.
  defp isolated(topic, check) do
    caller = self()
    {pid, ref} = spawn_monitor(fn -> send(caller, {self(), attempt(topic, check)}) end)

    receive do
      {^pid, findings} -> tap(findings, fn _ -> Process.demonitor(ref, [:flush]) end)
      {:DOWN, ^ref, _, _, reason} -> crashed(topic, Exception.format_exit(reason))
    after
      @patience ->
        Process.demonitor(ref, [:flush])
        Process.exit(pid, :kill)

        [
          {:fail, topic,
           "no answer in #{div(@patience, 1000)} s. See whether nvidia-smi hangs too, and whether the other process is stopped"}
        ]
    end
  end

  defp attempt(topic, check) do
    check.()
  rescue
    error in [GpuMat.Error, ArgumentError] -> [{:fail, topic, Remedy.explain(error)}]
  catch
    kind, reason -> crashed(topic, Exception.format_banner(kind, reason))
  end

  defp crashed(topic, why), do: [{:fail, topic, "the check crashed: #{why}. Please report this"}]

  defp print({status, topic, text}),
    do: IO.puts(String.pad_trailing(@marks[status], 6) <> String.pad_trailing(topic, 13) <> text)
end

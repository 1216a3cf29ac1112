defmodule GpuMat.Python.Worker do
  @moduledoc false
  # The process that stands for one Python worker, from its start to its end.
  #
  # It runs `native/python/launch.py` in a port, sends the worker its script and `init`, and logs
  # its output. Once the worker is set up, the pool gets its socket and talks to it directly. This
  # process exits with `{:shutdown, %GpuMat.Error{}}`, which says why, once the worker has ended.

  alias GpuMat.{Error, Native}
  alias GpuMat.Message.Codec
  alias GpuMat.Native.Call
  alias GpuMat.Python.{Log, Settings}
  alias GpuMat.Runtime.Config

  @typedoc "`functions` are those that the script must have. `name` is for the log."
  @type spec :: %{
          launch: Settings.launch(),
          device: GpuMat.device(),
          functions: [String.t()],
          name: String.t(),
          log: Log.t()
        }

  @mark "\x1egpu_mat "
  # A send never waits, even for a stopped worker. A worker has only one request at a time.
  @never_full 0x7FFF_FFFF
  @socket [
    :binary,
    packet: 4,
    active: true,
    high_watermark: @never_full,
    high_msgq_watermark: @never_full
  ]
  @kept_output 4_096
  # How many ms a worker has to exit by itself once its pool has been killed.
  @orphan_grace 500

  @doc """
  Starts a worker for the calling pool, which is sent `{:started, pid, os_pid}`, then
  `{:ready, pid, socket}`, and `{:dying, socket}` before it is known how the worker ended.
  """
  @spec start_link(spec()) :: pid()
  def start_link(spec) do
    pool = self()
    spawn_link(fn -> run(pool, spec) end)
  end

  @doc "Has the worker and its children killed, unless it exits within `grace` ms."
  @spec stop(pid(), non_neg_integer()) :: :ok
  def stop(worker, grace) do
    send(worker, {:stop, grace})
    :ok
  end

  @spec run(pid(), spec()) :: no_return()
  defp run(pool, spec) do
    Process.flag(:trap_exit, true)
    {limit, name} = {spec.launch.start_timeout, spec.name}
    if limit != :infinity, do: Process.send_after(self(), {:too_slow, limit}, limit)

    case open_port(spec) do
      {:ok, port} ->
        loop(%{
          pool: pool,
          port: port,
          spec: spec,
          name: name,
          log: spec.log,
          # The worker's, once the launcher has started it.
          os_pid: nil,
          socket: nil,
          failure: nil,
          stray: ""
        })

      {:error, error} ->
        exit({:shutdown, error})
    end
  end

  defp open_port(%{launch: %{python: [python | args], cd: cd} = launch, device: device}) do
    launcher = Application.app_dir(:gpu_mat, "priv/python/launch.py")

    env =
      for {name, value} <- Map.new(device_variables(device, launch.env) ++ launch.env),
          do: {to_charlist(name), value != nil and to_charlist(value)}

    with :ok <- check(cd == nil or File.dir?(cd), "the folder in :cd, #{cd}, does not exist"),
         :ok <- check_script(launch),
         executable = find(python, launch),
         :ok <- check(executable, no_python(python)) do
      options = [:binary, :exit_status, :stderr_to_stdout, line: 65_536, env: env]
      options = options ++ [args: args ++ [launcher], cd: cd || File.cwd!()]
      {:ok, Port.open({:spawn_executable, executable}, options)}
    end
  rescue
    error in [ErlangError, SystemLimitError] ->
      Call.error(:system, "cannot start #{hd(launch.python)}: #{Exception.message(error)}")
  end

  defp check(ok, message), do: if(ok, do: :ok, else: Call.error(:unavailable, message))

  defp check_script(%{source: {:script, _}} = launch) do
    {_, path} = source(launch)
    advice = "in a release, use Application.app_dir/2 for a file in priv"
    check(File.regular?(path), "the script #{path} does not exist: #{advice}")
  end

  defp check_script(_module), do: :ok

  defp source(%{source: {:script, path}, cd: cd}),
    do: {"script", Path.expand(path, cd || File.cwd!())}

  defp source(%{source: {:module, name}}), do: {"module", name}

  defp find(python, %{cd: cd, env: env}) do
    name = if python =~ "/", do: Path.expand(python, cd || File.cwd!()), else: python
    path = Map.new(env)["PATH"] || System.get_env("PATH", "")
    :os.find_executable(to_charlist(name), to_charlist(path))
  end

  defp no_python(python),
    do:
      "#{python} was not found: install Python 3.11 or later, or name an interpreter with :python"

  defp device_variables(:host, _env), do: [{"GPU_MAT_DEVICE", "host"}]
  defp device_variables({:cuda, 0}, _env), do: [{"GPU_MAT_DEVICE", "cuda:0"}]

  # The worker sees every GPU that the node does, so that it can open any mat, but its own first.
  defp device_variables({:cuda, ordinal}, _env) do
    gpus =
      case {System.get_env("CUDA_VISIBLE_DEVICES"), Call.run(&Native.driver/1)} do
        {nil, {:ok, {_, gpus}}} -> Enum.map(0..(length(gpus) - 1), &to_string/1)
        {visible, _} -> String.split(visible || "", ",", trim: true)
      end

    case List.pop_at(gpus, ordinal) do
      {nil, _} ->
        [{"GPU_MAT_DEVICE", "cuda:#{ordinal}"}]

      {own, others} ->
        [{"GPU_MAT_DEVICE", "cuda:0"}, {"CUDA_VISIBLE_DEVICES", Enum.join([own | others], ",")}]
    end
  end

  defp loop(%{port: port, pool: pool, socket: socket} = state) do
    receive do
      {^port, {:data, {:eol, @mark <> report}}} ->
        [kind, text] = String.split(report, " ", parts: 2)
        loop(report(kind, Base.decode64!(text), state))

      {^port, {:data, {:eol, ""}}} ->
        loop(state)

      # What a command such as `uv run` prints, or an interpreter that cannot run the launcher.
      {^port, {:data, {_, line}}} ->
        log(:info, line, state)
        stray = state.stray <> line <> "\n"

        loop(%{
          state
          | stray: binary_part(stray, byte_size(stray), -min(byte_size(stray), @kept_output))
        })

      {:tcp, ^socket, "d"} ->
        if state.failure == nil and :gen_tcp.controlling_process(socket, pool) == :ok,
          do: send(pool, {:ready, self(), socket})

        # The pool may let go of `init` at a reload, so this process must not keep it.
        loop(%{state | spec: nil})

      {:tcp, ^socket, "e" <> traceback} ->
        loop(give_up(state, :python, "#{state.name} cannot start: #{traceback}"))

      # The worker is exiting in its setup, and a thread of the script may keep it from that.
      {:tcp_closed, ^socket} ->
        stop(self(), 1_000)
        loop(state)

      {:too_slow, limit} when state.spec != nil ->
        loop(
          give_up(
            state,
            :timeout,
            "#{state.name} did not start in #{limit} ms: raise :start_timeout"
          )
        )

      {:stop, _grace} when state.os_pid == nil ->
        kill_command(port)
        finish("was stopped at its start", state.stray, state)

      {:stop, grace} ->
        send(port, {self(), {:command, "#{grace}\n"}})
        loop(state)

      {^port, {:exit_status, status}} ->
        launcher_gone("exited with status #{status}", state)

      # An order to a dead launcher closes the port with `:epipe`, and no status follows.
      {:EXIT, ^port, reason} ->
        launcher_gone("was lost (#{inspect(reason)})", state)

      # This process stays until the worker has ended, in case the launcher has died too.
      {:EXIT, ^pool, _reason} ->
        stop(self(), @orphan_grace)
        loop(state)

      _other ->
        loop(state)
    after
      1_000 -> :erlang.hibernate(__MODULE__, :wake, [state])
    end
  end

  # A launcher that was killed takes the worker with it, but not the worker's children.
  @spec launcher_gone(String.t(), map()) :: no_return()
  defp launcher_gone(how, state) do
    # Killing takes a while, in which the pool must not give this worker a call.
    send(state.pool, {:dying, state.socket})
    if state.os_pid, do: kill_group(state.os_pid)
    finish(how, state.stray, state)
  end

  # Exiting closes the port, which the launcher waits for.
  @spec finish(String.t(), binary(), map()) :: no_return()
  defp finish(how, output, state),
    do: exit({:shutdown, state.failure || ended(how, output, state)})

  # Until the launcher reports, nothing reads our orders: the `:python` command may be stuck. The VM
  # gives each port's program a process group of its own.
  defp kill_command(port) do
    with {:os_pid, group} <- Port.info(port, :os_pid), do: kill_group(group)
  end

  defp kill_group(group) when is_integer(group), do: :os.cmd(~c"kill -KILL -#{group}")

  @doc false
  @spec wake(map()) :: no_return()
  def wake(state), do: loop(state)

  defp report("started", text, %{spec: %{launch: launch} = spec} = state) do
    [os_pid, socket_name] = String.split(text)
    send(state.pool, {:started, self(), String.to_integer(os_pid)})

    state = %{
      state
      | os_pid: String.to_integer(os_pid),
        name: "#{state.name} (OS pid #{os_pid})"
    }

    {kind, source} = source(launch)
    # Each field has a letter before it, so that two zeroes mark only the end.
    fields = [kind, source, elem(Config.place(), 1) || "" | spec.functions]

    with {:ok, socket} <- :gen_tcp.connect({:local, <<0>> <> socket_name}, 0, @socket),
         {:ok, init, _handles} <- Codec.encode(launch.init, [ttl: :infinity], []) do
      :gen_tcp.send(socket, ["i", Enum.map(fields, &["=", &1, 0]), 0, init])
      %{state | socket: socket}
    else
      {:error, %Error{} = error} ->
        give_up(state, error.reason, "cannot send :init: #{error.message}")

      {:error, reason} ->
        give_up(state, :worker_down, "cannot connect to #{state.name}: #{reason}")
    end
  end

  defp report("unavailable", text, state), do: give_up(state, :unavailable, text)

  defp report("dying", _text, state),
    do: tap(state, fn _ -> send(state.pool, {:dying, state.socket}) end)

  defp report("ended", text, state) do
    [how, output] = String.split(text, "\n", parts: 2)
    finish(how, output, state)
  end

  defp report("out", line, state), do: log(:info, line, state)
  defp report("err", line, state), do: log(:warning, line, state)

  defp report("log", record, state) do
    case Integer.parse(record) do
      {level, " " <> text} -> log(level(level), text, state)
      _cut_short -> log(:info, record, state)
    end
  end

  defp level(number) when number < 20, do: :debug
  defp level(number) when number < 30, do: :info
  defp level(number) when number < 40, do: :warning
  defp level(number) when number < 50, do: :error
  defp level(_number), do: :critical

  defp log(level, text, state) do
    Log.write(state.log, :output, level, "#{state.name}: #{text}")
    state
  end

  defp give_up(state, reason, message) do
    stop(self(), 0)
    %{state | failure: state.failure || %Error{reason: reason, message: Log.printable(message)}}
  end

  defp ended(how, output, state) do
    last = if output == "", do: "", else: ". Its last output:\n#{Log.printable(output)}"
    %Error{reason: :worker_down, message: "#{state.name} #{how}#{last}"}
  end
end

defmodule GpuMat.Python.Worker do
  @moduledoc false
  # The process that stands for one Python worker, from its start to its end.
  #
  # It runs `native/python/launch.py` in a port, sends the worker its script and `init`, and logs
  # its output. Once the worker is set up, the pool gets its socket and talks to it directly. This
  # process exits with `{:shutdown, %GpuMat.Error{}}`, which says why, once the worker has ended.

  alias GpuMat.Error
  alias GpuMat.Message.Codec
  alias GpuMat.Python.{Command, Generation, Log, Wire}

  @typedoc "`functions` are those that the script must have. `name` is for the log."
  @type spec :: %{
          generation: Generation.t(),
          device: GpuMat.device(),
          functions: [String.t()],
          concurrency: pos_integer(),
          name: String.t(),
          log: Log.t()
        }

  # `spec` is dropped once the worker is ready. `os_pid` is the worker's, and not the launcher's.
  @enforce_keys [:pool, :port, :marker, :spec, :name, :log]
  defstruct @enforce_keys ++ [:os_pid, :socket, :failure, stray: ""]

  @mark "\x1egpu_mat "
  # A send never waits, even for a stopped worker. The scheduler bounds what a worker is sent.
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
  `{:ready, pid, socket, sources}`, and `{:dying, socket}` before it is known how the worker ended.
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

  @doc "Has the worker killed at once. Its process exits with this error."
  @spec fail(pid(), Error.t()) :: term()
  def fail(worker, error), do: send(worker, {:fail, error})

  @doc "Gives a starting worker the outcome of its generation's `init` function."
  @spec init(pid(), {:ok, term()} | {:error, Error.t()}) :: term()
  def init(worker, {:error, error}), do: fail(worker, error)
  def init(worker, loaded), do: send(worker, {:init, loaded})

  @spec run(pid(), spec()) :: no_return()
  defp run(pool, spec) do
    Process.flag(:trap_exit, true)
    {limit, marker} = {spec.generation.launch.start_timeout, Command.marker()}
    if limit != :infinity, do: Process.send_after(self(), {:too_slow, limit}, limit)

    case Command.open(spec.generation, spec.device, marker) do
      {:ok, port} ->
        loop(%__MODULE__{
          pool: pool,
          port: port,
          marker: marker,
          spec: spec,
          name: spec.name,
          log: spec.log
        })

      {:error, error} ->
        exit({:shutdown, error})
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

      {:init, loaded} ->
        loop(send_init(put_in(state.spec.generation.init, loaded)))

      {:tcp, ^socket, packet} ->
        loop(set_up(Wire.set_up(packet), state))

      {:fail, error} ->
        loop(give_up(state, error))

      # The worker is exiting in its setup, and a thread of the script may keep it from that.
      {:tcp_closed, ^socket} ->
        stop(self(), 1_000)
        loop(state)

      {:too_slow, limit} when state.spec != nil ->
        cause = if state.spec.generation.init == :unloaded, do: ", since :init has not returned"
        message = "#{state.name} did not start in #{limit} ms#{cause}: raise :start_timeout"
        loop(give_up(state, %Error{reason: :timeout, message: message}))

      {:stop, _grace} when state.os_pid == nil ->
        kill_command(state)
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
    if state.os_pid, do: Command.kill(state.os_pid, state.marker)
    finish(how, state.stray, state)
  end

  # Exiting closes the port, which the launcher waits for.
  @spec finish(String.t(), binary(), map()) :: no_return()
  defp finish(how, output, state),
    do: exit({:shutdown, state.failure || ended(how, output, state)})

  # Until the launcher reports, nothing reads our orders: the `:python` command may be stuck. The VM
  # gives each port's program a process group of its own.
  defp kill_command(state) do
    with {:os_pid, group} <- Port.info(state.port, :os_pid), do: Command.kill(group, state.marker)
  end

  @doc false
  @spec wake(map()) :: no_return()
  def wake(state), do: loop(state)

  defp set_up({:ok, sources}, %{socket: socket, pool: pool} = state) do
    if state.failure == nil and :gen_tcp.controlling_process(socket, pool) == :ok,
      do: send(pool, {:ready, self(), socket, sources})

    # The pool may let go of `init` at a reload, so this process must not keep it.
    %{state | spec: nil}
  end

  defp set_up({:error, error}, state),
    do: give_up(state, %{error | message: "#{state.name} cannot start: #{error.message}"})

  # The worker imports the script while `init` is being loaded.
  defp send_init(%{socket: socket, spec: %{generation: %{init: {:ok, init}}}} = state)
       when socket != nil do
    case Codec.encode(init, [ttl: :infinity], []) do
      {:ok, message, _handles} ->
        tap(state, fn _ -> :gen_tcp.send(socket, Wire.init(message)) end)

      {:error, error} ->
        give_up(state, %{error | message: "cannot send :init: #{error.message}"})
    end
  end

  defp send_init(state), do: state

  defp report("hello", _text, state) do
    send(state.port, {self(), {:command, Command.greeting(state.spec.generation.launch)}})
    state
  end

  defp report("started", text, %{spec: %{generation: generation} = spec} = state) do
    [os_pid, socket_name] = String.split(text)
    send(state.pool, {:started, self(), String.to_integer(os_pid)})
    state = %{state | os_pid: String.to_integer(os_pid), name: "#{state.name} (OS pid #{os_pid})"}
    source = Command.source(generation.launch)

    case :gen_tcp.connect({:local, <<0>> <> socket_name}, 0, @socket) do
      {:ok, socket} ->
        :gen_tcp.send(
          socket,
          Wire.settings(source, generation.sources, spec.functions, spec.concurrency)
        )

        send_init(%{state | socket: socket})

      {:error, reason} ->
        give_up(state, %Error{
          reason: :worker_down,
          message: "cannot connect to #{state.name}: #{reason}"
        })
    end
  end

  defp report("unavailable", text, state),
    do: give_up(state, %Error{reason: :unavailable, message: Log.printable(text)})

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

  defp give_up(state, error) do
    stop(self(), 0)
    %{state | failure: state.failure || error}
  end

  defp ended(how, output, state) do
    last = if output == "", do: "", else: ". Its last output:\n#{Log.printable(output)}"
    %Error{reason: :worker_down, message: "#{state.name} #{how}#{last}"}
  end
end

defmodule GpuMat.Runtime.LocalNode do
  @moduledoc false
  # Starts other nodes on this machine, for the doctor, the demo, the benchmarks and the tests.
  # They listen on loopback only, and are controlled over their standard input, so that a partition
  # does not stop them and the end of the controlling process does.

  @type t :: %{control: pid(), node: node(), os_pid: pos_integer()}

  @loopback {127, 0, 0, 1}

  @doc "Starts epmd and distribution, unless this node is distributed already."
  @spec distribute!() :: :ok
  def distribute! do
    unless Node.alive?() do
      {_, 0} = System.cmd(executable("epmd"), ~w(-daemon -address 127.0.0.1))
      await_epmd(100)
      Application.put_env(:kernel, :inet_dist_use_interface, @loopback)
      {:ok, _} = :net_kernel.start([:"#{unique_name()}@127.0.0.1", :longnames])
    end

    :ok
  end

  defp await_epmd(tries) do
    with {:error, _} when tries > 0 <- :erl_epmd.names(@loopback) do
      Process.sleep(20)
      await_epmd(tries - 1)
    end
  end

  @doc """
  Starts a node with GpuMat running, and connects to it.

    * `:name`, `:host` - of the node; `:address` - where it listens
    * `:env` - environment variables; `:config` - for the `:gpu_mat` application
    * `:wrapper` - a command that is given the emulator's command line to run
    * `:args` - for the emulator
    * `:connect` - `false` leaves it unconnected
  """
  @spec start!(keyword()) :: t()
  def start!(opts \\ []) do
    distribute!()
    host = opts[:host] || node() |> Atom.to_string() |> String.split("@") |> List.last()
    address = inspect(Keyword.get(opts, :address, @loopback))

    args =
      ~w(-connect_all false -kernel inet_dist_use_interface) ++
        [address | Keyword.get(opts, :args, [])]

    naming = %{
      name: ~c"#{opts[:name] || unique_name()}",
      host: ~c"#{host}",
      longnames: :net_kernel.longnames() == true
    }

    peer = boot!(naming, Keyword.put(opts, :args, args))
    :peer.call(peer.control, :erlang, :set_cookie, [Node.get_cookie()])
    if Keyword.get(opts, :connect, true), do: true = Node.connect(peer.node)
    peer
  end

  @doc "Starts a VM with GpuMat running and no distribution. It works in a release too."
  @spec start_alone!() :: t()
  def start_alone! do
    # These variables may contain this node's name, which the new VM must not take.
    env = for name <- ~w(ERL_AFLAGS ERL_FLAGS ERL_ZFLAGS), do: {name, ""}
    boot!(%{}, env: env, args: ~w(+S 2) ++ release_boot())
  end

  # A release lacks the default boot file, and has its own beside the one that it was started from.
  defp release_boot do
    with {:ok, [[boot] | _]} <- :init.get_argument(:boot),
         clean = Path.join(Path.dirname(boot), "start_clean"),
         true <- File.exists?(clean <> ".boot") do
      variables = for {:boot_var, pair} <- :init.get_arguments(), do: ["-boot_var" | pair]
      ["-boot", clean | Enum.concat(variables)]
    else
      _ -> []
    end
  end

  defp boot!(naming, opts) do
    [command | arguments] = Keyword.get(opts, :wrapper, []) ++ [executable("erl")]

    {:ok, control, node} =
      :peer.start_link(
        Map.merge(naming, %{
          connection: :standard_io,
          wait_boot: 60_000,
          exec: {~c"#{System.find_executable(command)}", Enum.map(arguments, &to_charlist/1)},
          args: Enum.map(opts[:args], &to_charlist/1),
          env: for({name, value} <- Keyword.get(opts, :env, []), do: {~c"#{name}", ~c"#{value}"})
        })
      )

    # The node's output goes to this process's group leader, which must be a real device.
    Process.group_leader(control, Process.whereis(:user))
    call = &:peer.call(control, &1, &2, &3, 60_000)
    call.(:code, :add_pathsa, [Enum.reverse(:code.get_path() -- call.(:code, :get_path, []))])
    config = Application.get_all_env(:gpu_mat) ++ Keyword.get(opts, :config, [])

    for {key, value} <- config,
        do: call.(:application, :set_env, [:gpu_mat, key, value, [persistent: true]])

    {:ok, _} = call.(:application, :ensure_all_started, [:gpu_mat])
    %{control: control, node: node, os_pid: List.to_integer(call.(:os, :getpid, []))}
  end

  @spec stop(t()) :: :ok
  def stop(%{control: control}) do
    :peer.stop(control)
  catch
    :exit, _stopped_already -> :ok
  end

  defp unique_name, do: "gpu_mat_#{System.pid()}_#{System.unique_integer([:positive])}"

  @doc "A program of the Erlang that is running."
  @spec executable(String.t()) :: Path.t()
  def executable(name) do
    folders = ["bin", "erts-#{:erlang.system_info(:version)}/bin"]
    paths = for folder <- folders, do: Path.join([:code.root_dir(), folder, name])
    Enum.find(paths, &File.exists?/1) || System.find_executable(name) || name
  end
end

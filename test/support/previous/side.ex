defmodule GpuMat.Test.Previous.Side do
  @moduledoc false
  # One side of an exchange between versions: a node or a Python process, current or previous.
  #
  # `GpuMat.Test.Peer` would give a node this tree's code. A side gets only its own version's, and
  # a test steers it with source text: `on/2` for a node, and `python/3` for a Python process.

  import ExUnit.Assertions
  alias GpuMat.Test.{Helpers, Peer, Python, Previous}
  alias GpuMat.Test.Previous.Shell

  @doc """
  Starts a side, which ends with the test or with the module's tests.

  A node takes `:wrapper` and `:env`, as from `GpuMat.Test.Peer.as_stranger/1`.
  """
  def start({version, kind}, opts \\ []) do
    side = Map.merge(boot(kind, version, opts), %{version: version, kind: kind})
    ExUnit.Callbacks.on_exit(fn -> if Process.alive?(side.control), do: kill(side) end)
    side
  end

  @doc "Starts another side of the same version and kind, for a test that kills or cuts off one."
  def another(side, opts \\ []), do: start({side.version, side.kind}, opts)

  defp boot(:node, version, opts) do
    erl = Path.join(:code.root_dir(), "bin/erl")
    [command | arguments] = Keyword.get(opts, :wrapper, []) ++ [erl]

    paths = [
      modules(version) | for(app <- [:elixir, :logger], do: Application.app_dir(app, "ebin"))
    ]

    # ERL_LIBS may hold another GpuMat.
    env = [ERL_LIBS: ""] ++ Keyword.get(opts, :env, [])
    args = ~w(+S 2 -connect_all false -kernel inet_dist_use_interface {127,0,0,1} -pa) ++ paths

    {:ok, control, node} =
      :peer.start(%{
        name: :peer.random_name(~c"gpu_mat_#{version}"),
        host: node() |> Atom.to_string() |> String.split("@") |> List.last() |> to_charlist(),
        longnames: :net_kernel.longnames() == true,
        connection: :standard_io,
        wait_boot: 60_000,
        exec: {~c"#{System.find_executable(command)}", Enum.map(arguments, &to_charlist/1)},
        args: Enum.map(args, &to_charlist/1),
        env: for({name, value} <- env, do: {~c"#{name}", ~c"#{value}"})
      })

    # The node's output goes to this process's group leader, which must outlive the test.
    Process.group_leader(control, Process.whereis(:user))
    call = &:peer.call(control, &1, &2, &3, 60_000)
    call.(:erlang, :set_cookie, [Node.get_cookie()])
    {:ok, _} = call.(:application, :ensure_all_started, [:gpu_mat])
    call.(Logger, :configure, [[level: :error]])
    {Shell, binary, _file} = :code.get_object_code(Shell)
    {:module, Shell} = call.(:code, :load_binary, [Shell, ~c"shell", binary])
    call.(Shell, :restart, [])
    %{control: control, node: node, spawned: call.(:os, :getpid, [])}
  end

  # An agent owns the port, so that any process can use it.
  defp boot(:python, version, _opts) do
    {:ok, control} = Agent.start(&Python.start/0)
    {:os_pid, os_pid} = Agent.get(control, &Port.info(&1, :os_pid))
    side = %{control: control, spawned: os_pid}

    if version == :previous,
      do: python(side, "import sys; sys.path.insert(0, data.decode())", Previous.site())

    assert python(side, "import gpu_mat") == ""
    side
  end

  @doc "The folder of a version's compiled modules."
  def modules(:current), do: Application.app_dir(:gpu_mat, "ebin")

  def modules(:previous) do
    with nil <- :persistent_term.get(__MODULE__, nil),
         do: tap(Previous.compile!(), &:persistent_term.put(__MODULE__, &1))
  end

  @doc """
  Evaluates `code` on a node, and returns its value.

  The code sees the test's variables, and those that earlier code has set on that node. `Channel`,
  `Cluster` and `Handle` are aliased. Nothing else of the test is there, so assert on the result.
  """
  defmacro on(side, code) do
    code = with [do: block] <- code, do: block

    variables =
      for {name, _meta, nil} = variable <- Macro.prewalker(code),
          Macro.Env.has_var?(__CALLER__, {name, nil}),
          do: {name, variable}

    quote do
      unquote(__MODULE__).eval(
        unquote(side),
        unquote(Macro.to_string(code)),
        unquote(Enum.uniq_by(variables, &elem(&1, 0)))
      )
    end
  end

  def eval(%{kind: :node} = side, code, variables) do
    case :peer.call(side.control, Shell, :eval, [code, variables], :infinity) do
      {:ok, value} -> value
      {:error, text} -> flunk("on the #{side.version} node: #{text}")
    end
  end

  @doc "Runs `code` in a Python process, as `GpuMat.Test.Python.ask/3` does."
  def python(side, code, data \\ ""),
    do: Agent.get(side.control, &Python.ask(&1, code, data), :infinity)

  @doc "Kills a side with SIGKILL, and returns once its OS process has gone."
  def kill(%{kind: :node} = side), do: Peer.kill(side)

  def kill(%{kind: :python} = side) do
    Agent.get(side.control, fn port ->
      Peer.signal(side, "KILL")
      assert_receive {^port, {:exit_status, _}}
    end)

    Agent.stop(side.control)
  end

  @doc "The counters of `GpuMat.stats/0`."
  def stats(%{kind: :node} = side), do: eval(side, "GpuMat.stats()", [])

  def stats(%{kind: :python} = side) do
    words = python(side, ~S[reply = " ".join(f"{k} {n}" for k, n in gpu_mat.stats().items())])

    for [name, count] <- words |> String.split() |> Enum.chunk_every(2),
        into: %{},
        do: {String.to_atom(name), String.to_integer(count)}
  end

  @doc "Drops all that the sides have kept. No memory, mapping, handle or lease may be left."
  def assert_empty(sides) do
    Enum.each(sides, &forget/1)

    Helpers.eventually(fn ->
      Enum.each(sides, &trim/1)

      for side <- sides do
        left = for {name, count} <- stats(side), count != 0, do: {name, count}
        assert left == [], "the #{side.version} #{side.kind} still has #{inspect(left)}"
      end
    end)
  end

  @doc "Drops all that a side has kept."
  def forget(%{kind: :node} = side), do: :peer.call(side.control, Shell, :restart, [])
  def forget(%{kind: :python} = side), do: python(side, "mat = None")

  defp trim(%{kind: :python} = side), do: python(side, "gpu_mat.trim()")

  defp trim(%{kind: :node} = side),
    do: eval(side, "Enum.each(Process.list(), &:erlang.garbage_collect/1); GpuMat.trim()", [])
end

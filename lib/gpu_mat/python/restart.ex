defmodule GpuMat.Python.Restart do
  @moduledoc false
  # What a supervised pool restarts from.
  #
  # A supervisor cannot be told of a reload, and keeps a child's options for as long as the child. So
  # a child specification has a *cell*, which outlives the pool and ends with the specification. The
  # cell has the options that reloads have changed, and the script's text. It also has the mats of
  # `init`, so that the user can release theirs, and a reload can let go of them.

  alias GpuMat.Native
  alias GpuMat.Memory.{Buffer, Collector}
  alias GpuMat.Native.Mark
  alias GpuMat.Python.{Generation, Settings}
  alias GpuMat.Runtime.Result
  alias GpuMat.Sharing.Tree

  @typedoc "The mark gets the supervisor collected when memory is short."
  @type t :: %__MODULE__{cell: reference(), has_init?: boolean(), mark: Mark.t()}

  @enforce_keys [:cell, :has_init?, :mark]
  defstruct @enforce_keys

  # How many ms a supervisor is given to drop the specification of a pool that it has stopped.
  @dropping 200

  @doc "The options for a child specification."
  @spec add(keyword()) :: keyword()
  def add(opts) do
    # If a mat is released already, the start will say so.
    with [_ | _] <- Tree.leaves(opts[:init], GpuMat),
         {:ok, init} <- Buffer.retain_all(opts[:init]) do
      [restart: new(Settings.changes!(init: init))] ++ Keyword.delete(opts, :init)
    else
      _ -> [restart: new(%{})] ++ opts
    end
  end

  @doc "Takes out what `add/1` has put in."
  @spec pop(term()) :: {t() | nil, term()}
  def pop(opts) do
    case is_list(opts) && List.keytake(opts, :restart, 0) do
      {{:restart, %__MODULE__{} = restart}, others} -> {restart, others}
      _ -> {nil, opts}
    end
  end

  defp new(changes),
    do: %__MODULE__{
      cell: Native.cell_new({changes, nil}),
      has_init?: changes != %{},
      mark: Mark.new()
    }

  @doc "The generation that a pool with these options starts with."
  @spec generation(t() | nil, Settings.launch()) :: Result.t(Generation.t())
  def generation(restart, launch) do
    case restart && Native.cell_get(restart.cell) do
      {changes, script} ->
        with {:ok, %{launch: %{source: source}} = it} <-
               Generation.new(0, Map.merge(launch, changes)),
             do:
               {:ok,
                with({^source, sources} <- script, do: %{it | sources: sources}, else: (_ -> it))}

      nil when restart != nil and restart.has_init? ->
        Result.error(
          :wrong_node,
          "the mats of this pool's :init are on the node that made its child specification"
        )

      nil ->
        Generation.new(0, launch)
    end
  end

  @doc """
  Records a generation that has started, of which `changed` options were given to `reload`. Gives the
  mats that the cell has dropped, for the caller to release.
  """
  @spec save(t() | nil, Generation.t(), [atom()]) :: [GpuMat.t()]
  def save(restart, %{launch: launch} = generation, changed) do
    with {changes, _script} <- restart && Native.cell_get(restart.cell),
         {:ok, new} <- Buffer.retain_all(Map.take(launch, changed)) do
      Native.cell_swap(
        restart.cell,
        {Map.merge(changes, new), {launch.source, generation.sources}}
      )

      Tree.leaves(Map.take(changes, changed), GpuMat)
    else
      _ -> []
    end
  end

  @doc "After a planned stop, the next start reads the script again. There may be no next start."
  @spec stopped(t() | nil) :: :ok
  def stopped(restart) do
    with {changes, _script} <- restart && Native.cell_get(restart.cell) do
      Native.cell_swap(restart.cell, {changes, nil})

      # An idle supervisor would never collect a specification that it has dropped.
      if Tree.leaves(changes, GpuMat) != [],
        do: :timer.apply_after(@dropping, Collector, :collect, [:infinity])
    end

    :ok
  end
end

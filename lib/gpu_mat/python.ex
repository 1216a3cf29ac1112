defmodule GpuMat.Python do
  @moduledoc """
  A pool of Python processes that run a script's functions. Mats go both ways without a copy.

  The script is plain functions:

      # priv/model.py
      def setup(init): ...       # optional; runs each time a worker starts
      def predict(pixels): return {"scores": net(torch.from_dlpack(pixels))}
      def tokens(prompt): yield ...

  Put `{GpuMat.Python, name: Model, script: "priv/model.py"}` in a supervision tree, and call it
  from any process. Any importable module works too:

      iex> {:ok, pool} = GpuMat.Python.start_link(module: "operator")
      iex> GpuMat.Python.call(pool, :add, [[1], [2, "three"]])
      {:ok, [1, 2, "three"]}
      iex> GenServer.stop(pool)
      :ok

  Arguments and results are those of a `GpuMat.Message`. What the script prints or logs goes to
  `Logger`. [The guide](serving.md) shows the whole job, and [the reference](pools.md) has the rules
  for batches, failures and clusters.

  ## Options

    * `:script` or `:module` - the file, or the name of an importable module
    * `:name` - as for a `GenServer`, or `{:distributed, name}`
    * `:python` - an interpreter, or a command such as `["uv", "run", "python"]`; `"python3"` by
      default. It must be 3.11 or later, and needs no package installed
    * `:env`, `:cd` - more environment variables (`nil` removes one), and the working folder
    * `:workers` - how many run calls; 1 by default
    * `:concurrency` - how many calls and streams one worker has at once; 1 by default. Coroutines
      share its event loop, and plain functions take threads. See [Many calls at once](concurrency.md)
    * `:spares` - how many more have run `setup`, and take over at once when one dies; 0 by default
    * `:devices` - the workers are dealt over these; the node's default device if not given. A
      worker finds its own in `GPU_MAT_DEVICE`, and its GPU is the first that it sees
    * `:init` - the argument of `setup`, or a function of no arguments that gives it. The function
      runs when the pool starts or is reloaded. The pool keeps references of its own to the mats
    * `:start` - with `:sync`, the default, `start_link/1` returns when the workers are ready. With
      `:async` it returns at once, calls wait until their timeout, and a failed start is logged and
      tried again
    * `:start_timeout` - the ms that a worker has for its imports, `:init` and `setup`: 300,000 by
      default
    * `:shutdown` - the ms for which a stopping pool finishes the calls that it has: 5,000 by default
    * `:max_queue`, `:max_queue_bytes` - how many calls may wait, and how much they may hold, mats
      included: 1,024 and 4 GiB by default. A call that would pass either gets `:overloaded`
    * `:kill_after` - the ms that a call may go on once its callers have left, before its worker is
      replaced: 5,000 by default
    * `:retire_after` - the ms for which a worker that is being replaced keeps its objects and other
      calls: 300,000 by default
    * `:max_objects` - how many objects the pool may have: 16,384 by default. One more gets `:limit`
    * `:batch` - the functions whose calls are joined, each with these options:
      * `:size` - the most rows in a batch: 32 by default. A larger call is sent in parts
      * `:wait` - the ms that a call may wait for others while a worker is idle. With the default of
        0, a batch takes whatever queued while the workers were busy
      * `:group_by` - a function of a call's list of arguments. Only calls with equal keys are joined
      * `:cost`, `:budget` - such a function that gives an integer, and the most that a batch may add
        up to. A costlier call is sent in parts, and a costlier row alone
      * `:prepare` - turns the list of joined arguments into the list that is sent, or into
        `{list, context}`
      * `:finish` - gets the batch's result and that context, and gives what is cut into rows
  """

  alias GpuMat.Args.Options
  alias GpuMat.Error
  alias GpuMat.Python.{Client, Object, Pool, Request, Restart, Roster, Settings}
  alias GpuMat.Runtime.{Deadline, Result}

  @typedoc """
  A pid or a name, as for a `GenServer`. `{:distributed, name}` is the nearest pool of that name, on
  any connected node, that has a worker and room.
  """
  @type pool :: GenServer.server() | {:distributed, term()}
  @type function_name :: atom() | String.t()

  @typedoc "`state` is `:starting`, `:idle`, `:busy`, `:spare` or `:stopping`."
  @type worker :: %{os_pid: pos_integer() | nil, state: atom(), device: GpuMat.device()}
  @type info :: %{
          workers: [worker()],
          queued: non_neg_integer(),
          queued_bytes: non_neg_integer(),
          restarts: non_neg_integer()
        }

  @doc """
  The child specification of a pool. Its id is the `:name`, so one supervisor can have several.

  A pool that is restarted from it has the options of its last `reload/2`. The specification keeps the
  mats of `:init` until a reload replaces them, so you can release yours.

      iex> GpuMat.Python.child_spec(name: Model, script: "priv/model.py").id
      Model
  """
  @spec child_spec(keyword()) :: Supervisor.child_spec()
  def child_spec(opts) do
    shutdown =
      with ms when is_integer(ms) <- Settings.shutdown!(opts), do: ms + Roster.stop_time() + 500

    start = {__MODULE__, :start_link, [Restart.add(opts)]}
    %{id: Keyword.get(opts, :name, __MODULE__), start: start, shutdown: shutdown}
  end

  @doc """
  Starts a pool, and returns when every worker has run `setup`.

  If a worker cannot start, this returns an error with the traceback and leaves nothing running. With
  `start: :async` it returns at once instead.

      iex> {:error, error} = GpuMat.Python.start_link(module: "no_such_module")
      iex> {error.reason, error.message =~ "ModuleNotFoundError"}
      {:python, true}
  """
  @spec start_link(keyword()) :: GenServer.on_start()
  def start_link(opts) do
    {restart, opts} = Restart.pop(opts)
    Pool.start_link(Settings.new!(opts), restart)
  end

  @doc """
  Calls a function of the script, or a method of an object, with a list of arguments.

  The arguments stay yours, and the script cannot change them. You can write to them again when this
  returns `{:ok, _}`, unless the script has kept or returned them. The result's mats are read-only
  and yours to release. They stay usable after the worker has gone.

    * `:kwargs` - keyword arguments. Calls are joined in a batch only if theirs are equal
    * `:timeout` - in ms from now, queueing included: 5,000 by default
    * `:retries` - how often to try again after the worker or the pool's node is lost; 0 by default
    * `:metadata` - a map for the call's `GpuMat.Telemetry` events

  The errors are `:python` for an exception, `:worker_down`, `:overloaded`, `:timeout`, `:prepare`,
  `:finish`, `:not_rows`, and `:unreachable` if there is no such pool or it is stopping.

      iex> {:ok, pool} = GpuMat.Python.start_link(module: "builtins")
      iex> GpuMat.Python.call(pool, :bytes, [GpuMat.upload!("abc", :u8, {3}, device: :host)])
      {:ok, "abc"}
      iex> GpuMat.Python.call(pool, :int, ["abc"], kwargs: [base: 16])
      {:ok, 2748}
      iex> {:error, error} = GpuMat.Python.call(pool, :int, ["abc"])
      iex> {error.reason, error.exception}
      {:python, "ValueError"}
      iex> GenServer.stop(pool)
      :ok
  """
  @spec call(pool() | Object.t(), function_name(), list(), keyword()) ::
          {:ok, term()} | {:error, Error.t()}
  def call(pool, function, args, opts \\ []),
    do: Client.call(Request.new!(:call, pool, function, args, opts))

  @doc "Like `call/4`, but raises."
  @spec call!(pool() | Object.t(), function_name(), list(), keyword()) :: term()
  def call!(pool, function, args, opts \\ []),
    do: Result.unwrap!(call(pool, function, args, opts))

  @doc """
  A lazy stream of what a Python generator yields. A failure raises a `GpuMat.Error`.

  The generator counts as one call of its worker's `:concurrency`, and runs at most one item ahead of
  you. Halting the stream, or exiting, closes it. It takes `:kwargs` and `:metadata` as `call/4` does.

  `:timeout` is the wait for each item, 5,000 ms by default. If you leave an item untaken for that long
  while others wait for its place, the stream is ended, and raises `:timeout` when you go on.

      iex> {:ok, pool} = GpuMat.Python.start_link(module: "itertools")
      iex> pool |> GpuMat.Python.stream(:count, [10]) |> Enum.take(3)
      [10, 11, 12]
      iex> GenServer.stop(pool)
      :ok
  """
  @spec stream(pool() | Object.t(), function_name(), list(), keyword()) :: Enumerable.t()
  def stream(pool, function, args, opts \\ []),
    do: Client.stream(Request.new!(:stream, pool, function, args, opts))

  @doc """
  Calls a class or a function of the script, and keeps its result in that worker as an object.

  `call/4` and `stream/4` take the object in the place of a pool, and call its methods one at a time,
  in order. It ends with `close/2`, or when the calling process exits. After that its calls give
  `:closed`. After its worker's end they give `:worker_down`. The options are those of `call/4`.

      iex> {:ok, pool} = GpuMat.Python.start_link(module: "collections")
      iex> {:ok, queue} = GpuMat.Python.object(pool, :deque, [[1, 2]])
      iex> for _ <- 1..2, do: GpuMat.Python.call!(queue, :popleft, [])
      [1, 2]
      iex> GenServer.stop(pool)
      :ok
  """
  @spec object(pool(), function_name(), list(), keyword()) ::
          {:ok, Object.t()} | {:error, Error.t()}
  def object(pool, class, args, opts \\ []),
    do: Client.call(Request.new!(:object, pool, class, args, opts))

  @doc "Like `object/4`, but raises."
  @spec object!(pool(), function_name(), list(), keyword()) :: Object.t()
  def object!(pool, class, args, opts \\ []), do: Result.unwrap!(object(pool, class, args, opts))

  @doc """
  Ends an object, after the calls that it has been sent. Its streams raise `:closed`.

  Its `close` method is called if it has one, and an exception from that is the error. An object that has
  ended already gives `:ok`. `:timeout` is the ms to wait, 5,000 by default; the object ends even if
  that passes.

      iex> {:ok, pool} = GpuMat.Python.start_link(module: "io")
      iex> file = GpuMat.Python.object!(pool, :StringIO, ["text"])
      iex> GpuMat.Python.close(file)
      :ok
      iex> {:error, %{reason: :closed}} = GpuMat.Python.call(file, :read, [])
      iex> GenServer.stop(pool)
      :ok
  """
  @spec close(Object.t(), keyword()) :: :ok | {:error, Error.t()}
  def close(object, opts \\ []) do
    is_struct(object, Object) or Options.malformed!("an object", object)
    Options.check!(opts, [:timeout])

    Client.close_object(
      object,
      Options.get!(opts, :timeout, Deadline.default_timeout(), :timeout)
    )
  end

  @doc "Like `close/2`, but raises."
  @spec close!(Object.t(), keyword()) :: :ok
  def close!(object, opts \\ []), do: Result.unwrap!(close(object, opts))

  @doc """
  Replaces the workers one at a time, while calls go on. The script is read again, and an `:init`
  function runs again. Once this returns `:ok`, every new call runs on the new workers.

  `opts` can change `:init`, `:script`, `:module`, `:python`, `:env`, `:cd`, `:start_timeout`,
  `:workers` and `:spares`. Each old worker finishes its calls, keeps its objects for up to
  `:retire_after` ms, and ends only once its replacement has run `setup`. If a new worker cannot start, this returns its error, and the pool goes on with the old
  options and the old script.

      iex> {:ok, pool} = GpuMat.Python.start_link(module: "math")
      iex> :ok = GpuMat.Python.reload(pool, module: "statistics")
      iex> GpuMat.Python.call(pool, :median, [[1, 5, 2]])
      {:ok, 2}
      iex> GenServer.stop(pool)
      :ok
  """
  @spec reload(pool(), keyword()) :: :ok | {:error, Error.t()}
  def reload(pool, opts \\ []),
    do: Client.ask(pool, {:reload, Settings.changes!(opts)}, :infinity)

  @doc "Like `reload/2`, but raises."
  @spec reload!(pool(), keyword()) :: :ok
  def reload!(pool, opts \\ []), do: Result.unwrap!(reload(pool, opts))

  @doc """
  The pool's workers, the calls that wait and the bytes that those hold, and how many workers have
  died. It answers while the pool starts or stops too.

      iex> {:ok, pool} = GpuMat.Python.start_link(module: "math", spares: 1)
      iex> %{workers: workers, queued: 0, restarts: 0} = GpuMat.Python.info(pool)
      iex> Enum.map(workers, & &1.state)
      [:idle, :spare]
      iex> GenServer.stop(pool)
      :ok
  """
  @spec info(pool()) :: info() | {:error, Error.t()}
  def info(pool), do: Client.ask(pool, :info, Deadline.new(Deadline.default_timeout()))

  @doc "Like `info/1`, but raises."
  @spec info!(pool()) :: info()
  def info!(pool), do: with({:error, error} <- info(pool), do: raise(error))

  @doc """
  Whether a call can run: the pool has a worker that has run `setup`, and is not stopping.

  It does not wait for the pool. Another node that does not answer in half a second is not ready.

      iex> {:ok, pool} = GpuMat.Python.start_link(module: "math")
      iex> GpuMat.Python.ready?(pool)
      true
      iex> GenServer.stop(pool)
      iex> GpuMat.Python.ready?(pool)
      false
  """
  @spec ready?(pool()) :: boolean()
  def ready?(pool), do: Client.ready?(pool)
end

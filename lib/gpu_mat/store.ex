defmodule GpuMat.Store do
  @moduledoc """
  Named terms with mats in them, which any node can fetch: in place on the store's machine, and by
  copy elsewhere.

  Put `{GpuMat.Store, name: Weights}` in a supervision tree. Other nodes call it `{Weights, node}`.

      iex> {:ok, store} = GpuMat.Store.start_link([])
      iex> :ok = GpuMat.Store.put(store, "tiny", %{bias: GpuMat.from_list!([1, 2], :s32), step: 7})
      iex> GpuMat.Store.list(store)
      {:ok, ["tiny"]}
      iex> {:ok, %{bias: bias, step: 7}} = GpuMat.Store.fetch(store, "tiny")
      iex> :ok = GpuMat.Store.delete(store, "tiny")
      iex> GpuMat.to_list!(bias)
      [1, 2]
      iex> GenServer.stop(store)
      :ok

  A key is any term. The memory of an entry that is replaced or deleted lasts until its last reader
  has released it. Entries end with the store's process.

  Every call takes `:timeout`, in ms from the call. Unless its docs say otherwise, the default is
  5,000, plus a second for each 10 MB that may have to be copied. A store that is not running gives
  `:unreachable`.
  """

  alias GpuMat.Args.Options
  alias GpuMat.Runtime.Result
  alias GpuMat.Sharing.OpenAll
  alias GpuMat.Store.{Client, Server}

  @type store :: GenServer.server()
  @type loader :: (-> {:ok, term()} | {:error, Exception.t()})

  @doc "The child specification of a store. Its id is the `:name`."
  @spec child_spec(keyword()) :: Supervisor.child_spec()
  def child_spec(opts),
    do: %{id: Keyword.get(opts, :name, __MODULE__), start: {__MODULE__, :start_link, [opts]}}

  @doc """
  Starts an empty store. The one option is `:name`, as for a `GenServer`.

      iex> %{start: {GpuMat.Store, :start_link, [opts]}} = GpuMat.Store.child_spec(name: Empty)
      iex> {:ok, _} = GpuMat.Store.start_link(opts)
      iex> GenServer.stop(Empty)
      :ok
  """
  @spec start_link(keyword()) :: GenServer.on_start()
  def start_link(opts), do: GenServer.start_link(Server, nil, Options.check!(opts, [:name]))

  @doc """
  Stores a term, in place of any that has this key. A fetch gets all of one or all of the other.

  Your mats stay yours to release. Those that the store's node allocated are kept in place, and
  writing to them gives `:shared` while they are stored. The others are copied to the store's node,
  so that no entry depends on another node or on a Python process.

  After `:timeout`, the term may or may not have been stored.
  """
  @spec put(store(), term(), term(), keyword()) :: GpuMat.status()
  def put(store, key, term, opts \\ []), do: Client.put(store, key, term, check!(opts))

  @doc "Like `put/4`, but raises."
  @spec put!(store(), term(), term(), keyword()) :: :ok
  def put!(store, key, term, opts \\ []), do: Result.unwrap!(put(store, key, term, opts))

  @doc """
  The term of a key, or `:not_found`. Its mats are read-only, and yours to release.

  It also takes `:copy` and `:device`, as `GpuMat.open/2` does.
  """
  @spec fetch(store(), term(), keyword()) :: GpuMat.result(term())
  def fetch(store, key, opts \\ []), do: Client.fetch(store, key, check_fetch!(opts))

  @doc "Like `fetch/3`, but raises."
  @spec fetch!(store(), term(), keyword()) :: term()
  def fetch!(store, key, opts \\ []), do: Result.unwrap!(fetch(store, key, opts))

  @doc """
  Like `fetch/3`, but if the key is missing, calls `load` and stores the term that it returns.

  `load` runs in the caller, and returns `{:ok, term}` or `{:error, exception}`. However many ask at
  once, one loads and the others wait. If that one fails, exits or loses its link to the store, the
  next in line calls its own `load`. A `put/4` that comes meanwhile wins. After a `delete/3` meanwhile,
  the loader gets its own term, which is not stored.

  `:timeout` limits the wait for the store and for others' loads, and is 300,000 by default. It
  does not cut your own `load` short.

      iex> {:ok, store} = GpuMat.Store.start_link([])
      iex> {:ok, _} = GpuMat.Store.fetch_or_put(store, :mask, fn -> GpuMat.new(:u8, {2}) end)
      iex> {:ok, mask} = GpuMat.Store.fetch_or_put(store, :mask, fn -> raise "not called" end)
      iex> GpuMat.to_list!(mask)
      [0, 0]
      iex> GenServer.stop(store)
      :ok
  """
  @spec fetch_or_put(store(), term(), loader(), keyword()) ::
          {:ok, term()} | {:error, Exception.t()}
  def fetch_or_put(store, key, load, opts \\ []) do
    unless is_function(load, 0), do: Options.malformed!("a function of no arguments", load)
    Client.fetch_or_put(store, key, load, check_fetch!(opts))
  end

  @doc "Like `fetch_or_put/4`, but raises."
  @spec fetch_or_put!(store(), term(), loader(), keyword()) :: term()
  def fetch_or_put!(store, key, load, opts \\ []),
    do: Result.unwrap!(fetch_or_put(store, key, load, opts))

  @doc "Removes a key, if it is there. Mats that were fetched stay readable."
  @spec delete(store(), term(), keyword()) :: GpuMat.status()
  def delete(store, key, opts \\ []), do: Client.ask(store, {:delete, key}, check!(opts))

  @doc "Like `delete/3`, but raises."
  @spec delete!(store(), term(), keyword()) :: :ok
  def delete!(store, key, opts \\ []), do: Result.unwrap!(delete(store, key, opts))

  @doc "The keys, in order."
  @spec list(store(), keyword()) :: GpuMat.result([term()])
  def list(store, opts \\ []), do: Client.ask(store, :list, check!(opts))

  @doc "Like `list/2`, but raises."
  @spec list!(store(), keyword()) :: [term()]
  def list!(store, opts \\ []), do: Result.unwrap!(list(store, opts))

  defp check!(opts) do
    Options.get!(Options.check!(opts, [:timeout]), :timeout, nil, :timeout)
    opts
  end

  defp check_fetch!(opts) do
    OpenAll.check!(Options.check!(opts, [:timeout, :copy, :device]))
    opts
  end
end

defmodule GpuMat.Cluster do
  @moduledoc """
  Sends mats between processes on any nodes: `GpuMat.share/2` and a message in one step.

      iex> :ok = GpuMat.Cluster.send(self(), GpuMat.upload!(<<1, 2, 3>>, :u8, {3}), meta: %{frame: 7})
      iex> {:ok, mat, meta} = GpuMat.Cluster.recv()
      iex> {GpuMat.download!(mat), meta}
      {<<1, 2, 3>>, %{frame: 7}}

  A map, struct, list or tuple can carry any number of mats:

      iex> :ok = GpuMat.Cluster.send(self(), %{boxes: GpuMat.new!(:f32, {5, 4}), step: 3})
      iex> {:ok, %{boxes: boxes, step: 3}, nil} = GpuMat.Cluster.recv()
      iex> boxes.shape
      {5, 4}

  A `GenServer` matches `{:gpu_mat, handles, meta}` in `handle_info/2` and calls `GpuMat.open_all/2`.
  """

  import Kernel, except: [send: 2]
  alias GpuMat.Error
  alias GpuMat.Args.Options
  alias GpuMat.Runtime.{Deadline, Result}
  alias GpuMat.Sharing.{Address, Distribution, Open, OpenAll, Share, Watcher}

  @doc """
  Shares a mat, or every mat in a term, and sends `{:gpu_mat, handles, meta}` to `dest`. `handles`
  is what `GpuMat.share_all/2` returns.

  `dest` is a pid or any name that `GenServer` accepts. An unknown name gives `:unreachable` and
  changes nothing. `{name, node}` costs a round trip on each call; a pid does not.

  The handle is revoked if the receiver is dead or crashes before opening it. After a normal exit
  or a lost link it stays, since it may have been passed on or may still be opened.

  Takes the options of `GpuMat.share/2`, and:

    * `:meta` - any term; `nil` by default. Mats inside it are not shared
    * `:timeout` - how long to wait for the receiver's node, 5,000 ms by default. A pid waits only
      while the link to its node is full. After `:timeout` nothing was sent and no handle is left,
      unless `move: true` had already released the mat: then the error carries the `handle`
  """
  @spec send(GenServer.server(), GpuMat.t() | map() | list() | tuple(), keyword()) ::
          GpuMat.status()
  def send(dest, mat, opts \\ []) do
    Options.check!(opts, [:meta, :timeout | List.delete(Share.options(), :timeout)])
    deadline = Address.deadline!(opts)

    if is_struct(mat, GpuMat.Handle) or not (is_map(mat) or is_list(mat) or is_tuple(mat)),
      do: Options.malformed!("a %GpuMat{}, or a map, list or tuple with mats", mat)

    share = if is_struct(mat, GpuMat), do: &Share.share/3, else: &Share.share_all/3

    with {:ok, pid} <- Address.whereis(dest, deadline, Address.silence(opts)),
         :ok <- Watcher.await({pid, :crash}, deadline),
         {:ok, handle} <- share.(mat, share_options(opts, deadline), [{pid, :crash}]) do
      with :timeout <- Distribution.send(pid, {:gpu_mat, handle, opts[:meta]}, deadline),
           do: take_back(handle, dest, opts, deadline)
    else
      :timeout -> link_full(dest)
      {:error, _} = error -> error
    end
  end

  defp share_options(opts, deadline) do
    opts = for {key, _} = option <- opts, key not in [:meta, :timeout], do: option
    [{:timeout, Deadline.left_at_least(deadline)} | opts]
  end

  defp take_back(handle, dest, opts, deadline) do
    {:error, error} = link_full(dest)

    if opts[:move] do
      {:error, %{error | handle: handle, meta: opts[:meta]}}
    else
      # A forwarded handle is revoked by its owner, who may be the one that is stopped.
      Distribution.detach(Deadline.at_least(deadline), fn -> Share.revoke_all(handle, []) end)
      {:error, error}
    end
  end

  defp link_full(dest),
    do:
      Result.error(
        :timeout,
        "the link to the node of #{inspect(dest)} stayed full: is it stopped?"
      )

  @doc "Like `send/3`, but raises."
  @spec send!(GenServer.server(), GpuMat.t() | map() | list() | tuple(), keyword()) :: :ok
  def send!(dest, mat, opts \\ []), do: Result.unwrap!(send(dest, mat, opts))

  @doc """
  Waits for a message from `send/3` and opens its handles, all or nothing.

  Takes a timeout, or the options of `GpuMat.open/2`. The timeout covers the wait for the message and
  the open, which always gets at least 100 ms. Without one, the message has 5,000 ms to come, and the
  open has its own default. When the open fails, the error carries the `handle` and `meta`, so that
  you can try again.

      iex> {:error, %GpuMat.Error{reason: :timeout}} = GpuMat.Cluster.recv(10)
  """
  @spec recv(timeout() | keyword()) :: {:ok, GpuMat.t() | term(), term()} | {:error, Error.t()}
  def recv(timeout_or_opts \\ [])
  def recv(timeout) when is_integer(timeout) or timeout == :infinity, do: recv(timeout: timeout)

  def recv(opts) do
    Open.check!(opts)
    timeout = Keyword.get(opts, :timeout, Deadline.default_timeout())
    deadline = opts[:timeout] && Deadline.new(timeout)

    receive do
      {:gpu_mat, handle, meta} when is_map(handle) or is_list(handle) or is_tuple(handle) ->
        opts =
          if deadline,
            do: Keyword.put(opts, :timeout, Deadline.left_at_least(deadline)),
            else: opts

        open = if is_struct(handle, GpuMat.Handle), do: &Open.open/2, else: &OpenAll.open_all/2

        case open.(handle, opts) do
          {:ok, mat} -> {:ok, mat, meta}
          {:error, error} -> {:error, %{error | handle: handle, meta: meta}}
        end
    after
      timeout -> Result.error(:timeout, "no mat arrived within #{timeout} ms")
    end
  end

  @doc "Like `recv/1`, but returns `{mat, meta}` or raises."
  @spec recv!(timeout() | keyword()) :: {GpuMat.t() | term(), term()}
  def recv!(timeout_or_opts \\ []), do: Result.unwrap!(recv(timeout_or_opts))
end

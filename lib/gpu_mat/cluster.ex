defmodule GpuMat.Cluster do
  @moduledoc """
  Sends mats between processes on any nodes: `GpuMat.share/2` and a message in one step.

      iex> :ok = GpuMat.Cluster.send(self(), GpuMat.upload!(<<1, 2, 3>>, :u8, {3}), meta: %{frame: 7})
      iex> {:ok, mat, meta} = GpuMat.Cluster.recv()
      iex> {GpuMat.download!(mat), meta}
      {<<1, 2, 3>>, %{frame: 7}}

  A `GenServer` matches `{:gpu_mat, handle, meta}` in `handle_info/2` and calls `GpuMat.open/2`.
  """

  import Kernel, except: [send: 2]
  alias GpuMat.{Address, Call, Error, Open, Options, Share}

  @doc """
  Shares `mat` and sends `{:gpu_mat, handle, meta}` to `dest`.

  `dest` is a pid or any name that `GenServer` accepts. An unknown name gives `:unreachable` and
  changes nothing. `{name, node}` costs a round trip on each call; a pid does not.

  The handle is revoked if the receiver is dead or crashes before opening it. After a normal exit
  or a lost link it stays, since it may have been passed on or may still be opened.

  Takes `:meta` (any term, `nil` by default) and the options of `GpuMat.share/2`.
  """
  @spec send(GenServer.server(), GpuMat.t(), keyword()) :: GpuMat.status()
  def send(dest, mat, opts \\ []) do
    {meta, opts} = opts |> Options.check!([:meta | Share.options()]) |> Keyword.pop(:meta)

    with {:ok, pid} <- Address.whereis(dest),
         {:ok, handle} <- Share.share(mat, opts, [{pid, :crash}]) do
      Kernel.send(pid, {:gpu_mat, handle, meta})
      :ok
    end
  end

  @doc "Like `send/3`, but raises."
  @spec send!(GenServer.server(), GpuMat.t(), keyword()) :: :ok
  def send!(dest, mat, opts \\ []), do: Call.unwrap!(send(dest, mat, opts))

  @doc """
  Waits for a message from `send/3` and opens its handle.

  Takes the options of `GpuMat.open/2`. `:timeout` applies to the wait for the message (5,000 ms
  by default) and then again to the open, which always gets at least 100 ms. When the open fails,
  the error carries the `handle` and `meta`, so that you can try again.
  """
  @spec recv(keyword()) :: {:ok, GpuMat.t(), term()} | {:error, Error.t()}
  def recv(opts \\ []) do
    Open.check!(opts)
    timeout = Keyword.get(opts, :timeout, Open.default_timeout())

    opts =
      for {key, value} <- opts, do: {key, if(key == :timeout, do: max(value, 100), else: value)}

    receive do
      {:gpu_mat, %GpuMat.Handle{} = handle, meta} ->
        case Open.open(handle, opts) do
          {:ok, mat} -> {:ok, mat, meta}
          {:error, error} -> {:error, %{error | handle: handle, meta: meta}}
        end
    after
      timeout -> Call.error(:timeout, "no mat arrived within #{timeout} ms")
    end
  end

  @doc "Like `recv/1`, but returns `{mat, meta}` or raises."
  @spec recv!(keyword()) :: {GpuMat.t(), term()}
  def recv!(opts \\ []), do: Call.unwrap!(recv(opts))
end

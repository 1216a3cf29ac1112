defmodule GpuMat.Store.Client do
  @moduledoc false
  # The caller's side of a store.
  #
  # Each call has a *ticket*: a process that exits when the call ends, however it ends. The call's
  # handles and its place in a queue last as long as the ticket, so nothing has to be taken back
  # after a timeout, an exception or a kill.

  alias GpuMat.Args.Options
  alias GpuMat.Runtime.{Deadline, Result}
  alias GpuMat.Sharing.{Address, Copying, Distribution, OpenAll, Parcel}

  @load_timeout 300_000

  @spec ask(GenServer.server(), term(), keyword()) :: term()
  def ask(store, request, opts), do: call(store, request, Address.deadline!(opts))

  @spec put(GenServer.server(), term(), term(), keyword()) :: GpuMat.status()
  def put(store, key, term, opts),
    do: with_ticket(&offer(store, {:put, key}, term, &1, Copying.started(opts)))

  @spec fetch(GenServer.server(), term(), keyword()) :: Result.t(term())
  def fetch(store, key, opts) do
    deadline = Address.deadline!(opts)
    with_ticket(&open(call(store, {:fetch, key, &1}, deadline), deadline, opts))
  end

  @spec fetch_or_put(GenServer.server(), term(), (-> term()), keyword()) :: term()
  def fetch_or_put(store, key, load, opts) do
    deadline = Deadline.new(Keyword.get(opts, :timeout, @load_timeout))

    with_ticket(fn ticket ->
      case call(store, {:fetch_or_wait, key, ticket}, deadline) do
        :load ->
          answer = load_and_offer(store, key, load, ticket)
          # The loader's mats are garbage now, and would keep the memory after a delete.
          :erlang.garbage_collect()
          open(answer, deadline, Keyword.delete(opts, :timeout))

        answer ->
          open(answer, deadline, opts)
      end
    end)
  end

  defp load_and_offer(store, key, load, ticket) do
    case load.() do
      {:ok, term} ->
        offer(store, {:put_new, key}, term, ticket, Copying.started([]))

      {:error, error} when is_exception(error) ->
        {:error, error}

      other ->
        Options.malformed!("the loader to return {:ok, term} or {:error, exception}", other)
    end
  end

  defp offer(store, {verb, key}, term, ticket, opts) do
    {outline, mats} = Parcel.split(term)

    with {:ok, parcel} <- Parcel.share(outline, mats, ticket, Copying.timeout(opts, 0)) do
      deadline = Deadline.new(Copying.timeout(opts, Parcel.bytes(mats)))
      call(store, {verb, key, ticket, parcel}, deadline)
    end
  end

  defp open({:ok, {outline, handles}}, deadline, opts) do
    opts = Keyword.replace(opts, :timeout, Deadline.left_at_least(deadline))
    with {:ok, mats} <- OpenAll.open_all(handles, opts), do: {:ok, Parcel.join(outline, mats)}
  end

  defp open({:error, _} = error, _deadline, _opts), do: error

  defp with_ticket(fun) do
    caller = self()

    ticket =
      spawn(fn ->
        Process.monitor(caller)
        receive(do: (_down -> :ok))
      end)

    try do
      fun.(ticket)
    after
      Process.exit(ticket, :kill)
    end
  end

  defp call(store, request, deadline) do
    with {:ok, pid} <- Address.whereis(store, deadline, :timeout) do
      case Distribution.call(pid, request, Deadline.at_least(deadline)) do
        {:ok, reply} -> reply
        :unreachable -> Result.error(:unreachable, "the store #{inspect(store)} is not running")
        :timeout -> Result.error(:timeout, "the store #{inspect(store)} #{late(request)}")
      end
    end
  end

  defp late({:fetch_or_wait, _key, _ticket}),
    do: "did not answer in time. Another caller may still be loading this key: raise :timeout"

  defp late(_request), do: "did not answer in time"
end

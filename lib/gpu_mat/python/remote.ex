defmodule GpuMat.Python.Remote do
  @moduledoc false
  # A call or a stream on a pool of another node.
  #
  # A Python worker cannot copy over distribution, so a *proxy* on the pool's node opens the
  # arguments and makes a local call. On the caller's node a *relay* talks to the proxy, so that a
  # full link never suspends the caller. The two are linked, and have no deadline: the caller kills
  # the relay when it leaves.
  #
  # Protocol: other nodes spawn `serve/5` by name, and both sides send the messages of `give/2`.

  import GpuMat.Native.MatStruct
  alias GpuMat.Args.Device
  alias GpuMat.Memory.Buffer
  alias GpuMat.Message.Codec
  alias GpuMat.Native.Call
  alias GpuMat.Python.Session
  alias GpuMat.Runtime.Deadline
  alias GpuMat.Sharing.{Copying, OpenAll, Share, Tree}

  @type t :: %{pool: pid(), id: reference(), relay: pid()}

  @mat :"Elixir.GpuMat"

  @spec call(pid(), Session.request(), Deadline.t()) :: Call.result(term())
  def call(pool, request, deadline) do
    {:ok, session} = open(pool, request, deadline)
    tap(await(session, deadline), &close(session, match?({:ok, _}, &1)))
  end

  @spec open(pid(), Session.request(), Deadline.t()) :: {:ok, t()}
  def open(pool, request, _deadline) do
    caller = self()
    start = fn -> receive(do: (id -> relay({caller, id}, pool, request))) end
    {relay, id} = :erlang.spawn_opt(start, monitor: [alias: :demonitor])
    send(relay, id)
    {:ok, %{pool: pool, id: id, relay: relay}}
  end

  @spec next(t(), Deadline.t()) :: Call.result(term()) | :done
  def next(session, deadline) do
    send(session.relay, :next)
    await(session, deadline)
  end

  defp await(%{id: id} = session, deadline) do
    receive do
      {^id, {:raise, message}} ->
        close(session, false)
        raise ArgumentError, message

      {^id, answer} ->
        answer

      {:DOWN, ^id, _, _, reason} ->
        Call.error(
          :unreachable,
          "the pool on #{node(session.pool)} was lost: #{inspect(reason, limit: 4)}"
        )
    after
      Deadline.left(deadline) -> Session.timed_out(session.pool)
    end
  end

  @spec close(t(), boolean()) :: :ok
  def close(%{id: id} = session, _complete?) do
    Process.demonitor(id, [:flush])
    Process.exit(session.relay, :shutdown)
    receive(do: ({^id, answer} -> Buffer.release_all(answer, [])), after: (0 -> :ok))
    :ok
  end

  @spec relay({pid(), reference()}, pid(), Session.request()) :: no_return()
  defp relay({caller, id}, pool, {kind, function, args}) do
    # The link passes the caller's exit on to the relay, wherever that is waiting.
    spawn_link(__MODULE__, :exit_with, [caller])
    proxy = Node.spawn_link(node(pool), __MODULE__, :serve, [1, self(), pool, kind, function])

    case give(proxy, args) do
      :ok when kind != :stream -> send(id, {id, take(proxy)})
      :ok -> relay_items(proxy, id)
      error -> send(id, {id, error})
    end

    Process.sleep(:infinity)
  end

  @spec exit_with(pid()) :: no_return()
  def exit_with(caller) do
    Process.monitor(caller)
    receive(do: (_down -> exit(:shutdown)))
  end

  @spec relay_items(pid(), reference()) :: no_return()
  defp relay_items(proxy, id) do
    receive(do: (:next -> send(proxy, :next)))
    send(id, {id, take(proxy)})
    :erlang.garbage_collect()
    relay_items(proxy, id)
  end

  @doc "The proxy."
  @spec serve(1, pid(), pid(), Session.kind(), String.t()) :: no_return()
  def serve(1, relay, pool, kind, function) do
    with {:ok, args} <- take(relay) do
      try do
        proxy(relay, pool, {kind, function, args})
      rescue
        error in ArgumentError -> send(relay, {:answer, {:raise, error.message}})
      end
    end

    Process.sleep(:infinity)
  end

  defp proxy(relay, pool, {kind, _, args} = request) when kind != :stream do
    result = Session.call(pool, request, :infinity)
    Buffer.release_all(args, [])
    answer(relay, result)
  end

  defp proxy(relay, pool, {:stream, _, args} = request) do
    Codec.check!(args)
    opened = Session.open(pool, request, :infinity)
    Buffer.release_all(args, [])

    Stream.run(
      Stream.repeatedly(fn ->
        receive(do: (:next -> :ok))
        answer(relay, with({:ok, session} <- opened, do: Session.next(session, :infinity)))
      end)
    )
  end

  defp answer(relay, {:ok, result}) do
    with {:error, error} <- give(relay, result),
         do: send(relay, {:answer, {:error, Session.worker_down(error)}})

    Buffer.release_all(result, [])
  end

  defp answer(relay, other), do: send(relay, {:answer, other})

  # Sends `{:term, term, [{handle, on_gpu?}]}`, where each mat in the term is numbered in place of
  # its reference. The peer answers `:taken`, `{:failed, error}`, or `:unmappable` if it can neither
  # map nor copy them. That happens to mats that Python owns, so those are then cloned here.
  defp give(peer, term) do
    mats = Tree.leaves(term, @mat)
    numbered = Tree.replace(term, @mat, Enum.with_index(mats, &%{&1 | ref: &2, mark: nil}))

    with :unmappable <- offer(peer, numbered, mats),
         {:ok, clones} <- Tree.map_ok(mats, &Buffer.clone(&1, [])) do
      tap(offer(peer, numbered, clones), fn _ -> Buffer.release_all(clones, []) end)
    end
  end

  defp offer(peer, numbered, mats) do
    with {:ok, handles} <- Share.share_all(mats, ttl: :infinity, timeout: :infinity) do
      send(peer, {:term, numbered, Enum.zip_with(handles, mats, &{&1, &2.device != :host})})

      receive do
        :taken -> :ok
        {:failed, error} -> tap({:error, error}, fn _ -> Share.revoke_all(handles, []) end)
        :unmappable -> tap(:unmappable, fn _ -> Share.revoke_all(handles, []) end)
      end
    end
  end

  defp take(peer, may_ask_again? \\ true) do
    receive do
      {:answer, answer} ->
        answer

      {:term, numbered, handles} ->
        case open_handles(handles) do
          {:ok, mats} ->
            send(peer, :taken)
            places = for mat_struct(ref: index) <- Tree.leaves(numbered, @mat), do: mats[index]
            {:ok, Tree.replace(numbered, @mat, places)}

          {:error, error} ->
            again? = may_ask_again? and Copying.unmappable?(error)
            send(peer, if(again?, do: :unmappable, else: {:failed, error}))
            # After a failure the giver reports it: a proxy by an answer, a relay to its caller.
            take(peer, false)
        end
    end
  end

  # A mat that was on a GPU is copied to this node's default device, and a host mat to the host.
  defp open_handles(handles) do
    {gpu, host} = handles |> Enum.with_index() |> Enum.split_with(fn {{_, gpu?}, _} -> gpu? end)

    open =
      &OpenAll.open_all(Map.new(&1, fn {{it, _}, at} -> {at, it} end),
        device: &2,
        timeout: :infinity
      )

    with {:ok, on_host} <- open.(host, :host),
         {:ok, on_gpu} <- if(gpu == [], do: {:ok, %{}}, else: open.(gpu, Device.option!([]))),
         do: {:ok, Map.merge(on_host, on_gpu)}
  end
end

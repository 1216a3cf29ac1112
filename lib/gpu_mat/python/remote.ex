defmodule GpuMat.Python.Remote do
  @moduledoc false
  # A call or a stream on a pool of another node.
  #
  # A Python worker cannot copy over distribution, so a *proxy* on the pool's node opens the
  # arguments and makes a local call. On the caller's node a *relay* talks to the proxy, so that a
  # full link never suspends the caller. The two are linked, and the caller kills the relay when it
  # leaves. The proxy keeps the call's deadline too, in case the caller's node is stopped.
  #
  # Protocol: other nodes spawn `serve/5` by name. The relay gives it the request, and then sends
  # `:next` for each further item of a stream, or `:keep` when its caller has a new object.
  # Both sides send terms as `give/2` does.

  alias GpuMat.Error
  alias GpuMat.Args.Device
  alias GpuMat.Memory.Buffer
  alias GpuMat.Python.{Errors, Request, Session}
  alias GpuMat.Runtime.{Deadline, Result}
  alias GpuMat.Sharing.{Copying, OpenAll, Parcel, Share}

  @type t :: %__MODULE__{pool: pid(), relay: pid(), kind: Request.kind()}
  @typedoc "After `:lost`, nobody knows whether the script has seen the call."
  @type outcome :: Session.outcome() | {:lost, Error.t()}

  defstruct [:pool, :relay, :kind]

  @version 2
  @passed_on [:pool, :object, :owner, :metadata, :timeout, :retries, :alone?, :movable?]
  # How many ms past the deadline the caller waits for the pool's account of the time.
  @explanation 100

  @spec open(pid(), Request.t()) :: {outcome(), t()}
  def open(pool, request) do
    caller = self()
    relay = spawn(fn -> relay(caller, pool, request) end)
    session = %__MODULE__{pool: pool, relay: relay, kind: request.kind}
    {next(session, request), session}
  end

  @spec next(t(), Request.t()) :: outcome()
  def next(session, request) do
    deadline = with time when is_integer(time) <- request.deadline, do: time + @explanation

    case ask(session.relay, Deadline.left(deadline)) do
      {:raise, message} ->
        close(session, false)
        raise ArgumentError, message

      {:down, {:function_clause, [{__MODULE__, :serve, _, _} | _]}} ->
        {:refused, :gone, other_version(node(session.pool), node())}

      {:down, reason} ->
        why = inspect(reason, limit: 4)

        {:lost,
         %Error{
           reason: :unreachable,
           message: "the pool on #{node(session.pool)} was lost: #{why}"
         }}

      :timeout ->
        Request.timed_out(request, "#{node(session.pool)} did not answer")

      outcome ->
        outcome
    end
  end

  defp ask(relay, timeout) do
    id = :erlang.monitor(:process, relay, alias: :reply_demonitor)
    send(relay, {:next, id})

    receive do
      {^id, answer} -> answer
      {:DOWN, ^id, _, _, reason} -> {:down, reason}
    after
      timeout ->
        Process.demonitor(id, [:flush])
        receive(do: ({^id, answer} -> answer), after: (0 -> :timeout))
    end
  end

  @spec close(t(), boolean()) :: :ok
  def close(%{kind: :object} = session, true) do
    send(session.relay, :keep)
    :ok
  end

  def close(session, _complete?) do
    Process.exit(session.relay, :shutdown)
    :ok
  end

  defp other_version(older, newer),
    do: %Error{
      reason: :unsupported,
      message:
        "#{older} runs an older GpuMat, whose pool calls differ from those of #{newer}: upgrade it"
    }

  @spec relay(pid(), pid(), Request.t()) :: no_return()
  defp relay(caller, pool, request) do
    # The link passes the caller's exit on to the relay, wherever that is waiting.
    spawn_link(__MODULE__, :exit_with, [caller])
    to = receive(do: ({:next, to} -> to))
    %{kind: kind, function: function, deadline: deadline} = request

    proxy =
      Node.spawn_link(node(pool), __MODULE__, :serve, [@version, self(), pool, kind, function])

    # Each node has a clock of its own, so the deadline goes as the time that is left.
    send(proxy, {:request, Map.take(request, @passed_on), Deadline.left(deadline)})
    outcome = with :ok <- give(proxy, {request.args, request.kwargs}), do: take(proxy)
    send(to, {to, outcome})
    relay_items(proxy)
  end

  @spec exit_with(pid()) :: no_return()
  def exit_with(caller) do
    Process.monitor(caller)
    receive(do: (_down -> exit(:shutdown)))
  end

  @spec relay_items(pid()) :: no_return()
  defp relay_items(proxy) do
    # The last outcome's mats are the caller's now.
    :erlang.garbage_collect()

    receive do
      {:next, to} ->
        send(proxy, :next)
        send(to, {to, take(proxy)})

      :keep ->
        send(proxy, :keep)
    end

    relay_items(proxy)
  end

  @doc "The proxy. It stays in its pool until the relay ends, so a stopping pool waits for it."
  @spec serve(pos_integer(), pid(), pid(), Request.kind(), String.t()) :: no_return()
  def serve(@version, relay, pool, kind, function) do
    {fields, deadline} = receive(do: ({:request, fields, ms} -> {fields, Deadline.new(ms)}))

    with {:ok, {args, kwargs}} <- take(relay) do
      fields = Map.merge(fields, %{kind: kind, function: function, args: args, kwargs: kwargs})
      proxy(relay, pool, %{struct!(Request, fields) | deadline: deadline, linger?: true})
    end

    Process.sleep(:infinity)
  end

  def serve(version, relay, _pool, _kind, _function) when version < @version do
    send(relay, {:failed, other_version(node(relay), node())})
    Process.sleep(:infinity)
  end

  defp proxy(relay, pool, request) do
    {outcome, session} = Session.open(pool, request)
    Buffer.release_all({request.args, request.kwargs}, [])
    answer(relay, outcome, session)

    case request.kind do
      :call -> :ok
      :stream -> proxy_items(relay, session, %{request | args: [], kwargs: %{}})
      :object -> keep(session)
    end
  rescue
    error in ArgumentError -> send(relay, {:answer, {:raise, error.message}})
  end

  # The pool closes a new object unless its caller says that it has it.
  @spec keep(Session.t() | nil) :: no_return()
  defp keep(session) do
    receive(do: (:keep -> Session.close(session, true)))
    exit(:shutdown)
  end

  @spec proxy_items(pid(), Session.t() | nil, Request.t()) :: no_return()
  defp proxy_items(relay, session, request) do
    receive(do: (:next -> :ok))
    answer(relay, Session.next(session, Request.start(request)), session)
    proxy_items(relay, session, request)
  end

  defp answer(relay, {:ok, result}, _session) do
    with {:error, _} = error <- give(relay, result),
         do: send(relay, {:answer, Errors.of_reply(error)})

    Buffer.release_all(result, [])
  end

  defp answer(relay, other, session) do
    if session, do: Session.close(session, false)
    send(relay, {:answer, other})
  end

  # Sends `{:term, term, [{handle, on_gpu?}]}`, where each mat in the term is numbered in place of
  # its reference. The peer answers `:taken`, `{:failed, error}`, or `:unmappable` if it can neither
  # map nor copy them. That happens to mats that a worker owns, so those are then cloned here.
  defp give(peer, term) do
    {numbered, mats} = Parcel.split(term)

    with :unmappable <- offer(peer, numbered, mats),
         {:ok, clones} <- Result.map(mats, &Buffer.clone(&1, [])) do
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
            {:ok, Parcel.join(numbered, Enum.map(0..(map_size(mats) - 1)//1, &mats[&1]))}

          {:error, error} ->
            again? =
              may_ask_again? and (Copying.unmappable?(error) or error.reason == :owner_down)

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

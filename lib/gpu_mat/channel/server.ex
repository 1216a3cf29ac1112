defmodule GpuMat.Channel.Server do
  @moduledoc false
  # The process of a channel. It owns the ring's buffers and lends them to writers.
  # `GpuMat.Channel.Ring` decides who gets which frame, and couriers send the frames.
  #
  # Subscribers send no message when they release a frame. Instead each loan and each delivery
  # carries a *receipt*, a number that encodes the slot and its user. The NIF gives the receipt back
  # when the last handle and lease under it have ended, however they end. The server collects
  # returned receipts whenever it runs, and asks to be woken for them only while a borrower or a
  # frame is waiting.
  #
  # The server never signals another node itself, since a full link would suspend it.
  #
  # Protocol: subscribers may run other versions, so the calls `:info`, `:probe`, `:subscribe`,
  # `:subscriptions` and `:unsubscribe`, and their replies, must keep working.

  use GenServer
  alias GpuMat.Native
  alias GpuMat.Args.{Layout, Options, Type}
  alias GpuMat.Channel.{Borrowers, Courier, Probe, Ring}
  alias GpuMat.Memory.Buffer
  alias GpuMat.Native.{Call, Mat}
  alias GpuMat.Sharing.{Distribution, Share}

  @max_capacity 4096
  @loan Ring.loan_id()
  # The id in a probe's receipt. The subscribers' ids follow.
  @probe @loan + 1
  @finish_patience 1_000

  @spec start_link(keyword()) :: GenServer.on_start()
  def start_link(opts) do
    Options.check!(opts, [:name, :type, :shape, :capacity, :device, :pitch, :memory, :label])
    capacity = Options.get!(opts, :capacity, 4, {:range, 2..@max_capacity})
    placement = Keyword.take(opts, [:device, :pitch, :memory, :label]) ++ [label: opts[:name]]

    {type, shape} = {Type.normalize!(opts[:type]), Layout.shape!(opts[:shape])}
    new = &Buffer.new(type, shape, &1)
    # A loan that its borrower has dropped lasts while this process has a copy on its heap.
    # Hibernating collects that copy.
    GenServer.start_link(
      __MODULE__,
      {capacity, new, placement},
      [hibernate_after: 1_000] ++ Keyword.take(opts, [:name])
    )
  end

  @impl true
  def init({capacity, new, placement}) do
    Process.flag(:trap_exit, true)

    case allocate(capacity, new, placement) do
      {:ok, [{slot, revoked} | _] = slots, placement} ->
        {:ok,
         %{
           slots: slots |> Enum.map(&Call.unwrap!(Mat.to_native(elem(&1, 0)))) |> List.to_tuple(),
           probe: {[device: slot.device] ++ Keyword.take(placement, [:memory]), revoked},
           ring: Ring.new(capacity),
           returns: Native.returns_new(),
           borrowers: Borrowers.new(),
           subscribers: %{},
           # The id of each subscription's reference, and the subscriptions of each process.
           ids: %{},
           by_pid: %{},
           next_id: @probe + 1
         }}

      {:error, error} ->
        {:stop, error}
    end
  end

  defp allocate(capacity, new, placement) do
    with {:error, %{reason: :not_exportable}} <-
           allocate(capacity, new, placement ++ [memory: :vmm], []),
         do: allocate(capacity, new, placement, [])
  end

  defp allocate(0, _new, placement, slots), do: {:ok, slots, placement}

  defp allocate(count, new, placement, slots) do
    # The first share of a block exports it, which is too slow to leave to the first frames.
    with {:ok, slot} <- new.(placement),
         {:ok, handle} <- Share.share(slot, []),
         :ok <- Share.revoke(handle) do
      allocate(count - 1, new, placement, [{slot, handle} | slots])
    end
  end

  @impl true
  def handle_call({:loan, timeout, deadline}, from, state) do
    state = advance(state)

    case Borrowers.empty?(state.borrowers) and Ring.loan(state.ring) do
      {slot, ring} ->
        {:reply, loan(state, slot, from), %{state | ring: ring}}

      _must_wait ->
        borrowers = Borrowers.add(state.borrowers, {from, timeout}, deadline)
        {:noreply, advance(%{state | borrowers: borrowers})}
    end
  end

  def handle_call(:info, from, state) do
    state = advance(state)
    reply(from, {:ok, Ring.info(state.ring)}, state)
  end

  def handle_call(:probe, from, %{probe: {placement, _}} = state) do
    channel = self()

    spawn(fn ->
      case Probe.share_new(placement) do
        {:ok, _token} = ok -> GenServer.reply(from, ok)
        {:error, error} -> send(channel, {:probe_ring, from, error})
      end
    end)

    {:noreply, state}
  end

  # A released subscriber could not read the frames' handles if they have a later type. Any other
  # answers this refusal by asking again with its handle format.
  def handle_call({:subscribe, inlet, ref, mode, max_held}, {pid, _} = from, state) do
    {_ref, {type, _, _, _}} = elem(state.slots, 0)

    if Type.released?(type) do
      handle_call({:subscribe, inlet, ref, mode, max_held, 1}, from, state)
    else
      message =
        "the channel's frames have type #{inspect(type)}, which the GpuMat on #{node(pid)} lacks: " <>
          "upgrade it there"

      reply(from, Call.error(:unsupported, message), state)
    end
  end

  def handle_call({:subscribe, inlet, ref, mode, max_held, _format}, {pid, _} = from, state) do
    id = state.next_id

    case Ring.subscribe(state.ring, id, mode, max_held) do
      {:ok, ring} ->
        subscriber = %{pid: pid, ref: ref, courier: Courier.start_link(id, pid, inlet)}

        reply(from, :ok, %{
          state
          | ring: ring,
            subscribers: Map.put(state.subscribers, id, subscriber),
            ids: Map.put(state.ids, ref, id),
            by_pid: Map.update(state.by_pid, pid, %{ref => inlet}, &Map.put(&1, ref, inlet)),
            next_id: id + 1
        })

      {:error, needed} ->
        message =
          "the channel has a :capacity of #{state.ring.capacity} and this subscription would need " <>
            "#{needed}: one for the writer, the largest :max_held of the :every subscribers, and " <>
            "the :max_held of each :latest one"

        reply(from, Call.error(:limit, message), state)
    end
  end

  # Only subscribers of the first release ask this.
  def handle_call({:subscriptions, pid}, from, state),
    do: reply(from, for({ref, inlet} <- Map.get(state.by_pid, pid, %{}), do: {inlet, ref}), state)

  def handle_call({:unsubscribe, ref}, from, state) do
    case state.ids do
      # The courier replies, so that the reply follows its last frame.
      %{^ref => id} -> {:noreply, forget(state, id, fn -> GenServer.reply(from, :ok) end)}
      %{} -> reply(from, :ok, state)
    end
  end

  defp reply(from, answer, state) do
    Distribution.reply(from, answer)
    {:noreply, state}
  end

  @impl true
  def handle_cast({:publish, sealed, layout, meta}, state) do
    ring = Ring.publish(state.ring, Native.redeem(sealed), {layout, meta})
    {:noreply, advance(%{state | ring: ring})}
  end

  @impl true
  def handle_info(:returned, state), do: {:noreply, advance(state)}

  def handle_info({:lost, id}, state) when is_map_key(state.subscribers, id),
    do: {:noreply, forget(state, id, fn -> :ok end)}

  def handle_info({:EXIT, _pid, reason}, state) when reason != :normal, do: {:stop, reason, state}

  def handle_info({:borrower_down, ref, _, _, _}, state),
    do: {:noreply, %{state | borrowers: elem(Borrowers.remove(state.borrowers, ref), 1)}}

  def handle_info({:overdue, ref}, state) do
    state = advance(state)
    {borrower, borrowers} = Borrowers.remove(state.borrowers, ref)

    with {from, timeout} <- borrower do
      message =
        "no frame was free within #{timeout} ms: subscribers or other loans hold all #{state.ring.capacity}"

      GenServer.reply(from, Call.error(:timeout, message))
    end

    {:noreply, %{state | borrowers: borrowers}}
  end

  def handle_info({:probe_ring, from, error}, %{probe: {_, revoked}} = state) do
    state = advance(state)

    case Ring.take_readable(state.ring) do
      {slot, ring} ->
        token = Probe.share_slot(elem(state.slots, slot), receipt(state, @probe, slot))
        reply(from, token, %{state | ring: ring})

      nil ->
        reply(from, {:error, %{error | handle: revoked}}, state)
    end
  end

  def handle_info(_other, state), do: {:noreply, state}

  @impl true
  def terminate(_reason, state) do
    # Send every frame that still waits. Their handles keep the buffers after the channel has ended.
    deliver(state, :all)
    Courier.finish(for({_, it} <- state.subscribers, do: it.courier), @finish_patience)
    for {ref, _} <- Tuple.to_list(state.slots), do: Call.run(&Native.release(&1, ref, nil))
  end

  defp forget(state, id, done) do
    {%{pid: pid, ref: ref, courier: courier}, subscribers} = Map.pop!(state.subscribers, id)
    Courier.cancel(courier, done)
    others = Map.delete(state.by_pid[pid], ref)

    advance(%{
      state
      | ring: Ring.unsubscribe(state.ring, id),
        subscribers: subscribers,
        ids: Map.delete(state.ids, ref),
        by_pid:
          if(others == %{},
            do: Map.delete(state.by_pid, pid),
            else: %{state.by_pid | pid => others}
          )
    })
  end

  # Takes back the returned receipts, sends the frames that are due, and lends the free slots. If a
  # borrower or a frame is left waiting, the NIF sends `:returned` with the next receipt.
  defp advance(state), do: advance(state, Native.take_returns(state.returns, false))

  defp advance(state, returned) do
    ring =
      Enum.reduce(
        returned,
        state.ring,
        &Ring.returned(&2, div(&1, @max_capacity), rem(&1, @max_capacity))
      )

    state = %{state | ring: ring} |> deliver(:due) |> lend()

    with true <- not Borrowers.empty?(state.borrowers) or Ring.backlog?(state.ring),
         [_ | _] = returned <- Native.take_returns(state.returns, true) do
      advance(state, returned)
    else
      _ -> state
    end
  end

  defp lend(state) do
    with false <- Borrowers.empty?(state.borrowers), {slot, ring} <- Ring.loan(state.ring) do
      {{from, _timeout}, borrowers} = Borrowers.pop(state.borrowers)
      GenServer.reply(from, loan(state, slot, from))
      lend(%{state | ring: ring, borrowers: borrowers})
    else
      _nobody_waits_or_nothing_is_free -> state
    end
  end

  defp loan(state, slot, {pid, _tag}) do
    {_, layout} = mat = elem(state.slots, slot)
    {:ok, made} = Native.loan(mat, receipt(state, @loan, slot), pid)
    {:ok, %{Mat.from_native(made, layout) | origin: :allocated}}
  end

  defp deliver(state, which) do
    {deliveries, ring} = Ring.deliveries(state.ring, which)

    for {id, {seq, slot, {layout, meta}}, skipped} <- deliveries do
      {ref, _whole} = elem(state.slots, slot)
      frame = {{ref, layout}, seq, skipped, meta}
      Courier.deliver(state.subscribers[id].courier, frame, receipt(state, id, slot))
    end

    %{state | ring: ring}
  end

  defp receipt(state, id, slot), do: {state.returns, id * @max_capacity + slot}
end

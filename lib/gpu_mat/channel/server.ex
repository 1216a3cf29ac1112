defmodule GpuMat.Channel.Server do
  @moduledoc false
  # The process of a channel. `GpuMat.Channel.Ring` decides; this lends, and couriers send.
  #
  # Subscribers do not report releases. Each loan and each delivery carries a receipt, whose
  # number the NIF returns when the last handle and lease under it have ended, however they end.
  # The server takes those numbers whenever it runs, and asks to be woken only while it is stuck.
  #
  # Subscribers on other nodes may run other versions: keep the messages to and from them working.

  use GenServer
  alias GpuMat.{Buffer, Call, Layout, Mat, Native, Options, Type}
  alias GpuMat.Channel.{Courier, Ring}

  @max_capacity 4096
  # The id in a loan's receipt.
  @loan 0
  @finish_timeout 1_000

  @spec start_link(keyword()) :: GenServer.on_start()
  def start_link(opts) do
    Options.check!(opts, [:name, :type, :shape, :capacity, :device, :pitch, :memory, :label])
    capacity = Options.get!(opts, :capacity, 4, {:range, 2..@max_capacity})
    placement = Keyword.take(opts, [:device, :pitch, :memory, :label]) ++ [label: opts[:name]]

    {type, shape} = {Type.normalize!(opts[:type]), Layout.shape!(opts[:shape])}
    new = &Buffer.new(type, shape, placement ++ &1)
    # Hibernating drops this process's copy of a loan that its borrower has dropped.
    GenServer.start_link(
      __MODULE__,
      {capacity, new},
      [hibernate_after: 1_000] ++ Keyword.take(opts, [:name])
    )
  end

  @impl true
  def init({capacity, new}) do
    Process.flag(:trap_exit, true)

    case allocate(capacity, new) do
      {:ok, slots} ->
        {:ok,
         %{
           slots: slots |> Enum.map(&Call.unwrap!(Mat.to_native(&1))) |> List.to_tuple(),
           device: hd(slots).device,
           ring: Ring.new(capacity),
           returns: Native.returns_new(),
           borrowers: :queue.new(),
           subscribers: %{},
           next_id: @loan + 1
         }}

      {:error, error} ->
        {:stop, error}
    end
  end

  defp allocate(capacity, new) do
    with {:error, %{reason: :not_exportable}} <- allocate(capacity, new, [memory: :vmm], []),
         do: allocate(capacity, new, [], [])
  end

  defp allocate(0, _new, _opts, slots), do: {:ok, slots}

  defp allocate(count, new, opts, slots) do
    # The first share of a block exports it, which is too slow to leave to the first frames.
    with {:ok, slot} <- new.(opts),
         {:ok, handle} <- GpuMat.share(slot),
         :ok <- GpuMat.revoke(handle) do
      allocate(count - 1, new, opts, [slot | slots])
    end
  end

  @impl true
  def handle_call({:loan, timeout}, from, state) do
    state = advance(%{state | borrowers: :queue.in(from, state.borrowers)})

    if timeout != :infinity and :queue.peek_r(state.borrowers) == {:value, from},
      do: Process.send_after(self(), {:overdue, from, timeout}, timeout)

    {:noreply, state}
  end

  def handle_call(:info, _from, state) do
    state = advance(state)
    {:reply, {:ok, Ring.info(state.ring)}, state}
  end

  def handle_call(:probe, _from, state) do
    token =
      with {:ok, mat} <- Buffer.new(:u8, {1}, device: state.device),
           {:ok, handle} <- GpuMat.share(mat, move: true, ttl: 5_000),
           do: {:ok, handle.token}

    {:reply, token, state}
  end

  def handle_call({:subscribe, inlet, ref, mode, max_held}, {pid, _}, %{next_id: id} = state) do
    case Ring.subscribe(state.ring, id, mode, max_held) do
      {:ok, ring} ->
        courier = Courier.start_link(pid, inlet, state.slots)

        subscriber = %{
          pid: pid,
          ref: ref,
          inlet: inlet,
          courier: courier,
          monitor: Process.monitor(inlet)
        }

        {:reply, :ok,
         %{
           state
           | ring: ring,
             subscribers: Map.put(state.subscribers, id, subscriber),
             next_id: id + 1
         }}

      {:error, needed} ->
        message =
          "the channel has a :capacity of #{state.ring.capacity} and this subscription would need " <>
            "#{needed}: one for the writer, the largest :max_held of the :every subscribers, and " <>
            "the :max_held of each :latest one"

        {:reply, Call.error(:limit, message), state}
    end
  end

  def handle_call({:subscriptions, pid}, _from, state) do
    {:reply, for({_, %{pid: ^pid} = it} <- state.subscribers, do: {it.inlet, it.ref}), state}
  end

  # The courier replies, so that the reply follows its last frame.
  def handle_call({:unsubscribe, ref}, from, state) do
    {:noreply, forget(state, &(&1.ref == ref), fn -> GenServer.reply(from, :ok) end)}
  end

  @impl true
  def handle_cast({:publish, sealed, meta}, state) do
    state = %{state | ring: Ring.publish(state.ring, Native.redeem(sealed), meta)}
    {:noreply, advance(state)}
  end

  @impl true
  def handle_info(:returned, state), do: {:noreply, advance(state)}

  def handle_info({:DOWN, monitor, _, _, _}, state),
    do: {:noreply, forget(state, &(&1.monitor == monitor), fn -> :ok end)}

  def handle_info({:EXIT, _pid, reason}, state) when reason != :normal, do: {:stop, reason, state}

  def handle_info({:overdue, from, timeout}, state) do
    state = advance(state)

    if :queue.member(from, state.borrowers) do
      message =
        "no frame was free within #{timeout} ms: subscribers or other loans hold all #{state.ring.capacity}"

      GenServer.reply(from, Call.error(:timeout, message))
    end

    {:noreply, %{state | borrowers: :queue.delete(from, state.borrowers)}}
  end

  def handle_info(_other, state), do: {:noreply, state}

  @impl true
  def terminate(_reason, state) do
    # What was published is not lost: handles keep their buffers.
    deliver(state, :all)

    for {_, %{courier: courier}} <- state.subscribers,
        do: Courier.finish(courier, @finish_timeout)

    for {ref, _} <- Tuple.to_list(state.slots), do: Call.run(&Native.release(&1, ref, nil))
  end

  defp forget(state, matches?, done) do
    case Enum.find(state.subscribers, &matches?.(elem(&1, 1))) do
      {id, subscriber} ->
        Process.demonitor(subscriber.monitor, [:flush])
        Courier.cancel(subscriber.courier, done)

        advance(%{
          state
          | ring: Ring.unsubscribe(state.ring, id),
            subscribers: Map.delete(state.subscribers, id)
        })

      nil ->
        tap(state, fn _ -> done.() end)
    end
  end

  # Does all that can be done now. If something is left waiting, the next return wakes us.
  defp advance(state), do: advance(state, Native.take_returns(state.returns, false))

  defp advance(state, returned) do
    ring =
      Enum.reduce(
        returned,
        state.ring,
        &Ring.returned(&2, div(&1, @max_capacity), rem(&1, @max_capacity))
      )

    state = %{state | ring: ring} |> deliver(:due) |> lend()

    with true <- not :queue.is_empty(state.borrowers) or Ring.backlog?(state.ring),
         [_ | _] = returned <- Native.take_returns(state.returns, true) do
      advance(state, returned)
    else
      _ -> state
    end
  end

  defp lend(state) do
    with {{:value, {pid, _} = from}, borrowers} <- :queue.out(state.borrowers),
         {slot, ring} <- Ring.loan(state.ring) do
      {_, layout} = mat = elem(state.slots, slot)
      {:ok, made} = Native.loan(mat, receipt(state, @loan, slot), pid)
      GenServer.reply(from, {:ok, %{Mat.from_native(made, layout) | origin: :allocated}})
      lend(%{state | ring: ring, borrowers: borrowers})
    else
      _nobody_waits_or_nothing_is_free -> state
    end
  end

  defp deliver(state, which) do
    {deliveries, ring} = Ring.deliveries(state.ring, which)

    for {id, {_, slot, _} = frame, skipped} <- deliveries do
      Courier.deliver(state.subscribers[id].courier, frame, skipped, receipt(state, id, slot))
    end

    %{state | ring: ring}
  end

  defp receipt(state, id, slot), do: {state.returns, id * @max_capacity + slot}
end

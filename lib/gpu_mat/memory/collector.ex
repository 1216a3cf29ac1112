defmodule GpuMat.Memory.Collector do
  @moduledoc false
  # Garbage collects the processes that have had mats, when memory is short here or on a node
  # whose buffers we hold. All requests that are waiting share one sweep.
  #
  # A process in a dirty NIF is collected only when that returns. So a sweep waits for a bounded
  # time, and does not ask again a process that has yet to answer.

  use GenServer
  alias GpuMat.Native
  alias GpuMat.Native.Mark
  alias GpuMat.Runtime.Deadline

  @patience 250

  @spec start_link(term()) :: GenServer.on_start()
  def start_link(_arg), do: GenServer.start_link(__MODULE__, nil, name: __MODULE__)

  @doc "Sweeps this node, and returns when that is done or the deadline has passed."
  @spec collect(Deadline.t()) :: :ok
  def collect(deadline) do
    GenServer.call(__MODULE__, :collect, Deadline.left(deadline))
  catch
    :exit, {:timeout, _} ->
      :ok

    :exit, _not_running ->
      Task.await(Task.async(fn -> sweep(%{}) end), :infinity)
      :ok
  end

  @impl true
  def init(nil) do
    Native.become_collector()
    {:ok, %{answers: [], late: %{}}}
  end

  @impl true
  def handle_call(:collect, from, state), do: enqueue(fn -> GenServer.reply(from, :ok) end, state)

  @impl true
  def handle_info({:collect, request}, state),
    do: enqueue(fn -> Native.collected(request) end, state)

  def handle_info(:sweep, state) do
    late = sweep(state.late)
    Enum.each(state.answers, & &1.())
    {:noreply, %{answers: [], late: late}}
  end

  def handle_info({:garbage_collect, pid, _alive?}, state),
    do: {:noreply, %{state | late: Map.delete(state.late, pid)}}

  def handle_info(_other, state), do: {:noreply, state}

  defp enqueue(answer, state) do
    if state.answers == [], do: send(self(), :sweep)
    {:noreply, %{state | answers: [answer | state.answers]}}
  end

  # Returns the processes that have not answered yet, as the keys of a map. A MapSet would need the
  # module `:sets`, which cannot be loaded when the node has run out of descriptors.
  defp sweep(late) do
    asked =
      for pid <- Process.list(),
          pid != self() and not is_map_key(late, pid) and Mark.carried_by?(pid),
          into: %{},
          do: {pid, :erlang.garbage_collect(pid, async: pid)}

    unanswered = await(asked, late, Deadline.new(@patience))
    # Destructors run after the collection, when each scheduler next has a moment.
    Process.sleep(1)
    unanswered
  end

  defp await(asked, late, deadline) do
    receive do
      {:garbage_collect, pid, _alive?} ->
        await(Map.delete(asked, pid), Map.delete(late, pid), deadline)
    after
      if(asked == %{}, do: 0, else: Deadline.left(deadline)) ->
        Map.merge(asked, late)
    end
  end
end

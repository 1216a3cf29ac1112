defmodule GpuMat.Channel.Subscriber do
  @moduledoc false
  # Starts and ends subscriptions. This runs in the subscribing process, which may be on any node.

  alias GpuMat.Args.Options
  alias GpuMat.Channel.{Client, Inlet, Probe, Receiver, Subscription}
  alias GpuMat.Native.Call
  alias GpuMat.Runtime.Deadline
  alias GpuMat.Sharing.{Address, Distribution, Open}

  @handle_format 2

  @spec subscribe(GenServer.server(), keyword()) :: Call.result(Subscription.t())
  def subscribe(channel, opts) do
    {mode, max_held, open} = options!(opts)
    deadline = Address.deadline!(opts)

    with {:ok, pid} <- Address.whereis(channel, deadline, Address.silence(opts)),
         :ok <- probe(pid, open[:copy], deadline) do
      {inlet, ref} = Inlet.start(pid, channel)

      case request(pid, {:subscribe, inlet, ref, mode, max_held}, deadline) do
        :ok -> {:ok, %Subscription{ref: ref, channel: pid, inlet: inlet, open: open}}
        error -> tap(error, fn _ -> close(inlet, ref, deadline) end)
      end
    end
  end

  # A released channel knows only the short request, so the format is named only if that is refused.
  defp request(pid, request, deadline) do
    with {:error, %{reason: :unsupported}} <- Client.call(pid, request, deadline),
         do: Client.call(pid, Tuple.insert_at(request, 5, @handle_format), deadline)
  end

  @doc "Checks `subscribe/2`'s options. Returns the mode, `:max_held` and the options for opening."
  @spec options!(keyword()) :: {:every | :latest, pos_integer(), keyword()}
  def options!(opts) do
    Options.check!(opts, [:mode, :max_held, :copy, :device, :timeout])

    open =
      [copy: Options.get!(opts, :copy, :never, {:in, [:never, :auto]})] ++
        Keyword.take(opts, [:device])

    Open.check!(open)

    {Options.get!(opts, :mode, :every, {:in, [:every, :latest]}),
     Options.get!(opts, :max_held, 1, :count), open}
  end

  defp probe(pid, copy, _deadline) when node(pid) == node() or copy == :auto, do: :ok
  defp probe(pid, :never, deadline), do: Probe.check(Client.call(pid, :probe, deadline), deadline)

  @spec unsubscribe(Subscription.t() | GenServer.server(), keyword()) :: :ok
  def unsubscribe(subscription_or_channel, opts) do
    deadline = opts |> Options.check!([:timeout]) |> Address.deadline!()
    subscriptions = subscriptions(subscription_or_channel, deadline)

    # Extended once for all the subscriptions, or each would add to the caller's wait.
    deadline = Deadline.at_least(deadline)

    Enum.each(subscriptions, fn {pid, inlet, ref} ->
      Distribution.call(pid, {:unsubscribe, ref}, deadline)
      close(inlet, ref, deadline)
    end)
  end

  defp subscriptions(%Subscription{} = it, _deadline), do: [{it.channel, it.inlet, it.ref}]

  defp subscriptions(channel, deadline) do
    own = Inlet.started()

    case Address.whereis(channel, deadline, :timeout) do
      {:ok, pid} -> for {ref, {inlet, ^pid, _name}} <- own, do: {pid, inlet, ref}
      {:error, _} -> for {ref, {inlet, pid, ^channel}} <- own, do: {pid, inlet, ref}
    end
  end

  # If the channel never got the request to unsubscribe, it learns of it from the inlet's exit.
  defp close(inlet, ref, deadline) do
    Process.demonitor(ref)
    Inlet.stop(inlet, ref, Deadline.at_least(deadline))
    Receiver.flush(ref, deadline)
  end
end

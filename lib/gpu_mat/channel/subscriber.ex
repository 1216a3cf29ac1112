defmodule GpuMat.Channel.Subscriber do
  @moduledoc false
  # Starts and ends subscriptions. This runs in the subscribing process, which may be on any node.

  alias GpuMat.Native
  alias GpuMat.Args.Options
  alias GpuMat.Channel.{Client, Inlet, Probe, Receiver, Subscription}
  alias GpuMat.Native.Call
  alias GpuMat.Runtime.{Config, Deadline, Result}
  alias GpuMat.Sharing.{Address, Distribution, Open}

  @handle_format 2

  @spec subscribe(GenServer.server(), keyword()) :: Result.t(Subscription.t())
  def subscribe(channel, opts) do
    {mode, max_held, open} = options!(opts)
    deadline = Address.deadline!(opts)

    with {:ok, pid} <- Address.whereis(channel, deadline, Address.silence(opts)),
         :ok <- probe(pid, open[:copy], deadline),
         :unattached <- join(Inlet.start(pid, channel, open), mode, max_held, deadline),
         do: relay(Inlet.start(pid, channel, open), mode, max_held, deadline)
  end

  defp join(%{channel: pid} = it, mode, max_held, deadline) do
    mailbox = if node(pid) == node(), do: it.mailbox

    with {:ok, reserved} <-
           Client.call(pid, {:join, it.inlet, it.ref, mode, max_held, mailbox}, deadline),
         :ok <- if(mailbox, do: :ok, else: attach(it, reserved, deadline)) do
      Inlet.run(it, :direct)
      {:ok, it}
    else
      failure -> tap(failure, fn _ -> close(it, deadline) end)
    end
  end

  defp attach(it, reserved, deadline) do
    timeout = Deadline.ms(Deadline.at_least(deadline))

    case Call.run(&Native.mailbox_attach(&1, it.mailbox, reserved, timeout, Config.place())) do
      {:ok, nil} ->
        :ok

      {:error, %{reason: :timeout}} = error ->
        error

      # The channel is on another machine, say. Its place must be free before the next request.
      {:error, _} ->
        with :ok <- Client.call(it.channel, {:unsubscribe, it.ref}, deadline), do: :unattached
    end
  end

  defp relay(it, mode, max_held, deadline) do
    request = {:subscribe, it.inlet, it.ref, mode, max_held, @handle_format}

    case Client.call(it.channel, request, deadline) do
      :ok ->
        Inlet.run(it, :relayed)
        # A frame that is copied early would not be the latest.
        {:ok, %{it | copies_ahead?: mode == :every and max_held > 1 and it.open[:copy] == :auto}}

      error ->
        tap(error, fn _ -> close(it, deadline) end)
    end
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

    Enum.each(subscriptions, fn it ->
      Distribution.call(it.channel, {:unsubscribe, it.ref}, deadline)
      close(it, deadline)
    end)
  end

  defp subscriptions(%Subscription{} = it, _deadline), do: [it]

  defp subscriptions(channel, deadline) do
    own = Map.values(Inlet.started())

    case Address.whereis(channel, deadline, :timeout) do
      {:ok, pid} -> for {%{channel: ^pid} = it, _name} <- own, do: it
      {:error, _} -> for {it, ^channel} <- own, do: it
    end
  end

  # If the channel never got the request to unsubscribe, it learns of it from the inlet's exit.
  defp close(subscription, deadline) do
    Process.demonitor(subscription.ref)
    Inlet.stop(subscription, Deadline.at_least(deadline))
    Receiver.flush(subscription.ref, deadline)
  end
end

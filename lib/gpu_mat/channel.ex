defmodule GpuMat.Channel do
  @moduledoc """
  A publisher of frames from a fixed ring of buffers, to subscribers on any nodes.

      iex> {:ok, channel} = GpuMat.Channel.start_link(type: :u8, shape: {2, 2}, capacity: 2)
      iex> {:ok, subscription} = GpuMat.Channel.subscribe(channel)
      iex> {:ok, frame} = GpuMat.Channel.loan(channel)
      iex> GpuMat.fill!(frame, 9)
      iex> :ok = GpuMat.Channel.publish(channel, frame, %{exposure: 20})
      iex> {:ok, frame, meta} = GpuMat.Channel.recv(subscription)
      iex> {GpuMat.download!(frame), meta, frame.frame}
      {<<9, 9, 9, 9>>, %{exposure: 20}, %{seq: 1, skipped: 0}}
      iex> GpuMat.release(frame)
      iex> GenServer.stop(channel)
      :ok

  In a supervision tree:

      {GpuMat.Channel, name: Camera, type: :u8, shape: {1080, 1920, 3}, capacity: 8}

  A subscriber gets read-only mats. Their field `frame` has `seq`, which counts published frames
  from 1, and `skipped`, the number that this subscriber missed just before. **Release each
  frame**: its buffer is not loaned again until every subscriber has.

  A `channel` is a pid or any name that `GenServer` accepts. One that is not running gives
  `:unreachable`.
  """

  alias GpuMat.{
    Address,
    Buffer,
    Call,
    CudaStream,
    Error,
    Handle,
    Mat,
    Native,
    Open,
    Options,
    Share
  }

  alias GpuMat.Channel.{Frames, Inlet, Server, Subscription}

  @typedoc "The last element of a `{:gpu_mat_frame, ref, delivery}` message."
  @opaque delivery :: {binary(), pos_integer(), non_neg_integer(), term()}

  @default_timeout 5_000

  @doc """
  Starts a channel and allocates its ring, with `memory: :vmm` where the GPU supports that.

    * `:type`, `:shape` - of a frame; required
    * `:capacity` - the number of buffers, from 2 to 4,096; 4 by default
    * `:name` - as for `GenServer`
    * `:device`, `:pitch`, `:memory`, `:label` - as for `GpuMat.new/3`; the label defaults to the name
  """
  @spec start_link(keyword()) :: GenServer.on_start()
  defdelegate start_link(opts), to: Server

  @doc """
  A child specification whose id is the channel's name.

      iex> GpuMat.Channel.child_spec(name: Camera, type: :u8, shape: {2}).id
      Camera
  """
  @spec child_spec(keyword()) :: Supervisor.child_spec()
  def child_spec(opts),
    do: %{id: opts[:name] || __MODULE__, start: {__MODULE__, :start_link, [opts]}}

  @doc """
  A writable frame, once one is free. It holds an older frame's bytes. For the channel's own node.

  The loan ends with `publish/4`, with `GpuMat.release/2`, or when the caller exits.
  """
  @spec loan(GenServer.server(), timeout()) :: GpuMat.result(GpuMat.t())
  def loan(channel, timeout \\ @default_timeout) do
    Options.cast!(timeout, :timeout, :timeout)
    with {:ok, pid} <- here(channel), do: call(pid, {:loan, timeout})
  end

  @doc """
  Waits for the writes to a loaned frame, releases it, and sends it to the subscribers with `meta`.
  A mat that is no loan from this channel gives `:foreign_frame`. Takes `:stream`.
  """
  @spec publish(GenServer.server(), GpuMat.t(), term(), keyword()) :: GpuMat.status()
  def publish(channel, frame, meta \\ nil, opts \\ []) do
    stream = CudaStream.only_option!(opts)

    with {:ok, pid} <- here(channel),
         {:ok, ref} <- Mat.ref(frame),
         {:ok, sealed} <- Call.run(&Native.end_loan(&1, ref, pid, stream)) do
      GenServer.cast(pid, {:publish, sealed, meta})
    end
  end

  @doc """
  Subscribes the caller to the frames that are published from now on, until `unsubscribe/1` or
  its exit.

    * `:mode` - `:every` (default) gets all frames, and makes `loan/2` wait when it falls behind.
      `:latest` gets the newest frame whenever it has room, and never holds up the publisher
    * `:max_held` - how many frames it has at once, in its mailbox or opened; 1 by default
    * `:copy` - `:auto` allows copies where the ring cannot be mapped, as on another machine.
      With `:never`, the default, subscribing from there gives `:not_exportable` or `:wrong_device`
    * `:device` - where copies go

  The ring must have one buffer for the writer, the largest `:max_held` of the `:every`
  subscribers, and the `:max_held` of each `:latest` one. Otherwise this gives `:limit`.

  Frames come from `recv/2`. A `GenServer` matches `{:gpu_mat_frame, ref, delivery}` in
  `handle_info/2` instead, and calls `open/2`.
  """
  @spec subscribe(GenServer.server(), keyword()) :: GpuMat.result(Subscription.t())
  def subscribe(channel, opts \\ []) do
    {mode, max_held, open} = subscription!(opts)

    with {:ok, pid} <- Address.whereis(channel), :ok <- probe(pid, open[:copy]) do
      {inlet, ref} = Inlet.start(pid)

      case call(pid, {:subscribe, inlet, ref, mode, max_held}) do
        :ok -> {:ok, %Subscription{ref: ref, channel: pid, inlet: inlet, open: open}}
        error -> tap(error, fn _ -> close(inlet, ref) end)
      end
    end
  end

  defp subscription!(opts) do
    Options.check!(opts, [:mode, :max_held, :copy, :device])

    open =
      [copy: Options.get!(opts, :copy, :never, {:in, [:never, :auto]})] ++
        Keyword.take(opts, [:device])

    Open.check!(open)

    {Options.get!(opts, :mode, :every, {:in, [:every, :latest]}),
     Options.get!(opts, :max_held, 1, :count), open}
  end

  defp probe(pid, copy) when node(pid) == node() or copy == :auto, do: :ok

  defp probe(pid, :never) do
    with {:ok, token} <- call(pid, :probe) do
      case Open.open_token(token, copy: :never) do
        {:ok, mat} ->
          Buffer.release(mat)

        {:error, error} ->
          Share.revoke(Handle.from_binary!(token))
          reason = if error.reason == :unreachable, do: :not_exportable, else: error.reason

          {:error,
           %{
             error
             | reason: reason,
               message: "#{error.message}; subscribe with copy: :auto to get copies"
           }}
      end
    end
  end

  @doc """
  Ends a subscription, or all of the caller's to a channel, and empties the mailbox of its frames.
  Frames that were opened stay valid.
  """
  @spec unsubscribe(Subscription.t() | GenServer.server()) :: :ok
  def unsubscribe(%Subscription{channel: pid, inlet: inlet, ref: ref}),
    do: unsubscribe(pid, {inlet, ref})

  def unsubscribe(channel) do
    with {:ok, pid} <- Address.whereis(channel),
         own when is_list(own) <- call(pid, {:subscriptions, self()}) do
      Enum.each(own, &unsubscribe(pid, &1))
    end

    :ok
  end

  defp unsubscribe(pid, {inlet, ref}) do
    call(pid, {:unsubscribe, ref})
    close(inlet, ref)
  end

  defp close(inlet, ref) do
    Process.demonitor(ref)
    Inlet.stop(inlet)
    flush(ref)
  end

  defp flush(ref) do
    receive do
      {:gpu_mat_frame, ^ref, {token, _, _, _}} ->
        # A channel that is running has done this already.
        Share.revoke_here(token)
        flush(ref)

      {:DOWN, ^ref, _, _, _} ->
        flush(ref)
    after
      0 -> :ok
    end
  end

  @doc """
  The next frame and its `meta`.

  After the last frame it gives `:closed` if the channel was stopped, `:owner_down` if it crashed,
  and `:unreachable` if its node was lost.
  """
  @spec recv(Subscription.t(), timeout()) :: {:ok, GpuMat.t(), term()} | {:error, Error.t()}
  def recv(subscription, timeout \\ @default_timeout)

  def recv(%Subscription{ref: ref} = subscription, timeout) do
    receive do
      {:gpu_mat_frame, ^ref, delivery} ->
        open(subscription, delivery)

      {:DOWN, ^ref, _, _, reason} = down ->
        # Put back, so that the next call says the same.
        send(self(), down)
        ended(reason)
    after
      Options.cast!(timeout, :timeout, :timeout) ->
        Call.error(:timeout, "no frame arrived within #{timeout} ms")
    end
  end

  def recv(other, _timeout), do: Options.malformed!("a subscription", other)

  defp ended(:noconnection),
    do: Call.error(:unreachable, "the link to the channel's node was lost")

  defp ended(reason) when reason in [:normal, :shutdown] or elem(reason, 0) == :shutdown,
    do: Call.error(:closed, "the channel has stopped")

  defp ended(reason),
    do: Call.error(:owner_down, "the channel crashed: #{inspect(reason, limit: 4)}")

  @doc """
  Opens the `delivery` of a `{:gpu_mat_frame, ref, delivery}` message.

      iex> {:ok, channel} = GpuMat.Channel.start_link(type: :u8, shape: {2}, capacity: 2)
      iex> subscription = GpuMat.Channel.subscribe!(channel)
      iex> GpuMat.Channel.publish!(channel, GpuMat.Channel.loan!(channel), :first)
      iex> {:ok, frame, meta} = receive(do: ({:gpu_mat_frame, _ref, delivery} -> GpuMat.Channel.open(subscription, delivery)))
      iex> {frame.frame.seq, meta}
      {1, :first}
      iex> GpuMat.Channel.unsubscribe(subscription)
      :ok
  """
  @spec open(Subscription.t(), delivery()) :: {:ok, GpuMat.t(), term()} | {:error, Error.t()}
  def open(%Subscription{open: opts}, {token, seq, skipped, meta}) when is_binary(token) do
    case Open.open_token(token, opts) do
      {:ok, mat} ->
        {:ok, %{mat | frame: %{seq: seq, skipped: skipped}}, meta}

      {:error, error} ->
        # Or it would count against :max_held for as long as the subscription lasts.
        with {:ok, handle} <- Handle.from_binary(token), do: spawn(Share, :revoke, [handle])
        {:error, %{error | meta: meta}}
    end
  end

  def open(subscription, delivery),
    do: Options.malformed!("a subscription and its delivery", {subscription, delivery})

  @doc """
  An `Enumerable` of `{frame, meta}`. It subscribes when it is run, and releases each frame when
  the next is taken: clone or download what must last longer.

  It ends when the channel is stopped, and raises `GpuMat.Error` on any other failure. Takes the
  options of `subscribe/2`, and:

    * `:resubscribe` - `true` waits for a channel that is not running, and goes on after it
      restarts. `seq` then starts again from 1
    * `:timeout` - the longest wait for a frame; `:infinity` by default

  ## Examples

      iex> {:ok, channel} = GpuMat.Channel.start_link(type: :u8, shape: {2}, capacity: 2)
      iex> task = Task.async(fn -> Enum.map(GpuMat.Channel.stream(channel), &elem(&1, 1)) end)
      iex> Enum.find(Stream.interval(1), fn _ -> GpuMat.Channel.info!(channel).subscribers == 1 end)
      iex> for n <- 1..3, do: GpuMat.Channel.publish!(channel, GpuMat.Channel.loan!(channel), n)
      iex> GenServer.stop(channel)
      iex> Task.await(task)
      [1, 2, 3]
  """
  @spec stream(GenServer.server(), keyword()) :: Enumerable.t()
  def stream(channel, opts \\ []) do
    Options.check!(opts, [:resubscribe, :timeout, :mode, :max_held, :copy, :device])
    {own, opts} = Keyword.split(opts, [:resubscribe, :timeout])
    subscription!(opts)

    config = %{
      subscribe: fn -> subscribe(channel, opts) end,
      resubscribe?: Options.get!(own, :resubscribe, false, :boolean),
      timeout: Options.get!(own, :timeout, :infinity, :timeout)
    }

    Frames.stream(config)
  end

  @doc """
  A map of the channel's `capacity`, its `free` buffers, its number of `subscribers`, and the
  `seq` of the last published frame.

      iex> {:ok, channel} = GpuMat.Channel.start_link(type: :u8, shape: {2}, capacity: 2)
      iex> GpuMat.Channel.info(channel)
      {:ok, %{capacity: 2, free: 2, subscribers: 0, seq: 0}}
  """
  @spec info(GenServer.server()) :: GpuMat.result(%{atom() => non_neg_integer()})
  def info(channel), do: call(channel, :info)

  @doc "Like `info/1`, but raises."
  @spec info!(GenServer.server()) :: %{atom() => non_neg_integer()}
  def info!(channel), do: Call.unwrap!(info(channel))

  @doc "Like `loan/2`, but raises."
  @spec loan!(GenServer.server(), timeout()) :: GpuMat.t()
  def loan!(channel, timeout \\ @default_timeout), do: Call.unwrap!(loan(channel, timeout))

  @doc "Like `publish/4`, but raises."
  @spec publish!(GenServer.server(), GpuMat.t(), term(), keyword()) :: :ok
  def publish!(channel, frame, meta \\ nil, opts \\ []),
    do: Call.unwrap!(publish(channel, frame, meta, opts))

  @doc "Like `subscribe/2`, but raises."
  @spec subscribe!(GenServer.server(), keyword()) :: Subscription.t()
  def subscribe!(channel, opts \\ []), do: Call.unwrap!(subscribe(channel, opts))

  @doc "Like `recv/2`, but returns `{frame, meta}` or raises."
  @spec recv!(Subscription.t(), timeout()) :: {GpuMat.t(), term()}
  def recv!(subscription, timeout \\ @default_timeout),
    do: Call.unwrap!(recv(subscription, timeout))

  @doc "Like `open/2`, but returns `{frame, meta}` or raises."
  @spec open!(Subscription.t(), delivery()) :: {GpuMat.t(), term()}
  def open!(subscription, delivery), do: Call.unwrap!(open(subscription, delivery))

  defp here(channel) do
    with {:ok, pid} <- Address.whereis(channel) do
      cond do
        node(pid) != node() ->
          Call.error(
            :wrong_node,
            "frames are loaned and published on the channel's own node, #{node(pid)}"
          )

        # Not Process.alive?/1, which would wait for the channel to work through its mailbox.
        Native.alive?(pid) ->
          {:ok, pid}

        true ->
          not_running(channel)
      end
    end
  end

  defp not_running(channel),
    do: Call.error(:unreachable, "the channel #{inspect(channel)} is not running")

  defp call(channel, request) do
    GenServer.call(channel, request, :infinity)
  catch
    :exit, {_reason, {GenServer, :call, _}} ->
      not_running(channel)
  end
end

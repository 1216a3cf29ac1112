defmodule GpuMat.Channel do
  @moduledoc """
  A publisher of frames from a fixed ring of buffers, to subscribers on any nodes. Python processes
  publish and subscribe too, by `address/2`.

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
  `:unreachable`. A call to a channel whose node does not answer ends at its `:timeout`, though each
  exchange gets at least 100 ms. A name such as `{Camera, node}` whose node does not answer gives
  `:unreachable` from `loan` and `publish`, and from a `subscribe` that has no `:timeout`.
  """

  alias GpuMat.{CudaStream, Error}
  alias GpuMat.Args.Options
  alias GpuMat.Channel.{Client, Frames, Publisher, Receiver, Server, Subscriber, Subscription}
  alias GpuMat.Runtime.Result
  alias GpuMat.Sharing.Address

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

  The loan ends with `publish/4`, with `GpuMat.release/2`, or when the caller exits. A
  `:timeout` names who holds the frames.
  """
  @spec loan(GenServer.server(), timeout()) :: GpuMat.result(GpuMat.t())
  def loan(channel, timeout \\ @default_timeout),
    do: Publisher.loan(channel, Options.cast!(timeout, :timeout, :timeout))

  @doc """
  Waits for the writes to a loaned frame, releases it, and sends it to the subscribers with `meta`.
  A mat that is no loan from this channel gives `:foreign_frame`. Takes `:stream`.

  Subscribers get the view that is published, so one ring can carry frames of any shape that fits.

      iex> {:ok, channel} = GpuMat.Channel.start_link(type: :u8, shape: {4, 4}, capacity: 2)
      iex> subscription = GpuMat.Channel.subscribe!(channel)
      iex> small = GpuMat.slice(GpuMat.Channel.loan!(channel), [0..1, 0..2])
      iex> GpuMat.Channel.publish(channel, small)
      :ok
      iex> {frame, nil} = GpuMat.Channel.recv!(subscription)
      iex> frame.shape
      {2, 3}
  """
  @spec publish(GenServer.server(), GpuMat.t(), term(), keyword()) :: GpuMat.status()
  def publish(channel, frame, meta \\ nil, opts \\ []),
    do: Publisher.publish(channel, frame, meta, CudaStream.only_option!(opts))

  @doc """
  Subscribes the caller to the frames that are published from now on, until `unsubscribe/2` or
  its exit.

    * `:mode` - `:every` (default) gets all frames, and makes `loan/2` wait when it falls behind.
      `:latest` gets the newest frame whenever it has room, and never holds up the publisher
    * `:max_held` - how many frames it has at once, in its mailbox or opened; 1 by default.
      On another machine, 3 keeps the link busy: `recv/2` then copies the next frames ahead
    * `:copy` - `:auto` allows copies where the ring cannot be mapped, as on another machine.
      With `:never`, the default, subscribing from there gives `:not_exportable` or `:wrong_device`
    * `:device` - where copies go
    * `:timeout` - how long to wait for the channel; 5,000 ms by default

  The ring must have one buffer for the writer, the largest `:max_held` of the `:every`
  subscribers, and the `:max_held` of each `:latest` one. Otherwise this gives `:limit`.

  Frames come from `recv/2`. A `GenServer` matches `{:gpu_mat_frame, ref, delivery}` in
  `handle_info/2` instead, and calls `open/3`.
  """
  @spec subscribe(GenServer.server(), keyword()) :: GpuMat.result(Subscription.t())
  defdelegate subscribe(channel, opts \\ []), to: Subscriber

  @doc """
  Ends a subscription, or all of the caller's to a channel, and empties the mailbox of its frames.
  Frames that were opened stay valid.

  It waits for the channel until `:timeout`, 5,000 ms by default. The subscription ends even if the
  channel has not answered by then.
  """
  @spec unsubscribe(Subscription.t() | GenServer.server(), keyword()) :: :ok
  defdelegate unsubscribe(subscription_or_channel, opts \\ []), to: Subscriber

  @doc """
  The next frame and its `meta`.

  `timeout` covers the wait and the opening, which always gets at least 100 ms. A frame that has not
  opened by then is the result of the next call. If no frame comes because too many are held, the
  `:timeout` names who holds them.

  After the last frame it gives `:closed` if the channel was stopped, `:owner_down` if it crashed,
  and `:unreachable` if its node was lost.
  """
  @spec recv(Subscription.t(), timeout()) :: {:ok, GpuMat.t(), term()} | {:error, Error.t()}
  def recv(subscription, timeout \\ @default_timeout)

  def recv(%Subscription{} = subscription, timeout),
    do: Receiver.recv(subscription, Options.cast!(timeout, :timeout, :timeout))

  def recv(other, _timeout), do: Options.malformed!("a subscription", other)

  @doc """
  Opens the `delivery` of a `{:gpu_mat_frame, ref, delivery}` message. Takes `:timeout`, as
  `GpuMat.open/2` does. A frame that fails to open is given up.

      iex> {:ok, channel} = GpuMat.Channel.start_link(type: :u8, shape: {2}, capacity: 2)
      iex> subscription = GpuMat.Channel.subscribe!(channel)
      iex> GpuMat.Channel.publish!(channel, GpuMat.Channel.loan!(channel), :first)
      iex> {:ok, frame, meta} = receive(do: ({:gpu_mat_frame, _ref, delivery} -> GpuMat.Channel.open(subscription, delivery)))
      iex> {frame.frame.seq, meta}
      {1, :first}
      iex> GpuMat.Channel.unsubscribe(subscription)
      :ok
  """
  @spec open(Subscription.t(), delivery(), keyword()) ::
          {:ok, GpuMat.t(), term()} | {:error, Error.t()}
  def open(subscription, delivery, opts \\ [])

  def open(%Subscription{open: open}, {token, _, _, _} = delivery, opts) when is_binary(token) do
    opts |> Options.check!([:timeout]) |> Options.get!(:timeout, nil, :timeout)
    Receiver.open(delivery, opts ++ open)
  end

  def open(subscription, delivery, _opts),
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
  defdelegate stream(channel, opts \\ []), to: Frames

  @doc """
  A map of the channel's `capacity`, its `free` buffers, its number of `subscribers`, and the
  `seq` of the last published frame. Takes `:timeout`, 5,000 ms by default.

      iex> {:ok, channel} = GpuMat.Channel.start_link(type: :u8, shape: {2}, capacity: 2)
      iex> GpuMat.Channel.info(channel)
      {:ok, %{capacity: 2, free: 2, subscribers: 0, seq: 0}}
  """
  @spec info(GenServer.server(), keyword()) :: GpuMat.result(%{atom() => non_neg_integer()})
  def info(channel, opts \\ []) do
    deadline = opts |> Options.check!([:timeout]) |> Address.deadline!()

    with {:ok, pid} <- Address.whereis(channel, deadline, :timeout),
         do: Client.call(pid, :info, deadline)
  end

  @doc """
  The text by which a Python process on the channel's machine reaches it, as
  `gpu_mat.Channel(address)`. It can go into `init:` or on a command line. It lasts as long as the
  channel's process: one that restarts has a new address. Takes `:timeout`, 5,000 ms by default.

      iex> {:ok, channel} = GpuMat.Channel.start_link(type: :u8, shape: {2}, capacity: 2)
      iex> {:ok, address} = GpuMat.Channel.address(channel)
      iex> address =~ ~r/^gpumat:[\\w-]+$/
      true
  """
  @spec address(GenServer.server(), keyword()) :: GpuMat.result(String.t())
  def address(channel, opts \\ []) do
    deadline = opts |> Options.check!([:timeout]) |> Address.deadline!()

    with {:ok, pid} <- Address.whereis(channel, deadline, :timeout),
         {:ok, token} <- Client.call(pid, :address, deadline),
         do: {:ok, "gpumat:" <> Base.url_encode64(token, padding: false)}
  end

  @doc "Like `address/2`, but raises."
  @spec address!(GenServer.server(), keyword()) :: String.t()
  def address!(channel, opts \\ []), do: Result.unwrap!(address(channel, opts))

  @doc "Like `info/2`, but raises."
  @spec info!(GenServer.server(), keyword()) :: %{atom() => non_neg_integer()}
  def info!(channel, opts \\ []), do: Result.unwrap!(info(channel, opts))

  @doc "Like `loan/2`, but raises."
  @spec loan!(GenServer.server(), timeout()) :: GpuMat.t()
  def loan!(channel, timeout \\ @default_timeout), do: Result.unwrap!(loan(channel, timeout))

  @doc "Like `publish/4`, but raises."
  @spec publish!(GenServer.server(), GpuMat.t(), term(), keyword()) :: :ok
  def publish!(channel, frame, meta \\ nil, opts \\ []),
    do: Result.unwrap!(publish(channel, frame, meta, opts))

  @doc "Like `subscribe/2`, but raises."
  @spec subscribe!(GenServer.server(), keyword()) :: Subscription.t()
  def subscribe!(channel, opts \\ []), do: Result.unwrap!(subscribe(channel, opts))

  @doc "Like `recv/2`, but returns `{frame, meta}` or raises."
  @spec recv!(Subscription.t(), timeout()) :: {GpuMat.t(), term()}
  def recv!(subscription, timeout \\ @default_timeout),
    do: Result.unwrap!(recv(subscription, timeout))

  @doc "Like `open/3`, but returns `{frame, meta}` or raises."
  @spec open!(Subscription.t(), delivery(), keyword()) :: {GpuMat.t(), term()}
  def open!(subscription, delivery, opts \\ []),
    do: Result.unwrap!(open(subscription, delivery, opts))
end

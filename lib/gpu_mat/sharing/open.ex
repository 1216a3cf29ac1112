defmodule GpuMat.Sharing.Open do
  @moduledoc false
  # The receiver's side of a handle: opening it in place, or choosing to copy.

  alias GpuMat.{CudaStream, Error, Handle, Native, Transfer}
  alias GpuMat.Args.{Layout, Options, Placement}
  alias GpuMat.Diagnostics.Events
  alias GpuMat.Memory.{Buffer, Data, Pressure}
  alias GpuMat.Native.{Call, Mat}
  alias GpuMat.Runtime.{Config, Deadline}

  @typedoc "What a handle's token says."
  @type offer :: %{
          token: binary(),
          layout: Native.layout(),
          bytes: non_neg_integer(),
          access: GpuMat.access(),
          moved?: boolean(),
          owner: String.t()
        }

  @unmappable [:unreachable, :wrong_device]
  @default_timeout 5_000
  # A copy's default deadline grows with its size, as if the link carried 10 MB a second.
  @copied_bytes_per_ms 10_000

  @spec default_timeout() :: pos_integer()
  def default_timeout, do: @default_timeout

  @doc "Checks `open`'s options, and gives the copy mode."
  @spec check!(keyword()) :: :auto | :never | :always
  def check!(opts) do
    Options.check!(opts, [:copy, :device, :timeout, :into, :stream])
    CudaStream.option!(opts)
    Options.get!(opts, :timeout, nil, :timeout)
    if Keyword.has_key?(opts, :device), do: Config.device!(opts)
    Options.get!(opts, :copy, :auto, {:in, [:auto, :never, :always]})
  end

  @spec open(term(), keyword()) :: Call.result(GpuMat.t())
  def open(handle, opts) do
    {mode, into?} = if opts == [], do: {:auto, false}, else: {check!(opts), opts[:into] != nil}

    claimed =
      with %Handle{type: type, shape: shape, access: access} when mode != :always and not into? <-
             handle,
           do: claim(handle.token, {type, shape, access}),
           else: (_ -> nil)

    Events.opened(claimed || open_slowly(handle, mode, opts), into?)
  end

  @doc "Opens a handle's bytes, for a caller that has checked the options."
  @spec open_token(binary(), keyword()) :: Call.result(GpuMat.t())
  def open_token(token, opts) do
    slowly = fn ->
      with {:ok, offer} <- read_token(token), do: open(offer, opts[:copy], started(opts))
    end

    Events.opened(claim(token, nil) || slowly.(), false)
  end

  # Opens in one step, if that needs no answer from the owner and the token says what is
  # `expected`. Nil leaves the reason, if there is one, to the slow way.
  defp claim(token, expected) do
    Pressure.collect_if_due()

    with {made, layout, bytes} <- Native.claim(token, expected) do
      Pressure.acquired(bytes)
      {:ok, Mat.from_native(made, layout)}
    end
  end

  defp open_slowly(handle, mode, opts) do
    with {:ok, %{layout: {type, shape, _, _}} = offer} <- read(handle) do
      opts = started(opts)

      if into = Placement.into!(opts, type, shape),
        do: open_into(offer, mode, into, opts),
        else: open(offer, mode, opts)
    end
  end

  defp open_into(_offer, :never, _into, _opts),
    do: raise(ArgumentError, ":into copies, so it cannot go with copy: :never")

  defp open_into(offer, _mode, into, opts) do
    with :ok <- copyable(offer, %Error{reason: :not_exportable, message: ":into was given"}),
         :ok <- Data.check_writable(into),
         {:error, %{reason: reason} = why} when reason in @unmappable <-
           clone(offer, Keyword.take(opts, [:into, :stream]), timeout(opts, 0)),
         {:ok, copy} <- fall_back(offer, why, [device: :host] ++ opts) do
      Buffer.using(copy, &Buffer.clone(&1, Keyword.take(opts, [:into, :stream])))
    end
  end

  defp open(offer, :never, opts), do: in_place(offer, timeout(opts, 0), false)

  defp open(offer, :auto, opts) do
    case open(offer, :never, opts) do
      {:error, %{reason: reason} = why} when reason in @unmappable ->
        fall_back(offer, why, opts)

      result ->
        result
    end
  end

  defp open(offer, :always, opts) do
    with :ok <-
           copyable(offer, %Error{reason: :not_exportable, message: "copy: :always was given"}),
         {:ok, device} <- device(offer, opts) do
      deadline = Deadline.new(timeout(opts, offer.bytes))

      case Transfer.fetch(offer, device, deadline) do
        # Distribution does not reach this node itself, nor an owner that is no node.
        {:error, %{reason: :unreachable}} ->
          with {:ok, copy} <-
                 clone(
                   offer,
                   [device: device] ++ Keyword.take(opts, [:stream]),
                   Deadline.left(deadline)
                 ),
               do: {:ok, %{copy | origin: :copied}}

        result ->
          result
      end
    end
  end

  defp fall_back(offer, why, opts) do
    start = System.monotonic_time()

    with :ok <- copyable(offer, why), {:ok, device} <- device(offer, opts) do
      case Transfer.fetch(offer, device, Deadline.new(timeout(opts, offer.bytes))) do
        {:error, %{reason: :unreachable} = error} ->
          {:error, %{error | message: "#{why.message}, and #{error.message}"}}

        {:ok, _} = ok ->
          message =
            "GpuMat is copying buffers from #{offer.owner} over distribution, because #{why.message}"

          Config.log_once({:copying, offer.owner}, :warning, message)
          Events.copied(offer, why, start)
          ok

        error ->
          error
      end
    end
  end

  defp copyable(%{access: :write, moved?: false}, why) do
    advice =
      "a :write handle is never copied, since its writes would be lost: share with move: true or access: :read"

    {:error, %{why | message: "#{why.message}, and #{advice}"}}
  end

  defp copyable(_offer, _why), do: :ok

  defp device(offer, opts) do
    if Keyword.has_key?(opts, :device),
      do: {:ok, Config.device!(opts)},
      else: Call.run(&Native.nearest_device(&1, offer.token))
  end

  defp started(opts), do: [{:started, System.monotonic_time(:millisecond)} | opts]

  # What is left of the call's timeout, whichever ways it has tried so far.
  defp timeout(opts, copied_bytes) do
    case Keyword.get(opts, :timeout, @default_timeout + div(copied_bytes, @copied_bytes_per_ms)) do
      :infinity -> :infinity
      timeout -> Deadline.left(opts[:started] + timeout)
    end
  end

  defp clone(offer, opts, timeout) do
    with {:ok, mat} <- in_place(offer, timeout, true) do
      Buffer.using(mat, fn mat ->
        with {:ok, copy} <- Buffer.clone(mat, opts, offer.access),
             {:ok, nil} <- Call.wrap(Native.confirm(mat.ref)),
             do: {:ok, copy}
      end)
    end
  end

  @doc "Releasing a provisional mat gives the open back, until `GpuMat.Native.confirm/1`."
  @spec in_place(offer(), timeout(), boolean()) :: Call.result(GpuMat.t())
  def in_place(offer, timeout, provisional?) do
    deadline = Deadline.new(timeout)
    nif = &Native.open(&1, offer.token, {Deadline.ms(deadline), provisional?}, Config.place())

    with {:ok, made} <- Pressure.acquire(offer.bytes, nif, deadline),
         do: {:ok, Mat.from_native(made, offer.layout)}
  end

  @spec read(term()) :: Call.result(offer())
  def read(%Handle{type: type, shape: shape, access: access, token: token}) do
    case is_binary(token) && read_token(token) do
      {:ok, %{layout: {^type, ^shape, _, _}, access: ^access}} = ok ->
        ok

      {:error, _} = error ->
        error

      _ ->
        Call.error(
          :invalid_handle,
          "the handle's fields were edited: open it as it came, and take a view of the mat"
        )
    end
  end

  def read(other), do: Options.malformed!("a %GpuMat.Handle{}", other)

  @spec read_token(binary()) :: Call.result(offer())
  def read_token(token) do
    with {:ok, {{type, shape, _, _} = layout, access, moved?, owner}} <-
           Call.wrap(Native.describe_handle(token)) do
      {:ok,
       %{
         token: token,
         layout: layout,
         bytes: Layout.bytes(type, shape),
         access: access,
         moved?: moved?,
         owner: owner
       }}
    end
  end

  @spec with_open(term(), keyword(), (GpuMat.t() -> result)) :: Call.result(result)
        when result: var
  def with_open(handle, opts, fun) do
    Options.function!(fun)

    with {:ok, mat} <- open(handle, opts) do
      try do
        {:ok, fun.(mat)}
      after
        # A mat given as :into stays the caller's.
        unless opts[:into], do: Buffer.release_anyway(mat, opts)
      end
    end
  end

  @spec monitor(term()) :: reference() | {:error, Error.t()}
  def monitor(mat) do
    with {:ok, ref} <- Mat.ref(mat), {:ok, monitor} <- Call.wrap(Native.monitor(ref)), do: monitor
  end

  @spec demonitor(term()) :: :ok
  def demonitor(monitor) when is_reference(monitor) do
    Native.demonitor(monitor)

    receive do
      {:gpu_mat_owner_down, ^monitor} -> :ok
    after
      0 -> :ok
    end
  end

  def demonitor(other), do: Options.malformed!("a reference from GpuMat.monitor/1", other)
end

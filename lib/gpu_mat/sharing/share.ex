defmodule GpuMat.Sharing.Share do
  @moduledoc false
  # Issues handles, revokes them, and waits until they have been opened (`drain/2`).

  import GpuMat.Native.MatStruct
  import GpuMat.Native.Terms, only: [terms: 1, terms: 2]

  alias GpuMat.{CudaStream, Handle, Native}
  alias GpuMat.Args.{Layout, Options}
  alias GpuMat.Diagnostics.{Events, Report}
  alias GpuMat.Memory.Pressure
  alias GpuMat.Native.{Call, Mat}
  alias GpuMat.Runtime.{Config, Deadline}
  alias GpuMat.Sharing.{InPlace, Offer, Remote, Watcher}

  @default_ttl 300_000

  @spec options() :: [atom()]
  def options, do: [:access, :opens, :ttl, :watch, :move, :copy, :stream, :timeout]

  @spec share(term(), keyword(), [Watcher.watch()]) :: Call.result(Handle.t())
  def share(mat, opts, watches \\ []) do
    Options.check!(opts, options())
    deadline = deadline!(opts)
    move? = Options.get!(opts, :move, false, :boolean)

    access =
      Options.get!(opts, :access, if(move?, do: :write, else: :read), {:in, [:read, :write]})

    opens = Options.get!(opts, :opens, 1, {:or, :count, [:infinity]})
    ttl = Options.get!(opts, :ttl, @default_ttl, :timeout)
    watch = Options.get!(opts, :watch, ttl == :infinity && self(), {:or, :pid, [false]})
    copy? = Options.get!(opts, :copy, :auto, {:in, [:auto, :never]}) == :auto

    if move? and {access, opens} != {:write, 1},
      do:
        raise(
          ArgumentError,
          "move: true hands write access to one receiver, so it needs access: :write and opens: 1"
        )

    watches = if watch, do: [{watch, :exit} | watches], else: watches

    terms =
      terms(
        access: access,
        opens: finite(opens),
        ttl: finite(ttl),
        move: move?,
        copy: copy?,
        stream: CudaStream.option!(opts)
      )

    with {:ok, {_, {type, shape, _, _}} = native} <- Mat.to_native(mat),
         {:ok, token} <- Report.explain(issue(native, terms, watches, deadline), mat) do
      if move?, do: Pressure.released(Layout.bytes(type, shape))
      Events.shared(native, terms)
      {:ok, %Handle{type: type, shape: shape, access: access, token: token}}
    end
  end

  defp issue(mat, terms, watches, deadline) do
    Watcher.tagging(watches, fn tags ->
      terms = fn -> terms(terms, tags: tags, timeout: Deadline.ms(deadline)) end
      Pressure.run(&Native.share(&1, mat, terms.(), Config.place()), deadline)
    end)
  end

  defp deadline!(opts),
    do: Deadline.new(Options.get!(opts, :timeout, Deadline.default_timeout(), :timeout))

  defp finite(:infinity), do: nil
  defp finite(value), do: value

  @spec revoke(term(), keyword()) :: GpuMat.status()
  def revoke(handle_or_mat, opts \\ []) do
    Options.check!(opts, [:timeout])
    revoke_until(handle_or_mat, deadline!(opts))
  end

  defp revoke_until(%Handle{} = handle, deadline) do
    with {:ok, offer} <- Offer.read(handle),
         {:error, %{reason: :unreachable}} = unreachable <- InPlace.revoke(handle.token, deadline) do
      Remote.revoke(offer, deadline) || unreachable
    end
  end

  defp revoke_until(mat_struct() = mat, deadline) do
    with {:ok, ref} <- Mat.ref(mat),
         do: Call.done(Call.run(&Native.revoke_mat(&1, ref, Deadline.ms(deadline))))
  end

  defp revoke_until(other, _deadline),
    do: Options.malformed!("a %GpuMat.Handle{} or a %GpuMat{}", other)

  @spec drain(timeout(), keyword()) :: GpuMat.status()
  def drain(timeout, opts) do
    Options.check!(opts, [:leases])
    deadline = timeout |> Options.cast!(:timeout, :timeout) |> Deadline.new()
    leases? = Options.get!(opts, :leases, false, :boolean)

    with {:error, error} <- Call.done(Call.run(&Native.drain(&1, leases?, Deadline.ms(deadline)))),
         do: {:error, %{error | message: "#{error.message}; GpuMat.buffers/1 lists them"}}
  end
end

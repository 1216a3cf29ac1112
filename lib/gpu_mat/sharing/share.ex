defmodule GpuMat.Sharing.Share do
  @moduledoc false
  # Issues handles, revokes them, and waits until they have been opened (`drain/2`).

  import GpuMat.Native.Terms, only: [terms: 1, terms: 2]

  alias GpuMat.{CudaStream, Handle, Native}
  alias GpuMat.Args.{Layout, Options, Placement}
  alias GpuMat.Diagnostics.{Events, Report}
  alias GpuMat.Memory.{Debt, Pressure}
  alias GpuMat.Native.{Call, Mat}
  alias GpuMat.Runtime.{Config, Deadline, Result}
  alias GpuMat.Sharing.{InPlace, Offer, Remote, Tree, Watcher}

  @default_ttl 300_000
  @default_terms terms(ttl: @default_ttl, timeout: Deadline.default_timeout())
  # How many handles are revoked at once over distribution.
  @remote_revokes 1_024

  @spec options() :: [atom()]
  def options, do: [:access, :opens, :ttl, :watch, :move, :copy, :stream, :timeout]

  @spec share(term(), keyword(), [Watcher.watch()]) :: Result.t(Handle.t())
  def share(mat, opts, watches \\ [])

  # The usual call. It allocates nothing and waits for no peer, so it needs neither the memory limit
  # nor a deadline. After an error the general way gives the full message.
  def share(%GpuMat{origin: :allocated} = mat, [], []) do
    with {:ok, native} <- Mat.to_native(mat),
         {:ok, token} <- Call.await(&Native.share(&1, native, @default_terms, Config.place())) do
      Events.shared(native, @default_terms)
      {:ok, handle(native, token, @default_terms)}
    else
      {:error, _} -> share_with(mat, [], [])
    end
  end

  def share(mat, opts, watches), do: share_with(mat, opts, watches)

  defp share_with(mat, opts, watches) do
    {terms, watches, deadline} = check!(opts, watches)

    with {:ok, native} <- Mat.to_native(mat),
         nif = &Native.share(&1, native, &2, Config.place()),
         {:ok, token} <- Report.explain(issue(nif, terms, watches, deadline), mat) do
      shared(native, terms)
      {:ok, handle(native, token, terms)}
    end
  end

  @spec share_all(term(), keyword(), [Watcher.watch()]) :: Result.t(term())
  def share_all(term, opts, watches \\ []) do
    mats = Tree.leaves(term, GpuMat)
    share_then(mats, opts, watches, &Tree.replace(term, GpuMat, &1))
  end

  @doc """
  Shares every mat, and gives what `build` makes of their handles. The handles become final, and
  moved mats are released, only after that. So a caller that is killed meanwhile leaves nothing.
  """
  @spec share_then([term()], keyword(), [Watcher.watch()], ([Handle.t()] -> value)) ::
          Result.t(value)
        when value: var
  def share_then(mats, opts, watches, build) do
    {terms, watches, deadline} = check!(opts, watches)

    with {:ok, natives} <- Result.map(mats, &Mat.to_native/1),
         nif = &Native.share_all(&1, Call.list(natives), &2, Config.place()),
         {:ok, {uncommitted, tokens}} <- issue(nif, terms, watches, deadline),
         built = build.(Enum.zip_with(natives, tokens, &handle(&1, &2, terms))),
         Enum.each(natives, &shared(&1, terms)),
         {:ok, nil} <- Call.run(&Native.commit_shares(&1, uncommitted)),
         do: {:ok, built}
  end

  @doc """
  A read-only mat on the memory of each, which counts as a reader until it is released. Foreign memory
  is copied.
  """
  @spec freeze_all([GpuMat.t()], Deadline.t()) :: Result.t([GpuMat.t()])
  def freeze_all(mats, deadline) do
    terms = terms(@default_terms, copy: Placement.memory!([]))

    with {:ok, natives} <- Result.map(mats, &Mat.to_native/1),
         nif = &Native.freeze_all(&1, Call.list(natives), &2, Config.place()),
         {:ok, frozen} <- issue(nif, terms, [], deadline),
         do: {:ok, for({made, layout} <- frozen, do: Mat.from_native(made, layout))}
  end

  defp handle({_ref, {type, shape, _, _}}, token, terms(access: access)),
    do: %Handle{type: type, shape: shape, access: access, token: token}

  defp shared({_ref, {type, shape, _, _}} = native, terms) do
    if terms(terms, :move), do: Debt.subtract(Layout.bytes(type, shape))
    Events.shared(native, terms)
  end

  @doc "Raises if the options are malformed."
  @spec check!(keyword()) :: :ok
  def check!([]), do: :ok
  def check!(opts), do: with({_terms, _watches, _deadline} <- check!(opts, []), do: :ok)

  defp check!(opts, watches) do
    Options.check!(opts, options())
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
        copy: if(copy?, do: Placement.memory!([])),
        stream: CudaStream.option!(opts)
      )

    {terms, watches, deadline!(opts)}
  end

  defp issue(nif, terms, watches, deadline) do
    Watcher.tagging(watches, fn tags ->
      terms = fn -> terms(terms, tags: tags, timeout: Deadline.ms(deadline)) end
      attempt = fn -> Pressure.run(&nif.(&1, terms.()), deadline) end
      # An owner's death may be noticed only by asking it. The second attempt copies its mats.
      with {:error, %{reason: :owner_down}} <- attempt.(), do: attempt.()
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

  defp revoke_until(%GpuMat{} = mat, deadline) do
    with {:ok, ref} <- Mat.ref(mat),
         do: Result.done(Call.run(&Native.revoke_mat(&1, ref, Deadline.ms(deadline))))
  end

  defp revoke_until(other, _deadline),
    do: Options.malformed!("a %GpuMat.Handle{} or a %GpuMat{}", other)

  @spec revoke_all(term(), keyword()) :: GpuMat.status()
  def revoke_all(term, opts) do
    Options.check!(opts, [:timeout])
    deadline = deadline!(opts)
    tokens = Enum.map(Tree.leaves(term, Handle), &Handle.to_binary/1)
    nif = &Native.revoke_all(&1, Call.list(tokens), Deadline.ms(deadline), Config.place())

    with {:ok, results} <- Call.run(nif) do
      failed =
        for {token, {:error, _} = error} <- Enum.zip(tokens, results),
            do: {token, Call.wrap(error)}

      failed
      |> Task.async_stream(&revoke_remotely(&1, deadline),
        max_concurrency: @remote_revokes,
        timeout: :infinity
      )
      |> Enum.reduce(:ok, fn {:ok, result}, first -> with(:ok <- first, do: result) end)
    end
  end

  defp revoke_remotely({token, {:error, %{reason: :unreachable}} = unreachable}, deadline),
    do:
      with(
        {:ok, offer} <- Offer.read_token(token),
        do: Remote.revoke(offer, deadline) || unreachable
      )

  defp revoke_remotely({_token, error}, _deadline), do: error

  @spec drain(timeout(), keyword()) :: GpuMat.status()
  def drain(timeout, opts) do
    Options.check!(opts, [:leases])
    deadline = timeout |> Options.cast!(:timeout, :timeout) |> Deadline.new()
    leases? = Options.get!(opts, :leases, false, :boolean)

    with {:error, error} <-
           Result.done(Call.run(&Native.drain(&1, leases?, Deadline.ms(deadline)))),
         do: {:error, %{error | message: "#{error.message}; GpuMat.buffers/1 lists them"}}
  end
end

defmodule GpuMat.Sharing.OpenAll do
  @moduledoc false
  # Opens many handles, all or nothing.
  #
  # Every open is provisional until the last step, so a failure or the caller's death gives them all
  # back. Usually one call of the NIF opens them all. If some cannot be mapped, the others are opened
  # owner by owner, and the rest are copied over distribution.

  alias GpuMat.{Handle, Native}
  alias GpuMat.Diagnostics.Events
  alias GpuMat.Memory.{Buffer, Pressure}
  alias GpuMat.Native.{Call, Mat}
  alias GpuMat.Runtime.{Config, Deadline, Result}
  alias GpuMat.Sharing.{Copying, InPlace, Offer, Open, Tree}

  @typedoc "A handle's bytes, and the `{type, shape, access}` that they must have, if any."
  @type wanted :: {binary(), tuple() | nil}

  @spec open_all(term(), keyword()) :: Result.t(term())
  def open_all(term, opts) do
    wanted = for it <- Tree.leaves(term, Handle), do: {it.token, {it.type, it.shape, it.access}}
    with {:ok, mats} <- open(wanted, opts), do: {:ok, Tree.replace(term, Handle, mats)}
  end

  @spec open([wanted()], keyword()) :: Result.t([GpuMat.t()])
  def open(wanted, opts) do
    mode = if opts == [], do: :auto, else: check!(opts)

    with {:ok, mats} <- claim(wanted, mode) || open(wanted, mode, Copying.started(opts)) do
      Enum.each(mats, &Events.opened({:ok, &1}, false))
      {:ok, mats}
    end
  end

  @doc "Checks the options, and gives the copy mode."
  @spec check!(keyword()) :: :auto | :never | :always
  def check!(opts) do
    mode = Open.check!(opts)
    if opts[:into], do: raise(ArgumentError, ":into takes one handle: use GpuMat.open/2")
    mode
  end

  # One claim is all or nothing by itself, and needs no second step.
  defp claim([{token, expected}], mode) when mode != :always,
    do: with({:ok, mat} <- InPlace.claim(token, expected), do: {:ok, [mat]})

  defp claim(_wanted, _mode), do: nil

  defp open(wanted, :always, opts), do: open_or_copy(wanted, :always, opts)

  defp open(wanted, mode, opts) do
    case in_place(wanted, opts) do
      {:ok, mats} ->
        with :ok <- confirm(mats), do: {:ok, mats}

      {:error, error} ->
        if mode == :auto and Copying.unmappable?(error),
          do: open_or_copy(wanted, mode, opts),
          else: {:error, error}
    end
  end

  defp in_place(wanted, opts) do
    deadline = Deadline.new(Copying.timeout(opts, 0))
    nif = &Native.open_all(&1, Call.list(wanted), Deadline.ms(deadline), Config.place())

    with {:ok, opened} <- Pressure.run(nif, deadline),
         do: {:ok, for({made, layout} <- opened, do: Mat.from_native(made, layout))}
  end

  defp confirm(mats), do: Result.done(Call.run(&Native.confirm_all(&1, refs(mats))))

  defp refs(mats), do: Call.list(Enum.map(mats, & &1.ref))

  defp open_or_copy(wanted, mode, opts) do
    with {:ok, offers} <- Result.map(wanted, fn {token, _} -> Offer.read_token(token) end) do
      jobs =
        for {{wanted, offer}, index} <- Enum.with_index(Enum.zip(wanted, offers)),
            do: %{index: index, wanted: wanted, offer: offer, mat: nil, why: Copying.asked_for()}

      tried = jobs |> Enum.group_by(& &1.offer.owner) |> Enum.flat_map(&map(elem(&1, 1), opts))
      {mapped, unmapped} = Enum.split_with(tried, & &1.mat)
      provisional = Enum.map(mapped, & &1.mat)
      copied = if mode == :always, do: tried, else: unmapped

      with :ok <-
             Enum.find_value(copied, :ok, &with(:ok <- Copying.check(&1.offer, &1.why), do: nil)),
           {:ok, done} <- copy(mapped, unmapped, mode, opts),
           :ok <- confirm(provisional) do
        if mode == :always, do: Buffer.release_all(provisional, [])
        {:ok, done |> Enum.sort_by(& &1.index) |> Enum.map(& &1.mat)}
      else
        error ->
          timeout = Deadline.ms(Deadline.at_least(Deadline.new(Copying.timeout(opts, 0))))
          Call.run(&Native.give_back(&1, refs(provisional), timeout))
          error
      end
    end
  end

  # Gives each job of one owner its provisional mat, or the reason why it has none.
  defp map(jobs, opts) do
    case in_place(Enum.map(jobs, & &1.wanted), opts) do
      {:ok, mats} ->
        Enum.zip_with(jobs, mats, &%{&1 | mat: &2})

      # The owner is in reach, so only some of its buffers may be on a GPU that we cannot see.
      {:error, %{reason: :wrong_device}} when tl(jobs) != [] ->
        Enum.flat_map(jobs, &map([&1], opts))

      {:error, why} ->
        Enum.map(jobs, &%{&1 | why: why})
    end
  end

  # The copies over distribution come last, because they use their opens up when they succeed.
  defp copy(mapped, unmapped, mode, opts) do
    with {:ok, mapped} <- if(mode == :always, do: clone(mapped, opts, []), else: {:ok, mapped}) do
      case Copying.fetch(Enum.map(unmapped, &{&1.offer, &1.why}), mode, opts) do
        {:ok, copies} ->
          {:ok, mapped ++ Enum.zip_with(unmapped, copies, &%{&1 | mat: &2})}

        error ->
          if mode == :always, do: Buffer.release_all(Enum.map(mapped, & &1.mat), [])
          error
      end
    end
  end

  defp clone([], _opts, done), do: {:ok, done}

  defp clone([%{offer: offer} = job | jobs], opts, done) do
    with {:ok, device} <- Copying.device(offer, opts),
         {:ok, copy} <-
           Buffer.clone(job.mat, [device: device] ++ Keyword.take(opts, [:stream]), offer.access) do
      clone(jobs, opts, [%{job | mat: %{copy | origin: :copied}} | done])
    else
      error -> tap(error, fn _ -> Buffer.release_all(Enum.map(done, & &1.mat), []) end)
    end
  end
end

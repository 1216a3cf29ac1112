defmodule GpuMat.Test.Chaos.Stall do
  @moduledoc false
  # Stops one peer, piles up calls that need it, and checks two things before it is resumed: calls
  # that do not need it go on, and calls that do need it end by their deadline.
  #
  # Nothing here measures speed. The peer stays stopped until the calls have returned, so a call
  # that waits for it hangs, and the limits only end that hang.

  import ExUnit.Assertions
  alias GpuMat.Runtime.Deadline
  alias GpuMat.Test.Chaos.Worker
  alias GpuMat.Test.{Helpers, Peer}

  # Of each call. This is more than the node has threads, so that none may take one.
  @pile 80
  @short 100
  # Below the default timeout of 5,000, so that a call that ignores its own is caught.
  @overdue 4_000
  @hang 30_000
  @bytes 4_096

  @doc "Runs the check on the node `witness`. `healthy` is a third node, which keeps running."
  def check(witness, victim, healthy) do
    handles = for owner <- [victim.node, victim.node, healthy], do: call(owner, :offer, [])
    call(witness, :witness, [victim | handles])
  end

  defp call(node, function, arguments) do
    :erpc.call(node, __MODULE__, function, arguments, 4 * @hang)
  catch
    :error, {:exception, reason, stacktrace} -> :erlang.raise(:error, reason, stacktrace)
  end

  def offer do
    mat = GpuMat.upload!(Helpers.noise(@bytes), :u8, {@bytes})
    tap(GpuMat.share!(mat, opens: :infinity), fn _ -> GpuMat.release!(mat) end)
  end

  def witness(victim, source, doomed, healthy) do
    theirs = GpuMat.open!(source, timeout: @hang)
    Peer.pause(victim)

    patient =
      try do
        patient = pile_up(theirs, source, doomed, 3 * @hang)
        hasty = pile_up(theirs, source, doomed, @short)
        deadline = Deadline.new(@overdue)

        for {name, result} <- await(hasty, deadline, "overran its deadline") do
          # An open that the owner has prepared for does not need it to run.
          assert result == {:error, :timeout} or {name, result} == {:open, :ok},
                 "#{name} gave #{inspect(result)} while the owner was stopped"
        end

        unrelated = for {name, fun} <- unrelated(theirs, healthy), do: {name, Task.async(fun)}
        await(unrelated, Deadline.new(@hang), "waits for a peer that it does not need")
        patient
      after
        Peer.resume(victim)
      end

    for {name, result} <- await(patient, Deadline.new(@hang), "hangs after the peer resumed"),
        do: assert(result == :ok, "#{name} gave #{inspect(result)} after the owner resumed")

    assert Helpers.reason(GpuMat.open(doomed, timeout: @hang)) == :expired
    # This also ends any forward that the owner made after its caller had timed out.
    for it <- [theirs, source, healthy], do: :ok = GpuMat.revoke(it, timeout: @hang)
    GpuMat.release!(theirs)
  end

  defp pile_up(theirs, source, doomed, timeout) do
    calls = [
      forward: fn -> GpuMat.share(theirs, ttl: 500, timeout: timeout) end,
      revoke: fn -> GpuMat.revoke(doomed, timeout: timeout) end,
      open: fn -> GpuMat.with_open(source, [timeout: timeout], &verify!/1) end
    ]

    for _ <- 1..@pile, {name, fun} <- calls, do: {name, Task.async(fn -> outcome(fun.()) end)}
  end

  defp outcome({:error, %{reason: reason}}), do: {:error, reason}
  defp outcome({:ok, _}), do: :ok
  defp outcome(:ok), do: :ok

  defp unrelated(theirs, healthy) do
    [
      "a read of an open mat": fn -> verify!(theirs) end,
      "a local hand-off": fn ->
        handle = offer()
        GpuMat.with_open!(handle, &verify!/1)
        GpuMat.revoke!(handle)
      end,
      "a forward and revoke at a running owner": fn ->
        GpuMat.with_open!(healthy, [timeout: @hang], fn mat ->
          forwarded = GpuMat.share!(mat, opens: 2, timeout: @hang)
          GpuMat.with_open!(forwarded, [timeout: @hang], &verify!/1)
          :ok = GpuMat.revoke(forwarded, timeout: @hang)
          assert Helpers.reason(GpuMat.open(forwarded, timeout: @hang)) == :expired
        end)
      end,
      "a JPEG decode": fn -> GpuMat.release!(elem(Worker.decode(77), 0)) end,
      "a report": fn -> {GpuMat.stats(), GpuMat.buffers()} end
    ]
  end

  defp await(tasks, deadline, complaint) do
    for {name, task} <- tasks do
      case Task.yield(task, Deadline.left(deadline)) do
        {:ok, result} -> {name, result}
        _ -> flunk("on #{node()}, #{name} #{complaint}")
      end
    end
  end

  defp verify!(mat) do
    if GpuMat.download!(mat) != Helpers.noise(@bytes), do: raise("wrong bytes in #{inspect(mat)}")
  end
end

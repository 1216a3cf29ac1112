defmodule GpuMat.Test.PoolModel do
  @moduledoc false
  # The world around a scheduler: callers, batches' processes and workers that do whatever they may,
  # in any order. It checks each action as it comes, and the whole after each step.
  #
  # A call's `metadata` says what it does to its batch: `:fine`, `:raises` or `:kills`.

  import ExUnit.Assertions
  alias GpuMat.Error
  alias GpuMat.Python.{Call, Queue, Scheduler, Slots}

  @max_queue 12
  @max_bytes 600
  @max_objects 4

  # `callers` have `{call, listener}`, with no listener while a stream is not being read. `batches`
  # have `{calls, stage}`. `running` has each job's worker, calls and whether it may answer.
  # `messages` are those that nobody has opened or revoked, and `held` the unreleased arguments.
  # `objects` are those in workers, with the number of their last call, `owned` those whose owner is
  # watched, and `known` all that callers have been given. `closers` wait for an object's end.
  defstruct [
    :scheduler,
    :slots,
    :alarm,
    now: 0,
    next: 0,
    callers: %{},
    batches: %{},
    workers: %{},
    running: %{},
    objects: %{},
    known: [],
    owned: MapSet.new(),
    closers: MapSet.new(),
    messages: MapSet.new(),
    held: MapSet.new(),
    ran: MapSet.new(),
    seen: %{}
  ]

  @doc "Runs random steps, lets everything end, and counts the kinds of answer."
  def run(seed, slots, steps) do
    :rand.seed(:exsss, seed)
    limits = [max_queue: @max_queue, max_queue_bytes: @max_bytes, kill_after: 40]
    limits = limits ++ [max_objects: @max_objects, retire_after: 100]
    scheduler = struct!(Scheduler, [slots: %Slots{each: slots}] ++ limits)
    world = %__MODULE__{scheduler: scheduler, slots: slots}
    world = Enum.reduce(1..steps, world, fn _, it -> Enum.random(moves(it) ++ upsets(it)).() end)
    world = world |> step(:close) |> submit() |> add_worker() |> finish(100_000)

    assert %{callers: callers, batches: batches, running: running, scheduler: it} = world
    assert {callers, batches, running} == {%{}, %{}, %{}}
    assert {MapSet.to_list(world.messages), MapSet.to_list(world.held)} == {[], []}
    assert {world.objects, MapSet.size(world.owned), MapSet.size(world.closers)} == {%{}, 0, 0}
    assert Enum.all?(it.running, &(elem(&1, 1) == 0)) and it.deadlines == %{}
    assert Scheduler.idle?(it) and it.jobs == %{} and it.stalled == %{} and it.queue == %Queue{}
    assert :gb_sets.is_empty(it.timers) and Enum.all?(it.ahead, &(elem(&1, 1) == 0))
    world.seen
  end

  defp finish(world, fuel) do
    assert fuel > 0, "the calls never end"
    world = if open(world) == %{}, do: add_worker(world), else: world

    case moves(world) do
      [] -> world
      moves -> finish(Enum.random(moves).(), fuel - 1)
    end
  end

  # What happens by itself, sooner or later.
  defp moves(world) do
    Enum.concat([
      for({id, {_, stage}} <- world.batches, stage != :waiting, do: fn -> advance(world, id) end),
      for({id, %{answers?: true}} <- world.running, do: fn -> answer(world, id) end),
      for({id, {_, nil}} <- world.callers, do: fn -> read(world, id) end),
      for({id, :dying} <- world.workers, do: fn -> ended(world, id) end),
      if(world.alarm, do: [fn -> wait(world, 5) end], else: [])
    ])
  end

  defp upsets(world) do
    rare =
      [fn -> add_worker(world) end, fn -> wait(world, 30) end] ++
        for({id, _} <- Enum.take_random(world.callers, 1), do: fn -> leave(world, id) end) ++
        for({id, _} <- Enum.take_random(world.known, 1), do: fn -> close(world, id) end) ++
        for({id, _} <- Enum.take_random(world.batches, 1), do: fn -> crash(world, id) end) ++
        for {id, {:open, _}} <- Enum.take_random(world.workers, 1),
            upset <- [&dying/2, &ended/2, &retire/2],
            do: fn -> upset.(world, id) end

    submit = fn -> submit(world) end
    [submit, submit | if(:rand.uniform(3) == 1, do: [Enum.random(rare)], else: [])]
  end

  ## Callers

  defp submit(world) do
    calls =
      for offset <- 0..Enum.random([0, 0, 5]), do: aim(call(world.next + offset), world.known)

    callers = Enum.into(calls, world.callers, &{&1.id, {&1, &1.id}})
    held = Enum.into(Enum.flat_map(calls, & &1.frozen), world.held)
    step(%{world | callers: callers, held: held, next: world.next + 6}, {:submit, calls})
  end

  defp call(id) do
    call = %Call{
      id: id,
      kind:
        Enum.random([
          :call,
          :call,
          :stream,
          :stream,
          :object,
          :batch,
          :batch,
          :batch,
          :batch,
          :batch
        ]),
      function: Enum.random(["f", "g"]),
      bytes: Enum.random([1, 10, 200]),
      timeout: 20,
      movable?: :rand.uniform(5) == 1,
      metadata: Enum.random([:raises, :kills | List.duplicate(:fine, 12)])
    }

    case call.kind do
      :stream ->
        call

      kind when kind in [:call, :object] ->
        %{call | retry?: :rand.uniform(2) == 1, patience: Enum.random([nil, nil, 100])}

      :batch ->
        group = {call.function, Enum.random([1, 1, 1, 2])}
        wait = if call.function == "g", do: 15, else: 0
        call = %{call | group: group, wait: wait, rows: Enum.random([0, 1, 1, 2, 9]), size: 6}

        %{
          call
          | frozen: [id],
            cost: Enum.random([0, 1, 4, 12]),
            budget: 10,
            retry?: :rand.uniform(2) == 1
        }
    end
  end

  defp aim(%{kind: kind} = call, [_ | _] = known) when kind in [:call, :stream] do
    {object, worker} = Enum.random(Enum.take(known, @max_objects))
    Enum.random([call, Call.on(%{call | movable?: false}, object, worker)])
  end

  defp aim(call, _known), do: call

  defp close(world, object) do
    closer = Enum.random([nil, make_ref()])
    closers = if closer, do: MapSet.put(world.closers, closer), else: world.closers
    step(%{world | closers: closers}, {:close, object, 0, closer})
  end

  defp read(world, id) do
    {call, nil} = world.callers[id]

    if call.kind == :stream,
      do: step(put_in(world.callers[id], {call, {id, :next}}), {:next, id, {id, :next}}),
      else: step(%{world | callers: Map.delete(world.callers, id)}, {:leave, id, :opened})
  end

  defp leave(world, id),
    do: step(%{world | callers: Map.delete(world.callers, id)}, {:leave, id, :abandoned})

  ## Batches' processes

  defp advance(world, id) do
    {calls, stage} = world.batches[id]

    cond do
      stage == :preparing or (hd(calls).rows > 6 and :rand.uniform(2) == 1) ->
        world = put_in(opened(world, stage).batches[id], {calls, :waiting})
        step(world, {:prepared, id, {:batch, ""}})

      true ->
        assert Enum.all?(calls, &(&1.metadata == :fine))
        ids = Enum.map(calls, & &1.id)
        world = %{opened(world, stage) | batches: Map.delete(world.batches, id)}
        mine = Enum.filter(ids, &(world.scheduler.started[&1] == id))
        world = %{world | held: MapSet.difference(world.held, MapSet.new(ids))}
        step(count(%{world | callers: Map.drop(world.callers, mine)}, :rows), {:delivered, id})
    end
  end

  defp opened(world, {:replied, message}),
    do: update_in(world.messages, &MapSet.delete(&1, message))

  defp opened(world, :preparing), do: world

  defp crash(world, id) do
    {{calls, _}, batches} = Map.pop(world.batches, id)
    error = %Error{reason: :prepare, meta: Enum.map(calls, & &1.id)}
    suspects = for it <- Enum.take_random(calls, Enum.random([0, 1])), do: it.id
    step(%{world | batches: batches}, {:failed, id, error, suspects})
  end

  ## Workers

  defp open(world),
    do: for({id, {:open, generation}} <- world.workers, into: %{}, do: {id, generation})

  defp sync(world), do: step(world, {:workers, open(world)})

  defp add_worker(world) do
    if map_size(open(world)) < 3,
      do:
        sync(
          put_in(
            %{world | next: world.next + 1}.workers[world.next],
            {:open, div(world.next, 200)}
          )
        ),
      else: world
  end

  defp retire(world, id), do: sync(put_in(world.workers[id], :retiring))

  defp dying(world, id) do
    running =
      Map.new(world.running, fn {job, it} ->
        {job, %{it | answers?: it.answers? and it.worker != id}}
      end)

    sync(step(%{put_in(world.workers[id], :dying) | running: running}, {:dying, id}))
  end

  defp ended(world, id) do
    running = Map.reject(world.running, &(elem(&1, 1).worker == id))
    objects = Map.reject(world.objects, &(elem(&1, 1).worker == id))
    world = %{world | workers: Map.delete(world.workers, id), running: running, objects: objects}
    sync(step(world, {:ended, id, %Error{reason: :worker_down}}))
  end

  defp answer(world, id) do
    %{calls: [first | _] = calls, worker: worker, cancelled?: cancelled?} = world.running[id]
    {faults, message} = {Enum.map(calls, & &1.metadata), "message #{world.next}"}
    done = %{world | running: Map.delete(world.running, id)}
    sent = &%{&1 | messages: MapSet.put(&1.messages, message), next: &1.next + 1}

    cond do
      first.kind == :close ->
        step(%{done | objects: Map.delete(done.objects, first.object)}, {:reply, id, :done})

      :kills in faults ->
        dying(world, worker)

      :raises in faults ->
        step(
          done,
          {:reply, id, {:error, %Error{reason: :python, meta: Enum.map(calls, & &1.id)}}}
        )

      first.patience && :rand.uniform(3) == 1 ->
        step(done, {:reply, id, {:unopened, %Error{reason: :timeout}}})

      first.kind == :object ->
        step(done, {:reply, id, {:result, nil}})

      first.kind != :stream ->
        step(sent.(done), {:reply, id, {:result, message}})

      cancelled? or :rand.uniform(4) == 1 ->
        step(done, {:reply, id, :done})

      true ->
        step(sent.(put_in(world.running[id].answers?, false)), {:reply, id, {:item, message}})
    end
  end

  defp wait(world, ms) do
    world = %{world | now: world.now + ms}

    if world.alarm && world.alarm <= world.now,
      do: step(%{world | alarm: nil}, :tick),
      else: world
  end

  ## The scheduler's actions

  defp step(world, event) do
    {actions, scheduler} = Scheduler.step(world.scheduler, event, world.now)
    {again, actions} = Enum.split_with(actions, &(&1 == :look_ahead))
    world = Enum.reduce(actions, %{world | scheduler: scheduler}, &act/2)
    assert Queue.count(scheduler.queue) <= @max_queue and scheduler.queue.bytes <= @max_bytes
    assert Enum.all?(world.callers, &Scheduler.has?(scheduler, elem(&1, 0)))
    assert map_size(scheduler.objects) <= @max_objects
    assert_no_idle_slot(world)
    killed = for {:kill, id} <- actions, do: id
    world = Enum.reduce(killed, world, &dying(&2, &1))
    world = if List.keymember?(actions, :replace, 0), do: sync(world), else: world
    Enum.reduce(again, world, &step(&2, &1))
  end

  # While a slot is free, a call waits only for its batch's `wait`, behind one that is being prepared
  # or two that run, or for its object or that object's worker.
  defp assert_no_idle_slot(%{scheduler: %{slots: %{free: free}} = scheduler} = world)
       when free > 0 do
    assert :gb_sets.is_empty(scheduler.ready)
    preparing = for {_, {[first | _], :preparing}} <- world.batches, do: first.function

    running =
      for {_, %{calls: [%{kind: :batch} = first | _], cancelled?: false}} <- world.running,
          do: first.function

    for {_, call} <- scheduler.queue.calls do
      if call.object do
        assert scheduler.objects[call.object].job || not Slots.room?(scheduler.slots, call.worker)
      else
        assert call.kind == :batch

        assert call.function in preparing or Enum.count(running, &(&1 == call.function)) >= 2 or
                 call.arrived + call.wait >= (world.alarm || :never)
      end
    end
  end

  defp assert_no_idle_slot(_world), do: :ok

  defp act({:answer, to, answer}, world) do
    id = with {id, :next} <- to, do: id
    assert {call, ^to} = world.callers[id], "an answer that nobody waits for"
    check(call, answer, world)
    world = count(world, with({kind, _} <- answer, do: kind))

    case answer do
      {kind, message} when kind in [:result, :item] ->
        assert message in world.messages
        put_in(opened(world, {:replied, message}).callers[id], {call, nil})

      {:object, object} ->
        put_in(%{world | known: [object | world.known]}.callers[id], {call, nil})

      _last ->
        %{world | callers: Map.delete(world.callers, id)}
    end
  end

  defp act({:prepare, %{calls: [first | others] = calls} = job}, world) do
    assert Enum.all?(calls, &(&1.group == first.group and &1.id in world.held))
    assert others == [] or Enum.sum(Enum.map(calls, & &1.rows)) <= first.size
    assert others == [] or Enum.sum(Enum.map(calls, & &1.cost)) <= first.budget
    put_in(world.batches[job.id], {calls, :preparing})
  end

  defp act({:run, %{worker: worker} = job}, world) do
    world = enter(world, job)
    assert Enum.count(world.running, &(elem(&1, 1).worker == worker)) < world.slots
    assert job.kind == :batch or hd(job.calls).id not in world.ran, "a call has run twice"
    calls = if job.kind == :batch, do: elem(world.batches[job.id], 0), else: job.calls

    running = %{
      worker: worker,
      calls: calls,
      object: job.object,
      answers?: true,
      cancelled?: false
    }

    %{put_in(world.running[job.id], running) | ran: MapSet.put(world.ran, hd(job.calls).id)}
  end

  defp act({:deliver, id, message, _generation}, world),
    do: update_in(world.batches[id], fn {calls, :waiting} -> {calls, {:replied, message}} end)

  defp act({order, worker, id}, world) when order in [:next, :cancel] do
    case {world.running[id], world.workers[worker]} do
      {%{worker: ^worker} = job, state} when state != :dying ->
        put_in(world.running[id], %{job | answers?: true, cancelled?: order == :cancel})

      _dead ->
        world
    end
  end

  defp act({:release, calls}, world) do
    for call <- calls, do: refute(Scheduler.has?(world.scheduler, call.id))
    %{world | held: MapSet.difference(world.held, MapSet.new(calls, & &1.id))}
  end

  defp act({:drained, id}, world) do
    assert world.workers[id] == :retiring
    left = for {job, %{worker: ^id}} <- world.running, do: world.scheduler.jobs[job]
    assert Enum.all?(left, &(&1.cancelled? and &1.timer == nil))
    assert left != [] or not Enum.any?(world.objects, &(elem(&1, 1).worker == id))
    put_in(count(world, :drained).workers[id], :dying)
  end

  defp act({:replace, id, _function}, world),
    do: update_in(count(world, :replace).workers[id], &with({:open, _} <- &1, do: :retiring))

  defp act({:own, object, _owner}, world), do: update_in(world.owned, &MapSet.put(&1, object))
  defp act({:disown, object}, world), do: update_in(world.owned, &take!(&1, object))
  defp act({:closed, closer, _outcome}, world), do: update_in(world.closers, &take!(&1, closer))

  defp act({:abort, id}, world), do: %{world | batches: Map.delete(world.batches, id)}
  defp act({:revoke, message}, world), do: opened(world, {:replied, message})
  defp act({:alarm, time}, world), do: %{world | alarm: time}
  defp act({:kill, _worker}, world), do: count(world, :kill)
  defp act(_for_telemetry_or_monitors, world), do: world

  defp take!(set, item) do
    assert item in set
    MapSet.delete(set, item)
  end

  # An object's calls go to its worker, one at a time and in order. Other jobs go to an open worker.
  defp enter(world, %{object: object, worker: worker, kind: kind} = job)
       when object != nil and kind != :object do
    assert %{worker: ^worker, last: last} = world.objects[object]
    assert world.workers[worker] != :dying and job.number > last
    refute Enum.any?(world.running, &(elem(&1, 1).object == object))
    put_in(world.objects[object].last, job.number)
  end

  defp enter(world, %{worker: worker} = job) do
    assert {:open, _} = world.workers[worker]
    if job.object, do: put_in(world.objects[job.id], %{worker: worker, last: 0}), else: world
  end

  defp check(call, {:error, %{reason: :closed}}, _world), do: assert(call.object)

  # An error from the script or from `prepare` is the caller's own, and names nobody else.
  defp check(call, {:error, %{reason: reason, meta: ids}}, _world) when reason != :worker_down,
    do: assert(ids == [call.id] and (reason == :prepare or call.metadata == :raises))

  # A retry is used up only by a call that was alone.
  defp check(%{kind: :batch, retry?: true, id: id}, {:error, _worker_down}, world) do
    batches = for {_, {calls, _}} <- world.batches, Enum.any?(calls, &(&1.id == id)), do: calls
    assert Enum.any?(batches, &match?([_], &1))
  end

  defp check(call, {:refused, :not_ready}, _world), do: assert(call.movable?)
  defp check(%{kind: :batch}, _answer, _world), do: :ok
  defp check(call, {:refused, _}, world), do: refute(call.id in world.ran)
  defp check(call, {:unopened, _}, _world), do: assert(call.patience)
  defp check(call, :stalled, _world), do: assert(call.kind == :stream)
  defp check(_call, _answer, _world), do: :ok

  defp count(world, what), do: %{world | seen: Map.update(world.seen, what, 1, &(&1 + 1))}
end

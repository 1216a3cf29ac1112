defmodule GpuMat.Store.Entry do
  @moduledoc false
  # The process that holds one stored term. It does all the work on mats, so the store never waits,
  # and its exit gives their memory back.
  #
  # Only the store sends to it. So every fetch that came before a replacement is answered before the
  # mats are released.

  alias GpuMat.Native
  alias GpuMat.Args.{Layout, Placement}
  alias GpuMat.Memory.{Buffer, Data}
  alias GpuMat.Runtime.{Deadline, Result}
  alias GpuMat.Sharing.{Distribution, OpenAll, Parcel}

  @alignment 256

  @doc "Sends the store `{:opened, pid}`, or exits with `{:shutdown, error}`. The store monitors it."
  @spec start(Parcel.t()) :: pid()
  def start(parcel), do: elem(spawn_monitor(__MODULE__, :run, [self(), parcel]), 0)

  @doc "Answers `from` with a parcel."
  @spec fetch(pid(), GenServer.from(), pid()) :: term()
  def fetch(entry, from, ticket), do: send(entry, {:fetch, from, ticket})

  @doc "Releases the mats, and then answers `from`, if any, with `:ok`."
  @spec retire(pid(), GenServer.from() | nil) :: term()
  def retire(entry, from), do: send(entry, {:retire, from})

  @spec run(pid(), Parcel.t()) :: :ok
  def run(store, {outline, handles}) do
    Process.monitor(store)

    # There is no deadline here: the store kills this process when its caller gives up.
    with {:ok, opened} <- OpenAll.open_all(handles, timeout: :infinity),
         {:ok, mats} <- adopt(opened) do
      send(store, {:opened, self()})
      serve(outline, mats)
    else
      error -> exit({:shutdown, error})
    end
  end

  defp serve(outline, mats) do
    receive do
      {:fetch, from, ticket} ->
        if node(ticket) != node() or Process.alive?(ticket),
          do:
            Distribution.reply(
              from,
              Parcel.share(outline, mats, ticket, Deadline.default_timeout())
            )

        serve(outline, mats)

      {:retire, from} ->
        Buffer.release_all(mats, [])
        if from, do: Distribution.reply(from, :ok), else: :ok

      {:DOWN, _, _, _store, _} ->
        :ok
    end
  end

  # A mat can be shared only while its owner runs, so those of other OS processes are copied.
  defp adopt(mats) do
    foreign = Enum.filter(mats, &Native.has_remote_owner(&1.ref))

    with {:ok, copies} <-
           foreign |> Enum.group_by(& &1.device) |> Enum.to_list() |> Result.map(&pack/1),
         :ok <- Buffer.release_all(foreign, []) do
      copies = copies |> Enum.concat() |> Map.new()
      {:ok, Enum.map(mats, &Map.get(copies, &1.ref, &1))}
    end
  end

  # Copies into one buffer, which a reader maps once. Gives each mat's reference with its copy.
  defp pack({device, mats}) do
    padded = &(div(Layout.bytes(&1.type, &1.shape) + @alignment - 1, @alignment) * @alignment)
    {offsets, bytes} = Enum.map_reduce(mats, 0, &{&2, &2 + padded.(&1)})

    with {:ok, buffer} <-
           Placement.preferring_vmm([device: device], &Buffer.new(:u8, {bytes}, &1)) do
      Result.map(Enum.zip(mats, offsets), fn {%{type: type, shape: shape} = mat, offset} ->
        {strides, _bytes} = Layout.arrange!(type, shape, nil)
        copy = %{buffer | type: type, shape: shape, strides: strides, offset: offset}
        with :ok <- Data.copy(mat, copy, []), do: {:ok, {mat.ref, copy}}
      end)
    end
  end
end

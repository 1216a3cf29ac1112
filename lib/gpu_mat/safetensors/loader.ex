defmodule GpuMat.Safetensors.Loader do
  @moduledoc false
  # Carries out the NIF's plan for a checkpoint. It allocates every pack first, so that a shortage
  # shows before anything is read. Then it reads them in steps, and cuts them into tensors.

  alias GpuMat.Native
  alias GpuMat.Args.Placement
  alias GpuMat.Diagnostics.Events
  alias GpuMat.Memory.Buffer
  alias GpuMat.Native.Call
  alias GpuMat.Runtime.Result

  # A step ends with a progress event, and the load stops there if its caller has exited. Each step
  # also starts and joins threads, so it is sized to take about this long.
  @step_microseconds 200_000
  @least_step 64 * 1024 * 1024

  @spec load({reference(), list()}, binary(), GpuMat.device(), keyword()) ::
          Result.t(%{String.t() => GpuMat.t()})
  def load({loading, packs}, path, device, opts) do
    sizes = Enum.map(packs, &elem(&1, 0))

    progress = %{
      done: 0,
      total: Enum.sum(sizes),
      start: System.monotonic_time(),
      metadata: %{path: path, device: device}
    }

    with {:ok, buffers} <- Placement.preferring_vmm(opts, &allocate(sizes, device, &1, [])) do
      outcome = read(loading, Enum.with_index(buffers), 0, @least_step, report(progress, 0))
      unchanged = close(loading)
      result = with :ok <- outcome, :ok <- unchanged, do: cut(packs, buffers)
      Buffer.release_all(buffers, [])
      result
    else
      {:error, error} ->
        close(loading)

        {:error,
         %{error | message: "cannot load #{progress.total} bytes from #{path}: #{error.message}"}}
    end
  end

  defp close(loading), do: Result.done(Call.run(&Native.close_weights(&1, loading)))

  defp allocate([], _device, _opts, buffers), do: {:ok, Enum.reverse(buffers)}

  defp allocate([bytes | sizes], device, opts, buffers) do
    case Buffer.blank({:u, 8}, {bytes}, device, :read, opts) do
      {:ok, buffer} -> allocate(sizes, device, opts, [buffer | buffers])
      error -> tap(error, fn _ -> Buffer.release_all(buffers, []) end)
    end
  end

  defp read(_loading, [], _first, _step, _progress), do: :ok

  defp read(loading, [{%{shape: {bytes}}, _index} | rest], bytes, step, progress),
    do: read(loading, rest, 0, step, progress)

  defp read(loading, [{%{shape: {bytes}, ref: ref}, index} | _] = buffers, first, step, progress) do
    last = min(first + step, bytes)
    nif = &Native.read_weights(&1, loading, %{pack: index, from: first, to: last}, ref)

    with {microseconds, {:ok, nil}} <- :timer.tc(fn -> Call.run(nif) end) do
      step = max(div((last - first) * @step_microseconds, microseconds + 1), @least_step)
      read(loading, buffers, last, step, report(progress, last - first))
    else
      {_microseconds, error} -> error
    end
  end

  defp report(progress, bytes) do
    Events.loaded(progress.done + bytes, progress.total, progress.start, progress.metadata)
    %{progress | done: progress.done + bytes}
  end

  defp cut(packs, buffers) do
    views =
      for {{_bytes, tensors}, buffer} <- Enum.zip(packs, buffers),
          {name, {type, shape, strides, offset}} <- tensors,
          do: {name, %{buffer | type: type, shape: shape, strides: strides, offset: offset}}

    retain = fn {name, view} -> with {:ok, mat} <- Buffer.retain(view), do: {:ok, {name, mat}} end
    with {:ok, tensors} <- Result.map(views, retain), do: {:ok, Map.new(tensors)}
  end
end

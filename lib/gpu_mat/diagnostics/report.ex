defmodule GpuMat.Diagnostics.Report do
  @moduledoc false
  # Reports this node's devices, counters and buffers. It also adds to `:out_of_memory` and
  # `:shared` errors who is using the memory.

  alias GpuMat.Native
  alias GpuMat.Args.Options
  alias GpuMat.Native.{Call, Mat}
  alias GpuMat.Runtime.Result

  @named_in_errors 5

  @spec stats() :: GpuMat.stats()
  def stats, do: ask(&Native.stats/1)

  @spec trim() :: :ok
  def trim, do: with(nil <- ask(&Native.trim/1), do: :ok)

  @spec devices() :: [GpuMat.device_info()]
  def devices, do: for(device <- ask(&Native.devices/1), do: %{device | uuid: uuid(device.uuid)})

  defp uuid(nil), do: nil

  defp uuid(bytes) do
    <<a::binary-8, b::binary-4, c::binary-4, d::binary-4, e::binary>> =
      Base.encode16(bytes, case: :lower)

    Enum.join(["GPU", a, b, c, d, e], "-")
  end

  @spec buffers(keyword()) :: [GpuMat.buffer_info()]
  def buffers(opts) do
    Options.check!(opts, [:label])
    all = Enum.map(ask(&Native.buffers/1), &decode/1)

    case Keyword.fetch(opts, :label) do
      {:ok, label} -> Enum.filter(all, &(&1.label === label))
      :error -> all
    end
  end

  defp decode(buffer) do
    holders = for holder <- buffer.holders, do: %{holder | node: node_name(holder.node)}
    %{buffer | holders: holders, label: label(buffer.label)}
  end

  @spec node_name(String.t()) :: node()
  def node_name(name), do: String.to_atom(String.slice(name, 0, 255))

  @spec label(binary() | nil) :: term()
  def label(encoded), do: encoded && :erlang.binary_to_term(encoded)

  defp ask(nif), do: nif |> Call.run() |> Result.unwrap!()

  @doc "Adds to an error who holds the memory: the node's largest users, or those of `mat`."
  @spec explain(result, GpuMat.t() | nil) :: result when result: Result.t(term())
  def explain({:error, %{reason: :out_of_memory} = error}, nil) do
    groups =
      buffers([])
      |> Enum.group_by(&(origin(&1) <> describe_holds(&1)), & &1.bytes)
      |> Enum.sort_by(fn {_, sizes} -> -Enum.sum(sizes) end)
      |> Enum.take(@named_in_errors)
      |> Enum.map(fn {what, sizes} ->
        "\n  * #{Enum.sum(sizes)} bytes in #{length(sizes)} buffer(s) #{what}"
      end)

    held =
      if groups == [],
        do: "This node holds no buffers",
        else: "This node's largest holdings:#{groups}"

    {:error,
     %{error | message: "#{error.message}. Release some mats or revoke their handles. #{held}"}}
  end

  def explain({:error, %{reason: :shared} = error}, %GpuMat{} = mat) do
    with {:ok, ref} <- Mat.ref(mat),
         {:ok, %{} = buffer} <- Call.run(&Native.buffer_of(&1, ref)) do
      {:error, %{error | message: "#{error.message}. It is the buffer #{origin(decode(buffer))}"}}
    else
      _ -> {:error, error}
    end
  end

  def explain(result, _mat), do: result

  defp origin(buffer) do
    Enum.join(
      List.flatten([
        if(buffer.label == nil, do: [], else: "labelled #{inspect(buffer.label, limit: 8)}"),
        if(buffer.allocated_by,
          do: "allocated by #{process(buffer.allocated_by)}",
          else: "copied by GpuMat"
        ),
        Enum.map(buffer.pins, &"pinned by #{process(&1)}")
      ]),
      ", "
    )
  end

  defp describe_holds(buffer) do
    Enum.map_join(buffer.holders, &", open on #{&1.node} (OS pid #{&1.os_pid})") <>
      if(buffer.handles > 0, do: ", with unopened handles", else: "")
  end

  defp process(pid) do
    case Process.info(pid, :registered_name) do
      {:registered_name, name} when is_atom(name) -> "#{inspect(name)} (#{inspect(pid)})"
      nil -> "#{inspect(pid)} (exited)"
      _ -> inspect(pid)
    end
  end
end

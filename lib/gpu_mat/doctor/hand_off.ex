defmodule GpuMat.Doctor.HandOff do
  @moduledoc false
  # Checks sharing by handing a buffer to another VM and comparing the bytes that it reads. On some
  # platforms a mapping succeeds and yet shows other bytes. The other VM is asked only for public
  # functions, so it may run any version.
  #
  # Protocol: the doctor of another node, which may be another version, calls `to_node/1` by this
  # module's name. Keep the name, the argument and the result.

  alias GpuMat.Args.Device
  alias GpuMat.Doctor.{Checks, Remedy}
  alias GpuMat.Memory.{Buffer, Data, View}
  alias GpuMat.Runtime.{Deadline, LocalNode}
  alias GpuMat.Sharing.{Distribution, Share}

  @type call :: (module(), atom(), [term()] -> term())

  @bytes 256 * 1024
  # Some ways of sharing lose a view's offset.
  @offset 4096
  @patience 30_000
  @ping_timeout 5_000
  @wrong "the other process saw wrong bytes, so sharing is broken on this platform. " <>
           "Try the other kind of :memory, or open with copy: :always"

  @spec to_new_process() :: [Checks.finding()]
  def to_new_process do
    device = Device.option!([])

    kinds =
      if device == :host,
        do: [],
        else: for(kind <- [:default, :vmm], do: [device: device, memory: kind])

    case new_process() do
      {:ok, other} ->
        call = &:peer.call(other.control, &1, &2, &3, 2 * @patience)

        try do
          Enum.map(kinds ++ [[device: :host]], &in_place(call, &1, other.os_pid))
        after
          LocalNode.stop(other)
        end

      {:error, why} ->
        [
          {:fail, "Hand-off",
           "no second VM could be started: #{why}. Check that this user may run #{LocalNode.executable("erl")}, and the limits on processes and memory"}
        ]
    end
  end

  defp new_process do
    Process.flag(:trap_exit, true)
    {:ok, LocalNode.start_alone!()}
  catch
    kind, reason -> {:error, Exception.format_banner(kind, reason)}
  end

  @doc "The finding for one kind of memory."
  @spec in_place(call(), keyword(), pos_integer()) :: Checks.finding()
  def in_place(call, placement, os_pid) do
    what = describe(placement)

    case compare(call, placement, :never) do
      :ok ->
        {:ok, "Hand-off", "#{what}: OS process #{os_pid} read the same bytes in place"}

      :wrong ->
        {:fail, "Hand-off", "#{what}: #{@wrong}"}

      {:error, error} ->
        {status, text} = judge(error, placement)
        {status, "Hand-off", "#{what}: #{text}"}
    end
  end

  # What a driver without :vmm memory causes is only a note, since GpuMat can do without.
  defp judge(%{reason: reason} = error, placement) do
    case reason in [:wrong_device, :not_exportable] and lacks_vmm?(placement[:device]) do
      true when reason == :wrong_device ->
        {:note, "#{error.message}. Other nodes get copies over distribution"}

      true ->
        {if(placement[:memory] == :vmm, do: :note, else: :fail), Remedy.explain(error)}

      false ->
        {:fail, Remedy.explain(error)}
    end
  end

  defp lacks_vmm?(device) do
    case Buffer.new(:u8, {1}, device: device, memory: :vmm) do
      {:ok, mat} -> Buffer.using(mat, fn _ -> false end)
      {:error, error} -> error.reason == :not_exportable
    end
  end

  defp describe(device: :host), do: "host memory"
  defp describe(device: gpu, memory: :vmm), do: ":vmm memory of #{inspect(gpu)}"
  defp describe([{:device, gpu} | _]), do: "memory of #{inspect(gpu)}"

  @spec with_node(node()) :: [Checks.finding()]
  def with_node(node) do
    cond do
      node != node() and not Node.alive?() ->
        [{:fail, "Node", "this node is not distributed: start it with --name or --sname"}]

      Distribution.within(Deadline.new(@ping_timeout), fn -> Node.ping(node) end) != {:ok, :pong} ->
        [
          {:fail, "Node",
           "#{node} does not answer: check that it runs and is not stopped, its name, the cookie, and that both have long names or both short"}
        ]

      call(node, {:code, :ensure_loaded, [__MODULE__]}, @patience) != {:module, __MODULE__} ->
        [
          {:fail, "Node",
           "#{node} cannot load GpuMat 0.2 or later: add it to that application's deps"}
        ]

      true ->
        [to_node(node), call(node, {__MODULE__, :to_node, [node()]}, 2 * @patience)]
    end
  catch
    {:silent, node} -> [silent(node)]
  end

  defp call(node, call, timeout) do
    case Distribution.rpc(node, call, Deadline.new(timeout)) do
      {:ok, result} -> result
      _timeout_or_unreachable -> throw({:silent, node})
    end
  end

  defp silent(node),
    do:
      {:fail, "Node", "#{node} stopped answering: check that it runs, and its link to #{node()}"}

  @spec to_node(node()) :: Checks.finding()
  def to_node(node) do
    {call, placement} =
      {&call(node, {&1, &2, &3}, @patience + @ping_timeout), [device: Device.option!([])]}

    {status, text} =
      case compare(call, placement, :never) do
        :ok ->
          {:ok, "in place, since they share a machine, a user and the device"}

        {:error, %{reason: reason} = why} when reason in [:unreachable, :wrong_device] ->
          with :ok <- compare(call, placement, :always),
               do: {:note, "by copy, because #{Remedy.explain(why)}"},
               else: (failure -> failed(failure))

        failure ->
          failed(failure)
      end

    {status, "Node", "#{describe(placement)}, from #{node()} to #{node}: #{text}"}
  rescue
    error in ArgumentError -> {:fail, "Node", "on #{node()}: #{Remedy.explain(error)}"}
  catch
    {:silent, node} -> silent(node)
  end

  defp failed(:wrong), do: {:fail, @wrong}
  defp failed({:error, error}), do: {:fail, Remedy.explain(error)}

  # Compares twice, with new bytes. The second open reuses the first one's mapping, so it shows that
  # the mapping follows the owner's writes.
  defp compare(call, placement, copy) do
    with {:ok, mat} <- Buffer.new(:u8, {@offset + @bytes}, placement) do
      Buffer.using(View.slice(mat, [@offset..-1//1]), fn view ->
        with :ok <- round(call, view, copy), do: round(call, view, copy)
      end)
    end
  end

  defp round(call, view, copy) do
    {bytes, opts} = {:rand.bytes(@bytes), [copy: copy, timeout: @patience]}

    with :ok <- Data.write(view, bytes, []), {:ok, handle} <- Share.share(view, watch: self()) do
      seen =
        try do
          call.(GpuMat, :with_open, [handle, opts, &GpuMat.download/1])
        after
          Share.revoke(handle)
        end

      with {:ok, downloaded} <- seen,
           {:ok, read} <- downloaded,
           do: if(read == bytes, do: :ok, else: :wrong)
    end
  end
end

defmodule GpuMat.Nx.Backend do
  @moduledoc false
  # Hides the differences between versions of Nx and between its back ends. Nothing declares
  # whether a back end has pointers, for which types or on which devices, so this module tries.
  #
  #     version   Nx.to_pointer gives     Nx.from_pointer gives
  #     Nx 0.8    {:ok, byte_list}        {:ok, tensor}
  #     Nx 0.9    {:ok, %Nx.Pointer{}}    {:ok, tensor}
  #     later     %Nx.Pointer{}           tensor

  alias GpuMat.Args.{BarePointer, Options, Type}
  alias GpuMat.Nx.Exla
  alias GpuMat.Runtime.Result

  @type t :: {module(), keyword()}
  @typep tensor :: GpuMat.Nx.tensor()

  # Up to this size, downloading a tensor costs less than compiling a slice of it.
  @download_bytes 1024 * 1024

  @doc "Calls Nx, which is not there when this is compiled."
  @spec nx(atom(), [term()]) :: term()
  def nx(function, arguments), do: apply(Nx, function, arguments)

  @spec check_nx() :: GpuMat.status()
  def check_nx do
    if Code.ensure_loaded?(Nx),
      do: :ok,
      else: Result.error(:no_nx, "Nx is not available: add :nx to your application's deps")
  end

  @spec option!(keyword()) :: t()
  def option!(opts) do
    {module, options} =
      case opts[:backend] || nx(:default_backend, []) do
        {module, options} when is_atom(module) and is_list(options) -> {module, options}
        module when is_atom(module) -> {module, []}
        other -> Options.malformed!(":backend to be a module or {module, options}", other)
      end

    unless Code.ensure_loaded?(module) and function_exported?(module, :init, 1),
      do: Options.malformed!(":backend to be a back end of Nx", module)

    # The back end raises for an option that it does not know.
    module.init(options)
    {module, options}
  end

  @spec bare(term()) :: term()
  def bare({:ok, value}), do: value
  def bare(value), do: value

  @doc "A bare pointer of ours, as the Nx in use takes it."
  @spec pointer([byte()], non_neg_integer(), GpuMat.device()) :: GpuMat.Nx.pointer()
  def pointer(list, bytes, device) do
    pointer = %{__struct__: Nx.Pointer, kind: :local, address: nil, handle: nil, data_size: bytes}

    case {byte_lists?(), BarePointer.parse!(list, nil), device} do
      {true, _, _} -> list
      {_, <<_::binary>> = ipc, {:cuda, n}} -> %{pointer | kind: :ipc, handle: ipc, address: n}
      {_, address, _} -> %{pointer | address: address}
    end
  end

  defp byte_lists?, do: not Code.ensure_loaded?(Nx.Pointer) and Code.ensure_loaded?(Nx)

  @doc """
  Sets the back end's options to the mat's device, unless they name a device already. Also returns
  whether the back end is then on the mat's device.
  """
  @spec place(t(), GpuMat.device()) :: {t(), boolean()}
  def place({EXLA.Backend, given}, device) do
    {placed, here?} = Exla.place(given, device)
    {{EXLA.Backend, placed}, here?}
  end

  def place({module, given}, device) do
    placed =
      case {module, device} do
        {Torchx.Backend, :host} -> [device: :cpu]
        {Torchx.Backend, gpu} -> [device: gpu]
        _unknown -> []
      end

    cond do
      # An unknown back end may not support the GPU at all, and a device pointer would crash it.
      placed == [] -> {{module, given}, device == :host}
      Enum.all?(given, &same?(&1, placed)) -> {{module, Keyword.merge(given, placed)}, true}
      true -> {{module, given}, false}
    end
  end

  defp same?({:device, :cuda}, placed), do: match?({:cuda, _}, placed[:device])
  defp same?({:device, {:cpu, _}}, placed), do: placed[:device] == :cpu
  defp same?({key, value}, placed), do: Keyword.get(placed, key, value) == value

  @doc "Refuses a back end that would crash if it were tried."
  @spec check_usable(t()) :: GpuMat.status()
  def check_usable({EXLA.Backend, options}), do: Exla.check(options)
  def check_usable(_backend), do: :ok

  @spec alignment(t(), GpuMat.type()) :: pos_integer()
  def alignment({Torchx.Backend, _}, type), do: Type.size(type)
  def alignment(_backend, _type), do: alignment()

  @doc "An alignment that every back end accepts. XLA needs this much."
  @spec alignment() :: pos_integer()
  def alignment, do: 64

  @doc """
  Whether a tensor on a mat's memory is safe, whatever is done with it. Torchx makes views, which
  would not keep that memory. An unknown back end might too.
  """
  @spec confines?(t()) :: boolean()
  def confines?({EXLA.Backend, options}), do: Exla.confines?(options)
  def confines?(_backend), do: false

  @doc "A tensor on the memory of a `pointer/3`."
  @spec wrap(t(), GpuMat.Nx.pointer(), GpuMat.type(), GpuMat.shape()) :: Result.t(tensor())
  def wrap({module, options}, pointer, type, shape) do
    options =
      for {key, value} <- options,
          do: {if(key == :client and is_list(pointer), do: :client_name, else: key), value}

    case attempt(:from_pointer, [{module, options}, pointer, type, shape]) do
      {:error, cause} -> no_pointers(module, type, cause)
      tensor -> {:ok, tensor}
    end
  end

  @doc "Puts a term where it travels with the tensor's memory. EXLA passes its buffers on alone."
  @spec keep(tensor(), term()) :: tensor()
  def keep(%{data: %{__struct__: EXLA.Backend, buffer: buffer} = data} = tensor, keeper),
    do: %{tensor | data: %{data | buffer: Map.put(buffer, __MODULE__, keeper)}}

  def keep(tensor, keeper), do: %{tensor | data: Map.put(tensor.data, __MODULE__, keeper)}

  @doc "Raises if a tensor on a mat's memory is EXLA's, and not the one that `keep/2` marked."
  @spec check_not_donated!(tensor()) :: :ok
  def check_not_donated!(%{data: %{__struct__: EXLA.Backend, buffer: buffer}})
      when not is_map_key(buffer, __MODULE__) do
    raise ArgumentError,
          "the tensor was donated, so EXLA has written its result over the mat: " <>
            "leave out Nx.donatable/1, or copy: :never"
  end

  def check_not_donated!(_tensor), do: :ok

  @doc "Says why `address/1` gave nil. A tensor that cannot be read at all raises Nx's own error."
  @spec why_no_pointer(tensor()) :: {:error, GpuMat.Error.t()}
  def why_no_pointer(%{data: %{__struct__: module}, type: type} = tensor) do
    nx(:to_binary, [tensor, [limit: 1]])

    case attempt(:to_pointer, [tensor, [mode: :local]]) do
      {:error, cause} -> no_pointers(module, type, cause)
      _padded -> no_pointers(module, type, nil)
    end
  end

  @spec no_pointers(module(), GpuMat.type(), term()) :: {:error, GpuMat.Error.t()}
  def no_pointers(module, type, cause) do
    said = if is_exception(cause), do: " (#{Exception.message(cause)})"

    Result.error(
      :not_exportable,
      "#{inspect(module)} has no pointers to #{inspect(type)} data on this device#{said}: " <>
        "allow a copy"
    )
  end

  @doc "A new tensor that may have a pointer to write through, or nil."
  @spec blank(t(), GpuMat.type(), GpuMat.shape()) :: tensor() | nil
  def blank({Nx.BinaryBackend, _}, _type, _shape), do: nil

  def blank({module, options} = backend, type, shape) do
    with false <- module == EXLA.Backend and Exla.on_host?(options),
         %{} = zero <- attempt(:tensor, [0, [type: type, backend: backend]]),
         do: nx(:broadcast, [zero, shape]),
         else: (_ -> nil)
  end

  @doc "The back end for a binary: on the mat's device, unless `blank/3` has failed there."
  @spec for_upload(t(), t(), tensor() | nil) :: t()
  def for_upload({module, _} = given, placed, blank),
    do: if(blank || module == EXLA.Backend, do: placed, else: given)

  @doc "Refuses to write to memory that may be an Erlang binary's."
  @spec check_access(tensor(), GpuMat.access() | nil) :: GpuMat.status()
  def check_access(tensor, access) do
    if access == :write and in_binary?(tensor) do
      Result.error(
        :read_only,
        "EXLA may keep a host tensor in the Erlang binary that it was made from, which must " <>
          "not change: write to a copy, and make a new tensor with to_tensor/2"
      )
    else
      :ok
    end
  end

  @spec in_binary?(tensor()) :: boolean()
  def in_binary?(%{data: %{__struct__: EXLA.Backend, buffer: %{client_name: client}}}),
    do: Exla.on_host?(client: client)

  def in_binary?(_tensor), do: false

  @doc "The address of a tensor's dense data, or nil. Torchx pads some unsigned types."
  @spec address(tensor()) :: non_neg_integer() | nil
  def address(%{type: {_, bits}, shape: shape} = tensor) when rem(bits, 8) == 0 do
    bytes = Tuple.product(shape) * div(bits, 8)

    case attempt(:to_pointer, [tensor, [mode: :local]]) do
      %{kind: :local, address: address, data_size: ^bytes} -> address
      list when is_list(list) -> BarePointer.parse!(list, :local)
      _ -> nil
    end
  end

  def address(_packed), do: nil

  @doc """
  Returns once the back end has written a tensor's memory, or has queued that on the GPU.

  XLA queues uploads and copies from a thread pool, so waiting for the GPU can miss them. Nx has no
  call that only waits, so this reads an element. EXLA downloads the whole tensor for any read,
  hence the slice on a GPU. On the host a slice would wait for every other computation. Torchx
  queues its work before it returns.
  """
  @spec await(tensor()) :: :ok
  def await(%{data: %{__struct__: module}}) when module in [Torchx.Backend, Nx.BinaryBackend],
    do: :ok

  def await(tensor) do
    # An operation on a donatable tensor may free it.
    %{type: {_, bits}, shape: shape} =
      tensor = Map.replace(nx(:devectorize, [tensor]), :donatable?, false)

    each_axis = &List.duplicate(&1, tuple_size(shape))

    probe =
      if Tuple.product(shape) * bits > @download_bytes * 8 and not in_binary?(tensor),
        do: nx(:slice, [tensor, each_axis.(0), each_axis.(1)]),
        else: tensor

    nx(:to_binary, [probe, [limit: 1]])
    :ok
  end

  @doc "Waits for an EXLA tensor on another device than `backend`: it may be a copy under way."
  @spec await_transfer(tensor(), t()) :: :ok
  def await_transfer(%{data: %{buffer: buffer}} = tensor, {EXLA.Backend, options}) do
    place = {Map.get(buffer, :client_name), Map.get(buffer, :device_id)}
    if place == {options[:client], options[:device_id] || 0}, do: :ok, else: await(tensor)
  end

  def await_transfer(_tensor, _backend), do: :ok

  @doc "Where a tensor's address may be, as `device:` options to try in order."
  @spec devices(tensor()) :: [:auto | :host]
  def devices(%{data: data}) do
    case data do
      %{__struct__: Torchx.Backend, ref: {:cpu, _}} -> [:host]
      %{__struct__: Torchx.Backend} -> [:auto]
      %{__struct__: EXLA.Backend, buffer: %{client_name: :host}} -> [:host]
      %{__struct__: EXLA.Backend} -> [:auto]
      _ -> [:auto, :host]
    end
  end

  @doc "Whether `keeper/2` outlasts anything that is done with the tensor."
  @spec keeps?(tensor()) :: boolean()
  def keeps?(%{data: %{__struct__: module}}), do: module == Torchx.Backend

  @doc """
  What keeps the memory at `address/1`. Torchx's "copy" to the same device is a second reference,
  which outlasts a transfer or deallocation of the tensor.
  """
  @spec keeper(tensor(), GpuMat.device()) :: term()
  def keeper(%{data: %{__struct__: Torchx.Backend}} = tensor, device),
    do: {tensor, nx(:backend_copy, [tensor, elem(place({Torchx.Backend, []}, device), 0)])}

  def keeper(tensor, _device), do: tensor

  defp attempt(function, arguments) do
    bare(nx(function, arguments))
  catch
    _kind, reason -> {:error, reason}
  end
end

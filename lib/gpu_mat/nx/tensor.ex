defmodule GpuMat.Nx.Tensor do
  @moduledoc false
  # Converts between mats and Nx tensors. They share memory if the back end allows it; otherwise the
  # data is copied.

  import GpuMat.Nx.Backend, only: [nx: 2]
  alias GpuMat.Args.{BarePointer, Device, Layout, Options, Type}
  alias GpuMat.Memory.{Buffer, Data, Pointer, View}
  alias GpuMat.Native.{Call, Mat}
  alias GpuMat.Nx.Backend

  @typep tensor :: GpuMat.Nx.tensor()

  # Why memory cannot be shared in place.
  @obstacles [:not_exportable, :not_contiguous, :wrong_device]

  @spec from_tensor(term(), keyword()) :: Call.result(GpuMat.t())
  def from_tensor(tensor, opts) do
    Options.check!(opts, [:copy, :device, :access, :into, :stream])
    mode = Options.get!(opts, :copy, :auto, {:in, [:auto, :never, :always]})
    access = Options.get!(opts, :access, :read, {:in, [:read, :write]})
    wanted = if Keyword.has_key?(opts, :device), do: Device.option!(opts)
    making = Keyword.take(opts, [:device, :into, :stream])

    if mode == :never and opts[:into],
      do: raise(ArgumentError, ":into copies, so it cannot go with copy: :never")

    with :ok <- Backend.check_nx() do
      %{type: type, shape: shape} = tensor = tensor!(tensor)

      case borrow(tensor, access) do
        nil when mode == :never ->
          no_pointers(tensor.data.__struct__, type)

        nil ->
          Buffer.upload(nx(:to_binary, [tensor]), type, shape, making)

        {:ok, %{device: device} = mat} ->
          cond do
            wanted in [nil, device] and mode != :always and !opts[:into] -> {:ok, mat}
            mode == :never -> Buffer.using(mat, &other_device(&1.device, wanted))
            true -> Buffer.using(mat, &Buffer.clone(&1, making))
          end

        error ->
          error
      end
    end
  end

  defp tensor!(%{__struct__: Nx.Tensor} = tensor) do
    %{type: type, shape: shape} = tensor = nx(:devectorize, [tensor])
    %{tensor | type: Type.normalize!(type), shape: Layout.shape!(shape)}
  end

  defp tensor!(other), do: Options.malformed!("an %Nx.Tensor{}", other)

  defp borrow(%{type: type, shape: shape} = tensor, access) do
    with address when address != nil <- Backend.address(tensor),
         device when device != nil <-
           Enum.find_value(Backend.devices(tensor), &locate(address, &1)) do
      Backend.await(tensor)
      opts = [device: device, access: access, keep_alive: Backend.keeper(tensor, device)]
      Pointer.wrap(address, type, shape, opts)
    end
  end

  defp locate(_address, :host), do: :host
  defp locate(address, :auto), do: Pointer.locate(address)

  @spec to_tensor(term(), keyword()) :: Call.result(tensor())
  def to_tensor(mat, opts) do
    Options.check!(opts, [:backend, :names, :stream])

    with {:ok, %{type: type, shape: shape} = mat} <- source(mat),
         given = Backend.option!(opts),
         {placed, _} = Backend.place(given, mat.device),
         :ok <- Backend.check_usable(placed) do
      blank = Backend.blank(placed, type, shape)
      stream = Keyword.take(opts, [:stream])

      case blank && borrow(blank, :write) do
        nil ->
          with {:ok, binary} <- Data.download(mat, stream) do
            flat = nx(:from_binary, [binary, type, [backend: if(blank, do: placed, else: given)]])
            {:ok, named(nx(:reshape, [flat, shape]), opts)}
          end

        {:ok, target} ->
          # The back end may still be writing the zeroes, on a stream that we do not know. So wait
          # for the whole GPU before copying.
          copy = &with(:ok <- Data.synchronize(&1, []), do: Data.copy(mat, &1, stream))
          with :ok <- Buffer.using(target, copy), do: {:ok, named(blank, opts)}

        error ->
          error
      end
    end
  end

  @spec with_tensor(term(), keyword(), (tensor() -> result)) :: Call.result(result)
        when result: var
  def with_tensor(mat, opts, fun) do
    Options.check!(opts, [:backend, :names, :copy, :stream])
    mode = Options.get!(opts, :copy, :auto, {:in, [:auto, :never]})
    Options.function!(fun)

    with {:ok, mat} <- source(mat),
         {:error, %{reason: reason}} when reason in @obstacles and mode == :auto <-
           in_place(mat, opts, fun),
         {:ok, tensor} <- to_tensor(mat, Keyword.delete(opts, :copy)) do
      {:ok, fun.(tensor)}
    end
  end

  defp in_place(%{type: type, shape: shape, device: device} = mat, opts, fun) do
    {{module, _} = backend, here?} = Backend.place(Backend.option!(opts), device)
    {bytes, stream} = {Layout.bytes(type, shape), Keyword.take(opts, [:stream])}

    call = fn list ->
      start = BarePointer.parse!(list, :local)

      with :ok <- check_aligned(start, Backend.alignment(backend, type)),
           %{} = tensor <-
             Backend.wrap(backend, Backend.pointer(list, bytes, device), type, shape) ||
               no_pointers(module, type) do
        try do
          {:ok, detach(fun.(named(tensor, opts)), backend, start..(start + bytes - 1))}
        after
          nx(:backend_deallocate, [tensor])
        end
      end
    end

    with :ok <- Backend.check_usable(backend),
         :ok <- check_backend(backend, here?, mat),
         :ok <- check_dense(mat),
         {:ok, result} <- Pointer.with_pointer(mat, :local, stream, call),
         do: result
  end

  defp check_backend({Nx.BinaryBackend = module, _}, _here?, mat),
    do: no_pointers(module, mat.type)

  defp check_backend(_backend, true, _mat), do: :ok
  defp check_backend(backend, false, mat), do: other_device(mat.device, backend)

  @spec check_dense(GpuMat.t()) :: GpuMat.status()
  def check_dense(mat) do
    if View.contiguous?(check_not_empty!(mat)),
      do: :ok,
      else: Call.error(:not_contiguous, "Nx needs dense data, and this mat is strided: clone it")
  end

  @spec check_aligned(non_neg_integer(), pos_integer()) :: GpuMat.status()
  def check_aligned(address, alignment) when rem(address, alignment) == 0, do: :ok

  def check_aligned(_address, alignment) do
    Call.error(
      :not_exportable,
      "Nx needs data that is aligned to #{alignment} bytes, and this view is not: clone it"
    )
  end

  # Makes `fun`'s result independent of the mat's memory, whose addresses are `range`. A tensor in
  # that memory is replaced by a copy, and a transfer to another device is waited for.
  defp detach(
         %{__struct__: Nx.Tensor, data: %{__struct__: module}} = it,
         {module, _} = backend,
         range
       ) do
    flat = nx(:devectorize, [it])

    if Backend.address(flat) in range do
      view = Call.unwrap!(from_tensor(flat, []))
      %{it | data: Call.unwrap!(Buffer.using(view, &to_tensor(&1, backend: backend))).data}
    else
      Backend.await_transfer(flat, backend)
      it
    end
  end

  defp detach([head | tail], backend, range),
    do: [detach(head, backend, range) | detach(tail, backend, range)]

  defp detach(tuple, backend, range) when is_tuple(tuple),
    do: tuple |> Tuple.to_list() |> detach(backend, range) |> List.to_tuple()

  defp detach(%{} = map, backend, range),
    do: :maps.map(fn _key, value -> detach(value, backend, range) end, map)

  defp detach(other, _backend, _range), do: other

  defp source(mat) do
    with :ok <- Backend.check_nx(), {:ok, device} <- Mat.device(mat) do
      # Nx's masks are bytes of 0 and 1.
      type = with {:bool, 8} <- mat.type, do: {:u, 8}
      {:ok, check_not_empty!(%{mat | device: device, type: type})}
    end
  end

  defp check_not_empty!(mat) do
    if Tuple.product(Mat.well_formed!(mat).shape) > 0,
      do: mat,
      else: Options.malformed!("a shape with no zero, since Nx has no empty tensors", mat.shape)
  end

  defp named(tensor, opts),
    do: if(opts[:names], do: nx(:rename, [tensor, opts[:names]]), else: tensor)

  defp no_pointers(module, type) do
    Call.error(
      :not_exportable,
      "#{inspect(module)} has no pointers to #{inspect(type)} data on this device: allow a copy"
    )
  end

  defp other_device(device, wanted) do
    Call.error(
      :wrong_device,
      "the data is on #{inspect(device)}, and only a copy can reach #{inspect(wanted)}"
    )
  end
end

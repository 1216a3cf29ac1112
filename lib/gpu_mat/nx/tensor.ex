defmodule GpuMat.Nx.Tensor do
  @moduledoc false
  # Converts between mats and Nx tensors. They share memory if the back end allows it; otherwise the
  # data is copied.

  import GpuMat.Nx.Backend, only: [nx: 2]
  alias GpuMat.Args.{Device, Layout, Options, Type}
  alias GpuMat.Memory.{Buffer, Data, Pointer, View}
  alias GpuMat.Native.Mat
  alias GpuMat.Nx.Backend
  alias GpuMat.Runtime.Result

  @typep tensor :: GpuMat.Nx.tensor()

  @spec from_tensor(term(), keyword()) :: Result.t(GpuMat.t())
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

      copy? = mode == :always or opts[:into] != nil
      # A caller who wants to write to the tensor can have no use for a copy.
      copy? = copy? or (mode == :auto and access == :read and not Backend.keeps?(tensor))

      case borrow(tensor, if(copy?, do: :read, else: access)) do
        nil when mode == :never ->
          Backend.why_no_pointer(tensor)

        nil ->
          Buffer.upload(nx(:to_binary, [tensor]), type, shape, making)

        {:ok, %{device: device} = mat} ->
          cond do
            wanted in [nil, device] and not copy? -> {:ok, mat}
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
           Enum.find_value(Backend.devices(tensor), &locate(address, &1)),
         :ok <- Backend.check_access(tensor, access) do
      Backend.await(tensor)
      opts = [device: device, access: access, keep_alive: Backend.keeper(tensor, device)]
      Pointer.wrap(address, type, shape, opts)
    end
  end

  defp locate(_address, :host), do: :host
  defp locate(address, :auto), do: Pointer.locate(address)

  @spec to_tensor(term(), keyword()) :: Result.t(tensor())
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
            # Only `Nx.BinaryBackend` reshapes without a computation, which could wait for others.
            flat = nx(:from_binary, [binary, type, [backend: Nx.BinaryBackend]])
            tensor = named(nx(:reshape, [flat, shape]), opts)
            {:ok, nx(:backend_transfer, [tensor, Backend.for_upload(given, placed, blank)])}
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

  @spec check_dense(GpuMat.t()) :: GpuMat.status()
  def check_dense(mat) do
    if View.contiguous?(check_not_empty!(mat)),
      do: :ok,
      else:
        Result.error(:not_contiguous, "Nx needs dense data, and this mat is strided: clone it")
  end

  @spec check_aligned(non_neg_integer(), pos_integer()) :: GpuMat.status()
  def check_aligned(address, alignment) when rem(address, alignment) == 0, do: :ok

  def check_aligned(_address, alignment) do
    Result.error(
      :not_exportable,
      "Nx needs data that is aligned to #{alignment} bytes, and this view is not: clone it"
    )
  end

  @doc "The mat as Nx sees it."
  @spec source(term()) :: Result.t(GpuMat.t())
  def source(mat) do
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

  @spec named(tensor(), keyword()) :: tensor()
  def named(tensor, opts),
    do: if(opts[:names], do: nx(:rename, [tensor, opts[:names]]), else: tensor)

  @spec other_device(GpuMat.device(), term()) :: {:error, GpuMat.Error.t()}
  def other_device(device, wanted) do
    Result.error(
      :wrong_device,
      "the data is on #{inspect(device)}, and only a copy can reach #{inspect(wanted)}"
    )
  end
end

defmodule GpuMat.Nx.Scope do
  @moduledoc false
  # Gives a function a tensor with a mat's values: on the mat's own memory, or else a copy.

  import GpuMat.Nx.Backend, only: [nx: 2]
  alias GpuMat.Args.{BarePointer, Layout, Options}
  alias GpuMat.Memory.{Buffer, Loan}
  alias GpuMat.Nx.{Backend, Tensor}
  alias GpuMat.Runtime.Result

  # Why memory cannot be shared in place.
  @obstacles [:not_exportable, :not_contiguous, :wrong_device]

  @spec with_tensor(term(), keyword(), (GpuMat.Nx.tensor() -> result)) :: Result.t(result)
        when result: var
  def with_tensor(mat, opts, fun) do
    Options.check!(opts, [:backend, :names, :copy, :stream])
    mode = Options.get!(opts, :copy, :auto, {:in, [:auto, :never]})
    Options.function!(fun)

    with {:ok, mat} <- Tensor.source(mat),
         {backend, here?} = Backend.place(Backend.option!(opts), mat.device),
         :ok <- Backend.check_usable(backend) do
      cond do
        mode == :never -> in_place(mat, {backend, here?}, opts, fun)
        here? and Backend.confines?(backend) -> in_place_or_copy(mat, backend, opts, fun)
        true -> copy(mat, opts, fun)
      end
    end
  end

  defp in_place_or_copy(mat, backend, opts, fun) do
    with {:error, %{reason: reason}} when reason in @obstacles <-
           in_place(mat, {backend, true}, opts, fun),
         do: copy(mat, opts, fun)
  end

  defp copy(mat, opts, fun) do
    with {:ok, tensor} <- Tensor.to_tensor(mat, Keyword.delete(opts, :copy)),
         do: {:ok, fun.(tensor)}
  end

  defp in_place(mat, {{Nx.BinaryBackend = module, _}, _here?}, _opts, _fun),
    do: Backend.no_pointers(module, mat.type, nil)

  defp in_place(mat, {backend, false}, _opts, _fun), do: Tensor.other_device(mat.device, backend)

  defp in_place(%{type: type, shape: shape} = mat, {backend, true}, opts, fun) do
    bytes = Layout.bytes(type, shape)

    open = fn list, keeper ->
      start = BarePointer.parse!(list, :local)

      with :ok <- Tensor.check_aligned(start, Backend.alignment(backend, type)),
           pointer = Backend.pointer(list, bytes, mat.device),
           {:ok, tensor} <- Backend.wrap(backend, pointer, type, shape),
           do: {:ok, {Backend.keep(tensor, keeper), start..(start + bytes - 1)}}
    end

    close = fn {tensor, _range} -> nx(:backend_deallocate, [tensor]) end

    call = fn {tensor, range} ->
      Loan.detach(fun.(Tensor.named(tensor, opts)), Nx.Tensor, &detach(&1, backend, range))
    end

    with :ok <- Tensor.check_dense(mat),
         do: Loan.during(mat, Keyword.take(opts, [:stream]), open, close, call)
  end

  # Makes a tensor independent of the mat's memory, whose addresses are `range`. One in that memory
  # is replaced by a copy, and a transfer to another device is waited for.
  defp detach(%{data: %{__struct__: module}} = tensor, {module, _} = backend, range) do
    flat = nx(:devectorize, [tensor])

    if Backend.address(flat) in range do
      Backend.check_not_donated!(flat)
      view = Result.unwrap!(Tensor.from_tensor(flat, copy: :never))
      copy = Result.unwrap!(Buffer.using(view, &Tensor.to_tensor(&1, backend: backend)))
      %{tensor | data: copy.data}
    else
      Backend.await_transfer(flat, backend)
      tensor
    end
  end

  defp detach(tensor, _backend, _range), do: tensor
end

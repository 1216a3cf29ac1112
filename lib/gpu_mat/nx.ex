defmodule GpuMat.Nx do
  @moduledoc """
  Exchanges mats with Nx. GpuMat does not depend on it: add `:nx` to your own application, or the
  functions on tensors give `:no_nx`.

  EXLA, and Torchx after 0.13.1, have pointers, so the data stays on its device. Any other back end
  gets the same values through the host.

      iex> mat = GpuMat.Nx.from_tensor!(Nx.tensor([[1, 2], [3, 4]], type: :u8))
      iex> GpuMat.Nx.with_tensor(mat, &(&1 |> Nx.sum() |> Nx.to_number()))
      {:ok, 10}
      iex> mat |> GpuMat.permute([1, 0]) |> GpuMat.Nx.to_tensor!() |> Nx.to_flat_list()
      [1, 3, 2, 4]

  A type or shape that the other side lacks raises `ArgumentError`: GpuMat has no sub-byte
  types and at most 8 axes, and Nx has no empty tensors.

  Nx has no `:bool`, so such a mat becomes a `:u8` tensor of 0 and 1, like Nx's own masks. To give
  Python one of those as a mask, use `GpuMat.bitcast(mat, :bool)`.

  ## In place or by copy

  By default, memory is shared only where nothing that you do with the tensor can go wrong. Elsewhere it
  is copied, and the copy stays on the GPU. `copy: :never` shares the memory in those cases too, and you keep to the last column.

  | Call | Back end | Default | With `copy: :never` |
  |---|---|---|---|
  | `from_tensor` | Torchx | In place | The same |
  | | EXLA | A copy | Keep the tensor as it is while the mat lives. EXLA frees its memory if it is transferred, deallocated, donated or exported as `:ipc` |
  | `with_tensor` | EXLA with one device, and an Nx without `Nx.donatable/1` | In place | The same |
  | | Any other EXLA | A copy | A donation writes over the mat. A copy to another device must be in the function's result, where GpuMat waits for it |
  | | Torchx | A copy | A view of the tensor must leave in the function's result, where it is replaced by a copy |

  Sharing also needs a back end that has pointers and is on the mat's device, and a mat that is dense and aligned: to
  64 bytes for EXLA, to an element for Torchx. Torchx stores `u16` and `u32` in wider elements, so it never shares those.
  `copy: :never` gives an error that says which of these is lacking.

  | EXLA's | Rule |
  |---|---|
  | Clients | A GPU mat goes to the client in the `:backend` option, or else to EXLA's default client. GpuMat never picks a CUDA client itself, since starting one takes 90% of the GPU. So a CPU-only EXLA, or one whose default is `:host`, gets a copy on the host. Asking for a CUDA client that EXLA cannot start gives `:no_cuda`. Only the clients named `:host` and `:cuda` have pointers |
  | Uploads | They run in the background, where a wait for the GPU cannot see them. `from_tensor` and `to_tensor` make EXLA wait by reading the tensor. On a GPU above 1 MiB they read a slice of one element, which EXLA compiles once for each shape and type |
  | Host tensors | One may live in the Erlang binary that it was made from, so `access: :write` gives `:read_only` |
  """

  alias GpuMat.Args.{BarePointer, Layout, Options, Type}
  alias GpuMat.Memory.Pointer
  alias GpuMat.Native.Mat
  alias GpuMat.Nx.{Backend, Scope, Tensor}
  alias GpuMat.Runtime.Result

  @typedoc "An `%Nx.Tensor{}`."
  @type tensor :: struct()
  @typedoc "An `%Nx.Pointer{}`, or Nx 0.8's list of bytes."
  @type pointer :: struct() | [byte()]

  @doc """
  A mat with the tensor's values.

  From Torchx, the mat borrows the tensor's memory and keeps it alive. It is then read-only, since
  Nx takes tensors to be immutable. From any other back end it is a writable copy, made on the
  device if the back end has pointers. Its `origin` says which.

  This waits until the back end has written the tensor, which EXLA does in the background.

    * `:copy` - `:auto` (default), `:always` or `:never`. `:never` borrows from EXLA too, or gives
      `:not_exportable` or `:wrong_device`. EXLA frees that memory under the mat if you transfer,
      deallocate or donate the tensor, or export it as `:ipc`
    * `:device` - where the mat must be. A tensor on another device is copied
    * `:access` - `:write` borrows where it can, so that the mat changes the tensor. EXLA's host
      client gives `:read_only`, since its tensor may be an Erlang binary
    * `:into`, `:stream` - as for `GpuMat.clone/2`
  """
  @spec from_tensor(tensor(), keyword()) :: GpuMat.result(GpuMat.t())
  defdelegate from_tensor(tensor, opts \\ []), to: Tensor

  @doc """
  Calls `fun` with a tensor that has the mat's values, and returns `{:ok, result}` once the GPU
  work that `fun` has queued is done.

  Use the tensor in this call only, or return it: if the result holds a tensor on the mat's memory,
  in any list, tuple or map, that is replaced by a copy. If the caller is killed or raises while
  another process has the tensor, as `Nx.Serving` may, the memory stays until that one drops it.

    * `:backend`, `:names` - as for `to_tensor/2`
    * `:copy` - `:auto` (default) uses the mat's own memory where nothing that `fun` does can go
      wrong, and otherwise passes a copy. `:never` always uses the mat's memory, or gives an error
      that says why it cannot. The module's docs have the cases of each
    * `:stream` - the stream on which the back end works; otherwise this waits for the whole GPU
  """
  @spec with_tensor(GpuMat.t(), keyword(), (tensor() -> value)) :: GpuMat.result(value)
        when value: var
  defdelegate with_tensor(mat, opts \\ [], fun), to: Scope

  @doc """
  A tensor that owns a copy of the mat. Where the back end has pointers, the copy does not leave
  the device.

    * `:backend` - a module or `{module, options}`; `Nx.default_backend/0` by default. Unless the
      options name a device, EXLA and Torchx get the mat's. EXLA gets a GPU only if the `:client`
      option, or else its default client, is a CUDA one. Such a client gives `:no_cuda` if EXLA has
      no CUDA device
    * `:names` - of the axes
    * `:stream` - for the copy, which is done when this returns
  """
  @spec to_tensor(GpuMat.t(), keyword()) :: GpuMat.result(tensor())
  defdelegate to_tensor(mat, opts \\ []), to: Tensor

  @doc """
  A pointer for `Nx.from_pointer/5`. Nx keeps nothing alive, so this pins the mat as
  `GpuMat.to_pointer/3` does, and **the pin must outlive the tensor**.

  The mode is `:local`, or `:ipc` for a GPU mat and another OS process, and can also be given as
  the option `:mode`. The mat must be dense and start on a multiple of 64 bytes. Takes
  `:pin` and `:stream`.

      iex> {:ok, pointer} = GpuMat.Nx.to_pointer(GpuMat.upload!(<<1, 2, 3>>, :u8, {3}))
      iex> pointer |> GpuMat.Nx.from_pointer!(:u8, {3}) |> GpuMat.download!()
      <<1, 2, 3>>
  """
  @spec to_pointer(GpuMat.t(), :local | :ipc | keyword(), keyword()) :: GpuMat.result(pointer())
  def to_pointer(mat, mode \\ :local, opts \\ []) do
    {mode, opts} = BarePointer.mode!(mode, opts, [:local, :ipc], [:pin, :stream])
    ours = if mode == :ipc, do: :cuda_ipc, else: :local

    with {:ok, device} <- Mat.device(mat),
         :ok <- Tensor.check_dense(mat),
         {:ok, local} <- Pointer.export(mat, :local, [pin: false] ++ opts),
         :ok <- Tensor.check_aligned(BarePointer.parse!(local, :local), Backend.alignment()),
         {:ok, bytes} <- Pointer.export(mat, ours, opts) do
      {:ok, Backend.pointer(bytes, Layout.bytes(Type.normalize!(mat.type), mat.shape), device)}
    end
  end

  @doc """
  Wraps the result of `Nx.to_pointer/2`, in the shape that any version of Nx gives it. The tensor
  must outlive the mat: pass it as `:keep_alive` if it is on this node, which also waits until
  the back end has written it. On another node, read an element of it before taking its pointer.

  Takes the options of `GpuMat.from_pointer/4` except those for strides. A `:local` pointer to host
  memory needs `device: :host`. A host `:ipc` pointer is mapped with the access that its
  `:permissions` give.

  A CUDA `:ipc` pointer names the allocation around the tensor and not the tensor's place in it,
  and back ends put many tensors in one allocation. Unless the tensor comes first or `:offset` says
  where it is, the mat shows other bytes. `from_tensor/2` and `GpuMat.share/2` have no such trap.
  """
  @spec from_pointer(pointer() | {:ok, pointer()}, GpuMat.type_name(), GpuMat.shape(), keyword()) ::
          GpuMat.result(GpuMat.t())
  def from_pointer(pointer, type, shape, opts \\ []) do
    Options.check!(opts, Pointer.described_options())
    bytes = Layout.bytes(Type.normalize!(type), Layout.shape!(shape))

    tensors = for {:keep_alive, %{__struct__: Nx.Tensor} = tensor} <- opts, do: tensor
    Enum.each(tensors, &Backend.await/1)

    case Enum.find(tensors, &Backend.in_binary?/1) do
      nil ->
        borrow(pointer, {type, shape, bytes}, opts)

      tensor ->
        with :ok <- Backend.check_access(tensor, opts[:access]),
             do: borrow(pointer, {type, shape, bytes}, opts ++ [access: :read])
    end
  end

  defp borrow(pointer, {type, shape, bytes}, opts) do
    case Backend.bare(pointer) do
      %{__struct__: Nx.Pointer, data_size: ^bytes} = pointer ->
        {source, defaults} = source!(pointer)
        Pointer.borrow(source, type, shape, opts ++ defaults)

      %{__struct__: Nx.Pointer, data_size: size} ->
        Result.error(
          :invalid_pointer,
          "the pointer has a data_size of #{inspect(size)}, but type #{inspect(type)} and shape " <>
            "#{inspect(shape)} take #{bytes} bytes"
        )

      list when is_list(list) ->
        Pointer.wrap(list, type, shape, opts)

      other ->
        Options.malformed!("an %Nx.Pointer{} or a list of bytes", other)
    end
  end

  defp source!(%{kind: :local, address: address}), do: {BarePointer.parse!(address, :local), []}

  # A name may be 64 bytes long too, but has no zero.
  defp source!(%{kind: :ipc, handle: handle, address: ordinal}) when is_binary(handle) do
    if String.contains?(handle, <<0>>),
      do: {BarePointer.parse!(handle, :cuda_ipc), [device: {:cuda, ordinal || 0}]},
      else: {{:named, handle}, []}
  end

  defp source!(other), do: Options.malformed!("a :local address or an :ipc handle", other)

  @doc "Like `from_tensor/2`, but raises."
  @spec from_tensor!(tensor(), keyword()) :: GpuMat.t()
  def from_tensor!(tensor, opts \\ []), do: Result.unwrap!(from_tensor(tensor, opts))

  @doc "Like `with_tensor/3`, but returns the bare result or raises."
  @spec with_tensor!(GpuMat.t(), keyword(), (tensor() -> value)) :: value when value: var
  def with_tensor!(mat, opts \\ [], fun), do: Result.unwrap!(with_tensor(mat, opts, fun))

  @doc "Like `to_tensor/2`, but raises."
  @spec to_tensor!(GpuMat.t(), keyword()) :: tensor()
  def to_tensor!(mat, opts \\ []), do: Result.unwrap!(to_tensor(mat, opts))

  @doc "Like `to_pointer/3`, but raises."
  @spec to_pointer!(GpuMat.t(), :local | :ipc | keyword(), keyword()) :: pointer()
  def to_pointer!(mat, mode \\ :local, opts \\ []),
    do: Result.unwrap!(to_pointer(mat, mode, opts))

  @doc "Like `from_pointer/4`, but raises."
  @spec from_pointer!(pointer() | {:ok, pointer()}, GpuMat.type_name(), GpuMat.shape(), keyword()) ::
          GpuMat.t()
  def from_pointer!(pointer, type, shape, opts \\ []),
    do: Result.unwrap!(from_pointer(pointer, type, shape, opts))
end

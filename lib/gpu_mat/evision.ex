defmodule GpuMat.Evision do
  @moduledoc """
  Exchanges mats with `Evision.CUDA.GpuMat`, by the handles of Evision 0.2.8 and later or the
  byte lists of 0.2.3. GpuMat does not depend on Evision.

      {:ok, handle} = Evision.CUDA.GpuMat.to_pointer(image)
      {:ok, mat} = GpuMat.Evision.from_pointer(handle, keep_alive: image)

      GpuMat.Evision.with_image(mat, &Evision.CUDA.GpuMat.download/1)

  Evision pads the rows of its own images, but ignores `step` in a handle that it is given. So
  `step` is honoured on the way in and by `with_image/3`, and a handle on the way out is dense.

      iex> mat = GpuMat.upload!(<<1, 2, 3, 4, 5, 6>>, :u8, {2, 1, 3}, pitch: :aligned)
      iex> handle = GpuMat.Evision.to_pointer!(mat)
      iex> Map.take(handle, [:rows, :cols, :channels, :step])
      %{rows: 2, cols: 1, channels: 3, step: 3}
      iex> handle |> GpuMat.Evision.from_pointer!() |> GpuMat.download!()
      <<1, 2, 3, 4, 5, 6>>
  """

  alias GpuMat.Args.{BarePointer, Layout, Options, Type}
  alias GpuMat.Evision.Image
  alias GpuMat.Memory.{Buffer, Data, Loan, Pointer, View}
  alias GpuMat.Native.Mat
  alias GpuMat.Runtime.Result

  @typedoc "An `%Evision.IPCHandle.Local{}` or an `%Evision.IPCHandle.CUDA{}`."
  @type handle :: struct()

  @modes [:local, :cuda_ipc]
  @types [bf: 16, f: 16, f: 32, f: 64] ++
           for(kind <- [:u, :s], bits <- [8, 16, 32, 64], do: {kind, bits})
  @max_side 2 ** 31 - 1

  @doc """
  A handle for `Evision.CUDA.GpuMat.from_pointer/2`, which also needs `shape:`. It pins the mat as
  `GpuMat.to_pointer/3` does, and **the pin must outlive Evision's image**.

  The mat is `{rows}`, `{rows, cols}` or `{rows, cols, channels}`, with at most 128 channels, or
  512 if this node has an Evision from before 1.0. The mode is `:local` or
  `:cuda_ipc`, and can also be given as the option `:mode`. A host mat's `:local` handle has no
  `device_id`; it serves tests, and must not reach Evision.

    * `:copy` - by default a mat that is strided, or has no `:cuda_ipc` handle of its own, is
      copied on its device. Evision's writes then do not reach the mat, and each copy lasts as long
      as the pin. `:never` gives `:not_contiguous` or `:not_exportable` instead
    * `:format` - `:list` gives the bytes that Evision 0.2.3 takes; `:struct` is the default
    * `:pin` - the pid that holds the pin; `:stream` - as for `GpuMat.to_pointer/3`
  """
  @spec to_pointer(GpuMat.t(), GpuMat.pointer_mode() | keyword(), keyword()) ::
          GpuMat.result(handle() | [byte()])
  def to_pointer(mat, mode \\ :local, opts \\ []) do
    {mode, opts} = BarePointer.mode!(mode, opts, @modes, [:copy, :format, :pin, :stream])
    pid = Options.get!(opts, :pin, self(), :local_pid)

    outward(mat, mode, opts, fn dense, stream, describe ->
      with {:ok, bytes} <- Pointer.export(dense, mode, [pin: false] ++ stream),
           :ok <- Pointer.pin(mat, pid, if(dense != mat, do: dense)),
           do: {:ok, describe.(bytes)}
    end)
  end

  @doc """
  Calls `fun` with a handle that is valid for the call, and returns `{:ok, result}` once the GPU
  work that `fun` has queued is done. Takes the options of `to_pointer/3` except `:pin`. If the
  handle is to a copy, that is copied back afterwards, so Evision's writes reach the mat.

      iex> GpuMat.Evision.with_pointer(GpuMat.new!(:f32, {4, 5}), :local, &{&1.type, &1.step})
      {:ok, {:f32, 20}}
  """
  @spec with_pointer(GpuMat.t(), GpuMat.pointer_mode(), keyword(), (handle() | [byte()] -> value)) ::
          GpuMat.result(value)
        when value: var
  def with_pointer(mat, mode, opts \\ [], fun) do
    Options.check!(opts, [:copy, :format, :stream])
    Options.function!(fun)

    outward(mat, mode, opts, fn dense, stream, describe ->
      written_back(mat, dense, stream, fn ->
        Pointer.with_pointer(dense, mode, stream, &fun.(describe.(&1)))
      end)
    end)
  end

  @doc """
  Calls `fun` with an `Evision.CUDA.GpuMat` on the mat's own memory, padded rows included, and
  returns `{:ok, result}` once the GPU work that `fun` has queued is done.

  The image is valid for the call. If the result holds it or a region of it, that is replaced by a
  copy. A mat whose pixels are not side by side in each row is copied, and copied back afterwards.
  Takes `:copy` and `:stream`, as `to_pointer/3` does. An image on a host mat serves tests, and
  must not reach OpenCV's CUDA functions.
  """
  @spec with_image(GpuMat.t(), keyword(), (struct() -> value)) :: GpuMat.result(value)
        when value: var
  def with_image(mat, opts \\ [], fun) do
    Options.check!(opts, [:copy, :stream])
    Options.function!(fun)

    with :ok <- Image.check_loaded() do
      outward(mat, :local, opts, fn rows, stream, _describe ->
        written_back(mat, rows, stream, fn -> lend(rows, stream, fun) end)
      end)
    end
  end

  defp lend(mat, stream, fun) do
    with {:ok, %{rows: rows, step: step} = fields} <- pitched(mat) do
      open = fn pointer, keeper ->
        start = BarePointer.parse!(pointer, :local)

        with {:ok, image} <- Image.on(start, fields, keeper),
             do: {:ok, {image, start..(start + rows * step - 1)}}
      end

      Loan.during(mat, stream, open, &Image.release(elem(&1, 0)), fn {image, range} ->
        Loan.detach(fun.(image), Evision.CUDA.GpuMat, &Image.copy_if_in(&1, range))
      end)
    end
  end

  defp pitched(mat) do
    %{rows: rows, step: dense} = fields = fields!(mat)
    step = if rows == 1, do: dense, else: elem(mat.strides, 0)

    if step >= dense and View.contiguous?(View.slice(mat, [0])),
      do: {:ok, %{fields | step: step}},
      else:
        Result.error(:not_contiguous, "Evision needs each row's pixels side by side: clone it")
  end

  defp written_back(mat, mat, _stream, call), do: call.()

  defp written_back(mat, copy, stream, call) do
    Buffer.using(copy, fn _ ->
      with {:ok, _} = ok <- call.() do
        # A mat that must not be written, or that `fun` has released, takes nothing back.
        if Data.check_writable(mat) == :ok,
          do: with(:ok <- Data.copy(copy, mat, stream), do: ok),
          else: ok
      end
    end)
  end

  # Calls `export` with the mat and, if that is refused, with a dense copy.
  defp outward(mat, mode, opts, export) do
    copy? = Options.get!(opts, :copy, :auto, {:in, [:auto, :never]}) == :auto
    format = Options.get!(opts, :format, :struct, {:in, [:struct, :list]})
    {fields, stream} = {fields!(Mat.well_formed!(mat)), Keyword.take(opts, [:stream])}

    with {:ok, device} <- Mat.device(mat) do
      describe = if format == :list, do: & &1, else: &handle(&1, mode, device, fields)
      curable = [:not_contiguous | if(device == :host, do: [], else: [:not_exportable])]

      with {:error, %{reason: reason}} = refusal when copy? <- export.(mat, stream, describe),
           true <- reason in curable || refusal,
           {:ok, dense} <- Buffer.clone(mat, stream),
           do: export.(dense, stream, describe)
    end
  end

  defp fields!(%{type: type, shape: shape}) do
    unless type in @types,
      do: Options.malformed!("a type that Evision has: convert or bitcast the mat", type)

    max_channels = max_channels()

    case Enum.take(Tuple.to_list(shape) ++ [1, 1], 3) do
      [rows, cols, channels]
      when tuple_size(shape) in 1..3 and rows in 1..@max_side and cols in 1..@max_side and
             channels in 1..max_channels//1 ->
        # Evision gives its types as tuples, but takes them back only as atoms.
        %{
          rows: rows,
          cols: cols,
          channels: channels,
          step: Layout.bytes(type, {cols, channels}),
          type: Type.name(type)
        }

      _ ->
        Options.malformed!(
          "a shape that Evision has: rank 1 to 3, not empty, with at most #{max_channels} channels",
          shape
        )
    end
  end

  # Evision 1.0 moved to OpenCV 5, which has fewer bits for the number of channels than OpenCV 4.
  defp max_channels,
    do: if(match?([?0, ?. | _], Application.spec(:evision, :vsn)), do: 512, else: 128)

  defp handle(bytes, mode, device, fields) do
    Map.merge(fields, %{
      __struct__: if(mode == :local, do: Evision.IPCHandle.Local, else: Evision.IPCHandle.CUDA),
      handle: BarePointer.parse!(bytes, mode),
      device_id: with({:cuda, ordinal} <- device, do: ordinal, else: (:host -> nil))
    })
  end

  @doc """
  A `{rows, cols, channels}` mat on the memory of one of Evision's handles, with its `step`.

  Evision's memory must outlive the mat. If the image is on this node, pass it as `:keep_alive`,
  which holds the memory even through the image's `release` or another `upload`. A CUDA handle
  carries no offset, so one to a region of an image needs `:offset`. Takes the options of
  `GpuMat.from_pointer/4` except those for strides.
  """
  @spec from_pointer(handle() | {:error, term()}, keyword()) :: GpuMat.result(GpuMat.t())
  def from_pointer(handle, opts \\ [])

  def from_pointer({:error, why}, _opts), do: Image.empty(why)

  def from_pointer(%{rows: rows, cols: cols, step: step, handle: handle}, _opts)
      when rows == 0 or cols == 0 or step == 0 or handle == 0,
      do: Image.empty("#{rows} rows of #{step} bytes")

  def from_pointer(%{__struct__: kind} = it, opts)
      when kind in [Evision.IPCHandle.Local, Evision.IPCHandle.CUDA] do
    Options.check!(opts, Pointer.described_options())

    place =
      if kind == Evision.IPCHandle.Local,
        do: [mode: :local],
        else: [mode: :cuda_ipc, device: {:cuda, it.device_id || 0}]

    Pointer.wrap(
      it.handle,
      it.type,
      {it.rows, it.cols, it.channels},
      opts ++ [step: it.step] ++ place
    )
  end

  def from_pointer(other, _opts) do
    Options.malformed!(
      "an %Evision.IPCHandle.Local{} or .CUDA{}; a list of bytes needs from_pointer/4",
      other
    )
  end

  @doc """
  The same for Evision 0.2.3's list of bytes, which says nothing of the layout. **Pass `:step`**
  for an image that Evision has allocated: without it the rows are taken to be dense.

      iex> bytes = GpuMat.to_pointer!(GpuMat.upload!(<<1, 0, 2, 0>>, :u8, {4}))
      iex> bytes |> GpuMat.Evision.from_pointer!(:u8, {2, 1, 1}, step: 2) |> GpuMat.download!()
      <<1, 2>>
  """
  @spec from_pointer([byte()], GpuMat.type_name(), GpuMat.shape(), keyword()) ::
          GpuMat.result(GpuMat.t())
  def from_pointer(bytes, type, shape, opts \\ []), do: Pointer.wrap(bytes, type, shape, opts)

  @doc "Like `to_pointer/3`, but raises."
  @spec to_pointer!(GpuMat.t(), GpuMat.pointer_mode() | keyword(), keyword()) ::
          handle() | [byte()]
  def to_pointer!(mat, mode \\ :local, opts \\ []),
    do: Result.unwrap!(to_pointer(mat, mode, opts))

  @doc "Like `with_pointer/4`, but returns the bare result or raises."
  @spec with_pointer!(GpuMat.t(), GpuMat.pointer_mode(), keyword(), (handle() | [byte()] -> value)) ::
          value
        when value: var
  def with_pointer!(mat, mode, opts \\ [], fun),
    do: Result.unwrap!(with_pointer(mat, mode, opts, fun))

  @doc "Like `with_image/3`, but returns the bare result or raises."
  @spec with_image!(GpuMat.t(), keyword(), (struct() -> value)) :: value when value: var
  def with_image!(mat, opts \\ [], fun), do: Result.unwrap!(with_image(mat, opts, fun))

  @doc "Like `from_pointer/2`, but raises."
  @spec from_pointer!(handle(), keyword()) :: GpuMat.t()
  def from_pointer!(handle, opts \\ []), do: Result.unwrap!(from_pointer(handle, opts))

  @doc "Like `from_pointer/4`, but raises."
  @spec from_pointer!([byte()], GpuMat.type_name(), GpuMat.shape(), keyword()) :: GpuMat.t()
  def from_pointer!(bytes, type, shape, opts \\ []),
    do: Result.unwrap!(from_pointer(bytes, type, shape, opts))
end

defmodule GpuMat.Memory.Buffer do
  @moduledoc false
  # Allocates buffers (empty, uploaded, cloned or converted) and releases mats.

  alias GpuMat.{CudaStream, Native}
  alias GpuMat.Args.{Layout, Options, Placement, Type}
  alias GpuMat.Diagnostics.Events
  alias GpuMat.Memory.{Data, Debt, Pressure}
  alias GpuMat.Native.{Call, Mat}
  alias GpuMat.Runtime.Result
  alias GpuMat.Sharing.Tree

  @from_list "to make a mat from a list of numbers, use GpuMat.from_list/3"

  @spec new(term(), term(), keyword()) :: Result.t(GpuMat.t())
  def new(type, shape, opts) do
    Options.check!(opts, [:zero | Placement.options()])
    zero? = Options.get!(opts, :zero, true, :boolean)

    if into = Placement.into!(opts, type, shape) do
      with :ok <-
             if(zero?,
               do: Data.fill(into, 0, Keyword.take(opts, [:stream])),
               else: Data.check_writable(into)
             ),
           do: {:ok, into}
    else
      {wanted, stream} =
        {Placement.wanted!(type, shape, opts, :write, zero?), CudaStream.option!(opts)}

      make(wanted, &Native.allocate(&1, wanted, stream))
    end
  end

  @doc "A dense buffer with the given access, to be filled by `GpuMat.Native.initialize/4`."
  @spec blank(GpuMat.type(), GpuMat.shape(), GpuMat.device(), GpuMat.access(), keyword()) ::
          Result.t(GpuMat.t())
  def blank(type, shape, device, access, opts \\ []) do
    wanted = Placement.wanted!(type, shape, [device: device] ++ opts, access, false)
    make(wanted, &Native.allocate(&1, wanted, nil))
  end

  @spec upload(term(), term(), term(), keyword()) :: Result.t(GpuMat.t())
  def upload(data, type, shape, opts) do
    Options.check!(opts, Placement.options())
    binary = bytes!(data)
    expected = Layout.bytes(Type.normalize!(type), Layout.shape!(shape))

    if byte_size(binary) != expected do
      raise ArgumentError,
            "expected #{expected} bytes for shape #{inspect(shape)}, got #{byte_size(binary)}" <>
              if(numbers?(data), do: ": " <> @from_list, else: "")
    end

    if into = Placement.into!(opts, type, shape) do
      with :ok <- Data.write(into, binary, Keyword.take(opts, [:stream])), do: {:ok, into}
    else
      {wanted, stream} =
        {Placement.wanted!(type, shape, opts, :write, false), CudaStream.option!(opts)}

      make(wanted, &Native.upload(&1, wanted, binary, stream))
    end
  end

  defp bytes!(data) do
    Options.binary!(data)
  rescue
    error in ArgumentError ->
      if numbers?(data),
        do: Options.malformed!("iodata (#{@from_list})", data),
        else: reraise(error, __STACKTRACE__)
  end

  defp numbers?([first | _]), do: is_number(first) or is_boolean(first) or numbers?(first)
  defp numbers?(_other), do: false

  @spec clone(term(), keyword(), GpuMat.access()) :: Result.t(GpuMat.t())
  def clone(mat, opts, access \\ :write) do
    Options.check!(opts, Placement.options())

    with {:ok, src, device} <- Mat.located(mat) do
      if into = Placement.into!(opts, mat.type, mat.shape) do
        with :ok <- Data.copy(mat, into, Keyword.take(opts, [:stream])), do: {:ok, into}
      else
        wanted = Placement.wanted!(mat.type, mat.shape, opts ++ [device: device], access, false)
        make(wanted, &Native.clone(&1, wanted, src, CudaStream.option!(opts)))
      end
    end
  end

  @doc """
  Calls `fill` to write a result into the mat of the option `:into`, or else into a new mat. If
  `fill` fails or raises, the new mat is released.
  """
  @spec produce({term(), term()}, GpuMat.device(), keyword(), (GpuMat.t() -> GpuMat.status())) ::
          Result.t(GpuMat.t())
  def produce({type, shape}, device, opts, fill) do
    if into = Placement.into!(opts, type, shape) do
      with :ok <- fill.(into), do: {:ok, into}
    else
      with {:ok, mat} <-
             new(
               type,
               shape,
               [device: device, zero: false] ++ Keyword.take(opts, Placement.derived_options())
             ) do
        try do
          fill.(mat)
        rescue
          malformed ->
            release(mat)
            reraise malformed, __STACKTRACE__
        else
          :ok -> {:ok, mat}
          error -> tap(error, fn _ -> release(mat) end)
        end
      end
    end
  end

  @spec convert(term(), term(), keyword()) :: Result.t(GpuMat.t())
  def convert(mat, type, opts) do
    Options.check!(opts, [:scale, :shift | Placement.derived_options()])

    factors =
      {Options.get!(opts, :scale, 1, :number) / 1, Options.get!(opts, :shift, 0, :number) / 1}

    stream = CudaStream.option!(opts)

    with {:ok, src, device} <- Mat.located(mat) do
      produce({type, mat.shape}, device, opts, fn dst ->
        Data.change(dst, &Native.convert(&1, src, &2, factors, stream))
      end)
    end
  end

  defp make({layout, bytes, _device, _memory, _access, _zero?, label}, nif) do
    with {:ok, made} <- Pressure.run(nif) do
      mat = Mat.from_native(made, layout)
      Events.allocated(mat, bytes, label)
      {:ok, mat}
    end
  end

  @spec release(term(), keyword()) :: GpuMat.status()
  def release(mat, opts \\ []) do
    stream = CudaStream.only_option!(opts)

    with {:ok, ref} <- Mat.ref(mat), {:ok, bytes} <- Call.run(&Native.release(&1, ref, stream)) do
      Debt.subtract(bytes)
    end
  end

  @spec release_all(term(), keyword()) :: GpuMat.status()
  def release_all(term, opts) do
    stream = CudaStream.only_option!(opts)

    with {:ok, refs} <- Result.map(Tree.leaves(term, GpuMat), &Mat.ref/1),
         {:ok, sizes} <- Call.run(&Native.release_all(&1, Call.list(refs), stream)),
         do: Enum.each(sizes, &Debt.subtract/1)
  end

  @spec retain(term()) :: Result.t(GpuMat.t())
  def retain(mat) do
    with {:ok, {_, layout} = native} <- Mat.to_native(mat),
         {:ok, made} <- Call.wrap(Native.duplicate(native)) do
      {:ok, %{Mat.from_native(made, layout) | origin: mat.origin, frame: mat.frame}}
    end
  end

  @doc "The same term, in which each mat has a reference of its own."
  @spec retain_all(term()) :: Result.t(term())
  def retain_all(term) do
    with {:ok, mats} <- Result.map(Tree.leaves(term, GpuMat), &retain/1),
         do: {:ok, Tree.replace(term, GpuMat, mats)}
  end

  @doc "Calls `fun` with a mat, and releases that however the call ends."
  @spec using(GpuMat.t(), (GpuMat.t() -> result)) :: result when result: var
  def using(mat, fun) do
    fun.(mat)
  after
    release(mat)
  end

  @doc """
  Releases on the `:stream` of `opts`. If that fails, as for a stream of another device, it releases
  without the stream.
  """
  @spec release_anyway(GpuMat.t(), keyword()) :: GpuMat.status()
  def release_anyway(mat, opts) do
    with {:error, _} <- release(mat, Keyword.take(opts, [:stream])), do: release(mat)
  end
end

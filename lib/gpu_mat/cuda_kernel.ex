defmodule GpuMat.CudaKernel do
  @moduledoc """
  Your own CUDA C on mats, ordered like any other work. It needs a GPU and NVRTC.

      iex> source = "__global__ void add(unsigned char *data, int n, int more) { if (threadIdx.x < n) data[threadIdx.x] += more; }"
      iex> {:ok, kernel} = GpuMat.CudaKernel.compile(source, "add")
      iex> mat = GpuMat.upload!(<<1, 2, 3>>, :u8, {3})
      iex> :ok = GpuMat.CudaKernel.launch(kernel, [mat, 3, 10], grid: 1, block: 32)
      iex> GpuMat.download!(mat)
      <<11, 12, 13>>

  ## Faults

  Nothing checks what a kernel touches. One that strays into other GPU memory of this node changes
  it silently, buffers that other nodes read included.

  One that faults breaks CUDA for the whole OS process, other libraries too. The launch has
  returned `:ok` by then; every later call that needs the GPU gives `:cuda`, until the node is
  restarted. The VM, host mats and other nodes go on. So try new kernels on a node of their own.
  """

  alias GpuMat.{CudaStream, Native}
  alias GpuMat.Args.{Device, Options, Type}
  alias GpuMat.Memory.{Data, View}
  alias GpuMat.Native.{Call, Mat}
  alias GpuMat.Runtime.Result

  @type t :: %__MODULE__{
          name: String.t(),
          device: GpuMat.device(),
          parameters: list(),
          ref: reference()
        }
  @type argument ::
          GpuMat.t()
          | {:read, GpuMat.t()}
          | number()
          | boolean()
          | {GpuMat.type_name(), GpuMat.value()}
          | binary()
  @type dimensions ::
          pos_integer()
          | {pos_integer()}
          | {pos_integer(), pos_integer()}
          | {pos_integer(), pos_integer(), pos_integer()}

  @derive {Inspect, only: [:name, :device]}
  @enforce_keys [:name, :device, :parameters, :ref]
  defstruct @enforce_keys

  @doc """
  Compiles the `__global__` function `name`, which may have a namespace and template arguments. An
  error in the source gives `:compile`, with the compiler's log in the message.

    * `:device` - the GPU; `:options` - a list of NVRTC's, such as `"--use_fast_math"` or `"-I/dir"`
  """
  @spec compile(iodata(), String.t(), keyword()) :: GpuMat.result(t())
  def compile(source, name, opts \\ []) do
    Options.check!(opts, [:device, :options])
    options = opts |> Keyword.get(:options, []) |> List.wrap() |> Enum.map(&Options.binary!/1)

    texts = %{source: Options.binary!(source), name: Options.binary!(name), options: options}
    device = Device.option!(opts)

    with {:ok, {ref, parameters}} <- Call.run(&Native.kernel_compile(&1, texts, device)),
         do: {:ok, %__MODULE__{name: name, device: device, parameters: parameters, ref: ref}}
  end

  @doc """
  Queues the kernel after the work on its mats, and returns. The arguments are checked against its
  parameters' sizes:

    * a mat is the address of its first element. One with write access counts as written, so it
      gets `:shared` while it has readers; `{:read, mat}` says that it is only read
    * a number takes its parameter's type, and `{:f16, 0.5}` or `{:c64, {1, -1}}` the one that it names
    * `true` and `false` go to a `bool`
    * a binary is a struct's bytes

  ## Options

    * `:grid`, `:block` - the blocks, and the threads in each: a number, or a tuple of up to three
    * `:shared_bytes` - of dynamic shared memory
    * `:strided` - `true` allows mats that are not contiguous. Pass their strides yourself
    * `:stream`
  """
  @spec launch(t(), [argument()], keyword()) :: GpuMat.status()
  def launch(%__MODULE__{parameters: parameters} = kernel, arguments, opts)
      when length(arguments) == length(parameters) do
    Options.check!(opts, [:grid, :block, :shared_bytes, :strided, :stream])

    grid = %{
      blocks: dimensions!(opts[:grid], :grid),
      threads: dimensions!(opts[:block], :block),
      shared_bytes: Options.get!(opts, :shared_bytes, 0, {:or, :count, [0]})
    }

    {strided?, stream} = {Options.get!(opts, :strided, false, :boolean), CudaStream.option!(opts)}
    results = Enum.zip_with(arguments, parameters, &argument!(&1, &2, strided?))

    with :ok <- check_node(kernel),
         nil <- List.keyfind(results, :error, 0),
         natives = for({:ok, native} <- results, do: native),
         :ok <- Data.resume(for {:write, mat} <- natives, do: mat) do
      Result.done(Call.run(&Native.kernel_launch(&1, kernel.ref, natives, grid, stream)))
    end
  end

  def launch(%__MODULE__{name: name, parameters: parameters}, arguments, _opts),
    do: Options.malformed!("#{length(parameters)} argument(s) for #{name}", arguments)

  def launch(other, _arguments, _opts), do: Options.malformed!("a %GpuMat.CudaKernel{}", other)

  defp check_node(%{ref: ref}) when node(ref) == node(), do: :ok

  defp check_node(_kernel),
    do: Result.error(:wrong_node, "a kernel runs only on the node that compiled it")

  defp dimensions!(count, name) when not is_tuple(count), do: dimensions!({count}, name)

  defp dimensions!(tuple, name) when tuple_size(tuple) in 1..3,
    do:
      for(
        count <- Enum.take(Tuple.to_list(tuple) ++ [1, 1], 3),
        do: Options.cast!(count, :count, name)
      )

  defp dimensions!(other, name),
    do: Options.malformed!("#{inspect(name)} to have 1 to 3 dimensions", other)

  defp argument!(%GpuMat{access: access} = mat, parameter, strided?),
    do: mat!(access, mat, parameter, strided?)

  defp argument!({:read, %GpuMat{} = mat}, parameter, strided?),
    do: mat!(:read, mat, parameter, strided?)

  defp argument!(binary, {_, bytes}, _strided?) when byte_size(binary) == bytes, do: {:ok, binary}

  defp argument!({type, value}, {_, bytes} = parameter, _strided?) do
    binary = Type.encode!(value, Type.normalize!(type))
    if byte_size(binary) == bytes, do: {:ok, binary}, else: mismatch!(parameter, {type, value})
  end

  defp argument!(flag, {_, 1}, _strided?) when is_boolean(flag),
    do: {:ok, Type.encode!(flag, {:bool, 8})}

  defp argument!(number, {?f, bytes}, _strided?) when is_number(number),
    do: {:ok, Type.encode!(number, {:f, bytes * 8})}

  # PTX declares signed parameters as unsigned too, so the value's sign chooses the encoding.
  defp argument!(integer, {kind, bytes}, _strided?) when is_integer(integer) and kind in [?u, ?s],
    do: {:ok, Type.encode!(integer, {if(integer < 0, do: :s, else: :u), bytes * 8})}

  defp argument!(other, parameter, _strided?), do: mismatch!(parameter, other)

  defp mat!(access, mat, {kind, 8}, strided?) when kind != ?f do
    if strided? or View.contiguous?(mat),
      do: with({:ok, native} <- Mat.to_native(mat), do: {:ok, {access, native}}),
      else:
        Result.error(
          :not_contiguous,
          "a kernel gets no layout, and this mat has strides #{inspect(mat.strides)}: clone it, or pass `strided: true`"
        )
  end

  defp mat!(_access, mat, parameter, _strided?), do: mismatch!(parameter, mat)

  @spec mismatch!({char(), pos_integer()}, term()) :: no_return()
  defp mismatch!({kind, bytes}, argument) do
    what = %{?f => "a float", ?b => "{type, number} or a binary"}[kind] || "an integer or pointer"
    Options.malformed!("#{what} of #{bytes} byte(s) for the kernel's parameter", argument)
  end

  @doc "Like `compile/3`, but raises."
  @spec compile!(iodata(), String.t(), keyword()) :: t()
  def compile!(source, name, opts \\ []), do: Result.unwrap!(compile(source, name, opts))

  @doc "Like `launch/3`, but raises."
  @spec launch!(t(), [argument()], keyword()) :: :ok
  def launch!(kernel, arguments, opts), do: Result.unwrap!(launch(kernel, arguments, opts))
end

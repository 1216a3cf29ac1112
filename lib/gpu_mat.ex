defmodule GpuMat do
  @moduledoc """
  Arrays on a GPU or in shared memory, which other nodes can open without a copy.

      iex> mat = GpuMat.upload!(<<1, 2, 3, 4, 5, 6>>, :u8, {2, 3})
      iex> {:ok, handle} = mat |> GpuMat.slice([1]) |> GpuMat.share()
      iex> GpuMat.with_open(handle, &GpuMat.download!/1)
      {:ok, <<4, 5, 6>>}

  A `%GpuMat{}` is a reference to a buffer, and a layout: `strides` and `offset` count bytes. It
  works in any process of its node. To reach another node, send a handle (`share/2`). The
  reference ends with `release/2`, or when the last term that holds it is garbage collected.
  `frame` is `nil` unless the mat came from a `GpuMat.Channel`.

  What can fail at run time returns `{:error, %GpuMat.Error{}}` and has a twin with `!` that
  raises. Malformed arguments raise `ArgumentError`.

  ## Types

  A type is Nx's tuple, or its short name.

  | Short names | Tuples | Values |
  |---|---|---|
  | `:u8` to `:u64`, `:s8` to `:s64` | `{:u, 8}`, `{:s, 64}` | Whole numbers that fit |
  | `:f16`, `:bf16`, `:f32`, `:f64` | `{:f, 16}`, `{:bf, 16}` | Numbers, `:nan`, `:infinity`, `:neg_infinity` |
  | `:f8` (E5M2) | `{:f, 8}` | The same |
  | `:f8_e4m3fn` | `{:f8_e4m3fn, 8}` | The same, but it has no infinity: anything beyond ±448 becomes ±448 |
  | `:c64`, `:c128` | `{:c, 64}`, `{:c, 128}` | `{real, imaginary}`. A number or a `%Complex{}` is taken too |
  | `:bool` | `{:bool, 8}` | `true` and `false`. 1 and 0 are taken too |

  ## Devices

  A device is `{:cuda, n}` or `:host`, which is shared memory. The option `:device` also takes
  `:cuda` (the first GPU) and `:auto` (the first GPU, or the host if there is none). The default
  is `GPU_MAT_DEVICE` (`auto`, `host`, `cuda`, `cuda:1`), else `config :gpu_mat, :device`, else
  `:auto`. Asking for CUDA never falls back. Only `:cuda_ipc` and `GpuMat.CudaKernel` need a GPU.

  ## Options that many functions take

  Each function's documentation says whether it takes these.

    * `:stream` - a `GpuMat.CudaStream`. Work within a GPU is queued on it and the call returns;
      later calls wait for it as they need to
    * `:into` - a mat of the result's type and shape, which may be a view or borrowed memory. It is
      written and returned in place of a new one
  """

  import GpuMat.Runtime.Result, only: [unwrap!: 1]

  alias GpuMat.{Error, Handle, Preview}
  alias GpuMat.Args.Type
  alias GpuMat.Diagnostics.{Report, Sample}
  alias GpuMat.Doctor.Checks
  alias GpuMat.Memory.{Buffer, Data, Join, Lists, Pointer, View}
  alias GpuMat.Sharing.{Open, OpenAll, Share}

  @type type :: unquote(Type.all() |> Enum.reverse() |> Enum.reduce(&{:|, [], [&1, &2]}))
  @typedoc "A `t:type/0`, or its short name such as `:u8` or `:bf16`."
  @type type_name :: type() | atom()
  @type real :: number() | :nan | :infinity | :neg_infinity
  @typedoc "One element. See the table of types above."
  @type value :: real() | {real(), real()} | boolean() | struct()
  @typedoc "Nested lists of values, or one value for the shape `{}`."
  @type values :: value() | [values()]
  @typedoc "Up to 8 non-negative integers."
  @type shape :: tuple()
  @type device :: :host | {:cuda, non_neg_integer()}
  @type access :: :read | :write
  @type pointer_mode :: :local | :cuda_ipc
  @type result(value) :: {:ok, value} | {:error, Error.t()}
  @type status :: :ok | {:error, Error.t()}

  @type t :: %__MODULE__{
          type: type(),
          shape: shape(),
          strides: tuple(),
          offset: non_neg_integer(),
          device: device(),
          access: access(),
          origin: :allocated | :borrowed | :shared | :copied,
          ref: reference(),
          mark: term(),
          frame: %{seq: pos_integer(), skipped: non_neg_integer()} | nil
        }

  @type stats :: %{atom() => non_neg_integer()}
  @type device_info :: %{
          device: device(),
          name: String.t(),
          uuid: String.t() | nil,
          total_bytes: non_neg_integer(),
          free_bytes: non_neg_integer()
        }
  @type buffer_info :: %{
          label: term(),
          bytes: non_neg_integer(),
          device: device(),
          memory: :default | :vmm,
          allocated_by: pid() | nil,
          references: non_neg_integer(),
          pins: [pid()],
          handles: non_neg_integer(),
          holders: [
            %{node: node(), os_pid: non_neg_integer(), access: access(), leases: pos_integer()}
          ]
        }

  @enforce_keys [:type, :shape, :strides, :offset, :device, :access, :origin, :ref]
  defstruct @enforce_keys ++ [:frame, :mark]

  ## Buffers

  @doc """
  Allocates a mat of zeroes.

    * `:device` - see the module's documentation
    * `:zero` - `false` leaves whatever bytes the memory had
    * `:pitch` - `{axis, bytes | :aligned}`, the stride of one axis. `:aligned` rounds up to 512.
      The bare value means axis 0, for `{h, w}` and `{h, w, c}` only
    * `:memory` - `:vmm` allocates with CUDA's virtual memory API, in units of 2 MiB. Readers map
      it read-only and it is certain to outlive its owner, but it has no `:cuda_ipc` handle.
      Host memory always behaves that way. `config :gpu_mat, :memory` sets the default
    * `:label` - any term of up to 1,024 bytes, shown by `buffers/1` and in errors

  ## Examples

      iex> mat = GpuMat.new!(:u8, {576, 768, 3}, pitch: :aligned)
      iex> mat.strides
      {2560, 3, 1}
  """
  @spec new(type_name(), shape(), keyword()) :: result(t())
  defdelegate new(type, shape, opts \\ []), to: Buffer

  @doc """
  Allocates a mat that holds `iodata`: dense, row-major and in native byte order. Takes the
  options of `new/3`, except `:zero`.

      iex> {:ok, mat} = GpuMat.upload([<<1, 2>>, <<3, 4>>], :u8, {2, 2})
      iex> GpuMat.download(mat)
      {:ok, <<1, 2, 3, 4>>}
  """
  @spec upload(iodata(), type_name(), shape(), keyword()) :: result(t())
  defdelegate upload(iodata, type, shape, opts \\ []), to: Buffer

  @doc """
  The mat's elements as a dense binary, whatever its strides.

      iex> GpuMat.upload!(<<1, 2, 3, 4>>, :u8, {2, 2}) |> GpuMat.permute([1, 0]) |> GpuMat.download()
      {:ok, <<1, 3, 2, 4>>}
  """
  @spec download(t(), keyword()) :: result(binary())
  defdelegate download(mat, opts \\ []), to: Data

  @doc """
  Allocates a mat from nested lists, which give its shape. One value gives the shape `{}`. Takes the
  options of `upload/4`. Ragged lists, or a value that the type cannot hold, raise with its indices.

      iex> {:ok, ids} = GpuMat.from_list([[101, 7592], [101, 2088]], :s64)
      iex> ids.shape
      {2, 2}
      iex> GpuMat.from_list([[1, 2], [3]], :u8)
      ** (ArgumentError) the lists are ragged: expected a list of 2 at [1], got: [3]
  """
  @spec from_list(values(), type_name(), keyword()) :: result(t())
  defdelegate from_list(values, type, opts \\ []), to: Lists

  @doc """
  The mat's values as nested lists, or its one value if the shape is `{}`. Floats are exact. More
  than 50 million values give `:limit`.

      iex> [[true, false]] |> GpuMat.from_list!(:bool) |> GpuMat.permute([1, 0]) |> GpuMat.to_list()
      {:ok, [[true], [false]]}
  """
  @spec to_list(t(), keyword()) :: result(values())
  defdelegate to_list(mat, opts \\ []), to: Lists

  @doc """
  Overwrites the mat with dense `iodata` of exactly its size.

  Like every write, it gives `:shared` while any part of the buffer has read handles or readers.

      iex> mat = GpuMat.new!(:u8, {2, 2})
      iex> GpuMat.write(GpuMat.slice(mat, [0..1, 1]), <<7, 9>>)
      :ok
      iex> GpuMat.download!(mat)
      <<0, 7, 0, 9>>
  """
  @spec write(t(), iodata(), keyword()) :: status()
  defdelegate write(mat, iodata, opts \\ []), to: Data

  @doc """
  Sets every element to a value, or each channel to its own: a list has one value for each index of
  the last axis. An integer type needs a whole number that fits, and a float type rounds.

      iex> mat = GpuMat.new!(:f32, {2})
      iex> GpuMat.fill!(mat, 1.5)
      iex> GpuMat.download!(mat)
      <<1.5::float-32-native, 1.5::float-32-native>>

      iex> picture = GpuMat.new!(:u8, {1, 2, 3})
      iex> GpuMat.fill!(picture, [255, 128, 0])
      iex> GpuMat.to_list!(picture)
      [[[255, 128, 0], [255, 128, 0]]]
  """
  @spec fill(t(), value() | [value()], keyword()) :: status()
  defdelegate fill(mat, value, opts \\ []), to: Data

  @doc """
  Copies between mats of one type and shape. They may overlap, or be on different devices.

      iex> mat = GpuMat.upload!(<<1, 2, 3, 4>>, :u8, {4})
      iex> GpuMat.copy(GpuMat.slice(mat, [0..2]), GpuMat.slice(mat, [1..3]))
      :ok
      iex> GpuMat.download!(mat)
      <<1, 1, 2, 3>>
  """
  @spec copy(t(), t(), keyword()) :: status()
  defdelegate copy(src, dst, opts \\ []), to: Data

  @doc """
  A dense, writable copy. Takes the options of `upload/4`; `:device` defaults to the mat's own.

      iex> view = GpuMat.permute(GpuMat.upload!(<<1, 2, 3, 4>>, :u8, {2, 2}), [1, 0])
      iex> {GpuMat.contiguous?(view), GpuMat.contiguous?(GpuMat.clone!(view))}
      {false, true}
  """
  @spec clone(t(), keyword()) :: result(t())
  defdelegate clone(mat, opts \\ []), to: Buffer

  @doc """
  A copy of another type, on the same device, in which each element is `value * scale + shift`.

  That is computed in double precision and rounded to the nearest. An integer type saturates, and
  takes NaN as 0. Between integers, with no `:scale` or `:shift`, it is exact. `:into` may be the
  mat itself. Takes `:pitch`, `:memory` and `:label` too.

  `:bool` counts as 0 or 1, and whatever is not 0 becomes `true`. `:f8_e4m3fn` saturates at ±448, and
  the other floats overflow to infinity. A complex mat converts only to a complex type; `:shift` is
  added to the real part.

      iex> mat = GpuMat.upload!(<<0, 100, 200>>, :u8, {3})
      iex> mat |> GpuMat.convert!(:u8, scale: 2, shift: -50) |> GpuMat.download!()
      <<0, 150, 255>>
  """
  @spec convert(t(), type_name(), keyword()) :: result(t())
  defdelegate convert(mat, type, opts \\ []), to: Buffer

  @doc """
  Joins mats along axis 0 into a new mat on their device. They must have one type, one device, and
  one shape after that axis, and may have any strides.

  On a GPU, one kernel launch copies up to 96 mats. Takes `:pitch`, `:memory` and `:label` too.
  `:into` must not overlap any of the mats.

      iex> mats = [GpuMat.upload!(<<1, 2>>, :u8, {1, 2}), GpuMat.upload!(<<3, 4, 5, 6>>, :u8, {2, 2})]
      iex> {:ok, batch} = GpuMat.concatenate(mats)
      iex> {batch.shape, GpuMat.download!(batch)}
      {{3, 2}, <<1, 2, 3, 4, 5, 6>>}
  """
  @spec concatenate([t(), ...], keyword()) :: result(t())
  defdelegate concatenate(mats, opts \\ []), to: Join

  @doc """
  Like `concatenate/2` for mats of one shape, which become the rows of a new axis 0.

      iex> picture = GpuMat.new!(:u8, {480, 640, 3})
      iex> GpuMat.stack!([picture, picture]).shape
      {2, 480, 640, 3}
  """
  @spec stack([t(), ...], keyword()) :: result(t())
  defdelegate stack(mats, opts \\ []), to: Join

  @doc """
  Ends this reference and its pins, once its GPU work is done. It can be repeated.

  Later calls on the mat or its views give `:released`, and calls under way finish. Handles and
  other references to the buffer go on.

      iex> mat = GpuMat.new!(:u8, {4})
      iex> GpuMat.release(mat)
      :ok
      iex> {:error, %GpuMat.Error{reason: :released}} = GpuMat.download(mat)
      iex> GpuMat.release(mat)
      :ok
  """
  @spec release(t(), keyword()) :: status()
  defdelegate release(mat, opts \\ []), to: Buffer

  @doc """
  Waits for the work that is queued on the mat's buffer. The library waits by itself wherever it
  must, so this is for timing, and for another process that writes the same buffer.

      iex> mat = GpuMat.new!(:u8, {4})
      iex> GpuMat.synchronize(mat)
      :ok
  """
  @spec synchronize(t(), keyword()) :: status()
  defdelegate synchronize(mat, opts \\ []), to: Data

  @doc """
  A bounded look at the values, for iex: all of a small mat, and the ends of each axis of a large
  one. Only those are downloaded. `GpuMat.Image.to_png/2` shows a mat as a picture.

    * `:limit` - the most values, up to 10,000; 200 by default
    * `:edge` - how many are shown at each end of an axis, if not all fit; 3 by default

  ## Examples

      iex> mat = GpuMat.upload!(Enum.to_list(0..249), :u8, {2, 125})
      iex> GpuMat.preview!(mat, edge: 2).values
      [[0, 1, :..., 123, 124], [125, 126, :..., 248, 249]]
  """
  @spec preview(t(), keyword()) :: result(Preview.t())
  defdelegate preview(mat, opts \\ []), to: Sample

  ## Views

  @doc """
  A view of part of the mat. Each entry applies to one leading axis: a range keeps the axis and
  an index drops it. Negative positions count from the end; steps must be positive.

  A view is arithmetic on the struct and has the same reference. An impossible one raises.

      iex> mat = GpuMat.upload!(<<0, 1, 2, 3, 4, 5, 6, 7>>, :u8, {2, 4})
      iex> mat |> GpuMat.slice([-1, 1..-1//2]) |> GpuMat.download!()
      <<5, 7>>
  """
  @spec slice(t(), [Range.t() | integer()]) :: t()
  defdelegate slice(mat, indices), to: View

  @doc """
  A view with its axes in another order.

      iex> GpuMat.permute(GpuMat.new!(:u8, {480, 640, 3}), [2, 0, 1]).shape
      {3, 480, 640}
  """
  @spec permute(t(), [integer()]) :: t()
  defdelegate permute(mat, axes), to: View

  @doc """
  A view with another shape, one size of which may be `:auto`. Raises if it would need a copy.

      iex> GpuMat.reshape(GpuMat.new!(:u8, {4, 5, 3}, pitch: 16), {4, :auto}).strides
      {16, 1}
  """
  @spec reshape(t(), tuple()) :: t()
  defdelegate reshape(mat, shape), to: View

  @doc """
  A view of the same bytes as another type. The last axis is rescaled, and must be dense.

      iex> GpuMat.bitcast(GpuMat.new!(:f32, {2, 3}), :u8).shape
      {2, 12}
  """
  @spec bitcast(t(), type_name()) :: t()
  defdelegate bitcast(mat, type), to: View

  @doc """
  Whether the elements are in row-major order with no gaps.

      iex> GpuMat.contiguous?(GpuMat.new!(:u8, {2, 3}, pitch: 16))
      false
  """
  @spec contiguous?(t()) :: boolean()
  defdelegate contiguous?(mat), to: View

  ## Bare pointers

  @doc """
  A bare pointer as a list of bytes, once the queued work on the mat is done.

  `:local` gives the address, as 8 little-endian bytes. `:cuda_ipc` gives the driver's 64 bytes,
  for another OS process; the view must start its allocation, which is then never recycled. The
  mode can also be given as the option `:mode`.

  Nothing ties a bare pointer to its memory, and the VM could collect `mat` on the very next
  line. So this call **pins** the memory until `unpin/1`, `release/2` or the caller's exit.
  **The pin must outlive every user of the pointer.** A pointer that a `Task` returns can dangle
  as soon as the task exits: give `pin:` a process that lives longer.

    * `:pin` - the pid that holds the pin, or `false`. A process has one pin for each reference
    * `:strided` - `true` allows a mat that is not contiguous. Its strides must travel separately

  ## Examples

      iex> mat = GpuMat.upload!(<<1, 2, 3>>, :u8, {3})
      iex> {:ok, pointer} = GpuMat.to_pointer(mat, :local)
      iex> pointer |> GpuMat.from_pointer!(:u8, {2}, offset: 1) |> GpuMat.download!()
      <<2, 3>>
      iex> GpuMat.unpin(mat)
      :ok
  """
  @spec to_pointer(t(), pointer_mode() | keyword(), keyword()) :: result([byte()])
  defdelegate to_pointer(mat, mode \\ :local, opts \\ []), to: Pointer, as: :export

  @doc """
  Calls `fun` with a bare pointer that is valid for the call, even if `mat` is released
  meanwhile. Afterwards it waits for any GPU work that `fun` has queued. Takes `:strided`.

      iex> GpuMat.with_pointer(GpuMat.new!(:u8, {3}), :local, &length/1)
      {:ok, 8}
  """
  @spec with_pointer(t(), pointer_mode(), keyword(), ([byte()] -> value)) :: result(value)
        when value: var
  defdelegate with_pointer(mat, mode, opts \\ [], fun), to: Pointer

  @doc "Removes the pin that `pid` holds on the mat, if any."
  @spec unpin(t(), pid()) :: status()
  defdelegate unpin(mat, pid \\ self()), to: Pointer

  @doc """
  Wraps the memory behind a bare pointer: a list or binary of 8 or 64 bytes, or an address.

  The layout is checked against the allocation, as far as the driver or kernel can tell. Foreign
  memory is never freed, and must stay valid while the mat is in use. A pointer to memory that
  this node already has gives a new reference to it, never with wider access.

    * `:mode` - `:local` or `:cuda_ipc`; by default the length tells
    * `:strides` - a tuple of bytes; or `:step`, which is like `:pitch` in `new/3`
    * `:offset` - the bytes from the pointer to the first element
    * `:device` - must be `:host` for foreign host memory
    * `:access` - `:read` or `:write`; by default what the memory allows
    * `:keep_alive` - a term to hold until the last reference and its GPU work have ended
    * `:notify` - a pid that then gets `{:gpu_mat_released, address}`, with an integer address

  ## Examples

      iex> padded = GpuMat.upload!(<<1, 2, 0, 3, 4, 0>>, :u8, {6})
      iex> {:ok, mat} = GpuMat.from_pointer(GpuMat.to_pointer!(padded), :u8, {2, 2}, step: 3)
      iex> {mat.origin, GpuMat.download!(mat)}
      {:borrowed, <<1, 2, 3, 4>>}
  """
  @spec from_pointer([byte()] | binary() | non_neg_integer(), type_name(), shape(), keyword()) ::
          result(t())
  defdelegate from_pointer(pointer, type, shape, opts \\ []), to: Pointer, as: :wrap

  ## Handles

  @doc """
  A handle that any process on any node can `open/2`. It shows every write made before this
  call, and keeps the memory until it is used up, revoked or expired.

  While a buffer has read handles or readers, writes and write handles get `:shared`; and read
  handles get it while there are write handles or writers. Sharing an opened mat forwards it:
  the new handle is the owner's, and outlives this node unless its `:ttl` is infinite.

    * `:access` - `:read` (default) or `:write`
    * `:opens` - how often it opens: `1` by default, or `:infinity`. A failed open is not counted
    * `:ttl` - the ms that its opens last: 300,000 by default, or `:infinity`
    * `:watch` - a pid whose exit revokes it, or `false`; the caller if `:ttl` is `:infinity`
    * `:move` - `true` hands over write access and releases `mat`, which must be the sole
      reference and not pinned. On failure nothing changes
    * `:copy` - foreign memory is copied once on its device, since its real owner could free it.
      `:never` gives `:not_exportable` instead, and so does `access: :write`, whose writes a copy
      would lose
    * `:timeout` - the ms to wait for the owner when forwarding: 5,000 by default

  ## Examples

      iex> mat = GpuMat.new!(:u8, {4})
      iex> {:ok, handle} = GpuMat.share(mat)
      iex> {:error, %GpuMat.Error{reason: :shared}} = GpuMat.fill(mat, 1)
      iex> GpuMat.revoke(handle)
      iex> GpuMat.fill(mat, 1)
      :ok
  """
  @spec share(t(), keyword()) :: result(Handle.t())
  defdelegate share(mat, opts \\ []), to: Share

  @doc """
  Opens a handle. The mat never expires, and holds the owner's memory until it is released.

    * `:copy` - `:auto` (default) copies over distribution if the memory cannot be mapped, as on
      another machine; `:never`; or `:always`. A `:write` handle is copied only if it was moved
    * `:device` - where a copy goes: by default the buffer's GPU if it is visible, else the host
    * `:timeout` - in ms: 5,000 by default, and for a copy 100 more for each MB

  `origin` is `:shared` for a mat that is opened in place and `:copied` for a copy.

      iex> handle = GpuMat.share!(GpuMat.new!(:u8, {4}))
      iex> {:ok, mat} = GpuMat.open(handle)
      iex> {mat.origin, mat.access}
      {:shared, :read}
      iex> {:error, error} = GpuMat.open(handle)
      iex> error.reason
      :expired
  """
  @spec open(Handle.t(), keyword()) :: result(t())
  defdelegate open(handle, opts \\ []), to: Open

  @doc """
  Opens a handle, calls `fun` with the mat, and releases it even if `fun` raises.

      iex> GpuMat.new!(:u8, {4}) |> GpuMat.share!() |> GpuMat.with_open(& &1.shape)
      {:ok, {4}}
  """
  @spec with_open(Handle.t(), keyword(), (t() -> value)) :: result(value) when value: var
  defdelegate with_open(handle, opts \\ [], fun), to: Open

  @doc """
  Ends the opens that a handle has left, from any node. Opened mats go on.

  Given the mat that allocated a buffer, it revokes all of that buffer's handles. Given an opened
  or borrowed mat, it revokes those that were shared from it.

  `:timeout` is the ms to wait for an owner in another OS process: 5,000 by default. After
  `:timeout`, the handle is still revoked if its owner goes on.

      iex> handle = GpuMat.share!(GpuMat.new!(:u8, {4}), opens: :infinity)
      iex> :ok = GpuMat.revoke(handle)
      iex> {:error, error} = GpuMat.open(handle)
      iex> error.reason
      :expired
  """
  @spec revoke(Handle.t() | t(), keyword()) :: status()
  defdelegate revoke(handle_or_mat, opts \\ []), to: Share

  @doc """
  Returns a reference, and sends the caller `{:gpu_mat_owner_down, reference}` when the OS process
  that owns the mat's memory has ended. A lost distribution link does not count.

  The monitor outlasts the mat, until `demonitor/1` or the caller's exit. For memory that is not
  another process's it never fires.

      iex> monitor = GpuMat.monitor(GpuMat.new!(:u8, {4}))
      iex> GpuMat.demonitor(monitor)
      :ok
  """
  @spec monitor(t()) :: reference() | {:error, Error.t()}
  defdelegate monitor(mat), to: Open

  @doc "Ends a monitor, and removes its message if that has arrived."
  @spec demonitor(reference()) :: :ok
  defdelegate demonitor(reference), to: Open

  @doc """
  Waits until every handle to this node's buffers has been opened, revoked or has expired. Call
  it before a planned stop. With `leases: true` it also waits for other nodes to release.

      iex> GpuMat.share!(GpuMat.new!(:u8, {4}), ttl: 10)
      iex> GpuMat.drain()
      :ok
  """
  @spec drain(timeout(), keyword()) :: status()
  defdelegate drain(timeout \\ 5_000, opts \\ []), to: Share

  ## Terms with many mats

  @doc """
  Like `share/2` for every mat in a term. Returns the same term with a handle in place of each.
  The `_all` functions look inside maps, structs, lists and tuples.

  It is all or nothing: after a failure, or if the caller is killed meanwhile, no handle is left and
  no mat has been moved. It waits for the GPU once, and for each other owner once.

      iex> ids = GpuMat.upload!(<<1, 2, 3>>, :u8, {3})
      iex> {:ok, handles} = GpuMat.share_all(%{ids: ids, parts: [GpuMat.slice(ids, [0..1])], step: 3})
      iex> {:ok, %{parts: [part], step: 3} = opened} = GpuMat.open_all(handles)
      iex> GpuMat.download!(part)
      <<1, 2>>
      iex> GpuMat.release_all(opened)
      :ok
  """
  @spec share_all(term(), keyword()) :: result(term())
  defdelegate share_all(term, opts \\ []), to: Share

  @doc """
  Like `open/2` for every handle in a term, with the same options except `:into`. Returns the same
  term with a mat in place of each.

  It is all or nothing: after a failure, or if the caller is killed meanwhile, every handle has the
  opens that it had before. Views of one buffer need one mapping.

      iex> [good, used] = GpuMat.share_all!([GpuMat.new!(:u8, {4}), GpuMat.new!(:u8, {4})])
      iex> GpuMat.release!(GpuMat.open!(used))
      iex> {:error, %GpuMat.Error{reason: :expired}} = GpuMat.open_all([good, used])
      iex> GpuMat.open!(good).shape
      {4}
  """
  @spec open_all(term(), keyword()) :: result(term())
  defdelegate open_all(handles, opts \\ []), to: OpenAll

  @doc """
  Like `release/2` for every mat in a term.

      iex> GpuMat.release_all({GpuMat.new!(:u8, {4}), [GpuMat.new!(:u8, {4})], "and the rest"})
      :ok
  """
  @spec release_all(term(), keyword()) :: status()
  defdelegate release_all(term, opts \\ []), to: Buffer

  @doc """
  Like `revoke/2` for every handle in a term. If some fail, the others are still revoked.

      iex> handles = GpuMat.share_all!(%{mask: GpuMat.new!(:u8, {4})})
      iex> :ok = GpuMat.revoke_all(handles)
      iex> {:error, error} = GpuMat.open_all(handles)
      iex> error.message
      "the handle has no opens left: it was revoked"
  """
  @spec revoke_all(term(), keyword()) :: status()
  defdelegate revoke_all(handles, opts \\ []), to: Share

  @doc """
  The same view with a reference of its own, which is released by itself. It copies nothing.

  Views of a mat share its one reference, so releasing any of them releases all. Retain each part
  that you hand to another process. The buffer lasts until the last reference has ended.

      iex> batch = GpuMat.upload!(<<1, 2, 3, 4>>, :u8, {2, 2})
      iex> {:ok, row} = GpuMat.retain(GpuMat.slice(batch, [1]))
      iex> GpuMat.release(batch)
      iex> GpuMat.download(row)
      {:ok, <<3, 4>>}
  """
  @spec retain(t()) :: result(t())
  defdelegate retain(mat), to: Buffer

  ## The node

  @doc """
  Every GPU, then the host. Asking for a GPU's free memory makes a context on it.

      iex> List.last(GpuMat.devices()).device
      :host
  """
  @spec devices() :: [device_info()]
  defdelegate devices, to: Report

  @doc """
  This node's counters.

    * `:live_bytes`, `:live_buffers` - its memory that anything holds, by the sizes asked for
    * `:cached_bytes` - freed blocks that are kept for reuse
    * `:freeing_bytes` - blocks that are being freed, which may wait for a peer to unmap them
    * `:handles` - handles with opens left; `:opening` - opens under way
    * `:leases` - mats that other OS processes have open
    * `:mapped_bytes` - other processes' memory that is mapped here, in use or cached

  ## Examples

      iex> handle = GpuMat.share!(GpuMat.new!(:f32, {256}))
      iex> Map.take(GpuMat.stats(), [:live_bytes, :handles])
      %{live_bytes: 1024, handles: 1}
      iex> GpuMat.revoke(handle)
      :ok
  """
  @spec stats() :: stats()
  defdelegate stats, to: Report

  @doc """
  This node's live buffers and who holds them, oldest first. `:label` selects by label.

      iex> mat = GpuMat.new!(:f32, {256}, label: :weights)
      iex> _handle = GpuMat.share!(mat)
      iex> GpuMat.buffers(label: :weights) |> Enum.map(&Map.take(&1, [:bytes, :handles, :holders]))
      [%{bytes: 1024, handles: 1, holders: []}]
      iex> GpuMat.revoke(mat)
      iex> GpuMat.release(mat)
      :ok
  """
  @spec buffers(keyword()) :: [buffer_info()]
  defdelegate buffers(opts \\ []), to: Report

  @doc """
  Frees the cache. Waits for peers to unmap it, but only a second for one that is stopped.

      iex> GpuMat.release(GpuMat.new!(:u8, {4}))
      iex> GpuMat.trim()
      iex> GpuMat.stats().cached_bytes
      0
  """
  @spec trim() :: :ok
  defdelegate trim, to: Report

  @doc """
  Checks this machine, and prints a line for each finding: the native library, the driver, the
  GPUs, the descriptor limit, the default device, nvJPEG, NVRTC, and hand-offs to a second OS
  process, which it starts, with their bytes compared.

  Given a node, it also says for each direction whether sharing is in place or by copy, and why.

  `:python` is an interpreter or a command, as for a `GpuMat.Python` pool. The doctor starts a worker
  with it, hands a mat to its PyTorch and compares the result. A missing PyTorch is a `note`. The
  options may come without a node.

  A `note` is something that works but could be better. A `FAIL` gives `:unhealthy`. Both say what
  to do. `mix gpu_mat.doctor` runs this, and in a release:

      bin/my_app eval "GpuMat.doctor!()"
      bin/my_app eval 'GpuMat.doctor!(python: "/opt/venv/bin/python")'
      bin/my_app rpc 'GpuMat.doctor(:"camera@10.0.0.2")'
  """
  @spec doctor(node() | nil | keyword(), keyword()) :: status()
  defdelegate doctor(node \\ nil, opts \\ []), to: Checks, as: :run

  ## Raising twins

  @doc "Like `new/3`, but raises."
  @spec new!(type_name(), shape(), keyword()) :: t()
  def new!(type, shape, opts \\ []), do: unwrap!(new(type, shape, opts))

  @doc "Like `upload/4`, but raises."
  @spec upload!(iodata(), type_name(), shape(), keyword()) :: t()
  def upload!(iodata, type, shape, opts \\ []), do: unwrap!(upload(iodata, type, shape, opts))

  @doc "Like `download/2`, but raises."
  @spec download!(t(), keyword()) :: binary()
  def download!(mat, opts \\ []), do: unwrap!(download(mat, opts))

  @doc "Like `from_list/3`, but raises."
  @spec from_list!(values(), type_name(), keyword()) :: t()
  def from_list!(values, type, opts \\ []), do: unwrap!(from_list(values, type, opts))

  @doc "Like `to_list/2`, but raises."
  @spec to_list!(t(), keyword()) :: values()
  def to_list!(mat, opts \\ []), do: unwrap!(to_list(mat, opts))

  @doc "Like `write/3`, but raises."
  @spec write!(t(), iodata(), keyword()) :: :ok
  def write!(mat, iodata, opts \\ []), do: unwrap!(write(mat, iodata, opts))

  @doc "Like `fill/3`, but raises."
  @spec fill!(t(), value() | [value()], keyword()) :: :ok
  def fill!(mat, value, opts \\ []), do: unwrap!(fill(mat, value, opts))

  @doc "Like `copy/3`, but raises."
  @spec copy!(t(), t(), keyword()) :: :ok
  def copy!(src, dst, opts \\ []), do: unwrap!(copy(src, dst, opts))

  @doc "Like `clone/2`, but raises."
  @spec clone!(t(), keyword()) :: t()
  def clone!(mat, opts \\ []), do: unwrap!(clone(mat, opts))

  @doc "Like `convert/3`, but raises."
  @spec convert!(t(), type_name(), keyword()) :: t()
  def convert!(mat, type, opts \\ []), do: unwrap!(convert(mat, type, opts))

  @doc "Like `concatenate/2`, but raises."
  @spec concatenate!([t(), ...], keyword()) :: t()
  def concatenate!(mats, opts \\ []), do: unwrap!(concatenate(mats, opts))

  @doc "Like `stack/2`, but raises."
  @spec stack!([t(), ...], keyword()) :: t()
  def stack!(mats, opts \\ []), do: unwrap!(stack(mats, opts))

  @doc "Like `release/2`, but raises."
  @spec release!(t(), keyword()) :: :ok
  def release!(mat, opts \\ []), do: unwrap!(release(mat, opts))

  @doc "Like `synchronize/2`, but raises."
  @spec synchronize!(t(), keyword()) :: :ok
  def synchronize!(mat, opts \\ []), do: unwrap!(synchronize(mat, opts))

  @doc "Like `preview/2`, but raises."
  @spec preview!(t(), keyword()) :: Preview.t()
  def preview!(mat, opts \\ []), do: unwrap!(preview(mat, opts))

  @doc "Like `to_pointer/3`, but raises."
  @spec to_pointer!(t(), pointer_mode() | keyword(), keyword()) :: [byte()]
  def to_pointer!(mat, mode \\ :local, opts \\ []), do: unwrap!(to_pointer(mat, mode, opts))

  @doc "Like `with_pointer/4`, but raises."
  @spec with_pointer!(t(), pointer_mode(), keyword(), ([byte()] -> value)) :: value
        when value: var
  def with_pointer!(mat, mode, opts \\ [], fun), do: unwrap!(with_pointer(mat, mode, opts, fun))

  @doc "Like `unpin/2`, but raises."
  @spec unpin!(t(), pid()) :: :ok
  def unpin!(mat, pid \\ self()), do: unwrap!(unpin(mat, pid))

  @doc "Like `from_pointer/4`, but raises."
  @spec from_pointer!([byte()] | binary() | non_neg_integer(), type_name(), shape(), keyword()) ::
          t()
  def from_pointer!(pointer, type, shape, opts \\ []),
    do: unwrap!(from_pointer(pointer, type, shape, opts))

  @doc "Like `share/2`, but raises."
  @spec share!(t(), keyword()) :: Handle.t()
  def share!(mat, opts \\ []), do: unwrap!(share(mat, opts))

  @doc "Like `open/2`, but raises."
  @spec open!(Handle.t(), keyword()) :: t()
  def open!(handle, opts \\ []), do: unwrap!(open(handle, opts))

  @doc "Like `with_open/3`, but raises."
  @spec with_open!(Handle.t(), keyword(), (t() -> value)) :: value when value: var
  def with_open!(handle, opts \\ [], fun), do: unwrap!(with_open(handle, opts, fun))

  @doc "Like `revoke/2`, but raises."
  @spec revoke!(Handle.t() | t(), keyword()) :: :ok
  def revoke!(handle_or_mat, opts \\ []), do: unwrap!(revoke(handle_or_mat, opts))

  @doc "Like `share_all/2`, but raises."
  @spec share_all!(term(), keyword()) :: term()
  def share_all!(term, opts \\ []), do: unwrap!(share_all(term, opts))

  @doc "Like `open_all/2`, but raises."
  @spec open_all!(term(), keyword()) :: term()
  def open_all!(handles, opts \\ []), do: unwrap!(open_all(handles, opts))

  @doc "Like `release_all/2`, but raises."
  @spec release_all!(term(), keyword()) :: :ok
  def release_all!(term, opts \\ []), do: unwrap!(release_all(term, opts))

  @doc "Like `revoke_all/2`, but raises."
  @spec revoke_all!(term(), keyword()) :: :ok
  def revoke_all!(handles, opts \\ []), do: unwrap!(revoke_all(handles, opts))

  @doc "Like `retain/1`, but raises."
  @spec retain!(t()) :: t()
  def retain!(mat), do: unwrap!(retain(mat))

  @doc "Like `drain/2`, but raises."
  @spec drain!(timeout(), keyword()) :: :ok
  def drain!(timeout \\ 5_000, opts \\ []), do: unwrap!(drain(timeout, opts))

  @doc "Like `monitor/1`, but raises."
  @spec monitor!(t()) :: reference()
  def monitor!(mat), do: with({:error, error} <- monitor(mat), do: raise(error))

  @doc "Like `doctor/2`, but raises."
  @spec doctor!(node() | nil | keyword(), keyword()) :: :ok
  def doctor!(node \\ nil, opts \\ []), do: unwrap!(doctor(node, opts))
end

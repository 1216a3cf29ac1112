defmodule GpuMat.Python.Submission do
  @moduledoc false
  # Makes a request into the `GpuMat.Python.Call` that one pool is sent, in the caller's process. From
  # then on the call's mats cannot be written: a plain call shares them, and a batched one freezes them.

  alias GpuMat.{Error, Native}
  alias GpuMat.Args.Layout
  alias GpuMat.Memory.{Buffer, Debt}
  alias GpuMat.Message.Codec
  alias GpuMat.Native.Mat
  alias GpuMat.Python.{Call, Contents, Directory, Request, Rows, Weighing, Wire}
  alias GpuMat.Runtime.{Deadline, Result}
  alias GpuMat.Sharing.{Share, Tree}

  # A group's key of more bytes than this is replaced by its digest.
  @longest_key 512

  @doc "Also gives the handles of the arguments. `patience` is that of the call, if it needs any."
  @spec new(Request.t(), Directory.entry(), pos_integer()) ::
          {:ok, Call.t(), [GpuMat.Handle.t()]} | {:error, Error.t()}
  def new(%Request{function: function} = request, entry, patience) do
    call = %Call{
      caller: self(),
      kind: request.kind,
      function: function,
      owner: request.owner,
      timeout: request.timeout,
      retry?: request.retries > 0,
      movable?: request.movable?,
      linger?: request.linger?,
      metadata: request.metadata,
      patience: patience
    }

    case {request.object, entry.batch} do
      {%{id: id, worker: worker}, _} ->
        plain(Call.on(call, id, worker), request)

      {nil, %{^function => options}} when request.kind == :call ->
        batched(call, request, options, entry.salt)

      _ ->
        plain(call, request)
    end
  end

  defp plain(call, request) do
    term = Wire.arguments(request.args, request.kwargs)
    # Without a time limit, the handles are revoked if this process exits.
    terms = [ttl: :infinity, timeout: Deadline.left(request.deadline)]

    with {:ok, message, handles} <- Codec.encode(term, terms, []) do
      %{mats: mats, handles?: handles?} = Contents.of(term)
      foreign? = handles? or Enum.any?(mats, &Native.has_remote_owner(&1.ref))
      bytes = Enum.reduce(handles, byte_size(message), &(Layout.bytes(&1.type, &1.shape) + &2))

      {:ok, %{call | args: message, bytes: bytes, patience: if(foreign?, do: call.patience)},
       handles}
    end
  end

  defp batched(call, %{args: args, kwargs: kwargs} = request, options, salt) do
    Codec.check!(if(options.prepare, do: kwargs, else: Wire.arguments(args, kwargs)))

    with_mats({args, kwargs}, fn {args, kwargs} = term, contents ->
      with {:ok, rows, form} <- Rows.count(args),
           {:ok, like} <- Weighing.key(options, args),
           {:ok, cost} <- Weighing.cost(options, args),
           {:ok, frozen} <- freeze(contents.mats, request.deadline) do
        # A handle opens once, so its call could not run again after another's fault.
        group =
          if not (request.alone? or contents.handles?),
            do: key({call.function, form, kwargs, like}, salt)

        call = %{
          call
          | kind: :batch,
            args: Contents.pack(Tree.replace(term, GpuMat, frozen), contents.values, frozen),
            frozen: frozen,
            bytes: contents.bytes,
            group: group || make_ref(),
            rows: rows,
            size: options.size,
            cost: cost,
            budget: options.budget,
            wait: if(group, do: options.wait, else: 0),
            patience: if(contents.handles?, do: call.patience)
        }

        {:ok, call, []}
      end
    end)
  end

  # Each tensor becomes a mat for the length of `fun`.
  defp with_mats(term, fun) do
    case Contents.of(term) do
      %{tensors?: false} = contents ->
        fun.(term, contents)

      _ ->
        with {:ok, mats} <- Result.map(Tree.leaves(term, Nx.Tensor), &GpuMat.Nx.from_tensor/1) do
          result = with_mats(Tree.replace(term, Nx.Tensor, mats), fun)
          tap(result, fn _ -> Buffer.release_all(mats, []) end)
        end
    end
  end

  defp freeze([], _deadline), do: {:ok, []}
  defp freeze(mats, deadline), do: Share.freeze_all(mats, deadline)

  # A binary that is equal for the calls that may be joined, and short enough for the pool to compare.
  # Foreign memory can change between two calls, so it is never taken for equal.
  defp key(parts, salt) do
    %{mats: mats, bytes: bytes} = Contents.of(parts)

    cond do
      Enum.any?(mats, &(&1.origin == :borrowed)) -> nil
      bytes <= @longest_key -> :erlang.term_to_binary(parts)
      true -> digest(:erlang.term_to_iovec(parts), salt)
    end
  end

  # A release cannot always load `:crypto`. The salt keeps two inputs that were made to collide apart.
  defp digest(binaries, salt) do
    state = Enum.reduce([salt | binaries], :erlang.md5_init(), &:erlang.md5_update(&2, &1))
    :erlang.md5_final(state)
  end

  @doc "Takes a caller's rows of a batch. A small part of a large buffer is copied out of it."
  @spec receive_rows(Contents.packed()) :: term()
  def receive_rows(packed) do
    rows = Contents.unpack(packed)
    Tree.replace(rows, GpuMat, Enum.map(Tree.leaves(rows, GpuMat), &adopt/1))
  end

  defp adopt(mat) do
    Debt.collect_if_due()
    Debt.add(Layout.bytes(mat.type, mat.shape))

    with {:ok, native} <- Mat.to_native(mat),
         true <- Native.keeps_much_more(native),
         {:ok, copy} <- Buffer.clone(mat, [], :read) do
      Buffer.release(mat)
      %{copy | origin: :copied}
    else
      _ -> mat
    end
  end
end

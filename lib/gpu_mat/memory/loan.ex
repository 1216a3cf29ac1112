defmodule GpuMat.Memory.Loan do
  @moduledoc false
  # Lends a mat's memory, for one call, to an object of another library: a tensor or an image.
  #
  # The object may reach another process, which can go on reading it after the call has ended or its
  # caller was killed. So the object carries a *keeper*, a reference of its own to the memory. If no
  # other process has the keeper when the call ends, it is released. Otherwise it lasts until the
  # last copy of the object is collected.

  alias GpuMat.Memory.{Buffer, Data, Pointer}
  alias GpuMat.Native.Mark
  alias GpuMat.Runtime.Result

  @opaque keeper :: {GpuMat.t(), Mark.t()}

  @doc """
  Calls `fun` with the object that `open` makes of a `:local` pointer and a keeper. `close` makes
  the object unusable. The caller checks the mat's strides. `stream` is `[]` or the option `:stream`.
  """
  @spec during(
          GpuMat.t(),
          keyword(),
          ([byte()], keeper() -> Result.t(object)),
          (object -> term()),
          (object -> result)
        ) :: Result.t(result)
        when object: var, result: var
  def during(mat, stream, open, close, fun) do
    with {:ok, own} <- Buffer.retain(mat) do
      tracer = Mark.tracer()

      try do
        with {:ok, pointer} <- Pointer.export(own, :local, [pin: false, strided: true] ++ stream),
             {:ok, object} <- open.(pointer, {own, tracer}),
             do: {:ok, call(object, tracer, close, fun)}
      after
        if Mark.spread?(tracer),
          do: Data.synchronize(own, stream),
          else: Buffer.release_anyway(own, stream)
      end
    end
  end

  # A caller that gives up, as at a timeout, may leave the object in a batch with others' inputs.
  # Closing it would fail them all.
  defp call(object, tracer, close, fun) do
    tap(fun.(object), fn _ -> close.(object) end)
  catch
    kind, reason ->
      unless Mark.spread?(tracer), do: close.(object)
      :erlang.raise(kind, reason, __STACKTRACE__)
  end

  @doc "Maps the structs of one kind in a result, to replace those that are on the lent memory."
  @spec detach(term(), module(), (struct() -> struct())) :: term()
  def detach(%{__struct__: kind} = object, kind, fun), do: fun.(object)
  def detach([head | tail], kind, fun), do: [detach(head, kind, fun) | detach(tail, kind, fun)]
  def detach(%{} = map, kind, fun), do: :maps.map(fn _, it -> detach(it, kind, fun) end, map)

  def detach(tuple, kind, fun) when is_tuple(tuple),
    do: tuple |> Tuple.to_list() |> detach(kind, fun) |> List.to_tuple()

  def detach(other, _kind, _fun), do: other
end

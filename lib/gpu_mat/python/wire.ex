defmodule GpuMat.Python.Wire do
  @moduledoc false
  # Every packet between a pool and a worker. `native/python/gpu_mat/_worker/wire.py` is the other end.
  #
  # A packet is a 32-bit length, a letter, the 64-bit id of its request, and a body. Numbers are
  # big-endian, and a *message* is a `GpuMat.Message`.
  #
  #     the node sends                                  the worker answers
  #     i  the settings, and then another with `init`   r  the sources that it has read; or e
  #     c  a call                                       r  the result; or e, f or u
  #     b  a batch, or l if no mats were joined for it  the same
  #     s  a stream                                     y  an item; d at the end; or e, f or u
  #     o  a call whose result is kept as an object     r  with nothing; or e, f or u
  #     z  close an object, if the worker has it        d; or e or f
  #     n  after a y: the next item                     the same
  #     x  nobody waits for this request any more       its last answer, or d if it has given up
  #     q  exit, once every reply has been opened
  #
  # The body of c, b, l, s, o and z is the patience in ms (32 bits; 0 for no limit), the object (64
  # bits; 0 for the script), the length of the function's name (32 bits), the name, and, but for z, a
  # message: the arguments, or `{arguments, kwargs}`. A batch's result is a tuple, which
  # `GpuMat.Python.Answers` reads. Requests may be answered in any order. The body of n has the ids of
  # any more streams whose next item is wanted.
  #
  # `e` has an exception's class and its text. `f` does too, and says that CUDA is broken in the worker.
  # After an `f`, or an `e` from the setup, the worker only waits to be killed or sent a `q`. `u` has the
  # reason and the text for arguments whose owner is dead or did not answer. The script has not run.

  alias GpuMat.Error
  alias GpuMat.Message.Codec
  alias GpuMat.Python.{Generation, Job}
  alias GpuMat.Runtime.Config

  @type request :: {Job.kind() | :lone_batch, message :: binary()}
  @type reply :: {:result | :item, binary()} | :done | {:error | :unopened, Error.t()}

  @letters %{call: ?c, batch: ?b, lone_batch: ?l, stream: ?s, object: ?o, close: ?z}
  @set_up 0

  @doc "What a request's message holds."
  @spec arguments(list(), map()) :: term()
  def arguments(args, kwargs), do: if(kwargs == %{}, do: args, else: {args, kwargs})

  @spec request(Job.t()) :: iodata()
  def request(%Job{request: {kind, message}, function: name, calls: [call | _]} = job),
    do: [
      <<@letters[kind], job.id::64, call.patience || 0::32, job.object || 0::64,
        byte_size(name)::32>>,
      name,
      message
    ]

  @spec next([Job.id(), ...]) :: binary()
  def next(ids), do: for(id <- ids, into: <<?n>>, do: <<id::64>>)

  @spec cancel(Job.id()) :: binary()
  def cancel(id), do: <<?x, id::64>>

  @spec quit() :: binary()
  def quit, do: <<?q, 0::64>>

  @doc "`functions` are those that the script must have."
  @spec settings({String.t(), binary()}, Generation.sources(), [String.t()], pos_integer()) ::
          iodata()
  def settings({kind, source}, sources, functions, concurrency) do
    settings = %{
      kind: kind,
      source: bytes(source),
      sources:
        Map.new(sources, fn {name, {path, text}} -> {name, {bytes(path), bytes(text)}} end),
      functions: functions,
      concurrency: concurrency,
      socket_dir: bytes(elem(Config.place(), 1) || ""),
      busy_wait: Config.busy_wait()
    }

    {:ok, message, []} = Codec.encode(settings, [], [])
    init(message)
  end

  @spec init(binary()) :: iodata()
  def init(message), do: [<<?i, @set_up::64>>, message]

  @doc "The answer to the settings and `init`."
  @spec set_up(binary()) :: {:ok, Generation.sources()} | {:error, Error.t()}
  def set_up(<<?r, @set_up::64, message::binary>>), do: Codec.decode(message, [])
  def set_up(<<?e, @set_up::64, message::binary>>), do: {:error, raised(message)}

  @doc "A request's id, its reply, and whether the worker can go on."
  @spec reply(binary()) :: {Job.id(), reply(), :sound | :broken}
  def reply(<<?r, id::64, message::binary>>), do: {id, {:result, message}, :sound}
  def reply(<<?y, id::64, message::binary>>), do: {id, {:item, message}, :sound}
  def reply(<<?d, id::64>>), do: {id, :done, :sound}
  def reply(<<?e, id::64, message::binary>>), do: {id, {:error, raised(message)}, :sound}
  def reply(<<?f, id::64, message::binary>>), do: {id, {:error, raised(message)}, :broken}

  def reply(<<?u, id::64, message::binary>>) do
    {:ok, {reason, text}} = Codec.decode(message, [])
    reason = if reason == "timeout", do: :timeout, else: :owner_down
    {id, {:unopened, %Error{reason: reason, message: "cannot open an argument: #{text}"}}, :sound}
  end

  defp raised(message) do
    {:ok, {class, text}} = Codec.decode(message, [])
    %Error{reason: :python, exception: class, message: text}
  end

  defp bytes(binary), do: {:bytes, binary}
end

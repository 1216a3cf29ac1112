defmodule GpuMat.Python.Request do
  @moduledoc false
  # A call, a stream or a new object as the user has asked for it, with its options checked. It may be offered to
  # several pools, and becomes a `GpuMat.Python.Call` in each.

  alias GpuMat.Args.Options
  alias GpuMat.Python.{Errors, Object, Settings}
  alias GpuMat.Runtime.Deadline

  @type kind :: :call | :stream | :object

  @type t :: %__MODULE__{
          pool: term(),
          object: Object.t() | nil,
          owner: pid() | nil,
          kind: kind(),
          function: String.t(),
          args: list(),
          kwargs: %{String.t() => term()},
          metadata: map(),
          timeout: timeout(),
          deadline: Deadline.t(),
          retries: non_neg_integer(),
          alone?: boolean(),
          movable?: boolean(),
          linger?: boolean()
        }

  # `alone?` keeps a call out of other calls' batches once a worker has died of it. The last two are
  # those of a `GpuMat.Python.Call`.
  @enforce_keys [:pool, :kind, :function, :args, :kwargs, :metadata, :timeout, :retries]
  defstruct @enforce_keys ++
              [
                :object,
                :owner,
                deadline: :infinity,
                alone?: false,
                movable?: false,
                linger?: false
              ]

  @spec new!(kind(), term(), term(), term(), keyword()) :: t()
  def new!(:object, %Object{} = object, _function, _args, _opts),
    do: Options.malformed!("a pool", object)

  def new!(kind, %Object{} = object, method, args, opts),
    do: %{new!(kind, object.pool, method, args, opts) | object: object}

  def new!(kind, pool, function, args, opts) when is_list(args) and length(args) >= 0 do
    Options.check!(opts, [
      :timeout,
      :kwargs,
      :metadata | if(kind == :stream, do: [], else: [:retries])
    ])

    metadata = Keyword.get(opts, :metadata, %{})
    is_map(metadata) or Options.malformed!(":metadata to be a map", metadata)

    %__MODULE__{
      pool: pool,
      owner: if(kind == :object, do: self()),
      kind: kind,
      function: Settings.function!(function),
      args: args,
      kwargs: Settings.kwargs!(Keyword.get(opts, :kwargs, [])),
      metadata: metadata,
      timeout: Options.get!(opts, :timeout, Deadline.default_timeout(), :timeout),
      retries: Options.get!(opts, :retries, 0, {:or, :count, [0]})
    }
  end

  def new!(_kind, _pool, _function, args, _opts),
    do: Options.malformed!("a list of arguments", args)

  @doc "Starts the clock, for the call or for a stream's next item."
  @spec start(t()) :: t()
  def start(request), do: %{request | deadline: Deadline.new(request.timeout)}

  @doc "How an error names it, such as `Model.predict`."
  @spec label(t()) :: String.t()
  def label(%{object: %Object{class: class}} = request), do: "#{class}.#{request.function}"
  def label(request), do: "#{Errors.label(request.pool)}.#{request.function}"

  @spec timed_out(t(), Errors.progress() | String.t() | nil) :: {:error, GpuMat.Error.t()}
  def timed_out(request, progress),
    do: {:error, Errors.timed_out(label(request), request.timeout, progress)}
end

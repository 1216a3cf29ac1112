defmodule GpuMat.Python.Settings do
  @moduledoc false
  # A pool's options, checked in the caller and given their defaults.

  alias GpuMat.Args.{Device, Options}
  alias GpuMat.Message.Codec
  alias GpuMat.Runtime.Result

  @type batch :: %{
          size: pos_integer(),
          wait: non_neg_integer(),
          group_by: (list() -> term()) | nil,
          cost: (list() -> non_neg_integer()) | nil,
          budget: pos_integer() | :infinity,
          prepare: (list() -> list() | {list(), term()}) | nil,
          finish: (term(), term() -> term()) | nil
        }

  @typedoc "How many workers to start, and how. This is the part that `reload` can change."
  @type launch :: %{
          source: {:script | :module, String.t()},
          python: [String.t(), ...],
          env: [{String.t(), String.t() | nil}],
          cd: String.t(),
          init: term(),
          start_timeout: timeout(),
          workers: pos_integer(),
          spares: non_neg_integer()
        }

  @type t :: %{
          name: term(),
          launch: launch(),
          start: :sync | :async,
          shutdown: timeout(),
          devices: [GpuMat.device(), ...],
          max_queue: non_neg_integer(),
          max_queue_bytes: non_neg_integer() | :infinity,
          max_objects: pos_integer(),
          concurrency: pos_integer(),
          kill_after: timeout(),
          retire_after: timeout(),
          batch: %{String.t() => batch()}
        }

  @launch_options ~w(script module python env cd init start_timeout workers spares)a
  @pool_options ~w(name start shutdown devices concurrency batch)a ++
                  ~w(max_queue max_queue_bytes max_objects kill_after retire_after)a
  @launch_defaults %{
    python: ["python3"],
    env: [],
    cd: nil,
    init: nil,
    start_timeout: 300_000,
    workers: 1,
    spares: 0
  }
  @most_workers 1_024
  @bytes {:or, {:range, 0..(2 ** 63 - 1)}, [:infinity]}

  @spec new!(keyword()) :: t()
  def new!(opts) do
    Options.check!(opts, @launch_options ++ @pool_options)
    launch = Map.merge(@launch_defaults, changes!(Keyword.take(opts, @launch_options)))
    # A worker that starts later must find the same script, even if the node has changed folder.
    launch = %{launch | cd: launch.cd || File.cwd!()}
    launch[:source] || raise ArgumentError, "a pool needs either :script or :module"
    with {:error, error} <- check_size(launch), do: raise(ArgumentError, error.message)

    %{
      name: opts[:name],
      launch: launch,
      start: Options.get!(opts, :start, :sync, {:in, [:sync, :async]}),
      shutdown: shutdown!(opts),
      devices: devices!(Keyword.get(opts, :devices)),
      max_queue: Options.get!(opts, :max_queue, 1_024, {:or, :count, [0]}),
      max_queue_bytes: Options.get!(opts, :max_queue_bytes, 4 * 1024 ** 3, @bytes),
      max_objects: Options.get!(opts, :max_objects, 16_384, :count),
      concurrency: Options.get!(opts, :concurrency, 1, {:range, 1..16_384}),
      retire_after: Options.get!(opts, :retire_after, 300_000, :timeout),
      kill_after: Options.get!(opts, :kill_after, 5_000, :timeout),
      batch:
        pairs!(Keyword.get(opts, :batch, []), ":batch", &{function!(&1), batch!(&2)}) |> Map.new()
    }
  end

  @spec shutdown!(keyword()) :: timeout()
  def shutdown!(opts), do: Options.get!(opts, :shutdown, 5_000, :timeout)

  @spec check_size(launch()) :: GpuMat.status()
  def check_size(%{workers: workers, spares: spares}) when workers + spares > @most_workers,
    do:
      Result.error(
        :limit,
        "expected at most #{@most_workers} workers and spares, got: #{workers + spares}"
      )

  def check_size(_launch), do: :ok

  @doc "The parts of a `t:launch/0` that these options give."
  @spec changes!(keyword()) :: map()
  def changes!(opts) do
    Options.check!(opts, @launch_options)

    if opts[:script] && opts[:module],
      do: raise(ArgumentError, "give :script or :module, not both")

    opts |> Enum.reverse() |> Map.new(&change!/1)
  end

  defp change!({kind, text}) when kind in [:script, :module],
    do: {:source, {kind, text!(text, inspect(kind))}}

  defp change!({:python, [<<_::binary>> | _] = command}),
    do: {:python, Enum.map(command, &text!(&1, ":python"))}

  defp change!({:python, interpreter}), do: {:python, [text!(interpreter, ":python")]}

  defp change!({:cd, folder}),
    do: {:cd, if(folder, do: Path.expand(text!(folder, ":cd")), else: File.cwd!())}

  defp change!({:init, load}) when is_function(load, 0), do: {:init, load}
  defp change!({:init, term}), do: {:init, tap(term, &Codec.check!/1)}
  defp change!({:workers, count}), do: {:workers, Options.cast!(count, :count, :workers)}
  defp change!({:spares, count}), do: {:spares, Options.cast!(count, {:or, :count, [0]}, :spares)}

  defp change!({:start_timeout, ms}),
    do: {:start_timeout, Options.cast!(ms, :timeout, :start_timeout)}

  defp change!({:env, env}), do: {:env, pairs!(env, ":env", &variable!/2)}

  defp variable!(name, value) do
    name = text!(name, "a name in :env")
    if name =~ "=", do: Options.malformed!("a name in :env to have no =", name)
    {name, if(value in [nil, ""], do: value, else: text!(value, "a value in :env"))}
  end

  @spec function!(term()) :: String.t()
  def function!(name), do: text!(name, "a function's name")

  @doc "The first of a repeated name counts, as in any keyword list."
  @spec kwargs!(term()) :: %{String.t() => term()}
  def kwargs!([]), do: %{}

  def kwargs!(kwargs) do
    pairs = pairs!(kwargs, ":kwargs", &{text!(&1, "a name in :kwargs"), &2})
    :maps.from_list(:lists.reverse(pairs))
  end

  defp text!(atom, what) when is_atom(atom) and atom not in [nil, true, false],
    do: text!(Atom.to_string(atom), what)

  defp text!(text, what) do
    if is_binary(text) and text != "" and text?(text),
      do: text,
      else: Options.malformed!("#{what} to be a string", text)
  end

  defp text?(<<char::utf8, rest::binary>>), do: char != 0 and text?(rest)
  defp text?(rest), do: rest == ""

  defp pairs!(pairs, what, fun) when is_list(pairs) or (is_map(pairs) and not is_struct(pairs)) do
    Enum.map(pairs, fn
      {key, value} -> fun.(key, value)
      _ -> Options.malformed!("#{what} to be a keyword list or a map", pairs)
    end)
  end

  defp pairs!(other, what, _fun),
    do: Options.malformed!("#{what} to be a keyword list or a map", other)

  defp devices!(nil), do: [Device.option!([])]
  defp devices!([_ | _] = devices), do: Enum.map(devices, &Device.option!(device: &1))
  defp devices!(other), do: Options.malformed!(":devices to be a list of devices", other)

  defp batch!(opts) do
    Options.check!(opts, [:size, :wait, :group_by, :cost, :budget, :prepare, :finish])

    if Keyword.has_key?(opts, :budget) != (opts[:cost] != nil),
      do: raise(ArgumentError, "give a batch both :cost and :budget, or neither")

    %{
      size: Options.get!(opts, :size, 32, :count),
      wait: Options.get!(opts, :wait, 0, {:or, :count, [0]}),
      group_by: callback!(opts, :group_by, 1),
      cost: callback!(opts, :cost, 1),
      budget: Options.get!(opts, :budget, :infinity, {:or, :count, [:infinity]}),
      prepare: callback!(opts, :prepare, 1),
      finish: callback!(opts, :finish, 2)
    }
  end

  defp callback!(opts, name, arity) do
    if opts[name] == nil or is_function(opts[name], arity),
      do: opts[name],
      else:
        Options.malformed!(
          "#{inspect(name)} to be a function of #{arity} argument(s)",
          opts[name]
        )
  end
end

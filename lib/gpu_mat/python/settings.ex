defmodule GpuMat.Python.Settings do
  @moduledoc false
  # A pool's options, checked in the caller and given their defaults.

  alias GpuMat.Args.{Device, Options}
  alias GpuMat.Message.Codec

  @type batch :: %{
          size: pos_integer(),
          wait: non_neg_integer(),
          prepare: (list() -> list()) | nil
        }

  @typedoc "How to start a worker. This is the part that `reload` can change."
  @type launch :: %{
          source: {:script | :module, String.t()},
          python: [String.t(), ...],
          env: [{String.t(), String.t() | nil}],
          cd: String.t() | nil,
          init: term(),
          start_timeout: timeout()
        }

  @type t :: %{
          name: term(),
          launch: launch(),
          workers: pos_integer(),
          spares: non_neg_integer(),
          devices: [GpuMat.device(), ...],
          max_queue: non_neg_integer(),
          kill_after: timeout(),
          batch: %{String.t() => batch()}
        }

  @launch_options [:script, :module, :python, :env, :cd, :init, :start_timeout]
  @launch_defaults %{python: ["python3"], env: [], cd: nil, init: nil, start_timeout: 300_000}
  @most_workers 1_024

  @spec new!(keyword()) :: t()
  def new!(opts) do
    Options.check!(
      opts,
      @launch_options ++ ~w(name workers spares devices max_queue kill_after batch)a
    )

    launch = Map.merge(@launch_defaults, changes!(Keyword.take(opts, @launch_options)))
    # A worker that starts later must find the same script, even if the node has changed folder.
    launch = %{launch | cd: launch.cd || File.cwd!()}
    launch[:source] || raise ArgumentError, "a pool needs either :script or :module"
    workers = Options.get!(opts, :workers, 1, :count)
    spares = Options.get!(opts, :spares, 0, {:or, :count, [0]})

    if workers + spares > @most_workers,
      do: Options.malformed!("at most #{@most_workers} workers and spares", workers + spares)

    %{
      name: opts[:name],
      launch: launch,
      workers: workers,
      spares: spares,
      devices: devices!(Keyword.get(opts, :devices)),
      max_queue: Options.get!(opts, :max_queue, 1_024, {:or, :count, [0]}),
      kill_after: Options.get!(opts, :kill_after, 5_000, :timeout),
      batch:
        pairs!(Keyword.get(opts, :batch, []), ":batch", &{function!(&1), batch!(&2)}) |> Map.new()
    }
  end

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
  defp change!({:cd, folder}), do: {:cd, folder && Path.expand(text!(folder, ":cd"))}
  defp change!({:init, term}), do: {:init, tap(term, &Codec.check!/1)}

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

  defp text!(atom, what) when is_atom(atom) and atom not in [nil, true, false],
    do: text!(Atom.to_string(atom), what)

  defp text!(text, what) do
    if is_binary(text) and text != "" and String.valid?(text) and
         not String.contains?(text, <<0>>),
       do: text,
       else: Options.malformed!("#{what} to be a string", text)
  end

  defp pairs!(pairs, what, fun) when is_list(pairs) or is_map(pairs) do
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
    Options.check!(opts, [:size, :wait, :prepare])
    prepare = opts[:prepare]

    unless prepare == nil or is_function(prepare, 1),
      do: Options.malformed!(":prepare to be a function of one argument", prepare)

    size = Options.get!(opts, :size, 32, :count)
    %{size: size, wait: Options.get!(opts, :wait, 0, {:or, :count, [0]}), prepare: prepare}
  end
end

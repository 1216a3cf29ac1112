defmodule GpuMat.Args.Options do
  @moduledoc false
  # Checks options, with errors that say what was expected and what came.

  @type kind ::
          :boolean
          | :count
          | :local_pid
          | :float
          | :number
          | {:range, Range.t()}
          | :timeout
          | {:in, [term()]}
          | {:or, kind(), [term()]}
          | :pid

  @max_count 0xFFFF_FFFF

  @doc "Raises unless every key is known. Repeated keys are allowed; the first counts."
  @spec check!(term(), [atom()]) :: keyword()
  def check!(opts, known) do
    check!(opts, known, opts)
    opts
  end

  defp check!([], _known, _opts), do: :ok

  defp check!([{key, _} | rest], known, opts) when is_atom(key) do
    if key in known,
      do: check!(rest, known, opts),
      else:
        raise(ArgumentError, "unknown option #{inspect(key)}; the options are #{inspect(known)}")
  end

  defp check!(_, _known, opts), do: malformed!("a keyword list of options", opts)

  @spec get!(keyword(), atom(), term(), kind()) :: term()
  def get!(opts, key, default, kind) do
    case List.keyfind(opts, key, 0) do
      nil -> default
      {_, value} -> cast!(value, kind, key)
    end
  end

  @spec cast!(value, kind(), atom()) :: value when value: var
  def cast!(value, kind, name) do
    if valid?(value, kind),
      do: value,
      else: malformed!("#{inspect(name)} to be #{describe(kind)}", value)
  end

  @spec binary!(term()) :: binary()
  def binary!(data) do
    IO.iodata_to_binary(data)
  rescue
    ArgumentError -> malformed!("iodata", data)
  end

  @spec function!(term()) :: :ok
  def function!(fun),
    do: if(is_function(fun, 1), do: :ok, else: malformed!("a function of one argument", fun))

  @spec malformed!(String.t(), term()) :: no_return()
  def malformed!(expected, got) do
    raise ArgumentError,
          "expected #{expected}, got: #{inspect(got, limit: 12, printable_limit: 64)}"
  end

  defp valid?(value, :boolean), do: is_boolean(value)
  defp valid?(value, :count), do: is_integer(value) and value in 1..@max_count
  defp valid?(value, :float), do: is_number(value) and abs(value) <= 3.4e38
  defp valid?(value, :number), do: is_number(value) and abs(value) <= 1.7976931348623157e308
  defp valid?(value, {:range, range}), do: value in range
  defp valid?(value, :pid), do: is_pid(value)
  defp valid?(value, :local_pid), do: is_pid(value) and node(value) == node()

  defp valid?(value, :timeout),
    do: value == :infinity or (is_integer(value) and value in 0..@max_count)

  defp valid?(value, {:in, values}), do: value in values
  defp valid?(value, {:or, kind, values}), do: value in values or valid?(value, kind)

  defp describe(:boolean), do: "true or false"
  defp describe(:count), do: "an integer from 1 to #{@max_count}"
  defp describe(:float), do: "a number that fits 32 bits"
  defp describe(:number), do: "a number"
  defp describe({:range, range}), do: "an integer from #{range.first} to #{range.last}"
  defp describe(:pid), do: "a pid"
  defp describe(:local_pid), do: "a pid on this node"
  defp describe(:timeout), do: "milliseconds (0 to #{@max_count}) or :infinity"
  defp describe({:in, values}), do: Enum.map_join(values, " or ", &inspect/1)
  defp describe({:or, kind, values}), do: "#{describe(kind)} or #{describe({:in, values})}"
end

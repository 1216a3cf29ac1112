defmodule GpuMat.Args.Type do
  @moduledoc false
  # Element types, and the bytes of an element for a number.
  #
  # The types are read at compile time from the native core's table, so that both know the same
  # ones. A type that is not in the table raises; none is treated as some other type.

  import Bitwise
  alias GpuMat.Args.Options

  @table Path.expand("../../../native/core/src/array/dtype_table.rs", __DIR__)
  @external_resource @table

  # A row reads `F16 = (Float, 16, 5, "f", "float16"),`: the name, the kind of number, its bits,
  # its exponent's bits, the kind as Nx names it, and the type as Python names it.
  @row ~S/^\s*(\w+) = \((\w+), (\d+), (\d+), "(\w+)", "\w+"\),$/

  rows =
    for line <- @table |> File.read!() |> String.split(["\r\n", "\n"]), line =~ ~r/^\s*\w+ = / do
      case Regex.run(Regex.compile!(@row), line, capture: :all_but_first) do
        [name, number, bits, exponent_bits, kind] ->
          format =
            case number do
              "Unsigned" -> :unsigned
              "Signed" -> :signed
              "Float" -> {:float, String.to_integer(exponent_bits)}
              "FiniteFloat" -> {:finite_float, String.to_integer(exponent_bits)}
              "Complex" -> {:complex, {:f, div(String.to_integer(bits), 2)}}
              "Bool" -> :bool
            end

          {{String.to_atom(kind), String.to_integer(bits)}, :"#{String.downcase(name)}", format}

        nil ->
          raise "cannot read this row of #{@table}: #{line}"
      end
    end

  if rows == [], do: raise("#{@table} has no rows")

  @types Enum.map(rows, &elem(&1, 0))
  @expected "a type (#{Enum.map_join(rows, ", ", &inspect(elem(&1, 1)))}) or its tuple, like {:u, 8}"

  @spec all() :: [GpuMat.type()]
  def all, do: @types

  @doc "The tuple for a type that is given as a tuple or by its short name."
  @spec normalize!(term()) :: GpuMat.type()
  for {type, name, _format} <- rows do
    def normalize!(type) when type in [unquote(type), unquote(name)], do: unquote(type)
  end

  def normalize!(other), do: Options.malformed!(@expected, other)

  @doc "The short name, such as `:u8`."
  @spec name(GpuMat.type()) :: atom()
  for {type, name, _format} <- rows, do: def(name(unquote(type)), do: unquote(name))

  @doc "The bytes of one element."
  @spec size(GpuMat.type()) :: pos_integer()
  def size({_kind, bits} = type) when type in @types, do: div(bits, 8)

  for {type, _name, format} <- rows, do: defp(format(unquote(type)), do: unquote(format))

  @doc "One element's bytes. A float is rounded to the nearest; an integer must fit."
  @spec encode!(term(), GpuMat.type()) :: binary()
  def encode!(value, {:f, 32}) when is_float(value) and abs(value) <= 3.4e38,
    do: <<value::float-32-native>>

  def encode!(value, type) do
    {_kind, bits} = type = normalize!(type)

    case format(type) do
      :unsigned -> encode_integer!(value, type, 0, 2 ** bits - 1)
      :signed -> encode_integer!(value, type, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
      {:float, exponent_bits} -> encode_float!(value, bits, exponent_bits, :infinity)
      {:finite_float, exponent_bits} -> encode_float!(value, bits, exponent_bits, :saturate)
      {:complex, part} -> for number <- parts(value), into: <<>>, do: encode!(number, part)
      :bool -> encode_bool!(value)
    end
  end

  defp parts({real, imaginary}), do: [real, imaginary]
  defp parts(%{__struct__: Complex, re: real, im: imaginary}), do: [real, imaginary]
  defp parts(real), do: [real, 0]

  defp encode_bool!(value) when value in [true, 1], do: <<1>>
  defp encode_bool!(value) when value in [false, 0], do: <<0>>
  defp encode_bool!(other), do: Options.malformed!("true, false, 1 or 0 for {:bool, 8}", other)

  defp encode_integer!(value, {_kind, bits} = type, low, high) do
    if is_number(value) and value == trunc(value) and value >= low and value <= high,
      do: <<trunc(value)::size(bits)-native>>,
      else:
        Options.malformed!("a whole number from #{low} to #{high} for #{inspect(type)}", value)
  end

  defp encode_float!(value, bits, exponent_bits, overflow) do
    fraction_bits = bits - 1 - exponent_bits
    {infinity, all_ones} = {((1 <<< exponent_bits) - 1) <<< fraction_bits, (1 <<< (bits - 1)) - 1}

    {top, nan} =
      if overflow == :saturate,
        do: {all_ones - 1, all_ones},
        else: {infinity, infinity ||| 1 <<< (fraction_bits - 1)}

    {sign, magnitude} =
      case value do
        :infinity ->
          {0, top}

        :neg_infinity ->
          {1, top}

        :nan ->
          {0, nan}

        _ when is_number(value) and abs(value) <= 1.7976931348623157e308 ->
          <<sign::1, exponent::11, fraction::52>> = <<value::float-64>>
          {sign, min(narrow(exponent, fraction, exponent_bits, fraction_bits), top)}

        _ ->
          Options.malformed!("a number, :nan, :infinity or :neg_infinity", value)
      end

    <<sign <<< (bits - 1) ||| magnitude::size(bits)-native>>
  end

  # Rounds a double's magnitude to a narrower float, with ties to even. The VM cannot do this: it
  # has no bf16, and it rounds twice on the way to f16.
  defp narrow(exponent, fraction, exponent_bits, fraction_bits) do
    significand = if exponent == 0, do: fraction, else: fraction ||| 1 <<< 52
    rebased = max(exponent, 1) - 1023 + (1 <<< (exponent_bits - 1)) - 1
    shift = 52 - fraction_bits + max(1 - rebased, 0)
    kept = significand >>> shift
    twice_rest = 2 * (significand - (kept <<< shift))
    up? = twice_rest > 1 <<< shift or (twice_rest == 1 <<< shift and (kept &&& 1) == 1)
    (max(rebased - 1, 0) <<< fraction_bits) + kept + if(up?, do: 1, else: 0)
  end
end

defmodule GpuMat.Args.Type do
  @moduledoc false
  # Element types, and numbers as their bytes.

  import Bitwise
  alias GpuMat.Args.Options

  @types for(kind <- [:u, :s], bits <- [8, 16, 32, 64], do: {kind, bits}) ++
           [f: 16, f: 32, f: 64, bf: 16]

  @spec normalize!(term()) :: GpuMat.type()
  for {kind, bits} = type <- @types do
    def normalize!(type) when type in [unquote(type), unquote(:"#{kind}#{bits}")],
      do: unquote(type)
  end

  def normalize!(other) do
    Options.malformed!(
      "a type: {:u | :s, 8 | 16 | 32 | 64}, {:f, 16 | 32 | 64}, {:bf, 16} or a name like :u8",
      other
    )
  end

  @spec size(GpuMat.type()) :: pos_integer()
  def size({_kind, bits}), do: div(bits, 8)

  @doc "One element's bytes. A float is rounded to the nearest; an integer must fit."
  @spec encode!(term(), GpuMat.type()) :: binary()
  def encode!(value, {kind, bits} = type) when kind in [:u, :s] do
    {low, high} =
      if kind == :u, do: {0, 2 ** bits - 1}, else: {-(2 ** (bits - 1)), 2 ** (bits - 1) - 1}

    if is_number(value) and value == trunc(value) and value >= low and value <= high,
      do: <<trunc(value)::size(bits)-native>>,
      else:
        Options.malformed!("a whole number from #{low} to #{high} for #{inspect(type)}", value)
  end

  def encode!(value, {_kind, bits} = type) do
    exponent_bits = exponent_bits(type)
    fraction_bits = bits - 1 - exponent_bits
    infinity = ((1 <<< exponent_bits) - 1) <<< fraction_bits

    {sign, magnitude} =
      case value do
        :infinity ->
          {0, infinity}

        :neg_infinity ->
          {1, infinity}

        :nan ->
          {0, infinity ||| 1 <<< (fraction_bits - 1)}

        _ when is_number(value) and abs(value) <= 1.7976931348623157e308 ->
          <<sign::1, exponent::11, fraction::52>> = <<value::float-64>>
          {sign, min(narrow(exponent, fraction, exponent_bits, fraction_bits), infinity)}

        _ ->
          Options.malformed!("a number, :nan, :infinity or :neg_infinity", value)
      end

    <<sign <<< (bits - 1) ||| magnitude::size(bits)-native>>
  end

  @doc "The inverse of `encode!/2`, for any number of elements."
  @spec decode(binary(), GpuMat.type()) :: [number() | :nan | :infinity | :neg_infinity]
  def decode(bytes, {:u, bits}), do: for(<<value::size(bits)-native <- bytes>>, do: value)
  def decode(bytes, {:s, bits}), do: for(<<value::signed-size(bits)-native <- bytes>>, do: value)

  def decode(bytes, {:bf, 16}),
    do: for(<<word::16-native <- bytes>>, do: float(<<word::16, 0::16>>, {:f, 32}))

  def decode(bytes, {:f, bits} = type),
    do: for(<<word::size(bits)-native <- bytes>>, do: float(<<word::size(bits)>>, type))

  defp float(big_endian, {:f, bits} = type) do
    exponent_bits = exponent_bits(type)
    fraction_bits = bits - 1 - exponent_bits

    case big_endian do
      <<value::float-size(bits)>> -> value
      <<0::1, _::size(exponent_bits), 0::size(fraction_bits)>> -> :infinity
      <<1::1, _::size(exponent_bits), 0::size(fraction_bits)>> -> :neg_infinity
      _ -> :nan
    end
  end

  defp exponent_bits({:f, 16}), do: 5
  defp exponent_bits({:f, 64}), do: 11
  defp exponent_bits(_f32_or_bf16), do: 8

  # Rounds a double once, ties to even. The VM has no bf16, and rounds to f16 by way of f32.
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

defmodule GpuMat.Runtime.Deadline do
  @moduledoc false
  # Turns a timeout into a point in time, so that the several waits of one call share it.

  @type t :: integer() | :infinity

  @least 100
  # The most that a `receive` can wait.
  @longest 0xFFFF_FFFF

  @doc "The milliseconds that a call waits for another process, unless it is given a `:timeout`."
  @spec default_timeout() :: pos_integer()
  def default_timeout, do: 5_000

  @spec new(timeout()) :: t()
  def new(:infinity), do: :infinity
  def new(timeout), do: System.monotonic_time(:millisecond) + timeout

  @spec left(t()) :: timeout()
  def left(:infinity), do: :infinity
  def left(deadline), do: min(max(deadline - System.monotonic_time(:millisecond), 0), @longest)

  @doc "The deadline, or #{@least} ms from now if that is later: time for a healthy peer to answer."
  @spec at_least(t()) :: t()
  def at_least(:infinity), do: :infinity
  def at_least(deadline), do: max(deadline, new(@least))

  @doc "The time left until `at_least/1`."
  @spec left_at_least(t()) :: timeout()
  def left_at_least(deadline), do: max(left(deadline), @least)

  @doc "The time left, in the form that the NIF takes: nil means no limit."
  @spec ms(t()) :: non_neg_integer() | nil
  def ms(:infinity), do: nil
  def ms(deadline), do: left(deadline)
end

defmodule GpuMat.Runtime.Result do
  @moduledoc false
  # Makes and unwraps `{:ok, value}` and `{:error, %GpuMat.Error{}}`.

  alias GpuMat.Error

  @type t(value) :: {:ok, value} | {:error, Error.t()}

  @spec error(atom(), String.t()) :: {:error, Error.t()}
  def error(reason, message), do: {:error, %Error{reason: reason, message: message}}

  @spec done(t(nil)) :: GpuMat.status()
  def done({:ok, nil}), do: :ok
  def done({:error, _} = error), do: error

  @spec unwrap!(:ok | {:ok, term(), term()} | t(term())) :: term()
  def unwrap!(:ok), do: :ok
  def unwrap!({:ok, value}), do: value
  def unwrap!({:ok, mat, meta}), do: {mat, meta}
  def unwrap!({:error, error}), do: raise(error)

  @doc "Maps with a function that gives `{:ok, value}`, and stops at anything else."
  @spec map([item], (item -> {:ok, value} | error)) :: {:ok, [value]} | error
        when item: var, value: var, error: var
  def map(items, fun), do: map(items, fun, [])

  defp map([], _fun, done), do: {:ok, :lists.reverse(done)}

  defp map([item | items], fun, done),
    do: with({:ok, value} <- fun.(item), do: map(items, fun, [value | done]))
end

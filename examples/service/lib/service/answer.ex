defmodule Service.Answer do
  @moduledoc "The status and body for an upload. It knows nothing of the HTTP server."
  require Logger
  alias GpuMat.{Error, Image}
  alias Service.Model

  @type t :: {status :: pos_integer(), body :: map()}

  @passing [:limit, :out_of_memory, :overloaded, :timeout, :unreachable, :worker_down]

  @doc "Classifies a picture. Its content decides its format, whatever the client calls it."
  @spec classify(binary()) :: t()
  def classify(""), do: {400, %{error: "the body is empty; send the picture's bytes"}}

  def classify(file) do
    # Reading the header first keeps other files out of the queue, and tells 415 from 400.
    with {:header, {:ok, _info}} <- {:header, Image.info(file)},
         {:ready, true} <- {:ready, Model.ready?()},
         {:ok, labels} <- Model.top_five(file) do
      {200, %{labels: labels}}
    else
      {:header, {:error, %Error{reason: :limit} = error}} -> refusal(413, error)
      {:header, {:error, error}} -> refusal(415, error)
      {:ready, false} -> {503, %{error: "the model is not loaded"}}
      {:error, error} -> failure(error)
    end
  end

  @doc """
  The answer for a failed call. Only a fault in the client's own file is explained to it, since other
  messages can hold paths and tracebacks.
  """
  @spec failure(Error.t()) :: t()
  def failure(%Error{reason: :invalid_image} = error), do: refusal(400, error)

  # A limit with a row is about that file. Any other is the node's.
  def failure(%Error{reason: :limit, row: row} = error) when row != nil, do: refusal(413, error)

  def failure(%Error{reason: reason}) when reason in @passing,
    do: {503, %{error: "try again later (#{reason})"}}

  def failure(%Error{} = error) do
    Logger.error("Could not classify a picture: #{error.message}")
    {500, %{error: "the model has failed"}}
  end

  defp refusal(status, error),
    do: {status, %{error: String.replace_prefix(error.message, "row #{error.row}: ", "")}}
end

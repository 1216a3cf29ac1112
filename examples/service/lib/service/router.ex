defmodule Service.Router do
  @moduledoc "The routes."
  use Plug.Router
  alias Service.{Answer, Drain, Metrics}

  @max_bytes 8_000_000
  @read_timeout 10_000

  plug(Plug.Telemetry, event_prefix: [:service, :http])
  plug(:match)
  plug(:dispatch)

  post "/classify" do
    case read_body(conn, length: @max_bytes, read_length: @max_bytes, read_timeout: @read_timeout) do
      {:ok, file, conn} ->
        json(conn, Answer.classify(file))

      {:more, _part, conn} ->
        json(conn, {413, %{error: "the body is over #{@max_bytes} bytes"}})

      {:error, _reason} ->
        json(conn, {400, %{error: "the body could not be read"}})
    end
  end

  get "/ready" do
    ready? = Service.ready?()
    json(conn, {if(ready?, do: 200, else: 503), %{ready: ready?}})
  end

  get "/live" do
    json(conn, {200, %{live: true}})
  end

  get "/metrics" do
    reply(conn, 200, "text/plain", Metrics.scrape())
  end

  match _ do
    json(conn, {404, %{error: "there is no such route"}})
  end

  @doc "The ms that the server waits for a body, or for each chunk of one."
  @spec read_timeout() :: pos_integer()
  def read_timeout, do: @read_timeout

  defp json(conn, {status, body}), do: reply(conn, status, "application/json", JSON.encode!(body))

  defp reply(conn, status, type, body) do
    retry = if status == 503, do: [{"retry-after", "1"}], else: []
    # A client that kept its connection could send a request just as the server closes it.
    close = if Drain.draining?(), do: [{"connection", "close"}], else: []

    conn
    |> put_resp_content_type(type)
    |> merge_resp_headers(retry ++ close)
    |> send_resp(status, body)
  end
end

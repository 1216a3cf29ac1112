defmodule Mix.Tasks.GpuMat.Doctor do
  @shortdoc "Checks that GpuMat works on this machine"
  @moduledoc """
  Runs `GpuMat.doctor/2` with your configuration, but without starting your application. It exits
  with status 1 if a check fails.

      mix gpu_mat.doctor
      mix gpu_mat.doctor app@127.0.0.1 [--cookie COOKIE]
      mix gpu_mat.doctor --python .venv/bin/python
      mix gpu_mat.doctor --python "uv run python"

  Given a node, it joins as a hidden node that opens no port.

  `--python` checks that interpreter, and a hand-off to its PyTorch. Unless the command names a file,
  it is split at the spaces outside quotes. No shell runs it.
  """

  use Mix.Task

  @requirements ["app.config"]

  @impl true
  @spec run([String.t()]) :: :ok
  def run(args) do
    {opts, names, invalid} = OptionParser.parse(args, strict: [cookie: :string, python: :string])
    python = opts[:python] && command(opts[:python])

    node =
      case {names, opts[:cookie], invalid} do
        {[], nil, []} -> nil
        {[name], cookie, []} -> reach(name, cookie)
        _ -> usage()
      end

    with {:error, _} <- GpuMat.doctor(node, python: python),
         do: Mix.raise("A check has failed; see FAIL above.")
  end

  defp command(text) do
    words = if File.regular?(text), do: [text], else: split(text)
    if words == [], do: usage(), else: words
  end

  defp split(text) do
    OptionParser.split(text)
  rescue
    # A quote is not closed.
    RuntimeError -> usage()
  end

  defp reach(name, cookie) do
    host = with [_name, host] <- String.split(name, "@"), do: host, else: (_ -> usage())

    unless Node.alive?() do
      {domain, here} =
        if host =~ ".", do: {:longnames, "127.0.0.1"}, else: {:shortnames, "localhost"}

      options = %{name_domain: domain, dist_listen: false, hidden: true}
      {:ok, _} = :net_kernel.start(:"gpu_mat_doctor_#{System.pid()}@#{here}", options)
    end

    node = String.to_atom(name)
    if cookie, do: Node.set_cookie(node, String.to_atom(cookie))
    node
  end

  @spec usage() :: no_return()
  defp usage,
    do: Mix.raise("Usage: mix gpu_mat.doctor [NAME@HOST [--cookie COOKIE]] [--python COMMAND]")
end

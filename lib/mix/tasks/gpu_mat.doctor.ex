defmodule Mix.Tasks.GpuMat.Doctor do
  @shortdoc "Checks that GpuMat works on this machine"
  @moduledoc """
  Runs `GpuMat.doctor/1` with your configuration, but without starting your application. It exits
  with status 1 if a check fails.

      mix gpu_mat.doctor
      mix gpu_mat.doctor app@127.0.0.1 [--cookie COOKIE]

  Given a node, it joins as a hidden node that opens no port.
  """

  use Mix.Task

  @requirements ["app.config"]

  @impl true
  @spec run([String.t()]) :: :ok
  def run(args) do
    node =
      case OptionParser.parse(args, strict: [cookie: :string]) do
        {[], [], []} -> nil
        {opts, [name], []} -> reach(name, opts[:cookie])
        _ -> usage()
      end

    with {:error, _} <- GpuMat.doctor(node), do: Mix.raise("A check has failed; see FAIL above.")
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
  defp usage, do: Mix.raise("Usage: mix gpu_mat.doctor [NAME@HOST [--cookie COOKIE]]")
end

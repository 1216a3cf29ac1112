defmodule Preview do
  @moduledoc false
  # The part of video.exs that runs on another node, which stands in for your own cluster.
  alias GpuMat.{Channel, Image, JPEG}

  @loopback {127, 0, 0, 1}

  @doc "Starts that node, which ends with this one, and gives its OS pid."
  @spec start(atom(), Path.t()) :: String.t()
  def start(channel, path) do
    # This starts epmd too.
    {:ok, peer, node} =
      :peer.start(%{
        name: ~c"preview_#{System.pid()}",
        host: :inet.ntoa(@loopback),
        longnames: true,
        connection: :standard_io,
        wait_boot: 60_000,
        args: [~c"-kernel", ~c"inet_dist_use_interface", ~c"#{inspect(@loopback)}"],
        env: [{~c"ERL_EPMD_ADDRESS", :inet.ntoa(@loopback)}]
      })

    Application.put_env(:kernel, :inet_dist_use_interface, @loopback)
    {:ok, _} = :net_kernel.start([:"video_#{System.pid()}@127.0.0.1", :longnames])
    :peer.call(peer, :code, :add_paths, [:code.get_path()], :infinity)
    {:ok, _} = :erpc.call(node, Application, :ensure_all_started, [:gpu_mat])
    :erpc.call(node, Code, :require_file, [__ENV__.file])
    :erpc.cast(node, __MODULE__, :run, [{channel, node()}, path])
    :erpc.call(node, System, :pid, [])
  end

  @doc "Saves the newest frame with its boxes, again and again."
  @spec run(GenServer.server(), Path.t()) :: :ok
  def run(channel, path) do
    Enum.each(Channel.stream(channel, mode: :latest), fn {frame, boxes} ->
      picture = GpuMat.clone!(GpuMat.slice(frame, [0]))
      Image.draw_boxes!(picture, boxes, color: {255, 0, 255}, thickness: 4)
      # Renaming keeps a viewer from reading half a file.
      File.write!(path <> ".part", JPEG.encode!(picture))
      File.rename!(path <> ".part", path)
      GpuMat.release!(picture)
    end)
  end
end

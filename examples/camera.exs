# A camera on this node feeds a detector and a slow preview on two others, without a copy.
#
#     mix run examples/camera.exs
#
# The detector takes every frame. The preview takes the newest whenever it is ready, and holds
# up neither of the others. `LocalNode` is not public: it stands in for your own cluster.
alias GpuMat.Channel
alias GpuMat.Runtime.LocalNode

{:module, _, code, _} =
  defmodule Consumer do
    @doc "Finds the bright square in each frame, until the channel stops."
    @spec run(GenServer.server(), :every | :latest, non_neg_integer()) :: String.t()
    def run(camera, mode, pause) do
      results =
        for {frame, %{x: x}} <- Channel.stream(camera, mode: mode) do
          # Only one row's red channel leaves the device.
          row = frame |> GpuMat.slice([540, 0..-1//1, 0]) |> GpuMat.download!()
          Process.sleep(pause)
          {frame.frame.skipped, :binary.match(row, <<255>>) == {x, 1}}
        end

      {skipped, right} = Enum.unzip(results)
      "#{length(results)} frames, #{Enum.sum(skipped)} skipped, #{Enum.count(right, & &1)} right"
    end
  end

channel = {Channel, name: Camera, type: :u8, shape: {1080, 1920, 3}, capacity: 4}
{:ok, supervisor} = Supervisor.start_link([channel], strategy: :one_for_one)

consumers =
  for {name, mode, pause} <- [{:detector, :every, 0}, {:preview, :latest, 50}] do
    %{node: node} = LocalNode.start!()
    {:module, _} = :erpc.call(node, :code, :load_binary, [Consumer, ~c"camera.exs", code])
    {name, :erpc.send_request(node, Consumer, :run, [{Camera, node()}, mode, pause])}
  end

Stream.interval(10) |> Enum.find(fn _ -> Channel.info!(Camera).subscribers == 2 end)

for x <- 0..1785//15 do
  frame = Channel.loan!(Camera)
  GpuMat.fill!(frame, 16)
  GpuMat.fill!(GpuMat.slice(frame, [490..589, x..(x + 99)]), 255)
  Channel.publish!(Camera, frame, %{x: x})
  Process.sleep(4)
end

Supervisor.stop(supervisor)
for {name, request} <- consumers, do: IO.puts("#{name}: #{:erpc.receive_response(request)}")

defmodule Video.Preview do
  @moduledoc false
  # The part of video.exs that runs on another node.
  alias GpuMat.{Channel, Image, JPEG}

  @doc "Saves the newest frame, again and again, until the channel stops. Returns how many it saved."
  @spec run(GenServer.server(), Path.t()) :: non_neg_integer()
  def run(channel, path) do
    channel |> Channel.stream(mode: :latest) |> Enum.count(&save(&1, path))
  end

  defp save({frame, %{yuv: yuv, boxes: boxes}}, path) do
    picture = Image.from_yuv!(frame, yuv)
    Image.draw_boxes!(picture, boxes, color: {255, 0, 255}, thickness: 4)
    # Renaming keeps a viewer from reading half a file.
    File.write!(path <> ".part", JPEG.encode!(picture))
    File.rename!(path <> ".part", path)
    GpuMat.release!(picture)
  end
end

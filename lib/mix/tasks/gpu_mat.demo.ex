defmodule Mix.Tasks.GpuMat.Demo do
  @shortdoc "Shares a picture with a second node"
  @moduledoc """
  Starts a second node and shares a picture with it, without a copy.

      mix gpu_mat.demo [picture.jpg]

  With no file it uses a generated 1080p frame. It runs on the default device (see `GpuMat`), so
  without a GPU it uses host shared memory.
  """

  use Mix.Task
  alias GpuMat.Cluster
  alias GpuMat.Runtime.LocalNode

  @requirements ["app.config"]
  @rounds 200

  @impl true
  @spec run([String.t()]) :: :ok
  def run(args) do
    {:ok, _} = Application.ensure_all_started(:gpu_mat)
    {name, shape, pixels} = picture(args)
    mat = GpuMat.upload!(pixels, :u8, shape)
    peer = LocalNode.start!()

    try do
      say("Device", describe(mat.device))

      say(
        "Picture",
        "#{name}, #{Enum.join(Tuple.to_list(shape), " x ")}, #{byte_size(pixels)} bytes"
      )

      say("Node A", "#{node()}, OS pid #{System.pid()}")
      say("Node B", "#{peer.node}, OS pid #{peer.os_pid}")
      b = Node.spawn_link(peer.node, __MODULE__, :serve, [self()])
      show_handle(mat, b, :erlang.crc32(pixels))
      if mat.device != :host, do: show_bare_pointer(mat, b, :erlang.crc32(pixels))
      show_write(mat, b)
      show_times(mat, b, pixels)
      Process.unlink(b)
    after
      LocalNode.stop(peer)
      GpuMat.release(mat)
    end

    :ok
  rescue
    error in GpuMat.Error -> Mix.raise(error.message)
  end

  defp picture([]) do
    rows =
      for y <- 0..1079, do: for(x <- 0..1919, into: <<>>, do: <<div(x, 8), div(y, 5), x + y>>)

    {"a generated frame", {1080, 1920, 3}, IO.iodata_to_binary(rows)}
  end

  defp picture([path]) do
    with {:ok, jpeg} <- File.read(path),
         {:ok, mat} <- GpuMat.JPEG.decode(jpeg, device: :host) do
      {Path.basename(path), mat.shape, GpuMat.download!(mat)}
    else
      {:error, %{message: message}} -> Mix.raise("#{path}: #{message}")
      {:error, reason} -> Mix.raise("#{path}: #{:file.format_error(reason)}")
    end
  end

  defp picture(_args), do: Mix.raise("Usage: mix gpu_mat.demo [picture.jpg]")

  defp describe(:host), do: "host shared memory (no GPU is in use)"

  defp describe(device),
    do: "#{inspect(device)}, #{Enum.find(GpuMat.devices(), &(&1.device == device)).name}"

  defp show_handle(mat, b, checksum) do
    handle = GpuMat.share!(mat)
    say("Handle", "#{inspect(handle)}, #{byte_size(GpuMat.Handle.to_binary(handle))} bytes")
    say("Checksum A", hex(:erlang.crc32(GpuMat.download!(mat))))
    {origin, seen} = ask(b, {:checksum, handle})
    say("Checksum B", "#{hex(same!(seen, checksum))} (origin: #{inspect(origin)})")
  end

  defp show_bare_pointer(mat, b, checksum) do
    GpuMat.with_pointer!(mat, :cuda_ipc, fn bytes ->
      say(":cuda_ipc", inspect(bytes, limit: :infinity))
      {origin, seen} = ask(b, {:checksum, bytes, mat.shape, mat.device})
      say("Checksum B", "#{hex(same!(seen, checksum))} (origin: #{inspect(origin)})")
    end)
  end

  defp show_write(mat, b) do
    corner = fn -> mat |> GpuMat.slice([0, 0]) |> GpuMat.download!() |> :binary.bin_to_list() end
    before = corner.()
    inverse = Enum.map(before, &(255 - &1))
    :ok = ask(b, {:write, GpuMat.share!(mat, access: :write), inverse})
    now = inspect(same!(corner.(), inverse), charlists: :as_lists)

    say(
      "Write by B",
      "A's first pixel was #{inspect(before, charlists: :as_lists)} and is now #{now}"
    )
  end

  defp show_times(mat, b, pixels) do
    shared = median(fn -> with :ok <- Cluster.send!(b, mat), do: answer(b) end)
    copied = median(fn -> ask(b, {:bytes, pixels}) end)

    say(
      "Hand-off",
      "#{shared} µs to share, send, open, release and acknowledge (median of #{@rounds})"
    )

    say("As bytes", "#{copied} µs to send the picture as a binary and acknowledge")
  end

  defp median(fun) do
    times = for _ <- 1..@rounds, do: elem(:timer.tc(fun), 0)
    times |> Enum.sort() |> Enum.at(div(@rounds, 2))
  end

  defp ask(b, request) do
    send(b, request)
    answer(b)
  end

  defp answer(b), do: receive(do: ({^b, answer} -> answer))

  defp same!(value, value), do: value

  defp same!(got, expected),
    do: Mix.raise("The nodes disagree: #{inspect(got)} is not #{inspect(expected)}")

  defp hex(checksum), do: "crc32 " <> Base.encode16(<<checksum::32>>, case: :lower)
  defp say(label, text), do: Mix.shell().info(String.pad_trailing(label, 12) <> text)

  @doc false
  @spec serve(pid()) :: no_return()
  def serve(a) do
    receive(do: (request -> send(a, {self(), on_b(request)})))
    serve(a)
  end

  defp on_b({:checksum, handle}), do: GpuMat.with_open!(handle, [copy: :never], &checksum/1)

  defp on_b({:checksum, bytes, shape, device}) do
    mat = GpuMat.from_pointer!(bytes, :u8, shape, device: device)
    tap(checksum(mat), fn _ -> GpuMat.release(mat) end)
  end

  defp on_b({:write, handle, pixel}),
    do: GpuMat.with_open!(handle, &GpuMat.write!(GpuMat.slice(&1, [0, 0]), pixel))

  defp on_b({:gpu_mat, handle, _meta}), do: GpuMat.with_open!(handle, [copy: :never], & &1.shape)
  defp on_b({:bytes, pixels}), do: byte_size(pixels)

  defp checksum(mat), do: {mat.origin, :erlang.crc32(GpuMat.download!(mat))}
end

defmodule GpuMat.JPEG.LoadTest do
  use GpuMat.Test.Case
  alias GpuMat.JPEG

  defp noisy(side) do
    mat = GpuMat.upload!(noise(side * side * 3), :u8, {side, side, 3}, device: :host)
    tap(JPEG.encode!(mat), fn _ -> GpuMat.release!(mat) end)
  end

  test "five thousand processes each decode a picture" do
    jpeg = noisy(16)
    decode = fn _ -> GpuMat.release(JPEG.decode!(jpeg)) end
    results = Task.async_stream(1..5000, decode, max_concurrency: 5000, timeout: 50_000)
    assert Enum.uniq(results) == [ok: :ok]
  end

  test "a full queue refuses more, holds no buffers, and drops the pictures of dead callers" do
    {jpeg, small, test} = {noisy(1024), noisy(8), self()}
    {batch, before} = {List.duplicate(jpeg, 512), JPEG.stats().cpu}
    decode = fn -> send(test, hd(JPEG.decode_batch(batch, backend: :cpu, mode: :gray))) end
    callers = for _ <- 1..129, do: spawn_monitor(decode)

    assert_receive {:error, %{reason: :limit, message: message}}
    assert message =~ "queue is full" and message =~ "65536"
    # Up to 16 pictures are under way.
    assert stat(:live_bytes) <= (JPEG.stats().cpu - before + 32) * 2 * 1024 * 1024

    for {pid, _} <- callers, do: Process.exit(pid, :kill)
    for {_, ref} <- callers, do: assert_receive({:DOWN, ^ref, _, _, _})
    at_death = JPEG.stats().cpu
    eventually(fn -> match?({:ok, _}, JPEG.decode(small, backend: :cpu)) end)
    assert JPEG.stats().cpu - at_death <= 17
  end

  test "short files that declare large pictures are refused before anything is allocated" do
    [head, <<start::binary-3, _size::32, tail::binary>>] =
      :binary.split(noisy(16), <<0xFF, 0xC0>>)

    bomb = <<head::binary, 0xFF, 0xC0, start::binary, 5000::16, 5000::16, tail::binary>>
    GpuMat.trim()

    for result <- JPEG.decode_batch(List.duplicate(bomb, 20)),
        do: assert(reason(result) == :invalid_image)

    assert %{live_bytes: 0, cached_bytes: 0} = GpuMat.stats()
  end

  @tag needs(:nvjpeg)
  @tag :alone
  test "each back end comes back after the GPU was too full to start it", %{device: device} do
    jpeg = noisy(512)

    backends =
      Enum.filter([:hardware, :cuda], &match?({:ok, _}, JPEG.decode(jpeg, backend: &1)))

    run(Peer.start(), fn ->
      Application.ensure_all_started(:ex_unit)
      mat = JPEG.decode!(jpeg, backend: :cpu)
      free = fn -> Enum.find(GpuMat.devices(), &(&1.device == device)).free_bytes end

      fill = fn bytes ->
        Stream.repeatedly(fn -> GpuMat.new(:u8, {bytes}) end)
        |> Enum.take_while(&match?({:ok, _}, &1))
      end

      attempt = fn ->
        JPEG.encode(mat)

        for backend <- backends do
          with {:ok, picture} <- JPEG.decode(jpeg, backend: backend), do: GpuMat.release(picture)
        end
      end

      spare = for _ <- 1..8, do: GpuMat.new!(:u8, {16 * 1024 * 1024})
      hogs = Enum.flat_map([32, 28, 24, 21], &fill.(2 ** &1))

      ExUnit.CaptureLog.capture_log(fn ->
        assert Enum.all?(attempt.(), &match?({:error, _}, &1))
        left = free.()
        for _ <- 1..2, do: attempt.()
        assert free.() >= left

        # Each step lets it get a little further.
        for block <- spare do
          GpuMat.release!(block)
          GpuMat.trim()
          attempt.()
        end
      end)

      for {:ok, hog} <- hogs, do: GpuMat.release!(hog)
      GpuMat.trim()
      assert Enum.uniq(attempt.()) == [:ok]
      assert {:ok, _} = JPEG.decode(jpeg)
      assert JPEG.stats().cpu == 1
      # The CPU's encoder writes other bytes than nvJPEG's.
      assert JPEG.encode!(mat) != JPEG.encode!(GpuMat.clone!(mat, device: :host))
    end)
  end
end

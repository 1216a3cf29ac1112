defmodule GpuMat.Sharing.ShareTest do
  # Each promise is the same whether the holder is the owner's own node or another.
  use GpuMat.Test.Case, peer: true

  defp at(%{where: :own_node}, fun), do: fun.()
  defp at(%{b: b}, fun), do: run(b, fun)

  for where <- [:own_node, :other_node] do
    describe "opened on #{where}," do
      @describetag where: where

      test "a handle shows the same memory", %{device: device} = context do
        {mat, bytes} = noise_mat({64, 64})
        handle = GpuMat.share!(mat)
        assert %GpuMat.Handle{type: {:u, 8}, shape: {64, 64}} = handle

        assert at(context, fn ->
                 GpuMat.with_open!(
                   handle,
                   &{&1.origin, &1.access, &1.device, GpuMat.download!(&1)}
                 )
               end) ==
                 {:shared, :read, device, bytes}

        handle = GpuMat.share!(mat, access: :write)
        at(context, fn -> keep(:mat, GpuMat.open!(handle)) end)
        at(context, fn -> GpuMat.fill!(kept(:mat), 7) end)
        assert GpuMat.download!(mat) == :binary.copy(<<7>>, 4096)
        GpuMat.fill!(mat, 8)
        assert at(context, fn -> GpuMat.download!(kept(:mat)) end) == :binary.copy(<<8>>, 4096)
      end

      test "a pitched picture keeps its last row", context do
        {mat, bytes} = noise_mat({576, 768, 3}, pitch: 2560)
        last = binary_part(bytes, 575 * 2304, 2304)
        handle = GpuMat.share!(mat)

        at(context, fn ->
          GpuMat.with_open!(handle, fn opened ->
            assert opened.strides == {2560, 3, 1}
            assert GpuMat.download!(opened) == bytes
            assert opened |> GpuMat.slice([-1]) |> GpuMat.download!() == last

            assert opened
                   |> GpuMat.slice([500..575])
                   |> GpuMat.clone!()
                   |> GpuMat.slice([-1])
                   |> GpuMat.download!() == last

            assert reason(GpuMat.to_pointer(opened, :local)) == :not_contiguous
          end)
        end)

        assert reason(GpuMat.to_pointer(mat, :cuda_ipc)) == :not_contiguous
      end

      test "six small views each show their own bytes and no others", context do
        {mat, bytes} = noise_mat({6, 40})
        handles = for row <- 0..5, do: GpuMat.share!(GpuMat.slice(mat, [row]))

        at(context, fn ->
          views = Enum.map(handles, &GpuMat.open!/1)
          assert Enum.map_join(views, &GpuMat.download!/1) == bytes
          assert reason(GpuMat.download(%{hd(views) | shape: {41}})) == :out_of_bounds
          assert reason(GpuMat.download(%{List.last(views) | offset: 0})) == :out_of_bounds
          Enum.each(views, &GpuMat.release/1)
        end)
      end

      test "one of two opens can be released while the other is read", context do
        {mat, bytes} = noise_mat({4096})
        handle = GpuMat.share!(mat, opens: 2)
        GpuMat.release(mat)
        at(context, fn -> keep(:both, [GpuMat.open!(handle), GpuMat.open!(handle)]) end)
        assert reason(at(context, fn -> GpuMat.open(handle) end)) == :expired
        at(context, fn -> GpuMat.release!(hd(kept(:both))) end)
        churn({4096})
        GpuMat.trim()
        assert at(context, fn -> GpuMat.download!(List.last(kept(:both))) end) == bytes
        at(context, fn -> GpuMat.release!(List.last(kept(:both))) end)
        assert stat(:live_buffers) == 0
      end

      test "the handle keeps memory whose sender has been collected", context do
        {handle, bytes} =
          in_process(fn ->
            with {mat, bytes} <- noise_mat({4096}), do: {GpuMat.share!(mat), bytes}
          end)

        collect_everything()
        churn({4096})
        assert at(context, fn -> read!(handle) end) == bytes
        assert stat(:live_buffers) == 0
      end

      test "a rewritten buffer shows its new bytes", context do
        mat = GpuMat.new!(:u32, {1024, 1024})

        for round <- 1..20 do
          for value <- (round * 10 - 9)..(round * 10), do: GpuMat.fill!(mat, value)
          handle = GpuMat.share!(mat)

          assert at(context, fn ->
                   read!(handle) == :binary.copy(<<round * 10::32-native>>, 1024 * 1024)
                 end)
        end
      end

      test "an old handle to a recycled block is refused", context do
        mat = GpuMat.new!(:u8, {4096})
        block = address(mat)
        old = GpuMat.share!(mat)
        at(context, fn -> read!(old) end)
        GpuMat.release(mat)

        {next, bytes} = noise_mat({4096})
        assert address(next) == block
        new = GpuMat.share!(next)
        assert reason(at(context, fn -> GpuMat.open(old) end)) == :expired
        assert at(context, fn -> read!(new) end) == bytes
      end

      test "readers exclude every write to the whole buffer", context do
        {mat, bytes} = noise_mat({2, 4})
        other_row = GpuMat.slice(mat, [1])

        writes = [
          fn -> GpuMat.fill(other_row, 0) end,
          fn -> GpuMat.write(other_row, "abcd") end,
          fn -> GpuMat.copy(GpuMat.new!(:u8, {4}), other_row) end,
          fn -> GpuMat.share(other_row, access: :write) end
        ]

        handle = GpuMat.share!(GpuMat.slice(mat, [0]))
        for write <- writes, do: assert(reason(write.()) == :shared)
        at(context, fn -> keep(:mat, GpuMat.open!(handle)) end)
        for write <- writes, do: assert(reason(write.()) == :shared)

        at(context, fn ->
          edited = %{kept(:mat) | access: :write}
          assert reason(GpuMat.fill(edited, 0)) == :read_only
          assert reason(GpuMat.share(edited, access: :write)) == :read_only
          GpuMat.release!(edited)
        end)

        assert GpuMat.download!(mat) == bytes
        assert GpuMat.fill(mat, 0) == :ok
      end

      test "writers exclude read handles", context do
        mat = GpuMat.new!(:u8, {4})
        handle = GpuMat.share!(mat, access: :write)
        assert reason(GpuMat.share(mat)) == :shared
        at(context, fn -> keep(:mat, GpuMat.open!(handle)) end)
        assert reason(GpuMat.share(mat)) == :shared
        at(context, fn -> GpuMat.release!(kept(:mat)) end)
        assert read!(GpuMat.share!(mat)) == <<0::32>>
      end

      test "no frame is torn by a writer that never rests", context do
        mat = GpuMat.new!(:u8, {2_000_000})

        writer =
          Task.async(fn -> for value <- Stream.cycle(1..255), do: GpuMat.fill(mat, value) end)

        for _ <- 1..100 do
          handle = GpuMat.share!(mat)

          assert at(context, fn ->
                   with <<first, _::binary>> = all <- read!(handle),
                        do: all == :binary.copy(<<first>>, 2_000_000)
                 end)

          Process.sleep(Enum.random(0..1))
        end

        Task.shutdown(writer, :brutal_kill)
      end

      test "a handle expires, and a mat that it opened does not", context do
        {mat, bytes} = noise_mat({16})
        handle = GpuMat.share!(mat, opens: :infinity, ttl: 1_000)
        GpuMat.release(mat)
        at(context, fn -> keep(:mat, GpuMat.open!(handle)) end)
        eventually(fn -> stat(:handles) == 0 end)
        assert reason(at(context, fn -> GpuMat.open(handle) end)) == :expired
        assert at(context, fn -> GpuMat.download!(kept(:mat)) end) == bytes
      end

      test "an open that races expiry gets the right bytes or :expired", context do
        for _ <- 1..150 do
          {mat, bytes} = noise_mat({4096})
          handle = GpuMat.share!(mat, ttl: Enum.random(0..2), opens: :infinity)
          GpuMat.release(mat)
          opener = Task.async(fn -> at(context, fn -> open_until_expired(handle, bytes) end) end)
          churn({4096})
          assert Task.await(opener) == :expired
        end
      end

      test "revoke ends the opens that remain, and no lease", context do
        {mat, bytes} = noise_mat({16})
        handle = GpuMat.share!(mat, opens: 5)
        at(context, fn -> keep(:mat, GpuMat.open!(handle)) end)
        for _ <- 1..2, do: assert(at(context, fn -> GpuMat.revoke(handle) end) == :ok)
        assert reason(at(context, fn -> GpuMat.open(handle) end)) == :expired

        others = [GpuMat.share!(mat), GpuMat.share!(GpuMat.slice(mat, [1]))]
        GpuMat.revoke!(mat)

        for other <- others,
            do: assert(reason(at(context, fn -> GpuMat.open(other) end)) == :expired)

        assert at(context, fn -> GpuMat.download!(kept(:mat)) end) == bytes
      end

      test "of many opens at once, exactly `opens` succeed", context do
        mat = GpuMat.new!(:u8, {16})

        for _ <- 1..20 do
          handle = GpuMat.share!(mat, opens: 3)
          attempt = fn -> Task.async(fn -> GpuMat.with_open(handle, fn _ -> :opened end) end) end
          local = for _ <- 1..5, do: attempt.()

          results =
            at(context, fn -> Task.await_many(for _ <- 1..5, do: attempt.()) end) ++
              Task.await_many(local)

          assert Enum.count(results, &(&1 == {:ok, :opened})) == 3
        end
      end

      test "a handle still opens after thousands of newer ones", context do
        {mat, bytes} = noise_mat({16})
        old = GpuMat.share!(mat, opens: 3)
        for _ <- 1..2, do: at(context, fn -> read!(old) end)
        newer = for _ <- 1..10_000, do: GpuMat.share!(mat)
        assert at(context, fn -> Enum.uniq(Enum.map([old | newer], &read!/1)) end) == [bytes]
        assert reason(at(context, fn -> GpuMat.open(old) end)) == :expired
      end

      test "a moved mat is the receiver's to write", context do
        {mat, bytes} = noise_mat({16})
        handle = GpuMat.share!(mat, move: true)
        assert reason(GpuMat.download(mat)) == :released

        at(context, fn ->
          GpuMat.with_open!(handle, fn opened ->
            assert {opened.access, GpuMat.download!(opened)} == {:write, bytes}
            GpuMat.fill!(opened, 1)
          end)
        end)

        assert stat(:live_buffers) == 0
      end

      test "a damaged or edited handle is refused, and uses up no open", context do
        {mat, bytes} = noise_mat({4, 4})
        %{token: token} = handle = GpuMat.share!(mat)

        damaged =
          for at <- 0..(byte_size(token) - 1),
              <<head::binary-size(at), byte, tail::binary>> = token do
            %{handle | token: <<head::binary, Bitwise.bxor(byte, 1), tail::binary>>}
          end

        edited =
          for edit <- [
                [shape: {8, 8}],
                [type: {:s, 8}],
                [access: :write],
                [token: ""],
                [token: nil]
              ],
              do: struct!(handle, edit)

        at(context, fn ->
          for bad <- damaged ++ edited, do: assert(reason(GpuMat.open(bad)) == :invalid_handle)

          for bad <- damaged,
              do: assert(reason(GpuMat.Handle.from_binary(bad.token)) == :invalid_handle)

          assert reason(GpuMat.revoke(hd(damaged))) == :invalid_handle
          assert read!(handle) == bytes
        end)
      end

      test "with_open releases when its function raises, and so does a process's exit", context do
        mat = GpuMat.new!(:u8, {4})
        handle = GpuMat.share!(mat, opens: 2)

        at(context, fn ->
          assert_raise RuntimeError, fn -> GpuMat.with_open(handle, fn _ -> raise "oops" end) end
        end)

        assert hd(GpuMat.buffers()).holders == []
        at(context, fn -> in_process(fn -> GpuMat.open!(handle).shape end) end)
        eventually(fn -> GpuMat.fill(mat, 1) == :ok end)
      end

      test "a watched process's exit revokes", context do
        watched = at(context, fn -> spawn(fn -> receive(do: (:stop -> :ok)) end) end)
        handle = GpuMat.share!(GpuMat.new!(:u8, {4}), watch: watched, opens: :infinity)
        assert read!(handle) == <<0::32>>
        send(watched, :stop)
        eventually(fn -> stat(:handles) == 0 end)

        GpuMat.share!(GpuMat.new!(:u8, {4}), watch: watched)
        eventually(fn -> stat(:handles) == 0 end)
      end
    end
  end

  defp open_until_expired(handle, bytes) do
    case GpuMat.with_open(handle, &GpuMat.download!/1) do
      {:ok, read} -> assert(read == bytes) && open_until_expired(handle, bytes)
      error -> reason(error)
    end
  end

  test "a handle with no time limit ends with its maker, unless watch: false" do
    mat = GpuMat.new!(:u8, {4})

    [watched, free] =
      in_process(fn ->
        for opts <- [[], [watch: false]], do: GpuMat.share!(mat, [ttl: :infinity] ++ opts)
      end)

    eventually(fn -> stat(:handles) == 1 end)
    assert reason(GpuMat.open(watched)) == :expired
    assert read!(free) == <<0::32>>
  end

  test "a handle that is never opened gives its memory back by itself" do
    mat = GpuMat.new!(:u8, {4096})
    GpuMat.share!(mat, ttl: 50, move: true)
    Process.sleep(60)
    eventually(fn -> match?(%{live_bytes: 0, cached_bytes: 4096}, GpuMat.stats()) end)
  end

  test "a move needs the sole, writable, unpinned reference, and changes nothing otherwise" do
    {mat, bytes} = noise_mat({4})
    refused = fn -> reason(GpuMat.share(mat, move: true)) end

    GpuMat.to_pointer!(mat, :local)
    assert refused.() == :shared
    GpuMat.unpin(mat)

    second = GpuMat.from_pointer!(address(mat), :u8, {4})
    assert refused.() == :shared
    GpuMat.release(second)

    handle = GpuMat.share!(mat, access: :write)
    assert refused.() == :shared

    GpuMat.with_open!(handle, fn opened ->
      assert {refused.(), reason(GpuMat.share(opened, move: true))} == {:shared, :shared}
    end)

    assert GpuMat.with_open!(GpuMat.share!(mat), &reason(GpuMat.share(&1, move: true))) ==
             :read_only

    assert stat(:handles) == 0
    assert read!(GpuMat.share!(mat, move: true)) == bytes
  end

  test "malformed options raise" do
    mat = GpuMat.new!(:u8, {4})

    for opts <- [
          [access: :all],
          [opens: 0],
          [opens: 2 ** 40],
          [ttl: -1],
          [watch: :me],
          [move: true, opens: 2],
          [move: true, access: :read],
          [copy: :always],
          [meta: 1]
        ] do
      assert_raise ArgumentError, fn -> GpuMat.share(mat, opts) end
    end

    handle = GpuMat.share!(mat)

    for opts <- [[copy: true], [timeout: -1], [device: :gpu]],
        do: assert_raise(ArgumentError, fn -> GpuMat.open(handle, opts) end)

    assert_raise ArgumentError, fn -> GpuMat.open(mat) end
    assert_raise ArgumentError, fn -> GpuMat.with_open(handle, [], :not_a_function) end
    assert read!(handle) == <<0::32>>
  end

  test "a mat that is sent bare to another node points to share", %{b: b} do
    mat = GpuMat.new!(:u8, {4})

    for call <- [&GpuMat.download/1, &GpuMat.release/1, &GpuMat.share/1, &GpuMat.to_pointer/1] do
      assert {:error, %{reason: :wrong_node, message: message}} = run(b, fn -> call.(mat) end)
      assert message =~ "GpuMat.share/2"
    end

    assert GpuMat.download!(mat) == <<0::32>>
  end

  test "a holder keeps its mapping for the next handle, until the owner trims", %{b: b} do
    mat = GpuMat.new!(:u8, {2_097_152})
    handles = [GpuMat.share!(mat), GpuMat.share!(mat)]

    assert [same, same] =
             run(b, fn -> for handle <- handles, do: GpuMat.with_open!(handle, &address/1) end)

    assert run(b, fn -> stat(:mapped_bytes) end) == 2_097_152

    GpuMat.release(mat)
    GpuMat.trim()
    assert %{cached_bytes: 0, freeing_bytes: 0} = GpuMat.stats()
    eventually(fn -> run(b, fn -> stat(:mapped_bytes) end) == 0 end)
  end

  @tag needs(:memory)
  @tag timeout: 600_000
  test "a buffer over 4 GiB is right at both ends and across the 32-bit line", %{b: b} do
    mat = GpuMat.new!(:u8, {4097, 1024 * 1024})
    GpuMat.fill!(GpuMat.slice(mat, [0..-1//1, 1..-1//1]), 1)
    rows = noise(2 * 1024 * 1024)
    GpuMat.write!(GpuMat.slice(mat, [4095..4096]), rows)
    assert stat(:live_bytes) == 4097 * 1024 * 1024
    handle = GpuMat.share!(mat)

    run(b, fn ->
      GpuMat.with_open!(handle, fn opened ->
        assert GpuMat.download!(GpuMat.slice(opened, [4095..4096])) == rows
        columns = opened |> GpuMat.slice([0..4094, 0..1]) |> GpuMat.clone!()
        assert GpuMat.download!(columns) == :binary.copy(<<0, 1>>, 4095)
      end)
    end)

    whole = GpuMat.download!(mat)
    assert byte_size(whole) == 4097 * 1024 * 1024
    assert binary_part(whole, byte_size(whole), -byte_size(rows)) == rows
  end
end

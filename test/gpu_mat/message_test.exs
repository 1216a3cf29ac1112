defmodule GpuMat.MessageTest do
  # On one node. cluster/message_test.exs has the round trips through Python.
  use GpuMat.Test.Case
  alias GpuMat.Message
  alias GpuMat.Message.Codec

  doctest Message

  defp nested(depth), do: Enum.reduce(1..depth, nil, fn _, inner -> [inner] end)
  defp round_trip(term, opts \\ []), do: term |> Message.encode!(opts) |> Message.decode!()

  test "a map of any size comes back from a message that is long enough to be read on a thread" do
    for size <- [32, 33, 128, 129, 50_000] do
      value = [Map.new(1..size, &{&1, -&1}) | Enum.to_list(1..100_000)]
      assert Message.decode!(Message.encode!(value)) == value
    end
  end

  test "a scheduler reads only a message that is short, or has few values and not many bytes" do
    text = &:binary.copy("é", &1)

    for {term, at_once?} <- [
          {List.duplicate(1, 4_000), true},
          {[text.(100_000) | Enum.to_list(1..1_000)], true},
          {[text.(3_000), Enum.to_list(1..2_000)], false},
          {text.(140_000), false}
        ] do
      message = Message.encode!(term)
      assert Message.decode!(message) == term
      assert reason(Message.decode(message <> <<0>>)) == :invalid_message
      assert at_once? == (GpuMat.Native.read_message(make_ref(), message) != :pending)
    end
  end

  test "the bytes are those that docs/protocol.md shows" do
    hex =
      for <<byte <- Message.encode!(%{size: {640, 480}})>>,
        do: Base.encode16(<<byte>>, case: :lower)

    assert File.read!("docs/protocol.md") =~ "`#{Enum.join(hex, " ")}`"
  end

  test "atoms, bytes and structs arrive as binaries and maps" do
    assert round_trip([:never_seen, {:bytes, <<255>>}, {:bytes, 1}, 1..2]) ==
             ["never_seen", <<255>>, {"bytes", 1}, %{"first" => 1, "last" => 2, "step" => 1}]

    assert_raise ArgumentError, fn -> String.to_existing_atom(Message.decode!("\xA5q7_z9")) end
  end

  test "mats and handles arrive as mats, each in its place" do
    pairs = Map.new(1..100, &{&1, noise_mat({&1})})

    term =
      Map.new(pairs, fn {n, {mat, _}} -> {n, {if(n > 90, do: GpuMat.share!(mat), else: mat)}} end)

    assert {:ok, binary, made} = Codec.encode(term, [], [])
    assert {:ok, all} = Codec.handles(binary)
    assert {length(made), length(all), made -- all} == {90, 100, []}
    opened = Message.decode!(binary)
    for {n, {_, bytes}} <- pairs, do: assert(GpuMat.download!(elem(opened[n], 0)) == bytes)
    assert reason(Message.decode(binary)) == :expired
  end

  @tag needs(:nx)
  test "a tensor arrives as a mat, and a receiver that writes gets a copy" do
    tensor = apply(Nx, :tensor, [[[1, 2], [3, 4]], [type: :u8]])

    for {opts, access} <- [{[], :read}, {[move: true], :write}, {[access: :write], :write}] do
      assert %{"t" => %{shape: {2, 2}, access: ^access} = mat} = round_trip(%{t: tensor}, opts)
      assert GpuMat.download!(mat) == <<1, 2, 3, 4>>
    end

    deep = apply(Nx, :reshape, [tensor, {1, 1, 1, 1, 1, 1, 1, 2, 2}])
    assert_raise ArgumentError, ~r/^cannot send term\[1\]/, fn -> Codec.check!([tensor, deep]) end
  end

  test "a late bad value is named, and nothing is shared or moved" do
    {mat, bytes} = noise_mat({4})

    for {bad, words} <- [
          {self(), ": a message has no value like #PID"},
          {{0, <<1::1>>}, "[1]: a message has no value like"},
          {[1 | 2], "improper"},
          {2 ** 64, "64 bits"},
          {-(2 ** 63) - 1, "64 bits"},
          {%{mat | shape: :none}, "well-formed"},
          {%{[] => 1}, "a key cannot"},
          {%{{1, mat} => 1}, "a key cannot"},
          {%{:a => 1, "a" => 2}, ~s(keys :a and "a")},
          {%{true => 1, 1.0 => 2}, "arrive as one"},
          {%{{:a} => 1, {{:bytes, "a"}} => 2}, "arrive as one"},
          {Tuple.duplicate(0, 65_536), "65535 items"},
          {nested(99), "...: a message has at most 100 levels"},
          {List.duplicate({:bytes, noise(1_000_000)}, 1_100), "1073741824 bytes"}
        ],
        call <- [&Message.encode(&1, move: true), &Codec.check!/1] do
      error = assert_raise ArgumentError, fn -> call.([mat, %{late: bad}]) end
      assert error.message =~ "cannot send term[1][:late]" and error.message =~ words
    end

    released = tap(GpuMat.new!(:u8, {1}), &GpuMat.release!/1)
    assert reason(Message.encode([mat, released], move: true)) == :released
    assert {stat(:handles), GpuMat.download!(mat)} == {0, bytes}
    assert [%{access: :write}] = round_trip([mat], move: true)
    assert reason(GpuMat.download(mat)) == :released
  end

  test "a small term that repeats itself past the limit is refused" do
    term = Enum.reduce(1..60, 0, fn _, half -> [half, half] end)
    assert_raise ArgumentError, ~r/10000000 values/, fn -> Message.encode(term) end
  end

  test "options are checked even if there is no mat" do
    assert_raise ArgumentError, fn -> Message.encode(1, colour: :red) end
    assert_raise ArgumentError, fn -> Message.decode(<<1>>, colour: :red) end
    assert_raise ArgumentError, fn -> Message.decode(:none) end
  end

  test "values at the limits pass" do
    for term <- [nested(100), Tuple.duplicate(0, 65_535)], do: assert(round_trip(term) == term)
  end

  test "large terms keep their values, wherever the writer pauses" do
    long = :binary.copy("é", 20_000)
    rows = for n <- 1..9_000, do: %{"id" => n, "box" => {n, -n / 7, nil}, {n} => "ü#{n}"}

    for term <- [
          rows,
          {rows, long, [{long, 1}], Map.new(1..300, &{&1, {long}})},
          Map.new(1..20_000, &{"#{&1}", [&1]}),
          for(size <- 0..300, do: Tuple.duplicate(1, size)),
          for(size <- [15, 16, 4_096, 4_097, 70_000], do: Enum.to_list(1..size))
        ],
        do: assert(round_trip(term) == term)

    {mat, bytes} = noise_mat({4})
    assert {^rows, [opened]} = round_trip({rows, [mat]})
    assert GpuMat.download!(opened) == bytes

    assert round_trip([:é, :日本, :"#{:binary.copy("日", 200)}"]) == [
             "é",
             "日本",
             :binary.copy("日", 200)
           ]

    for {bad, words} <- [
          {long <> <<255>>, "UTF-8"},
          {Map.new([:"1" | Enum.map(1..300, &"#{&1}")], &{&1, 0}), "as one"}
        ] do
      error = assert_raise ArgumentError, fn -> Message.encode(rows ++ [%{late: bad}]) end
      assert error.message =~ "term[9000][:late]: " and error.message =~ words
    end
  end

  test "a long text is checked whole, wherever its characters fall" do
    for count <- [20_000, 80_000],
        start <- ["", "a", "ab", "abc"],
        text = start <> :binary.copy("😀", count) do
      assert round_trip(text) == text
      damaged = binary_part(text, 0, byte_size(text) - 1)
      message = <<0xDB, byte_size(damaged)::32>> <> damaged
      assert reason(Message.decode(message)) == :invalid_message
    end
  end

  test "bytes that are no message are refused" do
    for {binary, words} <- [
          {"", "middle"},
          {<<0xC1>>, "not MessagePack"},
          {<<1, 2>>, "1 bytes follow"},
          {<<0xDD, -1::32>>, "middle"},
          {<<0xDB, -1::32>>, "middle"},
          {<<0xA1, 255>>, "UTF-8"},
          {<<0xD4, 7, 0>>, "extension type 7"},
          {<<0xD4, 2, 0>>, "one array"},
          {<<0xD5, 2, 0x90, 0>>, "one array"},
          {<<0x81, 0x90, 0>>, "a key"},
          {<<0x81, 0xD5, 2, 0x91, 0x80, 0>>, "a key"},
          {<<0x82, 0xA0, 0, 0xC4, 0, 0>>, "same key"},
          {:binary.copy(<<0x91>>, 100_000), "100 levels"},
          {<<0xDD, 10_000_000::32>> <> :binary.copy(<<0>>, 10_000_000), "10000000 values"},
          {<<0xC7, 5, 2, 0xDD, 65_536::32>>, "65535 items"}
        ] do
      assert {:error, %{reason: :invalid_message, message: message}} = Message.decode(binary)
      assert message =~ words
    end
  end

  test "a failed decode uses no open" do
    {mat, bytes} = noise_mat({4})
    binary = Message.encode!([mat, {mat, "end"}])
    spent = tap(Message.encode!(mat), &Message.decode!/1)

    for size <- 0..(byte_size(binary) - 1),
        do: assert(reason(Message.decode(binary_part(binary, 0, size))) == :invalid_message)

    assert reason(Message.decode(<<0x92>> <> binary <> spent)) == :expired
    assert reason(Message.decode(<<0x92>> <> binary <> <<0xD4, 1, 0>>)) == :invalid_handle
    assert [_, {opened, "end"}] = Message.decode!(binary)
    assert GpuMat.download!(opened) == bytes
  end

  test "a caller that is killed while it writes the message leaves no handle, and moves nothing" do
    {mat, bytes} = noise_mat({4})
    encode = fn -> Message.encode([mat | List.duplicate([1.5], 1_000_000)], move: true) end
    {pid, ref} = spawn_monitor(encode)
    eventually(fn -> stat(:handles) == 1 end)
    Process.exit(pid, :kill)
    assert_receive {:DOWN, ^ref, _, _, :killed}
    eventually(fn -> stat(:handles) == 0 end)
    assert GpuMat.download!(mat) == bytes
  end
end

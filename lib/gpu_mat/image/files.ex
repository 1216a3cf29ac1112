defmodule GpuMat.Image.Files do
  @moduledoc false
  # Lets `GpuMat.Image.preprocess/2` take encoded files. Each is decoded only where the output needs
  # it, and released afterwards.
  #
  # A pool repeats a batch's `prepare` without the calls whose files are bad. Its process calls
  # `remember/0` first, so that a failed call keeps what it has decoded for the next.

  alias GpuMat.Image.Decode
  alias GpuMat.Memory.Buffer
  alias GpuMat.Runtime.Result

  @doc "The options that concern files alone."
  @spec options() :: [atom()]
  def options, do: [:device, :orient, :max_pixels, :backend]

  @spec remember() :: term()
  def remember, do: Process.put(__MODULE__, {%{}, []})

  @doc "After `remember/0`, the rows of the files that failed in the last call."
  @spec failed_rows() :: [non_neg_integer()]
  def failed_rows, do: elem(Process.get(__MODULE__), 1)

  @doc """
  Calls `fun` with the list, in which each file has become a picture. `window` gives the pixels that
  are needed of a picture of some size. The error of a bad file names its row.
  """
  @spec with_pictures(list(), (tuple() -> tuple()), keyword(), (list() -> result)) ::
          result | Result.t(none())
        when result: var
  def with_pictures(items, window, opts, fun) do
    {files, rows} =
      Enum.unzip(for {file, _row} = it when is_binary(file) <- Enum.with_index(items), do: it)

    infos = Decode.infos(files, :any)

    with :ok <- check(infos, rows) do
      wanted =
        Enum.zip_with(files, infos, fn file, {:ok, info} -> {file, window.(size(info, opts))} end)

      {results, decoded} = decode(wanted, opts)

      try do
        with :ok <- check(results, rows), do: fun.(substitute(items, results))
      after
        keep_or_release(decoded, opts, Enum.any?(results, &match?({:error, _}, &1)))
      end
    end
  end

  defp size(%{height: height, width: width, orientation: orientation}, opts),
    do: if(orientation > 4 and opts[:orient] == false, do: {width, height}, else: {height, width})

  defp check(results, rows) do
    failures = for {{:error, error}, row} <- Enum.zip(results, rows), do: {row, error}

    with {known, _rows} <- Process.get(__MODULE__),
         do: Process.put(__MODULE__, {known, Enum.map(failures, &elem(&1, 0))})

    case failures do
      [] -> :ok
      [{row, error} | _] -> {:error, %{error | row: row, message: "row #{row}: #{error.message}"}}
    end
  end

  defp substitute([], []), do: []

  defp substitute([file | items], [{:ok, mat} | rest]) when is_binary(file),
    do: [mat | substitute(items, rest)]

  defp substitute([picture | items], rest), do: [picture | substitute(items, rest)]

  # Gives a result for each file, and the pairs of file and result that are new.
  defp decode(wanted, opts) do
    found = Enum.map(wanted, &recall(&1, opts))
    missing = for {it, nil} <- Enum.zip(wanted, found), do: it
    new = if missing == [], do: [], else: Decode.windows(missing, opts)
    {results, []} = Enum.map_reduce(found, new, &if(&1, do: {&1, &2}, else: {hd(&2), tl(&2)}))
    {results, Enum.zip(missing, new)}
  end

  # A key has the file's size and not its bytes, which would take long to hash.
  defp key({file, window}, opts), do: {byte_size(file), window, opts}

  defp recall(wanted, opts) do
    with {known, _rows} when known != %{} <- Process.get(__MODULE__),
         {_wanted, result} <- List.keyfind(Map.get(known, key(wanted, opts), []), wanted, 0),
         do: result,
         else: (_unknown -> nil)
  end

  defp keep_or_release(decoded, opts, failed?) do
    case Process.get(__MODULE__) do
      {known, rows} when failed? ->
        # Other errors, such as a shortage, may not come again.
        lasting =
          Enum.filter(decoded, fn {_, {kind, it}} ->
            kind == :ok or it.reason == :invalid_image
          end)

        new = Enum.group_by(lasting, &key(elem(&1, 0), opts))

        Process.put(
          __MODULE__,
          {Map.merge(known, new, fn _key, old, new -> new ++ old end), rows}
        )

      {known, _rows} ->
        remember()
        release(Enum.concat([decoded | Map.values(known)]))

      nil ->
        release(decoded)
    end
  end

  defp release(decoded), do: Buffer.release_all(for({_, {:ok, mat}} <- decoded, do: mat), [])
end

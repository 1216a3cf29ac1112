defmodule GpuMat.Message.Codec do
  @moduledoc false
  # Joins the bytes of a message to the sharing and opening of its mats.

  alias GpuMat.{Error, Handle, Native}
  alias GpuMat.Args.Options
  alias GpuMat.Memory.Buffer
  alias GpuMat.Message.Writer
  alias GpuMat.Native.Call
  alias GpuMat.Nx.Tensor
  alias GpuMat.Runtime.Result
  alias GpuMat.Sharing.{OpenAll, Share, Tree, Watcher}

  @doc "Also gives the handles that it has made, which leaves out those that the term held already."
  @spec encode(term(), keyword(), [Watcher.watch()]) ::
          {:ok, binary(), [Handle.t()]} | {:error, Error.t()}
  def encode(term, opts, watches) do
    case Writer.draft!(term) do
      {:ok, message} ->
        Share.check!(opts)
        {:ok, IO.iodata_to_binary(message), []}

      {:arrays, arrays} ->
        build = &{:ok, Writer.write(term, &1), &1}
        share = &Share.share_then(&1, opts, watches, build)
        with {:ok, built} <- with_mats(arrays, [], opts, share), do: built
    end
  end

  # Each tensor becomes a mat for the length of the call.
  defp with_mats([], mats, _opts, fun), do: fun.(:lists.reverse(mats))

  defp with_mats([%GpuMat{} = mat | arrays], mats, opts, fun),
    do: with_mats(arrays, [mat | mats], opts, fun)

  defp with_mats([tensor | arrays], mats, opts, fun) do
    Options.check!(opts, Share.options())
    # Tensors are immutable, so a receiver that may write gets a copy.
    copy = if opts[:move] == true or opts[:access] == :write, do: :always, else: :auto

    with {:ok, mat} <- Tensor.from_tensor(tensor, copy: copy),
         do: Buffer.using(mat, &with_mats(arrays, [&1 | mats], opts, fun))
  end

  @doc "Raises as `encode/3` would for this term, and shares nothing."
  @spec check!(term()) :: :ok
  def check!(term) do
    Writer.draft!(term)
    :ok
  end

  @spec decode(binary(), keyword()) :: Result.t(term())
  def decode(binary, opts) do
    if opts != [], do: OpenAll.check!(opts)

    with {:ok, term, handles} <- read(binary), do: open(term, handles, opts)
  end

  defp open(term, [], _opts), do: {:ok, term}

  defp open(term, handles, opts) do
    with {:ok, mats} <- OpenAll.open(Enum.map(handles, &{&1.token, nil}), opts),
         do: {:ok, Tree.replace(term, Handle, mats)}
  end

  @doc "The handles in a message. It opens nothing."
  @spec handles(binary()) :: Result.t([Handle.t()])
  def handles(binary) do
    with {:ok, _term, handles} <- read(binary),
         do: Result.map(handles, &Handle.from_binary(&1.token))
  end

  defp read(binary) when is_binary(binary) do
    with {:ok, outcome} <- Call.run(&Native.read_message(&1, binary)),
         {:ok, {term, handles?}} <- Call.wrap(outcome),
         do: {:ok, term, if(handles?, do: Tree.leaves(term, Handle), else: [])}
  end

  defp read(other), do: Options.malformed!("a binary", other)
end

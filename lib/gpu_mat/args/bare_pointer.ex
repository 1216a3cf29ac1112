defmodule GpuMat.Args.BarePointer do
  @moduledoc false
  # Checks the arguments that describe a bare pointer: the pointer itself, and its mode.

  alias GpuMat.Args.Options

  @max_address 0xFFFF_FFFF_FFFF_FFFF

  @doc "Returns the mode and the checked options. The mode is an argument, or the option `:mode`."
  @spec mode!(term(), term(), [atom()], [atom()]) :: {atom(), keyword()}
  def mode!(opts, [], modes, known) when is_list(opts) do
    {mode, opts} = opts |> Options.check!([:mode | known]) |> Keyword.pop(:mode, :local)
    mode!(Options.cast!(mode, {:in, modes}, :mode), opts, modes, known)
  end

  def mode!(mode, opts, modes, known),
    do: {Options.cast!(mode, {:in, modes}, :mode), Options.check!(opts, known)}

  @doc "Takes a list, a binary or an integer. Returns an address, or the 64 bytes of an IPC handle."
  @spec parse!(term(), GpuMat.pointer_mode() | nil) :: non_neg_integer() | binary()
  def parse!(address, mode) when address in 0..@max_address and mode != :cuda_ipc, do: address
  def parse!(<<address::64-little>>, mode) when mode != :cuda_ipc, do: address
  def parse!(<<_::binary-64>> = handle, mode) when mode != :local, do: handle

  def parse!(list, mode) when length(list) in [8, 64] do
    if Enum.all?(list, &(&1 in 0..255)),
      do: parse!(:binary.list_to_bin(list), mode),
      else: malformed!(list, mode)
  end

  def parse!(other, mode), do: malformed!(other, mode)

  @spec malformed!(term(), atom()) :: no_return()
  defp malformed!(pointer, mode) do
    forms = [
      local: "a :local pointer (8 bytes or an address)",
      cuda_ipc: "a :cuda_ipc handle (64 bytes)"
    ]

    Options.malformed!(forms[mode] || Enum.join(Keyword.values(forms), " or "), pointer)
  end
end

defmodule GpuMat.Native do
  @moduledoc false
  # The stubs of the functions in native/nif. The library registers itself under this module's name,
  # and the doctor of other nodes looks for it, so the name must not change.
  #
  # A function whose first argument is a tag may answer later, by a message with that tag. Call
  # those through `GpuMat.Native.Call`.

  @compile {:autoload, false}
  @on_load :load

  @type result(value) ::
          {:ok, value}
          | {:error, {atom() | {atom(), lacking :: atom()}, String.t(), integer() | nil}}
  @type answer(value) :: result(value) | :pending
  @type layout :: {GpuMat.type(), tuple(), tuple(), integer()}
  @type mat :: {reference(), layout()}
  @type foreign :: non_neg_integer() | binary() | {:named, binary()}
  @type made :: {reference(), GpuMat.device(), GpuMat.access(), :allocated | :borrowed | :shared}
  @type wanted ::
          {layout(), integer(), GpuMat.device(), atom(), GpuMat.access(), boolean(),
           binary() | nil}
  @type place :: {String.t(), String.t() | nil}
  @type stream :: reference() | nil
  @typedoc "A short list, or a long one that `stage/2` has been given."
  @type items :: list() | reference()
  @type written ::
          {:done, [binary()], [{list(), term()}]}
          | {:more, tuple()}
          | {:pairs, tuple(), map()}
          | {:error, list(), term()}
  @typep tag :: reference()
  @typep ms :: non_neg_integer() | nil

  defp load, do: :erlang.load_nif(:filename.join(:code.priv_dir(:gpu_mat), ~c"gpu_mat_nif"), 0)

  @spec quiet() :: boolean()
  def quiet, do: :erlang.nif_error(:not_loaded)

  @spec set_memory_limit(non_neg_integer() | nil) :: :ok
  def set_memory_limit(_limit), do: :erlang.nif_error(:not_loaded)

  @spec allocate(tag(), wanted(), stream()) :: answer(made())
  def allocate(_tag, _wanted, _stream), do: :erlang.nif_error(:not_loaded)

  @spec upload(tag(), wanted(), binary(), stream()) :: answer(made())
  def upload(_tag, _wanted, _data, _stream), do: :erlang.nif_error(:not_loaded)

  @spec clone(tag(), wanted(), mat(), stream()) :: answer(made())
  def clone(_tag, _wanted, _src, _stream), do: :erlang.nif_error(:not_loaded)

  @spec write(tag(), mat(), binary(), stream()) :: answer(nil)
  def write(_tag, _dst, _data, _stream), do: :erlang.nif_error(:not_loaded)

  @spec initialize(tag(), reference(), non_neg_integer(), binary()) :: answer(nil)
  def initialize(_tag, _dst, _first, _data), do: :erlang.nif_error(:not_loaded)

  @spec download(tag(), mat(), {non_neg_integer(), non_neg_integer() | nil}, stream()) ::
          answer(binary())
  def download(_tag, _src, _first_and_most, _stream), do: :erlang.nif_error(:not_loaded)

  @spec to_list(tag(), mat(), stream()) :: answer(term())
  def to_list(_tag, _src, _stream), do: :erlang.nif_error(:not_loaded)

  @spec png_encode(tag(), mat(), stream()) :: answer(binary())
  def png_encode(_tag, _src, _stream), do: :erlang.nif_error(:not_loaded)

  @spec write_message(term(), [binary()]) :: written()
  def write_message(_term, _tokens), do: :erlang.nif_error(:not_loaded)

  @spec write_more(tuple(), list() | nil) :: written()
  def write_more(_paused, _pairs), do: :erlang.nif_error(:not_loaded)

  @spec read_message(tag(), binary()) :: answer(result({term(), handles? :: boolean()}))
  def read_message(_tag, _message), do: :erlang.nif_error(:not_loaded)

  @spec is_utf8(tag(), binary()) :: answer(boolean())
  def is_utf8(_tag, _binary), do: :erlang.nif_error(:not_loaded)

  @spec fill(tag(), mat(), binary(), stream()) :: answer(nil)
  def fill(_tag, _dst, _element, _stream), do: :erlang.nif_error(:not_loaded)

  @spec copy(tag(), mat(), mat(), stream()) :: answer(nil)
  def copy(_tag, _src, _dst, _stream), do: :erlang.nif_error(:not_loaded)

  @spec device_of(mat()) :: result(GpuMat.device())
  def device_of(_mat), do: :erlang.nif_error(:not_loaded)

  @spec release(tag(), reference(), stream()) :: answer(non_neg_integer() | nil)
  def release(_tag, _ref, _stream), do: :erlang.nif_error(:not_loaded)

  @spec resume(tag(), reference(), ms()) :: answer(nil)
  def resume(_tag, _ref, _timeout), do: :erlang.nif_error(:not_loaded)

  @spec address(tag(), mat(), boolean(), stream()) :: answer(non_neg_integer())
  def address(_tag, _mat, _strided, _stream), do: :erlang.nif_error(:not_loaded)

  @spec ipc_handle(tag(), mat(), boolean(), stream()) :: answer(binary())
  def ipc_handle(_tag, _mat, _strided, _stream), do: :erlang.nif_error(:not_loaded)

  @spec pin(reference(), pid(), reference() | nil) :: result(nil)
  def pin(_ref, _pid, _stand_in), do: :erlang.nif_error(:not_loaded)

  @spec unpin(reference(), pid()) :: :ok
  def unpin(_ref, _pid), do: :erlang.nif_error(:not_loaded)

  @spec duplicate(mat()) :: result(made())
  def duplicate(_mat), do: :erlang.nif_error(:not_loaded)

  @spec locate(tag(), non_neg_integer()) :: answer(GpuMat.device())
  def locate(_tag, _address), do: :erlang.nif_error(:not_loaded)

  @spec borrow(tag(), foreign(), layout(), map(), stream()) :: answer(made())
  def borrow(_tag, _pointer, _layout, _how, _stream), do: :erlang.nif_error(:not_loaded)

  @spec share(tag(), mat(), GpuMat.Native.Terms.t(), place()) :: answer(binary())
  def share(_tag, _mat, _terms, _place), do: :erlang.nif_error(:not_loaded)

  @spec long_list() :: pos_integer()
  def long_list, do: :erlang.nif_error(:not_loaded)

  @spec stage([term()], reference() | nil) :: reference()
  def stage(_piece, _staged), do: :erlang.nif_error(:not_loaded)

  @spec share_all(tag(), items(), tuple(), place()) :: answer({reference(), [binary()]})
  def share_all(_tag, _mats, _terms, _place), do: :erlang.nif_error(:not_loaded)

  @spec commit_shares(tag(), reference()) :: answer(nil)
  def commit_shares(_tag, _uncommitted), do: :erlang.nif_error(:not_loaded)

  @spec open_all(tag(), items(), ms(), place()) :: answer([{made(), layout()}])
  def open_all(_tag, _handles, _timeout, _place), do: :erlang.nif_error(:not_loaded)

  @spec confirm_all(tag(), items()) :: answer(nil)
  def confirm_all(_tag, _refs), do: :erlang.nif_error(:not_loaded)

  @spec give_back(tag(), items(), ms()) :: answer(nil)
  def give_back(_tag, _refs, _timeout), do: :erlang.nif_error(:not_loaded)

  @spec release_all(tag(), items(), stream()) :: answer([non_neg_integer() | nil])
  def release_all(_tag, _refs, _stream), do: :erlang.nif_error(:not_loaded)

  @spec revoke_all(tag(), items(), ms(), place()) :: answer([result(nil)])
  def revoke_all(_tag, _tokens, _timeout, _place), do: :erlang.nif_error(:not_loaded)

  @spec has_remote_owner(reference()) :: boolean()
  def has_remote_owner(_ref), do: :erlang.nif_error(:not_loaded)

  @spec is_made_by_caller(reference()) :: boolean()
  def is_made_by_caller(_ref), do: :erlang.nif_error(:not_loaded)

  @spec keeps_much_more(mat()) :: boolean()
  def keeps_much_more(_mat), do: :erlang.nif_error(:not_loaded)

  @spec freeze_all(tag(), items(), tuple(), place()) :: answer([{made(), layout()}])
  def freeze_all(_tag, _mats, _terms, _place), do: :erlang.nif_error(:not_loaded)

  @spec cell_new(term()) :: reference()
  def cell_new(_term), do: :erlang.nif_error(:not_loaded)

  @spec cell_get(term()) :: term()
  def cell_get(_cell), do: :erlang.nif_error(:not_loaded)

  @spec cell_swap(reference(), term()) :: term()
  def cell_swap(_cell, _term), do: :erlang.nif_error(:not_loaded)

  @spec describe_weights(tag(), binary()) :: answer(%{tensors: list(), metadata: list()})
  def describe_weights(_tag, _path), do: :erlang.nif_error(:not_loaded)

  @spec plan_weights(tag(), binary(), boolean(), items()) ::
          answer({reference(), [{non_neg_integer(), [{String.t(), layout()}]}]})
  def plan_weights(_tag, _path, _all?, _names), do: :erlang.nif_error(:not_loaded)

  @spec read_weights(tag(), reference(), map(), reference()) :: answer(nil)
  def read_weights(_tag, _loading, _part, _ref), do: :erlang.nif_error(:not_loaded)

  @spec close_weights(tag(), reference()) :: answer(nil)
  def close_weights(_tag, _loading), do: :erlang.nif_error(:not_loaded)

  @spec save_weights(tag(), binary(), items()) :: answer(nil)
  def save_weights(_tag, _path, _items), do: :erlang.nif_error(:not_loaded)

  @spec describe_handle(binary()) ::
          result(%{
            layout: layout(),
            access: GpuMat.access(),
            moved?: boolean(),
            owner: String.t()
          })
  def describe_handle(_token), do: :erlang.nif_error(:not_loaded)

  @spec nearest_device(tag(), binary()) :: answer(GpuMat.device())
  def nearest_device(_tag, _token), do: :erlang.nif_error(:not_loaded)

  @spec open(tag(), binary(), {non_neg_integer() | nil, boolean()}, place()) :: answer(made())
  def open(_tag, _token, _timeout_and_provisional, _place), do: :erlang.nif_error(:not_loaded)

  @spec claim(term(), tuple() | nil) :: {made(), layout()} | nil
  def claim(_token, _expected), do: :erlang.nif_error(:not_loaded)

  @spec confirm(reference()) :: result(nil)
  def confirm(_ref), do: :erlang.nif_error(:not_loaded)

  @spec revoke_handle(tag(), binary(), ms(), place()) :: answer(nil)
  def revoke_handle(_tag, _token, _timeout, _place), do: :erlang.nif_error(:not_loaded)

  @spec revoke_mat(tag(), reference(), ms()) :: answer(nil)
  def revoke_mat(_tag, _ref, _timeout), do: :erlang.nif_error(:not_loaded)

  @spec revoke_tag(tag(), integer()) :: answer(nil)
  def revoke_tag(_tag, _revoked), do: :erlang.nif_error(:not_loaded)

  @spec become_collector() :: :ok
  def become_collector, do: :erlang.nif_error(:not_loaded)

  @spec become_relay() :: :ok
  def become_relay, do: :erlang.nif_error(:not_loaded)

  @spec collected(reference()) :: :ok
  def collected(_request), do: :erlang.nif_error(:not_loaded)

  @spec relieve(tag(), map(), ms()) :: answer(boolean())
  def relieve(_tag, _retrying, _timeout), do: :erlang.nif_error(:not_loaded)

  @spec first_time?(binary()) :: boolean()
  def first_time?(_key), do: :erlang.nif_error(:not_loaded)

  @spec watch_get(binary()) :: integer() | nil
  def watch_get(_key), do: :erlang.nif_error(:not_loaded)

  @spec watch_put(binary()) :: integer()
  def watch_put(_key), do: :erlang.nif_error(:not_loaded)

  @spec watch_delete(binary(), integer()) :: :ok
  def watch_delete(_key, _tag), do: :erlang.nif_error(:not_loaded)

  @spec watch_next(binary()) :: {binary(), integer()} | nil
  def watch_next(_key), do: :erlang.nif_error(:not_loaded)

  @spec monitor(reference()) :: result(reference())
  def monitor(_ref), do: :erlang.nif_error(:not_loaded)

  @spec demonitor(reference()) :: :ok
  def demonitor(_monitor), do: :erlang.nif_error(:not_loaded)

  @spec driver(tag()) :: answer({pos_integer(), [{String.t(), pos_integer()}]})
  def driver(_tag), do: :erlang.nif_error(:not_loaded)

  @spec gpu_numbering(tag()) :: answer([{String.t(), String.t() | nil}])
  def gpu_numbering(_tag), do: :erlang.nif_error(:not_loaded)

  @spec devices(tag()) :: answer([map()])
  def devices(_tag), do: :erlang.nif_error(:not_loaded)

  @spec stats(tag()) :: answer(map())
  def stats(_tag), do: :erlang.nif_error(:not_loaded)

  @spec buffers(tag()) :: answer([map()])
  def buffers(_tag), do: :erlang.nif_error(:not_loaded)

  @spec buffer_of(tag(), reference()) :: answer(map() | nil)
  def buffer_of(_tag, _ref), do: :erlang.nif_error(:not_loaded)

  @spec drain(tag(), boolean(), ms()) :: answer(nil)
  def drain(_tag, _leases?, _timeout), do: :erlang.nif_error(:not_loaded)

  @spec trim(tag()) :: answer(nil)
  def trim(_tag), do: :erlang.nif_error(:not_loaded)

  @spec synchronize(tag(), reference(), stream()) :: answer(nil)
  def synchronize(_tag, _ref, _stream), do: :erlang.nif_error(:not_loaded)

  @spec stream_new(tag(), GpuMat.device()) :: answer({reference(), GpuMat.device()})
  def stream_new(_tag, _device), do: :erlang.nif_error(:not_loaded)

  @spec stream_borrow(tag(), non_neg_integer(), GpuMat.device() | nil) ::
          answer({reference(), GpuMat.device()})
  def stream_borrow(_tag, _address, _device), do: :erlang.nif_error(:not_loaded)

  @spec stream_address(reference()) :: result(non_neg_integer())
  def stream_address(_stream), do: :erlang.nif_error(:not_loaded)

  @spec stream_synchronize(tag(), reference()) :: answer(nil)
  def stream_synchronize(_tag, _stream), do: :erlang.nif_error(:not_loaded)

  @spec channel_start(tag(), {[mat()], binary()}) :: answer(reference())
  def channel_start(_tag, _ring_and_address), do: :erlang.nif_error(:not_loaded)

  @spec channel_close(tag(), reference(), boolean()) :: answer(nil)
  def channel_close(_tag, _hub, _crashed?), do: :erlang.nif_error(:not_loaded)

  @spec channel_subscribe(tag(), reference(), map(), reference() | nil, place()) ::
          answer(pos_integer())
  def channel_subscribe(_tag, _hub, _wanted, _mailbox, _place), do: :erlang.nif_error(:not_loaded)

  @spec channel_unsubscribe(term(), reference(), pos_integer()) :: answer(nil)
  def channel_unsubscribe(_tag, _hub, _subscriber), do: :erlang.nif_error(:not_loaded)

  @spec channel_info(reference()) :: result(map())
  def channel_info(_hub), do: :erlang.nif_error(:not_loaded)

  @spec channel_explain(term(), reference(), pos_integer()) :: answer(String.t() | nil)
  def channel_explain(_tag, _hub, _subscriber), do: :erlang.nif_error(:not_loaded)

  @spec channel_probe(reference(), pos_integer()) :: result(binary() | nil)
  def channel_probe(_hub, _ttl), do: :erlang.nif_error(:not_loaded)

  @spec loan(tag(), pid(), ms()) :: answer({made(), layout()})
  def loan(_tag, _channel, _timeout), do: :erlang.nif_error(:not_loaded)

  @spec end_loan(tag(), mat(), pid(), stream()) :: answer({reference(), {boolean(), boolean()}})
  def end_loan(_tag, _frame, _channel, _stream), do: :erlang.nif_error(:not_loaded)

  @spec publish(tag(), reference(), {term(), binary() | nil, binary() | nil}) ::
          answer(non_neg_integer() | nil)
  def publish(_tag, _sealed, _meta), do: :erlang.nif_error(:not_loaded)

  @spec mailbox_new(pid(), reference() | nil, pid()) :: reference()
  def mailbox_new(_receiver, _ref, _keeper), do: :erlang.nif_error(:not_loaded)

  @spec mailbox_attach(tag(), reference(), {binary(), pos_integer()}, ms(), place()) ::
          answer(nil)
  def mailbox_attach(_tag, _mailbox, _reserved, _timeout, _place),
    do: :erlang.nif_error(:not_loaded)

  @spec mailbox_close(tag(), reference()) :: answer(nil)
  def mailbox_close(_tag, _mailbox), do: :erlang.nif_error(:not_loaded)

  @spec alive?(pid()) :: boolean()
  def alive?(_pid), do: :erlang.nif_error(:not_loaded)

  @spec picture_decode(tag(), [{binary(), mat() | nil, tuple() | nil}], map(), stream()) ::
          answer([result({{made(), layout()} | nil, why_on_cpu :: String.t() | nil})])
  def picture_decode(_tag, _inputs, _options, _stream), do: :erlang.nif_error(:not_loaded)

  @spec picture_info(tag(), [binary()], boolean()) :: answer([result(map())])
  def picture_info(_tag, _files, _only_jpeg?), do: :erlang.nif_error(:not_loaded)

  @spec jpeg_encode(tag(), mat(), map(), stream()) :: answer({binary(), String.t() | nil})
  def jpeg_encode(_tag, _mat, _options, _stream), do: :erlang.nif_error(:not_loaded)

  @spec jpeg_counts() :: %{atom() => non_neg_integer()}
  def jpeg_counts, do: :erlang.nif_error(:not_loaded)

  @spec preprocess(
          tag(),
          {GpuMat.type(), [reference()], binary(), binary()},
          mat(),
          tuple(),
          map() | nil,
          stream()
        ) :: answer(nil)
  def preprocess(_tag, _sources, _dst, _recipe, _yuv, _stream), do: :erlang.nif_error(:not_loaded)

  @spec draw_boxes(tag(), mat(), binary(), [byte()], pos_integer(), stream()) :: answer(nil)
  def draw_boxes(_tag, _picture, _boxes, _color, _thickness, _stream),
    do: :erlang.nif_error(:not_loaded)

  @spec convert(tag(), mat(), mat(), {float(), float()}, stream()) :: answer(nil)
  def convert(_tag, _src, _dst, _scale_shift, _stream), do: :erlang.nif_error(:not_loaded)

  @spec concatenate(tag(), items(), mat(), stream()) :: answer(nil)
  def concatenate(_tag, _sources, _dst, _stream), do: :erlang.nif_error(:not_loaded)

  @spec transform(tag(), mat(), mat(), [float()], stream()) :: answer(nil)
  def transform(_tag, _src, _dst, _matrix, _stream), do: :erlang.nif_error(:not_loaded)

  @spec kernel_compile(tag(), map(), GpuMat.device()) ::
          answer({reference(), [{char(), pos_integer()}]})
  def kernel_compile(_tag, _texts, _device), do: :erlang.nif_error(:not_loaded)

  @spec kernel_launch(
          tag(),
          reference(),
          [binary() | {GpuMat.access(), mat()}],
          map(),
          stream()
        ) :: answer(nil)
  def kernel_launch(_tag, _kernel, _arguments, _grid, _stream), do: :erlang.nif_error(:not_loaded)
end

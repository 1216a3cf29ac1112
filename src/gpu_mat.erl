-module(gpu_mat).
-include("gpu_mat_internal.hrl").
?MODULEDOC(
    "`GpuMat` for Erlang: arrays on a GPU or in shared memory, which other nodes open without a copy.\n"
    "\n"
    "```erlang\n"
    "{ok, Mat} = gpu_mat:upload(<<1, 2, 3>>, u8, {3}),\n"
    "{ok, Handle} = gpu_mat:share(gpu_mat:slice(Mat, [{0, 1}]), [{ttl, 1000}]),\n"
    "{ok, {ok, <<1, 2>>}} = gpu_mat:with_open(Handle, fun gpu_mat:download/1).\n"
    "```\n"
    "\n"
    "Mats and handles are the same terms as in Elixir. Options are a proplist or a map, and each\n"
    "function names the Elixir one that lists them.\n"
    "\n"
    "A failure at run time gives `{error, #{reason := Reason, message := Message}}`, with the reasons\n"
    "of `GpuMat.Error`. A malformed argument raises `badarg`, which the shell and the logger explain.\n"
    "[The guide](erlang.md) has the set-up."
).

-export([new/2, new/3, upload/3, upload/4, download/1, download/2, from_list/2, from_list/3]).
-export([to_list/1, to_list/2, write/2, write/3, fill/2, fill/3, copy/2, copy/3, clone/1, clone/2]).
-export([convert/2, convert/3, concatenate/1, concatenate/2, stack/1, stack/2, synchronize/1]).
-export([synchronize/2, retain/1, release/1, release/2, release_all/1, release_all/2]).
-export([shape/1, type/1, info/1, slice/2, permute/2, reshape/2, bitcast/2, is_contiguous/1]).
-export([to_pointer/2, to_pointer/3, with_pointer/3, with_pointer/4, unpin/1, unpin/2]).
-export([from_pointer/3, from_pointer/4]).
-export([share/1, share/2, open/1, open/2, with_open/2, with_open/3, revoke/1, revoke/2]).
-export([share_all/1, share_all/2, open_all/1, open_all/2, revoke_all/1, revoke_all/2]).
-export([handle_to_binary/1, handle_from_binary/1, monitor_owner/1, demonitor_owner/1, drain/1]).
-export([drain/2]).
-export([send/2, send/3, recv/0, recv/1]).
-export([devices/0, stats/0, buffers/0, buffers/1, trim/0, doctor/0, doctor/1, format_error/1]).

-export_type([mat/0, handle/0, type/0, shape/0, values/0, index/0, info/0]).
-export_type([pointer/0, pointer_mode/0, destination/0, options/0, error/0, result/1, status/0]).

-import(gpu_mat_terms, [options/1]).

-define(MAT, 'Elixir.GpuMat').
-define(CLUSTER, 'Elixir.GpuMat.Cluster').

-type mat() :: ?MAT:t().
-type handle() :: 'Elixir.GpuMat.Handle':t().
-type type() :: ?MAT:type_name().
-type shape() :: ?MAT:shape().
-type values() :: ?MAT:values().
-type index() ::
    integer()
    | all
    | {First :: integer(), Last :: integer()}
    | {First :: integer(), Last :: integer(), Step :: pos_integer()}.
-type info() :: #{
    type := atom(),
    shape := shape(),
    strides := tuple(),
    offset := non_neg_integer(),
    device := ?MAT:device(),
    access := read | write,
    origin := allocated | borrowed | shared | copied
}.
-type pointer() :: [byte()] | binary() | non_neg_integer().
-type pointer_mode() :: local | cuda_ipc.
-type destination() :: pid() | atom() | {atom(), node()} | {global, term()} | {via, module(), term()}.
-type options() :: [atom() | {atom(), term()}] | #{atom() => term()}.
-type error() :: #{
    reason := atom(),
    message := binary(),
    exception => binary(),
    cuda_code => non_neg_integer(),
    row => non_neg_integer(),
    handle => term(),
    meta => term()
}.
-type result(Value) :: {ok, Value} | {error, error()}.
-type status() :: ok | {error, error()}.

%% Memory

?DOC("Like `new/3`, with no options.").
-spec new(type(), shape()) -> result(mat()).
new(Type, Shape) -> new(Type, Shape, []).

?DOC("Allocates a mat of zeroes. See `GpuMat.new/3`.").
-spec new(type(), shape(), options()) -> result(mat()).
new(Type, Shape, Options) -> ?RUN(?MAT:new(Type, Shape, options(Options))).

?DOC("Like `upload/4`, with no options.").
-spec upload(iodata(), type(), shape()) -> result(mat()).
upload(Data, Type, Shape) -> upload(Data, Type, Shape, []).

?DOC("Allocates a mat that holds dense, row-major bytes. See `GpuMat.upload/4`.").
-spec upload(iodata(), type(), shape(), options()) -> result(mat()).
upload(Data, Type, Shape, Options) -> ?RUN(?MAT:upload(Data, Type, Shape, options(Options))).

?DOC("Like `download/2`, with no options.").
-spec download(mat()) -> result(binary()).
download(Mat) -> download(Mat, []).

?DOC("The mat's elements as a dense binary. See `GpuMat.download/2`.").
-spec download(mat(), options()) -> result(binary()).
download(Mat, Options) -> ?RUN(?MAT:download(Mat, options(Options))).

?DOC("Like `from_list/3`, with no options.").
-spec from_list(values(), type()) -> result(mat()).
from_list(Values, Type) -> from_list(Values, Type, []).

?DOC("Allocates a mat from nested lists. See `GpuMat.from_list/3`.").
-spec from_list(values(), type(), options()) -> result(mat()).
from_list(Values, Type, Options) -> ?RUN(?MAT:from_list(Values, Type, options(Options))).

?DOC("Like `to_list/2`, with no options.").
-spec to_list(mat()) -> result(values()).
to_list(Mat) -> to_list(Mat, []).

?DOC("The mat's values as nested lists. See `GpuMat.to_list/2`.").
-spec to_list(mat(), options()) -> result(values()).
to_list(Mat, Options) -> ?RUN(?MAT:to_list(Mat, options(Options))).

?DOC("Like `write/3`, with no options.").
-spec write(mat(), iodata()) -> status().
write(Mat, Data) -> write(Mat, Data, []).

?DOC("Overwrites the mat with dense bytes of exactly its size. See `GpuMat.write/3`.").
-spec write(mat(), iodata(), options()) -> status().
write(Mat, Data, Options) -> ?RUN(?MAT:write(Mat, Data, options(Options))).

?DOC("Like `fill/3`, with no options.").
-spec fill(mat(), values()) -> status().
fill(Mat, Value) -> fill(Mat, Value, []).

?DOC("Sets every element to a value, or each channel to its own. See `GpuMat.fill/3`.").
-spec fill(mat(), values(), options()) -> status().
fill(Mat, Value, Options) -> ?RUN(?MAT:fill(Mat, Value, options(Options))).

?DOC("Like `copy/3`, with no options.").
-spec copy(mat(), mat()) -> status().
copy(From, To) -> copy(From, To, []).

?DOC("Copies between mats of one type and shape. See `GpuMat.copy/3`.").
-spec copy(mat(), mat(), options()) -> status().
copy(From, To, Options) -> ?RUN(?MAT:copy(From, To, options(Options))).

?DOC("Like `clone/2`, with no options.").
-spec clone(mat()) -> result(mat()).
clone(Mat) -> clone(Mat, []).

?DOC("A dense, writable copy. See `GpuMat.clone/2`.").
-spec clone(mat(), options()) -> result(mat()).
clone(Mat, Options) -> ?RUN(?MAT:clone(Mat, options(Options))).

?DOC("Like `convert/3`, with no options.").
-spec convert(mat(), type()) -> result(mat()).
convert(Mat, Type) -> convert(Mat, Type, []).

?DOC("A copy of another type. See `GpuMat.convert/3`.").
-spec convert(mat(), type(), options()) -> result(mat()).
convert(Mat, Type, Options) -> ?RUN(?MAT:convert(Mat, Type, options(Options))).

?DOC("Like `concatenate/2`, with no options.").
-spec concatenate([mat(), ...]) -> result(mat()).
concatenate(Mats) -> concatenate(Mats, []).

?DOC("Joins mats along axis 0. See `GpuMat.concatenate/2`.").
-spec concatenate([mat(), ...], options()) -> result(mat()).
concatenate(Mats, Options) -> ?RUN(?MAT:concatenate(Mats, options(Options))).

?DOC("Like `stack/2`, with no options.").
-spec stack([mat(), ...]) -> result(mat()).
stack(Mats) -> stack(Mats, []).

?DOC("Makes mats of one shape the rows of a new one. See `GpuMat.stack/2`.").
-spec stack([mat(), ...], options()) -> result(mat()).
stack(Mats, Options) -> ?RUN(?MAT:stack(Mats, options(Options))).

?DOC("Like `synchronize/2`, with no options.").
-spec synchronize(mat()) -> status().
synchronize(Mat) -> synchronize(Mat, []).

?DOC("Waits for the work that is queued on the mat. See `GpuMat.synchronize/2`.").
-spec synchronize(mat(), options()) -> status().
synchronize(Mat, Options) -> ?RUN(?MAT:synchronize(Mat, options(Options))).

?DOC("The same view with a reference of its own. See `GpuMat.retain/1`.").
-spec retain(mat()) -> result(mat()).
retain(Mat) -> ?RUN(?MAT:retain(Mat)).

?DOC("Like `release/2`, with no options.").
-spec release(mat()) -> status().
release(Mat) -> release(Mat, []).

?DOC("Ends the reference that a mat and its views have. See `GpuMat.release/2`.").
-spec release(mat(), options()) -> status().
release(Mat, Options) -> ?RUN(?MAT:release(Mat, options(Options))).

?DOC("Like `release_all/2`, with no options.").
-spec release_all(term()) -> status().
release_all(Term) -> release_all(Term, []).

?DOC("Releases every mat in a term. See `GpuMat.release_all/2`.").
-spec release_all(term(), options()) -> status().
release_all(Term, Options) -> ?RUN(?MAT:release_all(Term, options(Options))).

%% Layouts and views

?DOC("The shape of a mat or a handle, such as `{480, 640, 3}`.").
-spec shape(mat() | handle()) -> shape().
shape(#{shape := Shape}) -> Shape.

?DOC("The type of a mat or a handle by its short name, such as `u8`.").
-spec type(mat() | handle()) -> atom().
type(#{type := Type}) -> 'Elixir.GpuMat.Args.Type':name(Type).

?DOC("A mat's layout, device, access and origin. `strides` and `offset` count bytes.").
-spec info(mat()) -> info().
info(#{'__struct__' := ?MAT} = Mat) ->
    (maps:with([shape, strides, offset, device, access, origin], Mat))#{type => type(Mat)}.

?DOC(
    "A view of part of the mat. Each entry applies to one leading axis.\n"
    "\n"
    "An integer picks one position and drops the axis. `{First, Last}`, `{First, Last, Step}` and\n"
    "`all` keep the axis. Positions count from 0, or from the end if negative, and `Last` is included."
).
-spec slice(mat(), [index()]) -> mat().
slice(Mat, Indices) -> ?RUN(?MAT:slice(Mat, ranges(Indices))).

ranges([Index | Indices]) -> [range(Index) | ranges(Indices)];
ranges(Other) -> Other.

range(all) -> range({0, -1});
range({First, Last}) -> range({First, Last, 1});
range({First, Last, Step}) -> 'Elixir.Range':new(First, Last, Step);
range(Other) -> Other.

?DOC("A view with its axes, which count from 0, in another order.").
-spec permute(mat(), [integer()]) -> mat().
permute(Mat, Axes) -> ?RUN(?MAT:permute(Mat, Axes)).

?DOC("A view with another shape, one size of which may be `auto`. See `GpuMat.reshape/2`.").
-spec reshape(mat(), tuple()) -> mat().
reshape(Mat, Shape) -> ?RUN(?MAT:reshape(Mat, Shape)).

?DOC("A view of the same bytes as another type. See `GpuMat.bitcast/2`.").
-spec bitcast(mat(), type()) -> mat().
bitcast(Mat, Type) -> ?RUN(?MAT:bitcast(Mat, Type)).

?DOC("Whether the elements are in row-major order with no gaps.").
-spec is_contiguous(mat()) -> boolean().
is_contiguous(Mat) -> ?RUN(?MAT:'contiguous?'(Mat)).

%% Bare pointers

?DOC("Like `to_pointer/3`, with no options.").
-spec to_pointer(mat(), pointer_mode()) -> result([byte()]).
to_pointer(Mat, Mode) -> to_pointer(Mat, Mode, []).

?DOC(
    "A bare pointer as a list of bytes: 8 for `local`, and 64 for `cuda_ipc`, which needs a GPU.\n"
    "\n"
    "It pins the memory until `unpin/1`, `release/1` or the caller's exit. The pin must outlive\n"
    "every user of the pointer. See `GpuMat.to_pointer/3`."
).
-spec to_pointer(mat(), pointer_mode(), options()) -> result([byte()]).
to_pointer(Mat, Mode, Options) -> ?RUN(?MAT:to_pointer(Mat, Mode, options(Options))).

?DOC("Like `with_pointer/4`, with no options.").
-spec with_pointer(mat(), pointer_mode(), fun(([byte()]) -> Value)) -> result(Value).
with_pointer(Mat, Mode, Fun) -> with_pointer(Mat, Mode, [], Fun).

?DOC("Calls `Fun` with a pointer that is valid for the call. See `GpuMat.with_pointer/4`.").
-spec with_pointer(mat(), pointer_mode(), options(), fun(([byte()]) -> Value)) -> result(Value).
with_pointer(Mat, Mode, Options, Fun) -> ?RUN(?MAT:with_pointer(Mat, Mode, options(Options), Fun)).

?DOC("Removes the caller's pin on the mat, if any.").
-spec unpin(mat()) -> status().
unpin(Mat) -> unpin(Mat, self()).

?DOC("Removes the pin that `Pid` holds on the mat, if any.").
-spec unpin(mat(), pid()) -> status().
unpin(Mat, Pid) -> ?RUN(?MAT:unpin(Mat, Pid)).

?DOC("Like `from_pointer/4`, with no options.").
-spec from_pointer(pointer(), type(), shape()) -> result(mat()).
from_pointer(Pointer, Type, Shape) -> from_pointer(Pointer, Type, Shape, []).

?DOC("Wraps the memory behind a bare pointer. See `GpuMat.from_pointer/4`.").
-spec from_pointer(pointer(), type(), shape(), options()) -> result(mat()).
from_pointer(Pointer, Type, Shape, Options) ->
    ?RUN(?MAT:from_pointer(Pointer, Type, Shape, options(Options))).

%% Handles

?DOC("Like `share/2`, with no options.").
-spec share(mat()) -> result(handle()).
share(Mat) -> share(Mat, []).

?DOC("A handle that any process on any node can open. See `GpuMat.share/2`.").
-spec share(mat(), options()) -> result(handle()).
share(Mat, Options) -> ?RUN(?MAT:share(Mat, options(Options))).

?DOC("Like `open/2`, with no options.").
-spec open(handle()) -> result(mat()).
open(Handle) -> open(Handle, []).

?DOC("Opens a handle. See `GpuMat.open/2`.").
-spec open(handle(), options()) -> result(mat()).
open(Handle, Options) -> ?RUN(?MAT:open(Handle, options(Options))).

?DOC("Like `with_open/3`, with no options.").
-spec with_open(handle(), fun((mat()) -> Value)) -> result(Value).
with_open(Handle, Fun) -> with_open(Handle, [], Fun).

?DOC("Opens a handle, calls `Fun`, and releases the mat. See `GpuMat.with_open/3`.").
-spec with_open(handle(), options(), fun((mat()) -> Value)) -> result(Value).
with_open(Handle, Options, Fun) -> ?RUN(?MAT:with_open(Handle, options(Options), Fun)).

?DOC("Like `revoke/2`, with no options.").
-spec revoke(handle() | mat()) -> status().
revoke(HandleOrMat) -> revoke(HandleOrMat, []).

?DOC("Ends the opens that a handle, or a mat's handles, have left. See `GpuMat.revoke/2`.").
-spec revoke(handle() | mat(), options()) -> status().
revoke(HandleOrMat, Options) -> ?RUN(?MAT:revoke(HandleOrMat, options(Options))).

?DOC("Like `share_all/2`, with no options.").
-spec share_all(term()) -> result(term()).
share_all(Term) -> share_all(Term, []).

?DOC("The term with a handle in place of each mat. See `GpuMat.share_all/2`.").
-spec share_all(term(), options()) -> result(term()).
share_all(Term, Options) -> ?RUN(?MAT:share_all(Term, options(Options))).

?DOC("Like `open_all/2`, with no options.").
-spec open_all(term()) -> result(term()).
open_all(Term) -> open_all(Term, []).

?DOC("The term with a mat in place of each handle. See `GpuMat.open_all/2`.").
-spec open_all(term(), options()) -> result(term()).
open_all(Term, Options) -> ?RUN(?MAT:open_all(Term, options(Options))).

?DOC("Like `revoke_all/2`, with no options.").
-spec revoke_all(term()) -> status().
revoke_all(Term) -> revoke_all(Term, []).

?DOC("Revokes every handle in a term. See `GpuMat.revoke_all/2`.").
-spec revoke_all(term(), options()) -> status().
revoke_all(Term, Options) -> ?RUN(?MAT:revoke_all(Term, options(Options))).

?DOC("The handle as bytes, which Python's `gpu_mat.open` takes.").
-spec handle_to_binary(handle()) -> binary().
handle_to_binary(Handle) -> ?RUN('Elixir.GpuMat.Handle':to_binary(Handle)).

?DOC("Reads the result of `handle_to_binary/1`, or of Python's `gpu_mat.share`.").
-spec handle_from_binary(binary()) -> result(handle()).
handle_from_binary(Binary) -> ?RUN('Elixir.GpuMat.Handle':from_binary(Binary)).

?DOC(
    "Sends the caller `{gpu_mat_owner_down, Reference}` when the OS process that owns the mat's\n"
    "memory has ended. See `GpuMat.monitor/1`."
).
-spec monitor_owner(mat()) -> reference() | {error, error()}.
monitor_owner(Mat) -> ?RUN(?MAT:monitor(Mat)).

?DOC("Ends a monitor, and removes its message if that has arrived.").
-spec demonitor_owner(reference()) -> ok.
demonitor_owner(Reference) -> ?RUN(?MAT:demonitor(Reference)).

?DOC("Like `drain/2`, with no options.").
-spec drain(timeout()) -> status().
drain(Timeout) -> drain(Timeout, []).

?DOC("Waits until this node's handles are opened, revoked or expired. See `GpuMat.drain/2`.").
-spec drain(timeout(), options()) -> status().
drain(Timeout, Options) -> ?RUN(?MAT:drain(Timeout, options(Options))).

%% Messages

?DOC("Like `send/3`, with no options.").
-spec send(destination(), mat() | map() | list() | tuple()) -> status().
send(To, Mats) -> send(To, Mats, []).

?DOC(
    "Shares a mat, or every mat in a term, and sends `{gpu_mat, Handles, Meta}`.\n"
    "\n"
    "A `gen_server` matches that in `handle_info/2` and calls `open_all/1`. In the message, a `meta`\n"
    "that is absent or `undefined` is Elixir's `nil`. See `GpuMat.Cluster.send/3`."
).
-spec send(destination(), mat() | map() | list() | tuple(), options()) -> status().
send(To, Mats, Options) -> ?RUN(?CLUSTER:send(To, Mats, options(Options))).

?DOC("Like `recv/1`, with no options. It waits 5,000 ms.").
-spec recv() -> {ok, Mats :: term(), Meta :: term()} | {error, error()}.
recv() -> recv([]).

?DOC(
    "Waits for a message from `send/3` and opens its handles. Takes a timeout, or options.\n"
    "\n"
    "`Meta` is `undefined` if none was sent. See `GpuMat.Cluster.recv/1`."
).
-spec recv(timeout() | options()) -> {ok, Mats :: term(), Meta :: term()} | {error, error()}.
recv(TimeoutOrOptions) ->
    case ?RUN(?CLUSTER:recv(options(TimeoutOrOptions))) of
        {ok, Mats, Meta} -> {ok, Mats, gpu_mat_terms:from_nil(Meta)};
        {error, _} = Error -> Error
    end.

%% The node

?DOC("Every GPU, then the host. See `GpuMat.devices/0`.").
-spec devices() -> [map()].
devices() -> gpu_mat_terms:from_elixir(?MAT:devices()).

?DOC("This node's counters. See `GpuMat.stats/0`.").
-spec stats() -> #{atom() => non_neg_integer()}.
stats() -> ?MAT:stats().

?DOC("Like `buffers/1`, with no options.").
-spec buffers() -> [map()].
buffers() -> buffers([]).

?DOC("This node's live buffers and who holds them. See `GpuMat.buffers/1`.").
-spec buffers(options()) -> [map()].
buffers(Options) ->
    [
        maps:map(fun(_Key, Value) -> gpu_mat_terms:from_nil(Value) end, Buffer)
     || Buffer <- ?RUN(?MAT:buffers(options(Options)))
    ].

?DOC("Frees the cache of unused blocks.").
-spec trim() -> ok.
trim() -> ?MAT:trim().

?DOC("Like `doctor/1`, with no options.").
-spec doctor() -> status().
doctor() -> doctor([]).

?DOC(
    "Checks this machine, and prints what it finds. The options are `node` and `python`.\n"
    "See `GpuMat.doctor/2`."
).
-spec doctor(options()) -> status().
doctor(Options) ->
    ?RUN(begin
        Given = gpu_mat_terms:options(Options, fun doctor_option/2),
        ?MAT:doctor(proplists:get_value(node, Given, nil), proplists:delete(node, Given))
    end).

doctor_option(python, Command) -> gpu_mat_terms:command(Command);
doctor_option(_Key, Value) -> gpu_mat_terms:to_nil(Value).

?DOC("An error as a string, for `~ts`. It takes the errors of `m:gpu_mat_python` too.").
-spec format_error(error()) -> string().
format_error(#{reason := Reason, message := Message}) ->
    lists:flatten(io_lib:format("~ts (~tw)", [Message, Reason])).

-module(gpu_mat_python).
-include("gpu_mat_internal.hrl").
?MODULEDOC(
    "`GpuMat.Python` for Erlang: a pool of Python processes that run a script's functions.\n"
    "\n"
    "```erlang\n"
    "{ok, Pool} = gpu_mat_python:start_link([{module, \"math\"}]),\n"
    "{ok, 2.0} = gpu_mat_python:call(Pool, sqrt, [4]).\n"
    "```\n"
    "\n"
    "Options are a proplist or a map. Paths, names and variables in them may be strings.\n"
    "Errors are those of `m:gpu_mat`.\n"
    "\n"
    "Arguments, results, `kwargs` and `init` hold the values of a `GpuMat.Message`, and:\n"
    "\n"
    "| Erlang | Python |\n"
    "|---|---|\n"
    "| `undefined` | `None`, both ways. `nil` is sent as `None` too |\n"
    "| A UTF-8 binary, or `{string, Chars}` | `str`, which comes back as a binary |\n"
    "| Any list, so also `\"hi\"` | `list`: here `[104, 105]` |\n"
).

-export([start_link/1, child_spec/1, stop/1, reload/1, reload/2, info/1, is_ready/1]).
-export([call/3, call/4, object/3, object/4, close/1, close/2]).
-export([stream/3, stream/4, next/1, fold/3, to_list/1]).

-export_type([pool/0, object/0, stream/0, name/0]).

-import(gpu_mat_terms, [text/1, to_nil/1, to_elixir/1, from_elixir/1]).

-define(PYTHON, 'Elixir.GpuMat.Python').

%% `resume` is the suspended reduction of the Elixir stream.
-record(gpu_mat_stream, {resume :: fun(({cont | halt, term()}) -> term())}).

-type pool() :: gpu_mat:destination() | {distributed, term()}.
-type object() :: 'Elixir.GpuMat.Python.Object':t().
-type name() :: atom() | unicode:chardata().
-opaque stream() :: #gpu_mat_stream{}.

%% Pools

?DOC(
    "Starts a pool, and returns when every worker has run `setup`. It starts the `gpu_mat`\n"
    "application if that is not running.\n"
    "\n"
    "The options are those of `GpuMat.Python`. `name` may also be `{local, Name}`, and `python`\n"
    "is a string or a list of strings, such as `[\"uv\", \"run\", \"python\"]`."
).
-spec start_link(gpu_mat:options()) -> {ok, pid()} | {error, gpu_mat:error() | term()}.
start_link(Options) ->
    case application:ensure_all_started(gpu_mat) of
        {ok, _} -> ?RUN(?PYTHON:start_link(options(Options)));
        {error, _} = Error -> Error
    end.

?DOC("A pool's child specification, whose id is its `name`. See `GpuMat.Python.child_spec/1`.").
-spec child_spec(gpu_mat:options()) ->
    #{id := term(), start := {module(), atom(), [term()]}, shutdown := timeout()}.
child_spec(Options) -> ?RUN(?PYTHON:child_spec(options(Options))).

?DOC("Stops a pool that has no supervisor. Its calls have `shutdown` ms to finish.").
-spec stop(gpu_mat:destination()) -> ok.
stop(Pool) -> gen_server:stop(Pool).

?DOC("Like `reload/2`, with no options.").
-spec reload(pool()) -> gpu_mat:status().
reload(Pool) -> reload(Pool, []).

?DOC("Replaces the workers one at a time, while calls go on. See `GpuMat.Python.reload/2`.").
-spec reload(pool(), gpu_mat:options()) -> gpu_mat:status().
reload(Pool, Options) -> ?RUN(?PYTHON:reload(Pool, options(Options))).

?DOC("The pool's workers, queue and restarts. See `GpuMat.Python.info/1`.").
-spec info(pool()) -> #{atom() => term()} | {error, gpu_mat:error()}.
info(Pool) -> from_elixir(?RUN(?PYTHON:info(Pool))).

?DOC("Whether the pool has a worker that has run `setup`, and is not stopping.").
-spec is_ready(pool()) -> boolean().
is_ready(Pool) -> ?RUN(?PYTHON:'ready?'(Pool)).

%% Calls and objects

?DOC("Like `call/4`, with no options.").
-spec call(pool() | object(), name(), list()) -> gpu_mat:result(term()).
call(Pool, Function, Args) -> call(Pool, Function, Args, []).

?DOC("Calls a function of the script, or a method of an object. See `GpuMat.Python.call/4`.").
-spec call(pool() | object(), name(), list(), gpu_mat:options()) -> gpu_mat:result(term()).
call(Pool, Function, Args, Options) ->
    case ?RUN(?PYTHON:call(Pool, text(Function), to_elixir(Args), options(Options))) of
        {ok, Result} -> {ok, from_elixir(Result)};
        {error, _} = Error -> Error
    end.

?DOC("Like `object/4`, with no options.").
-spec object(pool(), name(), list()) -> gpu_mat:result(object()).
object(Pool, Class, Args) -> object(Pool, Class, Args, []).

?DOC(
    "Calls a class, and keeps the result in its worker until `close/1` or the caller's exit.\n"
    "\n"
    "`call/4` and `stream/4` take the object in the place of a pool. See `GpuMat.Python.object/4`."
).
-spec object(pool(), name(), list(), gpu_mat:options()) -> gpu_mat:result(object()).
object(Pool, Class, Args, Options) ->
    ?RUN(?PYTHON:object(Pool, text(Class), to_elixir(Args), options(Options))).

?DOC("Ends an object, or a stream. Give it the stream that `next/1` returned last.").
-spec close(object() | stream()) -> gpu_mat:status().
close(#gpu_mat_stream{resume = Resume}) ->
    _ = Resume({halt, none}),
    ok;
close(Object) ->
    close(Object, []).

?DOC("Ends an object, after the calls that it has been sent. See `GpuMat.Python.close/2`.").
-spec close(object(), gpu_mat:options()) -> gpu_mat:status().
close(Object, Options) -> ?RUN(?PYTHON:close(Object, options(Options))).

%% Streams

?DOC("Like `stream/4`, with no options.").
-spec stream(pool() | object(), name(), list()) -> stream().
stream(Pool, Function, Args) -> stream(Pool, Function, Args, []).

?DOC(
    "What a Python generator yields, for `next/1`, `fold/3` or `to_list/1`.\n"
    "\n"
    "The generator starts when the first item is asked for. It ends with its last item, an error,\n"
    "`close/1`, or the exit of the process that started it. See `GpuMat.Python.stream/4`."
).
-spec stream(pool() | object(), name(), list(), gpu_mat:options()) -> stream().
stream(Pool, Function, Args, Options) ->
    Items = ?RUN(?PYTHON:stream(Pool, text(Function), to_elixir(Args), options(Options))),
    Suspend = fun(Item, _) -> {suspend, Item} end,
    #gpu_mat_stream{resume = fun(Order) -> 'Elixir.Enumerable':reduce(Items, Order, Suspend) end}.

?DOC(
    "The next item, and the stream to go on with. Use each stream once.\n"
    "\n"
    "After `done` or an error, the generator is closed."
).
-spec next(stream()) -> {ok, term(), stream()} | done | {error, gpu_mat:error()}.
next(#gpu_mat_stream{resume = Resume}) ->
    case ?RUN(step(Resume)) of
        {suspended, Item, Rest} -> {ok, from_elixir(Item), #gpu_mat_stream{resume = Rest}};
        {error, _} = Error -> Error;
        {_HaltedOrDone, none} -> done
    end.

step(Resume) ->
    try
        Resume({cont, none})
    catch
        error:#{'__struct__' := 'Elixir.GpuMat.Error'} = Error -> {error, Error}
    end.

?DOC("Folds over the items that are left. If `Fun` throws or fails, the stream is closed.").
-spec fold(fun((term(), Acc) -> Acc), Acc, stream()) -> gpu_mat:result(Acc).
fold(Fun, Acc, Stream) ->
    case next(Stream) of
        {ok, Item, Rest} ->
            try Fun(Item, Acc) of
                Next -> fold(Fun, Next, Rest)
            catch
                Class:Reason:Stack ->
                    ok = close(Rest),
                    erlang:raise(Class, Reason, Stack)
            end;
        done ->
            {ok, Acc};
        {error, _} = Error ->
            Error
    end.

?DOC("All the items that are left.").
-spec to_list(stream()) -> gpu_mat:result(list()).
to_list(Stream) ->
    case fold(fun(Item, Items) -> [Item | Items] end, [], Stream) of
        {ok, Items} -> {ok, lists:reverse(Items)};
        {error, _} = Error -> Error
    end.

%% Options

options(Options) -> gpu_mat_terms:options(Options, fun option/2).

option(name, {local, Name}) -> Name;
option(Key, Text) when Key =:= script; Key =:= module; Key =:= cd -> text(Text);
option(python, Command) -> gpu_mat_terms:command(Command);
option(env, Variables) -> named(Variables, fun variable/1);
option(init, Load) when is_function(Load, 0) -> fun() -> to_elixir(Load()) end;
option(init, Term) -> to_elixir(Term);
option(kwargs, Kwargs) -> named(Kwargs, fun gpu_mat_terms:to_elixir/1);
option(batch, Functions) -> named(Functions, fun batch/1);
option(_Key, Value) -> to_nil(Value).

%% For a proplist or a map whose keys are text.
named(Pairs, Convert) when is_map(Pairs) ->
    named(maps:to_list(Pairs), Convert);
named([Flag | Pairs], Convert) when is_atom(Flag) ->
    named([{Flag, true} | Pairs], Convert);
named([{Name, Value} | Pairs], Convert) ->
    [{text(Name), Convert(Value)} | named(Pairs, Convert)];
named(Other, _Convert) ->
    Other.

%% `false` removes a variable, as it does for open_port/2.
variable(false) -> nil;
variable(Value) -> text(Value).

batch(true) -> [];
batch(Options) -> gpu_mat_terms:options(Options, fun batch_option/2).

%% A batch's callbacks see the values as its callers do.
batch_option(prepare, Prepare) when is_function(Prepare, 1) ->
    fun(Args) ->
        case Prepare(from_elixir(Args)) of
            {Sent, Context} -> {to_elixir(Sent), Context};
            Sent -> to_elixir(Sent)
        end
    end;
batch_option(finish, Finish) when is_function(Finish, 2) ->
    fun(Result, Context) -> Finish(from_elixir(Result), gpu_mat_terms:from_nil(Context)) end;
batch_option(_GroupByOrCost, Weigh) when is_function(Weigh, 1) ->
    fun(Args) -> Weigh(from_elixir(Args)) end;
batch_option(_Key, Value) ->
    to_nil(Value).

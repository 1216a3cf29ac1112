%% Translates options, values and errors between Erlang's conventions and Elixir's. The Elixir modules
%% do the checking, so whatever is not understood here is passed on as it is.
-module(gpu_mat_terms).
-include("gpu_mat_internal.hrl").
?MODULEDOC(false).

-export([run/2, format_error/2, options/1, options/2, text/1, command/1]).
-export([to_nil/1, from_nil/1, to_elixir/1, from_elixir/1]).

-spec run(mfa(), fun(() -> term())) -> term().
run({Module, Function, Arity}, Call) ->
    try Call() of
        {error, #{'__struct__' := 'Elixir.GpuMat.Error'} = Error} -> {error, plain(Error)};
        Result -> Result
    catch
        error:#{'__struct__' := 'Elixir.ArgumentError', message := Message}:Stack ->
            Info = {error_info, #{module => ?MODULE, cause => Message}},
            erlang:raise(error, badarg, [{Module, Function, Arity, [Info]} | callers(Stack)])
    end.

plain(Error) ->
    Fields = maps:without(['__struct__', '__exception__'], Error),
    maps:filter(fun(_Key, Value) -> Value =/= nil end, Fields).

%% The frames below run/2. A deep stack may have been cut above it.
callers([{?MODULE, run, _, _} | Callers]) -> Callers;
callers([_ | Stack]) -> callers(Stack);
callers([]) -> [].

%% The shell and the logger call this to explain a badarg.
-spec format_error(term(), erlang:stacktrace()) -> #{general := string()}.
format_error(_Reason, [{_, _, _, Location} | _]) ->
    #{cause := Message} = proplists:get_value(error_info, Location),
    #{general => unicode:characters_to_list(Message)}.

-spec options(term()) -> term().
options(Options) -> options(Options, fun(_Key, Value) -> to_nil(Value) end).

%% A keyword list for a proplist or a map, with each value passed through Convert.
-spec options(term(), fun((term(), term()) -> term())) -> term().
options(Options, Convert) when is_map(Options) ->
    options(maps:to_list(Options), Convert);
options([Flag | Options], Convert) when is_atom(Flag) ->
    options([{Flag, true} | Options], Convert);
options([{Key, Value} | Options], Convert) ->
    [{Key, Convert(Key, Value)} | options(Options, Convert)];
options(Other, _Convert) ->
    Other.

%% For the places that take only text, such as a path or a name. A list is a string there.
-spec text(term()) -> term().
text(Chars) when is_list(Chars) ->
    try unicode:characters_to_binary(Chars) of
        Text when is_binary(Text) -> Text;
        _Invalid -> Chars
    catch
        error:badarg -> Chars
    end;
text(Other) ->
    to_nil(Other).

%% A program, or a list of a program and its arguments.
-spec command(term()) -> term().
command([Word | _] = Words) when length(Words) > 0, (is_list(Word) orelse is_binary(Word)) ->
    lists:map(fun text/1, Words);
command(Program) ->
    text(Program).

-spec to_nil(term()) -> term().
to_nil(undefined) -> nil;
to_nil(Other) -> Other.

-spec from_nil(term()) -> term().
from_nil(nil) -> undefined;
from_nil(Other) -> Other.

%% For a value that Python gets. A list stays a list, since [104, 105] may be text or two numbers.
-spec to_elixir(term()) -> term().
to_elixir(undefined) ->
    nil;
to_elixir({string, Chars} = Tagged) when is_list(Chars); is_binary(Chars) ->
    case text(Chars) of
        Text when is_binary(Text) -> Text;
        _ -> malformed(<<"{string, Chars} to hold Unicode characters">>, Tagged)
    end;
to_elixir(Term) ->
    inside(fun to_elixir/1, Term).

-spec from_elixir(term()) -> term().
from_elixir(nil) -> undefined;
from_elixir(Term) -> inside(fun from_elixir/1, Term).

inside(Convert, [Head | Tail]) ->
    [Convert(Head) | inside(Convert, Tail)];
inside(Convert, Tuple) when is_tuple(Tuple) ->
    list_to_tuple(inside(Convert, tuple_to_list(Tuple)));
inside(_Convert, #{'__struct__' := _} = MatOrHandle) ->
    MatOrHandle;
inside(Convert, Map) when is_map(Map) ->
    case maps:from_list([{Convert(Key), Convert(Value)} || {Key, Value} <- maps:to_list(Map)]) of
        New when map_size(New) =:= map_size(Map) -> New;
        _ -> malformed(<<"keys that differ in Python too">>, maps:keys(Map))
    end;
inside(_Convert, Other) ->
    Other.

-spec malformed(binary(), term()) -> no_return().
malformed(Expected, Got) -> 'Elixir.GpuMat.Args.Options':'malformed!'(Expected, Got).

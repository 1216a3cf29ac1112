%% erlang_test.exs runs these on the default device, in the project's folder.
-module(gpu_mat_python_tests).
-behaviour(supervisor).
-include_lib("eunit/include/eunit.hrl").

-export([init/1]).

-import(gpu_mat_python, [call/3, call/4, stream/3, stream/4, next/1]).

-define(SCRIPT, {script, "test/erlang/script.py"}).
-define(assertReason(Reason, Call), ?assertMatch({error, #{reason := Reason}}, Call)).

init(Children) -> {ok, {#{}, Children}}.

start(Options) ->
    {ok, Pool} = gpu_mat_python:start_link(Options),
    Pool.

pool_test_() ->
    Tests = [
        fun undefined_is_none_both_ways/1,
        fun a_list_is_never_taken_for_text/1,
        fun what_cannot_be_sent_is_a_badarg/1,
        fun mats_go_both_ways/1,
        fun an_exception_is_matched_and_printed/1,
        fun a_stream_is_stepped/1,
        fun a_stream_is_folded/1,
        fun a_stream_is_closed/1,
        fun an_object_keeps_its_state/1
    ],
    Each = fun(Pool) -> [{timeout, 60, {with, Pool, [Test]}} || Test <- Tests] end,
    {setup, fun() -> start([?SCRIPT]) end, fun gpu_mat_python:stop/1, Each}.

undefined_is_none_both_ways(Pool) ->
    Nested = {undefined, [#{undefined => undefined}]},
    ?assertEqual({ok, Nested}, call(Pool, echo, [Nested])),
    [
        ?assertEqual(
            {ok, <<"(((None, [{None: None}]),), {'a': None})">>},
            call(Pool, show, [Nested], [{kwargs, Kwargs}])
        )
     || Kwargs <- [[{a, undefined}], #{"a" => undefined}]
    ],
    ?assertEqual({ok, <<"undefined">>}, call(Pool, "echo", [<<"undefined">>])).

a_list_is_never_taken_for_text(Pool) ->
    Args = ["hi", "", <<"hi">>, {string, ["h", <<"i">>]}, {string, ""}, {bytes, <<"hi">>}],
    Shown = <<"(([104, 105], [], 'hi', 'hi', '', b'hi'), {})">>,
    ?assertEqual({ok, Shown}, call(Pool, <<"show">>, Args)),
    ?assertEqual({ok, <<"é€"/utf8>>}, call(Pool, echo, [{string, "é€"}])).

what_cannot_be_sent_is_a_badarg(Pool) ->
    [
        ?assertMatch({match, _}, re:run(gpu_mat_tests:explanation(Call), Words, [unicode]))
     || {Call, Words} <- [
            {fun() -> call(Pool, echo, [self()]) end, "no value like"},
            {fun() -> call(Pool, echo, [{string, [-1]}]) end, "Unicode"},
            {fun() -> call(Pool, echo, [#{undefined => 1, nil => 2}]) end, "keys that differ"},
            {fun() -> call(Pool, echo, 1) end, "a list of arguments"},
            {fun() -> call(Pool, [echo], [1]) end, "a function's name"},
            {fun() -> next(stream(Pool, count, [self()])) end, "no value like"},
            {fun() -> gpu_mat_python:start_link([]) end, ":script or :module"}
        ]
    ].

mats_go_both_ways(Pool) ->
    {ok, Mat} = gpu_mat:upload(<<1, 2, 3>>, u8, {3}),
    {ok, #{<<"tail">> := Tail}} = call(Pool, echo, [#{tail => gpu_mat:slice(Mat, [{1, 2}])}]),
    ?assertEqual({ok, <<2, 3>>}, gpu_mat:download(Tail)),
    ok = gpu_mat:release_all([Mat, Tail]).

an_exception_is_matched_and_printed(Pool) ->
    {error, Error} = gpu_mat_python:to_list(stream(Pool, count, [1], #{kwargs => [fail]})),
    ?assertMatch(#{reason := python, exception := <<"ValueError">>}, Error),
    ?assertNotEqual(nomatch, string:find(gpu_mat:format_error(Error), "héllo")),
    ?assertMatch({error, #{exception := <<"KeyError">>}}, call(Pool, get, [absent])).

a_stream_is_stepped(Pool) ->
    {ok, 0, Second} = next(stream(Pool, count, [2])),
    {ok, 1, Last} = next(Second),
    ?assertEqual(done, next(Last)),
    ?assertEqual(done, next(stream(Pool, count, [0]))),
    ?assertReason(unreachable, next(stream(no_pool, count, [1]))).

a_stream_is_folded(Pool) ->
    ?assertEqual({ok, 10}, gpu_mat_python:fold(fun erlang:'+'/2, 0, stream(Pool, count, [5]))),
    {ok, 0, Rest} = next(stream(Pool, count, [3])),
    ?assertEqual({ok, [1, 2]}, gpu_mat_python:to_list(Rest)).

%% The one worker answers a call only after the generator before it has ended.
a_stream_is_closed(Pool) ->
    Long = stream(Pool, count, [1000000], [{timeout, infinity}]),
    ok = gpu_mat_python:close(Long),
    {ok, 0, Rest} = next(Long),
    ok = gpu_mat_python:close(Rest),
    ok = gpu_mat_python:close(Rest),
    ?assertEqual({ok, 0}, call(Pool, get, [open])),
    ?assertThrow(0, gpu_mat_python:fold(fun(Item, _) -> throw(Item) end, none, Long)),
    ?assertEqual({ok, 0}, call(Pool, get, [open])).

an_object_keeps_its_state(Pool) ->
    {ok, Stack} = gpu_mat_python:object(Pool, "Stack", [undefined, 1, 2]),
    ?assertEqual({ok, 2}, call(Stack, pop, [])),
    ?assertEqual({ok, [undefined, 1]}, gpu_mat_python:to_list(stream(Stack, each, []))),
    ok = gpu_mat_python:close(Stack),
    ?assertReason(closed, call(Stack, pop, [])).

any_module_is_a_pool_test() ->
    {ok, Pool} = gpu_mat_python:start_link([{module, "math"}]),
    ?assertEqual({ok, 2.0}, gpu_mat_python:call(Pool, sqrt, [4])),
    ok = gpu_mat_python:reload(Pool, [{module, "statistics"}]),
    ?assertEqual({ok, 2}, call(Pool, median, [[1, 5, 2]])),
    ok = gpu_mat_python:stop(Pool),
    ?assertNot(gpu_mat_python:is_ready(Pool)),
    ?assertReason(unreachable, gpu_mat_python:info(Pool)),
    ?assertReason(python, gpu_mat_python:start_link([{module, "no_such_module"}])).

paths_and_variables_are_strings_test() ->
    Pool = start(#{
        script => "script.py",
        cd => filename:join("test", "erlang"),
        python => ["env", "BY_COMMAND=1", <<"python3">>],
        env => [{"WORD", "text"}, {"EMPTY", ""}, {"HOME", false}],
        init => fun() -> [undefined, {string, "a"}] end
    }),
    ?assertEqual(
        [{ok, <<"1">>}, {ok, <<"text">>}, {ok, <<>>}, {ok, undefined}],
        [call(Pool, variable, [Name]) || Name <- ['BY_COMMAND', 'WORD', 'EMPTY', 'HOME']]
    ),
    ?assertEqual({ok, [undefined, <<"a">>]}, call(Pool, get, [init])),
    ok = gpu_mat_python:stop(Pool).

a_supervisor_restarts_a_pool_test() ->
    Options = [{name, {local, model}}, ?SCRIPT, {python, "python3"}, {init, [undefined]}],
    {ok, Supervisor} = supervisor:start_link(?MODULE, [gpu_mat_python:child_spec(Options)]),
    ok = supervisor:terminate_child(Supervisor, model),
    ?assertNot(gpu_mat_python:is_ready(model)),
    {ok, _} = supervisor:restart_child(Supervisor, model),
    ?assert(gpu_mat_python:is_ready(model)),
    ?assertEqual({ok, [undefined]}, call(model, get, [init])),
    ?assertMatch(#{workers := [#{os_pid := Pid}]} when is_integer(Pid), gpu_mat_python:info(model)),
    ok = gen_server:stop(Supervisor).

a_batch_sees_undefined_test() ->
    Batch = #{
        group_by => fun([[undefined | _]]) -> same end,
        prepare => fun([[undefined, 1]]) -> {[[1, undefined]], context} end,
        finish => fun([false, undefined], context) -> [first, undefined] end
    },
    Pool = start([?SCRIPT, {batch, [echo, {"are_none", Batch}]}]),
    ?assertEqual({ok, [first, undefined]}, call(Pool, are_none, [[undefined, 1]])),
    ?assertEqual({ok, [undefined]}, call(Pool, echo, [[undefined]])),
    ok = gpu_mat_python:stop(Pool).

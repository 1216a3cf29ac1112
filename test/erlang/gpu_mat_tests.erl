%% erlang_test.exs runs these on the default device, with one other node connected.
-module(gpu_mat_tests).
-include_lib("eunit/include/eunit.hrl").

-export([explanation/1]).

-define(assertReason(Reason, Call), ?assertMatch({error, #{reason := Reason}}, Call)).

%% What the shell prints for the badarg that Fun raises.
explanation(Fun) ->
    try Fun() of
        Result -> error({no_badarg, Result})
    catch
        error:badarg:Stack ->
            unicode:characters_to_list(erl_error:format_exception(error, badarg, Stack))
    end.

peer() ->
    {ok, Node} = application:get_env(gpu_mat_tests, peer),
    Node.

grid() ->
    {ok, Mat} = gpu_mat:from_list([[0, 1, 2, 3], [4, 5, 6, 7]], u8),
    Mat.

values(Mat) ->
    {ok, Values} = gpu_mat:to_list(Mat),
    Values.

a_mat_goes_to_another_node_test() ->
    Node = peer(),
    {ok, Mat} = gpu_mat:upload(<<1, 2, 3>>, u8, {3}),
    case gpu_mat:info(Mat) of
        #{device := host} ->
            ?assertReason(not_exportable, gpu_mat:to_pointer(Mat, cuda_ipc));
        #{device := {cuda, _}} ->
            {ok, Bytes} = gpu_mat:to_pointer(Mat, cuda_ipc),
            ?assertEqual(64, length(Bytes)),
            Read = fun() ->
                {ok, Same} = gpu_mat:from_pointer(Bytes, u8, {3}),
                {gpu_mat:download(Same), gpu_mat:release(Same)}
            end,
            ?assertEqual({{ok, <<1, 2, 3>>}, ok}, erpc:call(Node, Read))
    end,
    {ok, Handle} = gpu_mat:share(gpu_mat:slice(Mat, [{0, 1}])),
    Download = fun(M) -> {ok, B} = gpu_mat:download(M), B end,
    ?assertEqual({ok, <<1, 2>>}, erpc:call(Node, gpu_mat, with_open, [Handle, Download])),
    ok = gpu_mat:release(Mat).

memory_is_written_and_read_test() ->
    {ok, Mat} = gpu_mat:new(u8, {2, 2}),
    ?assertEqual({ok, <<0, 0, 0, 0>>}, gpu_mat:download(Mat)),
    ok = gpu_mat:write(Mat, ["ab", <<"cd">>]),
    {ok, Clone} = gpu_mat:clone(Mat),
    ok = gpu_mat:fill(Mat, [1, 2]),
    ok = gpu_mat:copy(gpu_mat:slice(Mat, [0]), gpu_mat:slice(Clone, [1])),
    ok = gpu_mat:synchronize(Clone),
    ?assertEqual({ok, <<"ab", 1, 2>>}, gpu_mat:download(Clone)),
    {ok, Floats} = gpu_mat:convert(Mat, f32, [{scale, 0.5}]),
    ?assertEqual([[0.5, 1.0], [0.5, 1.0]], values(Floats)),
    {ok, Long} = gpu_mat:concatenate([Mat, Clone]),
    {ok, Deep} = gpu_mat:stack([Mat, Clone]),
    ?assertEqual({{4, 2}, {2, 2, 2}}, {gpu_mat:shape(Long), gpu_mat:shape(Deep)}),
    {ok, Kept} = gpu_mat:retain(Mat),
    ok = gpu_mat:release_all([Mat, #{clone => Clone}]),
    ?assertReason(released, gpu_mat:download(Clone)),
    ?assertEqual([[1, 2], [1, 2]], values(Kept)).

options_are_a_proplist_or_a_map_test() ->
    Info = #{
        type => bf16,
        shape => {2, 3},
        strides => {16, 2},
        offset => 0,
        device => host,
        access => write,
        origin => allocated
    },
    [
        begin
            {ok, Mat} = gpu_mat:new(bf16, {2, 3}, Options),
            ?assertEqual(Info, gpu_mat:info(Mat))
        end
     || Options <- [
            [zero, {device, host}, {pitch, 16}, {pitch, 32}],
            #{device => host, pitch => 16, stream => undefined}
        ]
    ].

views_test() ->
    Mat = grid(),
    ?assertEqual([[1, 2], [5, 6]], values(gpu_mat:slice(Mat, [all, {1, 2}]))),
    ?assertEqual([5, 7], values(gpu_mat:slice(Mat, [-1, {1, -1, 2}]))),
    ?assertEqual([2, 3], values(gpu_mat:slice(Mat, [0, {-2, -1}]))),
    ?assertEqual({0, 4}, gpu_mat:shape(gpu_mat:slice(Mat, [{1, 0}]))),
    Turned = gpu_mat:permute(Mat, [1, 0]),
    ?assertEqual([[0, 4], [1, 5], [2, 6], [3, 7]], values(Turned)),
    ?assertEqual([true, false], [gpu_mat:is_contiguous(It) || It <- [Mat, Turned]]),
    ?assertEqual({4, 2}, gpu_mat:shape(gpu_mat:reshape(Mat, {auto, 2}))),
    ?assertMatch(#{type := u32, shape := {2, 1}}, gpu_mat:info(gpu_mat:bitcast(Mat, u32))).

a_malformed_argument_is_a_badarg_that_is_explained_test() ->
    Mat = grid(),
    [
        ?assertMatch({match, _}, re:run(explanation(Call), Words))
     || {Call, Words} <- [
            {fun() -> gpu_mat:slice(Mat, [{0, 2}]) end, "(?s)gpu_mat:slice/2.*axis of size 2"},
            {fun() -> gpu_mat:slice(Mat, [{0, 1, 0}]) end, "step"},
            {fun() -> gpu_mat:slice(Mat, [{a, b}]) end, "integers"},
            {fun() -> gpu_mat:slice(Mat, rows) end, "a list of at most 2"},
            {fun() -> gpu_mat:new(u7, {1}) end, "expected a type"},
            {fun() -> gpu_mat:new(u8, {1}, [{colour, red}]) end, "unknown option :colour"},
            {fun() -> gpu_mat:new(u8, {1}, "host") end, "list of options"},
            {fun() -> gpu_mat:doctor([{python, ""}]) end, ":python"}
        ]
    ].

an_error_is_a_plain_map_test() ->
    {error, Error} = gpu_mat:recv(0),
    ?assertEqual(#{reason => timeout, message => <<"no mat arrived within 0 ms">>}, Error),
    ?assertEqual("no mat arrived within 0 ms (timeout)", gpu_mat:format_error(Error)).

a_pointer_pins_its_memory_test() ->
    {ok, Mat} = gpu_mat:upload(<<1, 2, 3>>, u8, {3}, [{label, pinned}]),
    {ok, Pointer} = gpu_mat:to_pointer(Mat, local),
    Me = self(),
    ?assertMatch([#{pins := [Me]}], gpu_mat:buffers([{label, pinned}])),
    {ok, Tail} = gpu_mat:from_pointer(Pointer, u8, {2}, [{offset, 1}]),
    ?assertEqual([2, 3], values(Tail)),
    ok = gpu_mat:unpin(Mat),
    ?assertMatch([#{pins := []}], gpu_mat:buffers(#{label => pinned})),
    ?assertEqual({ok, Pointer}, gpu_mat:with_pointer(Mat, local, fun(It) -> It end)),
    Column = gpu_mat:slice(grid(), [all, 0]),
    ?assertReason(not_contiguous, gpu_mat:with_pointer(Column, local, fun length/1)),
    ?assertEqual({ok, 8}, gpu_mat:with_pointer(Column, local, [strided], fun length/1)).

a_handle_opens_until_it_is_revoked_test() ->
    Mat = grid(),
    {ok, Handle} = gpu_mat:share(Mat, [{opens, infinity}]),
    ?assertEqual({u8, {2, 4}}, {gpu_mat:type(Handle), gpu_mat:shape(Handle)}),
    ?assertEqual({ok, Handle}, gpu_mat:handle_from_binary(gpu_mat:handle_to_binary(Handle))),
    ?assertReason(invalid_handle, gpu_mat:handle_from_binary(<<"text">>)),
    ?assertReason(shared, gpu_mat:fill(Mat, 0)),
    ?assertReason(timeout, gpu_mat:drain(0)),
    {ok, Opened} = gpu_mat:open(Handle),
    ?assertMatch(#{origin := shared, access := read}, gpu_mat:info(Opened)),
    ok = gpu_mat:demonitor_owner(gpu_mat:monitor_owner(Opened)),
    ok = gpu_mat:revoke(Handle),
    ?assertReason(expired, gpu_mat:open(Handle)),
    ok = gpu_mat:drain(infinity).

a_term_of_mats_is_shared_whole_test() ->
    {ok, Handles} = gpu_mat:share_all(#{grid => grid(), none => undefined}, [{opens, 2}]),
    {ok, #{grid := Grid, none := undefined}} = gpu_mat:open_all(Handles),
    ?assertEqual([4, 5, 6, 7], values(gpu_mat:slice(Grid, [1]))),
    ok = gpu_mat:revoke_all(Handles),
    ?assertReason(expired, gpu_mat:open_all(Handles)).

a_mat_is_moved_to_another_node_and_back_test() ->
    Me = self(),
    Echo = spawn_link(peer(), fun() ->
        {ok, Mat, #{value := Value}} = gpu_mat:recv([{timeout, infinity}]),
        ok = gpu_mat:fill(Mat, Value),
        ok = gpu_mat:send(Me, Mat, [move])
    end),
    Mat = grid(),
    ok = gpu_mat:send(Echo, Mat, [move, {meta, #{value => 9}}]),
    ?assertReason(released, gpu_mat:download(Mat)),
    {ok, Back, undefined} = gpu_mat:recv(infinity),
    ?assertEqual({ok, binary:copy(<<9>>, 8)}, gpu_mat:download(Back)),
    ?assertReason(unreachable, gpu_mat:send(nobody, Back)).

a_failed_recv_carries_the_handle_test() ->
    Mat = grid(),
    ok = gpu_mat:send(self(), Mat, #{meta => 7}),
    ok = gpu_mat:revoke(Mat),
    {error, #{reason := expired, meta := 7, handle := Handle}} = gpu_mat:recv(),
    ?assertEqual({2, 4}, gpu_mat:shape(Handle)).

the_node_is_described_test() ->
    Mat = grid(),
    ?assertMatch(#{device := host, uuid := undefined}, lists:last(gpu_mat:devices())),
    ?assertMatch(#{label := undefined, bytes := 8}, lists:last(gpu_mat:buffers())),
    ?assertMatch(#{live_bytes := Bytes} when Bytes >= 8, gpu_mat:stats()),
    ok = gpu_mat:release(Mat),
    ok = gpu_mat:trim().

%% Every way to run code, each under a stack that the BEAM prints.
-module(scenes).
-export([main/0, init/1, handle_call/3]).

-define(WORK, fun oracle:count/0).
-define(SCENE(Name, Work), Name() -> oracle:spin(Work), ok).

main() ->
    {module, _} = code:ensure_loaded(relay),
    oracle:hold(),
    [ok] = lists:map(fun(_) -> oracle:spin(?WORK), ok end, [1]),
    20000 = descend(20000),
    50 = ping(50),
    caught = rescue(),
    'größe ✓'(),
    a_function_whose_name_is_longer_than_the_sixty_four_bytes_of_a_short_binary(),
    inlines(),
    {ok, Server} = gen_server:start(?MODULE, [], []),
    ok = gen_server:call(Server, work, infinity),
    in_bif(), in_match(), in_helper(), in_fragment(), in_collector(), in_dirty_collector(), in_kernel(),
    in_nif(), in_dirty_nif(), in_io_nif(),
    halt().

descend(0) -> oracle:spin(?WORK), 0;
descend(Depth) -> descend(Depth - 1) + 1.

ping(0) -> oracle:spin(?WORK), 0;
ping(Depth) -> pong(Depth - 1) + 1.

pong(Depth) -> ping(Depth - 1) + 1.

rescue() ->
    try descend(3), throw(up)
    catch up -> oracle:spin(?WORK), caught
    end.

?SCENE('größe ✓', ?WORK).
?SCENE(a_function_whose_name_is_longer_than_the_sixty_four_bytes_of_a_short_binary, ?WORK).

init([]) -> {ok, none}.

handle_call(work, _, State) -> {reply, oracle:spin(?WORK), State}.

in_bif() ->
    Orders = lists:seq(1, 20000),
    oracle:spin(fun() -> {erlang:phash2(Orders)} end),
    ok.

%% The scheduler lends a dummy process to a match specification.
in_match() ->
    Table = ets:new(orders, []),
    ets:insert(Table, [{Number, Number} || Number <- lists:seq(1, 500)]),
    Guards = [{'>', {'+', '$1', Number}, 0} || Number <- lists:seq(1, 100)],
    oracle:spin(fun() -> {ets:select_count(Table, [{{'_', '$1'}, Guards, [true]}])} end),
    ok.

%% The BEAM calls its comparison without saving the stack pointer in the process.
in_helper() ->
    [One, Other] = [lists:seq(1, 100000) || _ <- [1, 2]],
    oracle:spin(fun() -> {compare(One, Other)} end),
    ok.

compare(One, Other) -> One =:= Other.

%% All modules share the code that looks a key up.
in_fragment() ->
    Prices = maps:from_keys(lists:seq(1, 30), 1),
    oracle:spin(fun() -> {look_up(Prices, 100000)} end),
    ok.

look_up(_, 0) -> ok;
look_up(Prices, Left) ->
    #{(Left band 15 + 14) := _} = Prices,
    look_up(Prices, Left - 1).

in_collector() -> collect(20000), ok.

%% A large heap is collected on a dirty scheduler.
in_dirty_collector() -> collect(500000), ok.

collect(Count) ->
    Kept = lists:seq(1, Count),
    oracle:spin(fun() -> {garbage_collect()} end),
    length(Kept).

in_kernel() ->
    {ok, File} = file:open("/dev/urandom", [read, raw, binary]),
    oracle:spin(fun() -> {file:read(File, 1 bsl 20)} end),
    ok.

?SCENE(in_nif, fun() -> {relay:burn()} end).
?SCENE(in_dirty_nif, fun() -> {relay:burn_dirty()} end).
?SCENE(in_io_nif, fun() -> {relay:burn_for_io()} end).

%% One function with lines in two files.
-compile({inline, [inlined/0]}).
inlines() ->
    oracle:spin(?WORK),
    inlined(),
    ok.

-file("prices.hrl", 7).
inlined() ->
    oracle:spin(?WORK),
    ok.

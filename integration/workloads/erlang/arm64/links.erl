%% Makes calls so short that the return address is often only in the link register.
-module(links).
-export([main/0, rounds/1, outer/1, middle/1, last/1]).

main() ->
    oracle:hold(),
    oracle:repeat(fun() -> {rounds(10000)} end, 2000),
    halt().

rounds(0) -> ok;
rounds(Left) ->
    ?MODULE:outer(Left),
    rounds(Left - 1).

outer(Number) ->
    Half = Number bsr 1,
    {local(Number), remote(Number), by_fun(fun(Other) -> last(Other + Number + Half) end), middle(Number)}.

local(Number) -> last(Number).

remote(Number) -> ?MODULE:last(Number).

by_fun(Fun) -> Fun(1).

middle(Number) -> {last(Number), Number}.

last(Number) -> Number + 1.

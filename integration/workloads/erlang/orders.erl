%% A service that works, allocates and then waits, and a program that ends at once.
-module(orders).
-export([serve/0, brief/0]).

serve() ->
    oracle:hold(),
    oracle:repeat(fun oracle:count/0, 200),
    stock(),
    await(),
    halt().

stock() -> {relay:leak()}.

await() -> {relay:wait()}.

brief() ->
    oracle:repeat(fun oracle:count/0, 50),
    halt().

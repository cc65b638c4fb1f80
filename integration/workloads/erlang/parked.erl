%% Prints two stacks and stays under them: one in generated code, and one in a NIF on a dirty scheduler.
-module(parked).
-export([main/0]).

main() ->
    io:format("stacks\t2~n"),
    spawn(fun() -> {lists:map(fun(Depth) -> {descend(Depth, fun forever/0)} end, [3])} end),
    'größe ✓'(),
    halt().

'größe ✓'() -> {descend(0, fun() -> {relay:wait()} end)}.

descend(0, Work) -> oracle:spin(Work, 0), 0;
descend(Depth, Work) -> descend(Depth - 1, Work) + 1.

forever() -> forever().

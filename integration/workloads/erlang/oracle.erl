%% Prints the stack that the BEAM itself gives, and then works under it.
-module(oracle).
-export([spin/1, spin/2, count/0, hold/0, repeat/2]).

spin(Work) -> spin(Work, list_to_integer(os:getenv("PROBE_MILLISECONDS", "100"))).

spin(Work, Milliseconds) ->
    erlang:system_flag(backtrace_depth, 64),
    {current_stacktrace, [_ | Callers]} = process_info(self(), current_stacktrace),
    io:setopts([{encoding, unicode}]),
    io:format("stack~ts~n", [[frame(Caller) || Caller <- lists:reverse(Callers)]]),
    repeat(Work, Milliseconds),
    ok.

frame({Module, Function, Arity, Place}) ->
    Name = case atom_to_list(Module) of
        "Elixir." ++ _ -> 'Elixir.Exception':format_mfa(Module, Function, Arity);
        _ -> io_lib:format("~tw:~tw/~b", [Module, Function, Arity])
    end,
    io_lib:format("\t~ts\t~ts\t~b", [Name, proplists:get_value(file, Place, ""), proplists:get_value(line, Place, 0)]).

%% For this much CPU time.
repeat(Work, Milliseconds) -> until(Work, used() + Milliseconds).

until(Work, End) ->
    Work(),
    used() >= End orelse until(Work, End).

used() -> element(1, statistics(runtime)).

count() -> count(1000000).

count(0) -> ok;
count(Left) -> count(Left - 1).

%% Tells the test that this point is reached, and waits for its word to go on.
hold() ->
    io:format("ready~n"),
    io:get_line("").

%% Loads one module again and again, each time with other names or lines, and purges it in between.
-module(reuse).
-export([main/0]).

-define(JOBS, 60).

main() ->
    Jobs = [{Number, guest(Number)} || Number <- lists:seq(1, ?JOBS)],
    load(host, build(host, 1, [io_lib:format("job~b() -> {guest:run()}.", [Number]) || {Number, _} <- Jobs])),
    oracle:hold(),
    lists:foreach(fun run/1, Jobs),
    halt().

%% Of its functions, one has the job's number in its name, and one only in its line.
guest(Number) ->
    build(guest, 100 * Number, [
        io_lib:format("run() -> {work~b()}.", [Number]),
        io_lib:format("work~b() -> {same()}.", [Number]),
        "same() -> {oracle:repeat(fun oracle:count/0, 15), process_info(self(), backtrace)}."
    ]).

build(Module, Line, Functions) ->
    Parse = fun(Text) ->
        {ok, Tokens, _} = erl_scan:string(lists:flatten(Text), Line),
        element(2, erl_parse:parse_form(Tokens))
    end,
    {ok, _, Code} = compile:forms([{attribute, 1, module, Module} | lists:map(Parse, Functions)], [export_all]),
    Code.

load(Module, Code) -> {module, _} = code:load_binary(Module, "", Code).

run({Number, Code}) ->
    load(guest, Code),
    {{{{_, {backtrace, Trace}}}}} = host:(list_to_atom("job" ++ integer_to_list(Number)))(),
    {match, [Address]} = re:run(Trace, "(0x[0-9a-f]+) \\(guest:work", [{capture, all_but_first, list}]),
    io:format("address\t~s~n", [Address]),
    code:delete(guest),
    code:purge(guest).

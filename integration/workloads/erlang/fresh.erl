%% Runs code whose new frame still has the return addresses of calls that have ended.
-module(fresh).
-export([main/0, rounds/3, ended/1, compare/2, keep/1]).

main() ->
    [One, Other] = [[{Number} || Number <- lists:seq(1, 50)] || _ <- [1, 2]],
    oracle:hold(),
    oracle:repeat(fun() -> {rounds(One, Other, 10000)} end, 500),
    halt().

rounds(_, _, 0) -> ok;
rounds(One, Other, Left) ->
    ended(8),
    compare(One, Other),
    rounds(One, Other, Left - 1).

ended(0) -> 0;
ended(Depth) -> ended(Depth - 1) + 1.

%% It makes its frame first, and fills the slots only with the results.
compare(One, Other) ->
    A = One =:= Other,
    B = tl(One) =:= tl(Other),
    C = One < Other,
    ?MODULE:keep(A),
    {A, B, C}.

keep(Value) -> Value.

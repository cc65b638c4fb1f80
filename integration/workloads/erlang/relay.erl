%% The functions of relay.c.
-module(relay).
-export([burn/0, burn_dirty/0, burn_for_io/0, wait/0, leak/0]).
-on_load(load/0).

load() -> erlang:load_nif("./relay", 0).

burn() -> erlang:nif_error(not_loaded).
burn_dirty() -> erlang:nif_error(not_loaded).
burn_for_io() -> erlang:nif_error(not_loaded).
wait() -> erlang:nif_error(not_loaded).
leak() -> erlang:nif_error(not_loaded).

//! Erlang, against its own stack traces.

# PostgreSQL
# executables: postgres
install -d -o nobody data
as_nobody() { setpriv --reuid=nobody "$CONDA/bin/$1" "${@:2}"; }
as_nobody initdb --no-sync data >/dev/null
as_nobody pg_ctl -D data -l data/log -o "-k '' -h 127.0.0.1 -c fsync=off" start
as_nobody pgbench -h 127.0.0.1 -iq -s 2 postgres
as_nobody pgbench -h 127.0.0.1 -c 4 -T 4 postgres
as_nobody pg_ctl -D data stop

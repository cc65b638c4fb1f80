# etcd, in Go with cgo
# executables: etcd
echo "wrk.method, wrk.body = 'POST', '{\"key\": \"b3JkZXI=\", \"value\": \"cGFpZA==\"}'" >put.lua
"$RIG/etcd/usr/bin/etcd" --unsafe-no-fsync --log-level=error --listen-client-urls "http://127.0.0.1:$PORT" \
	--advertise-client-urls "http://127.0.0.1:$PORT" &
wait_for busybox wget -qO- "http://127.0.0.1:$PORT/health"
load "http://127.0.0.1:$PORT/v3/kv/put" --script put.lua

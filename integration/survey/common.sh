# What the scripts in programs/ share. Each runs in an empty folder, on a network of its own, with RIG and APPS set.
# shellcheck shell=bash disable=SC2034
set -euo pipefail
export HOME=$PWD
# A server that is left would keep the output open.
trap 'jobs -p | xargs -r kill' EXIT

PORT=8080
DEBIAN=$RIG/survey-debian
CONDA=$RIG/survey-conda

from_debian() { LD_LIBRARY_PATH=$DEBIAN/usr/lib/x86_64-linux-gnu exec "$DEBIAN/$1" "${@:2}"; }

# Gives up after a minute.
wait_for() {
	for _ in {1..600}; do
		if "$@" >/dev/null 2>&1; then return; fi
		sleep 0.1
	done
	"$@"
}

is_listening() (: <>"/dev/tcp/127.0.0.1/$PORT")

# load URL [FLAG...]: sends requests to the server that was started last, and then stops it.
load() {
	wait_for is_listening
	wrk --threads 1 --connections 8 --duration 4 "${@:2}" ${LOAD_SECONDS:+--duration "$LOAD_SECONDS"} "$1" | awk '/Non-2xx/ { exit 1 }'
	kill $!
	wait $! || true
}

write_orders() { seq "$1" | awk '{ printf "order %d of customer %x costs %d\n", $1, $1 * 40503 % 50021, $1 % 977 }' >orders.txt; }

# Meilisearch, in Rust on tokio
# executables: meilisearch
seq 2000 | awk 'BEGIN { print "id,title" } { print $1 ",order " $1 * 7 }' >orders.csv
"$CONDA/bin/meilisearch" --no-analytics --log-level ERROR --http-addr "127.0.0.1:$PORT" &
wait_for busybox wget -qO- --header "Content-Type: text/csv" --post-file orders.csv "http://127.0.0.1:$PORT/indexes/orders/documents"
wait_for busybox wget -qO- "http://127.0.0.1:$PORT/indexes/orders/documents/2000"
load "http://127.0.0.1:$PORT/indexes/orders/search?q=ordr+14"

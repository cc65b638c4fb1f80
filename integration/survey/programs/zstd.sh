# zstd
# executables: zstd
write_orders 150000
"$CONDA/bin/zstd" -q -17 orders.txt
for _ in {1..30}; do "$CONDA/bin/zstd" -qt orders.txt.zst; done

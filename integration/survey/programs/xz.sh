# xz
# executables: xz
write_orders 200000
xz -T2 --block-size=2MiB orders.txt
xz -t orders.txt.xz

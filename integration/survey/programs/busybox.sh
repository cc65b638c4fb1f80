# BusyBox
# executables: busybox
write_orders 300000
busybox awk '{ seen[$5] += $7 } END { for (key in seen) printf "%s %f\n", key, seen[key] }' orders.txt | busybox sort -k2 | busybox md5sum
busybox sed 's/[0-9]* of/one of/' orders.txt | busybox bzip2 | busybox bunzip2 | busybox gzip >orders.gz

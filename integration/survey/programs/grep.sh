# grep, with PCRE's JIT
# executables: grep
write_orders 300000
for _ in {1..10}; do grep -cP '(\w+ )+\d*7$' orders.txt; done

# Redis
# executables: redis-check-rdb
redis-server --bind 127.0.0.1 --save '' &
wait_for redis-cli ping
redis-benchmark -q -n 200000 -P 8 -r 50000 -t set,get,lpush,zadd,hset,lrange_100
redis-cli shutdown save
wait

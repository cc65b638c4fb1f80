# RabbitMQ, on a stripped OTP 25
# executables: beam.smp
root=$RIG/otp-bookworm
export PATH=$root/bin:$PATH ERL_EPMD_ADDRESS=127.0.0.1 RABBITMQ_NODENAME=rabbit@localhost RABBITMQ_NODE_IP_ADDRESS=127.0.0.1 \
	RABBITMQ_NODE_PORT=$PORT RABBITMQ_MNESIA_BASE=$PWD/data RABBITMQ_LOG_BASE=$PWD/log RABBITMQ_CONFIG_FILE=$PWD/none \
	RABBITMQ_ENABLED_PLUGINS_FILE=$PWD/plugins RABBITMQ_PID_FILE=$PWD/pid
epmd &
wait_for epmd -names
sh "$root"/usr/lib/rabbitmq/lib/rabbitmq_server-*/sbin/rabbitmq-server >broker.log 2>&1 &
wait_for grep -q 'completed with' broker.log
PYTHONPATH=$root/usr/lib/python3/dist-packages /usr/bin/python3 -B "$APPS/messages.py" "127.0.0.1:$PORT" "${MESSAGES:-100000}"
kill "$(<pid)"
wait $! || true

"""messages.py ADDRESS COUNT: sends that many orders through a topic exchange of a broker, and takes them back."""

import sys

import amqp

BATCH = 1000

with amqp.Connection(sys.argv[1]) as connection:
    channel, taken = connection.channel(), []
    channel.queue_declare("orders", durable=True, auto_delete=False)
    channel.queue_bind("orders", "amq.topic", "orders.*.paid")
    channel.basic_consume("orders", callback=taken.append)
    for _ in range(int(sys.argv[2]) // BATCH):
        for number in range(BATCH):
            order = amqp.Message(f"order {number}" * 20, delivery_mode=2)
            channel.basic_publish(order, "amq.topic", f"orders.{number}.paid")
        while len(taken) < BATCH:
            connection.drain_events()
        channel.basic_ack(taken[-1].delivery_tag, multiple=True)
        taken.clear()

"""A program for RabbitMQ, unchanged: a topic exchange, confirms, and a retry after a delay.

Usage: python with_pika.py [AMQP_URL]
"""

import sys

import pika

url = sys.argv[1] if sys.argv[1:] else "amqp://guest:guest@localhost:5672/%2F"

with pika.BlockingConnection(pika.URLParameters(url)) as connection:
    channel = connection.channel()
    channel.confirm_delivery()

    # A rejected order waits in the second queue until it expires, and then returns to the first.
    orders, waiting = "example-orders", "example-waiting"
    to_waiting = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": waiting}
    to_orders = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": orders}
    channel.queue_declare(orders, durable=True, arguments=to_waiting)
    channel.queue_declare(waiting, durable=True, arguments=to_orders | {"x-message-ttl": 100})
    channel.exchange_declare("example-shop", "topic", durable=True)
    channel.queue_bind(orders, "example-shop", "order.#")

    channel.basic_publish("example-shop", "order.uk.new", b"2 chairs", mandatory=True)

    for method, properties, body in channel.consume(orders):
        if "x-death" in (properties.headers or {}):
            print("on the second try:", body.decode())
            channel.basic_ack(method.delivery_tag)
            break
        print("rejected:", method.routing_key)
        channel.basic_reject(method.delivery_tag, requeue=False)
    channel.cancel()

    channel.queue_delete(orders)
    channel.queue_delete(waiting)
    channel.exchange_delete("example-shop")

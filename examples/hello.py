"""Make a queue, publish to it and consume from it, without asyncio.

Usage: python hello.py [URL]
"""

import sys

import meshmq

with meshmq.sync.connect(*sys.argv[1:]) as client:
    queue = client.queue("example-hello")
    queue.create(subscriptions=["example/hello/>"])

    client.publish("example/hello/uk", {"greeting": "Good morning"})

    with client.consume(queue.name) as consumer:
        message = consumer.receive()
        print(message.topic, message.json()["greeting"])
        message.ack()

    queue.delete()

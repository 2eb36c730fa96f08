"""The MeshMQ client for code that does not use asyncio. It has the same calls, which block.

with meshmq.sync.connect("meshmq://localhost") as client:
    client.publish("orders/uk/1", {"total": 5})
    with client.consume("orders") as consumer:
        for message in consumer:
            message.ack()

To read the source, start with `client`. `runner` holds the thread that runs the asyncio client.
"""

from meshmq.sync.client import Client, connect
from meshmq.sync.management import Exchange, Queue, ReplayLog, TopicEndpoint
from meshmq.sync.streams import Consumer, Message, Subscription
from meshmq.sync.transaction import Transaction

__all__ = [
    "Client",
    "Consumer",
    "Exchange",
    "Message",
    "Queue",
    "ReplayLog",
    "Subscription",
    "TopicEndpoint",
    "Transaction",
    "connect",
]

"""The MeshMQ client.

async with meshmq.connect("meshmq://localhost") as client:
    await client.publish("orders/uk/1", b"...")
    async with client.consume("orders") as consumer:
        async for message in consumer:
            await message.ack()
"""

from meshmq.client.client import Client, connect
from meshmq.client.message import Message
from meshmq.client.producer import Receipt
from meshmq.client.streams import Consumer, Subscription
from meshmq.errors import (
    ClientClosed,
    ConnectionFailed,
    InvalidInput,
    LoginFailed,
    MeshMQError,
    NoReply,
    NotFound,
    OutcomeUnknown,
    Refused,
    StaleEpoch,
    WindowFull,
)
from meshmq.topics import matches, queue_topic
from meshmq.version import __version__

__all__ = [
    "Client",
    "ClientClosed",
    "ConnectionFailed",
    "Consumer",
    "InvalidInput",
    "LoginFailed",
    "MeshMQError",
    "Message",
    "NoReply",
    "NotFound",
    "OutcomeUnknown",
    "Receipt",
    "Refused",
    "StaleEpoch",
    "Subscription",
    "WindowFull",
    "__version__",
    "connect",
    "matches",
    "queue_topic",
]

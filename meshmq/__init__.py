"""The MeshMQ client.

async with meshmq.connect("meshmq://localhost") as client:
    await client.publish("orders/uk/1", b"...")
    async with client.consume("orders") as consumer:
        async for message in consumer:
            await message.ack()

`meshmq.sync` has the same client for code that does not use asyncio, and `meshmq.testing` starts
brokers for tests. To read the source, start with `meshmq.client.client`. The modules beside this
one, such as `wire` and `envelope`, are internal formats and helpers that the broker shares.
"""

from meshmq import sync
from meshmq.client.client import Client, connect
from meshmq.client.commit import Receipt
from meshmq.client.consumer import Consumer, Replay
from meshmq.client.management import Queue, ReplayLog, TopicEndpoint
from meshmq.client.message import Message
from meshmq.client.stored_message import StoredMessage
from meshmq.client.streams import Subscription
from meshmq.client.topic_template import TopicTemplate
from meshmq.client.transaction import Transaction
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
from meshmq.wire import DeadLetter

__all__ = [
    "Client",
    "ClientClosed",
    "ConnectionFailed",
    "Consumer",
    "DeadLetter",
    "InvalidInput",
    "LoginFailed",
    "MeshMQError",
    "Message",
    "NoReply",
    "NotFound",
    "OutcomeUnknown",
    "Queue",
    "Receipt",
    "Refused",
    "Replay",
    "ReplayLog",
    "StaleEpoch",
    "StoredMessage",
    "Subscription",
    "TopicEndpoint",
    "TopicTemplate",
    "Transaction",
    "WindowFull",
    "__version__",
    "connect",
    "matches",
    "queue_topic",
    "sync",
]

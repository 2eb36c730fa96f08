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

from importlib import import_module
from typing import TYPE_CHECKING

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

# A node imports this package for the formats that it shares, and has no use for the client's 1 MB.
# So these names are imported when they are first used.
if TYPE_CHECKING:
    from meshmq import sync
    from meshmq.client.client import Client, connect
    from meshmq.client.commit import Receipt
    from meshmq.client.consumer import Consumer, Replay
    from meshmq.client.exchanges import Exchange
    from meshmq.client.management import Queue, ReplayLog, TopicEndpoint
    from meshmq.client.message import Message
    from meshmq.client.stored_message import StoredMessage
    from meshmq.client.streams import Subscription
    from meshmq.client.topic_template import TopicTemplate
    from meshmq.client.transaction import Transaction
else:
    _CLIENT_MODULES = {
        "Client": "client",
        "connect": "client",
        "Receipt": "commit",
        "Consumer": "consumer",
        "Replay": "consumer",
        "Exchange": "exchanges",
        "Queue": "management",
        "ReplayLog": "management",
        "TopicEndpoint": "management",
        "Message": "message",
        "StoredMessage": "stored_message",
        "Subscription": "streams",
        "TopicTemplate": "topic_template",
        "Transaction": "transaction",
    }

    def __getattr__(name: str) -> object:
        if name == "sync":
            return import_module("meshmq.sync")
        if name not in _CLIENT_MODULES:
            raise AttributeError(f"module 'meshmq' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"meshmq.client.{_CLIENT_MODULES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "Client",
    "ClientClosed",
    "ConnectionFailed",
    "Consumer",
    "DeadLetter",
    "Exchange",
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

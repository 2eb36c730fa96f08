"""Turns AMQP addresses into topics and queues, and names the queues of durable subscriptions."""

import hashlib
import re

from meshmq import topics
from meshmq_node.base import mapping
from meshmq_node.statemachine.queues.kinds import QueueKind

_UNSAFE_IN_NAME = re.compile(r"['<>*?&;/%\x00-\x1f\x7f]+")
_NAME_BYTES_MAX = 90  # Two of these fit in a queue's name.


def names_topic(capabilities: tuple[str, ...]) -> bool:
    return "topic" in capabilities or "temporary-topic" in capabilities


def queue_of(topic: str) -> str | None:
    return topic[len(topics.QUEUE_PREFIX) :] if topic.startswith(topics.QUEUE_PREFIX) else None


def endpoint_name(container: str, link: str) -> str:
    """Name a durable subscription's queue. A link's name is unique only within its container."""
    return QueueKind.TOPIC_ENDPOINT.queue_name(f"{_level(container)}/{_level(link)}")


def _level(name: str) -> str:
    level = mapping.escape(name, _UNSAFE_IN_NAME).encode() or b"%"
    if len(level) <= _NAME_BYTES_MAX:
        return level.decode()
    digest = hashlib.sha256(level).hexdigest()[:32]
    return f"{level[: _NAME_BYTES_MAX - 34].decode(errors='ignore')}%%{digest}"

"""Converts between topics and the `reply_to` of AMQP 0-9-1.

A responder publishes to the default exchange, with `reply_to` as the key. That names a queue, so
any other topic, such as a requester's inbox, follows the prefix of RabbitMQ's direct reply-to.
"""

from typing import Final

from meshmq.topics import INBOX_PREFIX, QUEUE_PREFIX

DIRECT_REPLY_QUEUE: Final = "amq.rabbitmq.reply-to"

_PREFIX: Final = DIRECT_REPLY_QUEUE + "."


def reply_address(topic: str) -> str:
    """Return the key of the default exchange that leads to a topic."""
    queue = topic.removeprefix(QUEUE_PREFIX)
    if queue and queue != topic and not queue.startswith(DIRECT_REPLY_QUEUE):
        return queue
    return _PREFIX + topic


def topic_of_key(key: str) -> str:
    """Undo `reply_address`. The result need not be a valid topic."""
    if key.startswith(_PREFIX) and key != _PREFIX:
        return key.removeprefix(_PREFIX)
    return QUEUE_PREFIX + key


def inbox_of(key: str) -> str | None:
    """Return the inbox that a key of the default exchange leads to, if it leads to one."""
    topic = topic_of_key(key)
    return topic if topic.startswith(INBOX_PREFIX) else None

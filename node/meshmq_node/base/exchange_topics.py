"""Converts between a topic and AMQP 0-9-1's address: an exchange and a routing key.

    the default exchange, key `orders`     #P2P/QUE/orders
    amq.topic, key `order.new`             order/new
    any other exchange, key `order.new`    #P2P/EXC/<exchange>/order/new

Dots and slashes change places in a key, so that its words are a topic's levels and it converts back
exactly. An empty key has no words, and so adds no level.
"""

import re
from typing import Final
from urllib.parse import unquote

from meshmq import topics
from meshmq.errors import InvalidInput, invalid, quoted
from meshmq.topics import EXCHANGE_PREFIX, QUEUE_PREFIX

TOPIC_EXCHANGE: Final = "amq.topic"
RESERVED_PREFIX: Final = "amq."  # Only the broker gives such names to queues and exchanges.
EXCHANGE_NAME_BYTES_MAX: Final = 200
# The broker keeps these topics for itself, and a wildcard does not match them.
PRIVATE_PREFIXES: Final = ("#P2P", "$")

_UNSAFE_IN_LEVEL: Final = re.compile(r"[%/*>]")
_FORBIDDEN_IN_NAME: Final = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")


def swap_separators(text: str) -> str:
    """Turn a key's words into levels, or levels into words."""
    if "/" not in text:
        return text.replace(".", "/")
    if "." not in text:
        return text.replace("/", ".")
    return ".".join([each.replace(".", "/") for each in text.split("/")])


def exchange_root(exchange: str) -> str:
    """Return the topic of an exchange's empty key, below which all its other keys lie."""
    return EXCHANGE_PREFIX + _UNSAFE_IN_LEVEL.sub(_escaped, exchange)


def _escaped(found: re.Match[str]) -> str:
    return f"%{ord(found.group()):02X}"


def topic_for(exchange: str, routing_key: str) -> str:
    """Return the topic of a message with this address. Raises InvalidInput.

    The key of the default exchange need not be a name that a queue could have.
    """
    path = swap_separators(routing_key)
    if not exchange:
        topic = QUEUE_PREFIX + routing_key
    elif exchange == TOPIC_EXCHANGE and path and not path.startswith(PRIVATE_PREFIXES):
        topic = path
    else:
        topic = f"{exchange_root(exchange)}/{path}" if path else exchange_root(exchange)
    try:
        topics.encode_topic(topic)
    except InvalidInput as error:
        message = f"The key {quoted(routing_key)} of exchange {quoted(exchange)} makes no topic."
        raise invalid("topic", f"{message} {error.problem.message}", "Use another key.") from None
    return topic


def address_of(topic: str) -> tuple[str, str]:
    """Return the exchange and the routing key that any topic stands for."""
    if topic.startswith(QUEUE_PREFIX):
        return "", topic.removeprefix(QUEUE_PREFIX)
    if not topic.startswith(EXCHANGE_PREFIX):
        return TOPIC_EXCHANGE, swap_separators(topic)
    level, _, path = topic.removeprefix(EXCHANGE_PREFIX).partition("/")
    return exchange_of_level(level), swap_separators(path)


def exchange_of_level(level: str) -> str:
    return unquote(level) if "%" in level else level


def check_exchange_name(name: str) -> None:
    """Raise InvalidInput unless this can name an exchange other than the default one."""
    if not name:
        fault = "is empty"
    elif _FORBIDDEN_IN_NAME.search(name):
        fault = "holds a control character, or is not valid Unicode"
    elif (
        size := len(exchange_root(name).encode()) - len(EXCHANGE_PREFIX)
    ) > EXCHANGE_NAME_BYTES_MAX:
        fault = f"takes {size} bytes, and the limit is {EXCHANGE_NAME_BYTES_MAX}"
    elif name in (".", ".."):
        fault = "cannot be written in a URL"
    else:
        return
    message = f"The exchange name {quoted(name)} {fault}."
    raise invalid("exchange-name", message, "Choose another name.")

"""Gives a mandatory message back to its publisher, if no queue at any site takes it."""

from typing import Final

from meshmq.envelope_bytes import body_start
from meshmq.wire import Outcome
from meshmq_node.protocols.amqp091 import content
from meshmq_node.protocols.amqp091.channel import Channel
from meshmq_node.protocols.amqp091.content import Outgoing, Publish
from meshmq_node.protocols.amqp091.errors import Reply

NO_QUEUE: Final = "queue-not-found"


class Returnable:
    """A mandatory message. It shares its envelope with the log, and so costs little to keep."""

    def __init__(self, address: bytes, properties: bytes, packed: bytes) -> None:
        self.address = address
        self.properties = properties
        self.packed = packed

    def send(self, channel: Channel) -> None:
        message = Outgoing(self.address, self.properties, self.packed[body_start(self.packed) :])
        most = channel.connection.frame_bytes_max
        channel.write(content.returned(channel.number, Reply.NO_ROUTE, message, most))


def keep(address: Publish, properties: bytes, packed: bytes) -> Returnable | None:
    """A direct reply goes to no queue, and this node cannot tell whether its client is there."""
    if address.mandatory and not address.is_reply:
        return Returnable(address.address, properties, packed)
    return None


def is_unroutable(outcome: Outcome) -> bool:
    """The default exchange's keys name queues, and AMQP sees no fault in one that names none."""
    if outcome.problem is not None:
        return outcome.problem.code == NO_QUEUE
    return not (outcome.queues or outcome.sites)


def send(channel: Channel, mandatory: dict[int, Returnable], start: int, end: int) -> None:
    """Return those that are mandatory among the messages from place `start` up to `end`."""
    if mandatory:
        for place in range(start, end):
            if (message := mandatory.get(place)) is not None:
                message.send(channel)

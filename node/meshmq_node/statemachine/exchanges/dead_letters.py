"""Says where a queue's dead letters are to be published.

Publishing changes a message's topic and header, which the state machine cannot do. So dead letters
wait in one queue of their tenant until the leader has read them: see delivery/dead_letters.py.
"""

from collections import deque
from typing import Final

from msgspec import Struct

from meshmq import topics
from meshmq_node.statemachine.queues.kinds import QueueKind
from meshmq_node.statemachine.queues.queue import Queue

PENDING_QUEUE: Final = f"{topics.DEAD_LETTER_EXCHANGE_PREFIX}pending"


class Address(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    exchange: str
    routing_key: str | None  # None keeps each message's own.
    fallback: str | None  # The queue for what no other takes. None discards that.


class FormerAddress(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    queue: str
    end: int  # It holds for that queue's pending dead letters before this sequence.
    address: Address


def address_of(queue: Queue) -> Address | None:
    settings = queue.settings
    if settings.dead_letter_exchange is None or queue.kind is not QueueKind.ORDINARY:
        return None
    return Address(
        settings.dead_letter_exchange, settings.dead_letter_routing_key, settings.dead_letter_queue
    )


class FormerAddresses:
    """The addresses of queues that were changed or deleted while dead letters were pending."""

    def __init__(self) -> None:
        self._all: deque[FormerAddress] = deque()
        self._by_queue: dict[str, list[FormerAddress]] = {}

    def add(self, former: FormerAddress) -> None:
        own = self._by_queue.setdefault(former.queue, [])
        if not own or own[-1].end < former.end:
            own.append(former)
            self._all.append(former)

    def find(self, queue: str, sequence: int) -> FormerAddress | None:
        return next((each for each in self._by_queue.get(queue, ()) if sequence < each.end), None)

    def trim(self, lowest: int) -> None:
        while self._all and self._all[0].end <= lowest:
            name = self._all.popleft().queue
            del self._by_queue[name][0]
            if not self._by_queue[name]:
                del self._by_queue[name]

    def capture(self) -> list[FormerAddress]:
        return list(self._all)

    def restore(self, stored: list[FormerAddress]) -> None:
        for each in stored:
            self.add(each)

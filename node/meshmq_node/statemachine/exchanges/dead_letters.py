"""Says where a queue's dead letters are to be published.

Publishing changes a message's topic and header, which the state machine cannot do. So dead letters
wait in one queue of their tenant until the leader has read them: see delivery/dead_letters.py.
"""

from collections import deque
from collections.abc import Mapping
from typing import Final

from msgspec import Struct

from meshmq import topics
from meshmq.envelope import Death
from meshmq_node.statemachine.queues.kinds import QueueKind
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.settings import QueueSettings

PENDING_QUEUE: Final = f"{topics.DEAD_LETTER_EXCHANGE_PREFIX}pending"
REJECTED: Final = "rejected"


class DeadLetterAddress(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    exchange: str
    routing_key: str | None  # None keeps each message's own.
    fallback: str | None  # The queue for what no other takes. None discards that.


class FormerAddress(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    queue: str
    end: int  # It holds for that queue's pending dead letters before this sequence.
    address: DeadLetterAddress


def is_cycle(deaths: tuple[Death, ...], queue: str) -> bool:
    """Whether a message has died in a queue, and no consumer has rejected it then or since."""
    for each in deaths:
        if each.reason == REJECTED:
            return False
        if each.queue == queue:
            return True
    return False


def configured_address(kind: QueueKind, settings: QueueSettings) -> DeadLetterAddress | None:
    if settings.dead_letter_exchange is None or kind is not QueueKind.ORDINARY:
        return None
    return DeadLetterAddress(
        settings.dead_letter_exchange, settings.dead_letter_routing_key, settings.dead_letter_queue
    )


class FormerAddresses:
    """The addresses of queues that were changed or deleted while dead letters were pending."""

    def __init__(self) -> None:
        self._all: deque[FormerAddress] = deque()
        self._by_queue: dict[str, list[FormerAddress]] = {}

    def note_change(self, queues: Mapping[str, Queue], queue: Queue, old: QueueSettings) -> None:
        """Call when a queue has been given other settings."""
        address, pending = configured_address(queue.kind, old), queues.get(PENDING_QUEUE)
        is_changed = address != configured_address(queue.kind, queue.settings)
        if is_changed and address is not None and pending is not None and pending.backlog.count:
            self._add(FormerAddress(queue.name, pending.backlog.end, address))

    def _add(self, former: FormerAddress) -> None:
        own = self._by_queue.setdefault(former.queue, [])
        if not own or own[-1].end < former.end:
            own.append(former)
            self._all.append(former)

    def find(
        self, queues: Mapping[str, Queue], pending: Queue, sequence: int
    ) -> DeadLetterAddress | None:
        """Return the address that a pending dead letter's queue had when it let go of it."""
        if (mark := pending.backlog.dead_letter(sequence)) is None:
            return None
        for each in self._by_queue.get(mark.queue, ()):
            if sequence < each.end:
                return each.address
        origin = queues.get(mark.queue)
        return None if origin is None else configured_address(origin.kind, origin.settings)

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
            self._add(each)

"""A queue and its consumers: who is active, and which messages each of them holds."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from node.broker.backlog import Backlog
from node.broker.history import Place
from node.broker.ranges import Range, Ranges
from node.broker.settings import QueueSettings

# Credit counts messages. This bounds their bytes too, and with that a client's memory.
IN_FLIGHT_BYTES_MAX = 64 * 2**20


@dataclass(slots=True, eq=False)
class Consumer:
    node: str
    number: int  # Given by its node, and unique within that node's boot.
    queue: "Queue"
    credit: int
    client_id: str
    epoch: int = 0  # 0 while it stands by.
    in_flight: Ranges = field(default_factory=Ranges)
    in_flight_bytes: int = 0

    @property
    def room(self) -> int:
        if self.in_flight_bytes >= IN_FLIGHT_BYTES_MAX:
            return 0
        return self.credit - self.in_flight.count


class Queue:
    """Each message that it holds is in flight with one consumer, returned, or not yet given out."""

    def __init__(self, tenant: str, name: str, queue_id: int, epoch: int = 0) -> None:
        self.tenant = tenant
        self.name = name
        self.id = queue_id  # Never reused, unlike the name.
        self.place: Place = tenant, name, queue_id
        self.settings = QueueSettings()
        self.epoch = epoch  # Rises whenever a consumer becomes active.
        self.backlog = Backlog()
        self.cursor = 0  # The first sequence that has never been delivered.
        self.returned = Ranges()
        self.consumers: list[Consumer] = []  # In bind order, or, if shared, in order of turn.

    @property
    def is_exclusive(self) -> bool:
        return self.settings.access == "exclusive"

    def held(self) -> Iterator[Range]:
        yield from self.returned
        for consumer in self.consumers:
            yield from consumer.in_flight
        yield self.cursor, self.backlog.end

    def unbind(self, consumer: Consumer) -> None:
        self.consumers.remove(consumer)
        for start, end in consumer.in_flight:
            self.returned.add(start, end)

    def take_back(self, consumer: Consumer, start: int, end: int) -> list[Range]:
        """Take whichever of these messages the consumer holds. Repeats are normal, and harmless."""
        taken = consumer.in_flight.remove(start, end)
        for begin, stop in taken:
            consumer.in_flight_bytes -= sum(self.backlog.sizes(begin, stop))
        return taken

    def activate(self) -> Iterator[Consumer]:
        """Give an epoch to each consumer whose time has come."""
        for consumer in self.consumers[:1] if self.is_exclusive else self.consumers:
            if not consumer.epoch:
                self.epoch += 1
                consumer.epoch = self.epoch
                yield consumer

    def check_out(self) -> Iterator[tuple[Consumer, Range, bool]]:
        """Hand out messages, oldest first. Yields who gets which, and if they are redelivered."""
        while waiting := self.returned.count + self.backlog.end - self.cursor:
            candidates = self.consumers[:1] if self.is_exclusive else self.consumers
            willing = [consumer for consumer in candidates if consumer.room]
            if not willing:
                return
            share = max(waiting // len(willing), 1)
            for consumer in willing[:waiting]:
                yield from self._hand(consumer, share)
                if not self.is_exclusive:
                    self.consumers.remove(consumer)
                    self.consumers.append(consumer)

    def _hand(self, consumer: Consumer, count: int) -> Iterator[tuple[Consumer, Range, bool]]:
        while count := min(count, consumer.room):
            redelivered = bool(self.returned.count)
            start, end = self.returned.first() if redelivered else (self.cursor, self.backlog.end)
            bytes_max = IN_FLIGHT_BYTES_MAX - consumer.in_flight_bytes
            end, size = self.backlog.fit(start, min(end, start + count), bytes_max)
            if redelivered:
                self.returned.remove(start, end)
            else:
                self.cursor = end
            consumer.in_flight.add(start, end)
            consumer.in_flight_bytes += size
            count -= end - start
            yield consumer, (start, end), redelivered

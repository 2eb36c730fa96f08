"""A queue and its consumers: the stage of each message, and which consumers are active."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from meshmq.envelope import PRIORITY_MAX
from meshmq_node.base.selectors import Selector, compile_selector
from meshmq_node.base.selectors.fields import Candidate
from meshmq_node.statemachine.queues.backlog import Backlog, Column, Place
from meshmq_node.statemachine.queues.counters import Counters
from meshmq_node.statemachine.queues.declaration import ClientDeclaration, Lifetime
from meshmq_node.statemachine.queues.delivery_attributes import DeliveryAttributes
from meshmq_node.statemachine.queues.departures import (
    SESSION_OVER_QUOTA,
    DisplacedMessages,
    PendingDeadLetters,
)
from meshmq_node.statemachine.queues.keys import Keys
from meshmq_node.statemachine.queues.kinds import kind_of
from meshmq_node.statemachine.queues.lease import Lease
from meshmq_node.statemachine.queues.ranges import NO_END, Range, Ranges, equal_runs
from meshmq_node.statemachine.queues.rates import RateMeter
from meshmq_node.statemachine.queues.ready_set import ReadySet
from meshmq_node.statemachine.queues.replay import Replay
from meshmq_node.statemachine.queues.timetable import Timetable
from meshmq_node.statemachine.settings import QueueSettings

# Credit counts messages. This limit bounds their bytes too, and so a client's memory.
IN_FLIGHT_BYTES_MAX = 64 * 2**20
_TICKET_BYTES_MAX = 2**20  # A pull's messages are all in its node's memory at once.
SINGLE_VALUE_KEY = 1  # The key of every message in a queue that keeps only one last value.


@dataclass(slots=True, eq=False)
class Consumer:
    node: str
    number: int  # Given by its node, and unique within that node's boot.
    queue: "Queue"
    credit: int
    client_id: str
    selector: str = ""
    epoch: int = 0  # 0 while it stands by.
    in_flight: Ranges = field(default_factory=Ranges)
    in_flight_bytes: int = 0
    # The acknowledgement time-out runs for one message at a time. Otherwise it would fail messages
    # that are only waiting their turn in the client.
    timed_sequence: int | None = None
    timed_since_ms: int = 0
    # The messages that its node has found to match its selector.
    selected: Ranges = field(default_factory=Ranges)
    # The selected messages that may be handed out now.
    ready: ReadySet = field(default_factory=ReadySet)
    ticket: bytes = b""  # See apply/pull_tickets.py.
    is_served: bool = False  # True for a pull that has had its messages, and gets no more.
    handed: int = 0  # How many messages it has been handed, in all its epochs.
    limit: int | None = None  # For a metered consumer, the most that `handed` may reach.
    site: str = ""  # The site of its client, if that is not this one.
    is_screened: bool = False  # Its node picks the messages that may go to that site.
    # It has been cancelled, or only asks for single messages. It stays while it holds any.
    is_passive: bool = False
    is_sole: bool = False
    priority: int = 0

    @property
    def is_selective(self) -> bool:
        return self.is_screened or self.selector != ""

    @property
    def room_bytes(self) -> int:
        return (_TICKET_BYTES_MAX if self.ticket else IN_FLIGHT_BYTES_MAX) - self.in_flight_bytes

    @property
    def room(self) -> int:
        if self.is_served or self.is_passive or self.room_bytes <= 0:
            return 0
        room = self.credit - self.in_flight.count
        return room if self.limit is None else max(min(room, self.limit - self.handed), 0)

    def first_delivered(self) -> int:
        """Return the held message that the consumer got first, and so must be working on."""
        backlog = self.queue.backlog
        turns = ((backlog.values(Column.TURN, *span), span[0]) for span in self.in_flight)
        return min((first := min(each), start + each.index(first)) for each, start in turns)[1]

    @property
    def offered(self) -> ReadySet:
        return self.ready if self.is_selective else self.queue.ready


class Queue:
    """A queue's messages, each of which is in one stage.

    A message is scheduled, parked until a replay ends, waiting behind another with its key, ready,
    in flight, or in its redelivery back-off.
    """

    def __init__(self, tenant: str, name: str, queue_id: int, epoch: int = 0) -> None:
        self.tenant = tenant
        self.name = name
        self.kind = kind_of(name)
        self.id = queue_id  # Never reused, unlike the name.
        self.place: Place = tenant, name, queue_id
        self.settings = QueueSettings()
        self.epoch = epoch  # Rises whenever a consumer becomes active.
        self.lease: Lease | None = None
        self.declaration: ClientDeclaration | None = None  # Set if a client declared the queue.
        self.lifetime: Lifetime | None = None
        self.replay: Replay | None = None
        # In the order of binding or, on a non-exclusive queue, in the order of their turns.
        self.consumers: list[Consumer] = []
        self.selective: list[Consumer] = []  # The consumers that get only what is picked for them.
        # The ended epochs of consumers at other sites, which may not know of that yet. Nothing is
        # handed out until each has been told, or its lease has run out.
        self.fences: list[int] = []
        self.counters = Counters()
        self.meter = RateMeter(self.counters)
        # True if the last entry could not hand out or drop all that was due.
        self.has_leftovers = False
        self._selector: Selector | None = None
        self.backlog = Backlog()
        self.keys = Keys(self.backlog)
        self.ready = ReadySet()
        self.in_flight = Ranges()
        self.framing_bytes = self.in_flight_framing_bytes = 0  # Totals of Column.FRAMING.
        self.scheduled = Ranges()
        self.parked = Ranges()  # Live messages that wait for a replay to end.
        self.backing_off = Ranges()  # Messages in their redelivery back-off.
        # In-flight messages that have expired or been replaced by a later value. Their consumer
        # keeps them, and they are removed only if it gives them back.
        self.expired = Ranges()
        self.outdated = Ranges()
        self.due_times = Timetable()
        self.backoff_times = Timetable()
        self.expiry_times = Timetable()
        self.failing = Ranges()  # Messages that have failed repeatedly.
        # True while a message backs off because its consumer left or timed out, which returned all
        # of that consumer's messages together. Later messages must then not be delivered before it.
        self.is_held_up = False
        # One past the highest sequence that was acknowledged. Version 1 does not keep it.
        self.acknowledged_end = 0
        self.displaced: DisplacedMessages | None = None
        self.restored = Ranges()  # Replayed messages that took the place of displaced ones.
        # Only the tenant's built-in dead-letter queue uses these three.
        self.pending_dead_letters: list[PendingDeadLetters] = []
        # Dead letters of MQTT sessions, which are exempt from the tenant's limit.
        self.exempt = Ranges()
        self.exempt_bytes = 0

    @property
    def counted_bytes(self) -> int:
        """The bytes that count towards the tenant's limit."""
        size = self.backlog.bytes - self.exempt_bytes
        if self.displaced is not None:
            size += self.displaced.backlog.bytes
        for pending in self.pending_dead_letters:
            size += 0 if pending.reason == SESSION_OVER_QUOTA else pending.backlog.bytes
        return size

    @property
    def departing(self) -> list[Backlog]:
        """Backlogs that the queue still has to deal with, but that do not count in its depth."""
        backlogs = [each.backlog for each in self.pending_dead_letters]
        return backlogs if self.displaced is None else [self.displaced.backlog, *backlogs]

    @property
    def is_exclusive(self) -> bool:
        return self.settings.access == "exclusive"

    @property
    def connection(self) -> bytes:
        """The connection that declared the queue as exclusive to itself, or else nothing."""
        return b"" if self.lifetime is None else self.lifetime.connection

    def is_locked_against(self, connection: bytes) -> bool:
        return self.connection not in (b"", connection)

    @property
    def waiting_count(self) -> int:
        return self.backlog.count - self.in_flight.count

    @property
    def subscriber_count(self) -> int:
        """How many consumers are sent messages without asking for each."""
        return sum([not (each.is_passive or each.ticket) for each in self.consumers])

    @property
    def name_at_home(self) -> str:
        return self.settings.home_queue or self.name

    @property
    def has_owners(self) -> bool:
        """Whether a consumer has the whole queue, or some of its keys, to itself."""
        return self.is_exclusive or self.settings.order_by_key

    def fence(self, consumer: Consumer) -> None:
        """Call before a consumer's epoch ends without its consent. A pull cannot be told."""
        if consumer.site and consumer.epoch and self.has_owners and not consumer.ticket:
            self.fences.append(consumer.epoch)

    @property
    def is_replaying(self) -> bool:
        return self.replay is not None and self.replay.is_active

    @property
    def arrived_end(self) -> int:
        """The sequence below which no new message will arrive."""
        return self.replay.next if self.replay and self.replay.is_active else self.backlog.end

    @property
    def selector(self) -> Selector | None:
        """The compiled selector. Each queue keeps its own, as a shared cache could be too small."""
        if not (text := self.settings.selector):
            return None
        if self._selector is None or self._selector.text != text:
            self._selector = compile_selector(text)
        return self._selector

    def takes(self, candidate: Candidate) -> bool:
        selector = self.selector
        return selector is None or selector.accepts(candidate)

    def stage_of(self, sequence: int) -> str:
        stages: dict[str, Ranges | ReadySet] = {
            "ready": self.ready,
            "in-flight": self.in_flight,
            "scheduled": self.scheduled,
            "retrying": self.backing_off,
        }
        return next((name for name, each in stages.items() if sequence in each), "blocked")

    def first_waiting(self, start: int = 0, end: int = NO_END) -> Range | None:
        """The oldest messages of this span that no consumer holds."""
        spans = self.backlog.held.within(start, end)
        return next((each for span in spans for each in self.in_flight.outside(*span)), None)

    def _framing_of(self, start: int, end: int) -> int:
        return sum(self.backlog.values(Column.FRAMING, start, end)) if self.framing_bytes else 0

    def replaced_by(self, attributes: DeliveryAttributes, now_ms: int) -> int | None:
        """Return the last value that a new message would replace, and whose room it could use."""
        return self.keys.newest.get(self.replacing_key(attributes, now_ms))

    def replacing_key(self, attributes: DeliveryAttributes, now_ms: int) -> int:
        """Return the key whose last value a new message would replace at once, or else 0."""
        mode = self.settings.last_value
        if (
            mode == "none"
            or self.is_replaying
            or self.parked
            or max(attributes.due_ms, default=0) > now_ms
        ):
            return 0
        return SINGLE_VALUE_KEY if mode == "one" else attributes.keys[0] if attributes.keys else 0

    def admit(self, start: int, end: int) -> list[Range]:
        """Make messages ready, or queue them behind their keys. Returns the values they replace."""
        if self.settings.order_by_key:
            for first in self.keys.chain(start, end):
                self.offer(*first)
            return []
        self.offer(start, end)
        return self.keys.replace(start, end) if self.settings.last_value != "none" else []

    def offer(self, start: int, end: int) -> None:
        """Add messages to the ready set, and to that of each consumer that has selected them."""
        runs = [(0, start, end)]
        column = Column.PRIORITY if self.settings.max_priority is None else Column.RANK
        if self.backlog.has(column, start, end):
            runs = list(equal_runs(self.backlog.values(column, start, end), start))
        for priority, first, stop in runs:
            self.ready.add(priority, first, stop)
            for consumer in self.selective:
                for wanted in consumer.selected.within(first, stop):
                    consumer.ready.add(priority, *wanted)

    def select(self, consumer: Consumer, start: int, end: int) -> None:
        for held in self.backlog.held.within(start, end):
            for new in list(consumer.selected.outside(*held)):
                consumer.selected.add(*new)
                for priority, ranges in self.ready.by_priority.items():
                    for ready in ranges.within(*new):
                        consumer.ready.add(priority, *ready)

    def forget(self, start: int, end: int) -> int:
        """Remove messages that no consumer holds. Returns the bytes that their tenant gains."""
        self._remove_from_ready(start, end)
        for stage in self._tracked_ranges():
            if stage.count:
                stage.remove(start, end)
        exempt_bytes = 0
        if self.exempt.count:
            for span in self.exempt.remove(start, end):
                exempt_bytes += sum(self.backlog.sizes(*span))
            self.exempt_bytes -= exempt_bytes
        for consumer in self.selective:
            consumer.selected.remove(start, end)
        if self.keys.newest:
            for first in self.keys.unchain(start, end):
                self.offer(*first)
        if (replay := self.replay) and replay.held:
            sizes = self.backlog.sizes(max(start, replay.start), min(end, replay.next))
            replay.held, replay.held_bytes = (
                replay.held - len(sizes),
                replay.held_bytes - sum(sizes),
            )
        self.framing_bytes -= self._framing_of(start, end)
        return self.backlog.release(start, end) - exempt_bytes

    def _tracked_ranges(self) -> tuple[Ranges, ...]:
        return (
            self.scheduled,
            self.parked,
            self.backing_off,
            self.expired,
            self.outdated,
            self.failing,
            self.restored,
        )

    def forget_all(self) -> None:
        """Like `forget`, but quick however deep the queue is."""
        self.backlog.clear()
        self.keys.newest, self.ready = {}, ReadySet()
        for stage in (self.in_flight, self.exempt, *self._tracked_ranges()):
            stage.clear()
        self.exempt_bytes, self.is_held_up = 0, False
        self.framing_bytes = self.in_flight_framing_bytes = 0
        for consumer in self.consumers:
            consumer.in_flight, consumer.selected, consumer.ready = Ranges(), Ranges(), ReadySet()
            consumer.in_flight_bytes, consumer.timed_sequence = 0, None
        if self.replay:
            self.replay.held = self.replay.held_bytes = 0

    def take_back(self, consumer: Consumer, start: int, end: int) -> list[Range]:
        """Take whichever of these messages the consumer holds. Repeats are normal, and harmless."""
        taken = consumer.in_flight.remove(start, end)
        for begin, stop in taken:
            self.in_flight.remove(begin, stop)
            consumer.in_flight_bytes -= sum(self.backlog.sizes(begin, stop))
            self.in_flight_framing_bytes -= self._framing_of(begin, stop)
        if consumer.timed_sequence is not None and start <= consumer.timed_sequence < end:
            consumer.timed_sequence = None
        return taken

    @property
    def candidates(self) -> list[Consumer]:
        """The consumers that may be active.

        A passive one that holds messages keeps the next waiting, so that none are worked on out of
        order. A declared queue follows RabbitMQ instead, and moves on at once.
        """
        if not self.is_exclusive:
            return self.consumers
        for each in self.consumers:
            if not each.is_passive or (each.in_flight.count and self.declaration is None):
                return [each]
        return []

    def activate(self) -> Iterator[Consumer]:
        """Give an epoch to each consumer that should now be active, and yield it."""
        for consumer in self.candidates:
            if not consumer.epoch:
                self.epoch += 1
                consumer.epoch = self.epoch
                yield consumer

    @property
    def has_total_order(self) -> bool:
        """Whether all messages are delivered in one order: exclusive, and not ordered by key."""
        return self.is_exclusive and not self.settings.order_by_key

    def hand_over(self, consumer: Consumer, start: int, end: int, size: int) -> None:
        self._remove_from_ready(start, end)
        self.in_flight.add(start, end)
        self.in_flight_framing_bytes += self._framing_of(start, end)
        consumer.in_flight.add(start, end)
        consumer.in_flight_bytes += size
        if self.settings.ack_timeout_ms:
            self.backlog.set_values(Column.TURN, start, [consumer.handed] * (end - start))
        consumer.handed += end - start

    def _remove_from_ready(self, start: int, end: int) -> None:
        if not self.ready.count:
            return
        ranks: set[int] | None = None
        if len(self.ready.by_priority) > PRIORITY_MAX + 1:  # Only ranks can be so many.
            ranks = set(self.backlog.values(Column.RANK, start, end))
        self.ready.remove(start, end, ranks)
        for consumer in self.selective:
            consumer.ready.remove(start, end, ranks)

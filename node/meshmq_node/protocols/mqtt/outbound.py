"""Sends queued messages to a client within its window, and settles them as it acknowledges.

Packet ids are derived from the queue's sequences, so a message has the same id whichever node sends
it. The ids of QoS 2 messages are also stored in the log, because reusing one too early would lose a
message.
"""

from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Protocol

from meshmq import envelope
from meshmq.envelope import Stamp
from meshmq.envelope_bytes import uniform_run
from meshmq.errors import Problem
from meshmq.wire import MessageDisposition
from meshmq_node.delivery.consumers import Binding
from meshmq_node.protocols.mqtt import encoding
from meshmq_node.protocols.mqtt.client import Client
from meshmq_node.protocols.mqtt.delivery_options import DeliveryOptions, Retain
from meshmq_node.protocols.mqtt.message_mapping import LIFETIME_MS_MIN, MappedHead
from meshmq_node.protocols.mqtt.packets import Acks, Kind, Reason, forbidden
from meshmq_node.protocols.mqtt.writer import Writer
from meshmq_node.statemachine.mqtt.commands import Exchanges
from meshmq_node.statemachine.queues.ranges import joined
from meshmq_node.transport.protocol_handler import TICK_S

WINDOW_MAX = 2048
_PUBREC_WAIT_S_MAX = 1.0  # How long a silent client's PUBREC holds up messages of a lower QoS.
_UNWRITTEN_BYTES_MAX = 2**20  # Beyond this, messages wait on disk.

_SESSION_IDS = range(1, 32_769)
_EXCHANGE_IDS = range(32_769, 49_153)
_SHARED_IDS = range(49_153, 65_536)  # For groups and named queues.
_ONLY_TO_FINISH = DeliveryOptions(2, Retain.NEVER, b"")


class Source(Protocol):
    """A queue that the client consumes."""

    binding: Binding
    is_session: bool

    def options_for(self, run: "Run", mapped: MappedHead) -> DeliveryOptions | None:
        """Return the options for the run's next message, or None if the client must not get it."""


@dataclass(slots=True)
class Run:
    source: Source
    stamp: Stamp
    envelopes: list[bytes]
    epoch: int
    first: int
    redelivered: bool
    size: int
    sent: int = 0
    # Sequences to acknowledge without the client's answer.
    skipped: list[int] = field(default_factory=list)

    @property
    def sequence(self) -> int:
        return self.first + self.sent


Origin = tuple[Source, int]  # A queue, and the consumer's epoch.
_InFlight = tuple[Origin, int]  # Where a message came from, and its sequence.


class Outbound:
    __slots__ = (
        "_client",
        "_completing",
        "_held_bytes",
        "_in_flight",
        "_pubrec_wait_s",
        "_resumed",
        "_resumed_end",
        "_runs",
        "_unreleased",
        "has_answered",
        "window",
        "writer",
    )

    def __init__(self, client: Client, writer: Writer, receive_maximum: int) -> None:
        self.window = min(receive_maximum, WINDOW_MAX)
        self.writer = writer
        self.has_answered = False  # The handler resets this at each tick.
        self._client = client
        self._runs: list[Run] = []  # This stays short, because no queue delivers while a run waits.
        self._held_bytes = 0  # The total size of `_runs`.
        self._in_flight: dict[int, _InFlight] = {}
        # Ids that have had their PUBREC, and whether PUBREL has been sent.
        self._completing: dict[int, bool] = {}
        self._resumed: dict[int, int] = {}  # Ids from an earlier connection, by sequence.
        # Session messages below this sequence were queued before this connection.
        self._resumed_end = 0
        # Most clients pass a QoS 2 message to the application only at its PUBREL. To keep order,
        # the same publisher's later messages of a lower QoS wait until then. This maps each such
        # packet id to its publisher's client id.
        self._unreleased: dict[int, str] = {}
        self._pubrec_wait_s = 0.0

    @property
    def has_room(self) -> bool:
        return not self._is_backed_up and self._client.socket.has_memory

    @property
    def _is_backed_up(self) -> bool:
        return bool(self._runs) or self.writer.unwritten_bytes >= _UNWRITTEN_BYTES_MAX

    @property
    def is_waiting(self) -> bool:
        return bool(self._in_flight or self._completing or self._is_backed_up)

    def resume(self, held: dict[int, int], received: list[int], end: int) -> None:
        """Resume QoS 2 exchanges.

        The messages of `held` are resent; `received` need only PUBREL.
        """
        self._resumed = {sequence: packet_id for packet_id, sequence in held.items()}
        self._resumed_end = end
        self._send_releases(received)

    def send(self, run: Run) -> None:
        self._runs.append(run)
        self._pump()

    def tick(self) -> None:
        """Stop waiting for a PUBREC, which a client may withhold until it gets more messages."""
        is_awaited = self._runs and self._unreleased and not self.writer.unwritten_bytes
        self._pubrec_wait_s = self._pubrec_wait_s + TICK_S if is_awaited else 0.0
        if self._pubrec_wait_s > _PUBREC_WAIT_S_MAX:
            self._pubrec_wait_s = 0.0
            self._stop_waiting_for([each for each in self._unreleased if each in self._in_flight])
            self._pump()

    def forget(self, source: Source) -> list[int]:
        """Drop a queue's unsent messages. Returns the sequences that the client has been sent."""
        self._runs = [run for run in self._runs if run.source is not source]
        self._count_held()
        flights = self._in_flight.values()
        return sorted(at for origin, at in flights if origin == (source, source.binding.epoch))

    def take(self, packet: Acks) -> None:
        """Raises Violation."""
        self.has_answered, self._pubrec_wait_s = True, 0.0
        if packet.kind is Kind.PUBCOMP:
            self._complete(packet.ids)
        elif packet.kind is Kind.PUBREC:
            self._take_pubrecs(packet)
        else:
            if any(each in _EXCHANGE_IDS and each in self._in_flight for each in packet.ids):
                raise forbidden("a PUBACK for a message of QoS 2")
            self._settle(packet.ids, packet.reason)
        self._pump()
        if self._runs and self._unreleased:
            # Nothing may be sent until a PUBREC comes, and TCP's delayed ACK would hold that up.
            self._client.socket.acknowledge_input()

    def _take_pubrecs(self, packet: Acks) -> None:
        client, in_flight = self._client, self._in_flight
        ids = [each for each in dict.fromkeys(packet.ids) if each in in_flight]
        if any(each not in _EXCHANGE_IDS for each in ids):
            raise forbidden("a PUBREC for a message of QoS 1")
        if packet.reason >= Reason.FAILED:
            self._settle(ids, packet.reason)
            self._note_completed(ids)
            self._stop_waiting_for(ids)
            return
        for each in packet.ids:
            if self._completing.get(each):
                self._send_releases([each])
            elif not (each in in_flight or each in self._completing or self._is_resumed(each)):
                reason = Reason.PACKET_ID_NOT_FOUND
                client.socket.write(client.dialect.failure(Kind.PUBREL, each, reason, None))
        if ids and client.is_persistent:
            # After PUBREL, the client treats this id as a new message. So the log must settle this
            # message first, or a resend would be a duplicate.
            self._completing.update(dict.fromkeys(ids, False))
            self._settle(ids, 0, then_release=True)
        elif ids:
            self._settle(ids, 0)
            self._send_releases(ids)

    def _settle(self, ids: list[int], reason: int, *, then_release: bool = False) -> None:
        disposition = (
            MessageDisposition.REJECT if reason >= Reason.FAILED else MessageDisposition.ACK
        )
        pop, done = self._in_flight.pop, partial(self._settled, ids) if then_release else None
        flights = [flight for each in ids if (flight := pop(each, None))]
        for (source, epoch), group in groupby(flights, itemgetter(0)):
            ranges = joined(sorted(map(itemgetter(1), group)))
            self._client.gateway.queues.settle(source.binding, epoch, disposition, ranges, done)

    def _settled(self, ids: list[int], problem: Problem | None) -> None:
        if problem is None:
            self._send_releases(ids)
            self._pump()
        else:
            self._client.end(problem)

    def _send_releases(self, ids: list[int]) -> None:
        if ids:
            self._completing.update(dict.fromkeys(ids, True))
            self._client.socket.write(encoding.acks(Kind.PUBREL, ids))
            self._stop_waiting_for(ids)

    def _stop_waiting_for(self, ids: list[int]) -> None:
        for packet_id in ids:
            self._unreleased.pop(packet_id, None)

    def _complete(self, ids: list[int]) -> None:
        completing = self._completing
        self._note_completed(
            [each for each in ids if completing.get(each) and completing.pop(each)]
        )

    def _note_completed(self, ids: list[int]) -> None:
        client = self._client
        if ids and client.is_persistent:
            command = Exchanges(client.attachment.client, completed=ids)
            client.gateway.sessions.submit(client.attachment, command)

    def _pump(self) -> None:
        begun: list[tuple[int, int]] = []
        while self._runs:
            run = self._runs[0]
            while run.sent < len(run.envelopes) and self._send_some(run, begun):
                pass
            if run.skipped:
                ranges, run.skipped = joined(run.skipped), []
                self._client.gateway.queues.settle(
                    run.source.binding, run.epoch, MessageDisposition.ACK, ranges
                )
            if run.sent < len(run.envelopes):
                break
            del self._runs[0]
        self._count_held()
        self.writer.send(self.writer.take(), begun)

    def _count_held(self) -> None:
        if self._runs or self._held_bytes:
            size = sum([run.size for run in self._runs])
            self._client.socket.hold_output(size - self._held_bytes)
            self._held_bytes = size

    def _send_some(self, run: Run, begun: list[tuple[int, int]]) -> bool:
        """Send or skip the run's next messages with one head. Returns False if they must wait."""
        room = self.window - len(self._in_flight) - len(self._completing)
        # A resumed message may have its own packet id, so then messages go one at a time.
        most = 1 if self._resumed or room < 1 else room
        head, end = uniform_run(run.envelopes, run.sent, min(len(run.envelopes), run.sent + most))
        mapped, count = self.writer.map_head(head), end - run.sent
        options = run.source.options_for(run, mapped)
        resumed_id = self._resumed.get(run.sequence) if run.source.is_session else None
        if resumed_id:
            options, qos = options or _ONLY_TO_FINISH, 2
        elif options is None:
            return self._skip(run, count, MessageDisposition.ACK)
        else:
            qos = min(options.qos, mapped.qos) if options.queue_filter is None else options.qos
            if self._is_stale(run, mapped, options):
                return self._skip(
                    run, count, MessageDisposition.REJECT if mapped.qos else MessageDisposition.ACK
                )
        if qos < 2 and self._unreleased and run.stamp.client_id in self._unreleased.values():
            return False
        ids = [resumed_id] if resumed_id else self._choose_ids(run, qos, count)
        if qos and (room < 1 or not ids):
            return False
        count = len(ids) or count
        some = run.envelopes[run.sent : run.sent + count]
        dup = bool(resumed_id) or (run.redelivered and qos == 1)
        if resumed_id:
            del self._resumed[run.sequence]
        if options.queue_filter is not None:
            mapped = self.writer.map_head(head, options.queue_filter)
        if not self.writer.add(run.stamp, mapped, options, some, len(head), qos, ids, dup):
            self._send_releases(ids if resumed_id else [])
            return self._skip(run, count, MessageDisposition.REJECT)
        if not qos:
            return self._skip(run, count, MessageDisposition.ACK)
        origin = run.source, run.epoch
        self._in_flight.update({each: (origin, at) for at, each in enumerate(ids, run.sequence)})
        if qos == 2:
            self._unreleased.update(dict.fromkeys(ids, run.stamp.client_id))
        if qos == 2 and not resumed_id:
            begun += ((each, at) for at, each in enumerate(ids, run.sequence))
        run.sent += count
        return True

    def _is_stale(self, run: Run, mapped: MappedHead, options: DeliveryOptions) -> bool:
        if run.redelivered and not mapped.qos and options.queue_filter is None:
            return True  # The client may have had it, and QoS 0 is at most once.
        if mapped.timing is None or not run.source.is_session:
            return False
        has_waited = run.sequence < self._resumed_end or options.retain is Retain.ALWAYS
        if mapped.is_immediate and has_waited:
            return True
        stamp_ms, now_ms = run.stamp.time_ms, self._client.gateway.wall_ms
        return (
            max(envelope.expiry_ms(mapped.timing, stamp_ms), stamp_ms + LIFETIME_MS_MIN) <= now_ms
        )

    def _skip(self, run: Run, count: int, disposition: MessageDisposition) -> bool:
        span = run.sequence, run.sequence + count
        if disposition is MessageDisposition.ACK:
            run.skipped += range(*span)
        else:
            self._client.gateway.queues.settle(run.source.binding, run.epoch, disposition, [span])
        run.sent += count
        return True

    def _choose_ids(self, run: Run, qos: int, count: int) -> list[int]:
        if not qos:
            return []
        pool = _EXCHANGE_IDS if qos == 2 else _SESSION_IDS if run.source.is_session else _SHARED_IDS
        start = run.sequence % len(pool)
        ids = list(pool[start : start + count])
        if qos == 1 and self._in_flight.keys().isdisjoint(ids):
            return ids
        if pool is _SESSION_IDS:
            return [] if ids[0] in self._in_flight else ids[:1]
        if not any(map(self._is_taken, ids)):
            return ids
        for at in range(start, start + len(pool)):
            if not self._is_taken(packet_id := pool[at % len(pool)]):
                return [packet_id]
        return []

    def _is_taken(self, packet_id: int) -> bool:
        is_open = packet_id in self._in_flight or packet_id in self._completing
        return is_open or self._is_resumed(packet_id)

    def _is_resumed(self, packet_id: int) -> bool:
        return packet_id in self._resumed.values()

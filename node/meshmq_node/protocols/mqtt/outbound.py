"""Sends queued messages to a client within its window, and settles them as it acknowledges.

Packet ids are derived from the queue's sequences, so a message has the same id whichever node sends
it. The ids of QoS 2 messages are also stored in the log, because reusing one too early would lose a
message.
"""

from functools import partial
from typing import Final, Protocol

from meshmq import envelope
from meshmq.envelope import Stamp, StampedRun
from meshmq.envelope_bytes import end_of_head, size_of
from meshmq.errors import Problem
from meshmq.spans import joined
from meshmq.wire import MessageDisposition
from meshmq_node.delivery.binding import Binding, Finished
from meshmq_node.protocols.mqtt import encoding
from meshmq_node.protocols.mqtt.client import Client
from meshmq_node.protocols.mqtt.delivery_options import DeliveryOptions, Retain
from meshmq_node.protocols.mqtt.message_mapping import LIFETIME_MS_MIN, MappedHead, MappedHeader
from meshmq_node.protocols.mqtt.packets import Acks, Kind, Reason, forbidden
from meshmq_node.protocols.mqtt.writer import Writer
from meshmq_node.statemachine.mqtt.commands import Exchanges
from meshmq_node.transport.protocol_handler import TICK_S

WINDOW_MAX = 2048
_PUBREC_WAIT_S_MAX = 1.0  # How long a silent client's PUBREC holds up messages of a lower QoS.
_UNWRITTEN_BYTES_MAX = 2**20  # Beyond this, messages wait on disk.

# Each pool of packet ids is its first id and its size.
_SESSION_IDS: Final = 1, 32_768
_EXCHANGE_IDS: Final = 32_769, 16_384
_SHARED_IDS: Final = 49_153, 16_383  # For groups and named queues.
_ONLY_TO_FINISH = DeliveryOptions(2, Retain.NEVER, b"")


class Source(Protocol):
    """A queue that the client consumes."""

    binding: Binding
    is_session: bool

    def options_for(self, batch: "Batch", mapped: MappedHead) -> DeliveryOptions | None:
        """Return the options for the next message, or None if the client must not get it."""


class Batch:
    """Consecutive messages of one queue, which are sent one after another."""

    def __init__(
        self, source: Source, runs: list[StampedRun], epoch: int, first: int, redelivered: bool
    ) -> None:
        self.source = source
        self.is_session = source.is_session
        self.envelopes: list[bytes] = []
        # For each message, the stamp of the run that it came in, and the end of that run.
        self.stamps: list[Stamp] = []
        self.run_ends: list[int] = []
        for stamp, envelopes in runs:
            end = len(self.envelopes) + len(envelopes)
            for each in envelopes:
                self.envelopes.append(each)
                self.stamps.append(stamp)
                self.run_ends.append(end)
        self.origin = _Origin(source, epoch)
        self.first = first
        self.redelivered = redelivered
        self.size = size_of(self.envelopes)
        self.sent = 0
        # Sequences to settle without the client's answer.
        self.skipped: list[int] = []
        self.rejected: list[int] = []

    @property
    def sequence(self) -> int:
        return self.first + self.sent

    @property
    def stamp(self) -> Stamp:
        return self.stamps[self.sent]


class _Origin:
    """A queue, and the consumer's epoch."""

    def __init__(self, source: Source, epoch: int) -> None:
        self.source = source
        self.epoch = epoch

    def is_same(self, other: "_Origin") -> bool:
        return self.source is other.source and self.epoch == other.epoch


_InFlight = tuple[_Origin, int]  # Where a message came from, and its sequence.


class Outbound:
    __slots__ = (
        "_batches",
        "_client",
        "_completing",
        "_held_bytes",
        "_in_flight",
        "_pubrec_wait_s",
        "_resumed",
        "_resumed_end",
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
        self._batches: list[
            Batch
        ] = []  # This stays short, because no queue delivers while a batch waits.
        self._held_bytes = 0  # The total size of `_batches`.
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
        return bool(self._batches) or self.writer.unwritten_bytes >= _UNWRITTEN_BYTES_MAX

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

    def send(self, batch: Batch) -> None:
        self._batches.append(batch)
        self._pump()

    def tick(self) -> None:
        """Stop waiting for a PUBREC, which a client may withhold until it gets more messages."""
        is_awaited = self._batches and self._unreleased and not self.writer.unwritten_bytes
        self._pubrec_wait_s = self._pubrec_wait_s + TICK_S if is_awaited else 0.0
        if self._pubrec_wait_s > _PUBREC_WAIT_S_MAX:
            self._pubrec_wait_s = 0.0
            self._stop_waiting_for([each for each in self._unreleased if each in self._in_flight])
            self._pump()

    def forget(self, source: Source) -> list[int]:
        """Drop a queue's unsent messages. Returns the sequences that the client has been sent."""
        self._batches = [batch for batch in self._batches if batch.source is not source]
        self._count_held()
        current = _Origin(source, source.binding.epoch)
        return sorted(at for origin, at in self._in_flight.values() if origin.is_same(current))

    def take(self, packet: Acks) -> None:
        """Raises Violation."""
        self.has_answered, self._pubrec_wait_s = True, 0.0
        if packet.kind is Kind.PUBCOMP:
            self._complete(packet.ids)
        elif packet.kind is Kind.PUBREC:
            self._take_pubrecs(packet)
        else:
            if any(_is_for_exchange(each) and each in self._in_flight for each in packet.ids):
                raise forbidden("a PUBACK for a message of QoS 2")
            self._settle(packet.ids, packet.reason)
        self._pump()
        if self._batches and self._unreleased:
            # Nothing may be sent until a PUBREC comes, and TCP's delayed ACK would hold that up.
            self._client.socket.acknowledge_input()

    def _take_pubrecs(self, packet: Acks) -> None:
        client, in_flight = self._client, self._in_flight
        ids = [each for each in dict.fromkeys(packet.ids) if each in in_flight]
        if any(not _is_for_exchange(each) for each in ids):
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
        done = partial(self._settled, ids) if then_release else None
        groups: list[tuple[_Origin, list[int]]] = []
        for each in ids:
            if (flight := self._in_flight.pop(each, None)) is not None:
                origin, sequence = flight
                if not (groups and groups[-1][0].is_same(origin)):
                    groups.append((origin, []))
                groups[-1][1].append(sequence)
        for origin, sequences in groups:
            self._settle_in_queue(origin, disposition, sorted(sequences), done)

    def _settle_in_queue(
        self,
        origin: _Origin,
        disposition: MessageDisposition,
        sequences: list[int],
        done: Finished | None = None,
    ) -> None:
        queues = self._client.gateway.queues
        queues.settle(origin.source.binding, origin.epoch, disposition, joined(sequences), done)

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
        while self._batches:
            batch = self._batches[0]
            while batch.sent < len(batch.envelopes) and self._send_some(batch, begun):
                pass
            if batch.rejected:
                self._settle_in_queue(batch.origin, MessageDisposition.REJECT, batch.rejected)
            if batch.skipped:
                self._settle_in_queue(batch.origin, MessageDisposition.ACK, batch.skipped)
            batch.rejected, batch.skipped = [], []
            if batch.sent < len(batch.envelopes):
                break
            del self._batches[0]
        self._count_held()
        self.writer.send(self.writer.take(), begun)

    def _count_held(self) -> None:
        if self._batches or self._held_bytes:
            size = sum([batch.size for batch in self._batches])
            self._client.socket.hold_output(size - self._held_bytes)
            self._held_bytes = size

    def _send_some(self, batch: Batch, begun: list[tuple[int, int]]) -> bool:
        """Send or skip the batch's next messages with one head. Returns False if they must wait."""
        mapped = self.writer.map_head(batch.envelopes[batch.sent])
        options = batch.source.options_for(batch, mapped)
        most = max(self.window - len(self._in_flight), 1)
        end = end_of_head(
            batch.envelopes, batch.sent, min(batch.run_ends[batch.sent], batch.sent + most)
        )
        while batch.sent < end:
            if not self._send_next(batch, mapped, options, begun):
                return False
        return True

    def _send_next(
        self,
        batch: Batch,
        mapped: MappedHead,
        options: DeliveryOptions | None,
        begun: list[tuple[int, int]],
    ) -> bool:
        packed, published_qos = batch.envelopes[batch.sent], mapped.header.qos
        resumed_id = (
            self._resumed.get(batch.sequence, 0) if self._resumed and batch.is_session else 0
        )
        if resumed_id:
            options, qos = options or _ONLY_TO_FINISH, 2
        elif options is None:
            return _skip(batch, batch.skipped)
        else:
            qos = min(options.qos, published_qos) if options.queue_filter is None else options.qos
            if self._is_stale(batch, mapped.header, options):
                return _skip(batch, batch.rejected if published_qos else batch.skipped)
        if qos < 2 and self._unreleased and batch.stamp.client_id in self._unreleased.values():
            return False
        if qos and len(self._in_flight) + len(self._completing) >= self.window:
            return False
        if not (packet_id := resumed_id or self._choose_id(batch, qos)) and qos:
            return False
        if resumed_id:
            del self._resumed[batch.sequence]
        if options.queue_filter is not None:
            mapped = self.writer.map_head(packed, options.queue_filter)
        dup = bool(resumed_id) or (batch.redelivered and qos == 1)
        if not self.writer.add(batch.stamp, mapped, options, packed, qos, packet_id, dup):
            self._send_releases([resumed_id] if resumed_id else [])
            return _skip(batch, batch.rejected)
        if not qos:
            return _skip(batch, batch.skipped)
        self._in_flight[packet_id] = batch.origin, batch.sequence
        if qos == 2:
            self._unreleased[packet_id] = batch.stamp.client_id
            if not resumed_id:
                begun.append((packet_id, batch.sequence))
        batch.sent += 1
        return True

    def _is_stale(self, batch: Batch, header: MappedHeader, options: DeliveryOptions) -> bool:
        if batch.redelivered and not header.qos and options.queue_filter is None:
            return True  # The client may have had it, and QoS 0 is at most once.
        if header.timing is None or not batch.is_session:
            return False
        has_waited = batch.sequence < self._resumed_end or options.retain is Retain.ALWAYS
        if header.is_immediate and has_waited:
            return True
        stamp_ms, now_ms = batch.stamp.time_ms, self._client.gateway.wall_ms
        return (
            max(envelope.expiry_ms(header.timing, stamp_ms), stamp_ms + LIFETIME_MS_MIN) <= now_ms
        )

    def _choose_id(self, batch: Batch, qos: int) -> int:
        """Return the next message's packet id, or 0 if it needs none or must wait for one."""
        if not qos:
            return 0
        lowest, size = (
            _EXCHANGE_IDS if qos == 2 else _SESSION_IDS if batch.is_session else _SHARED_IDS
        )
        packet_id = lowest + batch.sequence % size
        if qos == 1 and packet_id not in self._in_flight:
            return packet_id
        if qos == 1 and batch.is_session:
            return 0
        for sequence in range(batch.sequence, batch.sequence + size):
            if not self._is_taken(packet_id := lowest + sequence % size):
                return packet_id
        return 0

    def _is_taken(self, packet_id: int) -> bool:
        is_open = packet_id in self._in_flight or packet_id in self._completing
        return is_open or self._is_resumed(packet_id)

    def _is_resumed(self, packet_id: int) -> bool:
        return bool(self._resumed) and packet_id in self._resumed.values()


def _is_for_exchange(packet_id: int) -> bool:
    return 0 <= packet_id - _EXCHANGE_IDS[0] < _EXCHANGE_IDS[1]


def _skip(batch: Batch, sequences: list[int]) -> bool:
    sequences.append(batch.sequence)
    batch.sent += 1
    return True

"""The leader's task that publishes pending dead letters to their queues' dead-letter exchanges."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

import msgspec

from meshmq import envelope
from meshmq.envelope import TIME_MS_MAX, Death, Header, Stamp, header_of
from meshmq.envelope_bytes import body_start, header_bytes_of, topic_of
from meshmq.errors import InvalidInput, Problem
from meshmq.wire import DeadLetter
from meshmq_node.base import exchange_topics
from meshmq_node.cluster import costs
from meshmq_node.cluster.batching import Batcher
from meshmq_node.cluster.message_reader import WORK_PER_STEP, MessageReader
from meshmq_node.statemachine import work
from meshmq_node.statemachine.commands import Publish
from meshmq_node.statemachine.exchanges.dead_letters import (
    PENDING_QUEUE,
    REJECTED,
    DeadLetterAddress,
    is_cycle,
)
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.queues.ranges import NO_END, equal_runs
from meshmq_node.statemachine.state import State
from meshmq_node.statemachine.tenant import Tenant

# A tenant's next dead letters are read once these have been applied.
_ROUND_MESSAGES = 1024
_ROUND_BYTES = 2**20
_MESSAGE_WORK = 8192

# AMQP 0-9-1's names for our reasons. Any other is a consumer's or a rule's rejection.
_REASONS = {"expired": "expired", "maxlen": "maxlen", "max-redeliveries": "delivery_limit"}
_DEATHS_KEY = "z"
_TIMING_KEYS = frozenset("xdwl")  # A dead letter must not expire, or be delayed, again by these.
_decode_fields = msgspec.msgpack.Decoder(dict[str, msgspec.Raw]).decode

_UNPUBLISHABLE = Problem("no-destination", "These dead letters cannot go to an exchange.")


class DeadLetterPublisher:
    """It works from the current state, so a new leader carries on where the last one stopped."""

    def __init__(self, batcher: Batcher, reader: MessageReader) -> None:
        self._batcher = batcher
        self._reader = reader
        self._unanswered: Counter[str] = Counter()  # Commands, by tenant.

    def step(self, state: State) -> bool:
        """Returns whether more could be done at once."""
        work_max = self._reader.work + WORK_PER_STEP
        for name, tenant in state.tenants.items():
            pending = tenant.queues.get(PENDING_QUEUE)
            if pending is None or not pending.backlog.count or name in self._unanswered:
                continue
            if self._reader.work >= work_max:
                return True
            for command, cost_ns in self._round(state, tenant, pending, work_max):
                self._unanswered[name] += 1
                answered = partial(self._answered, name)
                self._batcher.submit_as_leader(command, answered, cost_ns, (name, PENDING_QUEUE))
        return False

    def _answered(self, tenant: str, _: object) -> None:
        self._unanswered[tenant] -= 1
        if not self._unanswered[tenant]:
            del self._unanswered[tenant]

    def _round(
        self, state: State, tenant: Tenant, pending: Queue, work_max: int
    ) -> Iterator[tuple[Publish, int]]:
        backlog, former = pending.backlog, tenant.exchanges.former_addresses
        start, end = next(backlog.held.within(0, NO_END))
        end = backlog.fit(start, min(end, start + _ROUND_MESSAGES), _ROUND_BYTES)[0]
        origins = [
            (backlog.dead_letter(each), former.find(tenant.queues, pending, each))
            for each in range(start, end)
        ]
        for (mark, address), first, stop in equal_runs(origins, start):
            positions, at = backlog.positions(first, stop), first
            while at < stop:
                stamp, read = self._reader.run_at(positions, at - first, backlog.parts.get(at))
                self._reader.work += len(read) * _MESSAGE_WORK
                time_ms = backlog.arrival_ms(at)
                is_imported = not state.gave_id(stamp.incarnation, stamp.index)
                made = [
                    readdressed(each, mark, address, time_ms)
                    if mark and address and not (is_imported and _has_circled(each, mark))
                    else b""
                    for each in read
                ]
                yield from _commands(tenant, stamp, at, made)
                at += len(read)
                if self._reader.work >= work_max:
                    return


def _commands(
    tenant: Tenant, stamp: Stamp, sequence: int, envelopes: list[bytes]
) -> Iterator[tuple[Publish, int]]:
    """An empty envelope stands for a dead letter that cannot be published."""
    faults: dict[int, Problem] = {
        at: _UNPUBLISHABLE for at, each in enumerate(envelopes) if not each
    }
    costs.add_refusals(tenant, envelopes, faults)
    for problem, start, end in equal_runs(map(faults.get, range(len(envelopes))), 0):
        pieces = (
            [([b""] * (end - start), 0)] if problem else costs.split(tenant, envelopes[start:end])
        )
        for some, cost_ns in pieces:
            command = Publish(tenant.name, stamp.user, stamp.client_id, some, refusal=problem)
            command.dead_letters = sequence
            yield command, cost_ns + len(some) * work.RUN_NS
            sequence += len(some)


def _has_circled(packed: bytes, mark: DeadLetter) -> bool:
    """A site leaves such a queue off a dead letter's route, but another site may send it back."""
    return mark.reason in _REASONS and is_cycle(header_of(packed).deaths, mark.queue)


def readdressed(packed: bytes, mark: DeadLetter, address: DeadLetterAddress, time_ms: int) -> bytes:
    """Return a message as its dead-letter exchange gets it, or nothing if it cannot go there."""
    header, topic = header_of(packed), topic_of(packed).decode()
    reason = _REASONS.get(mark.reason, REJECTED)
    # The times differ, so that they tell which death was the first. A publisher may have set them,
    # and another site refuses a header whose numbers are out of range.
    time_ms = min(max([time_ms, *(each.time_ms + 1 for each in header.deaths)]), TIME_MS_MAX)
    deaths = _with_death(header.deaths, Death(mark.queue, reason, 1, time_ms, topic, header.ttl_ms))
    kept = {key: value for key, value in _fields(packed, header).items() if key not in _TIMING_KEYS}
    encoded = msgspec.msgpack.encode(kept | {_DEATHS_KEY: deaths})
    key = address.routing_key
    if key is None:
        key = exchange_topics.address_of(topic)[1]
        # A publisher chose the key, and must not reach the broker's own queues by it.
        if not address.exchange and key.startswith("#"):
            return b""
    try:
        new_topic = exchange_topics.topic_for(address.exchange, key)
    except InvalidInput:
        return b""
    if len(encoded) > envelope.HEADER_BYTES_MAX:
        return b""
    return envelope.pack(new_topic.encode(), encoded, packed[body_start(packed) :])


def _fields(packed: bytes, header: Header) -> dict[str, msgspec.Raw]:
    """The fields keep their bytes, since a node passes on keys that it does not know."""
    try:
        return _decode_fields(given) if (given := header_bytes_of(packed)) else {}
    except (msgspec.DecodeError, UnicodeError):
        # Nothing has checked that those keys are UTF-8, so only the known ones can be kept.
        return _decode_fields(msgspec.msgpack.encode(header))


def _with_death(deaths: tuple[Death, ...], new: Death) -> list[Death]:
    others = []
    for each in deaths:
        if (each.queue, each.reason) == (new.queue, new.reason):
            count = min(each.count + 1, TIME_MS_MAX)
            last_topic = None if new.topic == each.topic else new.topic
            new = msgspec.structs.replace(each, count=count, last_topic=last_topic)
        else:
            others.append(each)
    return [new, *others]

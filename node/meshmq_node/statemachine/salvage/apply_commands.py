"""Applies salvage: passes over what the site has, and stores the rest where it was still owed."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from meshmq.envelope import topic_of
from meshmq.errors import Problem
from meshmq.wire import DeadLetter, Outcome
from meshmq_node.statemachine import idempotency, problems, producers, work
from meshmq_node.statemachine.apply import message_lifecycle
from meshmq_node.statemachine.commands import ProducerSequence
from meshmq_node.statemachine.effects import Salvaged
from meshmq_node.statemachine.history.message_history import Event
from meshmq_node.statemachine.mqtt import retained_commands
from meshmq_node.statemachine.queues import attribute_reading
from meshmq_node.statemachine.queues.backlog import ORDINAL_BITS, ORDINAL_MASK, Run
from meshmq_node.statemachine.queues.delivery_attributes import NO_ATTRIBUTES, DeliveryAttributes
from meshmq_node.statemachine.queues.kinds import QueueKind, kind_of
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.queues.ranges import Range, Ranges
from meshmq_node.statemachine.route import Route
from meshmq_node.statemachine.salvage import forks
from meshmq_node.statemachine.salvage.commands import (
    RETAINED_STORE,
    FromClient,
    FromSite,
    Holder,
    LogSalvaged,
    OldStreamConfirmed,
    Salvage,
)
from meshmq_node.statemachine.salvage.ledger import sender_of
from meshmq_node.statemachine.sites.forwarding_flags import NO_FLAGS, Addressed
from meshmq_node.statemachine.state import State
from meshmq_node.statemachine.tenant import Tenant

# The reasons of dead letters.
NO_DESTINATION = "no-destination"
SUPERSEDED = "superseded"

OUT_OF_ORDER = Problem(
    "overtaken",
    "The site does not have the salvaged messages that come before these, so it stored none.",
    "Run the salvage again.",
)


class _Destination(NamedTuple):
    holder: Holder
    queue: Queue | None = None
    site: str = ""  # With neither a queue nor a site, it is the retained messages.
    reason: str = ""  # Why `queue` is the dead-letter queue, in place of the holder.


def salvage(state: State, command: Salvage, arrival: Run) -> Salvaged | Problem:
    """Store messages until one does not fit."""
    if (tenant := state.tenants.get(command.tenant)) is None:
        return problems.tenant_not_found(command.tenant)
    if not state.salvage.has_reached(command.after):
        return OUT_OF_ORDER
    result, done = Salvaged(), len(command.envelopes)
    parcel = _Parcel(state, tenant, command)
    for first, end, destinations in parcel.runs(arrival):
        run = arrival.cut(first, end)
        if (problem := parcel.refusal(destinations, first, run)) is not None:
            result.problem, done = problem, first
            break
        parcel.store(destinations, first, run)
        _count(result, destinations, end - first)
    result.repeats = done - result.stored
    state.salvage.advance(replace(command.start, position=command.start.position + done))
    return result


def forecast(state: State, command: Salvage) -> Salvaged | Problem:
    """Say what `salvage` would do if everything fitted, and change nothing."""
    if (tenant := state.tenants.get(command.tenant)) is None:
        return problems.tenant_not_found(command.tenant)
    result = Salvaged()
    for first, end, destinations in _Parcel(state, tenant, command).runs(None):
        _count(result, destinations, end - first)
    result.repeats = len(command.envelopes) - result.stored
    return result


def record(state: State, command: LogSalvaged | OldStreamConfirmed) -> Problem | None:
    if isinstance(command, OldStreamConfirmed):
        state.salvage.confirm(command)
        return None
    if not state.salvage.has_reached(command.after):
        return OUT_OF_ORDER
    for point in command.ends:
        state.salvage.advance(point)
    return None


def _count(result: Salvaged, destinations: list[_Destination], count: int) -> None:
    result.stored += count
    for each in destinations:
        key = each.holder.name, each.reason
        result.places[key] = result.places.get(key, 0) + count


class _Parcel:
    """One command's messages. Its methods name them by their places in the command."""

    def __init__(self, state: State, tenant: Tenant, command: Salvage) -> None:
        self._state = state
        self._tenant = tenant
        self._command = command
        self._source = command.source
        # Delays and lifetimes count from when the old generation accepted the messages.
        since_ms = min(command.stamp.time_ms, state.now_ms)
        attributes = attribute_reading.read(command.envelopes, since_ms, keys=True)
        queues = [each.queue for each in self._destinations() if each.queue is not None]
        self._attributes = attribute_reading.completed(attributes, command.envelopes, queues)

    def runs(self, arrival: Run | None) -> Iterator[tuple[int, int, list[_Destination]]]:
        """Yield the messages that the site lacks: together if all fit, or else one by one."""
        usual = self._destinations()
        is_uniform = not any(map(_keeps_last_values, usual))
        for first, end in self._lacking():
            if is_uniform and not (arrival and self.refusal(usual, first, arrival.cut(first, end))):
                yield first, end, usual
                continue
            for at in range(first, end):
                yield at, at + 1, [self._unless_superseded(each, at) for each in usual]

    def _lacking(self) -> list[Range]:
        state, command, source = self._state, self._command, self._source
        start, count = command.start, len(command.envelopes)
        lacking = Ranges([(0, count)])

        def pass_over(low: int, high: int, origin: int) -> None:
            if (low := max(low - origin, 0)) < (high := min(high - origin, count)):
                lacking.remove(low, high)

        pass_over(0, state.salvage.of(start.incarnation).has_salvaged(start.term), start.position)
        for span in state.salvage.stored.get(sender_of(command.tenant, source), ()):
            pass_over(*span, source.number)
        if isinstance(source, FromSite):
            gaps = state.salvage.gaps.get((source.site, command.tenant, source.stream), ())
            for span in Ranges(gaps).outside(0, self._imported_end(source)):
                pass_over(*span, source.number)
        elif (once := self._once()) and state.accepted_keys.fingerprint_of(once[0]) == once[1]:
            lacking.clear()
        return list(lacking)

    def _imported_end(self, source: FromSite) -> int:
        site = self._state.sites.get(source.site)
        return site.imported.get((self._tenant.name, source.stream), 0) if site else 0

    def _once(self) -> tuple[bytes, bytes] | None:
        source = self._source
        if isinstance(source, FromClient | FromSite) or source.once is None:
            return None
        return idempotency.scoped(source.once[0], self._tenant.first_index), source.once[1]

    def _destinations(self) -> list[_Destination]:
        found, has_lost_session = [], False
        for holder in self._command.holders:
            destination = self._destination(holder)
            # One dead letter stands for all the MQTT sessions that have gone, which may be many.
            if destination.reason and kind_of(holder.name) is QueueKind.MQTT_SESSION:
                if has_lost_session:
                    continue
                has_lost_session = True
            found.append(destination)
        return found

    def _destination(self, holder: Holder) -> _Destination:
        if holder.name == RETAINED_STORE:
            return _Destination(holder)
        if kind_of(holder.name) is QueueKind.OUTBOX:
            site = self._state.sites.get(QueueKind.OUTBOX.short_name(holder.name))
            if site is not None and site.is_known:
                return _Destination(holder, site=site.name)
        elif (queue := self._tenant.queues.get(holder.name)) and queue.settings.home is None:
            return _Destination(holder, queue)
        return _Destination(holder, self._tenant.dead_queue, reason=NO_DESTINATION)

    def _unless_superseded(self, destination: _Destination, at: int) -> _Destination:
        """Keep a message from replacing a last value that came after it."""
        state, command = self._state, self._command
        # A value that the site inherited is the older, even if this one was long on its way there.
        time_ms = max(command.stamp.time_ms, state.salvage.of(command.start.incarnation).forked_ms)
        if (queue := destination.queue) is not None:
            held = queue.replaced_by(self._attributes.cut(at, at + 1), state.now_ms)
            if held is not None and queue.backlog.arrival_ms(held) > time_ms:
                return _Destination(destination.holder, self._tenant.dead_queue, reason=SUPERSEDED)
        return destination

    def refusal(self, destinations: list[_Destination], first: int, run: Run) -> Problem | None:
        queues = tuple(each.queue for each in destinations if each.queue is not None)
        route = Route(queues, tuple(each.site for each in destinations if each.site))
        attributes = self._attributes.cut(first, first + len(run.sizes))
        self._state.work.add(len(destinations) * work.COPY_NS)
        return self._tenant.refusal(route, run.sizes, attributes, self._state.now_ms)

    def store(self, destinations: list[_Destination], first: int, run: Run) -> None:
        state, tenant, end = self._state, self._tenant, first + len(run.sizes)
        stamp, envelopes = self._command.stamp.skip(first), self._command.envelopes[first:end]
        attributes, count = self._attributes.cut(first, end), end - first
        # A trace finds the messages by the ids that they had, as it does those of other sites.
        origin = stamp.index << ORDINAL_BITS | stamp.ordinal
        state.history.count(count)
        place = tenant.name, stamp.incarnation, 0
        state.history.record(Event.IMPORTED, place, origin, origin + count, run.position)
        for holder, queue, site, reason in destinations:
            if queue is not None:
                mark = _dead_letter(holder, reason)
                own = attributes if mark is None else _only_keys(attributes)
                message_lifecycle.enqueue(state, queue, run, own, dead_letter=mark)
            elif site:
                flags = holder.flags
                if holder.address is not None:
                    flags = Addressed(name=holder.address[0], home_queue=holder.address[1])
                state.export(tenant, site, run, flags)
                state.review_newest(site, tenant.name, count)
            else:
                foreign = NO_FLAGS if isinstance(self._source, FromSite) else None
                retained_commands.keep(state, tenant, stamp, envelopes, run, foreign)
        if (log := tenant.replay_log) is not None:
            for at, each in enumerate(envelopes):
                if log.takes(topic_of(each).decode()):
                    log.backlog.append(run.cut(at, at + 1), state.now_ms)
                    state.dirty_logs[log] = None
        self._forestall_resends(destinations, first, run)

    def _forestall_resends(self, destinations: list[_Destination], first: int, run: Run) -> None:
        """Keep whoever sent the messages, or another node's log, from having them stored again."""
        state, source, tenant = self._state, self._source, self._tenant.name
        start, count = source.number + first, len(run.sizes)
        if not self._command.start.is_committed:
            state.salvage.record_stored(sender_of(tenant, source), start, start + count)
        queues = sum(each.queue is not None for each in destinations)
        sites, stamp = sum(bool(each.site) for each in destinations), self._command.stamp
        if isinstance(source, FromSite):
            if (imported := self._imported_end(source)) < start + count:
                # The old site took the stream in order, so it dealt with the numbers in between.
                stream = source.site, tenant, source.stream
                state.salvage.record_gap(stream, imported, start + count)
                state.site(source.site).imported[tenant, source.stream] = start + count
        elif isinstance(source, FromClient):
            if state.now_ms - stamp.time_ms < producers.IDLE_MS_MAX or forks.is_recent(state):
                given = stamp.incarnation, stamp.index, stamp.ordinal + first, queues, sites
                numbers = ProducerSequence(source.producer, start, source.floor, state.now_ms)
                producer = state.producers.admit(tenant, numbers, 0, state.now_ms)
                producer.record_elsewhere(Outcome(start, count, None, *given))
        elif (once := self._once()) is not None:
            keys, clock_ms = state.accepted_keys, state.producers.clock_ms
            if keys.has_room(clock_ms) and keys.fingerprint_of(once[0]) is None:
                where = run.position >> ORDINAL_BITS, run.position & ORDINAL_MASK
                keys.add(idempotency.Accepted(*once, clock_ms, *where, queues, sites))


def _keeps_last_values(destination: _Destination) -> bool:
    return destination.queue is not None and destination.queue.settings.last_value != "none"


def _dead_letter(holder: Holder, reason: str) -> DeadLetter | None:
    """A message that was a dead letter already keeps its first reason and origin."""
    if holder.dead_letter is not None or not reason:
        return holder.dead_letter
    return DeadLetter(reason, holder.address[0] if holder.address else holder.name)


def _only_keys(attributes: DeliveryAttributes) -> DeliveryAttributes:
    return DeliveryAttributes(attributes.keys) if attributes.keys else NO_ATTRIBUTES

"""Commands that bring messages in, from clients and from other sites, and let them go onward."""

from collections.abc import Iterator

from msgspec.structs import replace

from meshmq.envelope import Stamp, message_id, topic_of
from meshmq.errors import Problem
from meshmq.layout import by_topic, count_topics
from meshmq.wire import DeadLetter, Outcome
from node.broker import flow, idempotency, problems, traits
from node.broker.backlog import ORDINAL_BITS, ORDINAL_MASK, Run
from node.broker.commands import Import, Once, Publish, Release
from node.broker.effects import ImportGap, Published
from node.broker.history import Event
from node.broker.mqtt import retaining
from node.broker.ranges import alike
from node.broker.state import State
from node.broker.tenant import Route, Tenant
from node.broker.traits import NO_TRAITS, Traits
from node.selectors.fields import Candidate

_MISSED_MAX = 2**62  # Another site supplies the numbers, and a snapshot must be able to hold them.
_UNWANTED = DeadLetter("unwanted", "")


def publish(state: State, command: Publish, arrival: Run) -> Published | Problem:
    count, numbering = len(command.envelopes), command.numbering
    if command.once is not None and command.tenant in state.tenants:
        return _publish_once(state, command, command.once, arrival)
    if numbering is None:
        return Published(_store(state, command, arrival, 0, 0), 0, state.now_ms)
    producer = state.producers.admit(command.tenant, numbering, count, state.now_ms)
    sequence = numbering.sequence
    if sequence > producer.next_sequence:
        return problems.OUT_OF_SEQUENCE
    repeats = min(producer.next_sequence - sequence, count)
    recalled = producer.recall(sequence, sequence + repeats)
    outcomes = _store(state, command, arrival, sequence, repeats)
    producer.record(outcomes)
    return Published(recalled + outcomes, repeats, state.now_ms)


def _publish_once(state: State, command: Publish, once: Once, arrival: Run) -> Published | Problem:
    """A refusal is not remembered, so a retry may succeed."""
    keys, clock_ms = state.accepted_keys, state.producers.clock_ms
    key = idempotency.scoped(once.key, state.tenants[command.tenant].first_index)
    if (first := keys.find(key, clock_ms)) is not None:
        where = state.incarnation_at(first.entry), first.entry, first.ordinal
        if first.fingerprint != once.fingerprint:
            return idempotency.reused(message_id(*where))
        return Published([Outcome(0, 1, None, *where, first.queues, first.sites)], 1, state.now_ms)
    if not keys.has_room(clock_ms):
        return idempotency.TOO_MANY
    (outcome,) = _store(state, command, arrival, 0, 0)
    if outcome.problem is None:
        facts = outcome.index, outcome.ordinal, outcome.queues, outcome.sites
        keys.add(idempotency.Accepted(key, once.fingerprint, clock_ms, *facts))
    return Published([outcome], 0, state.now_ms)


def _store(
    state: State, command: Publish, arrival: Run, sequence: int, start: int
) -> list[Outcome]:
    """Put each message from `start` on everywhere that it belongs, or else nowhere."""
    count = len(command.envelopes)
    tenant = state.tenants.get(command.tenant)
    if start == count:
        return []
    if tenant is None or command.refusal is not None:
        refusal = command.refusal or problems.tenant_not_found(command.tenant)
        return [Outcome(sequence + start, count - start, refusal)]
    outcomes: list[Outcome] = []
    index, ordinal = arrival.position >> ORDINAL_BITS, arrival.position & ORDINAL_MASK
    stamp = Stamp(state.incarnation, index, ordinal, state.now_ms, command.user, command.client_id)
    for route, first, end, wishes, problem in _judge(tenant, command, stamp, arrival.sizes, start):
        outcome = Outcome(sequence + first, end - first, problem)
        if problem is None:
            state.history.count(end - first if route.is_durable else 0)
            run = arrival.cut(first, end)
            _put(state, tenant, route, run, wishes)
            if command.is_retained:
                kept = command.envelopes[first:end]
                retaining.keep(state, tenant, stamp.skip(first), kept, run, None)
            outcome.incarnation, outcome.index = stamp.incarnation, index
            outcome.ordinal = ordinal + first
            outcome.queues, outcome.sites = len(route.queues), len(route.sites)
        elif command.source is not None or (command.sender is not None and command.sender.halts):
            return [*outcomes, Outcome(sequence + first, count - first, problem)]
        if outcomes and _verdict(outcomes[-1]) == _verdict(outcome):
            outcomes[-1].count += outcome.count
        else:
            outcomes.append(outcome)
    return outcomes


def _verdict(outcome: Outcome) -> tuple[Problem | None, int, int]:
    return outcome.problem, outcome.queues, outcome.sites


def _put(state: State, tenant: Tenant, route: Route, run: Run, wishes: Traits) -> None:
    for queue in route.queues:
        flow.enqueue(state, queue, run, wishes)
    for site, note in zip(route.sites, route.notes, strict=True):
        state.export(tenant, site, run, note)
    if route.is_logged and (log := tenant.replay_log) is not None:
        log.backlog.append(run, state.now_ms)
        state.stirred_logs[log] = None


def _judge(
    tenant: Tenant, command: Publish, stamp: Stamp, sizes: list[int], start: int
) -> Iterator[tuple[Route, int, int, Traits, Problem | None]]:
    """Yield runs of messages that share a fate. Each is stored before the next is judged."""
    envelopes, store = command.envelopes, tenant.mqtt.retained

    def refusal(route: Route, first: int, end: int, wishes: Traits) -> Problem | None:
        problem = tenant.refusal(route, sizes[first:end], wishes, stamp.time_ms)
        if problem is None and command.is_retained:
            return store.refusal(tenant.settings, envelopes[first:end], sizes[first:end])
        return problem

    for route, first, end in _runs(tenant, envelopes, stamp, start, command.is_retained):
        wishes = _traits(route, envelopes[first:end], stamp)
        is_unwanted = command.mandatory and not (route.is_durable or route.problem)
        if not is_unwanted and refusal(route, first, end, wishes) is None:
            yield route, first, end, wishes, None
            continue
        for at in range(first, end):
            own = wishes.cut(at - first, at - first + 1)
            problem = refusal(route, at, at + 1, own)
            if is_unwanted:
                problem = problems.no_match(topic_of(command.envelopes[at]).decode())
            yield route, at, at + 1, own, problem


def _traits(route: Route, envelopes: list[bytes], stamp: Stamp) -> Traits:
    if not route.queues:
        return NO_TRAITS
    is_keyed = any(queue.settings.is_keyed for queue in route.queues)
    return traits.read(envelopes, stamp.time_ms, keys=is_keyed)


def _runs(
    tenant: Tenant, envelopes: list[bytes], stamp: Stamp, start: int, is_retained: bool = False
) -> Iterator[tuple[Route, int, int]]:
    route_of = tenant.retained_route if is_retained else tenant.routes.__getitem__
    for route, first, end in by_topic(envelopes, route_of, start):
        if route.is_selective:
            narrowed = [_narrow(route, stamp, at, envelopes[at]) for at in range(first, end)]
            yield from alike(narrowed, first)
        else:
            yield route, first, end


def _narrow(route: Route, stamp: Stamp, offset: int, envelope: bytes) -> Route:
    candidate = Candidate(stamp, offset, envelope)
    return route._replace(queues=tuple(each for each in route.queues if each.takes(candidate)))


def import_messages(state: State, command: Import, arrival: Run) -> None:
    """Take another site's messages, each once and in order. They are never exported again."""
    tenant = state.tenants.get(command.tenant)
    if tenant is None:
        return  # They wait at their origin until the tenant exists here again.
    site, key = state.site(command.site), (command.tenant, command.stream)
    imported, (first_number, lowest) = site.imported, command.held
    expected = imported.get(key, first_number)
    if expected < lowest:
        state.effects.append(ImportGap(site.name, tenant.name, lowest - expected))
        site.missed = min(site.missed + lowest - expected, _MISSED_MAX)
        expected = lowest
    imported[key] = expected
    if command.number > expected:
        return  # Those before were lost on the way, and the origin will send all again.
    stamp, note = command.stamp, command.note
    origin, origin_position = (
        (tenant.name, stamp.incarnation, 0),
        stamp.index << ORDINAL_BITS | stamp.ordinal,
    )
    for route, first, end in _import_runs(state, tenant, command, expected - command.number):
        # One that a selector turned down was not wanted in vain, and is no dead letter.
        is_dead = not (route.queues or route.is_selective or note.is_optional)
        copies = len(route.queues) + is_dead
        # An origin whose clock is ahead must not be able to stretch a delay.
        counted_from = replace(stamp, time_ms=min(stamp.time_ms, state.now_ms))
        wishes = _traits(route, command.envelopes[first:end], counted_from)
        whole = tenant.has_import_room(sum(arrival.sizes[first:end]) * copies)
        for start, stop in [(first, end)] if whole else ((n, n + 1) for n in range(first, end)):
            run = arrival.cut(start, stop)
            # Into empty queues one message always fits, or a large one would wait for ever.
            if tenant.queued_bytes and not tenant.has_import_room(sum(run.sizes) * copies):
                return
            state.history.count(stop - start)
            seen: dict[bytes, int] = {}
            count_topics(command.envelopes[start:stop], seen)
            tenant.rulebook.note(seen.items(), state.now_ms)
            span = origin_position + start, origin_position + stop
            state.history.record(Event.IMPORTED, origin, *span, run.position)
            _put(state, tenant, route, run, wishes.cut(start - first, stop - first))
            if is_dead:
                flow.enqueue(state, tenant.dead_queue, run, dead_letter=_UNWANTED)
            if note.is_retained:
                kept = command.envelopes[start:stop]
                retaining.keep(state, tenant, stamp.skip(start), kept, run, note)
            imported[key] = command.number + stop


def _import_runs(
    state: State, tenant: Tenant, command: Import, start: int
) -> Iterator[tuple[Route, int, int]]:
    """The origin accepted these, so one that is no longer wanted or allowed is kept as dead."""
    policy, envelopes = state.border.policy, command.envelopes
    for route, first, end in _runs(tenant, envelopes, command.stamp, start):
        queues = tuple(each for each in route.queues if each.name not in command.note.passed_over)
        local = (
            Route() if command.note.is_copy else route._replace(queues=queues, sites=(), notes=())
        )
        if policy.imports is None:
            yield local, first, end
            continue
        for topic, low, high in by_topic(envelopes[first:end], bytes.decode):
            yield local if policy.may_import(topic) else Route(), first + low, first + high


def release(state: State, command: Release) -> None:
    site = state.sites.get(command.site) if command.tenant in state.tenants else None
    if site is not None and (outbox := site.outboxes.get(command.tenant)) is not None:
        start = outbox.lowest
        state.tenants[command.tenant].outbox_bytes -= outbox.release(command.stream, command.end)
        if outbox.lowest > start:
            state.history.record(Event.ACKNOWLEDGED, outbox.place, start, outbox.lowest)

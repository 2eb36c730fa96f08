"""Applies Publish: routes clients' messages, checks limits, and stores them where they belong."""

from collections.abc import Callable, Iterator
from functools import partial

from meshmq.envelope import Stamp, message_id, topic_of
from meshmq.envelope_bytes import by_topic
from meshmq.errors import Problem
from meshmq.wire import Outcome
from meshmq_node.base.selectors.fields import Candidate
from meshmq_node.statemachine import idempotency, problems, work
from meshmq_node.statemachine.apply import exclusions, late_commands, message_lifecycle, promotion
from meshmq_node.statemachine.commands import IdempotencyKey, Publish
from meshmq_node.statemachine.effects import Published
from meshmq_node.statemachine.mqtt import retained_commands
from meshmq_node.statemachine.queues import delivery_attributes
from meshmq_node.statemachine.queues.backlog import ORDINAL_BITS, ORDINAL_MASK, Run
from meshmq_node.statemachine.queues.delivery_attributes import NO_ATTRIBUTES, DeliveryAttributes
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.queues.ranges import equal_runs
from meshmq_node.statemachine.state import State
from meshmq_node.statemachine.tenant import Route, Tenant


def publish(state: State, command: Publish, arrival: Run) -> Published | Problem:
    count, numbers = len(command.envelopes), command.numbering
    if command.once is not None and command.tenant in state.tenants:
        return _publish_idempotent(state, command, command.once, arrival)
    if numbers is None:
        return Published(_store(state, command, arrival, 0, 0), 0, state.now_ms)
    producer = state.producers.admit(command.tenant, numbers, count, state.now_ms)
    sequence = numbers.sequence
    if sequence > producer.next_sequence:
        return problems.OUT_OF_SEQUENCE
    repeats = min(producer.next_sequence - sequence, count)
    recalled = producer.recall(sequence, sequence + repeats)
    outcomes = _store(state, command, arrival, sequence, repeats)
    producer.record(outcomes)
    return Published(recalled + outcomes, repeats, state.now_ms)


def _publish_idempotent(
    state: State, command: Publish, given: IdempotencyKey, arrival: Run
) -> Published | Problem:
    """Publish a message that has an idempotency key.

    A refusal is not remembered, so a retry may succeed.
    """
    keys, clock_ms = state.accepted_keys, state.producers.clock_ms
    key = idempotency.scoped(given.key, state.tenants[command.tenant].first_index)
    if (first := keys.find(key, clock_ms)) is not None:
        where = state.incarnation_at(first.entry), first.entry, first.ordinal
        if first.fingerprint != given.fingerprint:
            return idempotency.reused(message_id(*where))
        return Published([Outcome(0, 1, None, *where, first.queues, first.sites)], 1, state.now_ms)
    if not keys.has_room(clock_ms):
        return idempotency.TOO_MANY
    (outcome,) = _store(state, command, arrival, 0, 0)
    if outcome.problem is None:
        facts = outcome.index, outcome.ordinal, outcome.queues, outcome.sites
        keys.add(idempotency.Accepted(key, given.fingerprint, clock_ms, *facts))
    return Published([outcome], 0, state.now_ms)


def _store(
    state: State, command: Publish, arrival: Run, sequence: int, start: int
) -> list[Outcome]:
    """Store each message from `start` on in all its queues and outboxes, or refuse it for all.

    Direct messages and wills are "best effort": their publisher cannot be told of a refusal, so
    they are stored wherever there is room.
    """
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
    runs = _checked_runs(state, tenant, command, stamp, arrival.sizes, start)
    is_best_effort = _is_best_effort(state, command)
    stops_at_refusal = command.source is not None or (
        command.sender is not None and command.sender.halts
    )
    for route, first, end, attributes, problem in runs:
        outcome = Outcome(sequence + first, end - first, problem)
        if problem is None:
            state.history.count(end - first if route.is_durable else 0)
            run = arrival.cut(first, end)
            if route.barred or route.unselected:
                exclusions.record_published(state, tenant.name, route, run)
            if is_best_effort and tenant.refusal(route, run.sizes, attributes, state.now_ms):
                promotion.put_where_room(state, tenant, route, run, attributes)
                _append_to_replay_log(state, tenant, route, run)
            else:
                put(state, tenant, route, run, attributes)
            if command.is_retained:
                kept, own = command.envelopes[first:end], stamp.skip(first)
                retained_commands.keep(
                    state, tenant, own, kept, run, None, is_checked=not is_best_effort
                )
            outcome.incarnation, outcome.index = stamp.incarnation, index
            outcome.ordinal = ordinal + first
            outcome.queues, outcome.sites = len(route.queues), len(route.sites)
        elif is_best_effort:
            promotion.miss_all(tenant, route, end - first)
        elif stops_at_refusal:
            return [*outcomes, Outcome(sequence + first, count - first, problem)]
        if outcomes and _outcome_key(outcomes[-1]) == _outcome_key(outcome):
            outcomes[-1].count += outcome.count
        else:
            outcomes.append(outcome)
    return outcomes


def _is_best_effort(state: State, command: Publish) -> bool:
    is_will = command.sender is not None and command.sender.will != 0
    return command.is_direct or (is_will and state.version > 1)


def _outcome_key(outcome: Outcome) -> tuple[Problem | None, int, int]:
    return outcome.problem, outcome.queues, outcome.sites


def put(
    state: State, tenant: Tenant, route: Route, run: Run, attributes: DeliveryAttributes
) -> None:
    for queue in route.queues:
        message_lifecycle.enqueue(state, queue, run, attributes)
    for site, flags in zip(route.sites, route.flags, strict=True):
        state.export(tenant, site, run, flags)
    _append_to_replay_log(state, tenant, route, run)


def _append_to_replay_log(state: State, tenant: Tenant, route: Route, run: Run) -> None:
    if route.is_logged and (log := tenant.replay_log) is not None:
        log.backlog.append(run, state.now_ms)
        state.dirty_logs[log] = None


def _checked_runs(
    state: State,
    tenant: Tenant,
    command: Publish,
    stamp: Stamp,
    sizes: list[int],
    start: int,
) -> Iterator[tuple[Route, int, int, DeliveryAttributes, Problem | None]]:
    """Yield runs of messages that have the same route and the same refusal, if any.

    The caller stores each run before the next is checked against the limits.
    """
    envelopes, store = command.envelopes, tenant.mqtt.retained
    # Two kinds of message cannot arrive after a newer value. One with a producer sequence is resent
    # through another node, so a late copy is a repeat. A rule's is refused after its epoch ends.
    may_arrive_late = command.numbering is None and command.source is None
    is_best_effort = _is_best_effort(state, command)

    def refusal(
        route: Route, first: int, end: int, attributes: DeliveryAttributes
    ) -> Problem | None:
        replaces_value = command.is_retained or route.has_last_values
        if (
            replaces_value
            and (delay := late_commands.record_value_write(state, tenant, stamp.index)) is not None
        ):
            for at in range(first, end) if may_arrive_late else ():
                own = attributes.cut(at - first, at - first + 1)
                if late_commands.would_replace_newer_value(
                    delay, tenant, route, envelopes[at], own, command.is_retained
                ):
                    return late_commands.VALUE_OVERTAKEN
        if is_best_effort:
            return route.problem
        problem = tenant.refusal(route, sizes[first:end], attributes, stamp.time_ms)
        if problem is None and command.is_retained:
            return store.refusal(tenant.settings, envelopes[first:end], sizes[first:end])
        return problem

    is_retained = command.is_retained
    for route, first, end in routed_runs(state, tenant, envelopes, stamp, start, is_retained):
        attributes = attributes_for(route, envelopes[first:end], stamp)
        is_unroutable = command.mandatory and not (route.is_durable or route.problem)
        at, count = first, end - first
        while at < end:
            stop = min(at + count, end)
            own = attributes.cut(at - first, stop - first)
            problem = refusal(route, at, stop, own)
            if stop - at > 1 and (is_unroutable or problem is not None):
                # Halving finds what still fits in few runs. That matters because each run may go to
                # many queues.
                count = (stop - at) // 2 if state.version > 1 else 1
                continue
            if is_unroutable:
                problem = problems.no_match(topic_of(envelopes[at]).decode())
            yield route, at, stop, own, problem
            at, count = stop, count * 2 if problem is None and state.version > 1 else count


def attributes_for(route: Route, envelopes: list[bytes], stamp: Stamp) -> DeliveryAttributes:
    if not route.queues:
        return NO_ATTRIBUTES
    is_keyed = route.tracks_keys and any(queue.settings.is_keyed for queue in route.queues)
    return delivery_attributes.read(envelopes, stamp.time_ms, keys=is_keyed)


def routed_runs(
    state: State,
    tenant: Tenant,
    envelopes: list[bytes],
    stamp: Stamp,
    start: int,
    is_retained: bool = False,
) -> Iterator[tuple[Route, int, int]]:
    route_of = tenant.retained_route if is_retained else tenant.routes.__getitem__
    look_up = route_of if state.version > 1 else partial(_without_barred, route_of)
    for route, first, end in by_topic(envelopes, look_up, start):
        state.work.add((end - first) * route.match_cost.ns)
        if route.is_selective:
            state.work.add((end - first) * (route.selector_ns + len(route.queues) * work.RUN_NS))
            is_strict = state.version < 2
            narrowed = [
                _narrow(route, Candidate(stamp, at, envelopes[at], is_strict))
                for at in range(first, end)
            ]
            yield from equal_runs(narrowed, first)
        else:
            yield route, first, end


def _without_barred(route_of: Callable[[bytes], Route], topic: bytes) -> Route:
    """Version 1 keeps no record of barred sites, so they must not end a run."""
    route = route_of(topic)
    return route._replace(barred=()) if route.barred else route


def _narrow(route: Route, candidate: Candidate) -> Route:
    selected: list[Queue] = []
    unselected: list[Queue] = []
    for queue in route.queues:
        (selected if queue.takes(candidate) else unselected).append(queue)
    return route._replace(queues=tuple(selected), unselected=tuple(unselected))

"""Applies Publish: routes clients' messages, checks limits, and stores them where they belong."""

from collections.abc import Callable
from functools import partial

from meshmq.envelope import Stamp, message_id, topic_of
from meshmq.envelope_bytes import by_topic
from meshmq.errors import Problem
from meshmq.wire import Outcome
from meshmq_node.base.selectors.fields import Candidate
from meshmq_node.statemachine import idempotency, problems, work
from meshmq_node.statemachine.apply import exclusions, late_commands, message_lifecycle, promotion
from meshmq_node.statemachine.commands import IdempotencyKey, ProducerSequence, Publish
from meshmq_node.statemachine.effects import Published
from meshmq_node.statemachine.mqtt import retained_commands
from meshmq_node.statemachine.queues import attribute_reading
from meshmq_node.statemachine.queues.backlog import ORDINAL_BITS, ORDINAL_MASK, Run
from meshmq_node.statemachine.queues.delivery_attributes import NO_ATTRIBUTES, DeliveryAttributes
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.queues.ranges import equal_runs
from meshmq_node.statemachine.route import Route
from meshmq_node.statemachine.salvage import forks
from meshmq_node.statemachine.sites import retirement
from meshmq_node.statemachine.state import State
from meshmq_node.statemachine.tenant import Tenant


def publish(state: State, command: Publish, arrival: Run) -> Published | Problem:
    if command.once is not None and command.tenant in state.tenants:
        return _publish_idempotent(state, command, command.once, arrival)
    if command.numbering is None:
        return Published(_store(state, command, arrival, 0, 0), 0, state.now_ms)
    return store_once(state, command, command.numbering, partial(_store, state, command, arrival))


def store_once(
    state: State,
    command: Publish,
    numbers: ProducerSequence,
    store: Callable[[int, int], list[Outcome]],
) -> Published | Problem:
    """Recall the outcomes of the messages that are repeats, and have the others stored.

    `store` is given the command's first sequence, and how many of its messages are repeats.
    """
    count = command.sequence_count
    producer = state.producers.admit(command.tenant, numbers, count, state.now_ms)
    sequence = numbers.sequence
    if sequence > producer.next_sequence:
        return problems.OUT_OF_SEQUENCE
    repeats = min(producer.next_sequence - sequence, count)
    recalled = producer.recall(sequence, sequence + repeats)
    outcomes = store(sequence, repeats)
    if state.generations:
        outcomes = forks.note_publish(state, command.tenant, numbers, recalled, outcomes)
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
    if state.retirement is not None and _has_waiting_client(command):
        return [Outcome(sequence + start, count - start, retirement.NOT_ACCEPTING)]
    return Publication(state, tenant, command, arrival, sequence).store(start)


def _has_waiting_client(command: Publish) -> bool:
    """False for what the site has taken on already: a direct message, a rule's output or a will."""
    is_will = command.sender is not None and command.sender.will != 0
    return not (command.is_direct or command.source is not None or is_will)


class Publication:
    """One command's messages, which are checked and stored a run at a time."""

    def __init__(
        self, state: State, tenant: Tenant, command: Publish, arrival: Run, sequence: int
    ) -> None:
        self._state = state
        self._tenant = tenant
        self._command = command
        self._envelopes = command.envelopes
        self._is_bare = not attribute_reading.any_in(command.envelopes)
        self._arrival = arrival
        self._sequence = sequence
        self._index = arrival.position >> ORDINAL_BITS
        self._ordinal = arrival.position & ORDINAL_MASK
        self._stamp = Stamp(
            state.incarnation,
            self._index,
            self._ordinal,
            state.now_ms,
            command.user,
            command.client_id,
        )
        sender = command.sender
        self._is_mandatory = command.mandatory
        self._is_retained = sender is not None and sender.retain
        is_will = sender is not None and sender.will != 0
        self._is_best_effort = command.is_direct or (is_will and state.version > 1)
        self._stops_at_refusal = command.source is not None or (sender is not None and sender.halts)
        self.outcomes: list[Outcome] = []
        # What the last outcome says: its problem, and its counts of queues and of sites.
        self._last: tuple[Problem | None, int, int] = None, -1, -1

    def store(self, start: int) -> list[Outcome]:
        for route, first, end in self.runs(start):
            if not self._store_run(route, first, end, self.attributes(route, first, end)):
                break
        return self.outcomes

    def runs(self, start: int) -> list[tuple[Route, int, int]]:
        envelopes, stamp = self._envelopes, self._stamp
        return routed_runs(self._state, self._tenant, envelopes, stamp, start, self._is_retained)

    def attributes(self, route: Route, first: int, end: int) -> DeliveryAttributes:
        return attributes_for(route, self._envelopes[first:end], self._stamp, is_bare=self._is_bare)

    def _store_run(self, route: Route, first: int, end: int, whole: DeliveryAttributes) -> bool:
        """Store what fits of messages that have one route. Returns whether to go on after them."""
        is_unroutable = self._is_mandatory and not (route.is_durable or route.problem)
        is_halving = self._state.version > 1
        at, count = first, end - first
        while at < end:
            stop = min(at + count, end)
            run = self._arrival.cut(at, stop)
            attributes = whole if whole is NO_ATTRIBUTES else whole.cut(at - first, stop - first)
            problem = self._refusal(route, at, run, attributes)
            if stop - at > 1 and (is_unroutable or problem is not None):
                # Halving finds what still fits in few runs. That matters because each run may go to
                # many queues.
                count = (stop - at) // 2 if is_halving else 1
                continue
            if is_unroutable:
                problem = problems.no_match(topic_of(self._envelopes[at]).decode())
            if problem is None:
                self.accept(route, at, run, attributes)
            elif self._is_best_effort:
                promotion.miss_all(self._tenant, route, stop - at)
            elif self._stops_at_refusal:
                rest = len(self._envelopes) - at
                self.outcomes.append(Outcome(self._sequence + at, rest, problem))
                return False
            self.record(route, at, stop, problem)
            at, count = stop, count * 2 if problem is None and is_halving else count
        return True

    def _refusal(
        self, route: Route, first: int, run: Run, attributes: DeliveryAttributes
    ) -> Problem | None:
        tenant, end = self._tenant, first + len(run.sizes)
        replaces_value = self._is_retained or (route.tracks_keys and route.has_last_values)
        if replaces_value and self.is_overtaken(route, first, end, attributes):
            return late_commands.VALUE_OVERTAKEN
        if self._is_best_effort:
            return route.problem
        problem = tenant.refusal(route, run.sizes, attributes, self._state.now_ms)
        if problem is None and self._is_retained:
            kept = self._envelopes[first:end]
            return tenant.mqtt.retained.refusal(tenant.settings, kept, run.sizes)
        return problem

    def is_overtaken(
        self, route: Route, first: int, end: int, attributes: DeliveryAttributes
    ) -> bool:
        """Whether the messages came late, and one would replace a value that came meanwhile."""
        tenant, command = self._tenant, self._command
        delay = late_commands.record_value_write(self._state, tenant, self._index)
        # Two kinds of message cannot arrive after a newer value. One with a producer sequence is
        # resent through another node, so a late copy is a repeat. A rule's is refused after its
        # epoch ends.
        if delay is None or command.numbering is not None or command.source is not None:
            return False
        for at in range(first, end):
            own = attributes.cut(at - first, at - first + 1)
            if late_commands.would_replace_newer_value(
                delay, tenant, route, self._envelopes[at], own, self._is_retained
            ):
                return True
        return False

    def accept(self, route: Route, first: int, run: Run, attributes: DeliveryAttributes) -> None:
        state, tenant = self._state, self._tenant
        state.history.count(len(run.sizes) if route.queues or route.sites else 0)
        if route.barred or route.unselected:
            exclusions.record_published(state, tenant.name, route, run)
        if self._is_best_effort and tenant.refusal(route, run.sizes, attributes, state.now_ms):
            promotion.put_where_room(state, tenant, route, run, attributes)
            _append_to_replay_log(state, tenant, route, run)
        else:
            put(state, tenant, route, run, attributes)
        if self._is_retained:
            kept, own = self._envelopes[first : first + len(run.sizes)], self._stamp.skip(first)
            retained_commands.keep(
                state, tenant, own, kept, run, None, is_checked=not self._is_best_effort
            )

    def record(self, route: Route, first: int, end: int, problem: Problem | None) -> None:
        queues, sites = (len(route.queues), len(route.sites)) if problem is None else (0, 0)
        last_problem, last_queues, last_sites = self._last
        is_same_problem = problem is last_problem or problem == last_problem
        if queues == last_queues and sites == last_sites and is_same_problem:
            self.outcomes[-1].count += end - first
            return
        self._last, sequence, count = (problem, queues, sites), self._sequence + first, end - first
        if problem is None:
            incarnation, index, ordinal = (
                self._state.incarnation,
                self._index,
                self._ordinal + first,
            )
            outcome = Outcome(sequence, count, None, incarnation, index, ordinal, queues, sites)
        else:
            outcome = Outcome(sequence, count, problem)
        self.outcomes.append(outcome)


def put(
    state: State, tenant: Tenant, route: Route, run: Run, attributes: DeliveryAttributes
) -> None:
    for queue in route.queues:
        message_lifecycle.enqueue(state, queue, run, attributes)
    for at, site in enumerate(route.sites):
        state.export(tenant, site, run, route.flags[at])
    _append_to_replay_log(state, tenant, route, run)


def _append_to_replay_log(state: State, tenant: Tenant, route: Route, run: Run) -> None:
    if route.is_logged and (log := tenant.replay_log) is not None:
        log.backlog.append(run, state.now_ms)
        state.dirty_logs[log] = None


def attributes_for(
    route: Route, envelopes: list[bytes], stamp: Stamp, *, is_bare: bool
) -> DeliveryAttributes:
    """`is_bare` if the caller knows that no header of these messages holds an attribute."""
    if not route.queues or (is_bare and not attribute_reading.needs_framing(route.queues)):
        return NO_ATTRIBUTES
    is_keyed = route.tracks_keys and any(queue.settings.is_keyed for queue in route.queues)
    attributes = attribute_reading.read(envelopes, stamp.time_ms, keys=is_keyed)
    return attribute_reading.completed(attributes, envelopes, route.queues)


def routed_runs(
    state: State,
    tenant: Tenant,
    envelopes: list[bytes],
    stamp: Stamp,
    start: int,
    is_retained: bool = False,
) -> list[tuple[Route, int, int]]:
    route_of = tenant.retained_route if is_retained else tenant.route
    look_up = route_of if state.version > 1 else partial(_without_barred, route_of)
    runs: list[tuple[Route, int, int]] = []
    for route, first, end in by_topic(envelopes, look_up, start):
        state.work.add((end - first) * route.match_cost.ns)
        if route.is_selective or route.needs_headers:
            state.work.add((end - first) * (route.selector_ns + len(route.queues) * work.RUN_NS))
            is_strict = state.version < 2
            narrowed: list[Route] = []
            for at in range(first, end):
                own, candidate = route, Candidate(stamp, at, envelopes[at], is_strict)
                if route.needs_headers:
                    own = route_of(topic_of(envelopes[at]).decode(), candidate.header().properties)
                narrowed.append(_narrow(own, candidate) if own.is_selective else own)
            runs += equal_runs(narrowed, first)
        else:
            runs.append((route, first, end))
    return runs


def _without_barred(route_of: Callable[[str], Route], topic: str) -> Route:
    """Version 1 keeps no record of barred sites, so they must not end a run."""
    route = route_of(topic)
    return route._replace(barred=()) if route.barred else route


def _narrow(route: Route, candidate: Candidate) -> Route:
    selected: list[Queue] = []
    unselected: list[Queue] = []
    for queue in route.queues:
        (selected if queue.takes(candidate) else unselected).append(queue)
    return route._replace(queues=tuple(selected), unselected=tuple(unselected))

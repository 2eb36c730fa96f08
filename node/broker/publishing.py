"""Commands that bring messages in, from clients and from other sites, and let them go onward."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from meshmq.envelope import topic_of
from meshmq.errors import Problem
from meshmq.wire import Outcome
from node.broker import problems
from node.broker.backlog import ORDINAL_BITS, ORDINAL_MASK
from node.broker.commands import Import, Publish, Release
from node.broker.effects import ImportGap, Published
from node.broker.history import Event
from node.broker.queue import Queue
from node.broker.state import State
from node.broker.tenant import Route, Tenant

_MISSED_MAX = 2**62  # Another site supplies the numbers, and a snapshot must be able to hold them.


class Arrival(NamedTuple):
    """Where a command's messages are in the log."""

    position: int  # Of the first.
    sizes: list[int]
    parts: tuple[int, ...]


def publish(state: State, command: Publish, arrival: Arrival) -> Published | Problem:
    count, numbering = len(command.envelopes), command.numbering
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


def _store(
    state: State, command: Publish, arrival: Arrival, sequence: int, start: int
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
    for route, first, end, problem in _judge(tenant, command, arrival.sizes, start):
        outcome = Outcome(sequence + first, end - first, problem)
        if problem is None:
            position, sizes = arrival.position + first, arrival.sizes[first:end]
            state.history.count(len(sizes) if route.is_durable else 0)
            for queue in route.queues:
                state.enqueue(queue, position, sizes, arrival.parts)
            for site in route.sites:
                outbox = state.outbox(site, tenant.name)
                number = outbox.backlog.end
                outbox.backlog.extend(position, sizes, arrival.parts)
                state.history.record(
                    Event.ARRIVED, outbox.place, number, outbox.backlog.end, position
                )
                tenant.outbox_bytes += sum(sizes)
            outcome.incarnation = state.incarnation
            outcome.index, outcome.ordinal = position >> ORDINAL_BITS, position & ORDINAL_MASK
            outcome.queues, outcome.sites = len(route.queues), len(route.sites)
        if outcomes and _verdict(outcomes[-1]) == _verdict(outcome):
            outcomes[-1].count += outcome.count
        else:
            outcomes.append(outcome)
    return outcomes


def _verdict(outcome: Outcome) -> tuple[Problem | None, int, int]:
    return outcome.problem, outcome.queues, outcome.sites


def _judge(
    tenant: Tenant, command: Publish, sizes: list[int], start: int
) -> Iterator[tuple[Route, int, int, Problem | None]]:
    """Yield runs of messages that share a fate. Each is stored before the next is judged."""
    for route, first, end in _runs(tenant, command.envelopes, start):
        is_unwanted = command.mandatory and route == Route()
        if not is_unwanted and tenant.refusal(route, end - first, sum(sizes[first:end])) is None:
            yield route, first, end, None
            continue
        for at in range(first, end):
            if is_unwanted:
                yield route, at, at + 1, problems.no_match(topic_of(command.envelopes[at]).decode())
            else:
                yield route, at, at + 1, tenant.refusal(route, 1, sizes[at])


def _runs(tenant: Tenant, envelopes: list[bytes], start: int) -> Iterator[tuple[Route, int, int]]:
    routes = tenant.routes
    for route, run in groupby([routes[topic_of(each)] for each in envelopes[start:]]):
        end = start + len(list(run))
        yield route, start, end
        start = end


def import_messages(state: State, command: Import, arrival: Arrival) -> None:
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
    stamp = command.stamp
    origin, origin_position = (
        (tenant.name, stamp.incarnation, 0),
        stamp.index << ORDINAL_BITS | stamp.ordinal,
    )
    for queues, first, end in _import_runs(
        state, tenant, command.envelopes, expected - command.number
    ):
        whole = tenant.has_import_room(sum(arrival.sizes[first:end]) * len(queues))
        for start, stop in [(first, end)] if whole else ((n, n + 1) for n in range(first, end)):
            sizes = arrival.sizes[start:stop]
            # Into empty queues one message always fits, or a large one would wait for ever.
            if tenant.queued_bytes and not tenant.has_import_room(sum(sizes) * len(queues)):
                return
            state.history.count(stop - start)
            span = origin_position + start, origin_position + stop
            state.history.record(Event.IMPORTED, origin, *span, arrival.position + start)
            for queue in queues:
                state.enqueue(queue, arrival.position + start, sizes, arrival.parts)
            imported[key] = command.number + stop


def _import_runs(
    state: State, tenant: Tenant, envelopes: list[bytes], start: int
) -> Iterator[tuple[tuple[Queue, ...], int, int]]:
    """The origin accepted these, so one that is no longer wanted or allowed is kept as dead."""
    policy, dead = state.border.policy, (tenant.dead_queue,)
    for route, first, end in _runs(tenant, envelopes, start):
        if policy.imports is None:
            yield route.queues or dead, first, end
            continue
        for topic, run in groupby(map(topic_of, envelopes[first:end])):
            stop = first + len(list(run))
            yield (policy.may_import(topic.decode()) and route.queues) or dead, first, stop
            first = stop


def release(state: State, command: Release) -> None:
    site = state.sites.get(command.site)
    if site is not None and (outbox := site.outboxes.get(command.tenant)) is not None:
        start = outbox.lowest
        state.tenants[command.tenant].outbox_bytes -= outbox.release(command.stream, command.end)
        if outbox.lowest > start:
            state.history.record(Event.ACKNOWLEDGED, outbox.place, start, outbox.lowest)

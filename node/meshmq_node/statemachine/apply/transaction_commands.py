"""Applies a transaction: checks all of it, and only then settles and stores its messages."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from meshmq import transaction_limits
from meshmq.envelope import topic_of
from meshmq.errors import Problem, outcome_unknown, stale_epoch
from meshmq.wire import MessageDisposition, Outcome
from meshmq_node.statemachine import problems
from meshmq_node.statemachine.apply import consumer_commands, late_commands, publish_commands
from meshmq_node.statemachine.apply.demand import Demand
from meshmq_node.statemachine.apply.publish_commands import Publication
from meshmq_node.statemachine.commands import Publish, Transaction
from meshmq_node.statemachine.effects import Published
from meshmq_node.statemachine.queues.backlog import Run
from meshmq_node.statemachine.queues.delivery_attributes import DeliveryAttributes
from meshmq_node.statemachine.route import Route
from meshmq_node.statemachine.sites import retirement
from meshmq_node.statemachine.state import Boot, State

_PARTLY_SALVAGED = outcome_unknown("Salvage has brought only some of the transaction's messages")


class _Routed(NamedTuple):
    """Consecutive messages of a transaction that have one route."""

    route: Route
    first: int  # The place of the first among the transaction's messages.
    run: Run
    attributes: DeliveryAttributes


def commit(
    state: State, boot: Boot, command: Publish, transaction: Transaction, arrival: Run
) -> Published | Problem:
    """A resent commit gets its first answer, by the numbers that its messages have."""
    store = partial(_commit, state, boot, command, transaction, arrival)
    if command.numbering is None:
        return Published(store(0, 0), 0, state.now_ms)
    return publish_commands.store_once(state, command, command.numbering, store)


def _commit(
    state: State,
    boot: Boot,
    command: Publish,
    transaction: Transaction,
    arrival: Run,
    sequence: int,
    repeats: int,
) -> list[Outcome]:
    count = command.sequence_count
    if repeats:
        return [Outcome(sequence + repeats, count - repeats, _PARTLY_SALVAGED)] * (repeats < count)
    if (tenant := state.tenants.get(command.tenant)) is None:
        return _refused(sequence, count, problems.tenant_not_found(command.tenant))
    demand = Demand(state, tenant)
    if problem := _settling_refusal(boot, transaction, demand):
        return _refused(sequence, count, problem)
    publication = Publication(state, tenant, command, arrival, sequence)
    routed = [
        _Routed(route, first, arrival.cut(first, end), publication.attributes(route, first, end))
        for route, first, end in publication.runs(0)
    ]
    if problem := _storing_refusal(state, command, transaction, publication, routed, demand):
        return _refused(sequence, count, problem)
    for settlement in transaction.settlements:
        consumer_commands.settle(state, boot, settlement.settle)
    for route, first, run, attributes in _with_own_parts(routed, transaction, arrival.parts):
        publication.accept(route, first, run, attributes)
        publication.record(route, first, first + len(run.sizes), None)
    return publication.outcomes or [
        Outcome(sequence, 1, None, state.incarnation, state.history.index)
    ]


def _refused(sequence: int, count: int, cause: Problem) -> list[Outcome]:
    return [Outcome(sequence, count, transaction_limits.refused(cause))]


def _settling_refusal(boot: Boot, transaction: Transaction, demand: Demand) -> Problem | None:
    """Check that each message is still its consumer's. The node has seen that none comes twice."""
    for settlement in transaction.settlements:
        settle = settlement.settle
        consumer = boot.consumers.get(settle.consumer)
        if consumer is None or not consumer_commands.is_current(consumer, settle.epoch):
            return stale_epoch(settlement.queue, settle.epoch)
        for start, end in settle.ranges:
            if any(consumer.in_flight.outside(start, end)):
                return transaction_limits.already_settled(settlement.queue)
            if settle.verdict is MessageDisposition.ACK:
                demand.free(consumer.queue, start, end)
    return None


def _storing_refusal(
    state: State,
    command: Publish,
    transaction: Transaction,
    publication: Publication,
    routed: list[_Routed],
    demand: Demand,
) -> Problem | None:
    if routed and state.retirement is not None:
        return retirement.NOT_ACCEPTING
    mandatory = {at for span in transaction.mandatory for at in range(*span)}
    for route, first, run, attributes in routed:
        end = first + len(run.sizes)
        if route.problem is not None:
            return route.problem
        if not route.is_durable and (unmatched := mandatory.intersection(range(first, end))):
            return problems.no_match(topic_of(command.envelopes[min(unmatched)]).decode())
        if route.has_last_values and publication.is_overtaken(route, first, end, attributes):
            return late_commands.VALUE_OVERTAKEN
        demand.add(route, run, attributes)
    return demand.refusal()


def _with_own_parts(
    routed: list[_Routed], transaction: Transaction, parts: tuple[int, ...]
) -> Iterator[_Routed]:
    """Give each message whose body was moved a run of its own, with the parts that hold it."""
    if not parts:
        yield from routed
        return
    size, offset = transaction.part_bytes, 0
    own: tuple[int, ...] = ()
    for route, first, run, attributes in routed:
        for at in range(len(run.sizes)):
            end = offset + transaction.moved[first + at]
            found = parts[offset // size : (end - 1) // size + 1] if offset < end else ()
            own = own if found == own else found  # Neighbours share a tuple, which saves memory.
            single = Run(run.position + at, [run.sizes[at]], own)
            yield _Routed(route, first + at, single, attributes.cut(at, at + 1))
            offset = end

"""Applies a Publish of dead letters: each reaches its exchange as it leaves the pending queue.

None is lost on the way. One that no queue takes, that some queue has no room for, or that would go
round for ever is kept in its origin's `dead_letter_queue`.
"""

from meshmq.envelope import Death, header_of
from meshmq_node.statemachine import work
from meshmq_node.statemachine.apply import message_lifecycle, promotion, publish_commands
from meshmq_node.statemachine.commands import Publish
from meshmq_node.statemachine.exchanges.dead_letters import PENDING_QUEUE, is_cycle
from meshmq_node.statemachine.history.message_history import Event
from meshmq_node.statemachine.queues.backlog import Column, Run
from meshmq_node.statemachine.queues.delivery_attributes import NO_ATTRIBUTES, DeliveryAttributes
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.queues.ranges import equal_runs
from meshmq_node.statemachine.route import Route
from meshmq_node.statemachine.state import State
from meshmq_node.statemachine.tenant import Tenant


def republish(state: State, command: Publish, sequence: int, arrival: Run) -> None:
    """The command's messages stand for the pending ones from `sequence` on."""
    if (pending := state.find_queue(command.tenant, PENDING_QUEUE)) is None:
        return
    tenant, envelopes = state.tenants[command.tenant], command.envelopes
    if command.refusal is not None:
        keep_all(state, command, sequence)
        return
    publication = publish_commands.Publication(state, tenant, command, arrival, 0)
    for whole, start, end in publication.runs(0):
        state.work.add((end - start) * (work.RUN_NS + len(whole.queues) * work.COPY_NS))
        routes = [_without_cycles(whole, header_of(each).deaths) for each in envelopes[start:end]]
        for route, first, stop in equal_runs(routes, start):
            # Only what is still pending goes, so a repeat of the command changes nothing.
            for low, high in list(pending.backlog.held.within(sequence + first, sequence + stop)):
                span = low - sequence, high - sequence
                attributes = publication.attributes(route, *span)
                _send(state, pending, low, route, arrival.cut(*span), attributes)
    tenant.exchanges.former_addresses.trim(pending.backlog.lowest)


def _without_cycles(route: Route, deaths: tuple[Death, ...]) -> Route:
    """This also clears the refusal of an internal exchange, which dead letters may enter."""
    left = {each.queue for each in deaths}
    queues = (
        each for each in route.queues if not (each.name in left and is_cycle(deaths, each.name))
    )
    return route._replace(queues=tuple(queues), problem=None)


def _send(
    state: State,
    pending: Queue,
    start: int,
    route: Route,
    run: Run,
    attributes: DeliveryAttributes,
) -> None:
    tenant, count = state.tenants[pending.tenant], len(run.sizes)
    if not route.is_durable:
        _keep(state, tenant, pending, start, start + count)
        return
    # The pending queue is left out of the tenant's limit, so that a full tenant can drain it.
    pending_bytes = pending.backlog.bytes
    tenant.queued_bytes -= pending_bytes
    is_refused = tenant.refusal(route, run.sizes, attributes, state.now_ms) is not None
    # Each run costs every queue on the route, so it is halved only while some of it may still fit.
    may_fit = is_refused and not promotion.fits_none(state, tenant, route, run, attributes)
    tenant.queued_bytes += pending_bytes
    if may_fit and count > 1:
        for low, high in ((0, count // 2), (count // 2, count)):
            _send(state, pending, start + low, route, run.cut(low, high), attributes.cut(low, high))
        return
    state.history.count(count)
    if is_refused:
        promotion.put_where_room(state, tenant, route, run, attributes)
        _keep(state, tenant, pending, start, start + count)
    else:
        pending.counters.acknowledged += count
        message_lifecycle.remove(state, pending, start, start + count, Event.ACKNOWLEDGED)
        publish_commands.put(state, tenant, route, run, attributes)


def keep_all(state: State, command: Publish, sequence: int) -> None:
    """Send none of a command's dead letters to their exchange."""
    if (pending := state.find_queue(command.tenant, PENDING_QUEUE)) is not None:
        tenant = state.tenants[command.tenant]
        for span in list(pending.backlog.held.within(sequence, sequence + len(command.envelopes))):
            _keep(state, tenant, pending, *span)
        tenant.exchanges.former_addresses.trim(pending.backlog.lowest)


def _keep(state: State, tenant: Tenant, pending: Queue, start: int, end: int) -> None:
    """Treat messages as their queue would have, had it no exchange. They share one address."""
    mark = pending.backlog.dead_letter(start)
    address = tenant.exchanges.former_addresses.find(tenant.queues, pending, start)
    name = tenant.dead_queue.name if address is None else address.fallback
    runs = pending.backlog.runs(start, end)
    if name is None:
        pending.counters.discarded += end - start
        message_lifecycle.remove(state, pending, start, end, Event.DROPPED)
        return
    pending.counters.dead_lettered += end - start
    target, attributes, done = tenant.queues.get(name, tenant.dead_queue), NO_ATTRIBUTES, 0
    if target.settings.order_by_key:
        attributes = DeliveryAttributes(pending.backlog.values(Column.KEY, start, end).tolist())
    message_lifecycle.remove(state, pending, start, end, Event.DEAD_LETTERED)
    for run in runs:
        own = attributes.cut(done, done + len(run.sizes))
        message_lifecycle.enqueue(state, target, run, own, dead_letter=mark)
        done += len(run.sizes)

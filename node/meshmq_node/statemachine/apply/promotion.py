"""Stores messages whose publisher cannot be told of a refusal: direct ones, and wills.

Each queue and outbox with room takes them, and each of the others counts what it missed.
"""

from operator import sub

from meshmq_node.statemachine import work
from meshmq_node.statemachine.apply import message_lifecycle
from meshmq_node.statemachine.queues.backlog import Run
from meshmq_node.statemachine.queues.delivery_attributes import NO_ATTRIBUTES, DeliveryAttributes
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.route import Route
from meshmq_node.statemachine.state import State
from meshmq_node.statemachine.tenant import Tenant


def put_where_room(
    state: State, tenant: Tenant, route: Route, run: Run, attributes: DeliveryAttributes
) -> None:
    for queue in route.queues:
        _miss(tenant, queue, _offer(state, tenant, Route((queue,)), run, attributes))
    for site, flags in zip(route.sites, route.flags, strict=True):
        outbox = Route(sites=(site,), flags=(flags,))
        if count := _offer(state, tenant, outbox, run, NO_ATTRIBUTES):
            _miss_outbox(tenant, site, count)


def fits_none(
    state: State, tenant: Tenant, route: Route, run: Run, attributes: DeliveryAttributes
) -> bool:
    """Whether a route is sure to refuse each of these messages, even by itself."""
    if any(each.settings.last_value != "none" for each in route.queues):
        return False
    return tenant.refusal(route, *_smallest(run, attributes), state.now_ms) is not None


def _smallest(run: Run, attributes: DeliveryAttributes) -> tuple[list[int], DeliveryAttributes]:
    """Describe a message with the least of these messages' sizes, and the least of their bodies."""
    size = min(run.sizes)
    if not attributes.framing_bytes:
        return [size], NO_ATTRIBUTES
    body_bytes = min(map(sub, run.sizes, attributes.framing_bytes))
    return [size], DeliveryAttributes(framing_bytes=[size - body_bytes])


def miss_all(tenant: Tenant, route: Route, count: int) -> None:
    for queue in route.queues:
        _miss(tenant, queue, count)
    for site in route.sites:
        _miss_outbox(tenant, site, count)


def _miss(tenant: Tenant, queue: Queue, count: int) -> None:
    queue.counters.missed += count
    tenant.missed += count


def _miss_outbox(tenant: Tenant, site: str, count: int) -> None:
    tenant.outboxes_missed[site] = tenant.outboxes_missed.get(site, 0) + count
    tenant.missed += count


def _offer(
    state: State, tenant: Tenant, place: Route, run: Run, attributes: DeliveryAttributes
) -> int:
    """Store what fits in one queue or outbox. Returns how many messages did not fit."""
    sizes, total = run.sizes, len(run.sizes)
    # A value may fit only because it replaces another, so each is tried by itself.
    has_values = bool(place.queues) and place.queues[0].settings.last_value != "none"
    if place.queues and place.queues[0].settings.publishing_paused:
        return total
    at, count, missed, smallest = 0, total, 0, _smallest(run, attributes)
    while at < total:
        state.work.add(work.RUN_NS)
        stop = min(at + count, total)
        own = attributes.cut(at, stop)
        if tenant.refusal(place, sizes[at:stop], own, state.now_ms) is None:
            if place.queues:
                message_lifecycle.enqueue(state, place.queues[0], run.cut(at, stop), own)
            else:
                state.export(tenant, place.sites[0], run.cut(at, stop), place.flags[0])
            at, count = stop, count * 2
        elif not has_values and tenant.refusal(place, *smallest) is not None:
            return missed + total - at
        elif stop - at > 1:
            count = (stop - at) // 2
        else:
            # Room only shrinks, so none of this size or more can fit.
            while not has_values and stop < total and sizes[stop] >= sizes[at]:
                stop += 1
            at, count, missed = stop, 1, missed + stop - at
    return missed

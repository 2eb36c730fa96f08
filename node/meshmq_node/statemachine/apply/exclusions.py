"""Records in the history that a selector, a filter or a list kept messages from a place.

Version 1 cannot read these records, so a site at that version writes none.
"""

from meshmq_node.statemachine import work
from meshmq_node.statemachine.history.message_history import NAME_SEPARATOR, Event
from meshmq_node.statemachine.queues.backlog import Run
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.queues.ranges import equal_runs
from meshmq_node.statemachine.route import Route
from meshmq_node.statemachine.rules.commands import EVENT_FILTERED, PAYLOAD_FILTERED
from meshmq_node.statemachine.state import State

_NAMES_MAX = 16

_BY_BARRIER = {"export-list": Event.NOT_EXPORTED, "import-list": Event.NOT_IMPORTED}
_BY_FATE = {EVENT_FILTERED: Event.EVENT_FILTERED, PAYLOAD_FILTERED: Event.PAYLOAD_FILTERED}


def record_published(state: State, tenant: str, route: Route, run: Run) -> None:
    if state.version == 1:
        return
    # Nothing else has counted these messages, and the count bounds the history's size.
    if not route.is_durable:
        state.history.count(len(run.sizes))
    record_unselected(state, tenant, route, run)
    for barrier, event in _BY_BARRIER.items():
        if sites := [site for site, each in route.barred if each == barrier]:
            _record(state, event, tenant, sites, run)


def record_unselected(state: State, tenant: str, route: Route, run: Run) -> None:
    if route.unselected and state.version > 1:
        _record(state, Event.UNSELECTED, tenant, [each.name for each in route.unselected], run)


def record_filtered(state: State, queue: Queue, start: int, fates: bytes) -> None:
    """Call before a rule's messages are acknowledged, as a trace reads only the first ending."""
    if state.version > 1 and any(fate in fates for fate in _BY_FATE):
        for fate, first, end in equal_runs(fates, start):
            if fate in _BY_FATE:
                state.work.add(work.COPY_NS)
                state.history.record(_BY_FATE[fate], queue.place, first, end)


def _record(state: State, event: Event, tenant: str, names: list[str], run: Run) -> None:
    """Write one record for all the names, or hundreds of selectors would soon fill the history."""
    state.work.add(work.RUN_NS)
    place = tenant, NAME_SEPARATOR.join(names[:_NAMES_MAX]), len(names)
    state.history.record(event, place, 0, len(run.sizes), run.position)

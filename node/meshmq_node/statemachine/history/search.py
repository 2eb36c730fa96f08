"""Finds where one message went, in a site's history. It reads only pages that never change."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from meshmq.errors import invalid, quoted
from meshmq_node.statemachine.history.history_page import FIELDS, Page
from meshmq_node.statemachine.history.message_history import NAME_SEPARATOR, Event
from meshmq_node.statemachine.queues.backlog import ORDINAL_BITS, ORDINAL_MASK, Place

_ID = re.compile(r"([0-9a-f]{16})-(\d{1,14})-(\d{1,5})(?:\.\d{1,18})?", re.ASCII)
_FATES_MAX = 100_000  # Two queues may pass one message back and forth for ever.
_STATE_AFTER = {
    Event.DELIVERED: "delivered",
    Event.RETURNED: "waiting",
    Event.ACKNOWLEDGED: "acknowledged",
    Event.DEAD_LETTERED: "dead-lettered",
    Event.REMOVED: "removed",
    Event.EXPIRED: "expired",
    Event.DROPPED: "dropped",
    Event.MOVED: "moved",
    Event.EVENT_FILTERED: "filtered",
    Event.PAYLOAD_FILTERED: "filtered",
}
_FILTERS = {Event.EVENT_FILTERED: "event-filter", Event.PAYLOAD_FILTERED: "payload-filter"}
_BARRIERS: dict[int, str] = {
    Event.UNSELECTED: "selector",
    Event.NOT_EXPORTED: "export-list",
    Event.NOT_IMPORTED: "import-list",
}


class MessageId(NamedTuple):
    incarnation: str
    position: int


class Fate(Struct):
    """What became of a message in one queue or outbox."""

    queue: str
    arrived_ms: int
    state: str = "waiting"
    deliveries: int = 0
    delivered_ms: int | None = None  # The time of the last delivery.
    ended_ms: int | None = None
    reason: str | None = None  # Which of a rule's filters dropped the message, if one did.
    position: int = 0  # The message's, in the log of the site that tells of it.


class Exclusion(Struct):
    """Queues or sites that subscribe to a message's topic, and that it was kept from."""

    barrier: str
    names: list[str]  # The first few.
    count: int
    time_ms: int


def parse_id(text: str) -> MessageId:
    """Parse a message's id or its ref. Raises InvalidInput."""
    found = _ID.fullmatch(text.strip().lower())
    if not found or int(found[3]) > ORDINAL_MASK:
        remedy = "Use the id from a receipt or a delivery, such as 3fa9c01b77d2e845-1042-0."
        raise invalid("message-id", f"{quoted(text)} is not a message's id.", remedy)
    return MessageId(found[1], int(found[2]) << ORDINAL_BITS | int(found[3]))


def find(
    pages: list[Page], tenant: str, wanted: MessageId, *, is_native: bool, first_index: int = 0
) -> tuple[list[Fate], list[Exclusion]]:
    """Return a message's fate in each place that it reached, and the places it was kept from.

    What was logged before `first_index` belonged to an earlier tenant of this name.
    """
    if is_native and any(found := _find_at(pages, tenant, wanted.position, first_index)):
        return found
    # A salvaged message keeps its id, though this log has something else at that position.
    return _find_at(pages, tenant, _imported_at(pages, tenant, wanted), first_index)


def _find_at(
    pages: list[Page], tenant: str, position: int | None, first_index: int
) -> tuple[list[Fate], list[Exclusion]]:
    if position is None or position >> ORDINAL_BITS < first_index:
        return [], []
    index = position >> ORDINAL_BITS
    found: list[Fate] = []
    exclusions: list[Exclusion] = []
    open_fates: dict[Place, dict[int, Fate]] = {}  # By the message's sequence there.
    for page in pages:
        summary = page.summary
        if summary.last_index < index or (not open_fates and summary.lowest_position > position):
            continue
        for event, place, start, count, time_ms, first_position in _records(page):
            if event == Event.ARRIVED and 0 <= position - first_position < count:
                if place[0] == tenant and len(found) < _FATES_MAX:
                    found.append(Fate(place[1], time_ms, position=position))
                    open_fates.setdefault(place, {})[start + position - first_position] = found[-1]
            elif event in _BARRIERS:
                if place[0] == tenant and 0 <= position - first_position < count:
                    names = place[1].split(NAME_SEPARATOR)
                    exclusions.append(Exclusion(_BARRIERS[event], names, place[2], time_ms))
            elif event > Event.ARRIVED and place in open_fates:
                for sequence, fate in list(open_fates[place].items()):
                    if start <= sequence < start + count:
                        _advance(fate, Event(event), time_ms)
                        if fate.ended_ms is not None:
                            del open_fates[place][sequence]
                if not open_fates[place]:
                    del open_fates[place]
    return found, exclusions


def _advance(fate: Fate, event: Event, time_ms: int) -> None:
    fate.state, fate.reason = _STATE_AFTER[event], _FILTERS.get(event)
    if event is Event.DELIVERED:
        fate.deliveries, fate.delivered_ms = fate.deliveries + 1, time_ms
    elif event is not Event.RETURNED:
        fate.ended_ms = time_ms


def _imported_at(pages: list[Page], tenant: str, wanted: MessageId) -> int | None:
    """Return where another site's message, or a salvaged one, is in this site's log."""
    for page in pages:
        low, high = page.summary.imports.get(wanted.incarnation, (0, 0))
        for event, place, start, count, _, position in (
            _records(page) if low <= wanted.position < high else ()
        ):
            is_source = event == Event.IMPORTED and place[:2] == (tenant, wanted.incarnation)
            if is_source and 0 <= wanted.position - start < count:
                return position + wanted.position - start
    return None


def _records(page: Page) -> Iterator[tuple[int, Place, int, int, int, int]]:
    places, records = page.unpack()
    events, numbers, starts, counts, times, positions = (
        records[at::FIELDS] for at in range(FIELDS)
    )
    return zip(
        events, map(places.__getitem__, numbers), starts, counts, times, positions, strict=True
    )

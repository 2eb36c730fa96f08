"""Merges the sites' findings about a message into one trace, limited to what the user may see."""

from collections.abc import Callable, Iterator

from meshmq.units import format_time
from meshmq_mesh.topology import Routes
from meshmq_node.admin.services.management import Document
from meshmq_node.federation.tracing.tracer import SiteTrace
from meshmq_node.statemachine.history.search import Exclusion, Fate
from meshmq_node.statemachine.queues.kinds import QueueKind

_WHY_DROPPED = {
    "event-filter": "The rule's event filter dropped it.",
    "payload-filter": "The rule's payload filter dropped it.",
}
# Each barrier has two sentences: one for a queue or site that the history names, and one for the
# remainder that it only counts.
_WHY_KEPT = {
    "selector": (
        "The queue's selector did not match it.",
        "The selectors of {count} more did not match it.",
    ),
    "export-list": (
        "The export list of {site} kept it from {name}.",
        "The export list of {site} kept it from {count} more.",
    ),
    "import-list": (
        "The import list of {name} kept it out.",
        "The import lists of {count} more kept it out.",
    ),
}


def describe(
    found: dict[str, SiteTrace], sites: set[str], routes: Routes, may_see: Callable[[str], bool]
) -> Document:
    """`sites` are those that should have answered.

    `may_see` takes a queue's or an outbox's name.
    """
    fates = [(site, fate) for site, findings in found.items() for fate in findings.fates]
    fates.sort(key=lambda each: (each[1].arrived_ms, each[0]))
    places = [_place(site, fate, found[site]) for site, fate in fates if may_see(fate.queue)]
    exclusions = [
        row
        for site in sorted(found)
        for exclusion in found[site].exclusions
        for row in _exclusion_rows(site, exclusion)
    ]
    kept_from = [row for row in exclusions if row["queue"] is None or may_see(row["queue"])]
    return {
        "places": places,
        "kept_from": kept_from,
        "hidden": len(fates) - len(places) + len(exclusions) - len(kept_from),
        "history_since": {site: _time(found[site].since_ms) for site in sorted(found)},
        "unanswered_sites": sorted(sites - found.keys()),
        # Whichever node answered for such a site may lack the end of its log.
        "leaderless_sites": sorted(each for each in found if not routes.is_led(each)),
    }


def _place(site: str, fate: Fate, findings: SiteTrace) -> Document:
    return {
        "site": site,
        "queue": fate.queue,
        "state": fate.state,
        "why": _WHY_DROPPED.get(fate.reason or "") or findings.held_up.get(fate.queue),
        "deliveries": fate.deliveries,
        "arrived_at": _time(fate.arrived_ms),
        "delivered_at": _time(fate.delivered_ms),
        "ended_at": _time(fate.ended_ms),
    }


def _exclusion_rows(site: str, exclusion: Exclusion) -> Iterator[Document]:
    barrier, rest = exclusion.barrier, exclusion.count - len(exclusion.names)
    if barrier not in _WHY_KEPT:  # A later release recorded a barrier that this one does not know.
        return
    of_one, of_rest = _WHY_KEPT[barrier]
    kind = QueueKind.ORDINARY if barrier == "selector" else QueueKind.OUTBOX
    facts = {"site": site, "barrier": barrier, "at": _time(exclusion.time_ms)}
    for name in exclusion.names:
        yield facts | {"queue": kind.queue_name(name), "why": of_one.format(site=site, name=name)}
    if rest > 0:
        yield facts | {"queue": None, "why": of_rest.format(site=site, count=f"{rest:,}")}


def _time(time_ms: int | None) -> str | None:
    return None if time_ms is None else format_time(time_ms)

"""Records a run's logs, and replays each beside twins that are loaded from its snapshots."""

from dataclasses import dataclass, field

from meshmq_node.statemachine.entries import open_entry
from meshmq_node.statemachine.machine import Machine
from meshmq_node.statemachine.snapshot import state_snapshot
from tests.simulator.events import Violation


@dataclass
class Recording:
    """An unbroken stretch of one site's log."""

    site: str
    incarnation: str
    index: int  # Of the entry before the first.
    start: list  # The image at that index.
    entries: list = field(default_factory=list)  # Each with its index and its term.


def record(checks):
    """Returns a list that fills as the world runs. A restore or a recovery starts a new stretch."""
    recordings, latest = [], {}

    def applied(host, index, entry, batch):
        core, last = host.core, latest.get(host.site)
        incarnation = core.state.incarnation
        if last and incarnation == last.incarnation:
            last.entries.append((index, entry, core.replica.log.term_at(index)))
        else:
            latest[host.site] = Recording(host.site.name, incarnation, index, image_of(core.state))
            recordings.append(latest[host.site])

    checks.on_new_entry.append(applied)
    return recordings


def image_of(state):
    return [bytes(part) for part in state_snapshot.capture(state)()[1]]


def _step(state, index, entry, term):
    """Returns all that can be seen of the entry's outcome, as the node that proposed it sees it."""
    time_ms, batch = open_entry(entry)  # Afresh, so that no two states share an object.
    effects = Machine(state, batch.node, batch.boot).apply(index, time_ms, batch, term)
    needs, parts = state_snapshot.capture(state)()
    # The last three are in no image, as loading works them out.
    return {
        "effects": effects,
        "image": [bytes(part) for part in parts],
        "entries to keep": needs,
        "next timer": state.next_timer_ms,
        "interest": state.interest(),
        "bytes held": [(each.queued_bytes, each.outbox_bytes) for each in state.tenants.values()],
    }


def replay(recording, forks):
    """Raises Violation. Returns how many entries were replayed.

    One twin is loaded anew at every index, from its own image, so whatever a snapshot at any index
    leaves out stays lost to it. Loading could also hide a twin's drift, so `forks` more are loaded
    once each, at even steps, and run to the end.
    """
    original, twins = state_snapshot.restore(recording.start), {}
    parts, last = recording.start, recording.index
    step = max(len(recording.entries) // (forks + 1), 1)
    for count, (index, entry, term) in enumerate(recording.entries):
        twins["every index"] = state_snapshot.restore(parts)
        if count and count % step == 0:
            twins[f"index {last}"] = state_snapshot.restore(parts)
        expected = _step(original, index, entry, term)
        for loaded_at, twin in twins.items():
            found = _step(twin, index, entry, term)
            if differences := [what for what in expected if found[what] != expected[what]]:
                raise Violation(
                    f"twin: at {recording.site}, one loaded at {loaded_at} differs at {index} in "
                    f"{differences}, after {open_entry(entry)[1]}"
                )
        parts, last = expected["image"], index  # The twin's own image has just been found equal.
    return len(recording.entries)

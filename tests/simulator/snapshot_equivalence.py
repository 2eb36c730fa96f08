"""Records a run's logs, and replays each beside copies of the state loaded from snapshots."""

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
    start: list  # The snapshot at that index.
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
            latest[host.site] = Recording(
                host.site.name, incarnation, index, snapshot_of(core.state)
            )
            recordings.append(latest[host.site])

    checks.on_new_entry.append(applied)
    return recordings


def snapshot_of(state):
    return [bytes(part) for part in state_snapshot.capture(state)()[1]]


def _step(state, index, entry, term):
    """Returns all that can be seen of the entry's outcome, as the node that proposed it sees it."""
    time_ms, batch = open_entry(entry)  # Afresh, so that no two states share an object.
    effects = Machine(state, batch.node, batch.boot).apply(index, time_ms, batch, term)
    needs, parts = state_snapshot.capture(state)()
    # The last three are in no snapshot, because loading computes them.
    return {
        "effects": effects,
        "snapshot": [bytes(part) for part in parts],
        "entries to keep": needs,
        "next timer": state.next_timer_ms,
        "interest": state.interest(),
        "bytes held": [(each.queued_bytes, each.outbox_bytes) for each in state.tenants.values()],
    }


def replay(recording, forks):
    """Raises Violation. Returns how many entries were replayed.

    One copy is reloaded at every index from its own snapshot, so it permanently loses whatever a
    snapshot at any index leaves out. Reloading could also hide a copy's drift, so `forks` more
    copies are loaded once each, at even intervals, and run to the end.
    """
    original, copies = state_snapshot.restore(recording.start), {}
    parts, last = recording.start, recording.index
    step = max(len(recording.entries) // (forks + 1), 1)
    for count, (index, entry, term) in enumerate(recording.entries):
        copies["every index"] = state_snapshot.restore(parts)
        if count and count % step == 0:
            copies[f"index {last}"] = state_snapshot.restore(parts)
        expected = _step(original, index, entry, term)
        for loaded_at, copy in copies.items():
            found = _step(copy, index, entry, term)
            if differences := [what for what in expected if found[what] != expected[what]]:
                raise Violation(
                    f"snapshot: at {recording.site}, a copy from {loaded_at} differs at {index} in "
                    f"{differences}, after {open_entry(entry)[1]}"
                )
        # The copy's own snapshot has just been found equal.
        parts, last = (
            expected["snapshot"],
            index,
        )
    return len(recording.entries)

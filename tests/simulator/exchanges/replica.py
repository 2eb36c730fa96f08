"""One more replica of a site, which is reloaded from its own snapshot every few entries.

Only the node that proposed a batch learns its results, and that node may be dead. This replica
takes the part of each in turn.
"""

from meshmq_node.statemachine.effects import Answered
from meshmq_node.statemachine.entries import open_entry
from meshmq_node.statemachine.machine import Machine
from meshmq_node.statemachine.snapshot import state_snapshot
from tests.simulator.events import Violation
from tests.simulator.snapshot_equivalence import snapshot_of

_RELOAD_EVERY = 40


class ReloadedReplica:
    def __init__(self, state):
        self._state = state_snapshot.restore(snapshot_of(state))

    def apply(self, host, index, entry):
        """The host has just applied this entry. Returns its results, if it has any."""
        time_ms, batch = open_entry(entry)
        term = host.core.replica.log.term_at(index)
        effects = Machine(self._state, batch.node, batch.boot).apply(index, time_ms, batch, term)
        if index % _RELOAD_EVERY == 0:
            parts = snapshot_of(self._state)
            self._state = state_snapshot.restore(parts)
            if parts != snapshot_of(host.core.state):
                raise Violation(f"snapshot: a reloaded replica differs from {host} at {index}")
        return next((each.results for each in effects if isinstance(each, Answered)), None)

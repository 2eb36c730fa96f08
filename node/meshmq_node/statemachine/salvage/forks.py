"""Notes what a new generation goes on with by itself, so that salvage does not repeat it."""

from msgspec.structs import replace

from meshmq_mesh.generations import Fork
from meshmq_node.statemachine.queues.kinds import QueueKind
from meshmq_node.statemachine.state import State


def record_fork(state: State, ended: str, fork: Fork) -> None:
    """Call as a generation begins from the log of the incarnation `ended`."""
    ledger = state.salvage
    rule_inputs: dict[str, dict[str, int]] = {}
    for tenant in state.tenants.values():
        for name, rule in tenant.rule_table.rules.items():
            queue = tenant.queues.get(rule.queue or QueueKind.RULE.queue_name(name))
            if queue is not None and queue.backlog.count:
                rule_inputs.setdefault(tenant.name, {})[name] = queue.arrived_end
    ledger.put(ended, replace(ledger.of(ended), forked_ms=state.now_ms, rule_inputs=rule_inputs))
    # The old site may have replaced these entries, and stored the clients' resends in later ones.
    for client, each in state.producers.by_id.items():
        uncertain = [outcome for outcome in each.unseen if outcome.index > fork.committed]
        ledger.record_resends(*client, uncertain)


def is_heir(state: State, node: str) -> bool:
    """A promoted node sends the new leader the batches that the old one left unanswered."""
    return any(node in each.heirs for each in state.generations)


def heirs_batches(state: State) -> list[tuple[str, int, int]]:
    """Return promoted nodes' boots, each with the number of its batches that were applied."""
    running = [
        (node, boot.number, boot.next_batch)
        for node, boot in state.boots.items()
        if is_heir(state, node)
    ]
    return [(*boot, count) for boot, count in state.salvage.heirs_boots.items()] + running

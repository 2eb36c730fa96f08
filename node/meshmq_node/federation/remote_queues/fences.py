"""Lifts a queue's fence once the lease of the consumer behind it has certainly run out."""

from meshmq_node.cluster.batching import Batcher
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.federation.remote_queues.frames import LAPSED_AFTER_S
from meshmq_node.statemachine.commands import LiftFence

_Fence = tuple[str, str, int]  # A tenant, a queue and an epoch.

_INTERVAL_S = 0.05  # A lost node may leave thousands of fences, so not every step looks at them.


class FenceTimer:
    """No lease is granted after the entry that sets a fence, so any node may count from there.

    Every node does, so that a new leader need not start again.
    """

    def __init__(self, status: NodeStatus, batcher: Batcher) -> None:
        self._status = status
        self._batcher = batcher
        self._seen_at: dict[_Fence, float] = {}
        self._due_at = 0.0

    def step(self) -> None:
        status = self._status
        state, now = status.state, status.clock.now
        if not (state.fenced or self._seen_at) or now < self._due_at:
            return
        self._due_at = now + _INTERVAL_S
        state.fenced = {
            queue: None
            for queue in state.fenced
            if queue.fences and state.find_queue(queue.tenant, queue.name) is queue
        }
        fences = [(each.tenant, each.name, epoch) for each in state.fenced for epoch in each.fences]
        self._seen_at = {fence: self._seen_at.get(fence, now) for fence in fences}
        for fence, seen_at in self._seen_at.items() if status.leader == status.me.id else ():
            if now - seen_at >= LAPSED_AFTER_S:
                self._seen_at[fence] = now
                self._batcher.submit(LiftFence(*fence))

"""Commits what the other sites say that they still hold for this one, while it retires."""

from math import inf

from meshmq_node.cluster.batching import Batcher
from meshmq_node.federation.forwarding_frames import Status
from meshmq_node.statemachine.apply.retirement_commands import may_finish
from meshmq_node.statemachine.commands import RetirementProgress
from meshmq_node.statemachine.state import State

_INTERVAL_S = 0.25


class RetirementReports:
    """The leader's task for one term."""

    def __init__(self, state: State, batcher: Batcher) -> None:
        self._state = state
        self._batcher = batcher
        self._due_at = -inf
        self._is_waiting = False

    def step(self, statuses: dict[str, Status | None], now: float) -> None:
        """`statuses` has the last status of each site that is in reach."""
        state, retirement = self._state, self._state.retirement
        if retirement is None or self._is_waiting or now < self._due_at:
            return
        news: dict[str, int] = {}
        for site, status in statuses.items():
            if status is None or status.interest is None or status.outbox_depth is None:
                continue
            # Until a site routes by the announcement, its outboxes may still grow.
            incarnation, version = status.interest
            has_heard = incarnation == state.incarnation and version >= retirement.version
            if has_heard and retirement.incoming.get(site) != status.outbox_depth:
                news[site] = status.outbox_depth
        if news or may_finish(state, retirement):
            self._is_waiting, self._due_at = True, now + _INTERVAL_S
            progress = RetirementProgress(retirement.version, news)
            self._batcher.submit_as_leader(progress, self._answered)

    def _answered(self, _: object) -> None:
        self._is_waiting = False

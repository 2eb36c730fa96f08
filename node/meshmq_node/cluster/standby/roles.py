"""The leader's part in choosing the mode, and in swapping the two regions' roles."""

import structlog
from msgspec.structs import replace

from meshmq.errors import Problem
from meshmq_consensus.replica import Replica
from meshmq_node.cluster.site_frames import SetMode, StandbyReport, Swap
from meshmq_node.cluster.standby import problems

log = structlog.get_logger()

_CLOSE_BEHIND_S = 1.0
_SWAP_S_MAX = 4.0
# A swap counts as under way for this much longer. Of two operators who promote at about the same
# time, the second would otherwise swap the regions back.
SETTLING_S = 1.0


class Roles:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        # The term and the entry of the swap that this node is leading, and when it gives up.
        self._swap = 0, 0
        self._give_up_at = self._settled_at = 0.0

    def change(
        self, request: SetMode | Swap, report: StandbyReport | None, absent: list[str], now: float
    ) -> Problem | None:
        """`absent` names the standby nodes that are not connected."""
        old = self._replica.log.membership
        if isinstance(request, SetMode):
            new = replace(old, is_async=request.is_async)
        elif old.is_swapping or request.standbys != old.standbys or now < self._settled_at:
            return problems.UNDER_WAY
        else:
            new = replace(old, is_swapping=True)
        if new == old:
            return None
        if report is not None and new.awaits_standby:  # It would stop publishers.
            if not report.is_in_reach:
                return problems.too_few(absent or ["some"])
            if report.lag_s > _CLOSE_BEHIND_S:
                return problems.behind(report.lag_s)
        return None if self._replica.change_membership(new) else problems.BUSY

    def step(self, now: float) -> None:
        """Call while this node leads a swap: hand over to the standby, or finish as part of it."""
        replica = self._replica
        membership, swap = replica.log.membership, (replica.log.term, replica.log.membership_index)
        if swap != self._swap:
            self._swap, self._give_up_at = swap, now + _SWAP_S_MAX
        if membership.is_standby(replica.id):
            if replica.change_membership(membership.swapped()):
                self._settled_at = now + SETTLING_S
                log.info("the standby has been promoted")
        elif now >= self._give_up_at:
            if replica.change_membership(replace(membership, is_swapping=False)):
                log.warning("called off a promotion, since the standby did not take the lead")
        elif replica.commit_index >= replica.log.membership_index:
            replica.transfer_leadership(to_standby=True)

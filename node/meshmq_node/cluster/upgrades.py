"""Rolling upgrades: when the site's version may rise, and which peers must then be refused."""

import contextlib
from collections.abc import Callable

import structlog
from msgspec.structs import replace

from meshmq.errors import Problem
from meshmq_consensus.disk import DiskFull
from meshmq_consensus.replica import Replica
from meshmq_mesh.versions import NEWEST
from meshmq_node.cluster import identity
from meshmq_node.cluster.membership import MembershipManager
from meshmq_node.cluster.site_frames import Presence
from meshmq_node.statemachine.state import State

log = structlog.get_logger()


class Upgrade:
    def __init__(
        self, membership_manager: MembershipManager, replica: Replica, state: Callable[[], State]
    ) -> None:
        self._membership_manager = membership_manager
        self._replica = replica
        self._state = state

    def waits_for(self) -> list[str]:
        """Return the members that keep the site below this release's version: too old, or down."""
        if self._state().version >= NEWEST:
            return []
        members = self._replica.log.membership.members
        return [each.name for each in members if self._newest_of(each.id) < NEWEST]

    def possible_version(self) -> int:
        """Return the highest version that every member, learners included, is known to support."""
        return min(self._newest_of(each.id) for each in self._replica.log.membership.members)

    def unfinished(self, feature: str) -> Problem:
        names = ", ".join(self.waits_for()) or "a release that stores it"
        return Problem(
            "upgrade-unfinished",
            f"The site is at version {self._state().version}, which has no {feature}. "
            f"It is waiting for {names}. Nothing was changed.",
            "Start every node of the site on the new release, or remove those that are gone.",
        )

    def mark_folder(self) -> None:
        """Record the site's version in the identity file. Call while the file's is lower.

        A release that is too old then refuses the folder before it reads the log.
        """
        me, version = self._membership_manager.me, self._state().version
        with contextlib.suppress(DiskFull):  # The next step tries again.
            identity.save(self._replica.store.disk, replace(me, version=version))
            me.version = version
            log.info("the site's version has risen", site_version=version)

    def _newest_of(self, node: str) -> int:
        presence = self._membership_manager.presence_of(node)
        return (
            presence.versions[1] if presence and self._membership_manager.is_reachable(node) else 0
        )


def why_refused(state: State, applied_index: int, name: str, presence: Presence) -> str:
    """Why a peer of this site cannot share its log, or "" if it can."""
    if presence.versions[1] < state.version:
        return (
            f"Node {name} runs release {presence.release}, which cannot follow a site at version "
            f"{state.version}. Start it on the release that the other nodes run."
        )
    for index in presence.skipped:
        if index <= applied_index and index not in state.skipped:
            return (
                f"Node {name} skipped entry {index}, which another node has applied, so the two "
                "differ. Empty the data folder of whichever is not with the majority."
            )
    return ""

"""Showing the site's nodes, and removing one. Methods raise MeshMQError."""

import msgspec

from meshmq import topics
from meshmq.errors import MeshMQError, Problem, outcome_unknown, quoted
from meshmq.version import __version__
from meshmq_consensus.membership import Member
from meshmq_consensus.replica import Replica
from meshmq_node.admin.services.management import Document, Management
from meshmq_node.cluster.membership import MembershipManager
from meshmq_node.cluster.standby.problems import BUSY
from meshmq_node.cluster.standby.standby import Standby
from meshmq_node.cluster.upgrades import Upgrade
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.transport import waiting


class NodeManagement:
    def __init__(
        self,
        management: Management,
        gateway: Gateway,
        replica: Replica,
        membership_manager: MembershipManager,
        upgrade: Upgrade,
        standby: Standby,
    ) -> None:
        self._management = management
        self._gateway = gateway
        self._status = management.status
        self._replica = replica
        self._membership_manager = membership_manager
        self._upgrade = upgrade
        self._standby = standby
        self._is_removing = False

    async def site(self) -> Document:
        is_stale = not await self._management.try_catch_up()
        status, replica, memory = self._status, self._replica, self._gateway.memory
        membership = replica.log.membership
        leader = membership.find(status.leader)
        return {
            "name": status.me.site,
            "incarnation": status.me.incarnation or None,
            "generation": status.generation.number,
            "node": status.me.name,
            "version": __version__,
            "site_version": status.state.version,
            "upgrade_waits_for": self._upgrade.waits_for(),
            "skipped_entries": status.state.skipped[:],
            "isolated": status.state.is_isolated,
            "stage": status.state.retirement.stage if status.state.retirement else "active",
            "leader": self._name_of(leader) if leader else None,
            "term": replica.log.term,
            "commit_index": replica.commit_index,
            "applied_index": replica.applied_index,
            "memory_budget_bytes": memory.total,
            "buffer_bytes": sum(pool.used for pool in memory.pools.values()),
            "stale": is_stale,
            "waiting_for": self._membership_manager.waiting_for or None,
            "nodes": [self._describe_node(member) for member in membership.members],
            "standby": msgspec.to_builtins(self._standby.view()),
        }

    async def remove_node(self, name: str) -> Document:
        topics.check_name(name, "node")
        if self._is_removing:
            raise MeshMQError(BUSY)
        self._is_removing = True
        try:
            await self._management.catch_up()
            nodes = self._choose_removal(name)
            await self._management.audit_start()
            await self._remove(nodes)
        finally:
            self._is_removing = False
        left = [
            each.name for each in self._membership_manager.membership.members if each.name != name
        ]
        return {"removed": name, "nodes": left}

    def _choose_removal(self, name: str) -> list[str]:
        """Return the ids of the nodes to remove, after checking that the site can do without them.

        There may be two, because a node whose disk was wiped rejoins under its old name with a new
        id.
        """
        replica, membership_manager = self._replica, self._membership_manager
        members = replica.log.membership.members
        if not (named := [member.id for member in members if member.name == name]):
            message = f"The site has no node named {quoted(name)}."
            remedy = f"Its nodes are {', '.join(member.name for member in members)}."
            raise MeshMQError(Problem("node-not-found", message, remedy))
        if replica.log.membership_index > replica.commit_index:
            raise MeshMQError(BUSY)
        if not all(map(membership_manager.survives_without, named)):
            message = f"Without {quoted(name)} the site would have no working majority."
            remedy = "Nothing was changed. Start or add other nodes, or remove those that are down."
            raise MeshMQError(Problem("node-needed", message, remedy))
        return named

    async def _remove(self, nodes: list[str]) -> None:
        membership_manager = self._membership_manager

        def is_done() -> bool:
            listed = [node for node in nodes if membership_manager.membership.find(node)]
            if not listed or membership_manager.is_removed:
                return True
            self._gateway.wake()
            membership_manager.remove(listed[0])
            return False

        if not await waiting.until(is_done, waiting.ANSWER_S_MAX):
            raise MeshMQError(outcome_unknown("The site did not confirm the removal in time"))

    def _describe_node(self, member: Member) -> Document:
        presence = self._membership_manager.presence_of(member.id)
        return {
            "name": self._name_of(member),
            "id": member.id,
            "address": member.address,
            "clients": presence.clients if presence else None,
            "voter": member.voter and not member.is_standby,
            "standby": member.is_standby,
            "leader": member.id == self._status.leader,
            "reachable": self._membership_manager.is_reachable(member.id),
            "disk_full": presence.is_disk_full if presence else None,
            "release": presence.release if presence else None,
            "problem": self._membership_manager.refused.get(member.id),
        }

    def _name_of(self, member: Member) -> str:
        """The membership lacks a restored node's name until that node has announced it."""
        return self._status.me.name if member.id == self._status.me.id else member.name

"""Management, apart from any one way of asking for it. Methods raise MeshMQError."""

import asyncio
import contextlib
from functools import partial

from msgspec.structs import asdict

from consensus.membership import Member
from meshmq import topics
from meshmq.errors import MeshMQError, Problem, invalid, outcome_unknown, quoted
from meshmq.version import __version__
from node import waiting
from node.admin.paging import WHOLE, Page
from node.admin.views import Document as Document
from node.broker import commands, problems, removing
from node.broker.effects import Result
from node.broker.settings import TenantSettings
from node.broker.tenant import Tenant
from node.gateway import Gateway
from node.scanning.jobs import Job, Value
from node.security import tokens

_SITES_S_MAX = 3.0
_FRESH_S_MAX = 1.0
_READING_S_MAX = 300.0

_BUSY = Problem(
    "membership-busy",
    "Another change to the site's nodes is under way. Nothing was changed.",
    "Try again when it has finished.",
)


class Management:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._core = gateway.core
        self._is_removing = False

    async def catch_up(self) -> None:
        """Return once this node has applied every change that the site has answered."""
        await self.commit(commands.Barrier())

    async def tenants(self, page: Page = WHOLE, only: str | None = None) -> Document:
        await self.catch_up()
        tenants = self._core.state.tenants
        return page.cut(
            "tenants",
            [each for each in tenants if only in (None, each)],
            lambda name: _describe_tenant(tenants[name]),
        )

    async def tenant(self, name: str) -> Document:
        topics.check_name(name, "tenant")
        await self.catch_up()
        return _describe_tenant(self.find_tenant(name))

    async def put_tenant(
        self, name: str, settings: TenantSettings, only: list[str] | None = None
    ) -> Document:
        """With `only`, the tenant must exist, and keeps its other settings."""
        topics.check_name(name, "tenant")
        if settings.oauth is not None:
            tokens.check_settings(settings.oauth)
        await self.commit(commands.PutTenant(name, settings, only))
        await self._spread()
        return _describe_tenant(self.find_tenant(name))

    async def delete_tenant(self, name: str, discard_max: int, *, dry_run: bool) -> Document:
        """Says what goes with it. It is refused if that is more than `discard_max` messages."""
        topics.check_name(name, "tenant")
        await self.catch_up()
        tenant = self.find_tenant(name)
        if name == topics.DEFAULT_TENANT:
            raise MeshMQError(removing.PROTECTED)
        messages = removing.messages_of(self._core.state, tenant)
        document = {
            "name": name,
            "dry_run": dry_run,
            "queues": len(tenant.queues) - 1,
            "users": len(tenant.users),
            "mqtt_sessions": len(tenant.mqtt.sessions),
            "messages": messages,
            "deleted_messages": sum(messages.values()),
        }
        if not dry_run:
            deleted = await self.commit(commands.DeleteTenant(name, discard_max))
            document["deleted_messages"] = deleted
            await self._spread()
        return document

    async def site(self) -> Document:
        is_stale = not await self.freshen()
        core = self._core
        membership = core.replica.log.membership
        leader = membership.find(core.leader)
        return {
            "name": core.me.site,
            "incarnation": core.me.incarnation or None,
            "node": core.me.name,
            "version": __version__,
            "leader": self._name_of(leader) if leader else None,
            "term": core.replica.log.term,
            "commit_index": core.replica.commit_index,
            "applied_index": core.replica.applied_index,
            "stale": is_stale,
            "waiting_for": core.roster.waiting_for or None,
            "nodes": [self._describe_node(member) for member in membership.members],
        }

    async def remove_node(self, name: str) -> Document:
        topics.check_name(name, "node")
        if self._is_removing:
            raise MeshMQError(_BUSY)
        self._is_removing = True
        try:
            await self.catch_up()
            await self._remove(self._choose_removal(name))
        finally:
            self._is_removing = False
        left = [each.name for each in self._core.roster.membership.members if each.name != name]
        return {"removed": name, "nodes": left}

    def _choose_removal(self, name: str) -> list[str]:
        """A wiped node and its old self share a name for a moment, so there may be two."""
        replica, roster = self._core.replica, self._core.roster
        members = replica.log.membership.members
        if not (named := [member.id for member in members if member.name == name]):
            message = f"The site has no node named {quoted(name)}."
            remedy = f"Its nodes are {', '.join(member.name for member in members)}."
            raise MeshMQError(Problem("node-not-found", message, remedy))
        if replica.log.membership_index > replica.commit_index:
            raise MeshMQError(_BUSY)
        if not all(map(roster.survives_without, named)):
            message = f"Without {quoted(name)} the site would have no working majority."
            remedy = "Nothing was changed. Start or add other nodes, or remove those that are down."
            raise MeshMQError(Problem("node-needed", message, remedy))
        return named

    async def _remove(self, nodes: list[str]) -> None:
        roster = self._core.roster

        def is_done() -> bool:
            listed = [node for node in nodes if roster.membership.find(node)]
            if not listed or roster.is_removed:
                return True
            self._gateway.wake()
            roster.remove(listed[0])
            return False

        if not await waiting.until(is_done, waiting.ANSWER_S_MAX):
            raise MeshMQError(outcome_unknown("The site did not confirm the removal in time"))

    async def commit(self, command: commands.Command) -> Result:
        # Settings that were worked out, and not decoded, have met no check of their ranges.
        if (fault := commands.fault_in(command)) is not None:
            raise invalid("setting", f"A setting is out of range. {fault}. Nothing was changed.")
        await waiting.room_in_log(self._gateway)
        self._gateway.wake()
        result: Result = await waiting.callback(partial(self._core.batcher.submit, command))
        if isinstance(result, Problem):
            raise MeshMQError(result)
        return result

    async def read(self, job: Job[Value]) -> Value:
        """Run a job that reads from disk. It must have been made from the present state."""
        future: asyncio.Future[Value | Problem] = asyncio.get_running_loop().create_future()
        self._gateway.wake()
        self._core.jobs.start(
            job, lambda value: None if future.done() else future.set_result(value)
        )
        try:
            result = await asyncio.wait_for(future, _READING_S_MAX)
        except TimeoutError:
            message = f"Reading took over {_READING_S_MAX:g} s. Nothing was changed."
            result = Problem("overloaded", message, "Ask for less, or try again later.")
        finally:
            job.close()
        if isinstance(result, Problem):
            raise MeshMQError(result)
        return result

    async def freshen(self) -> bool:
        """Catch up with the site if it can be done at once. Returns whether it was."""
        if self._core.leader is not None:
            with contextlib.suppress(TimeoutError, MeshMQError):
                async with asyncio.timeout(_FRESH_S_MAX):
                    await self.catch_up()
                    return True
        return False

    async def spread_to_sites(self, version: int) -> list[str]:
        """Wait briefly for other sites to hold this version of our interest. Returns the rest."""
        await self._spread()
        await waiting.until(lambda: not self._pending_sites(version, reachable=True), _SITES_S_MAX)
        return self._pending_sites(version)

    async def _spread(self) -> None:
        """Any node may promote a direct message, so all must know of a change first."""
        core = self._core
        self._gateway.wake()
        spread = asyncio.Event()
        core.spreading.wait(core.replica.applied_index, spread.set)
        await spread.wait()  # The core gives up on slow nodes within seconds.

    def find_tenant(self, name: str) -> Tenant:
        if name not in self._core.state.tenants:
            raise MeshMQError(problems.tenant_not_found(name))
        return self._core.state.tenants[name]

    def _pending_sites(self, version: int, *, reachable: bool = False) -> list[str]:
        names = self._core.atlas.routes.sites if reachable else self._core.known_sites()
        held = {name: site.holds_version for name, site in self._core.state.sites.items()}
        return [name for name in names if held.get(name, 0) < version]

    def _describe_node(self, member: Member) -> Document:
        core = self._core
        presence = core.roster.presence_of(member.id)
        return {
            "name": self._name_of(member),
            "id": member.id,
            "address": member.address,
            "clients": presence.clients if presence else None,
            "voter": member.voter,
            "leader": member.id == core.leader,
            "reachable": core.roster.is_reachable(member.id),
            "disk_full": presence.is_disk_full if presence else None,
        }

    def _name_of(self, member: Member) -> str:
        """A restored node is listed without its name until it has told the site."""
        return self._core.me.name if member.id == self._core.me.id else member.name


def _describe_tenant(tenant: Tenant) -> Document:
    return {
        "name": tenant.name,
        **asdict(tenant.settings),
        "bytes": tenant.queued_bytes + tenant.outbox_bytes,
        "queues": len(tenant.queues),
        "mqtt": {
            "sessions": len(tenant.mqtt.sessions),
            "connected": sum(bool(each.node) for each in tenant.mqtt.sessions.values()),
            "retained_messages": tenant.mqtt.retained.count,
            "retained_bytes": tenant.mqtt.retained.bytes,
            "counters": asdict(tenant.mqtt.counters),
        },
    }

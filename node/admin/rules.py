"""Management of topic templates, receivers, rules and declared events. It raises MeshMQError.

To bind a queue to a receiver is to save a rule that has the `queue` in place of subscriptions.
"""

import asyncio
from weakref import WeakValueDictionary

from msgspec.structs import asdict, replace

from meshmq.errors import MeshMQError
from meshmq.units import format_time
from node.admin import documents, reach, rule_checks, rule_secrets
from node.admin.paging import WHOLE, Page
from node.admin.service import Document, Management
from node.broker.rules import commands, problems
from node.broker.rules.parts import SHAPES, Kind, Part, Rule
from node.broker.state import exported
from node.broker.tenant import Tenant
from node.gateway import Gateway, Login
from node.rules.plans import CLIENT_PREFIX, Plan
from node.security.login import ADMIN
from node.security.rights import denied

_FACTS = frozenset(
    "name tenant used_by source_queue depth state node counters problem pending_sites".split()  # noqa: SIM905
)


def adopted(new: Part, old: Part | None, login: Login) -> Part:
    """Fill in what a request may leave to the site: hidden secrets, and a rule's owner."""
    new = rule_secrets.restore(new, old)
    if not isinstance(new, Rule):
        return new
    rule = replace(new, owner=new.owner or (old.owner if isinstance(old, Rule) else None))
    if rule.owner == ADMIN and rule != old and not login.is_operator:
        if new.owner is not None:
            raise MeshMQError(denied(f"make a rule run as {ADMIN}", "role"))
        rule = replace(rule, owner=None)
    return replace(rule, owner=rule.owner or (ADMIN if login.is_operator else login.account))


class RuleManagement:
    def __init__(self, management: Management, gateway: Gateway) -> None:
        self._management = management
        self._gateway = gateway
        self._core = gateway.core
        self._writing: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()

    async def parts(self, tenant: str, kind: Kind, page: Page = WHOLE) -> Document:
        await self._management.catch_up()
        names = self._management.find_tenant(tenant).rulebook.parts[kind]
        key = f"{kind.replace('-', '_')}s"
        return page.cut(key, names, lambda name: self.describe(tenant, kind, name))

    async def part(self, tenant: str, kind: Kind, name: str) -> Document:
        rule_checks.check_name(kind, name)
        await self._management.catch_up()
        return self.describe(tenant, kind, name)

    async def put(
        self, login: Login, kind: Kind, name: str, settings: Document, *, replace: bool
    ) -> Document:
        """Take settings as JSON has them. Without `replace`, it must exist, and keeps the rest."""
        rule_checks.check_name(kind, name)
        given = {key: value for key, value in settings.items() if key not in _FACTS}

        async def plan() -> commands.PutPart:
            put = self._command(login, kind, name, given, is_whole=replace)
            put.part = reach.settled(self._gateway, login, put.part, put.based_on)
            return put

        await self._management.catch_up()
        async with self._writing.setdefault((login.tenant, kind, name), asyncio.Lock()):
            command = await self._management.commit_planned(plan)
        return await self._once_spread(login, name, command.part)

    def _command(
        self, login: Login, kind: Kind, name: str, given: Document, *, is_whole: bool
    ) -> commands.PutPart:
        """It is worked out from the present part, and void if another node changes that first."""
        if not is_whole:
            before = rule_secrets.hide(rule_secrets.plain(self.find(login.tenant, kind, name)))
            given = {key: value for key, value in before.items() if key != "owner"} | given
        rule_checks.check(name, part := documents.convert(given, SHAPES[kind]))
        tenant = self._management.find_tenant(login.tenant)
        old = tenant.rulebook.parts[kind].get(name)
        # A rule whose owner has been deleted can still be changed, if only to disable it.
        owner = part.owner if isinstance(part, Rule) else None
        if owner and owner not in (ADMIN, getattr(old, "owner", None), *tenant.users):
            raise MeshMQError(problems.missing("user", owner))
        return commands.PutPart(login.tenant, name, adopted(part, old, login), old)

    async def _once_spread(self, login: Login, name: str, part: Part) -> Document:
        """Answers once every node that is up works by the change."""
        state = self._core.state
        queue = isinstance(part, Rule) and state.find_queue(login.tenant, part.queue_name(name))
        version = state.interest_version if queue and exported(queue) else 0
        pending = await self._management.spread_to_sites(version)
        document = self.describe(login.tenant, part.KIND, name)
        return document | {"pending_sites": pending} if isinstance(part, Rule) else document

    async def delete(self, tenant: str, kind: Kind, name: str) -> Document:
        rule_checks.check_name(kind, name)
        deleted = await self._management.commit(commands.DeletePart(tenant, kind, name))
        await self._management.spread_to_nodes()
        return {"name": name, "deleted_messages": deleted} if kind == "rule" else {"name": name}

    def find(self, tenant: str, kind: Kind, name: str) -> Part:
        """It has its secrets, so it must reach no answer as it is."""
        part = self._management.find_tenant(tenant).rulebook.parts[kind].get(name)
        if part is None:
            raise MeshMQError(problems.not_found(kind, name))
        return part

    def describe(self, tenant: str, kind: Kind, name: str) -> Document:
        part, holder = self.find(tenant, kind, name), self._management.find_tenant(tenant)
        document = {"name": name, "tenant": tenant} | rule_secrets.hide(rule_secrets.plain(part))
        if kind == "rule":
            return document | self._status(holder, name)
        if kind == "event":
            return document
        return document | {"used_by": holder.rulebook.users_of(kind, name)}

    def _status(self, tenant: Tenant, name: str) -> Document:
        plan, progress = Plan.of(tenant, name), tenant.rulebook.progress[name]
        queue, counters = tenant.queues.get(plan.queue), asdict(progress)
        problem, time_ms, is_held_up = map(counters.pop, ("problem", "problem_ms", "is_held_up"))
        workers = (
            self._core.replica.log.membership.find(each.node)
            for each in (queue.consumers if queue else ())
            if each.epoch and each.client_id == CLIENT_PREFIX + name
        )
        node = next((each.name for each in workers if each), None)
        depth = queue.backlog.count if queue else 0
        state = "waiting" if node is None else "retrying" if is_held_up and depth else "running"
        if not plan.rule.enabled:
            state = "disabled"
        elif (lacking := plan.lacking_right(self._gateway)) is not None:
            state, problem, time_ms = "not-authorized", lacking, self._core.state.now_ms
        return {
            "state": state,
            "node": node,
            "source_queue": plan.queue,
            "depth": depth,
            "counters": counters,
            "problem": {"message": problem, "time": format_time(time_ms)} if problem else None,
        }

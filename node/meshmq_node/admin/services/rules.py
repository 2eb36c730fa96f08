"""Management of topic templates, receivers, rules and declared events. Methods raise MeshMQError.

These four kinds of object are together called parts. A queue is bound to a receiver by saving a
rule that has a `queue` instead of subscriptions.
"""

import asyncio
from weakref import WeakValueDictionary

from msgspec.structs import asdict, replace

from meshmq.errors import MeshMQError, Problem
from meshmq.units import format_time
from meshmq_node.admin.services import private_receivers, request_bodies, rule_checks, rule_secrets
from meshmq_node.admin.services.management import Document, Management
from meshmq_node.admin.services.paging import WHOLE_LIST, Page
from meshmq_node.gateway.gateway import Gateway, Login
from meshmq_node.rules.plans import CLIENT_PREFIX, Plan
from meshmq_node.statemachine.access.rights import denied
from meshmq_node.statemachine.access.users import ADMIN
from meshmq_node.statemachine.rules import commands, problems
from meshmq_node.statemachine.rules.parts import SHAPES, Kind, Part, Rule
from meshmq_node.statemachine.state import exported
from meshmq_node.statemachine.tenant import Tenant

_FACTS = frozenset(
    "name tenant used_by source_queue depth state node counters problem pending_sites".split()  # noqa: SIM905
)
_RUNS_AS_ADMIN = Problem(
    "not-authorized",
    f"The rule is set to run as {ADMIN}, so only the operator may change what it does. "
    "Nothing was changed.",
    "Name another owner, who has the rights that it needs.",
)


def with_secrets_and_owner(new: Part, old: Part | None, login: Login) -> Part:
    """Fill in what a request may leave to the site: hidden secrets, and a rule's owner."""
    new = rule_secrets.restore(new, old)
    return _with_owner(new, old, login) if isinstance(new, Rule) else new


def with_checked_owner(new: Rule, tenant: Tenant, name: str, login: Login) -> Rule:
    """Set a rule's owner. An existing rule keeps its owner unless the request names another."""
    old = tenant.rule_table.rules.get(name)
    # A rule whose owner has been deleted can still be changed, if only to disable it.
    if new.owner and new.owner not in (ADMIN, old and old.owner, *tenant.users):
        raise MeshMQError(problems.missing("user", new.owner))
    if old and old.owner == ADMIN and new.owner in (None, ADMIN):
        if not (login.is_operator or _does_the_same(new, old)):
            raise MeshMQError(_RUNS_AS_ADMIN)
        return replace(new, owner=ADMIN)
    return _with_owner(new, old, login)


def _does_the_same(new: Rule, old: Part | None) -> bool:
    """Compare with the old rule both whole and with its secrets hidden, as a draft has them."""
    if not isinstance(old, Rule):
        return False
    before, after = (
        rule_secrets.plain(replace(each, description="", local=False, enabled=True, owner=None))
        for each in (old, new)
    )
    return after in (before, rule_secrets.hide(before))


def _with_owner(new: Rule, old: Part | None, login: Login) -> Rule:
    rule = replace(new, owner=new.owner or (old.owner if isinstance(old, Rule) else None))
    is_unchanged = isinstance(old, Rule) and old.owner == ADMIN and _does_the_same(rule, old)
    if rule.owner == ADMIN and not (login.is_operator or is_unchanged):
        if new.owner is not None:
            raise MeshMQError(denied(f"make a rule run as {ADMIN}", "role"))
        rule = replace(rule, owner=None)
    return replace(rule, owner=rule.owner or (ADMIN if login.is_operator else login.account))


_ISOLATED = "The site was restored, and calls no receiver until `meshmq site resume`."


class RuleManagement:
    def __init__(self, management: Management, gateway: Gateway) -> None:
        self._management = management
        self._gateway = gateway
        self._status = management.status
        self._writing: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()

    async def parts(self, tenant: str, kind: Kind, page: Page = WHOLE_LIST) -> Document:
        await self._management.catch_up()
        names = self._management.find_tenant(tenant).rule_table.parts[kind]
        key = f"{kind.replace('-', '_')}s"
        return page.render(key, names, lambda name: self.describe(tenant, kind, name))

    async def part(self, tenant: str, kind: Kind, name: str) -> Document:
        rule_checks.check_name(kind, name)
        await self._management.catch_up()
        return self.describe(tenant, kind, name)

    async def put(
        self, login: Login, kind: Kind, name: str, settings: Document, *, replace: bool
    ) -> Document:
        """Save a part from JSON.

        Without `replace`, the part must exist, and keeps its other settings.
        """
        rule_checks.check_name(kind, name)
        given = {key: value for key, value in settings.items() if key not in _FACTS}

        async def plan() -> commands.PutPart:
            put = self._command(login, kind, name, given, is_whole=replace)
            put.part = private_receivers.with_allow_private(
                self._gateway, login, put.part, put.based_on
            )
            return put

        await self._management.catch_up()
        async with self._writing.setdefault((login.tenant, kind, name), asyncio.Lock()):
            command = await self._management.commit_planned(plan)
        return await self._describe_once_propagated(login, name, command.part)

    def _command(
        self, login: Login, kind: Kind, name: str, given: Document, *, is_whole: bool
    ) -> commands.PutPart:
        """Build the command from the present part. It is refused if that part changes first."""
        if not is_whole:
            before = rule_secrets.hide(rule_secrets.plain(self.find(login.tenant, kind, name)))
            given = {key: value for key, value in before.items() if key != "owner"} | given
        rule_checks.check(name, part := request_bodies.convert(given, SHAPES[kind]))
        tenant = self._management.find_tenant(login.tenant)
        old = tenant.rule_table.parts[kind].get(name)
        part = rule_secrets.restore(part, old)
        if isinstance(part, Rule):
            part = with_checked_owner(part, tenant, name, login)
        return commands.PutPart(login.tenant, name, part, old)

    async def _describe_once_propagated(self, login: Login, name: str, part: Part) -> Document:
        """Describe the part, once every node that is up has applied the change."""
        state = self._status.state
        queue = isinstance(part, Rule) and state.find_queue(login.tenant, part.queue_name(name))
        version = state.interest_version if queue and exported(queue) else 0
        pending = await self._management.wait_for_sites(version)
        document = self.describe(login.tenant, part.KIND, name)
        return document | {"pending_sites": pending} if isinstance(part, Rule) else document

    async def delete(self, tenant: str, kind: Kind, name: str) -> Document:
        rule_checks.check_name(kind, name)
        deleted = await self._management.commit(commands.DeletePart(tenant, kind, name))
        await self._management.wait_for_nodes()
        return {"name": name, "deleted_messages": deleted} if kind == "rule" else {"name": name}

    def tenant_of(self, login: Login) -> Tenant:
        return self._management.find_tenant(login.tenant)

    def find(self, tenant: str, kind: Kind, name: str) -> Part:
        """Return the part with its secrets, which must be hidden before it goes into a response."""
        part = self._management.find_tenant(tenant).rule_table.parts[kind].get(name)
        if part is None:
            raise MeshMQError(problems.not_found(kind, name))
        return part

    def describe(self, tenant: str, kind: Kind, name: str) -> Document:
        part, holder = self.find(tenant, kind, name), self._management.find_tenant(tenant)
        document = {"name": name, "tenant": tenant} | rule_secrets.hide(rule_secrets.plain(part))
        if kind == "rule":
            return document | self._rule_status(holder, name)
        if kind == "event":
            return document
        document["used_by"] = rules = holder.rule_table.users_of(kind, name)
        return document | _receiver_status(holder, name, rules) if kind == "receiver" else document

    def _rule_status(self, tenant: Tenant, name: str) -> Document:
        plan, progress = Plan.of(tenant, name), tenant.rule_table.progress[name]
        queue, counters = tenant.queues.get(plan.queue), asdict(progress)
        problem, time_ms, is_held_up = map(counters.pop, ("problem", "problem_ms", "is_held_up"))
        receiver = counters.pop("receiver")
        workers = (
            self._status.membership.find(each.node)
            for each in (queue.consumers if queue else ())
            if each.epoch and each.client_id == CLIENT_PREFIX + name
        )
        node = next((each.name for each in workers if each), None)
        depth = queue.backlog.count if queue else 0
        # The message that the rule was stuck on has left the queue.
        if is_held_up and not (depth or receiver):
            problem = ""
        state = "waiting" if node is None else "retrying" if is_held_up and depth else "running"
        if not plan.rule.enabled:
            state = "disabled"
        elif (lacking := plan.missing_right(self._gateway)) is not None:
            state, problem, time_ms = "not-authorized", lacking, self._status.state.now_ms
        elif self._status.state.is_isolated and plan.makes_requests:
            state, problem, time_ms = "waiting", _ISOLATED, self._status.state.now_ms
        return {
            "state": state,
            "node": node,
            "source_queue": plan.queue,
            "depth": depth,
            "counters": counters,
            "problem": _problem(problem, time_ms),
        }


def _receiver_status(tenant: Tenant, name: str, rules: list[str]) -> Document:
    """Return a receiver's health, as the rules that use it have reported it."""
    rule_table = tenant.rule_table
    failing = [
        each for each in map(rule_table.progress.__getitem__, rules) if each.receiver == name
    ]
    latest = max(failing, key=lambda each: each.problem_ms, default=None)
    queues = map(tenant.queues.get, {rule_table.rules[each].queue_name(each) for each in rules})
    return {
        "state": "failing" if failing else "ok" if rules else "unused",
        "depth": sum(queue.backlog.count for queue in queues if queue),
        "problem": latest and _problem(latest.problem, latest.problem_ms),
    }


def _problem(message: str, time_ms: int) -> Document | None:
    return {"message": message, "time": format_time(time_ms)} if message else None

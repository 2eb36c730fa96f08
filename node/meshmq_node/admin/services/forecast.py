"""Where a message on a topic would go if it were published on this node now, and why."""

from typing import Any

import msgspec

from meshmq.topics import EXCHANGE_PREFIX, QUEUE_PREFIX, share_of
from meshmq_mesh.fan_out_set import FanOutSets, listeners
from meshmq_mesh.router import Router
from meshmq_mesh.topology import SiteRoute
from meshmq_node.admin.services import exchange_steps
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.federation.tracing import conditions
from meshmq_node.federation.tracing.conditions import QUEUES_MAX, Condition, TopicEvaluator
from meshmq_node.federation.tracing.tracer import SiteTrace
from meshmq_node.statemachine import problems
from meshmq_node.statemachine.exchanges.table import INTEREST_PREFIX, Step
from meshmq_node.statemachine.queues.kinds import QueueKind, kind_of
from meshmq_node.statemachine.route import Route
from meshmq_node.statemachine.sites.retirement import NOT_ACCEPTING
from meshmq_node.statemachine.tenant import Tenant

Row = dict[str, Any]

_NO_RELAY = "Every path leads through a site that the topic may not be exported to"
_WHY_NOT = {
    "exception": "An exception of the queue matches the topic.",
    "export-list": "This site's export list keeps the topic from that site.",
    "import-list": "That site's import list keeps the topic out.",
    "noexport": "The subscription is #noexport, so it draws nothing from other sites.",
    "not-mesh": "The exchange here does not have `mesh`, so its messages stay at this site.",
    "no-route": "There is no route to it now.",
    "no-relay": _NO_RELAY + ".",
    "nearer-member": "The shared subscription has a nearer member.",
    "other-member": "The group gets this topic at another site.",
    "queue-full": "The queue is full.",
    "queue-paused": "Publishing to the queue is paused.",
}
_WOULD_WAIT = " The site cannot be reached now, so the message would wait in the outbox."
_CONDITIONS_UNKNOWN = " That site has not said whether a selector or a filter applies."


def remote_queues(tenant: Tenant, topic: str) -> list[tuple[str, str]]:
    """Return the site and name of each matching queue at another site.

    Only those sites know the queues' selectors and filters, so they must be asked before
    `forecast`.
    """
    matches = [] if topic.startswith(QUEUE_PREFIX) else sorted(tenant.matches(topic))
    sites = tenant.route(topic).sites
    return [(site, queue) for site, queue in matches[:QUEUES_MAX] if site in sites]


def forecast(
    status: NodeStatus, router: Router, tenant: Tenant, topic: str, remote: dict[str, SiteTrace]
) -> dict[str, Any]:
    route, steps = tenant.route(topic), tenant.exchanges.follow(topic, None)
    queues = _with_bound(status, topic, _queues(status, tenant, topic, route, steps), steps)
    is_for_queues_only = topic.startswith(EXCHANGE_PREFIX)
    subscribers = [] if is_for_queues_only else _subscribers(status, router, tenant, topic)
    listed = queues[:QUEUES_MAX]
    names = [row["queue"] for row in listed if row["site"] == status.me.site]
    known = {site: findings.conditions for site, findings in remote.items()}
    known[status.me.site] = dict(conditions.of_queues(tenant, names))
    judge, is_by_name = TopicEvaluator(topic), topic.startswith(QUEUE_PREFIX)
    for row in listed:
        # No selector applies to a message that is sent by name.
        if row["barrier"] is None and not (is_by_name and route.sites) and "exchange" not in row:
            _apply_conditions(row, known.get(row["site"], {}).get(row["queue"]), judge, is_by_name)
    here = {row["queue"]: row for row in listed if row["site"] == status.me.site}
    refusal = _refusal(tenant, route, here, is_by_name)
    if status.state.retirement is not None:
        refusal = str(NOT_ACCEPTING).replace(problems.NOWHERE, "It would be refused.")
    for name, row in here.items():
        problem = tenant.refusal(Route((tenant.queues[name],)), [1])
        if problem and problem.code in _WHY_NOT and row["barrier"] is None:
            _mark_blocked(row, problem.code, _WHY_NOT[problem.code])
    return {
        "topic": topic,
        "exchanges": exchange_steps.describe(steps),
        "queues": listed,
        "subscribers": subscribers[:QUEUES_MAX],
        "truncated": max(len(queues), len(subscribers)) > QUEUES_MAX,
        "refusal": refusal,
    }


def _queues(
    status: NodeStatus, tenant: Tenant, topic: str, route: Route, steps: list[Step]
) -> list[Row]:
    if topic.startswith(QUEUE_PREFIX):
        why = "The topic names it."
        if route.sites:
            home, remote = route.sites[0], tenant.queues[topic.removeprefix(QUEUE_PREFIX)]
            why = f"The topic names a remote queue for it.{_delay(status, home, topic)}"
            return [_row(status, home, topic, None, why, queue=remote.name_at_home, conditions=[])]
        return [
            _row(status, "", topic, None, why, queue=each.name, conditions=[])
            for each in route.queues
        ]
    rows = []
    passed_over = {site: route.flags[at].passed_over for at, site in enumerate(route.sites)}
    passed_over[""] = tuple(each.name for each in route.passed_over)
    for (site, queue), (subscriptions, exceptions) in sorted(tenant.matches(topic).items()):
        barrier = "exception" if exceptions else tenant.barrier(site, topic)
        if site and steps and not steps[0].exchange.settings.mesh:
            barrier = "not-mesh"
        if not barrier and (site not in passed_over or queue in passed_over[site]):
            barrier = "other-member"
        why = f"It subscribes to {', '.join(subscriptions)}.{_delay(status, site, topic)}"
        facts = {"queue": queue, "subscriptions": subscriptions + exceptions, "conditions": []}
        if queue.startswith(INTEREST_PREFIX):
            facts["exchange"] = queue.removeprefix(INTEREST_PREFIX)
            why = f"It has a binding that may match.{_delay(status, site, topic)}"
        rows.append(_row(status, site, topic, barrier, why, **facts))
    return rows


def _with_bound(status: NodeStatus, topic: str, rows: list[Row], steps: list[Step]) -> list[Row]:
    """Add the queues that bindings lead to. A queue's exceptions do not apply to its bindings."""
    bound = exchange_steps.bound_queues(steps)
    here = {row["queue"]: row for row in rows if row["site"] == status.me.site}
    for name, (is_sure, why) in sorted(bound.items()):
        if name not in here or here[name]["barrier"] is not None:
            here[name] = _row(status, "", topic, None, why, queue=name, conditions=[])
            here[name]["delivered"] = is_sure or None
    return [*here.values(), *(row for row in rows if row["site"] != status.me.site)]


def _delay(status: NodeStatus, site: str, topic: str) -> str:
    """Return a sentence on why the message would wait in the outbox, or "" if it would not."""
    routes = status.routes
    if site and not (site in routes.sites and routes.is_led(site)):
        return _WOULD_WAIT
    if site and _route_to(status, site, topic) is None:
        return f" {_NO_RELAY}, so the message would wait in the outbox."
    return ""


def _apply_conditions(
    row: Row, known: list[Condition] | None, judge: TopicEvaluator, is_by_name: bool
) -> None:
    """Update a matching queue's row with what its selector and its rules' filters would do."""
    if known is None:
        row.update(delivered=None, why=row["why"] + _CONDITIONS_UNKNOWN)
        return
    applying = [each for each in known if each.rule or not is_by_name]
    row["conditions"] = msgspec.to_builtins(applying)
    for each in applying:
        verdict, kind = judge.evaluate(each), each.kind.replace("-", " ")
        subject = f"The {kind} of rule {each.rule}" if each.rule else "Its selector"
        # A rule that drains an ordinary queue sees a message only once the queue has it.
        is_decisive = each.rule is None or kind_of(row["queue"]) is QueueKind.RULE
        if verdict is False and is_decisive:
            _mark_blocked(row, each.kind, f"{subject} turns this topic down: {each.expression}.")
            return
        outcome = {True: "takes this topic", False: "drops this topic", None: "must match"}[verdict]
        row["why"] += f" {subject} {outcome}: {each.expression}."
        if verdict is None and is_decisive:
            row["delivered"] = None


def _refusal(tenant: Tenant, route: Route, rows: dict[str, Row], is_by_name: bool) -> str | None:
    """Return why a publish would be refused, or None if it would be accepted.

    A full or paused queue refuses only the messages that its selector and its bindings match.
    """
    verdicts = {name: row["delivered"] for name, row in rows.items()}
    sure, possible = [], []
    for queue in route.queues:
        is_selective = queue.settings.selector and not is_by_name
        is_in_doubt = is_selective or route.needs_headers
        if (verdict := verdicts.get(queue.name) if is_in_doubt else True) is not False:
            possible.append(queue)
        if verdict:
            sure.append(queue)
    doubt = (
        "its headers lead it there" if route.needs_headers else "the queue's selector matches it"
    )
    for queues, ending in (sure, "."), (possible, f" if {doubt}."):
        if problem := tenant.refusal(route._replace(queues=tuple(queues)), [1]):
            return str(problem).replace(problems.NOWHERE, f"It would be refused{ending}")
    return None


def _subscribers(status: NodeStatus, router: Router, tenant: Tenant, topic: str) -> list[Row]:
    facts, rows = (router.link_state, router.policy, tenant.name, topic), []
    fan_out = FanOutSets(router.link_state, router.policy, tenant.name).look_up(topic)
    nearest = {pick for choice in fan_out.choices for pick in choice}
    for site, node, subscription, _, barrier in sorted(listeners(*facts)):
        why = f"It subscribes to {subscription}."
        if share := share_of(subscription):
            why += " One of the nearest members gets each message."
            barrier = barrier or (None if (site, node, share) in nearest else "nearer-member")
        name = router.link_state.adverts[node].name
        rows.append(
            _row(status, site, topic, barrier, why, node=name, subscriptions=[subscription])
        )
    return rows


def _route_to(status: NodeStatus, site: str, topic: str) -> SiteRoute | None:
    routes = status.routes
    return routes.towards(site, routes.origin_of(topic, status.state.remote_sites.policy))


def _row(
    status: NodeStatus, site: str, topic: str, barrier: str | None, why: str, **facts: object
) -> Row:
    route = _route_to(status, site, topic)
    is_here = site in ("", status.me.site)
    return {
        "site": site or status.me.site,
        "subscriptions": [],
        **facts,
        "path": [] if is_here else list(route.path) if route else None,
        "delivered": barrier is None,
        "barrier": barrier,
        "why": _WHY_NOT[barrier] if barrier else why,
    }


def _mark_blocked(row: Row, barrier: str, why: str) -> None:
    row.update(delivered=False, barrier=barrier, why=why)

"""Where a message on a topic would go if it were published on this node now, and why."""

from typing import Any

from mesh.audience import audience_of, listeners
from meshmq.topics import QUEUE_PREFIX, share_of
from node.broker import problems
from node.broker.tenant import Tenant
from node.core import Core

_LISTED_MAX = 1000

_WHY_NOT = {
    "exception": "An exception of the queue matches the topic.",
    "export-list": "This site's export list keeps the topic from that site.",
    "import-list": "That site's import list keeps the topic out.",
    "noexport": "The subscription is #noexport, so it draws nothing from other sites.",
    "no-route": "There is no route to it now.",
    "nearer-member": "The shared subscription has a nearer member.",
}


def forecast(core: Core, tenant: Tenant, topic: str) -> dict[str, Any]:
    queues, subscribers = _queues(core, tenant, topic), _subscribers(core, tenant, topic)
    refusal = tenant.refusal(tenant.routes[topic.encode()], [1])
    return {
        "topic": topic,
        "queues": queues[:_LISTED_MAX],
        "subscribers": subscribers[:_LISTED_MAX],
        "truncated": max(len(queues), len(subscribers)) > _LISTED_MAX,
        "refusal": refusal and str(refusal).replace(problems.NOWHERE, "It would be refused."),
    }


def _queues(core: Core, tenant: Tenant, topic: str) -> list[dict[str, Any]]:
    if topic.startswith(QUEUE_PREFIX):
        queues = tenant.routes[topic.encode()].queues
        return [_row(core, "", None, "The topic names it.", queue=each.name) for each in queues]
    rows = []
    for (site, queue), (subscriptions, exceptions) in sorted(tenant.matches(topic).items()):
        barrier = "exception" if exceptions else tenant.barrier(site, topic)
        why = f"It subscribes to {', '.join(subscriptions)}."
        if site and site not in core.atlas.routes.sites:
            why += " The site cannot be reached now, so the message would wait in the outbox."
        matched = subscriptions + exceptions
        rows.append(_row(core, site, barrier, why, queue=queue, subscriptions=matched))
    return rows


def _subscribers(core: Core, tenant: Tenant, topic: str) -> list[dict[str, Any]]:
    facts, rows = (core.atlas, core.router.policy, tenant.name, topic), []
    nearest = {pick for choice in audience_of(*facts).choices for pick in choice}
    for site, node, subscription, _, barrier in sorted(listeners(*facts)):
        why = f"It subscribes to {subscription}."
        if share := share_of(subscription):
            why += " One of the nearest members gets each message."
            barrier = barrier or (None if (site, node, share) in nearest else "nearer-member")
        name = core.atlas.adverts[node].name
        rows.append(_row(core, site, barrier, why, node=name, subscriptions=[subscription]))
    return rows


def _row(core: Core, site: str, barrier: str | None, why: str, **facts: object) -> dict[str, Any]:
    route = core.atlas.routes.sites.get(site)
    is_here = site in ("", core.me.site)
    return {
        "site": site or core.me.site,
        "subscriptions": [],
        **facts,
        "path": [] if is_here else list(route.path) if route else None,
        "delivered": barrier is None,
        "barrier": barrier,
        "why": _WHY_NOT[barrier] if barrier else why,
    }

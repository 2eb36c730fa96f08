"""The fan-out set of a topic: the sites, nodes and shared groups that get its direct messages."""

from collections.abc import Iterator
from typing import NamedTuple

from meshmq.topics import INBOX_PREFIX, NO_EXPORT_PREFIX, QUEUE_PREFIX, share_of
from meshmq_mesh.frames import Origin, Pick
from meshmq_mesh.link_state import LinkStateDatabase
from meshmq_mesh.policy import Policy


class FanOutSet(NamedTuple):
    sites: tuple[str, ...] = ()  # Other sites.
    nodes: tuple[str, ...] = ()  # Other nodes of this site.
    choices: tuple[tuple[Pick, ...], ...] = ()  # One member of each group gets the message.
    origin: Origin | None = None  # Set if the export lists may bar some sites from relaying.


_NOBODY = FanOutSet()


class Listener(NamedTuple):
    """A subscription, on some node, that matches a topic."""

    site: str
    node: str
    subscription: str
    hops: int
    barrier: str | None  # Why a message from this node would not reach it.


def listeners(
    link_state: LinkStateDatabase, policy: Policy, tenant: str, topic: str
) -> Iterator[Listener]:
    """Yield the matching subscriptions of this node and of every reachable one."""
    routes, own = link_state.routes, link_state.own
    if topic.startswith(QUEUE_PREFIX):
        return
    barriers: dict[str, str | None] = {}
    for node, subscription in link_state.interest.match(tenant, topic):
        if node != own.node and node not in routes.reachable:
            continue
        site = link_state.adverts[node].site
        if site == own.site:
            is_near = node == own.node or node in routes.nodes
            yield Listener(site, node, subscription, 0, None if is_near else "no-route")
            continue
        if site not in barriers:
            barriers[site] = _barrier(link_state, policy, topic, site)
        barrier = "noexport" if subscription.startswith(NO_EXPORT_PREFIX) else barriers[site]
        hops = routes.sites[site].hops if site in routes.sites else 0
        yield Listener(site, node, subscription, hops, barrier)


def _barrier(link_state: LinkStateDatabase, policy: Policy, topic: str, site: str) -> str | None:
    if not policy.may_export(topic, site):
        return "export-list"
    if not link_state.routes.imports_of(site).allows(topic):
        return "import-list"
    if site not in link_state.routes.sites:
        return "no-route"
    if policy.limits_exports:
        origin = link_state.routes.origin_of(topic, policy)
        return None if link_state.routes.towards(site, origin) else "no-relay"
    return None


def fan_out_set_of(
    link_state: LinkStateDatabase, policy: Policy, tenant: str, topic: str
) -> FanOutSet:
    own = link_state.own
    if topic.startswith(INBOX_PREFIX):
        # A reply address names its site and its node, so it waits for no subscription to spread.
        site, node, *_ = [*topic.removeprefix(INBOX_PREFIX).split("/"), ""]
        return _NOBODY if node == own.node else FanOutSet(choices=(((site, node, ""),),))
    sites, nodes = set(), set()
    groups: dict[str, set[tuple[int, Pick]]] = {}
    for site, node, subscription, hops, barrier in listeners(link_state, policy, tenant, topic):
        if barrier is not None:
            continue
        if share := share_of(subscription):
            groups.setdefault(share, set()).add((hops, (site, node, share)))
        elif site != own.site:
            sites.add(site)
        elif node != own.node:
            nodes.add(node)
    choices = []
    for share in sorted(groups):
        members = sorted(groups[share])
        choices.append(tuple(pick for hops, pick in members if hops == members[0][0]))
    if not (sites or nodes or choices):
        return _NOBODY
    origin = link_state.routes.origin_of(topic, policy) if policy.limits_exports else None
    return FanOutSet(tuple(sorted(sites)), tuple(sorted(nodes)), tuple(choices), origin)

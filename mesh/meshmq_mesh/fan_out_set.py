"""The fan-out set of a topic: the sites, nodes and shared groups that get its direct messages."""

from collections.abc import Iterator
from typing import Final, NamedTuple

from meshmq.automaton import Match, TopicAutomaton
from meshmq.envelope_bytes import any_addressed, by_topic
from meshmq.topics import (
    ADDRESSED_PREFIXES,
    INBOX_PREFIX,
    NO_EXPORT_PREFIX,
    SubscriptionTree,
    share_of,
)
from meshmq_mesh.frames import Origin, Pick
from meshmq_mesh.link_state import LinkStateDatabase
from meshmq_mesh.policy import Policy


class FanOutSet(NamedTuple):
    sites: tuple[str, ...] = ()  # Other sites.
    nodes: tuple[str, ...] = ()  # Other nodes of this site.
    choices: tuple[tuple[Pick, ...], ...] = ()  # One member of each group gets the message.
    origin: Origin | None = None  # Set if the export lists may bar some sites from relaying.

    def may_overlap(self, other: "FanOutSet") -> bool:
        """Whether some subscriber could get the messages of both sets."""
        if self.choices or other.choices:
            return True
        return any(site in other.sites for site in self.sites) or any(
            node in other.nodes for node in self.nodes
        )


NOBODY: Final = FanOutSet()

_SUBSCRIPTION_SIZE: Final = 16  # What an audience holds for each, counted in references.


class Listener(NamedTuple):
    """A subscription, on some node, that matches a topic."""

    site: str
    node: str
    subscription: str
    hops: int
    barrier: str | None  # Why a message from this node would not reach it.


class _Audience:
    """The subscriptions that have certain patterns, and the fan-out sets of their topics."""

    def __init__(self, subscribed: list[tuple[str, str]], limited_sites: list[str]) -> None:
        self.subscribed = subscribed
        # The sites for which an export or import list decides, topic by topic.
        self.limited_sites = limited_sites
        self.by_verdicts: dict[object, FanOutSet] = {}


class FanOutSets:
    """Finds the fan-out sets of one tenant's topics, until the mesh or the policy changes."""

    def __init__(self, link_state: LinkStateDatabase, policy: Policy, tenant: str) -> None:
        self._link_state = link_state
        self._policy = policy
        self._tenant = tenant
        self._needs_routing = link_state.interest.needs_routing(tenant, link_state.own.node)
        tree = link_state.interest.trees.get(tenant) or SubscriptionTree()
        self._audiences = TopicAutomaton(tree, self._find_audience)

    def runs(self, envelopes: list[bytes]) -> list[tuple[FanOutSet, int, int]]:
        """Return the runs of messages that have one fan-out set, or nothing if all are empty."""
        is_wanted = self._needs_routing or any_addressed(envelopes)
        return by_topic(envelopes, self.look_up) if is_wanted else []

    def look_up(self, topic: str) -> FanOutSet:
        link_state, policy = self._link_state, self._policy
        if topic.startswith(INBOX_PREFIX):
            # A reply address names its site and its node, so no subscription need spread.
            site, node, *_ = [*topic.removeprefix(INBOX_PREFIX).split("/"), ""]
            is_here = node == link_state.own.node
            return NOBODY if is_here else FanOutSet(choices=(((site, node, ""),),))
        if topic.startswith(ADDRESSED_PREFIXES):
            return NOBODY
        audience = self._audiences.look_up(topic)
        verdicts: object = None
        if audience.limited_sites:
            barriers = [
                _barrier(link_state, policy, topic, each) for each in audience.limited_sites
            ]
            verdicts = _origin(link_state, policy, topic), *barriers
        if (found := audience.by_verdicts.get(verdicts)) is None:
            found = audience.by_verdicts[verdicts] = self._build(topic, audience)
            self._audiences.size += _SUBSCRIPTION_SIZE * (1 + len(audience.subscribed))
        return found

    def _find_audience(self, match: Match) -> _Audience:
        link_state = self._link_state
        routes, own = link_state.routes, link_state.own
        subscribed = link_state.interest.subscribed(self._tenant, match.patterns)
        sites = {
            link_state.adverts[node].site for node, _ in subscribed if node in routes.reachable
        }
        limited = [
            site
            for site in sorted(sites - {own.site})
            if self._policy.limits_exports or not routes.imports_of(site).allows_all
        ]
        return _Audience(subscribed, limited)

    def _build(self, topic: str, audience: _Audience) -> FanOutSet:
        link_state, policy, own = self._link_state, self._policy, self._link_state.own
        sites, nodes = set(), set()
        groups: dict[str, set[tuple[tuple[bool, int], Pick]]] = {}
        for each in _listeners(link_state, policy, topic, audience.subscribed):
            site, node, subscription, hops, barrier = each
            if barrier is not None:
                continue
            if share := share_of(subscription):
                # A member behind a silent link may be down, so any other comes first.
                rank = link_state.routes.is_quiet(node), hops
                groups.setdefault(share, set()).add((rank, (site, node, share)))
            elif site != own.site:
                sites.add(site)
            elif node != own.node:
                nodes.add(node)
        choices = []
        for share in sorted(groups):
            members = sorted(groups[share])
            choices.append(tuple(pick for rank, pick in members if rank == members[0][0]))
        if not (sites or nodes or choices):
            return NOBODY
        # Frames that stay within the site are not relayed, so no list concerns them.
        origin = _origin(link_state, policy, topic) if audience.limited_sites else None
        return FanOutSet(tuple(sorted(sites)), tuple(sorted(nodes)), tuple(choices), origin)


def _origin(link_state: LinkStateDatabase, policy: Policy, topic: str) -> Origin | None:
    return link_state.routes.origin_of(topic, policy) if policy.limits_exports else None


def listeners(
    link_state: LinkStateDatabase, policy: Policy, tenant: str, topic: str
) -> Iterator[Listener]:
    """Yield the matching subscriptions of this node and of every reachable one."""
    if not topic.startswith(ADDRESSED_PREFIXES):
        yield from _listeners(link_state, policy, topic, link_state.interest.match(tenant, topic))


def _listeners(
    link_state: LinkStateDatabase, policy: Policy, topic: str, subscribed: list[tuple[str, str]]
) -> Iterator[Listener]:
    routes, own = link_state.routes, link_state.own
    barriers: dict[str, str | None] = {}
    for node, subscription in subscribed:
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

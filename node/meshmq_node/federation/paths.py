"""Chooses the path of an outbox's messages, so that none enters a site that it is barred from."""

from msgspec.structs import replace

from meshmq.errors import quoted
from meshmq_mesh.frames import Origin
from meshmq_mesh.policy import Policy
from meshmq_mesh.topology import Routes, SiteRoute
from meshmq_node.cluster.message_reader import MessageReader
from meshmq_node.federation.outbox_reader import oldest_topic
from meshmq_node.statemachine.sites.remote_sites import Outbox


class PathChoice:
    """An outbox's frames in flight share one path, as the destination takes them only in order."""

    def __init__(self, site: str) -> None:
        # The origin for those frames; None before the first message.
        self.origin: Origin | None = None
        self._site = site
        self._route: SiteRoute | None = None
        self._policy: Policy | None = None

    def reset(self) -> None:
        """Call when no frame is in flight."""
        self.origin = self._route = None

    def is_outdated(self, policy: Policy, routes: Routes) -> bool:
        return self.origin is not None and (
            policy is not self._policy or routes.towards(self._site, self.origin) != self._route
        )

    def admit(self, topic: str, policy: Policy, routes: Routes) -> bool:
        """Whether a message may be sent now. If so, the path stays one that its topic may take."""
        if not policy.may_export(topic, self._site):
            return False  # The message is about to be withheld.
        origin = routes.origin_of(topic, policy)
        if self.origin is not None:
            origin = _narrower(self.origin, origin)
        route = routes.towards(self._site, origin)
        if route is None or self._route not in (None, route):
            return False
        self.origin, self._route, self._policy = origin, route, policy
        return True


def _narrower(one: Origin, other: Origin) -> Origin:
    if one.relays is None or other.relays is None or one.relays == other.relays:
        return other if one.relays is None else one
    return replace(one, relays=tuple(sorted({*one.relays} & {*other.relays})))


def why_held_up(
    site: str, outbox: Outbox, policy: Policy, routes: Routes, reader: MessageReader
) -> str | None:
    """Explain an outbox that waits although its site can be reached, without naming the topic."""
    if not (outbox.backlog.count and policy.limits_exports and site in routes.sites):
        return None
    topic = oldest_topic(outbox, reader)
    if not policy.may_export(topic, site):
        return (
            "The export list now keeps in the outbox's oldest message, and later ones wait until "
            "it is dead-lettered. During an upgrade, that takes until every node has been upgraded."
        )
    if routes.towards(site, routes.origin_of(topic, policy)) is not None:
        return None
    barred = [each for each in routes.sites[site].path if not policy.may_export(topic, each)]
    return (
        f"The export list keeps the outbox's oldest message out of site "
        f"{', '.join(map(quoted, barred))}, so it may not be relayed there, and no other path "
        f"leads to {quoted(site)}. Later messages wait behind it."
    )

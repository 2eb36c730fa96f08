"""Decides which of a queue's messages may go to another site, and through which relays."""

from meshmq.envelope import StampedRun
from meshmq.envelope_bytes import by_topic
from meshmq_mesh.frames import Origin
from meshmq_mesh.policy import Policy
from meshmq_mesh.topology import Routes
from meshmq_node.statemachine.sites.remote_sites import RemoteSite


class Screen:
    """This site's export lists and the other's import list, as they were when a session began."""

    def __init__(self, policy: Policy, site: RemoteSite, routes: Routes) -> None:
        self.is_open = not policy.limits_exports and site.imports.allows_all
        self._policy = policy
        self._site = site.name
        self._imports, self._import_items = site.imports, site.import_items
        self._routes = routes
        self._pathless: set[Origin] = set()  # Those of the messages that were passed over.

    def is_current(self, policy: Policy, site: RemoteSite) -> bool:
        if policy is self._policy and site.imports is self._imports:
            return True
        old = self._policy
        is_same = site.import_items == self._import_items and (
            (policy.export, policy.export_to, policy.relays)
            == (old.export, old.export_to, old.relays)
        )
        if is_same:
            self._policy, self._imports = policy, site.imports
        return is_same

    def follow(self, routes: Routes) -> bool:
        """Take the present routes. Returns whether messages that had no path may now have one."""
        if routes is self._routes:
            return False
        self._routes = routes
        if not any(routes.towards(self._site, each) for each in self._pathless):
            return False
        self._pathless.clear()
        return True

    def passes(self, topic: str) -> bool:
        if not (self._policy.may_export(topic, self._site) and self._imports.allows(topic)):
            return False
        origin = self._routes.origin_of(topic, self._policy)
        if self._routes.towards(self._site, origin) is None:
            self._pathless.add(origin)
            return False
        return True

    def by_origin(self, runs: list[StampedRun]) -> list[tuple[Origin | None, list[StampedRun]]]:
        """Cut a delivery wherever the relays that its messages may pass through change."""
        if not self._policy.limits_exports:
            return [(None, runs)]
        pieces: list[tuple[Origin | None, list[StampedRun]]] = []
        for stamp, envelopes in runs:
            for origin, start, end in by_topic(envelopes, self._origin_of):
                if not pieces or pieces[-1][0] != origin:
                    pieces.append((origin, []))
                pieces[-1][1].append((stamp.skip(start), envelopes[start:end]))
        return pieces

    def _origin_of(self, topic: str) -> Origin | None:
        origin = self._routes.origin_of(topic, self._policy)
        return None if origin is self._routes.origin else origin

"""A site's policy: which topics may leave or enter it, and which sites may relay them."""

from collections.abc import Iterable
from functools import cached_property
from typing import Annotated

from msgspec import Meta, Struct, field

from meshmq_mesh.topic_list import TopicList

Patterns = Annotated[tuple[str, ...], Meta(max_length=1000)]


class Policy(Struct, frozen=True, forbid_unknown_fields=True, dict=True):
    """A site's rules for its dealings with others. They hold for all its tenants."""

    export: Patterns | None = None
    # By site, a list that replaces `export` for that site.
    export_to: Annotated[dict[str, Patterns | None], Meta(max_length=1000)] = {}
    imports: Patterns | None = field(default=None, name="import")
    relays: Patterns | None = None  # The only sites that may carry traffic to or from this one.
    compress: bool = False
    outbox_max_bytes: Annotated[int, Meta(ge=1, le=2**62)] | None = 5_000_000_000
    outbox_max_messages: Annotated[int, Meta(ge=1, le=2**62)] | None = None
    local: bool = False  # If true, the policy is left out of exported definitions.

    @cached_property
    def _lists(self) -> tuple[TopicList, dict[str, TopicList], TopicList]:
        by_site = {site: TopicList(patterns) for site, patterns in self.export_to.items()}
        return TopicList(self.export), by_site, TopicList(self.imports)

    def may_export(self, topic: str, site: str) -> bool:
        export, by_site, _ = self._lists
        return by_site.get(site, export).allows(topic)

    @cached_property
    def limits_exports(self) -> bool:
        return self.export is not None or any(each is not None for each in self.export_to.values())

    def export_list(self, site: str) -> tuple[str, ...] | None:
        return self.export_to.get(site, self.export)

    def relays_for(self, topic: str, own: str, sites: Iterable[str]) -> tuple[str, ...] | None:
        """The sites that a message may pass through, or None for any. `sites` are those known.

        A site that is not known yet is left out too, unless the topic may go everywhere.
        """
        if not self.limits_exports:
            return self.relays
        export, by_site, _ = self._lists
        allowed = {site: each.allows(topic) for site, each in by_site.items()}
        if (is_allowed := export.allows(topic)) and all(allowed.values()):
            return self.relays
        candidates = {own, *sites} if self.relays is None else set(self.relays)
        return tuple(sorted(s for s in candidates if s == own or allowed.get(s, is_allowed)))

    def may_import(self, topic: str) -> bool:
        return self._lists[2].allows(topic)


# For a node that has not yet read its site's rules.
CLOSED = Policy(export=(), imports=(), relays=())

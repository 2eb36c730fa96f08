"""Generations: how a site that was promoted by force, recovered or restored shuts out the old one.

Each generation is a new incarnation of the site. Its record spreads to peers and across links, and
a node of an earlier generation that hears of it is fenced: it stops, and keeps its files.

These structures are both stored and sent to sites of other versions, so they can gain no field.
"""

from typing import Annotated

from msgspec import Meta, Struct

from meshmq.wire import Name, Number

ANCESTORS_MAX = 64
TERMS_MAX = 64
SITES_MAX = 1000


class Fork(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """The part of the previous generation's log that a new one began with."""

    committed: Number  # Entries up to here were known to be committed.
    last: Number  # The old site may have replaced entries between the two.
    # The first index of each term among those entries, and the term.
    terms: Annotated[tuple[tuple[Number, Number], ...], Meta(max_length=TERMS_MAX)] = ()

    def includes(self, term: int, index: int) -> bool:
        """Whether the new generation has this committed entry of the old one, and all before it."""
        if index <= self.committed:
            return True
        terms = [each for first, each in self.terms if first <= index]
        return index <= self.last and terms[-1:] == [term]


class Generation(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    # The site's first incarnation, then its latest ones, and last this generation's own.
    incarnations: Annotated[tuple[Name, ...], Meta(min_length=1, max_length=ANCESTORS_MAX + 1)]
    number: Number = 1  # For people. Two generations that began from one may have the same.
    started_ms: Number = 0
    fork: Fork = Fork(0, 0)
    term: Number = 0  # The Raft term in which it began.
    # The standby nodes that were promoted. They keep their data, if the fork includes all of it.
    heirs: Annotated[tuple[Name, ...], Meta(max_length=16)] = ()

    @property
    def incarnation(self) -> str:
        return self.incarnations[-1]

    def successor(
        self, incarnation: str, now_ms: int, fork: Fork, term: int, heirs: tuple[str, ...] = ()
    ) -> "Generation":
        first, *later = *self.incarnations, incarnation
        started_ms = max(now_ms, self.started_ms + 1)
        incarnations = first, *later[-ANCESTORS_MAX:]
        return Generation(incarnations, self.number + 1, started_ms, fork, term, heirs)

    def supersedes(self, other: "Generation") -> bool:
        """Whether this is a later generation of the same site.

        Of two that began from the same one, as when two survivors were recovered, the one that
        began last wins.
        """
        if self.incarnation in other.incarnations:
            return False
        is_related = self.incarnations[0] == other.incarnations[0]
        return other.incarnation in self.incarnations or (
            is_related and self.started_ms > other.started_ms
        )


def news_in(heard: dict[str, Generation], known: dict[str, Generation]) -> dict[str, Generation]:
    """Return the generations, by site, that began later than the known ones, as far as they fit.

    The state machine applies entries with this too, so its answers must never change.
    """
    news: dict[str, Generation] = {}
    for site, generation in heard.items():
        if site in known:
            is_news = generation.started_ms > known[site].started_ms
        else:
            is_news = len(known) + len(news) < SITES_MAX
        if is_news:
            news[site] = generation
    return news

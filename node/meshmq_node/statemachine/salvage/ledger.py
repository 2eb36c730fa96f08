"""What the site knows that it already has of its earlier generations' messages.

Wherever a bound makes the ledger forget something, a message may be repeated, and is never lost.
"""

from typing import TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from meshmq.wire import Outcome
from meshmq_node.statemachine.queues.ranges import Range
from meshmq_node.statemachine.salvage.commands import (
    FromClient,
    FromSite,
    LogPoint,
    OldStreamConfirmed,
    Source,
)

Key = TypeVar("Key")
Value = TypeVar("Value")

Sender = tuple[str, bytes]  # A tenant, and a client, a site's stream or a node's boot.
Stream = tuple[str, str, str]  # A site, a tenant, and the incarnation that numbered the messages.

_INCARNATIONS_MAX = 128
_TERMS_MAX = 256
_BOOTS_MAX = 1024
_SENDERS_MAX = 50_000
_RANGES_MAX = 64  # As many as the batches that a node may have in flight.


class EndedIncarnation(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    forked_ms: int = 0  # The time of the last of its entries that this site inherited.
    # By tenant and rule: the sequence in its queue below which this site inherited its inputs.
    rule_inputs: dict[str, dict[str, int]] = {}
    confirmed: dict[str, dict[str, int]] = {}  # By site and tenant: see OldStreamConfirmed.
    # Its committed log has been salvaged up to this position. Whatever else a node's log has before
    # there was replaced, and so was never accepted.
    settled: int = 0
    reached: dict[int, int] = {}  # By term: how far past `settled` a log has been salvaged.
    is_whole: bool = False  # In sync mode, this site inherited all that it ever committed.
    forked_clock_ms: int = 0  # Like `forked_ms`, by the producers' clock, which never leaps.
    export_terms: dict[str, int | None] = {}  # By site: see OldStreamConfirmed.

    def numbered_as(self, site: str, last_term: int) -> bool:
        """Whether a log that ends in this term gave its messages the numbers that a site confirmed.

        A later leader may have replaced its uncommitted end, and used those numbers again.
        """
        term = self.export_terms.get(site)
        return term is not None and term <= last_term

    def has_salvaged(self, term: int) -> int:
        """Return the position before which no message of this term is owed."""
        return max(self.settled, self.reached.get(term, 0))


_UNKNOWN = EndedIncarnation()


class SalvageLedger(Struct, array_like=True, forbid_unknown_fields=True):
    """The values of its dictionaries never change, so a snapshot can share them."""

    ended: dict[str, EndedIncarnation] = field(default_factory=dict)
    # The numbers of messages that the site has stored, and that an old log may hold too.
    stored: dict[Sender, tuple[Range, ...]] = field(default_factory=dict)
    # Numbers that a stream of imports passed over, as an earlier generation had confirmed them.
    gaps: dict[Stream, tuple[Range, ...]] = field(default_factory=dict)
    # How many batches were applied of each boot that a fork or a promoted node has ended.
    heirs_boots: dict[tuple[str, int], int] = field(default_factory=dict)

    def capture(self) -> "SalvageLedger":
        return SalvageLedger(
            dict(self.ended), dict(self.stored), dict(self.gaps), dict(self.heirs_boots)
        )

    def of(self, incarnation: str) -> EndedIncarnation:
        return self.ended.get(incarnation, _UNKNOWN)

    def put(self, incarnation: str, ended: EndedIncarnation) -> None:
        _put_latest(self.ended, incarnation, ended, _INCARNATIONS_MAX)

    def has_reached(self, point: LogPoint | None) -> bool:
        return (
            point is None or self.of(point.incarnation).has_salvaged(point.term) >= point.position
        )

    def advance(self, point: LogPoint) -> None:
        ended = self.of(point.incarnation)
        settled = max(ended.settled, point.position if point.is_committed else 0)
        reached = {term: end for term, end in ended.reached.items() if end > settled}
        if point.position > max(settled, reached.get(point.term, 0)):
            _put_latest(reached, point.term, point.position, _TERMS_MAX)
        self.put(point.incarnation, replace(ended, settled=settled, reached=reached))

    def confirmed_end(self, site: str, tenant: str, stream: str) -> int:
        return self.of(stream).confirmed.get(site, {}).get(tenant, 0)

    def confirm(self, command: OldStreamConfirmed) -> None:
        if command.end > self.confirmed_end(command.site, command.tenant, command.stream):
            ended = self.of(command.stream)
            ends = ended.confirmed.get(command.site, {}) | {command.tenant: command.end}
            confirmed = ended.confirmed | {command.site: ends}
            terms = ended.export_terms | {command.site: command.term}
            self.put(command.stream, replace(ended, confirmed=confirmed, export_terms=terms))

    def record_resends(self, tenant: str, producer: bytes, outcomes: list[Outcome]) -> None:
        """Call for what a native client sent again, since an earlier generation may have it."""
        for each in outcomes:
            if each.problem is None:
                self.record_stored((tenant, producer), each.sequence, each.sequence + each.count)

    def record_stored(self, sender: Sender, start: int, end: int) -> None:
        ranges = _with(self.stored.get(sender, ()), start, end)
        _put_latest(self.stored, sender, tuple(ranges[-_RANGES_MAX:]), _SENDERS_MAX)

    def record_boot(self, node: str, boot: int, batches: int) -> None:
        _put_latest(self.heirs_boots, (node, boot), batches, _BOOTS_MAX)

    def record_gap(self, stream: Stream, start: int, end: int) -> None:
        ranges = _with(self.gaps.get(stream, ()), start, end)
        if len(ranges) > _RANGES_MAX:  # To forget a gap would lose its messages, so two are joined.
            ranges[:2] = [(ranges[0][0], ranges[1][1])]
        self.gaps[stream] = tuple(ranges)


def sender_of(tenant: str, source: Source) -> Sender:
    if isinstance(source, FromClient):
        return tenant, source.producer
    if isinstance(source, FromSite):
        return tenant, f"site {source.site} {source.stream}".encode()
    return tenant, f"node {source.node} {source.boot}".encode()


def _with(ranges: tuple[Range, ...], start: int, end: int) -> list[Range]:
    apart = []
    for low, high in ranges:
        if high < start or end < low:
            apart.append((low, high))
        else:
            start, end = min(start, low), max(end, high)
    return sorted([*apart, (start, end)])


def _put_latest(table: dict[Key, Value], key: Key, value: Value, count_max: int) -> None:
    table.pop(key, None)
    table[key] = value
    if len(table) > count_max:
        del table[next(iter(table))]

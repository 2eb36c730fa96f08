"""Forwarding flags: what a site tells another about a message, beyond what its topic implies."""

from array import array
from bisect import bisect_right
from typing import Annotated

from msgspec import Meta, Struct

from meshmq_node.statemachine.queues.kinds import kind_of
from meshmq_node.statemachine.queues.ranges import NO_END


class ForwardingFlags(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    passed_over: tuple[str, ...] = ()  # MQTT groups that get this message at some other site.
    # Only MQTT sessions asked for the message, so it does not become a dead letter if they have
    # gone.
    is_optional: bool = False
    is_retained: bool = False
    # The message was retained before the site wanted it, so no queue gets it.
    is_copy: bool = False


NO_FLAGS = ForwardingFlags()


class Addressed(ForwardingFlags, frozen=True):
    """Marks, in an outbox, messages that were sent to a remote queue.

    Version 1 reads no further field of the flags, so these two are stored and sent apart from them.
    """

    name: str = ""  # The remote queue.
    home_queue: str = ""


class Routing(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """The version of a destination's subscriptions by which messages were sent to it."""

    incarnation: Annotated[str, Meta(max_length=63)]
    version: int


def flags_for(wanted: list[tuple[str, str]], picks: dict[str, str]) -> dict[str, ForwardingFlags]:
    """Return the flags for each remote site that gets a message, given the matching queues.

    `wanted` holds (site, queue) pairs, and `picks` the one site at which each MQTT group gets the
    message. This site is named "".
    """
    queues: dict[str, list[str]] = {}
    for site, name in wanted:
        queues.setdefault(site, []).append(name)
    by_site = {}
    for site, names in queues.items():
        if site and (taking := [name for name in names if picks.get(name, site) == site]):
            passed_over = tuple(name for name in names if picks.get(name, site) != site)
            is_optional = all(kind_of(name).is_optional_destination for name in taking)
            by_site[site] = ForwardingFlags(passed_over, is_optional)
    return by_site


class OutboxFlagsSnapshot(Struct, array_like=True, forbid_unknown_fields=True):
    starts: bytes = b""
    kinds: bytes = b""
    notes: list[ForwardingFlags] = []
    copies_end: int = 0
    addressed: dict[
        int, tuple[str, str]
    ] = {}  # The names of each `Addressed`, by place in `notes`.


class OutboxFlags:
    """The flags of an outbox's messages, at twelve bytes for each place where they change."""

    def __init__(self, snapshot: OutboxFlagsSnapshot | None = None) -> None:
        snapshot = snapshot or OutboxFlagsSnapshot()
        self.copies_end = snapshot.copies_end  # The number after the last copy's.
        self._starts = array("Q", snapshot.starts)
        self._kinds = array("I", snapshot.kinds)
        self._distinct = list(snapshot.notes)
        for kind, (name, home_queue) in snapshot.addressed.items():
            self._distinct[kind] = Addressed(name=name, home_queue=home_queue)
        self._kind_of = {flags: kind for kind, flags in enumerate(self._distinct)}

    def capture(self) -> OutboxFlagsSnapshot:
        packed = self._starts.tobytes(), self._kinds.tobytes()
        notes, addressed = self._distinct[:], {}
        for kind, flags in enumerate(notes):
            if isinstance(flags, Addressed):
                notes[kind], addressed[kind] = NO_FLAGS, (flags.name, flags.home_queue)
        return OutboxFlagsSnapshot(*packed, notes, self.copies_end, addressed)

    def add(self, start: int, end: int, flags: ForwardingFlags) -> None:
        if flags.is_copy:
            self.copies_end = end
        if flags != (self._distinct[self._kinds[-1]] if self._kinds else NO_FLAGS):
            self._mark(start, flags)

    def at(self, number: int) -> tuple[ForwardingFlags, int]:
        """Return a message's flags, and the first number that may have other flags."""
        slot = bisect_right(self._starts, number)
        end = self._starts[slot] if slot < len(self._starts) else NO_END
        return self._distinct[self._kinds[slot - 1]] if slot else NO_FLAGS, end

    def trim(self, lowest: int) -> None:
        """Forget the flags before a number, once they are at least half of those kept."""
        slot = bisect_right(self._starts, lowest) - 1
        if slot > 0 and 2 * slot >= len(self._starts):
            starts, kinds, distinct = self._starts[slot:], self._kinds[slot:], self._distinct
            self._starts, self._kinds, self._distinct, self._kind_of = (
                array("Q"),
                array("I"),
                [],
                {},
            )
            for start, kind in zip(starts, kinds, strict=True):
                self._mark(start, distinct[kind])

    def _mark(self, start: int, flags: ForwardingFlags) -> None:
        if flags not in self._kind_of:
            self._kind_of[flags] = len(self._distinct)
            self._distinct.append(flags)
        self._starts.append(start)
        self._kinds.append(self._kind_of[flags])

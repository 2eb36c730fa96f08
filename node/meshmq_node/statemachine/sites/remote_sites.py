"""What this site knows of another: its durable interest, and the messages that pass between."""

from bisect import bisect_right
from operator import itemgetter

from msgspec import Struct

from meshmq_mesh.policy import Policy
from meshmq_mesh.topic_list import TopicList
from meshmq_node.statemachine.commands import Interest, SiteInterest
from meshmq_node.statemachine.mqtt import retained
from meshmq_node.statemachine.queues.backlog import Backlog, Place
from meshmq_node.statemachine.queues.kinds import QueueKind
from meshmq_node.statemachine.queues.ranges import NO_END
from meshmq_node.statemachine.sites import mqtt_groups
from meshmq_node.statemachine.sites.forwarding_flags import OutboxFlags, Routing
from meshmq_node.statemachine.sites.retirement import RETIRED, RETIRING

_HAS_IMPORT_LIST: Interest = "", "is-set", ">"  # An empty list is not the same as none.


class Review(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """Messages that the leader has yet to check against an export list that has changed."""

    index: int  # The entry that changed the list.
    start: int
    end: int


class Outbox:
    """A tenant's messages for another site. They are numbered without gaps, and leave in order.

    A message that the export list withholds leaves the backlog at once. Its number stays until the
    destination has committed a placeholder for it, so that the gap is not taken for a loss there.
    """

    def __init__(self, site: str, tenant: str) -> None:
        self.place: Place = tenant, QueueKind.OUTBOX.queue_name(site), 0
        self.backlog = Backlog()
        self.flags = OutboxFlags()
        # The first number that each incarnation of this site used. A restored site may have lost
        # numbers that the destination has seen, so its later messages form a separate stream.
        self.streams: list[tuple[str, int]] = []
        self.routings: list[tuple[int, Routing]] = []  # Each with the first number that it covers.
        self.withheld = 0  # Numbers from `lowest` on that have no message.
        self.review: Review | None = None
        # Messages before this number are on their way to the dead-letter queue.
        self.forgotten_end = 0
        self.held_until_ms = 0  # Nothing is sent before this time, since its messages are moving.

    @property
    def lowest(self) -> int:
        return self.backlog.end - self.backlog.count - self.withheld

    @property
    def is_empty(self) -> bool:
        return not (self.backlog.count or self.withheld)

    def start_review(self, index: int) -> None:
        backlog = self.backlog
        self.review = Review(index, backlog.lowest, backlog.end) if backlog.count else None

    @property
    def has_copies(self) -> bool:
        return self.flags.copies_end > self.lowest

    def open_stream(self, incarnation: str) -> None:
        if not self.streams or self.streams[-1][0] != incarnation:
            self.streams.append((incarnation, self.backlog.end))
            self._close_streams()

    def oldest_stream(self) -> tuple[str, int]:
        """Return the stream that holds the lowest number, and the end of that stream."""
        end = self.streams[1][1] if len(self.streams) > 1 else self.backlog.end
        return self.streams[0][0], end

    def record_routing(self, number: int, routing: Routing) -> None:
        if not self.routings or self.routings[-1][1] != routing:
            self.routings.append((number, routing))

    def routing_at(self, number: int) -> tuple[Routing | None, int]:
        """Return how a message was routed, and the first number that may have been otherwise."""
        slot = bisect_right(self.routings, number, key=itemgetter(0))
        end = self.routings[slot][0] if slot < len(self.routings) else NO_END
        return self.routings[slot - 1][1] if slot else None, end

    def releasable_end(self, stream: str, end: int) -> int:
        """Return how far the destination's acknowledgement of a stream lets messages be released.

        Only the oldest stream can be released from.
        """
        if self.is_empty:
            return 0
        oldest, stream_end = self.oldest_stream()
        return min(end, stream_end) if stream == oldest else 0

    def release(self, stream: str, end: int) -> int:
        """Remove the messages that the destination has committed. Returns their size."""
        return self._release(self.releasable_end(stream, end))

    def discard(self) -> int:
        """Remove all messages, and return their size.

        The numbering goes on, so a destination that does return can tell what it missed.
        """
        return self._release(self.backlog.end)

    def withhold(self, start: int, end: int) -> int:
        """Take out messages that are held. Returns their size."""
        self.withheld += end - start
        return self.backlog.release(start, end)

    def _release(self, end: int) -> int:
        if end <= (lowest := self.lowest):
            return 0
        held = list(self.backlog.held.within(lowest, end))
        self.withheld -= end - lowest - sum(stop - start for start, stop in held)
        size = sum(self.backlog.release(*span) for span in held)
        self._close_streams()
        return size

    def _close_streams(self) -> None:
        self.flags.trim(self.lowest)
        del self.routings[: max(bisect_right(self.routings, self.lowest, key=itemgetter(0)) - 1, 0)]
        while len(self.streams) > 1 and self.streams[1][1] <= self.lowest:
            del self.streams[0]


class RemoteSite:
    def __init__(self, name: str) -> None:
        self.name = name
        self.incarnation = ""
        # The site's durable subscriptions. They do not expire while the site is away.
        self.interest: dict[Interest, None] = {}
        self.interest_version = 0
        self.interest_index = 0  # The entry of our log in which its interest last changed.
        self.pieces: list[SiteInterest] = []
        self.holds_version = 0  # The version of our interest that the site has committed.
        self.outboxes: dict[str, Outbox] = {}  # By tenant.
        self.imported: dict[tuple[str, str], int] = {}  # The next number, by (tenant, stream).
        # By (tenant, stream): the end of the messages that we refused, which the site must keep as
        # dead letters.
        self.refused: dict[tuple[str, str], int] = {}
        self.terms: dict[str, int] = {}  # By stream: the highest of the leaders that have sent it.
        # By tenant: the patterns whose retained messages the site has yet to be sent, each with the
        # topic after which to go on.
        self.owed: dict[str, dict[str, str]] = {}
        self.missed = 0  # Messages that the site no longer holds, and that we lost in a restore.
        self.unselected = 0  # Messages from it that every matching queue's selector turned down.
        self.discarded = 0  # Numbers that have left its outboxes with no message forwarded.
        self.import_items: list[Interest] = []  # The part of its interest that is its import list.
        self.imports = TopicList(None)
        self.is_retiring = False  # Its interest says that it is retiring, or has retired.

    @property
    def is_known(self) -> bool:
        """False for a forgotten site, which keeps its numbers so none repeats if it returns."""
        return bool(self.incarnation) and not self.has_left

    @property
    def has_left(self) -> bool:
        """A retired site counts as forgotten, even while it can be reached."""
        return RETIRED in self.interest and not self.outbox_depth

    @property
    def outbox_depth(self) -> int:
        return sum(outbox.backlog.count for outbox in self.outboxes.values())

    @property
    def routing(self) -> Routing:
        return Routing(self.incarnation, self.interest_version)

    @property
    def awaits_copies(self) -> bool:
        return bool(self.owed) or any(outbox.has_copies for outbox in self.outboxes.values())

    def count_subscriptions(self, tenant: str | None) -> int:
        """Count its queues' subscriptions, in one tenant or all.

        Its import list, its interest in retained messages and its groups' marks are left out.
        """
        return sum(
            bool(owner) and tenant in (None, owner) and queue != retained.INTEREST
            for owner, queue, _ in self.interest
            if not queue.startswith(mqtt_groups.AWAY)
        )

    def read_import_list(self) -> None:
        own = [item for item in self.interest if not item[0]]
        self.import_items = [item for item in own if item not in (RETIRING, RETIRED)]
        patterns = tuple(item[2] for item in self.import_items if item != _HAS_IMPORT_LIST)
        self.imports = TopicList(patterns if self.import_items else None)
        self.is_retiring = own != self.import_items

    def receive(self, piece: SiteInterest, index: int) -> tuple[list[Interest], list[Interest]]:
        """Take a piece of interest. Returns what came into effect, and what went out."""
        if piece.piece == 0:
            self.pieces = []
        first = self.pieces[0] if self.pieces else piece
        if piece.piece != len(self.pieces) or _change_of(piece) != _change_of(first):
            return [], []
        self.pieces.append(piece)
        if len(self.pieces) < piece.pieces:
            return [], []
        pieces, self.pieces = self.pieces, []
        version = self.interest_version if piece.incarnation == self.incarnation else 0
        if piece.version <= version or piece.base not in (0, version):
            return [], []
        if piece.incarnation != self.incarnation:
            self.incarnation, self.holds_version = piece.incarnation, 0
        self.interest_version, self.interest_index = piece.version, index
        return self._swap_in(pieces)

    def _swap_in(self, pieces: list[SiteInterest]) -> tuple[list[Interest], list[Interest]]:
        named = dict.fromkeys(item for piece in pieces for item in piece.added)
        if pieces[0].base:
            gone = dict.fromkeys(item for piece in pieces for item in piece.removed)
            removed = [item for item in gone if item in self.interest]
        else:
            removed = [item for item in self.interest if item not in named]
        for item in removed:
            del self.interest[item]
        added = [item for item in named if item not in self.interest]
        self.interest.update(dict.fromkeys(added))
        if not all(tenant for tenant, _, _ in added + removed):
            self.read_import_list()
        return added, removed


def _change_of(piece: SiteInterest) -> tuple[str, int, int]:
    """What all the pieces of one change have in common."""
    return piece.incarnation, piece.base, piece.version


class RemoteSites:
    """The other sites, and this site's policy on what it exports to them and imports."""

    def __init__(self) -> None:
        self.policy = Policy()
        self.sites: dict[str, RemoteSite] = {}
        # None until the leader first reports it, which it never does at version 1. Until then, no
        # site is preferred for an MQTT group's members, and this one marks no group as away.
        self.out_of_reach: tuple[str, ...] | None = None

    def import_interest(self) -> list[Interest]:
        """Return our import list as interest, so that other sites do not send what it forbids."""
        if self.policy.imports is None:
            return []
        return [_HAS_IMPORT_LIST, *(("", "", each) for each in dict.fromkeys(self.policy.imports))]

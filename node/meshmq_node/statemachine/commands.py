"""What the log holds: batches of commands.

These are stored, so tags and the order of fields are fixed. New fields go last, with defaults,
and formats.py lists them. Commands are in the order of their tags. MQTT and rules have theirs in
mqtt/ and rules/.
"""

from msgspec import Struct

from meshmq.envelope import Stamp
from meshmq.errors import Problem
from meshmq.wire import MessageDisposition, QueueDeclaration
from meshmq_mesh.policy import Policy
from meshmq_node.statemachine.access.users import AuditEntry, Profile, User
from meshmq_node.statemachine.mqtt.commands import MqttCommand, Sender
from meshmq_node.statemachine.queues.delivery_attributes import DeliveryAttributes
from meshmq_node.statemachine.queues.lease import LeaseClaim
from meshmq_node.statemachine.queues.replay import ReplayPlan
from meshmq_node.statemachine.rules.commands import RuleCommand, Source
from meshmq_node.statemachine.semp_notes import Entry
from meshmq_node.statemachine.settings import (
    LinkSettings,
    QueueChanges,
    ReplayLogSettings,
    TenantSettings,
)
from meshmq_node.statemachine.sites.forwarding_flags import NO_FLAGS, ForwardingFlags, Routing

UNNUMBERED = -1  # In place of a batch's number: a leader appended it itself, and never resends it.

# tenant, queue, one of its subscriptions. With no tenant, it is part of the site's import list.
Interest = tuple[str, str, str]


class Base(Struct, array_like=True, forbid_unknown_fields=True):
    pass


class Barrier(Base, tag=0):
    """A node that has applied it has applied all that was answered before it.

    Like any entry it moves the time on, so it is also the tick that makes timers fire.
    """


class ProducerSequence(Struct, array_like=True, forbid_unknown_fields=True):
    """A native client's numbers, by which a resend is recognised."""

    producer: bytes
    sequence: int
    floor: int
    since_ms: int  # When the client first sent the first of these messages.


class IdempotencyKey(Struct, array_like=True, forbid_unknown_fields=True):
    """Digests by which the retry of a single message is recognised, whoever sends it."""

    key: bytes  # 16 bytes, which cover the tenant too.
    fingerprint: bytes  # 8 bytes.


class Publish(Base, tag=1):
    tenant: str
    user: str
    client_id: str
    envelopes: list[bytes]
    numbering: ProducerSequence | None = None
    mandatory: bool = False
    refusal: Problem | None = None  # The node's own, logged so that a resend gets it too.
    large: bool = False  # The one envelope goes on in the Part commands just before.
    once: IdempotencyKey | None = None
    sender: Sender | None = None
    source: Source | None = None
    is_direct: bool = False  # Its publisher gets no answer, so it is stored wherever it fits.

    @property
    def is_retained(self) -> bool:
        return self.sender is not None and self.sender.retain


class Part(Base, tag=2):
    data: bytes


class Bind(Base, tag=3):
    consumer: int
    tenant: str
    queue: str
    credit: int
    client_id: str
    selector: str = ""
    owner: bytes = b""  # It proves the client to a temporary queue.
    create: QueueDeclaration | None = None
    replay: ReplayPlan | None = None
    ticket: bytes = b""  # See tickets.py.
    is_metered: bool = False  # It gets only as many messages as it is granted.
    claim: LeaseClaim | None = None  # For a temporary queue.


class Unbind(Base, tag=4):
    consumer: int
    epoch: int = 0
    seen: list[tuple[int, int]] = []  # Of that epoch's messages, those that count as failed.
    is_final: bool = False  # The client meant to go, and its temporary queue goes too.
    is_interrupted: bool = False  # Its node ended it, and its client may be working on the rest.


class Settle(Base, tag=5):
    consumer: int
    epoch: int
    verdict: MessageDisposition
    ranges: list[tuple[int, int]]


class NodeLost(Base, tag=6):
    node: str
    boot: int


class PutQueue(Base, tag=7):
    tenant: str
    name: str
    changes: QueueChanges
    replace: bool  # Create it, or start from the defaults. Otherwise it must exist.


class DeleteQueue(Base, tag=8):
    tenant: str
    name: str


class PutTenant(Base, tag=9):
    name: str
    settings: TenantSettings
    only: list[str] | None = None  # The fields to change in one that exists. None replaces it.


class SiteInterest(Base, tag=10):
    """Another site's durable subscriptions: a change to a version, or (base 0) the whole set."""

    site: str
    incarnation: str
    base: int
    version: int
    added: list[Interest]
    removed: list[Interest]
    piece: int = 0  # A long list comes in pieces, and takes effect with the last.
    pieces: int = 1


class InterestHeld(Base, tag=11):
    """Another site has committed this version of our durable subscriptions."""

    site: str
    incarnation: str
    version: int


class Import(Base, tag=12):
    tenant: str
    site: str
    stream: str  # The incarnation that numbered these messages.
    number: int
    held: tuple[int, int]  # The stream's first number, and the lowest that the origin still holds.
    stamp: Stamp
    envelopes: list[bytes]
    large: bool = False
    note: ForwardingFlags = NO_FLAGS
    routing: Routing | None = None  # An origin at version 1 does not say.


class Release(Base, tag=13):
    """Another site has committed an outbox's messages, up to but not including `end`."""

    site: str
    tenant: str
    stream: str
    end: int


class PutPolicy(Base, tag=14):
    policy: Policy
    replaces: Policy | None = None  # It is void unless this is still the policy.


class PutLink(Base, tag=15):
    name: str
    settings: LinkSettings | None  # None removes it.
    keys: tuple[bytes, ...] | None = None  # Of its own secrets. None keeps what it has.


class ForgetSite(Base, tag=16):
    site: str
    keeps_messages: bool = False  # As dead letters. Version 1 discarded them.


class Matched(Base, tag=17):
    """A consumer's node has read these messages, and found that its selector matches them."""

    consumer: int
    ranges: list[tuple[int, int]]


class Purge(Base, tag=18):
    tenant: str
    queue: str


class Remove(Base, tag=19):
    tenant: str
    queue: str
    queue_id: int
    sequence: int


class Move(Base, tag=20):
    tenant: str
    queue: str
    queue_id: int
    target: str
    is_copy: bool
    messages: list[
        tuple[int, int, DeliveryAttributes]
    ]  # Ranges of sequences, with what their headers say.


class PutReplayLog(Base, tag=21):
    tenant: str
    settings: ReplayLogSettings | None  # None deletes it.


class TrimReplayLog(Base, tag=22):
    tenant: str
    before_ms: int | None  # None empties it.


class StartReplay(Base, tag=23):
    tenant: str
    queue: str
    plan: ReplayPlan


class Replayed(Base, tag=24):
    """The leader has read the replay log from `start` to `end`, and found these for the queue."""

    tenant: str
    queue: str
    queue_id: int
    replay: int  # Its first sequence in the queue, which tells it from any other.
    start: int
    end: int
    matches: list[tuple[int, int, DeliveryAttributes]]


class CancelReplay(Base, tag=25):
    tenant: str
    queue: str


class PutUser(Base, tag=26):
    tenant: str
    name: str
    user: User | None  # None deletes it.
    only: list[str] | None = None  # The fields to change in one that exists. None replaces it.
    keeps_password: bool = False  # The old one too.
    # The hashes from which the new ones were worked out. With others by now, it is refused.
    expected_password_hashes: tuple[str, ...] | None = None


class PutProfile(Base, tag=27):
    tenant: str
    name: str
    profile: Profile | None
    only: list[str] | None = None


class Audit(Base, tag=28):
    entries: list[AuditEntry]


class Apply(Base, tag=30):
    """Changes to definitions, of which all are made or none is."""

    changes: "list[Command]"
    discard_max: int  # The most messages that they may destroy.


class DeleteTenant(Base, tag=31):
    name: str
    discard_max: int | None = None


class Reclaim(Base, tag=32):
    """An outbox's messages before `end` become dead letters."""

    site: str
    tenant: str
    stream: str
    end: int
    is_forgotten: bool = False  # The other site. If not, it has refused them.


class RaiseVersion(Base, tag=33):
    version: int


class Precondition(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """HTTP's If-Match and If-None-Match, on one object. None stands for a header that is absent."""

    subject: tuple[str, str, str]  # A tenant, a kind such as "queue", and a name.
    if_match: tuple[str, ...] | None = None
    if_none_match: tuple[str, ...] | None = None


class Guard(Base, tag=34):
    """Conditions on the next command of the batch, which is void unless all of them hold."""

    term: int | None = None  # The entry is of this term.
    deadline_ms: int | None = None  # The log's time has not passed this.
    seen_index: int | None = None  # No later entry made an object that the command names.
    audit: AuditEntry | None = None  # It is recorded if the command changes anything.
    precondition: Precondition | None = None
    discard_max: int | None = None  # The command destroys no more messages than this.


class Withhold(Base, tag=38):
    """The leader has read an outbox up to `end`, and the export list keeps these in."""

    site: str
    tenant: str
    review: int  # Its index: see `Review`.
    end: int
    ranges: list[tuple[int, int]]


class Resume(Base, tag=39):
    """Ends the isolation of a restored site."""


class Grant(Base, tag=60):
    """A metered consumer may be handed this many messages in all, since it was bound."""

    consumer: int
    limit: int


class Retire(Base, tag=61):
    """Deletes a topic endpoint, unless it has a consumer."""

    tenant: str
    name: str


class Redeem(Base, tag=70):
    """Settles for a consumer that has a ticket, on whichever node it is."""

    tenant: str
    node: str
    consumer: int
    ticket: bytes
    sequence: int | None  # None: all that it holds.
    verdict: MessageDisposition


class Sifted(Base, tag=75):
    """The leader has read what a replay took out of its queue, from `start` to `end`."""

    tenant: str
    queue: str
    queue_id: int
    replay: int
    start: int
    end: int
    returning: list[tuple[int, int, int]]  # What it will bring back, and from where in the log.


class Noted(Base, tag=90):
    """Changes from SEMP, with its notes. At version 1, those before a refused one are made."""

    tenant: str
    revision: int  # Of the notes that it was worked out from.
    changes: "list[Command]"
    notes: list[Entry]


class Unreadable(Base, tag=127):
    """Never written. It stands for a command that cannot be decoded, and applying it raises."""

    reason: str


Command = (
    Barrier
    | Publish
    | Part
    | Bind
    | Unbind
    | Settle
    | NodeLost
    | PutQueue
    | DeleteQueue
    | PutTenant
    | SiteInterest
    | InterestHeld
    | Import
    | Release
    | PutPolicy
    | PutLink
    | ForgetSite
    | Matched
    | Purge
    | Remove
    | Move
    | PutReplayLog
    | TrimReplayLog
    | StartReplay
    | Replayed
    | CancelReplay
    | PutUser
    | PutProfile
    | Audit
    | Apply
    | DeleteTenant
    | Reclaim
    | RaiseVersion
    | Guard
    | Withhold
    | Resume
    | Grant
    | Retire
    | Redeem
    | Sifted
    | Noted
    | Unreadable
    | MqttCommand
    | RuleCommand
)


class Batch(Struct, array_like=True, forbid_unknown_fields=True):
    """What one node's clients sent in one turn. Only a node's next number is applied."""

    node: str
    boot: int
    number: int
    commands: list[Command]
    cost_ns: int = 0  # Its node's estimate, which only sets the pace: see cluster/costs.py.
    # What its node knew when the commands were submitted: see lateness.py.
    tenant_index: int | None = None  # Of the entry that had made the newest tenant.
    asked_ms: int | None = None  # The log's time.

"""The commands that the log holds, and the batch that carries them.

Commands are stored, so their tags and the order of their fields are fixed, and the audit log shows
their class names. New fields go last, with defaults, and formats.py lists them. The classes are in
the order of their tags. Those of declared queues, exchanges, MQTT, rules and salvage are in their
own folders.
"""

from msgspec import Struct

from meshmq.envelope import Stamp
from meshmq.errors import Problem
from meshmq.wire import MessageDisposition, QueueDeclaration
from meshmq_mesh.generations import Generation
from meshmq_mesh.policy import Policy
from meshmq_node.statemachine.access.users import AuditEntry, Profile, User
from meshmq_node.statemachine.declared.commands import DeclaredCommand
from meshmq_node.statemachine.exchanges.commands import ExchangeCommand
from meshmq_node.statemachine.mqtt.commands import MqttCommand, Sender
from meshmq_node.statemachine.queues.delivery_attributes import DeliveryAttributes
from meshmq_node.statemachine.queues.lease import LeaseClaim
from meshmq_node.statemachine.queues.replay import ReplayPlan
from meshmq_node.statemachine.rules.commands import RuleCommand, RuleInput
from meshmq_node.statemachine.salvage.commands import Salvage, SalvageCommand
from meshmq_node.statemachine.semp_notes import Entry
from meshmq_node.statemachine.settings import (
    LinkSettings,
    QueueChanges,
    ReplayLogSettings,
    TenantSettings,
)
from meshmq_node.statemachine.sites.forwarding_flags import NO_FLAGS, ForwardingFlags, Routing

UNNUMBERED = -1  # The number of a batch that a leader appended itself, and so never resends.

# A tenant, a queue, and one of the queue's subscriptions. An item with no tenant is part of the
# site's import list.
Interest = tuple[str, str, str]


class Base(Struct, array_like=True, forbid_unknown_fields=True):
    pass


class Barrier(Base, tag=0):
    """Changes nothing. A node that has applied it has applied all that was answered before it.

    Like any entry, a barrier advances the log's time, so it is also the tick that fires timers.
    """


class ProducerSequence(Struct, array_like=True, forbid_unknown_fields=True):
    """A native client's sequence numbers, by which a resend is recognised."""

    producer: bytes
    sequence: int
    floor: int
    since_ms: int  # When the client first sent the first of these messages.
    # Whether this is known to be their first sending. A node that has yet to catch up writes
    # version 1, and so cannot say.
    is_first: bool = False


class IdempotencyKey(Struct, array_like=True, forbid_unknown_fields=True):
    """Digests by which the retry of a single message is recognised, whoever sends it."""

    key: bytes  # 16 bytes, which cover the tenant too.
    fingerprint: bytes  # 8 bytes.


class Settlement(Struct, array_like=True, forbid_unknown_fields=True):
    queue: str  # For the refusal, since the consumer may be gone.
    settle: "Settle"


class Transaction(Struct, array_like=True, forbid_unknown_fields=True):
    """Makes a Publish all or nothing, together with the settling of other messages."""

    settlements: list[Settlement]
    mandatory: list[tuple[int, int]]  # Spans of the messages that some queue must take.
    # In a large transaction, how many bytes of each message were moved out of the command. They are
    # joined, and cut into the Part commands just before it, each of which has `part_bytes`.
    moved: list[int] = []
    part_bytes: int = 0


class Publish(Base, tag=1):
    tenant: str
    user: str
    client_id: str
    envelopes: list[bytes]
    numbering: ProducerSequence | None = None
    mandatory: bool = False
    # The node's own refusal, which is logged so that a resend gets the same answer.
    refusal: Problem | None = None
    large: bool = False  # The single envelope continues in the Part commands just before this one.
    once: IdempotencyKey | None = None
    sender: Sender | None = None
    source: RuleInput | None = None
    # The publisher gets no answer, so the message is stored wherever it fits.
    is_direct: bool = False
    transaction: Transaction | None = None
    # The messages replace the tenant's pending dead letters, from this sequence on.
    dead_letters: int | None = None

    @property
    def sequence_count(self) -> int:
        """A transaction that publishes nothing still takes one of its producer's sequences."""
        return len(self.envelopes) or 1

    @property
    def is_retained(self) -> bool:
        return self.sender is not None and self.sender.retain


class Part(Base, tag=2):
    """A piece of a large message or transaction, which the next command with messages completes."""

    data: bytes


class Bind(Base, tag=3):
    consumer: int
    tenant: str
    queue: str
    credit: int
    client_id: str
    selector: str = ""
    owner: bytes = b""  # Proves that the client owns a temporary or an exclusive queue.
    create: QueueDeclaration | None = None
    replay: ReplayPlan | None = None
    ticket: bytes = b""  # See apply/pull_tickets.py.
    is_metered: bool = False  # The consumer gets only as many messages as Grant allows.
    claim: LeaseClaim | None = None  # For a temporary queue.
    site: str = ""  # The other site for whose client the node binds.
    is_screened: bool = False  # The consumer gets only what Matched names, as with a selector.
    is_sole: bool = False  # No other consumer may be on the queue at the same time.
    priority: int = 0  # A consumer gets messages only while those above it have no room.


class Unbind(Base, tag=4):
    consumer: int
    epoch: int = 0
    seen: list[tuple[int, int]] = []  # The messages of that epoch that count as failed.
    is_final: bool = False  # The client meant to go, and its temporary queue goes too.
    # The node ended the consumer, whose client may still be working on the other messages.
    is_interrupted: bool = False
    # The consumer is at another site, and no longer takes itself for active: see `Queue.fences`.
    has_let_go: bool = False


class Settle(Base, tag=5):
    consumer: int
    epoch: int
    verdict: MessageDisposition
    ranges: list[tuple[int, int]]
    # After a rollback: no later message may pass those of the queue that back off.
    keeps_order: bool = False


class NodeLost(Base, tag=6):
    node: str
    boot: int


class PutQueue(Base, tag=7):
    tenant: str
    name: str
    changes: QueueChanges
    # If true, create the queue or start from the defaults. If false, the queue must exist.
    replace: bool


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
    queue: str = ""  # The messages were sent to a remote queue, and are for this queue alone.
    term: int = 0  # As in the `Export`.


class Release(Base, tag=13):
    """Another site has committed an outbox's messages, up to but not including `end`."""

    site: str
    tenant: str
    stream: str
    end: int


class PutPolicy(Base, tag=14):
    policy: Policy
    replaces: Policy | None = None  # The command is refused unless this is still the policy.


class PutLink(Base, tag=15):
    name: str
    settings: LinkSettings | None  # None removes it.
    # The keys of the link's own secrets. None keeps the present ones.
    keys: tuple[bytes, ...] | None = None


class ForgetSite(Base, tag=16):
    site: str
    # If true, its outboxes' messages become dead letters. Version 1 discarded them.
    keeps_messages: bool = False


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
    # Ranges of sequences, with what their headers say.
    messages: list[tuple[int, int, DeliveryAttributes]]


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
    replay: int  # The replay's first sequence in the queue, which tells it from any other replay.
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
    keeps_password: bool = False  # Keep the present password, and the old one too.
    # The hashes from which the new ones were worked out. If the user has others by now, the command
    # is refused.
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
    """Turns an outbox's messages before `end` into dead letters."""

    site: str
    tenant: str
    stream: str
    end: int
    # True if the other site was forgotten, and false if it refused the messages.
    is_forgotten: bool = False


class RaiseVersion(Base, tag=33):
    version: int


class Precondition(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """HTTP's If-Match and If-None-Match, on one object. None stands for a header that is absent."""

    subject: tuple[str, str, str]  # A tenant, a kind such as "queue", and a name.
    if_match: tuple[str, ...] | None = None
    if_none_match: tuple[str, ...] | None = None


class Guard(Base, tag=34):
    """Conditions on the next command of the batch, which is void unless all of them hold."""

    term: int | None = None  # The entry must be of this term.
    deadline_ms: int | None = None  # The log's time must not have passed this.
    # No later entry may have created an object that the command names.
    seen_index: int | None = None
    audit: AuditEntry | None = None  # Recorded if the command changes anything.
    precondition: Precondition | None = None
    discard_max: int | None = None  # The command may destroy no more messages than this.


class Withhold(Base, tag=38):
    """The leader has read an outbox up to `end`, and the export list forbids these ranges."""

    site: str
    tenant: str
    review: int  # The `index` of the outbox's `Review`.
    end: int
    ranges: list[tuple[int, int]]


class Resume(Base, tag=39):
    """Ends the isolation of a restored site."""


class OutOfReach(Base, tag=57):
    """The other sites that could not store a message now, as the leader sees the mesh."""

    sites: tuple[str, ...]


class BeginGeneration(Base, tag=130):
    """The first command of a standby that has taken over."""

    generation: Generation
    is_in_doubt: bool  # The standby was not in sync mode.


class RememberGeneration(Base, tag=131):
    """Another site has begun a generation, so its earlier ones are never spoken to again."""

    site: str
    generation: Generation


class Grant(Base, tag=60):
    """A metered consumer may be handed this many messages in all, since it was bound."""

    consumer: int
    limit: int


class Retire(Base, tag=61):
    """Deletes a topic endpoint, unless it has a consumer."""

    tenant: str
    name: str


class LiftFence(Base, tag=62):
    """The consumer at another site that had this epoch no longer takes itself for active."""

    tenant: str
    queue: str
    epoch: int


class Redeem(Base, tag=70):
    """Settles messages for a consumer that has a pull ticket, whichever node the consumer is on."""

    tenant: str
    node: str
    consumer: int
    ticket: bytes
    sequence: int | None  # None settles all that the consumer holds.
    verdict: MessageDisposition
    site: str = ""  # The other site at which the receipt was shown.


class ReplayScanned(Base, tag=75):
    """Says which of the messages that a replay took out of its queue will be replayed.

    The leader has read those from `start` to `end`. Any that is not `returning` is dead-lettered.
    """

    tenant: str
    queue: str
    queue_id: int
    replay: int
    start: int
    end: int
    # Ranges that the replay will bring back, each with its first sequence in the replay log.
    returning: list[tuple[int, int, int]]


class MoveBacklog(Base, tag=76):
    """One step of moving a whole backlog. With no messages, it only holds up an outbox."""

    tenant: str
    queue: str
    queue_id: int
    target: str
    messages: list[tuple[int, int, DeliveryAttributes]]
    is_last: bool


class SetRetiring(Base, tag=77):
    """Starts to take this site out of the mesh, or calls that off."""

    is_retiring: bool


class RetirementProgress(Base, tag=78):
    version: int  # That of the `Retirement`, which tells it from any other.
    incoming: dict[str, int]  # What these sites' outboxes now hold for this one.


class Noted(Base, tag=90):
    """Changes from SEMP, with the attributes that no setting holds: see semp_notes.py.

    At version 1, the changes before a refused one are still made.
    """

    tenant: str
    revision: int  # The revision of the notes from which the changes were worked out.
    changes: "list[Command]"
    notes: list[Entry]


class Unreadable(Base, tag=127):
    """Stands for a command that cannot be decoded. It is never written, and applying it raises."""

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
    | OutOfReach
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
    | BeginGeneration
    | RememberGeneration
    | Grant
    | Retire
    | LiftFence
    | Redeem
    | ReplayScanned
    | MoveBacklog
    | SetRetiring
    | RetirementProgress
    | Noted
    | Unreadable
    | MqttCommand
    | RuleCommand
    | SalvageCommand
    | DeclaredCommand
    | ExchangeCommand
)
WithMessages = Publish | Import | Salvage


class Batch(Struct, array_like=True, forbid_unknown_fields=True):
    """What one node's clients sent in one turn. Only a node's next number is applied."""

    node: str
    boot: int
    number: int
    commands: list[Command]
    cost_ns: int = 0  # The node's estimate, which only sets the pace: see cluster/costs.py.
    # What the node knew when the commands were submitted: see apply/late_commands.py.
    tenant_index: int | None = None  # The entry that had created the newest tenant.
    asked_ms: int | None = None  # The log's time.

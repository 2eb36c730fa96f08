"""The commands of rules. These are stored: see statemachine/commands.py."""

from msgspec import Struct

from meshmq_node.statemachine.rules.parts import Kind, Part

BINDING_OWNER = b"rule"  # No client can claim it, as no client's owner id has this length.

# What became of a message, as one byte.
SENT, EVENT_FILTERED, PAYLOAD_FILTERED = range(3)


class Claim(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """Names the consumer through which a rule's worker holds messages. A stale claim is refused."""

    rule: str
    consumer: int
    epoch: int


class RuleInput(Struct, array_like=True, forbid_unknown_fields=True):
    """The messages that a Publish was made from. Storing it acknowledges them."""

    claim: Claim
    start: int
    fates: bytes  # One for each sequence from `start`. Each SENT has the next envelope.


class Base(Struct, array_like=True, forbid_unknown_fields=True):
    pass


class PutPart(Base, tag=80):
    tenant: str
    name: str
    part: Part
    based_on: Part | None = None  # The command is refused unless this is still the present part.


class DeletePart(Base, tag=81):
    tenant: str
    kind: Kind
    name: str


class Report(Base, tag=82):
    """What a worker has done, apart from republishing."""

    claim: Claim
    finished: list[tuple[int, bytes]] = []  # A first sequence, and fates from there on.
    dead: list[tuple[int, str]] = []  # A sequence, and the reason.
    released: list[int] = []
    requests: int = 0
    failed_requests: int = 0
    problem: str = ""
    is_held_up: bool = False  # True if that problem is holding the rule up.
    receiver: str = ""  # The receiver that failed, if the problem is its outage.
    recovered: list[str] = []  # Receivers that have answered, and have no failure left to retry.


class Sighted(Base, tag=83):
    """Topic statistics: how often a node's clients used each topic since its last report."""

    tenant: str
    counts: list[tuple[bytes, int]]


RuleCommand = PutPart | DeletePart | Report | Sighted

"""Topic templates, receivers, rules and declared events. The API decodes straight into these.

They are stored as maps, with every default. A new field is stored once formats.py lists it.
"""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from meshmq.templates.levels import Level
from meshmq_node.statemachine.queues.kinds import QueueKind
from meshmq_node.statemachine.settings import Duration

PARTS_MAX = 1000  # Of each kind, in a tenant.
BUNDLE_SIZE_MAX = 1000
# These statuses say that the same request will never succeed. Others, such as 401, 403 and 404,
# often come from a fault in the receiver's set-up, which would turn every event into a dead letter.
DEAD_LETTER_STATUSES = 400, 410, 413, 414, 415, 422, 431

Kind = Literal["topic-template", "receiver", "rule", "event"]
Status = Annotated[int, Meta(ge=300, le=599)]


class _Strict(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class _Part(_Strict, frozen=True, tag_field="kind"):
    KIND: ClassVar[Kind]

    description: Annotated[str, Meta(max_length=2000)] = ""
    local: bool = False  # If true, an export of definitions leaves the part out.


class TopicTemplate(_Part, frozen=True, tag="topic-template"):
    KIND = "topic-template"

    levels: tuple[Level, ...] = ()


class Basic(_Strict, frozen=True, tag="basic"):
    username: str
    password: str


class Bearer(_Strict, frozen=True, tag="bearer"):
    token: str


class OAuth(_Strict, frozen=True, tag="oauth"):
    """The client-credentials grant."""

    token_url: str
    client_id: str
    client_secret: str
    scope: str | None = None
    audience: str | None = None
    credentials_in: Literal["header", "body"] = "header"


class Receiver(_Part, frozen=True, tag="receiver"):
    KIND = "receiver"

    url: str = ""
    method: Literal["POST", "PUT"] = "POST"
    headers: dict[str, str] = {}
    secret_headers: dict[str, str] = {}
    auth: Basic | Bearer | OAuth | None = None
    signing_secret: str | None = None
    ca: str | None = None  # PEM. It takes the place of the system's authorities.
    timeout_ms: Annotated[int, Meta(ge=1, le=600_000)] = 30_000
    retry_delay_ms: Duration = 500  # Doubles with each failure.
    retry_delay_max_ms: Duration = 60_000
    max_attempts: Annotated[int, Meta(ge=1, le=2**31)] | None = None
    dead_letter_statuses: tuple[Status, ...] = DEAD_LETTER_STATUSES
    # Whether the URL may be on loopback or a private network, which only the operator can grant. In
    # a request, None lets the role of whoever gave the URL decide. Version 1 did not record who
    # that was.
    allow_private: bool | None = None

    @property
    def destinations(self) -> tuple[str, ...]:
        return (self.url, self.auth.token_url) if isinstance(self.auth, OAuth) else (self.url,)

    def in_rule(self, *, of_operator: bool) -> "Receiver":
        """Return the receiver as a rule uses it.

        A receiver that version 1 stored is trusted as far as the owner of the rule.
        """
        return replace(self, allow_private=of_operator) if self.allow_private is None else self


class Lookup(_Strict, frozen=True):
    receiver: str
    path: str = ""
    select: str | None = None  # JMESPath, for a record that comes wrapped.


class Rule(_Part, frozen=True, tag="rule"):
    KIND = "rule"

    subscriptions: tuple[str, ...] = ()
    queue: str | None = None  # If set, the rule consumes this queue, and has none of its own.
    event_filter: str | None = None
    lookup: Lookup | None = None
    payload_filter: str | None = None
    output: Literal["id", "metadata", "payload"] = "payload"
    keys: str | None = None
    before: str | None = None
    after: str | None = None
    fields: tuple[str, ...] | dict[str, str] | None = None
    topic_template: str | None = None
    receiver: str | None = None
    path: str = ""  # These three add to the receiver's.
    headers: dict[str, str] = {}
    secret_headers: dict[str, str] = {}
    bundle_size: Annotated[int, Meta(ge=1, le=BUNDLE_SIZE_MAX)] = 1
    bundle_wait_ms: Annotated[int, Meta(ge=0, le=3_600_000)] = 1000
    enabled: bool = True
    owner: str | None = None  # In a request, None stands for the user who saves the rule.

    def queue_name(self, own_name: str) -> str:
        return self.queue or QueueKind.RULE.queue_name(own_name)

    def references(self) -> list[tuple[Kind, str]]:
        named: list[tuple[Kind, str | None]] = [
            ("topic-template", self.topic_template),
            ("receiver", self.receiver),
            ("receiver", self.lookup.receiver if self.lookup else None),
        ]
        return [(kind, name) for kind, name in named if name is not None]


class DeclaredEvent(_Part, frozen=True, tag="event"):
    KIND = "event"

    topic: str = ""  # May have wildcards.
    terms: tuple[str, ...] = ()  # More words to find it by.
    example: str | None = None


Part = TopicTemplate | Receiver | Rule | DeclaredEvent

SHAPES: dict[Kind, type[Part]] = {
    shape.KIND: shape for shape in (TopicTemplate, Receiver, Rule, DeclaredEvent)
}

"""The commands that MQTT's connections put in the log. Tags and the order of fields are fixed.

A `client` is a connection's number, which its node gives. Once another connection has taken the
session, that number names no session, so all that the old connection still sends is refused.
"""

from msgspec import Struct

BINDING_OWNER = b"mqtt"  # No native client can claim it, as their owners take 16 bytes.


class Base(Struct, array_like=True, frozen=True, forbid_unknown_fields=True):
    pass


class Will(Base, frozen=True):
    envelope: bytes
    delay_ms: int
    retain: bool


class Subscription(Base, frozen=True, gc=False):
    filter: str
    qos: int
    no_local: bool = False
    retain_as_published: bool = False
    wants_retained: bool = True
    identifier: int = 0


class Sender(Base, frozen=True):
    """The extra facts that a Publish needs when it comes by MQTT."""

    client: int = 0  # 0 at QoS 0, and for a will.
    retain: bool = False
    ids: list[int] = []  # At QoS 2 in a persistent session: one for each message.
    halts: bool = False  # The client cannot be told of a refusal, so nothing after one is stored.
    will: int = 0  # The generation of the session whose will this is.


class Open(Base, tag=40, frozen=True):
    client: int
    tenant: str
    user: str
    client_id: str
    # An Open that was held up by a partition must not take the session from a newer connection. So
    # it says when it was asked for, and which generation the node saw then.
    asked_ms: int
    generation: int
    clean_start: bool
    expiry_ms: int
    will: Will | None


class Close(Base, tag=41, frozen=True):
    client: int
    expiry_ms: int | None = None
    drops_will: bool = False


class Subscribe(Base, tag=42, frozen=True):
    client: int
    subscriptions: list[Subscription]


class Unsubscribe(Base, tag=43, frozen=True):
    client: int
    filters: list[str]


class Exchanges(Base, tag=44, frozen=True):
    """Records steps of QoS 2 exchanges, by packet id."""

    client: int
    # Released by the client, which may then use the id for another message.
    released: list[int] = []
    begun: list[tuple[int, int]] = []  # Begun towards the client, each with its message's sequence.
    completed: list[int] = []


class Recall(Base, tag=45, frozen=True):
    """Put these topics' retained messages in the session's queue."""

    client: int
    filter: str
    topics: list[str]
    # A message retained after this serial reached the subscription when it was published.
    serial: int


class SendCopies(Base, tag=46, frozen=True):
    """Put the next of the retained messages that a site is owed in its outbox."""

    site: str
    tenant: str


MqttCommand = Open | Close | Subscribe | Unsubscribe | Exchanges | Recall | SendCopies

"""What defines an exchange and a binding, and their fixed limits. Both are stored."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import astuple

from meshmq_node.base.exchange_topics import TOPIC_EXCHANGE

ExchangeType = Literal["direct", "fanout", "topic", "headers"]

EXCHANGES_PER_TENANT_MAX = 10_000
EXCHANGES_PASSED_MAX = 1000  # By one message, whose routing cannot be split between entries.
BINDINGS_PER_TENANT_MAX = 100_000
# No tree can decide these, so a message may be tried against each: see patterns.py.
TESTED_BINDINGS_PER_TENANT_MAX = 10_000
BINDING_ARGUMENTS_MAX = 32
BINDING_ARGUMENT_BYTES_MAX = 2048  # For all the names and values of one binding.


class ExchangeSettings(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    type: ExchangeType = "direct"
    # Every exchange is replicated and outlives restarts. A declaration must only repeat this.
    durable: bool = True
    auto_delete: bool = False  # It is deleted with the last binding from it.
    internal: bool = False  # Only other exchanges, and dead letters, lead to it.
    alternate: str | None = None  # The exchange for messages that match none of its bindings.
    mesh: bool = False  # It shares its messages with the exchanges of this name at other sites.
    local: bool = False  # It is kept out of exported definitions, and out of pruning.


class ExchangeBinding(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """Leads from the exchange `source` to a queue, or to another exchange."""

    source: str
    destination: str
    key: str = ""
    # Sorted by name. The values are those of properties: text, numbers, booleans, bytes or None.
    arguments: tuple[tuple[str, Any], ...] = ()
    to_exchange: bool = False

    def _identity(self) -> tuple[object, ...]:
        """Python takes True for 1, but they match different headers."""
        are_booleans = [isinstance(value, bool) for _, value in self.arguments]
        return *astuple(self), *are_booleans

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ExchangeBinding) and self._identity() == other._identity()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._identity())


BUILT_IN = {
    "amq.direct": ExchangeSettings("direct"),
    "amq.fanout": ExchangeSettings("fanout"),
    "amq.headers": ExchangeSettings("headers"),
    "amq.match": ExchangeSettings("headers"),
    TOPIC_EXCHANGE: ExchangeSettings("topic", mesh=True),
}

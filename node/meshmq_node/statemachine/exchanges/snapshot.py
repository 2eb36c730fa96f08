"""What a snapshot holds of a tenant's exchanges.

It is apart from the table because a compiled class loses the annotations that decoding needs.
"""

from msgspec import Struct

from meshmq_node.statemachine.exchanges.dead_letters import FormerAddress
from meshmq_node.statemachine.exchanges.settings import ExchangeBinding, ExchangeSettings


class ExchangeTableSnapshot(Struct, array_like=True, forbid_unknown_fields=True):
    exchanges: dict[str, ExchangeSettings]
    bindings: list[ExchangeBinding]
    former_addresses: list[FormerAddress]

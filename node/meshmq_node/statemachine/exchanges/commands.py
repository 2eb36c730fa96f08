"""The commands of exchanges and bindings. These are stored: see statemachine/commands.py."""

from msgspec import Struct

from meshmq_node.statemachine.exchanges.settings import ExchangeBinding, ExchangeSettings


class Base(Struct, array_like=True, forbid_unknown_fields=True):
    tenant: str


class PutExchange(Base, tag=140):
    name: str
    settings: ExchangeSettings
    # A client's declaration, which is refused if the exchange exists with other settings.
    is_declaration: bool = False


class DeleteExchange(Base, tag=141):
    """Deletes an exchange, and the bindings from it and to it."""

    name: str
    if_unused: bool = False


class AddBinding(Base, tag=142):
    binding: ExchangeBinding
    connection: bytes | None = None  # Needed for an exclusive queue. None is an administrator.


class RemoveBinding(Base, tag=143):
    binding: ExchangeBinding
    connection: bytes | None = None


ExchangeCommand = PutExchange | DeleteExchange | AddBinding | RemoveBinding

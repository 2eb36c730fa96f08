"""A binding as the API and files of definitions write it."""

from base64 import b64decode
from hashlib import blake2b
from typing import Any

from msgspec import Struct

from meshmq.errors import invalid, quoted
from meshmq.properties import shown_value
from meshmq_node.admin.services.management import Document
from meshmq_node.statemachine.exchanges import checks
from meshmq_node.statemachine.exchanges.settings import ExchangeBinding


class BindingRequest(Struct, frozen=True, forbid_unknown_fields=True):
    """It leads to either a `queue` or an `exchange`."""

    queue: str | None = None
    exchange: str | None = None
    key: str = ""
    arguments: dict[str, Any] = {}

    def checked(self, source: str) -> ExchangeBinding:
        """Raises InvalidInput."""
        if (self.queue is None) == (self.exchange is None):
            message = "A binding leads to one queue, or to one exchange. Nothing was changed."
            raise invalid("binding", message, "Give either `queue` or `exchange`.")
        arguments = {name: _argument(name, value) for name, value in self.arguments.items()}
        destination = self.queue or self.exchange or ""
        return checks.binding(source, destination, self.key, arguments, self.queue is None)


def _argument(name: str, value: object) -> object:
    """Undo `shown_value`."""
    if not isinstance(value, dict) or list(value) != ["base64"]:
        return value
    try:
        return b64decode(value["base64"], validate=True)
    except (TypeError, ValueError):
        message = f"The binding's argument {quoted(name)} is not base64. Nothing was changed."
        raise invalid("binding", message) from None


def describe(binding: ExchangeBinding) -> Document:
    return {
        "source": binding.source,
        "queue": None if binding.to_exchange else binding.destination,
        "exchange": binding.destination if binding.to_exchange else None,
        "key": binding.key,
        "arguments": {name: shown_value(value) for name, value in binding.arguments},
    }


def brief(binding: ExchangeBinding) -> Document:
    """Return the shortest request that makes the binding."""
    return {key: value for key, value in describe(binding).items() if value and key != "source"}


def sort_key(binding: ExchangeBinding) -> str:
    """Return a name that only this binding has, and that is short enough for a page's cursor."""
    arguments = binding.arguments
    digest = blake2b(repr(arguments).encode(), digest_size=8).hexdigest() if arguments else ""
    return (
        f"{binding.source}\0{binding.destination}\0{binding.to_exchange}\0{binding.key}\0{digest}"
    )

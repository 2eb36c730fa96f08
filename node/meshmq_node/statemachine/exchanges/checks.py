"""Checks what clients and administrators give for exchanges and bindings, before it is logged."""

from collections.abc import Mapping
from math import isfinite

import msgspec

from meshmq import topics
from meshmq.envelope import PropertyValue
from meshmq.errors import InvalidInput, invalid, quoted
from meshmq_node.base.exchange_topics import check_exchange_name, exchange_root
from meshmq_node.statemachine.exchanges import problems
from meshmq_node.statemachine.exchanges.settings import (
    BINDING_ARGUMENT_BYTES_MAX,
    BINDING_ARGUMENTS_MAX,
    ExchangeBinding,
    ExchangeSettings,
)

# Other sites take a binding's pattern as a subscription, with the exchange's three levels and `>`.
_KEY_WORDS_MAX = topics.TOPIC_LEVELS_MAX - 4


def check_exchange(name: str, settings: ExchangeSettings) -> None:
    """Raises InvalidInput."""
    _check_named(name, "declared")
    if settings.alternate:
        check_exchange_name(settings.alternate)


def binding(
    source: str,
    destination: str,
    key: str = "",
    arguments: Mapping[str, object] | None = None,
    to_exchange: bool = False,
) -> ExchangeBinding:
    """Raises InvalidInput."""
    _check_named(source, "bound or unbound")
    if to_exchange:
        _check_named(destination, "bound or unbound")
    else:
        topics.check_queue_name(destination)
    _check_key(source, key)
    return ExchangeBinding(source, destination, key, _arguments(arguments or {}), to_exchange)


def _check_named(name: str, action: str) -> None:
    if not name:
        raise InvalidInput(problems.protected(name, action))
    check_exchange_name(name)


def _check_key(source: str, key: str) -> None:
    # A pattern adds a slash before the key, and may add "/>" after it.
    bytes_max = topics.TOPIC_BYTES_MAX - len(exchange_root(source).encode()) - len("//>")
    if "\0" in key or any("\ud800" <= each <= "\udfff" for each in key):
        fault = "holds a NUL character, or is not valid Unicode"
    elif (size := len(key.encode())) > bytes_max:
        fault = f"is {size} bytes long, and this exchange's name leaves room for {bytes_max}"
    elif (words := key.count(".") + 1) > _KEY_WORDS_MAX:
        fault = f"has {words} words, and the limit is {_KEY_WORDS_MAX}"
    else:
        return
    raise invalid("binding", f"The binding key {quoted(key)} {fault}.", "Use another key.")


def _arguments(given: Mapping[str, object]) -> tuple[tuple[str, PropertyValue], ...]:
    if len(given) > BINDING_ARGUMENTS_MAX:
        raise invalid("binding", f"A binding can have at most {BINDING_ARGUMENTS_MAX} arguments.")
    pairs = tuple((name, _value(name, given[name])) for name in sorted(given))
    try:
        size = len(msgspec.msgpack.encode(pairs))
    except (OverflowError, UnicodeError) as error:
        raise invalid("binding", f"The binding's arguments cannot be stored: {error}.") from None
    if size > BINDING_ARGUMENT_BYTES_MAX:
        limit = f"the limit is {BINDING_ARGUMENT_BYTES_MAX:,}"
        raise invalid("binding", f"The binding's arguments take {size:,} bytes, and {limit}.")
    return pairs


def _value(name: str, value: object) -> PropertyValue:
    if isinstance(value, bytearray):
        return bytes(value)
    if isinstance(value, int) and not isinstance(value, bool):
        return int(value)  # A timestamp is a subclass, and a message's is matched as a number.
    if isinstance(value, float) and not isfinite(value):
        fault = "is not a finite number"  # JSON has no such values, so no export could hold it.
    elif value is None or isinstance(value, str | int | float | bytes):
        return value
    else:
        fault = f"is a {type(value).__name__}"
    message = f"The binding's argument {quoted(name)} {fault}."
    raise invalid("binding", message, "Use text, a number, a boolean, bytes or no value.")

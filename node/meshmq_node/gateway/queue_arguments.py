"""Turns the flags and `x-` arguments of an AMQP 0-9-1 declaration into a queue's settings."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from meshmq.envelope import HIGH_PRIORITY_MAX
from meshmq.errors import InvalidInput, invalid, quoted
from meshmq_node.base.dead_letter_address import check_dead_letter_address
from meshmq_node.statemachine.declarations import NUMBER_MAX
from meshmq_node.statemachine.declared.equivalence import SETTING_OF_ARGUMENT
from meshmq_node.statemachine.queues.declaration import Argument, ClientDeclaration
from meshmq_node.statemachine.settings import REDELIVERIES_MAX, QueueChanges

QUORUM_DELIVERY_LIMIT = 20
_DURATION_MS_MAX = 315_360_000_000  # Ten years, as in RabbitMQ.
_TEXT_BYTES_MAX = 255


class QueueRequest(NamedTuple):
    name: str  # If it is empty, the broker chooses one.
    is_passive: bool = False
    durable: bool = False
    exclusive: bool = False
    auto_delete: bool = False
    arguments: Mapping[str, object] = {}


class _Rule(NamedTuple):
    # A range of whole numbers, a choice of texts, `str` for any text, or `bool`.
    values: range | tuple[str, ...] | type
    only_for: str = ""  # The one type of queue that takes it.
    is_compared: bool = True  # A later declaration must repeat it.


_COUNT = range(NUMBER_MAX + 1)
# Those that are not in SETTING_OF_ARGUMENT say where or how RabbitMQ stores a queue, and change
# nothing that is delivered.
_RULES = {
    "x-queue-type": _Rule(("classic", "quorum"), is_compared=False),
    "x-message-ttl": _Rule(range(_DURATION_MS_MAX + 1)),
    "x-expires": _Rule(range(1, _DURATION_MS_MAX + 1)),
    "x-max-length": _Rule(_COUNT),
    "x-max-length-bytes": _Rule(_COUNT),
    "x-overflow": _Rule(("drop-head", "reject-publish")),
    "x-dead-letter-exchange": _Rule(str),
    "x-dead-letter-routing-key": _Rule(str),
    "x-max-priority": _Rule(range(HIGH_PRIORITY_MAX + 1), "classic"),
    "x-single-active-consumer": _Rule(bool),
    "x-delivery-limit": _Rule(range(-NUMBER_MAX, NUMBER_MAX + 1), "quorum"),
    "x-consumer-timeout": _Rule(range(1, _DURATION_MS_MAX + 1), is_compared=False),
    "x-dead-letter-strategy": _Rule(("at-most-once", "at-least-once"), "quorum"),
    "x-queue-mode": _Rule(("default", "lazy"), "classic"),
    "x-queue-version": _Rule(range(1, 3), "classic"),
    "x-queue-leader-locator": _Rule(str),
    "x-quorum-initial-group-size": _Rule(range(1, NUMBER_MAX), "quorum"),
    "x-max-in-memory-length": _Rule(_COUNT, "quorum"),
    "x-max-in-memory-bytes": _Rule(_COUNT, "quorum"),
}
_IGNORED = frozenset(
    ("x-queue-master-locator", "x-quorum-target-group-size", "x-ha-policy", "x-ha-policy-params")
)


def translate(request: QueueRequest) -> tuple[ClientDeclaration, QueueChanges]:
    """Raises InvalidInput, which names the argument."""
    arguments = {
        name: _checked(name, value)
        for name, value in request.arguments.items()
        if name.startswith("x-") and name not in _IGNORED
    }
    queue_type = arguments.get("x-queue-type", "classic")
    for name in arguments:
        if (only_for := _RULES[name].only_for) not in ("", queue_type):
            raise _refused(name, f"is only for {only_for} queues")
    if queue_type == "quorum":
        _check_quorum(request)
    declaration = ClientDeclaration(
        request.durable,
        request.exclusive,
        request.auto_delete,
        queue_type == "quorum",
        {name: value for name, value in sorted(arguments.items()) if _RULES[name].is_compared},
    )
    return declaration, _settings(declaration, arguments)


def _checked(name: str, value: object) -> Argument:
    if (rule := _RULES.get(name)) is None:
        raise _refused(name, "is not one that MeshMQ honours")
    values = rule.values
    if isinstance(values, range):
        # A range is searched one number at a time for a subclass of int, such as a timestamp.
        if type(value) is int and value in values:
            return value
        raise _refused(name, f"must be a whole number from {values[0]:,} to {values[-1]:,}")
    if values is bool:
        if isinstance(value, bool):
            return value
        raise _refused(name, "must be true or false")
    text = _text(name, value)
    if isinstance(values, tuple) and text not in values:
        raise _refused(name, f"must be {' or '.join(map(repr, values))}, and not {quoted(text)}")
    return text


def _text(name: str, value: object) -> str:
    try:
        encoded = value.encode() if isinstance(value, str) else value
        if isinstance(encoded, bytes | bytearray) and len(encoded) <= _TEXT_BYTES_MAX:
            return encoded.decode()
    except UnicodeError:
        pass
    raise _refused(name, f"must be text of at most {_TEXT_BYTES_MAX} bytes")


def _check_quorum(request: QueueRequest) -> None:
    for is_so, what in (
        (request.exclusive, "exclusive"),
        (request.auto_delete, "auto-delete"),
        (not request.durable, "non-durable"),
        (not request.name, "server-named"),
    ):
        if is_so:
            raise _refused("x-queue-type", f"is 'quorum', and such a queue cannot be {what}")


def _settings(declaration: ClientDeclaration, arguments: dict[str, Argument]) -> QueueChanges:
    given: dict[str, Any] = {
        SETTING_OF_ARGUMENT[name]: value
        for name, value in arguments.items()
        if name in SETTING_OF_ARGUMENT
    }
    _check_dead_letters(given.get("dead_letter_exchange"), given.get("dead_letter_routing_key"))
    given["access"] = "exclusive" if given.get("access") else "non-exclusive"
    if given.get("ttl_ms") == 0:
        given["ttl_ms"] = 1  # Such a message is handed out in the entry that brings it, or expires.
    if overflow := given.get("waiting_overflow", _default_overflow(given)):
        given["waiting_overflow"] = "refuse" if overflow == "reject-publish" else overflow
    if declaration.is_quorum:
        limit = given.get("max_redeliveries", QUORUM_DELIVERY_LIMIT)
        # Failures are not counted beyond REDELIVERIES_MAX, so a higher limit is never reached.
        given["max_redeliveries"] = limit if 0 <= limit <= REDELIVERIES_MAX else None
    else:
        given.setdefault("max_priority", 0)  # Without x-max-priority, priorities change no order.
    if not is_lasting(declaration):
        given |= {"dead_letter_queue": None, "local": True}
    given |= {"auto_delete": declaration.is_auto_delete, "redeliver_at_once": True}
    given["max_bytes"] = None  # As in RabbitMQ, only the tenant's limit applies.
    return QueueChanges(**given)


def _default_overflow(given: dict[str, Any]) -> str | None:
    return "drop-head" if {"max_waiting_messages", "max_waiting_bytes"} & given.keys() else None


def is_lasting(declaration: ClientDeclaration) -> bool:
    """Whether the client means the queue to stay until somebody deletes it."""
    ends = declaration.is_exclusive or declaration.is_auto_delete
    return declaration.is_durable and not (ends or "x-expires" in declaration.arguments)


def _check_dead_letters(exchange: str | None, routing_key: str | None) -> None:
    if exchange is None and routing_key is not None:
        raise _refused("x-dead-letter-routing-key", "needs x-dead-letter-exchange")
    try:
        check_dead_letter_address(exchange, routing_key)
    except InvalidInput as error:
        fault = f"cannot be used. {error.problem.message.removesuffix('.')}"
        raise _refused("x-dead-letter-exchange", fault) from None


def _refused(name: str, fault: str) -> InvalidInput:
    message = f"The queue argument {quoted(name)} {fault}."
    return invalid("argument", message, "Nothing was declared. Correct it, or leave it out.")

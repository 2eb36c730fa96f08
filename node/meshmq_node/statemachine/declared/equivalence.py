"""Decides whether a declaration fits a queue that exists."""

from collections.abc import Iterator

from meshmq.errors import Problem
from meshmq_node.statemachine.declared import problems
from meshmq_node.statemachine.declared.commands import DeclareQueue
from meshmq_node.statemachine.queues.declaration import ClientDeclaration
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.settings import QueueSettings

SETTING_OF_ARGUMENT = {
    "x-message-ttl": "ttl_ms",
    "x-expires": "max_unused_ms",
    "x-max-length": "max_waiting_messages",
    "x-max-length-bytes": "max_waiting_bytes",
    "x-overflow": "waiting_overflow",
    "x-dead-letter-exchange": "dead_letter_exchange",
    "x-dead-letter-routing-key": "dead_letter_routing_key",
    "x-max-priority": "max_priority",
    "x-single-active-consumer": "access",
    "x-delivery-limit": "max_redeliveries",
    "x-consumer-timeout": "ack_timeout_ms",
}

_Pair = tuple[str, object, object]  # A name, with the value that is asked for and the present one.


def refusal(queue: Queue, command: DeclareQueue) -> Problem | None:
    asked, is_exclusive = command.declaration, queue.connection != b""
    if asked.is_exclusive != is_exclusive:
        return problems.exclusive_otherwise(queue.name, is_exclusive)
    if queue.declaration is None:
        pairs = _against_settings(command, queue.settings)
    else:
        pairs = _against_declaration(asked, queue.declaration)
    for name, value, present in pairs:
        if value != present:
            return problems.declared_otherwise(queue.name, name, value, present)
    return None


def _against_declaration(asked: ClientDeclaration, first: ClientDeclaration) -> Iterator[_Pair]:
    if not asked.is_exclusive:  # An exclusive queue is never durable, whatever its client says.
        yield "durable", asked.is_durable, first.is_durable
    yield "auto_delete", asked.is_auto_delete, first.is_auto_delete
    yield "x-queue-type", _type_of(asked), _type_of(first)
    for name in sorted(asked.arguments | first.arguments):
        yield name, asked.arguments.get(name), first.arguments.get(name)


def _type_of(declaration: ClientDeclaration) -> str:
    return "quorum" if declaration.is_quorum else "classic"


def _against_settings(command: DeclareQueue, present: QueueSettings) -> Iterator[_Pair]:
    """An administrator made the queue, so only what the client spells out has to agree."""
    asked, arguments = command.changes.applied_to(QueueSettings()), command.declaration.arguments
    yield "auto_delete", asked.auto_delete, present.auto_delete
    for name, setting in SETTING_OF_ARGUMENT.items():
        if name in arguments:
            yield name, getattr(asked, setting), getattr(present, setting)
    if "x-max-length" in arguments or "x-max-length-bytes" in arguments:
        yield "x-overflow", asked.waiting_overflow, present.waiting_overflow

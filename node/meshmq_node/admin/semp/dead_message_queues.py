"""Lets `deadMsgQueue` name a queue that does not exist yet, as scripts make queues in any order.

Until that queue is made, dead letters go to the tenant's own dead-message queue, and a note holds
the awaited name.
"""

from meshmq import topics
from meshmq.errors import quoted
from meshmq.topics import DEAD_MESSAGE_QUEUE
from meshmq_node.admin.semp import errors
from meshmq_node.admin.semp.attributes import Values
from meshmq_node.admin.semp.kinds import Change
from meshmq_node.statemachine.commands import PutQueue
from meshmq_node.statemachine.settings import QueueChanges
from meshmq_node.statemachine.tenant import Tenant

_TARGET = "deadMsgQueue"
_AWAITED = "_awaitedDeadMsgQueue"
_WAITING_MAX = 1000  # This is limited, because one command updates them all when the queue is made.


def shown(values: Values) -> Values:
    """Show the awaited name, unless /api/v1 has since set another dead-letter queue."""
    if values[_TARGET] == DEAD_MESSAGE_QUEUE and _AWAITED in values:
        return values | {_TARGET: values[_AWAITED]}
    return {key: value for key, value in values.items() if key != _AWAITED}


def replaced(values: Values) -> Values:
    """Undo `shown`, to give the queue that dead letters go to at present."""
    return values | {_TARGET: DEAD_MESSAGE_QUEUE} if _AWAITED in values else values


def to_store(tenant: Tenant, name: str, values: Values) -> Values:
    """Turn a request's values into those to store. Raises MeshMQError."""
    target, stored = values[_TARGET], {key: values[key] for key in values if key != _AWAITED}
    if target in ("", DEAD_MESSAGE_QUEUE) or (target != name and target in tenant.queues):
        return stored
    topics.check_queue_name(target)
    if len(_waiting_for(tenant, target).keys() - {name}) >= _WAITING_MAX:
        reason = f"{_WAITING_MAX:,} queues already name {quoted(target)}, which does not exist."
        raise errors.not_allowed(reason, "Make it first.")
    return stored | {_TARGET: DEAD_MESSAGE_QUEUE, _AWAITED: target}


def links_to(tenant: Tenant, new_queue: str) -> Change:
    waiting, changes = _waiting_for(tenant, new_queue), QueueChanges(dead_letter_queue=new_queue)
    return Change(
        [PutQueue(tenant.name, name, changes, False) for name in waiting],
        [
            ("queue", name, {key: note[key] for key in note if key != _AWAITED} or None)
            for name, note in waiting.items()
        ],
    )


def _waiting_for(tenant: Tenant, target: str) -> dict[str, Values]:
    return {
        name: note
        for name, note in tenant.semp_notes.of("queue").items()
        if note.get(_AWAITED) == target
        and tenant.queues[name].settings.dead_letter_queue == DEAD_MESSAGE_QUEUE
    }

"""The command that deletes a tenant, with all that it holds."""

from meshmq.errors import Problem, quoted
from meshmq.topics import DEFAULT_TENANT
from meshmq_node.statemachine import problems
from meshmq_node.statemachine.apply import queue_commands, replay_commands
from meshmq_node.statemachine.commands import DeleteTenant, PutReplayLog
from meshmq_node.statemachine.exchanges import apply_commands as exchange_commands
from meshmq_node.statemachine.history.message_history import Event
from meshmq_node.statemachine.mqtt import session_lifecycle
from meshmq_node.statemachine.queues.timetable import NEVER
from meshmq_node.statemachine.sites.forwarding_flags import Routing
from meshmq_node.statemachine.state import State
from meshmq_node.statemachine.tenant import Tenant

_DELETIONS_KEPT = 100_000

PROTECTED = Problem(
    "tenant-protected",
    f"The tenant {DEFAULT_TENANT!r} cannot be deleted. Nothing was changed.",
    "Delete what it holds instead.",
)


class WouldLose(Problem, frozen=True):
    """A refusal that carries the count, so that a caller can ask its user to agree to the loss."""

    messages: int = 0


def would_lose(subject: str, count: int, allowed: int) -> Problem:
    agreed = f", and only {allowed:,} may go" if allowed else ""
    return WouldLose(
        "messages-would-be-lost",
        f"{subject} would destroy {count:,} message{'s' * (count != 1)}{agreed}. "
        "Nothing was changed.",
        f"Consume them first, or agree to the loss with discard={count}.",
        count,
    )


def messages_of(state: State, tenant: Tenant) -> dict[str, int]:
    outboxes = (site.outboxes.get(tenant.name) for site in state.sites.values())
    return {
        "queues": sum(
            backlog.count
            for queue in tenant.queues.values()
            for backlog in (queue.backlog, *queue.departing)
        ),
        "outboxes": sum(outbox.backlog.count for outbox in outboxes if outbox is not None),
        "replay_log": tenant.replay_log.backlog.count if tenant.replay_log else 0,
        "retained": tenant.mqtt.retained.count,
    }


def delete_tenant(state: State, command: DeleteTenant) -> Problem | int:
    """Returns how many messages went with it."""
    if (tenant := state.tenants.get(command.name)) is None:
        return problems.tenant_not_found(command.name)
    if tenant.name == DEFAULT_TENANT:
        return PROTECTED
    count = sum(messages_of(state, tenant).values())
    if command.discard_max is not None and count > command.discard_max:
        return would_lose(f"Deleting tenant {quoted(tenant.name)}", count, command.discard_max)
    session_lifecycle.end_all(state, tenant)
    for topic in tenant.mqtt.retained.records:
        state.retained_timers.set((tenant.name, topic), NEVER)
    replay_commands.put_log(state, PutReplayLog(tenant.name, None))
    exchange_commands.delete_all(state, tenant)
    for queue in reversed(list(tenant.queues.values())):
        queue_commands.delete(state, queue)
    for backlog in tenant.dead_queue.departing:  # A request may still be reading one.
        backlog.clear()
    _empty_outboxes(state, tenant.name)
    state.retired_epoch = max(state.retired_epoch, tenant.retired_epoch)
    state.retired_queue_id = max(state.retired_queue_id, tenant.last_queue_id)
    del state.tenants[tenant.name]
    _remember_deletion(state, tenant.name)
    state.audit.hand_to_operator(tenant.name)
    state.rule_changes += 1
    state.users_version += 1  # So that each node ends the tenant's connections.
    return count


def _remember_deletion(state: State, tenant: str) -> None:
    """Record the deletion, since other sites may still hold messages for the tenant.

    No later tenant of the same name may get those messages.
    """
    state.created = {name: index for name, index in state.created.items() if name[0] != tenant}
    state.changed = {name: index for name, index in state.changed.items() if name[0] != tenant}
    if state.version > 1:
        deleted = state.deleted_tenants
        deleted.pop(tenant, None)
        deleted[tenant] = Routing(state.incarnation, state.interest_version)
        if len(deleted) > _DELETIONS_KEPT:
            del deleted[next(iter(deleted))]


def _empty_outboxes(state: State, tenant: str) -> None:
    """Empty the tenant's outboxes, but keep their numbering.

    Otherwise other sites would take the messages of a new tenant of this name for repeats.
    """
    for site in state.sites.values():
        site.owed.pop(tenant, None)
        if (outbox := site.outboxes.get(tenant)) is not None:
            site.discarded += outbox.backlog.end - outbox.lowest
            for span in outbox.backlog.held:
                state.history.record(Event.REMOVED, outbox.place, *span)
            outbox.discard()

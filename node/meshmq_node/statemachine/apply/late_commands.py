"""The checks that make a command harmless when it is committed late.

A node that is cut off keeps its batches, and they are committed when it returns, whatever has
changed meanwhile. docs/architecture.md lists what protects each kind of command.
"""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from meshmq.envelope import topic_of
from meshmq.errors import Problem
from meshmq_node.statemachine import commands, problems
from meshmq_node.statemachine.apply import losses, preconditions
from meshmq_node.statemachine.commands import Command, Guard
from meshmq_node.statemachine.declared.commands import DeleteDeclared, OnQueue, PurgeWaiting
from meshmq_node.statemachine.exchanges.commands import (
    AddBinding,
    DeleteExchange,
    PutExchange,
    RemoveBinding,
)
from meshmq_node.statemachine.mqtt.commands import Open
from meshmq_node.statemachine.queues.backlog import ORDINAL_BITS
from meshmq_node.statemachine.queues.delivery_attributes import DeliveryAttributes
from meshmq_node.statemachine.queues.lease import Lease, LeaseClaim
from meshmq_node.statemachine.route import Route
from meshmq_node.statemachine.rules.commands import DeletePart, PutPart, Sighted
from meshmq_node.statemachine.salvage.commands import Salvage
from meshmq_node.statemachine.settings import QueueSettings
from meshmq_node.statemachine.state import ObjectName, State
from meshmq_node.statemachine.tenant import Tenant
from meshmq_node.statemachine.value_writer import ValueWriter

_Declaring = commands.PutQueue | commands.Bind | commands.PutReplayLog | PutExchange

LATE_MS = 3000  # Longer than an election takes.

OTHER_TERM = Problem("term-ended", "The leader that decided this has been replaced.")
DEADLINE_PASSED = Problem(
    "deadline-passed",
    "The request reached the site's log after its deadline. Nothing was changed.",
    "Check that most of the site's nodes are up, and repeat it if it is still wanted.",
)
OBJECT_REPLACED = Problem(
    "object-replaced",
    "What the request names was made, or made again, while the request was held up. "
    "Nothing was changed.",
    "Look at it as it is now, and repeat the request if it is still wanted.",
)
VALUE_OVERTAKEN = Problem(
    "overtaken",
    "The message was held up, and would now replace a newer retained or last value. "
    f"{problems.NOWHERE}",
    "Publish the present value instead.",
)


def refusal(state: State, guard: Guard, command: Command, term: int) -> Problem | None:
    if is_of_other_term(guard, term):
        return OTHER_TERM
    if is_past_deadline(state, guard):
        return DEADLINE_PASSED
    if names_replaced_object(state, guard, command):
        return OBJECT_REPLACED
    return unmet_condition(state, guard, command)


def unmet_condition(state: State, guard: Guard, command: Command) -> Problem | None:
    """Check the conditions that the caller set, so that the change meets the state that it saw."""
    if guard.precondition and (problem := preconditions.refusal(state, guard.precondition)):
        return problem
    return None if guard.discard_max is None else losses.refusal(state, command, guard.discard_max)


def is_of_other_term(guard: Guard, term: int) -> bool:
    return guard.term not in (None, term)


def is_past_deadline(state: State, guard: Guard) -> bool:
    return guard.deadline_ms is not None and state.now_ms > guard.deadline_ms


def names_replaced_object(state: State, guard: Guard, command: Command) -> bool:
    if (seen_index := guard.seen_index) is None:
        return False
    if isinstance(command, commands.Apply | commands.Noted):
        return any(names_replaced_object(state, guard, each) for each in command.changes) or (
            isinstance(command, commands.Noted)
            and is_for_earlier_tenant(state, command.tenant, seen_index)
        )
    return any(
        is_for_earlier_tenant(state, name[0], seen_index) or state.created.get(name, 0) > seen_index
        for name in _objects(command)
    ) and not _is_already_so(state, command, seen_index)


def _is_already_so(state: State, command: Command, seen_index: int) -> bool:
    """Return whether the command declares what already exists, which is then no conflict.

    Several copies of an application may declare one object at once, and none of them must fail.
    """
    if isinstance(command, commands.PutTenant):
        return command.only is None and state.tenants[command.name].settings == command.settings
    if not isinstance(command, _Declaring):
        return False
    if not state.has_tenant_since(command.tenant, seen_index):
        return False
    tenant = state.tenants[command.tenant]
    if isinstance(command, PutExchange):
        # A client's declaration never changes an exchange that exists.
        exchange = tenant.exchanges.by_name[command.name]
        return command.is_declaration or exchange.settings == command.settings
    if isinstance(command, commands.PutReplayLog):
        return tenant.replay_log is not None and tenant.replay_log.settings == command.settings
    if isinstance(command, commands.PutQueue):
        present = tenant.queues[command.name].settings
        return (
            command.changes.applied_to(QueueSettings() if command.replace else present) == present
        )
    present, asked = tenant.queues[command.queue].settings, command.create
    if command.replay is not None or asked is None:
        return False
    return (present.subscriptions, present.selector or "") == (
        asked.subscriptions,
        command.selector,
    )


def _objects(command: Command) -> Iterator[ObjectName]:
    """Yield what a command changes or takes messages from. A site's own objects have no tenant."""
    match command:
        case commands.PutTenant() | commands.DeleteTenant():
            yield command.name, "tenant", ""
        case commands.PutQueue() | commands.DeleteQueue() | commands.Retire():
            yield command.tenant, "queue", command.name
        case (
            commands.Purge()
            | commands.Remove()
            | commands.Bind()
            | PurgeWaiting()
            | DeleteDeclared()
        ):
            yield command.tenant, "queue", command.queue
        case commands.Move() | commands.MoveBacklog():
            yield command.tenant, "queue", command.queue
            yield command.tenant, "queue", command.target
        case commands.StartReplay() | commands.CancelReplay():
            yield command.tenant, "queue", command.queue
            yield command.tenant, "replay", command.queue
            yield command.tenant, "replay-log", ""
        case commands.PutReplayLog() | commands.TrimReplayLog():
            yield command.tenant, "replay-log", ""
        case PutExchange() | DeleteExchange():
            yield command.tenant, "exchange", command.name
        case AddBinding() | RemoveBinding():
            binding = command.binding
            yield command.tenant, "exchange", binding.source
            yield (
                command.tenant,
                "exchange" if binding.to_exchange else "queue",
                binding.destination,
            )
        case commands.PutUser():
            yield command.tenant, "user", command.name
        case commands.PutProfile():
            yield command.tenant, "profile", command.name
        case PutPart():
            yield command.tenant, command.part.KIND, command.name
        case DeletePart():
            yield command.tenant, command.kind, command.name
        case commands.PutLink():
            yield "", "link", command.name
        case commands.ForgetSite():
            yield "", "site", command.site


def is_for_earlier_tenant(state: State, name: str, seen_index: int) -> bool:
    return name in state.tenants and state.tenants[name].first_index > seen_index


def tenant_refusal(state: State, command: Command, tenant_index: int) -> Problem | None:
    """Keeps what a deleted tenant's clients sent from a later tenant of the same name."""
    match command:
        case commands.Audit():
            command.entries = [
                each.for_operator()
                if is_for_earlier_tenant(state, each.tenant, tenant_index)
                else each
                for each in command.entries
            ]
        case (
            commands.Publish()
            | commands.Import()
            | Salvage()
            | commands.Bind()
            | commands.Retire()
            | commands.Redeem()
            | OnQueue()
            | Open()
            | Sighted()
        ) if is_for_earlier_tenant(state, command.tenant, tenant_index):
            return problems.tenant_not_found(command.tenant)
    return None


def audit(state: State, guard: Guard) -> None:
    """Audit a change in its own entry, so that no failure can leave one without the other."""
    if guard.audit is not None:
        state.record_audit([replace(guard.audit, time_ms=state.now_ms)])


def is_superseded_claim(lease: Lease, node: str, claim: LeaseClaim) -> bool:
    """Return whether a later connection of the owner has held the temporary queue.

    A claim is the later one if its node had seen the holder's claim. Otherwise the times decide.
    """
    if (holder := lease.holder) is None or (node, claim) == (holder.node, holder.claim):
        return False
    return claim.seen_index < holder.index and claim.asked_ms <= holder.claim.asked_ms


class Delay(NamedTuple):
    """Describes a late write of a retained or last value."""

    asked_ms: int
    # Entries in which the late value's own node wrote none of the tenant's values.
    missed_indexes: range


def record_value_write(state: State, tenant: Tenant, index: int) -> Delay | None:
    """Record that a retained or last value is about to be written. Returns None unless it is late.

    A node sends a tenant's values in the order that it took them, so none of its own is newer.
    """
    if state.asked is None:
        return None
    node, asked_ms = state.asked
    last, missed = tenant.value_writers.get(node, ValueWriter()), None
    if state.now_ms - asked_ms > LATE_MS:
        is_same_delay = last.missed is not None and asked_ms < last.time_ms
        missed = last.missed if is_same_delay else (last.index + 1, index)
    tenant.value_writers[node] = ValueWriter(index, state.now_ms, missed)
    return None if missed is None else Delay(asked_ms, range(*missed))


def would_replace_newer_value(
    delay: Delay,
    tenant: Tenant,
    route: Route,
    envelope: bytes,
    attributes: DeliveryAttributes,
    is_retained: bool,
) -> bool:
    """Return whether a late message would replace a newer retained or last value.

    A value is newer if it came through another node after this message was published.
    """
    values = []
    if is_retained and (record := tenant.mqtt.retained.records.get(topic_of(envelope).decode())):
        values.append((record.order[0], record.position))
    for queue in route.queues:
        if (sequence := queue.replaced_by(attributes, delay.asked_ms)) is not None:
            position = queue.backlog.positions(sequence, sequence + 1)[0]
            values.append((queue.backlog.arrival_ms(sequence), position))
    return any(
        time_ms > delay.asked_ms and position >> ORDINAL_BITS in delay.missed_indexes
        for time_ms, position in values
    )

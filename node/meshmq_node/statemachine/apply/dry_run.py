"""Tries changes to definitions on a scratch copy of the state, so that all are made or none is.

The copy has definitions, but neither messages nor clients. Each part is copied when it is first
touched, so a dry run costs little more than its changes.
"""

from collections import UserDict
from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from typing import Any

from meshmq.errors import Problem
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.apply import losses, queue_commands
from meshmq_node.statemachine.commands import Command
from meshmq_node.statemachine.effects import RefusedChange, Result
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.queues.replay import ReplayLog
from meshmq_node.statemachine.rules import apply_commands as rules
from meshmq_node.statemachine.rules.commands import PutPart
from meshmq_node.statemachine.semp_notes import SempNotes
from meshmq_node.statemachine.state import State
from meshmq_node.statemachine.tenant import Tenant


class _Copies(UserDict[str, Any]):
    """A mapping that copies each value from the originals when it is first read."""

    def __init__(self, originals: Mapping[str, Any], make: Callable[[Any], Any]) -> None:
        self.data = dict(originals)
        self.gone: list[Any] = []  # The originals that have been deleted.
        self._originals = originals
        self._make = make

    def __getitem__(self, name: str) -> Any:
        if self.data[name] is self._originals.get(name):
            self.data[name] = self._make(self.data[name])
        return self.data[name]

    def __delitem__(self, name: str) -> None:
        del self.data[name]
        if name in self._originals:
            self.gone.append(self._originals[name])


def try_changes(
    state: State, changes: list[Command], run: Callable[[State, Command], Result]
) -> RefusedChange | list[int]:
    """Returns the first refusal, or else how many messages each change would destroy."""
    scratch, counts = State(), []
    gone: list[Queue] = []
    scratch.now_ms, scratch.work = state.now_ms, state.work
    scratch.links, scratch.remote_sites.policy = dict(state.links), state.remote_sites.policy
    scratch.tenants = _Copies(state.tenants, partial(_tenant, scratch, gone))
    for at, change in enumerate(changes):
        if isinstance(result := _busy(state, change) or run(scratch, change), Problem):
            return RefusedChange(at, result)
        counts.append(_loss(state, change, gone))
        gone.clear()
    return counts


def _busy(state: State, change: Command) -> Problem | None:
    """Check the real state for consumers or messages that forbid a change, as the copy has none."""
    if isinstance(change, PutPart):
        return rules.busy(state, change)
    if isinstance(change, commands.PutQueue):
        queue = state.find_queue(change.tenant, change.name)
        if queue is not None:
            return queue_commands.busy(queue, losses.settings_after(queue, change))
    return None


def _loss(state: State, change: Command, gone: list[Queue]) -> int:
    if isinstance(change, commands.DeleteTenant | commands.PutReplayLog | commands.PutQueue):
        return losses.count_of(state, change)
    return sum(queue.backlog.count for queue in gone)


def _tenant(scratch: State, gone: list[Queue], real: Tenant) -> Tenant:
    tenant = Tenant(real.name, real.settings, scratch.remote_sites)
    tenant.users, tenant.profiles = _Copies(real.users, copy), _Copies(real.profiles, copy)
    tenant.last_queue_id = real.last_queue_id
    tenant.rule_table = real.rule_table.capture()
    tenant.exchanges = real.exchanges.copy_definitions()
    tenant.semp_notes = SempNotes(real.semp_notes.revision)
    tenant.subscription_count = real.subscription_count
    tenant.subscription_levels = real.subscription_levels
    if (log := real.replay_log) is not None:
        tenant.replay_log = ReplayLog(real.name, log.settings, log.created_ms)
    queues = _Copies(real.queues, partial(_queue, tenant))
    queues.gone = gone
    tenant.queues, tenant.dead_queue = queues, queues[real.dead_queue.name]
    return tenant


def _queue(tenant: Tenant, real: Queue) -> Queue:
    queue = Queue(real.tenant, real.name, real.id)
    queue.settings = real.settings
    for subscription in queue.settings.subscriptions:
        tenant.subscribe(("", queue.name), subscription)
    return queue

"""Tries changes to definitions on a stand-in for the state, so that all are made or none is.

The stand-in has definitions, and neither messages nor clients. Each part is copied when it is first
touched, so a rehearsal costs little more than its changes.
"""

from collections import UserDict
from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from typing import Any

from meshmq.errors import Problem
from node.broker import commands, definitions, removing
from node.broker.backlog import Backlog
from node.broker.commands import Command
from node.broker.effects import Declined, Result
from node.broker.queue import Queue
from node.broker.ranges import NO_END
from node.broker.replay import ReplayLog
from node.broker.rules import applying as rules
from node.broker.rules.commands import PutPart
from node.broker.settings import QueueSettings, ReplayLogSettings
from node.broker.state import State
from node.broker.tenant import Tenant


class _Copies(UserDict[str, Any]):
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


def rehearse(
    state: State, changes: list[Command], run: Callable[[State, Command], Result]
) -> Declined | list[int]:
    """Returns the first refusal, or else how many messages each change would destroy."""
    stand_in, losses = State(), []
    gone: list[Queue] = []
    stand_in.now_ms, stand_in.work = state.now_ms, state.work
    stand_in.links, stand_in.border.policy = dict(state.links), state.border.policy
    stand_in.tenants = _Copies(state.tenants, partial(_tenant, stand_in, gone))
    for at, change in enumerate(changes):
        if isinstance(result := _busy(state, change) or run(stand_in, change), Problem):
            return Declined(at, result)
        losses.append(_loss(state, change, gone))
        gone.clear()
    return losses


def _busy(state: State, change: Command) -> Problem | None:
    if isinstance(change, PutPart):
        return rules.busy(state, change)
    if isinstance(change, commands.PutQueue):
        queue = state.find_queue(change.tenant, change.name)
        if queue is not None:
            return definitions.busy(queue, _settings_after(queue, change))
    return None


def _loss(state: State, change: Command, gone: list[Queue]) -> int:
    match change:
        case commands.DeleteTenant() if change.name in state.tenants:
            return sum(removing.messages_of(state, state.tenants[change.name]).values())
        case commands.PutReplayLog() if change.tenant in state.tenants:
            log = state.tenants[change.tenant].replay_log
            return _trimmed(log, change.settings, state.now_ms) if log else 0
        case commands.PutQueue() if queue := state.find_queue(change.tenant, change.name):
            return _dropped(queue, _settings_after(queue, change))
    return sum(queue.backlog.count for queue in gone)


def _settings_after(queue: Queue, change: commands.PutQueue) -> QueueSettings:
    return change.changes.applied_to(QueueSettings() if change.replace else queue.settings)


def _trimmed(log: ReplayLog, new: ReplayLogSettings | None, now_ms: int) -> int:
    """Only a tighter limit counts, since a log trims itself all the time."""
    if new is None:
        return log.backlog.count
    count = _over(log.backlog, new.max_bytes) if new.max_bytes < log.settings.max_bytes else 0
    if new.max_age_ms is not None and new.max_age_ms < (log.settings.max_age_ms or NO_END):
        count = max(count, log.first_from(now_ms - new.max_age_ms + 1) - log.backlog.lowest)
    return count


def _dropped(queue: Queue, new: QueueSettings) -> int:
    """At most. What consumers hold is in fact spared."""
    if new.overflow != "drop-oldest":
        return 0
    backlog = queue.backlog
    extra = backlog.count - (new.max_messages or NO_END), _over(backlog, new.max_bytes or NO_END)
    return max(min(max(extra), backlog.count - 1), 0)


def _over(backlog: Backlog, bytes_max: int) -> int:
    """How many of the oldest messages must go for the rest to fit."""
    count, excess = 0, backlog.bytes - bytes_max
    for start, end in backlog.held.within(0, NO_END):
        if excess <= 0:
            break
        stop, size = backlog.fit(start, end, excess)
        count, excess = count + stop - start, excess - size
    return count


def _tenant(stand_in: State, gone: list[Queue], real: Tenant) -> Tenant:
    tenant = Tenant(real.name, real.settings, stand_in.border)
    tenant.users, tenant.profiles = _Copies(real.users, copy), _Copies(real.profiles, copy)
    tenant.last_queue_id = real.last_queue_id
    tenant.rulebook = real.rulebook.capture()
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

"""Adds the names of the largest queues to a `tenant-full` refusal."""

from heapq import nlargest

from meshmq.errors import Problem, quoted
from meshmq_node.statemachine.access.rights import Rights
from meshmq_node.statemachine.problems import TENANT_FULL
from meshmq_node.statemachine.queues.kinds import QueueKind, kind_of
from meshmq_node.statemachine.state import State

_NAMED_MAX = 3
# The ranking is cached, because a tenant may have many queues and refuse many messages.
_CACHE_S = 1.0

Holder = tuple[int, str]  # The size in bytes, and the name, of a queue or an outbox.


class StorageUsage:
    """The gateway adds the names, because the state machine does not know the asker's rights."""

    def __init__(self) -> None:
        self._largest: dict[str, list[Holder]] = {}  # By tenant.
        self._since = 0.0

    def explain(
        self, problem: Problem, state: State, tenant: str, rights: Rights, now: float
    ) -> Problem:
        if problem.code != TENANT_FULL or tenant not in state.tenants:
            return problem
        if not 0 <= now - self._since < _CACHE_S:
            self._largest, self._since = {}, now
        if tenant not in self._largest:
            self._largest[tenant] = _largest(state, tenant)
        if not (holders := self._largest[tenant]):
            return problem
        named = [
            f"{quoted(name)} ({size:,} bytes)" for size, name in holders if _may_see(rights, name)
        ]
        if len(named) < len(holders):
            named.append("queues that this user may not see")
        cause, _, effect = problem.message.rpartition(". ")
        message = f"{cause}. The most is held by: {', '.join(named)}. {effect}"
        return Problem(problem.code, message, problem.remedy)


def _largest(state: State, name: str) -> list[Holder]:
    holders = [(each.counted_bytes, each.name) for each in state.tenants[name].queues.values()]
    holders += [
        (site.outboxes[name].backlog.bytes, QueueKind.OUTBOX.queue_name(site.name))
        for site in state.sites.values()
        if name in site.outboxes
    ]
    return [each for each in nlargest(_NAMED_MAX, holders) if each[0]]


def _may_see(rights: Rights, queue: str) -> bool:
    """Whether the user may see a queue's name, which can hold a client id or a secret token.

    A user with any management role can list all queues anyway.
    """
    return rights.role != "none" or kind_of(queue) is QueueKind.DEAD_LETTER or rights.may_use(queue)

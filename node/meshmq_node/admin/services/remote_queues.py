"""What the management API must ask the home of a remote queue."""

import asyncio
from collections.abc import Sequence

from msgspec.structs import asdict

from meshmq.errors import MeshMQError, Problem, quoted
from meshmq_node.admin.services.management import Document, Management
from meshmq_node.statemachine import problems
from meshmq_node.statemachine.commands import Command, PutQueue
from meshmq_node.statemachine.effects import RefusedChange
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.settings import QueueSettings
from meshmq_node.statemachine.sites import remote_queues
from meshmq_node.transport import waiting

_CHECK_S_MAX = 3.0
_STATUS_S_MAX = 1.0
_QUESTIONS_MAX = 256  # At once.


def mentions_sites(change: Command) -> bool:
    if not isinstance(change, PutQueue):
        return False
    asked = change.changes
    return bool(asked.home or asked.home_queue is None or asked.home_queue or asked.remote_sites)


async def first_refusal(management: Management, changes: Sequence[Command]) -> RefusedChange | None:
    """Find the first change that names a site that it may not. The node must have caught up."""
    puts = [(at, each) for at, each in enumerate(changes) if isinstance(each, PutQueue)]
    puts = [(at, each) for at, each in puts if mentions_sites(each)]
    for start in range(0, len(puts), _QUESTIONS_MAX):
        some = puts[start : start + _QUESTIONS_MAX]
        refusals = await asyncio.gather(*(_refusal(management, each) for _, each in some))
        for (at, _), problem in zip(some, refusals, strict=True):
            if problem is not None:
                return RefusedChange(at, problem)
    return None


async def _refusal(management: Management, change: PutQueue) -> Problem | None:
    status = management.status
    old = status.state.find_queue(change.tenant, change.name)
    new = Queue(change.tenant, change.name, 0)
    base = QueueSettings() if old is None or change.replace else old.settings
    new.settings = change.changes.applied_to(base)
    if status.me.site in new.settings.remote_sites:
        return problems.bad_settings(f"The remote_sites name this site, {quoted(status.me.site)}")
    if (home := new.settings.home) is None:
        return None
    if old is not None and (old.settings.home, old.name_at_home) == (home, new.name_at_home):
        return None  # So an application can declare its queue while the home is out of reach.
    if status.state.version == 1:
        return management.upgrade_unfinished("remote queues")
    if problem := remote_queues.conflict(new, new.settings):
        return problem
    if home == status.me.site:
        return problems.bad_settings(f"The home must be another site, and this is {quoted(home)}")
    if home not in status.known_sites():
        return problems.site_not_found(home)
    answer = await management.ask_home(home, new, _CHECK_S_MAX)
    if isinstance(answer, Problem):
        return answer

    # A site that has only just been linked has no outbox until the log has recorded it.
    def is_recorded() -> bool:
        return home in status.state.sites and status.state.sites[home].is_known

    return None if await waiting.until(is_recorded, _CHECK_S_MAX) else problems.site_not_found(home)


async def check_move_target(management: Management, target: Queue) -> None:
    """A move cannot stop for a queue at another site, so that must keep all that it is sent."""
    if (home := target.settings.home) is None:
        return
    answer = await management.ask_home(home, target, _CHECK_S_MAX)
    if isinstance(answer, Problem):
        raise MeshMQError(answer)
    if answer.discards:
        message = (
            f"At site {quoted(home)}, queue {quoted(target.name_at_home)} drops its oldest "
            "or keeps only last values, so it could lose some of these. Nothing was moved."
        )
        raise MeshMQError(Problem("invalid-setting", message, "Move them to another queue."))


async def describe_home(management: Management, queue: Queue) -> Document:
    """Return what a remote queue's document says of its home: how it is, or why that is unknown."""
    if (home := queue.settings.home) is None:
        return {}
    answer = await management.ask_home(home, queue, _STATUS_S_MAX)
    if isinstance(answer, Problem):
        return {"home_problem": asdict(answer)}
    return {"home_status": asdict(answer)}

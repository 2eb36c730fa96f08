"""Moves a whole backlog to another queue, a bounded share in each request. Raises MeshMQError."""

import asyncio
import re
from functools import partial
from typing import NamedTuple

from meshmq import topics
from meshmq.errors import MeshMQError, Problem, invalid, quoted
from meshmq_node.admin.services.management import Document, Management
from meshmq_node.admin.services.queues import refuse_read_only
from meshmq_node.admin.services.remote_queues import check_move_target
from meshmq_node.delivery.scanning import browsing
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.statemachine import commands, problems
from meshmq_node.statemachine.access.rights import EVERYTHING
from meshmq_node.statemachine.apply import backlog_moves
from meshmq_node.statemachine.apply.backlog_moves import Source
from meshmq_node.statemachine.effects import Moved
from meshmq_node.statemachine.queues.backlog import Backlog
from meshmq_node.statemachine.queues.kinds import QueueKind, kind_of
from meshmq_node.statemachine.queues.ranges import NO_END

_MOVING_S = 1.0  # A request starts no further step after this long.
_QUIET_S = 2.0  # Once a site has confirmed nothing for this long, nothing is on its way there.
_POLL_S = 0.05


class _Cursor(NamedTuple):
    """The sequences that have yet to move. Later arrivals are past `end`, so every move ends."""

    queue_id: int
    start: int
    end: int

    def __str__(self) -> str:
        return f"{self.queue_id}-{self.start}-{self.end}"


class BacklogMoves:
    def __init__(self, management: Management, gateway: Gateway) -> None:
        self._management = management
        self._gateway = gateway
        self._status = management.status

    async def move(
        self, tenant: str, name: str, target: str, given: str | None, *, dry_run: bool
    ) -> Document:
        """`given` is the cursor of an earlier answer, or None to start with all that is held."""
        await self._management.catch_up()
        source = self._checked_source(tenant, name, target)
        if given is None:
            queue = self._management.find_tenant(tenant).queues[target]
            await check_move_target(self._management, queue)
        whole = _Cursor(source.place[2], source.backlog.lowest, source.backlog.end)
        cursor, moved = whole if given is None else _parse(given), Moved(0, None)
        self._backlog(tenant, name, cursor)
        if not dry_run:
            cursor, moved = await self._move_some(tenant, name, target, cursor)
        backlog = self._backlog(tenant, name, cursor)
        # Few messages are outside the cursor, so counting those is quick however deep the rest is.
        passed, later = _count(backlog, 0, cursor.start), _count(backlog, cursor.end, NO_END)
        left, problem = backlog.count - passed - later, moved.problem
        return {
            "to": target,
            "moved": moved.count,
            "left": left,
            "passed_over": passed,
            "arrived": later,
            "problem": problem and self._explained(problem, tenant),
            "more": problem is None and left > 0,
            "cursor": str(cursor),
            "dry_run": dry_run,
        }

    def _checked_source(self, tenant: str, name: str, target: str) -> Source:
        topics.check_queue_name(target)
        refuse_read_only(target)
        state, queues = self._status.state, self._management.find_tenant(tenant).queues
        if state.version == 1:
            raise MeshMQError(self._gateway.upgrade_unfinished("way to move a whole backlog"))
        if not kind_of(name).is_browsable:
            raise MeshMQError(problems.not_for_endpoints("browsed"))
        source = backlog_moves.find_source(state, tenant, name)
        if source is None or target not in queues:
            raise MeshMQError(problems.queue_not_found(name if source is None else target))
        if (problem := backlog_moves.obstacle(source, queues[target])) is not None:
            raise MeshMQError(problem)
        return source

    async def _move_some(
        self, tenant: str, name: str, target: str, cursor: _Cursor
    ) -> tuple[_Cursor, Moved]:
        step = partial(commands.MoveBacklog, tenant, name, cursor.queue_id, target)
        if kind_of(name) is QueueKind.OUTBOX:
            await self._management.commit(step([], False))
            if not await self._falls_quiet(tenant, name, cursor):
                return cursor, Moved(0, None)
        now, count = asyncio.get_running_loop().time, 0
        deadline = now() + _MOVING_S
        while True:
            backlog, reader = self._backlog(tenant, name, cursor), self._management.reader
            job = browsing.next_to_move(reader, backlog, cursor.start, cursor.end)
            messages, end = await self._management.read(job)
            if backlog is not self._backlog(tenant, name, cursor):
                return cursor, Moved(count, None)  # A snapshot has replaced what was being read.
            result = await self._management.commit(step(messages, end == cursor.end))
            moved = result if isinstance(result, Moved) else Moved(0, None)
            count += moved.count
            if moved.problem is not None:
                is_passing = moved.problem == backlog_moves.HOLD_LAPSED
                return cursor, Moved(count, None if is_passing else moved.problem)
            cursor = cursor._replace(start=end)
            if end == cursor.end or now() >= deadline:
                return cursor, Moved(count, None)

    async def _falls_quiet(self, tenant: str, name: str, cursor: _Cursor) -> bool:
        """Wait for the confirmation of what a held outbox had sent, which must not move too.

        Returns False if confirmations are still coming, so that the caller can report progress.
        """
        if QueueKind.OUTBOX.short_name(name) not in self._status.routes.sites:
            return True
        now = asyncio.get_running_loop().time
        started_at = changed_at = now()
        oldest = self._backlog(tenant, name, cursor).lowest
        while oldest < cursor.end and now() < changed_at + _QUIET_S:
            await asyncio.sleep(_POLL_S)
            before, oldest = oldest, self._backlog(tenant, name, cursor).lowest
            if oldest != before and (changed_at := now()) > started_at + _MOVING_S:
                return False
        return True

    def _backlog(self, tenant: str, name: str, cursor: _Cursor) -> Backlog:
        source = backlog_moves.find_source(self._status.state, tenant, name)
        if source is None or source.place[2] != cursor.queue_id:
            message = f"Queue {quoted(name)} was deleted since the move began."
            raise MeshMQError(Problem("queue-not-found", message, "Start again with no cursor."))
        return source.backlog

    def _explained(self, problem: Problem, tenant: str) -> Document:
        problem = self._gateway.publishers.explain(problem, tenant, EVERYTHING)
        return {"code": problem.code, "message": problem.message, "remedy": problem.remedy}


def _parse(text: str) -> _Cursor:
    if found := re.fullmatch("([0-9]{1,18})-([0-9]{1,18})-([0-9]{1,18})", text):
        cursor = _Cursor(*map(int, found.groups()))
        if cursor.start <= cursor.end:
            return cursor
    message = f"{quoted(text)} is not the cursor of a move. Nothing was changed."
    raise invalid("setting", message, "Pass that of the last answer, or none to start.")


def _count(backlog: Backlog, start: int, end: int) -> int:
    return sum(stop - first for first, stop in backlog.held.within(start, end))

"""Showing the site's standby, choosing its mode, and promoting it. Methods raise MeshMQError."""

import asyncio
from datetime import UTC, datetime
from functools import partial

import msgspec

from meshmq.errors import MeshMQError, Problem, outcome_unknown
from meshmq.futures import resolve
from meshmq_node.admin.services.management import Document
from meshmq_node.cluster.membership import MembershipManager
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.cluster.site_frames import SetMode, Swap, TakeOver
from meshmq_node.cluster.standby import problems
from meshmq_node.cluster.standby.roles import SETTLING_S
from meshmq_node.cluster.standby.standby import Standby
from meshmq_node.cluster.standby.takeover import ATTEMPT_S
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.transport import waiting

_ELECTION_S_MAX = 2.0
_REPLY_S_MAX = 3.0
_ROLL_CALL_S_MAX = 1.5
_TAKEOVER_ATTEMPTS_MAX = 4

_UNFINISHED = outcome_unknown("The promotion did not finish in time")


class StandbyManagement:
    """Nothing here waits for the log before it acts, since a site may be unable to commit."""

    def __init__(
        self,
        gateway: Gateway,
        status: NodeStatus,
        membership_manager: MembershipManager,
        standby: Standby,
    ) -> None:
        self._gateway = gateway
        self._status = status
        self._membership_manager = membership_manager
        self._standby = standby
        self._is_promoting = False

    def show(self) -> Document:
        self._gateway.wake()
        document: Document = msgspec.to_builtins(self._standby.view())
        return document

    async def set_mode(self, *, is_async: bool) -> Document:
        await self._wait_for_leader()
        if self._status.state.version < 2:
            raise MeshMQError(self._gateway.upgrade_unfinished("standby"))
        await self._ask(SetMode(is_async))

        def is_set() -> bool:
            return (
                self._membership_manager.membership.is_async == is_async and self._status.is_ready
            )

        if not await waiting.until(is_set, waiting.ANSWER_S_MAX):
            raise MeshMQError(outcome_unknown("The site did not confirm the mode in time"))
        return self.show()

    async def promote(self, *, force: bool, dry_run: bool) -> Document:
        if self._is_promoting:
            raise MeshMQError(problems.UNDER_WAY)
        if not self._status.membership.standbys:
            raise MeshMQError(problems.NO_STANDBY)
        warnings = self._what_may_be_lost() if force else []
        if not dry_run:
            self._is_promoting = True
            try:
                await (self._take_over() if force else self._swap())
            finally:
                self._is_promoting = False
        return self.show() | {"warnings": warnings, "dry_run": dry_run}

    async def _swap(self) -> None:
        status, before = self._status, self._status.membership
        if before.is_swapping:
            raise MeshMQError(problems.UNDER_WAY)
        await self._wait_for_leader()
        await self._ask(Swap(before.standbys))

        def is_promoted() -> bool:
            return self._membership_manager.membership.voters == before.standbys

        def is_over() -> bool:
            is_applied = self._membership_manager.membership == status.membership
            return is_applied and not status.membership.is_swapping and status.is_ready

        for stage in (lambda: status.membership.is_swapping or is_promoted(), is_over):
            if not await waiting.until(stage, waiting.ANSWER_S_MAX):
                raise MeshMQError(_UNFINISHED)
        if not is_promoted():
            raise MeshMQError(problems.CALLED_OFF)
        await asyncio.sleep(SETTLING_S)  # So that the caller's next promotion is not refused.

    async def _take_over(self) -> None:
        """An attempt fails if a log grows meanwhile. It stops the logs, so the next succeeds."""
        status, old = self._status, self._status.me.incarnation
        await self._call_the_roll()
        for attempt in range(_TAKEOVER_ATTEMPTS_MAX):
            if attempt and isinstance(self._standby.takeover.choose(), Problem):
                raise MeshMQError(problems.HALF_DONE)
            await self._ask(TakeOver(old))
            if await waiting.until(lambda: status.me.incarnation != old, ATTEMPT_S):
                break

        def is_live() -> bool:
            return status.state.incarnation == status.me.incarnation != old and status.is_ready

        if not await waiting.until(is_live, waiting.ANSWER_S_MAX):
            raise MeshMQError(_UNFINISHED)

    async def _call_the_roll(self) -> None:
        """Count only the nodes that speak now, since an attempt cannot be taken back.

        A node that has frozen or been cut off still looks connected for some seconds.
        """
        positions = self._standby.takeover.positions
        expected = set(positions)
        positions.clear()
        await waiting.until(lambda: expected <= positions.keys(), _ROLL_CALL_S_MAX)

    def _what_may_be_lost(self) -> list[str]:
        if isinstance(chosen := self._standby.takeover.choose(), Problem):
            raise MeshMQError(chosen)
        (node, position), view = chosen, self._standby.view()
        name = self._status.membership.by_id[node].name
        time = datetime.fromtimestamp(position.time_ms / 1000, UTC)
        said = [
            f"The standby's longest log, on {name}, ends at entry {position.last[1]:,}, "
            f"written about {time:%Y-%m-%d %H:%M:%S} UTC."
        ]
        if view.mode == "sync" and not self._standby.takeover.is_in_doubt:
            said.append(
                "The mode was sync, so no accepted message is lost, unless somebody chose async "
                "while the standby was out of reach."
            )
        else:
            mode = "was async" if view.mode == "async" else "had yet to be confirmed as sync"
            said.append(
                f"The mode {mode}, so whatever the site accepted after that is lost until it is "
                "salvaged from an old node's folder. Whatever was acknowledged after that will be "
                "delivered again."
            )
        if self._status.leader is not None:
            said.append("The primary region is in reach: without --force, it would keep running.")
        said.append(f"{', '.join(view.primary)} will be fenced, and the site will have no standby.")
        return said

    async def _wait_for_leader(self) -> None:
        if not await waiting.until(lambda: self._status.leader, _ELECTION_S_MAX):
            raise MeshMQError(problems.PRIMARY_UNREACHABLE)

    async def _ask(self, request: SetMode | Swap | TakeOver) -> None:
        answer: asyncio.Future[Problem | None] = asyncio.get_running_loop().create_future()
        self._gateway.wake()
        self._standby.ask(request, partial(resolve, answer))
        # A node that takes over stops speaking to the old generation, perhaps before it answers.
        old = self._status.me.incarnation
        await waiting.until(
            lambda: answer.done() or self._status.me.incarnation != old, _REPLY_S_MAX
        )
        if answer.done() and (problem := answer.result()) is not None:
            raise MeshMQError(problem)
        if not answer.done() and not isinstance(request, TakeOver):
            raise MeshMQError(
                problems.PRIMARY_SILENT if self._status.leader is None else waiting.unanswered()
            )

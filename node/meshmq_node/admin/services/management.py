"""The base of every management operation: commit a change, read, and wait for propagation."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from meshmq import futures
from meshmq.errors import MeshMQError, Problem, invalid
from meshmq_node.admin.services import pattern_checks
from meshmq_node.cluster.admission import Done
from meshmq_node.cluster.change_requests import NO_QUORUM, ChangeRequest
from meshmq_node.cluster.message_reader import MessageReader
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.cluster.propagation_barrier import PropagationBarrier
from meshmq_node.delivery.scanning.jobs import Job, Jobs, Value
from meshmq_node.federation.remote_queues.frames import HomeStatus
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.gateway.security import permissions
from meshmq_node.statemachine import commands, problems
from meshmq_node.statemachine.apply import preconditions
from meshmq_node.statemachine.effects import Result
from meshmq_node.statemachine.entries import fault_in
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.semp_notes import OVERTAKEN
from meshmq_node.statemachine.state import ObjectName
from meshmq_node.statemachine.tenant import Tenant
from meshmq_node.transport import waiting

_SITES_S_MAX = 3.0
_FRESH_S_MAX = 1.0
_READING_S_MAX = 300.0
_ATTEMPTS_MAX = 50

Document = dict[str, Any]  # A JSON object, such as the body of a response.
Planned = TypeVar("Planned", bound=commands.Command)


class Management:
    """Async access to the node's core, shared by all the services. Methods raise MeshMQError."""

    def __init__(
        self,
        gateway: Gateway,
        status: NodeStatus,
        spreading: PropagationBarrier,
        jobs: Jobs,
        reader: MessageReader,
    ) -> None:
        self.status = status
        self.reader = reader  # For making the jobs that `read` runs.
        self._gateway = gateway
        self._propagation = spreading
        self._jobs = jobs

    async def catch_up(self) -> None:
        """Return once this node has applied every change that the site has answered."""
        await self._ask(self._request().catch_up, lambda: NO_QUORUM)

    async def commit(self, command: commands.Command) -> Result:
        # msgspec checks ranges only when it decodes, so settings built in code are checked here.
        if (fault := fault_in(command)) is not None:
            raise invalid("setting", f"A setting is out of range. {fault}. Nothing was changed.")
        pattern_checks.check_command(self.status.state, command)
        request = self._request()
        return await self._ask(partial(request.commit, command), request.timed_out)

    def require_unchanged(self, subject: ObjectName) -> None:
        """Have the request's change refused if the object's settings change before it is made.

        That is needed if the change is worked out from them. A caller's own condition still holds.
        """
        request, state = self._request(), self.status.state
        if problem := request.precondition and preconditions.refusal(state, request.precondition):
            raise MeshMQError(problem)
        if (tag := preconditions.entity_tag(state, subject)) is not None:
            request.precondition = commands.Precondition(subject, (tag,), None)

    async def audit_start(self) -> None:
        """Write an audit entry ahead of a change that is not a command, such as a node's removal.

        A command carries its own audit entry, but such a change has nowhere to put one.
        """
        if (entry := self._request().audit) is not None:
            begun = commands.Audit([replace(entry, outcome="begun")])
            await self._ask(
                partial(self._gateway.change_request().commit, begun), lambda: NO_QUORUM
            )

    def _request(self) -> ChangeRequest:
        return permissions.REQUEST.get() or self._gateway.change_request()

    async def _ask(self, start: Callable[[Done], None], timed_out: Callable[[], Problem]) -> Result:
        await waiting.room_in_log(self._gateway)
        self._gateway.wake()
        result: Result = await waiting.callback(start, timed_out)
        if isinstance(result, Problem):
            raise MeshMQError(result)
        return result

    async def commit_planned(self, plan: Callable[[], Awaitable[Planned]]) -> Planned:
        """Commit the command that `plan` builds, and build it again if the state changes first."""
        for _ in range(_ATTEMPTS_MAX):
            command = await plan()
            try:
                await self.commit(command)
                return command
            except MeshMQError as error:
                if error.code != OVERTAKEN.code:
                    raise
        raise MeshMQError(OVERTAKEN)

    async def read(self, job: Job[Value]) -> Value:
        """Run a job that reads from disk. The job must have been made from the present state."""
        future: asyncio.Future[Value | Problem] = asyncio.get_running_loop().create_future()
        self._gateway.wake()
        self._jobs.start(job, lambda value: futures.resolve(future, value))
        try:
            result = await asyncio.wait_for(future, _READING_S_MAX)
        except TimeoutError:
            message = f"Reading took over {_READING_S_MAX:g} s. Nothing was changed."
            result = Problem("overloaded", message, "Ask for less, or try again later.")
        finally:
            job.close()
        if isinstance(result, Problem):
            raise MeshMQError(result)
        return result

    async def try_catch_up(self) -> bool:
        """Try for at most a second to catch up with the site, and return whether that worked."""
        if self.status.leader is not None:
            with contextlib.suppress(TimeoutError, MeshMQError):
                async with asyncio.timeout(_FRESH_S_MAX):
                    await self.catch_up()
                    return True
        return False

    async def wait_for_sites(self, version: int) -> list[str]:
        """Wait briefly for other sites to hold this version of this site's subscriptions.

        Return the names of the sites that do not hold it yet.
        """
        await self.wait_for_nodes()
        await waiting.until(lambda: not self._pending_sites(version, reachable=True), _SITES_S_MAX)
        return self._pending_sites(version)

    async def wait_for_nodes(self) -> None:
        """Wait until the site's other nodes have applied what this node has.

        Any node may promote a direct message into a queue, so all must know of a change before it
        is reported as done.
        """
        self._gateway.wake()
        spread = asyncio.Event()
        self._propagation.wait(self.status.applied_index, spread.set)
        await spread.wait()  # The core gives up on slow nodes within seconds.

    async def ask_home(self, home: str, remote: Queue, seconds: float) -> HomeStatus | Problem:
        """Return how a remote queue is at its home, or why this site cannot use it."""
        facts = home, remote.tenant, remote.name_at_home, seconds
        return await waiting.callback(partial(self._gateway.queues.ask_home, *facts))

    def upgrade_unfinished(self, feature: str) -> Problem:
        return self._gateway.upgrade_unfinished(feature)

    def find_tenant(self, name: str) -> Tenant:
        if name not in self.status.state.tenants:
            raise MeshMQError(problems.tenant_not_found(name))
        return self.status.state.tenants[name]

    def _pending_sites(self, version: int, *, reachable: bool = False) -> list[str]:
        names = self.status.routes.sites if reachable else self.status.known_sites()
        held = {name: site.holds_version for name, site in self.status.state.sites.items()}
        return [name for name in names if held.get(name, 0) < version]

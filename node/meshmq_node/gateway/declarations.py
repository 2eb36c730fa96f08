"""Lets AMQP 0-9-1's clients declare, purge and delete queues. This is `Gateway.declarations`.

Each call answers through `done`, perhaps at once. `connection` is 16 random bytes, which tell a
client's connection from every other, and prove that it owns its exclusive queues.
"""

from base64 import urlsafe_b64encode
from collections.abc import Callable
from hashlib import blake2b
from itertools import count
from typing import NamedTuple

from meshmq import topics
from meshmq.errors import InvalidInput, Problem, quoted
from meshmq_node.base.exchange_topics import RESERVED_PREFIX
from meshmq_node.cluster.admission import ClientKey
from meshmq_node.cluster.batching import Batcher
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.delivery.binding import Finished
from meshmq_node.gateway import queue_arguments
from meshmq_node.gateway.queue_arguments import QueueRequest as QueueRequest
from meshmq_node.gateway.security.access import Access
from meshmq_node.gateway.security.login import Login
from meshmq_node.statemachine.access import declaring
from meshmq_node.statemachine.access.rights import may_not_use
from meshmq_node.statemachine.declared import commands
from meshmq_node.statemachine.effects import Counted, Result
from meshmq_node.statemachine.settings import QueueSettings

_GENERATED_PREFIX = "amq.gen-"


class QueueCounts(NamedTuple):
    name: str
    messages: int  # Those that no consumer holds.
    consumers: int


class Declarations:
    def __init__(
        self,
        status: NodeStatus,
        batcher: Batcher,
        access: Access,
        wake: Callable[[], None],
    ) -> None:
        self._status = status
        self._batcher = batcher
        self._access = access
        self._wake = wake
        self._serials = count()
        self._owners: dict[bytes, ClientKey] = {}  # The connections that have exclusive queues.
        self._known_owners: set[bytes] | None = None  # The site's record of them, as last seen.

    def declare(
        self,
        login: Login,
        request: QueueRequest,
        connection: bytes,
        done: Callable[[QueueCounts | Problem], None],
    ) -> None:
        self._wake()
        name = request.name or ("" if request.is_passive else self._generated_name(connection))

        def answered(result: Counted | Problem) -> None:
            if request.exclusive and not request.is_passive and connection not in self._owners:
                # The connection has closed, and a repeat of the command may have followed that.
                self._batcher.submit(commands.ReleaseQueues(connection), source=login.client)
            if isinstance(result, Problem):
                done(result)
            else:
                done(QueueCounts(name, result.messages, result.consumers))

        if request.is_passive:
            denial = declaring.refuse_passive_queue(self._access.rights(login), name)
            command = commands.InspectQueue(login.tenant, name, connection)
            self._commit(login, command, denial, None, answered)
            return
        try:
            _check_name(name, is_generated=not request.name)
            declaration, changes = queue_arguments.translate(request)
        except InvalidInput as error:
            done(error.problem)
            return
        rights, denial = self._access.rights(login), None
        if not rights.is_unlimited:
            settings = changes.applied_to(QueueSettings())
            address = settings.dead_letter_exchange, settings.dead_letter_routing_key
            denial = declaring.refuse_queue(rights, name, *address)
        if request.exclusive and denial is None:
            self._owners[connection] = login.client
        declare = commands.DeclareQueue(
            login.tenant, name, connection, login.user, declaration, changes
        )
        action = f"declare queue {name}" if queue_arguments.is_lasting(declaration) else None
        self._commit(login, declare, denial, action, answered)

    def _generated_name(self, connection: bytes) -> str:
        digest = blake2b(b"%d" % next(self._serials), key=connection, digest_size=16).digest()
        return _GENERATED_PREFIX + urlsafe_b64encode(digest).decode().rstrip("=")

    def purge(
        self, login: Login, name: str, connection: bytes, done: Callable[[int | Problem], None]
    ) -> None:
        """Delete the messages that no consumer holds. `done` gets their number."""
        self._wake()
        denial = None if self._access.rights(login).may_use(name) else may_not_use(name)
        self._destroy(login, commands.PurgeWaiting(login.tenant, name, connection), denial, done)

    def delete(
        self,
        login: Login,
        name: str,
        if_unused: bool,
        if_empty: bool,
        connection: bytes,
        done: Callable[[int | Problem], None],
    ) -> None:
        """`done` gets the number of messages that waited, which is 0 if there was no such queue."""
        self._wake()
        denial = declaring.refuse_name(self._access.rights(login), "delete queue", name)
        command = commands.DeleteDeclared(login.tenant, name, connection, if_unused, if_empty)
        self._destroy(login, command, denial, done)

    def _destroy(
        self,
        login: Login,
        command: commands.PurgeWaiting | commands.DeleteDeclared,
        denial: Problem | None,
        done: Callable[[int | Problem], None],
    ) -> None:
        queue = self._status.state.find_queue(login.tenant, command.queue)
        declaration = queue.declaration if queue else None
        is_audited = declaration is None or queue_arguments.is_lasting(declaration)
        verb = "purge" if isinstance(command, commands.PurgeWaiting) else "delete"
        self._commit(
            login,
            command,
            denial,
            f"{verb} queue {command.queue}" if is_audited else None,
            lambda result: done(result if isinstance(result, Problem) else result.messages),
            may_destroy=queue is not None and queue.backlog.count > 0,
        )

    def _commit(
        self,
        login: Login,
        command: commands.DeclaredCommand,
        denial: Problem | None,
        action: str | None,
        done: Callable[[Counted | Problem], None],
        *,
        may_destroy: bool = False,
    ) -> None:
        """With an `action`, a change is audited. Short-lived queues are too many for that."""
        if problem := self._access.pause(login) or denial:
            done(self._access.refuse(login, problem))
            return

        def answered(result: Result) -> None:
            if isinstance(result, Counted | Problem):
                done(result)

        auditor = self._access.auditor
        auditor.commit_declaration(login, command, action, answered, may_destroy=may_destroy)

    def is_quorum(self, login: Login, name: str) -> bool:
        queue = self._status.state.find_queue(login.tenant, name)
        return queue is not None and queue.declaration is not None and queue.declaration.is_quorum

    def release(self, login: Login, connection: bytes, done: Finished | None = None) -> None:
        """Call when a connection closes. Its exclusive queues are deleted."""
        finish = done or (lambda problem: None)
        if self._owners.pop(connection, None) is None:
            finish(None)
            return
        self._wake()
        self._batcher.submit(
            commands.ReleaseQueues(connection),
            lambda result: finish(result if isinstance(result, Problem) else None),
            source=login.client,
        )

    def step(self) -> None:
        """Claim the exclusive queues again if the site has presumed this node to be lost."""
        boot = self._status.state.boots.get(self._status.me.id)
        if boot is not None and boot.owners is not self._known_owners:
            self._known_owners = boot.owners
            for connection, source in self._owners.items():
                self._batcher.submit(commands.KeepQueues(connection), source=source)


def _check_name(name: str, *, is_generated: bool) -> None:
    topics.check_queue_name(name)
    if name.startswith(RESERVED_PREFIX) and not is_generated:
        message = (
            f"The queue name {quoted(name)} starts with {RESERVED_PREFIX!r}, which is reserved."
        )
        remedy = "Nothing was declared. Choose another name, or leave it empty."
        raise InvalidInput(Problem("queue-protected", message, remedy))

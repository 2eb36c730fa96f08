"""What a client may do with exchanges and bindings. This is `Gateway.exchanges`."""

from collections.abc import Callable

from meshmq.errors import InvalidInput, Problem
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.delivery.binding import Finished
from meshmq_node.gateway.security.access import Access
from meshmq_node.gateway.security.login import Login
from meshmq_node.statemachine.access import declaring
from meshmq_node.statemachine.exchanges import checks, problems
from meshmq_node.statemachine.exchanges.commands import (
    AddBinding,
    DeleteExchange,
    ExchangeCommand,
    PutExchange,
    RemoveBinding,
)
from meshmq_node.statemachine.exchanges.settings import ExchangeBinding, ExchangeSettings

# Removing what is not there succeeds, so that a client can repeat it.
_ABSENT = problems.NOT_FOUND, "queue-not-found"


class Exchanges:
    def __init__(
        self,
        status: NodeStatus,
        access: Access,
        *,
        wake: Callable[[], None],
        flush: Callable[[Login, Finished], None],
        reach_sites: Callable[[Callable[[], None]], None],
    ) -> None:
        self._status = status
        self._access = access
        self._wake = wake
        self._flush = flush
        self._reach_sites = reach_sites

    def settings(self, login: Login, name: str) -> ExchangeSettings | None:
        """Return what this node knows of an exchange, without checking rights or catching up."""
        tenant = self._status.state.tenants.get(login.tenant)
        exchange = None if tenant is None else tenant.exchanges.by_name.get(name)
        return None if exchange is None else exchange.settings

    def find(
        self, login: Login, name: str, done: Callable[[ExchangeSettings | Problem], None]
    ) -> None:
        """Look an exchange up, once this node has every change that the site has answered."""

        def look(problem: Problem | None) -> None:
            done(problem or self.settings(login, name) or problems.not_found(name))

        refusal = declaring.refuse_passive_exchange(self._access.rights(login), name)
        if problem := self._refusal(login, refusal):
            done(problem)
        else:
            self._flush(login, look)

    def declare(self, login: Login, name: str, settings: ExchangeSettings, done: Finished) -> None:
        try:
            checks.check_exchange(name, settings)
        except InvalidInput as error:
            done(error.problem)
            return
        refusal = declaring.refuse_exchange(self._access.rights(login), name, settings.alternate)
        command = PutExchange(login.tenant, name, settings, is_declaration=True)
        self._change(login, refusal, command, f"declare exchange {name}", done)

    def delete(self, login: Login, name: str, if_unused: bool, done: Finished) -> None:
        refusal = declaring.refuse_name(self._access.rights(login), "delete exchange", name)
        command = DeleteExchange(login.tenant, name, if_unused)
        self._change(login, refusal, command, f"delete exchange {name}", _unless_absent(done))

    def bind(
        self, login: Login, binding: ExchangeBinding, connection: bytes, done: Finished
    ) -> None:
        """If the exchange is shared with other sites, this waits briefly until they know."""

        def bound(problem: Problem | None) -> None:
            source = self.settings(login, binding.source)
            if problem is None and source is not None and source.mesh and self._status.state.sites:
                self._reach_sites(lambda: done(None))
            else:
                done(problem)

        refusal = declaring.refuse_binding(self._access.rights(login), binding)
        command = AddBinding(login.tenant, binding, connection)
        self._change(login, refusal, command, self._action(login, "bind", binding), bound)

    def unbind(
        self, login: Login, binding: ExchangeBinding, connection: bytes, done: Finished
    ) -> None:
        refusal = declaring.refuse_binding(self._access.rights(login), binding)
        command = RemoveBinding(login.tenant, binding, connection)
        action = self._action(login, "unbind", binding)
        self._change(login, refusal, command, action, _unless_absent(done))

    def _action(self, login: Login, verb: str, binding: ExchangeBinding) -> str | None:
        """Return None for a queue that goes with its client, which would flood the audit log."""
        name, noun = binding.destination, "exchange" if binding.to_exchange else "queue"
        queue = None if binding.to_exchange else self._status.state.find_queue(login.tenant, name)
        if queue is not None and (queue.settings.auto_delete or queue.connection):
            return None
        return f"{verb} {noun} {name}, exchange {binding.source}, key {binding.key}"

    def _refusal(self, login: Login, problem: Problem | None) -> Problem | None:
        return self._access.pause(login) or (problem and self._access.refuse(login, problem))

    def _change(
        self,
        login: Login,
        refusal: Problem | None,
        command: ExchangeCommand,
        action: str | None,
        done: Finished,
    ) -> None:
        self._wake()
        if problem := self._refusal(login, refusal):
            done(problem)
            return
        self._access.auditor.commit_declaration(
            login,
            command,
            action,
            lambda result: done(result if isinstance(result, Problem) else None),
        )


def _unless_absent(done: Finished) -> Finished:
    return lambda problem: done(None if problem and problem.code in _ABSENT else problem)

"""Publishes together the persistent messages that one login posts in a turn of the event loop.

A connection posts only one message at a time, but an application has many connections. As one
command, their messages share its checks, its timer, and much of its work on every node.
"""

import asyncio
from collections import deque

from msgspec import Struct

from meshmq.envelope import message_id
from meshmq.errors import Problem
from meshmq.futures import resolve
from meshmq.wire import Outcome
from meshmq_node.gateway.gateway import Gateway, Login
from meshmq_node.statemachine.commands import IdempotencyKey
from meshmq_node.transport import waiting

# The log's limits count a message only once it is submitted, so little may wait before that.
_GATHERED_BYTES_MAX = 2**17


class Receipt(Struct):
    """The answer to a post that was accepted."""

    id: str | None
    queues: int
    sites: int


class _Group:
    def __init__(self, login: Login, mandatory: bool, key: IdempotencyKey | None = None) -> None:
        self.login = login
        self._mandatory = mandatory
        self._key = key
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(waiting.ANSWER_S_MAX, self._time_out)
        self._envelopes: list[bytes] = []
        self._unanswered: deque[asyncio.Future[Receipt | Problem]] = deque()

    def add(self, packed: bytes) -> asyncio.Future[Receipt | Problem]:
        self._envelopes.append(packed)
        self._unanswered.append(answer := self._loop.create_future())
        return answer

    def submit(self, gateway: Gateway) -> None:
        envelopes, self._envelopes = self._envelopes, []
        gateway.publishers.publish(
            self.login,
            envelopes,
            self._answered,
            mandatory=self._mandatory,
            idempotency_key=self._key,
        )

    def _time_out(self) -> None:
        self._answered(waiting.unanswered())

    def _answered(self, answer: list[Outcome] | Problem) -> None:
        unanswered = self._unanswered
        if isinstance(answer, Problem):
            while unanswered:
                resolve(unanswered.popleft(), answer)
        elif unanswered:  # Otherwise the requests have been told that their outcome is unknown.
            for outcome in answer:
                for offset in range(outcome.count):
                    resolve(unanswered.popleft(), outcome.problem or _receipt(outcome, offset))
        if not unanswered:
            self._timer.cancel()


def _receipt(outcome: Outcome, offset: int) -> Receipt:
    own_id = message_id(outcome.incarnation, outcome.index, outcome.ordinal + offset)
    return Receipt(own_id, outcome.queues, outcome.sites)


class PublishGroups:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._gathering: dict[tuple[str, str, str, bool], _Group] = {}
        self._gathered_bytes = 0

    def publish(
        self, login: Login, packed: bytes, mandatory: bool, idempotency_key: IdempotencyKey | None
    ) -> asyncio.Future[Receipt | Problem]:
        """Return the message's answer, which comes within a bounded time."""
        if idempotency_key is not None:  # A key applies to a whole command.
            alone = _Group(login, mandatory, idempotency_key)
            answer = alone.add(packed)
            alone.submit(self._gateway)
            return answer
        answer = self._group_for(login, mandatory).add(packed)
        self._gathered_bytes += len(packed)
        if self._gathered_bytes >= _GATHERED_BYTES_MAX:
            self._submit()
        return answer

    def _group_for(self, login: Login, mandatory: bool) -> _Group:
        name = login.tenant, login.user, login.client_id, mandatory
        if (group := self._gathering.get(name)) is not None:
            if group.login == login:
                return group
            self._submit()  # The same name may come with another address, password or token.
        if not self._gathering:
            asyncio.get_running_loop().call_soon(self._submit)
        group = self._gathering[name] = _Group(login, mandatory)
        return group

    def _submit(self) -> None:
        groups, self._gathering, self._gathered_bytes = self._gathering, {}, 0
        for group in groups.values():
            group.submit(self._gateway)

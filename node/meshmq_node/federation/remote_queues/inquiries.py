"""Asks a home site whether this one may use a queue of it, and how that queue is."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import msgspec

from meshmq.errors import Problem, quoted
from meshmq_mesh.frames import Subject
from meshmq_mesh.router import Router
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.federation.remote_queues.frames import Answer, HomeStatus, Question

Told = Callable[[HomeStatus | Problem], None]

_REPEAT_S = 0.5


@dataclass(slots=True)
class _Inquiry:
    home: str
    question: Question
    told: Told
    repeat_at: float
    ends_at: float


class Inquiries:
    def __init__(self, status: NodeStatus, router: Router) -> None:
        self._status = status
        self._router = router
        self._numbers = count(1)
        self._open: dict[tuple[int, int], _Inquiry] = {}

    def ask(self, home: str, tenant: str, queue: str, seconds: float, told: Told) -> None:
        """`told` is called within `seconds`, or at once if there is no route to the site."""
        me, now = self._status.me, self._status.clock.now
        token = me.starts, next(self._numbers)  # An answer may arrive after a restart.
        question = Question(me.id, token, tenant, queue)
        self._open[token] = _Inquiry(home, question, told, now, now + seconds)

    def receive(self, home: str, answer: Answer) -> None:
        inquiry, result = self._open.get(answer.token), answer.status or answer.problem
        if inquiry is not None and inquiry.home == home and result is not None:
            self._open.pop(answer.token).told(result)

    def step(self) -> None:
        if not self._open:
            return
        now = self._status.clock.now
        for token, inquiry in list(self._open.items()):
            if now >= inquiry.ends_at or inquiry.home not in self._status.routes.sites:
                self._open.pop(token).told(self._silence(inquiry.home))
            elif now >= inquiry.repeat_at:
                inquiry.repeat_at = now + _REPEAT_S
                payload = msgspec.msgpack.encode(inquiry.question)
                self._router.send_to_site(inquiry.home, Subject.QUEUES, payload, urgent=True)

    def _silence(self, home: str) -> Problem:
        routes = self._status.routes
        path = routes.sites[home].path if home in routes.sites else ()
        # A node of the first release neither answers nor relays, and its advert has no `dials`.
        if old := [each for each in path if routes.representatives[each].dials is None]:
            return Problem(
                "upgrade-unfinished",
                f"Site {quoted(old[0])} is at version 1, which can neither serve nor relay a "
                "remote queue. Nothing was changed.",
                "Start every node of that site on the new release.",
            )
        return Problem(
            "site-unreachable",
            f"The home, site {quoted(home)}, {'did not answer' if path else 'cannot be reached'}.",
            "`meshmq mesh` shows its state. Try again when it is back.",
        )

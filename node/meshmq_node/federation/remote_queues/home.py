"""What a node does for other sites that use its site's queues: sessions, leases and answers."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import msgspec
import structlog

from meshmq.errors import InvalidInput, Problem
from meshmq_mesh.frames import Subject
from meshmq_mesh.router import Router
from meshmq_node.cluster.batching import Batcher
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.delivery.consumers import Consumers
from meshmq_node.federation.remote_queues import frames
from meshmq_node.federation.remote_queues.channel import window_bytes
from meshmq_node.statemachine.commands import Barrier
from meshmq_node.statemachine.effects import Result
from meshmq_node.statemachine.sites import remote_queues

if TYPE_CHECKING:
    from meshmq_node.federation.remote_queues.home_session import HomeSession

log = structlog.get_logger()

_SESSIONS_MAX = 1024
_QUESTIONS_MAX = 1024


class Home:
    """A session begins at the leader, and stays at that node for as long as it can be reached.

    So a change of leader disturbs a remote consumer no more than it does a local one.
    """

    def __init__(
        self, status: NodeStatus, router: Router, batcher: Batcher, consumers: Consumers
    ) -> None:
        self.sessions: dict[tuple[str, str], HomeSession] = {}  # By the other end's site and node.
        self._status = status
        self._router = router
        self._batcher = batcher
        self._consumers = consumers
        # The answers that wait for the next barrier, by who asked. All of them share one entry.
        self._unanswered: dict[object, Callable[[], None]] = {}
        self._has_barrier = False

    def receive(self, site: str, frame: frames.ToHome) -> None:
        key, body, now = (site, frame.node), frame.body, self._status.clock.now
        session = self.sessions.get(key)
        if session is not None and frame.session > session.id:
            self.sessions.pop(key).close()  # A node opens a session only after it ended the last.
            session = None
        if session is None and self._may_open(site, frame):
            # Imported here, so that a node that serves no remote consumer never loads that code.
            from meshmq_node.federation.remote_queues.home_session import HomeSession

            parts = self._status, self._router, self._batcher, self._consumers
            session = self.sessions[key] = HomeSession(site, frame.node, frame.session, *parts)
        if session is None or session.id != frame.session:
            return
        if isinstance(body, frames.Over):
            self.sessions.pop(key).close()
        elif session.is_ended:
            session.end()
        elif isinstance(body, frames.Renew):
            session.heard_at = now
            self._unanswered[key] = partial(session.renew, body.asked_at)
        else:
            session.channel.receive(body, now)

    def _may_open(self, site: str, frame: frames.ToHome) -> bool:
        """The other node keeps trying. Its site's import list must be known, even if retired."""
        body, known = frame.body, self._status.state.sites.get(site)
        return (
            isinstance(body, frames.Segment)
            and (body.number, body.taken) == (0, 0)
            and frame.session.home_starts == self._status.me.starts
            and len(self.sessions) < _SESSIONS_MAX
            and self._status.can_commit
            and known is not None
            and bool(known.incarnation)
        )

    def receive_question(self, site: str, question: frames.Question) -> None:
        if len(self._unanswered) < len(self.sessions) + _QUESTIONS_MAX:
            key = site, question.node, question.token
            self._unanswered[key] = partial(self._answer, site, question)

    def _answer(self, site: str, question: frames.Question) -> None:
        found = self._find(site, question)
        result = (None, found) if isinstance(found, Problem) else (found, None)
        payload = msgspec.msgpack.encode(frames.Answer(question.token, *result))
        self._router.send_to_site(site, Subject.QUEUES, payload, urgent=True, node=question.node)

    def _find(self, site: str, question: frames.Question) -> frames.HomeStatus | Problem:
        state = self._status.state
        if state.version == 1:
            return remote_queues.HOME_NOT_UPGRADED
        queue = state.find_queue(question.tenant, question.queue)
        if queue is None:
            return remote_queues.not_at_home(question.queue)
        if problem := remote_queues.refusal(queue, question.queue, site):
            return problem
        backlog, here = queue.backlog, self._status.me.site
        return frames.HomeStatus(
            queue.settings.access,
            backlog.count,
            backlog.bytes,
            queue.in_flight.count,
            state.now_ms - backlog.arrival_ms(backlog.lowest) if backlog.count else None,
            queue.epoch,
            len(queue.consumers),
            sorted({each.site or here for each in queue.consumers if each.epoch}),
            queue.settings.overflow == "drop-oldest" or queue.settings.last_value != "none",
        )

    def step(self) -> None:
        if not (self.sessions or self._unanswered):
            return
        now, window = self._status.clock.now, window_bytes(len(self.sessions))
        for key, session in list(self.sessions.items()):
            if now - session.heard_at >= frames.LAPSED_AFTER_S:
                if session.proxies:
                    log.warning("the lease of another site's consumers ran out", peer_site=key[0])
                self.sessions.pop(key).close()
                continue
            session.window_bytes = window
            try:
                session.step()
            except InvalidInput as error:
                log.warning("ended a site's consumers", peer_site=key[0], reason=str(error))
                session.end()
        if self._unanswered and not self._has_barrier:
            answers, self._unanswered, self._has_barrier = list(self._unanswered.values()), {}, True
            self._batcher.submit(Barrier(), partial(self._passed, answers))

    def _passed(self, answers: list[Callable[[], None]], result: Result) -> None:
        self._has_barrier = False
        for answer in () if isinstance(result, Problem) else answers:
            answer()

    def flush(self) -> None:
        for session in self.sessions.values():
            if not session.is_ended:
                session.channel.flush(self._status.clock.now)

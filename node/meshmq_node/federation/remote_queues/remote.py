"""This node's consumers of remote queues. It does for them what `Consumers` does for the rest."""

from collections import Counter, deque
from itertools import count

import structlog

from meshmq.errors import InvalidInput, Problem, quoted, stale_epoch
from meshmq.wire import RANGES_PER_FRAME_MAX, MessageDisposition
from meshmq_mesh.router import Router
from meshmq_node.cluster.message_reader import WORK_PER_STEP, MessageReader
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.delivery.binding import AtHome, Binding, Finished
from meshmq_node.delivery.consumers import Consumers
from meshmq_node.federation.remote_queues import frames
from meshmq_node.federation.remote_queues.channel import window_bytes
from meshmq_node.federation.remote_queues.remote_session import Answered, RemoteSession
from meshmq_node.statemachine import problems
from meshmq_node.statemachine.apply.consumer_commands import STALE
from meshmq_node.statemachine.commands import Redeem
from meshmq_node.statemachine.queues.ranges import Range
from meshmq_node.statemachine.state import State

log = structlog.get_logger()

_DELIVERY_WORK = 3072


class Remote:
    def __init__(
        self, status: NodeStatus, router: Router, reader: MessageReader, consumers: Consumers
    ) -> None:
        self.sessions: dict[str, RemoteSession] = {}  # By home.
        self.lapses: Counter[str] = Counter()  # Leases that ran out under an active consumer.
        self._status = status
        self._router = router
        self._reader = reader
        self._consumers = consumers
        self._serials = count(1)
        self._checked = 0, 0  # The boot and `users_version` when the queues were last looked up.

    @property
    def bindings(self) -> list[Binding]:
        return [each.binding for one in self.sessions.values() for each in one.consumers.values()]

    @property
    def _window(self) -> int:
        return window_bytes(sum([len(each.consumers) for each in self.sessions.values()]))

    def _session(self, home: str) -> RemoteSession:
        if home not in self.sessions:
            now = self._status.clock.now
            self.sessions[home] = RemoteSession(home, next(self._serials), self._router, now)
        return self.sessions[home]

    def bind(self, binding: Binding) -> None:
        """Take over a binding whose queue has turned out to be remote."""
        queue = self._status.state.find_queue(binding.tenant, binding.queue)
        if queue is None or (home := queue.settings.home) is None:
            binding.sink.ended(problems.queue_deleted(binding.queue))  # Later in the same entry.
            return
        binding.at_home = AtHome(home, queue.name_at_home, queue.id)
        self._session(home).bind(binding, binding.at_home, self._window)

    def _holder(self, binding: Binding) -> RemoteSession | None:
        session = self.sessions.get(binding.at_home.site) if binding.at_home else None
        return session if session is not None and binding.number in session.consumers else None

    def credit_changed(self, binding: Binding) -> None:
        if (session := self._holder(binding)) is not None:
            consumer = session.consumers[binding.number]
            consumer.credit_changed()
            session.due[consumer] = None

    def cancel(self, binding: Binding) -> None:
        if (session := self._holder(binding)) is not None:
            session.channel.post(frames.Cancel(binding.number))
            session.due[session.consumers[binding.number]] = None

    def settle(
        self,
        binding: Binding,
        epoch: int,
        disposition: MessageDisposition,
        ranges: list[Range],
        done: Finished | None,
    ) -> None:
        def settled(result: Problem | int | None) -> None:
            if done is not None:
                problem = result if isinstance(result, Problem) else None
                is_stale = problem is not None and problem.code == STALE.code
                done(stale_epoch(binding.queue, epoch) if is_stale else problem)

        session = self._holder(binding)
        if session is None or not epoch or epoch != binding.epoch:
            settled(STALE)
            return
        ranges = binding.take_unsettled(ranges)
        request, last = session.expect(settled if done else None), session.channel.newest
        settle = frames.Settle(binding.number, epoch, disposition, ranges, request)
        if isinstance(last, frames.Settle) and _may_join(last, settle):
            _join(last, settle)
        elif ranges or request:
            session.channel.post(settle)

    def unbind(
        self,
        binding: Binding,
        done: Finished | None,
        seen: list[Range] | None,
        is_interrupted: bool,
    ) -> None:
        """Like `Consumers.unbind`. If the home never answers, its lease ends the consumer there."""
        finish = done or (lambda problem: None)
        if (session := self._holder(binding)) is None:
            finish(None)
            return
        is_stopping, epoch = self._consumers.is_stopping, binding.epoch
        failed = binding.take_unsettled([] if is_stopping else seen)
        session.forget(binding)
        request = session.expect((lambda _: finish(None)) if done else None)
        unbind = frames.Unbind(
            binding.number, epoch, failed, is_interrupted or is_stopping, request
        )
        session.channel.post(unbind)

    def redeem(self, command: Redeem, done: Answered) -> bool:
        """Pass a pull's receipt on, if it names a node of another site. Returns whether it does."""
        advert = self._router.link_state.adverts.get(command.node)
        if advert is None or advert.site == self._status.me.site:
            return False
        session = self._session(advert.site)
        receipt = command.node, command.consumer, command.ticket, command.sequence
        if request := session.expect(done):
            session.channel.post(frames.Redeem(command.tenant, *receipt, command.verdict, request))
        return True

    def end_unauthorised(self) -> None:
        for binding in self.bindings:
            if binding.refusal and (problem := binding.refusal()):
                self._end(binding, problem)

    def _end(self, binding: Binding, problem: Problem) -> None:
        if self._holder(binding) is not None:  # Ending one consumer may close its whole connection.
            self.unbind(binding, None, [], True)
            binding.sink.ended(problem)

    def _end_orphans(self, state: State) -> None:
        """End the consumers whose remote queues have gone, or now stand for others."""
        for binding in self.bindings:
            if (at_home := binding.at_home) is None:
                continue
            queue = state.find_queue(binding.tenant, binding.queue, at_home.queue_id)
            if queue is None:
                self._end(binding, problems.queue_deleted(binding.queue))
            elif (queue.settings.home, queue.name_at_home) != (at_home.site, at_home.queue):
                message = f"Queue {quoted(queue.name)} was given another home."
                self._end(binding, Problem("queue-replaced", message, "Consume it again."))

    def receive(self, home: str, frame: frames.FromHome) -> None:
        if (session := self.sessions.get(home)) is not None and session.id == frame.session:
            session.receive(frame.body, self._status.clock.now)

    def step(self) -> bool:
        """Returns whether more could be sent at once."""
        if not self.sessions:
            return False
        state, now = self._status.state, self._status.clock.now
        if self._checked != (revision := (self._status.boot, state.users_version)):
            self._checked = revision
            self._end_orphans(state)
        for session in list(self.sessions.values()):
            if now >= session.lease_ends_at:
                self._lapse(session)
            elif session.must_end() or session.is_idle(now):
                self._replace(session)
            else:
                try:
                    session.step(now)
                except InvalidInput as error:
                    log.warning(
                        "ignored a site's letter", peer_site=session.home, reason=str(error)
                    )
                    self._replace(session)
        return self._pump()

    def _lapse(self, session: RemoteSession) -> None:
        if any(each.binding.epoch for each in session.consumers.values()):
            self.lapses[session.home] += 1
            log.warning("the lease on a site's queues ran out", peer_site=session.home)
        self._replace(session, is_unanswered=True)

    def _replace(self, old: RemoteSession, *, is_unanswered: bool = False) -> None:
        old.end()
        for consumer in list(old.consumers.values()) if is_unanswered else ():
            consumer.stop_waiting()
        window = self._window
        del self.sessions[old.home]
        for consumer in old.consumers.values():
            if not consumer.binding.is_cancelled:
                self._session(old.home).bind(consumer.binding, consumer.at_home, window)

    def _pump(self) -> bool:
        work_max, window, has_more = self._reader.work + WORK_PER_STEP, self._window, False
        for session in list(self.sessions.values()):
            ready = deque(session.due)
            while ready and self._reader.work < work_max:
                if (consumer := ready.popleft()).may_be_sent:
                    self._reader.work += consumer.send_some() + _DELIVERY_WORK
                    ready.append(consumer)
            # Those whose turn had not come go first in the next step.
            due, session.due = dict.fromkeys(ready) | session.due, {}
            for consumer in due:
                if session.consumers.get(consumer.binding.number) is not consumer:
                    continue
                if consumer.is_waiting:
                    session.due[consumer] = None
                consumer.regulate(window)
                if not session.node:
                    consumer.stop_waiting()
            has_more |= any(each.may_be_sent for each in session.due)
        return has_more

    def flush(self) -> None:
        for session in self.sessions.values():
            if session.node:
                session.channel.flush(self._status.clock.now)


def _may_join(first: frames.Settle, second: frames.Settle) -> bool:
    return (
        (first.consumer, first.epoch, first.request) == (second.consumer, second.epoch, 0)
        and first.disposition is second.disposition
        and len(first.ranges) + len(second.ranges) <= RANGES_PER_FRAME_MAX
    )


def _join(first: frames.Settle, second: frames.Settle) -> None:
    """Make one command of two, since some protocols settle each message by itself."""
    first.request = second.request
    for start, end in second.ranges:
        if first.ranges and first.ranges[-1][1] == start:
            start = first.ranges.pop()[0]
        first.ranges.append((start, end))

"""The consumers' end of a session with one node of a home site, and its lease."""

from collections.abc import Callable

import msgspec

from meshmq import wire
from meshmq.errors import Problem, outcome_unknown, quoted
from meshmq_mesh import remote_checks
from meshmq_mesh.frames import Origin, Subject
from meshmq_mesh.router import Router
from meshmq_node.delivery.binding import AtHome, Binding
from meshmq_node.federation.remote_queues import frames
from meshmq_node.federation.remote_queues.channel import Channel
from meshmq_node.federation.remote_queues.remote_consumer import RemoteConsumer

Answered = Callable[[Problem | int | None], None]

_REQUESTS_MAX = 2**17
_IDLE_S = 2.0  # A client that pulls in a loop finds the session still open.


class RemoteSession:
    """While the home cannot be reached, `node` is empty, and the consumers stand by."""

    def __init__(self, home: str, serial: int, router: Router, now: float) -> None:
        link_state = router.link_state
        routes = link_state.routes
        head = routes.representatives[home] if home in routes.sites else None
        self.home = home
        self.node = head.node if head else ""
        self.id = frames.SessionId(
            link_state.own.version[0], serial, head.version[0] if head else 0
        )
        self.channel = Channel(router, home, self._send)
        self.consumers: dict[int, RemoteConsumer] = {}
        # The consumers that have deliveries waiting, or whose room or credit may have changed.
        self.due: dict[RemoteConsumer, None] = {}
        # The first lease needs no grant, since the home has begun no epoch in this session yet.
        self.lease_ends_at = now + frames.LEASE_S
        self._router = router
        self._is_over = False
        self._renewed_at = self._used_at = now
        self._renewals: list[frames.Renewed] = []
        self._requests: dict[int, Answered] = {}
        self._last_request = 0

    def _send(
        self, body: frames.Segment | frames.Renew | frames.Over, _: Origin | None = None
    ) -> None:
        if self.node:
            frame = frames.ToHome(self._router.link_state.own.node, self.id, body)
            is_urgent = not (isinstance(body, frames.Segment) and body.items)
            payload = msgspec.msgpack.encode(frame)
            self._router.send_to_site(
                self.home, Subject.QUEUES, payload, urgent=is_urgent, node=self.node
            )

    def bind(self, binding: Binding, at_home: AtHome, window: int) -> None:
        at_home.node = self.node
        consumer = RemoteConsumer(binding, at_home, self.channel, window)
        self.consumers[binding.number] = consumer
        self.due[consumer] = None

    def forget(self, binding: Binding) -> None:
        if (consumer := self.consumers.pop(binding.number, None)) is not None:
            self.due.pop(consumer, None)
            consumer.clear()

    def expect(self, done: Answered | None) -> int:
        """Return the number for a request, or 0 if it is to have no answer from the home."""
        if done is None:
            return 0
        if not self.node or len(self._requests) >= _REQUESTS_MAX:
            done(self._unanswered())
            return 0
        self._last_request += 1
        self._requests[self._last_request] = done
        return self._last_request

    def _unanswered(self) -> Problem:
        return outcome_unknown(f"The queue's home, site {quoted(self.home)}, did not answer")

    def receive(self, body: frames.Segment | frames.Renewed | frames.Over, now: float) -> None:
        if isinstance(body, frames.Segment):
            self.channel.receive(body, now)
        elif isinstance(body, frames.Over):
            self._is_over = True
        elif self.lease_ends_at < body.asked_at + frames.LEASE_S and body.asked_at <= now:
            self._renewals.append(body)

    def must_end(self) -> bool:
        """Whether a new session would do better. A cut link may return within the lease."""
        link_state = self._router.link_state
        routes = link_state.routes
        if self.home not in routes.sites:
            return self._is_over
        if self._is_over or self.node not in routes.reachable:
            return True
        return link_state.adverts[self.node].version[0] != self.id.home_starts

    def is_idle(self, now: float) -> bool:
        if self.consumers or self._requests or (self.node and self.channel.held_bytes):
            self._used_at = now
        return now - self._used_at >= _IDLE_S

    def end(self) -> None:
        """Tell every client that it is inactive, and only then the home."""
        for consumer in list(self.consumers.values()):
            consumer.enter(0)
        while self._requests:
            self._requests.pop(next(iter(self._requests)))(self._unanswered())
        self._send(frames.Over())
        self.node = ""

    def step(self, now: float) -> None:
        """Call only while the lease lasts. Raises InvalidInput."""
        while (items := self.channel.take()) is not None:
            for event in wire.decode(frames.events, items):
                self._perform(event)
        while self._renewals and self._renewals[0].needs <= self.channel.taken:
            renewal = self._renewals.pop(0)
            self.lease_ends_at = max(self.lease_ends_at, renewal.asked_at + frames.LEASE_S)
            for number, consumer in self.consumers.items():
                consumer.at_home.has_rivals = number in renewal.rivalled
                consumer.at_home.has_standby = renewal.rivalled.get(number, False)
        if now - self._renewed_at >= frames.RENEWAL_S:
            self._renewed_at = now
            self._send(frames.Renew(now))

    def _perform(self, event: frames.Event) -> None:
        if isinstance(event, frames.Done):
            if (done := self._requests.pop(event.request, None)) is not None:
                done(event.result)
            return
        if (consumer := self.consumers.get(event.consumer)) is None:
            return  # The client has left, and the Unbind is on its way.
        self.due[consumer] = None
        if isinstance(event, frames.Deliver):
            for stamp, envelopes in event.runs:
                remote_checks.check_run(stamp, envelopes)
            consumer.receive(event)
        elif isinstance(event, frames.Activity):
            consumer.at_home.number = event.number
            consumer.enter(event.epoch)
        elif isinstance(event, frames.Started):
            consumer.start()
        elif isinstance(event, frames.Drained):
            consumer.home_drained(event.request)
        else:
            self.forget(consumer.binding)
            consumer.binding.sink.ended(event.problem)

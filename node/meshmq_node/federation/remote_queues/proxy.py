"""A consumer that a node of the home site binds for a client at another site."""

from functools import partial
from typing import Protocol

from meshmq.envelope import StampedRun
from meshmq.errors import Problem
from meshmq_node.delivery.binding import Binding
from meshmq_node.delivery.consumers import Consumers
from meshmq_node.delivery.link_credit import LinkCredit
from meshmq_node.federation.remote_queues import frames
from meshmq_node.federation.remote_queues.channel import Channel
from meshmq_node.federation.remote_queues.screen import Screen
from meshmq_node.statemachine.effects import DeliveryHistory


class Session(Protocol):
    """What a proxy needs of the session that it belongs to."""

    site: str
    channel: Channel
    screen: Screen
    proxies: dict[int, "Proxy"]

    @property
    def has_room(self) -> bool: ...

    def lift_fence(self, binding: Binding, epoch: int) -> None: ...

    def lift_fence_once_told(self, binding: Binding, epoch: int) -> None: ...


class Proxy:
    """A `ConsumerSink` that posts all that it is given to the session."""

    def __init__(self, session: Session, consumers: Consumers, request: frames.Bind) -> None:
        self.limit_bytes = request.limit_bytes
        self.binding = binding = Binding(
            request.tenant, request.queue, request.credit, request.client_id, self, request.selector
        )
        binding.site, binding.ticket = session.site, request.ticket
        binding.screen = None if session.screen.is_open else session.screen.passes
        # A pull is metered too, only to learn when it has had all that the queue has for it.
        binding.link_credit = LinkCredit() if request.is_metered or request.ticket else None
        self._session = session
        self._consumers = consumers
        self._number = request.consumer
        self._last_epoch = request.last_epoch
        self._epoch = 0
        self._sent = self._sent_bytes = 0

    def bind(self) -> None:
        self._consumers.bind(self.binding)
        if self.binding.ticket:
            started = partial(self._session.channel.post, frames.Started(self._number))
            self._consumers.link_credits.allow(self.binding, self.binding.credit, started)

    def allow(self, request: frames.Allow) -> None:
        drained = partial(self._session.channel.post, frames.Drained(self._number, request.request))
        allowance = max(request.limit - self._sent, 0)
        self._consumers.link_credits.allow(
            self.binding, allowance, drained if request.request else None
        )

    def cancel(self) -> None:
        self.binding.is_cancelled = True
        self._consumers.cancel(self.binding, lambda _: None)

    @property
    def has_room(self) -> bool:
        return self._sent_bytes < self.limit_bytes and self._session.has_room

    def started(self) -> None:
        if self._last_epoch:
            self._session.lift_fence(self.binding, self._last_epoch)
        if not self.binding.ticket:
            self._session.channel.post(frames.Started(self._number))

    def epoch_changed(self, epoch: int) -> None:
        self._session.channel.post(frames.Activity(self._number, epoch, self.binding.number))
        self._enter(epoch)
        if (link_credit := self.binding.link_credit) and self.binding.ticket:
            link_credit.allowance = self.binding.credit  # A pull starts afresh in each epoch.

    def deliver(
        self, runs: list[StampedRun], epoch: int, sequence: int, history: DeliveryHistory
    ) -> None:
        pieces = self._session.screen.by_origin(runs)
        for at, (origin, some) in enumerate(pieces, 1):
            has_more = at < len(pieces) or bool(self.binding.unsent)
            weight, count = frames.weight_of(some), sum([len(each) for _, each in some])
            delivery = frames.Deliver(self._number, sequence, history, some, has_more)
            self._session.channel.post(delivery, weight, origin)
            sequence += count
            self._sent += count
            self._sent_bytes += weight

    def ended(self, problem: Problem) -> None:
        del self._session.proxies[self._number]
        self._session.channel.post(frames.Ended(self._number, problem))
        self._enter(0)

    def _enter(self, epoch: int) -> None:
        if self._epoch and not self.binding.ticket:
            self._session.lift_fence_once_told(self.binding, self._epoch)
        self._epoch = epoch

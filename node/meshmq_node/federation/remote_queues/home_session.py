"""The home's end of a session: it binds, settles and unbinds for one node of another site."""

from collections import deque
from functools import partial

import msgspec

from meshmq import wire
from meshmq.errors import InvalidInput, Problem
from meshmq_mesh.frames import Origin, Subject
from meshmq_mesh.router import Router
from meshmq_node.base.selectors import compile_selector
from meshmq_node.cluster.batching import Batcher
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.delivery.binding import Binding
from meshmq_node.delivery.consumers import Consumers
from meshmq_node.federation.remote_queues import frames
from meshmq_node.federation.remote_queues.channel import WINDOW_BYTES_MAX, Channel
from meshmq_node.federation.remote_queues.proxy import Proxy
from meshmq_node.federation.remote_queues.screen import Screen
from meshmq_node.statemachine import commands, problems
from meshmq_node.statemachine.apply.consumer_commands import STALE
from meshmq_node.statemachine.effects import Result
from meshmq_node.statemachine.queues.kinds import QueueKind
from meshmq_node.statemachine.sites import remote_queues

_PROXIES_MAX = 20_000


class HomeSession:
    def __init__(
        self,
        site: str,
        node: str,
        session_id: frames.SessionId,
        status: NodeStatus,
        router: Router,
        batcher: Batcher,
        consumers: Consumers,
    ) -> None:
        self.site = site
        self.id = session_id
        self.heard_at = status.clock.now  # No lease that it has been granted began after this.
        # An ended session sends nothing more, but keeps its consumers until the other end has let
        # go of them.
        self.is_ended = False
        self.window_bytes = WINDOW_BYTES_MAX
        self.channel = Channel(router, site, self._send)
        state = status.state
        self.screen = Screen(state.remote_sites.policy, state.sites[site], status.routes)
        self.proxies: dict[int, Proxy] = {}
        self._node = node
        self._status = status
        self._router = router
        self._batcher = batcher
        self._consumers = consumers
        # Epochs that have ended, each after the `end` of the channel that tells the other site so.
        self._untold: deque[tuple[int, Binding, int]] = deque()

    @property
    def has_room(self) -> bool:
        return self.channel.held_bytes < self.window_bytes and not self.is_ended

    def _send(
        self, body: frames.Segment | frames.Renewed | frames.Over, origin: Origin | None = None
    ) -> None:
        payload = msgspec.msgpack.encode(frames.FromHome(self.id, body))
        is_urgent = not (isinstance(body, frames.Segment) and body.items)
        self._router.send_to_site(
            self.site, Subject.QUEUES, payload, urgent=is_urgent, node=self._node, origin=origin
        )

    def end(self) -> None:
        self.is_ended = True
        self._send(frames.Over())

    def close(self) -> None:
        """Call once the other end has let go, as it has when its lease has run out."""
        self.is_ended = True
        for proxy in self.proxies.values():
            self._consumers.unbind(proxy.binding, seen=[], is_interrupted=True, has_let_go=True)
        for _, binding, epoch in self._untold:
            self.lift_fence(binding, epoch)

    def renew(self, asked_at: float) -> None:
        """Call once this node has applied an entry that was made after the request came.

        Whatever the site had done to the consumers by then has been posted. Anything later fences
        their queues for longer than the lease that this grants.
        """
        if self.is_ended:
            return
        state, rivalled = self._status.state, {}
        for number, proxy in self.proxies.items():
            queue = state.find_queue(proxy.binding.tenant, proxy.binding.queue)
            if queue is not None and len(queue.consumers) > 1:
                rivalled[number] = queue.is_exclusive
        self._send(frames.Renewed(asked_at, self._untold[-1][0] if self._untold else 0, rivalled))

    def lift_fence(self, binding: Binding, epoch: int) -> None:
        command = commands.LiftFence(binding.tenant, binding.queue, epoch)
        self._batcher.submit(command, source=binding.source)

    def lift_fence_once_told(self, binding: Binding, epoch: int) -> None:
        self._untold.append((self.channel.end, binding, epoch))

    def step(self) -> None:
        """Call before this node's consumers are sent anything. Raises InvalidInput."""
        if self.is_ended:
            return
        state, routes, origin = self._status.state, self._status.routes, self.channel.waiting_origin
        is_cut_off = origin and self.site in routes.sites and not routes.towards(self.site, origin)
        # In a new session, the consumers are handed only what may reach them now.
        if is_cut_off or not self.screen.is_current(
            state.remote_sites.policy, state.sites[self.site]
        ):
            self.end()
            return
        if self.screen.follow(routes):
            for proxy in self.proxies.values():
                self._consumers.examiner.examine_again(proxy.binding)
        while self._untold and self._untold[0][0] <= self.channel.confirmed:
            self.lift_fence(*self._untold.popleft()[1:])
        while not self._batcher.is_full() and (items := self.channel.take()) is not None:
            for request in wire.decode(frames.requests, items):
                self._perform(request)

    def _perform(self, request: frames.Request) -> None:
        if isinstance(request, frames.Bind):
            self._bind(request)
            return
        if isinstance(request, frames.Redeem):
            self._redeem(request)
            return
        proxy = self.proxies.get(request.consumer)  # None if the home has just ended it.
        if isinstance(request, frames.Settle):
            self._settle(proxy, request)
        elif isinstance(request, frames.Unbind):
            self._unbind(proxy, request)
        elif proxy is not None and isinstance(request, frames.Allow):
            proxy.allow(request)
        elif proxy is not None and isinstance(request, frames.Room):
            proxy.limit_bytes = request.limit_bytes
        elif proxy is not None and isinstance(request, frames.Cancel):
            proxy.cancel()

    def _bind(self, request: frames.Bind) -> None:
        if request.consumer in self.proxies:
            return
        if problem := self._refusal(request):
            self.channel.post(frames.Ended(request.consumer, problem))
            return
        proxy = self.proxies[request.consumer] = Proxy(self, self._consumers, request)
        proxy.bind()

    def _refusal(self, request: frames.Bind) -> Problem | None:
        """Find what must not reach the log. The state machine checks the rest."""
        state = self._status.state
        if len(self.proxies) >= _PROXIES_MAX:
            return problems.too_many("remote consumers of one node at one home", _PROXIES_MAX)
        if state.version == 1:
            return remote_queues.HOME_NOT_UPGRADED
        if request.tenant not in state.tenants:
            return remote_queues.not_at_home(request.queue)
        try:
            if request.selector:
                compile_selector(request.selector)
        except InvalidInput as error:
            return error.problem
        return None

    def _settle(self, proxy: Proxy | None, request: frames.Settle) -> None:
        done = partial(self._answer, request.request) if request.request else None
        if proxy is not None:
            facts = request.epoch, request.disposition, request.ranges
            self._consumers.settle(proxy.binding, *facts, done)
        elif done is not None:
            done(STALE)

    def _unbind(self, proxy: Proxy | None, request: frames.Unbind) -> None:
        if proxy is None:
            self._answer(request.request, None)
            return
        del self.proxies[request.consumer]
        self._consumers.unbind(
            proxy.binding,
            partial(self._answer, request.request),
            seen=request.failed if request.epoch == proxy.binding.epoch else [],
            is_interrupted=request.is_interrupted,
            has_let_go=True,
        )

    def _redeem(self, request: frames.Redeem) -> None:
        if self._status.state.version == 1:
            self._answer(request.request, remote_queues.HOME_NOT_UPGRADED)
            return
        receipt = request.node, request.consumer, request.ticket, request.sequence
        self._batcher.submit(
            commands.Redeem(request.tenant, *receipt, request.disposition, self.site),
            partial(self._answer, request.request),
            source=(request.tenant, QueueKind.OUTBOX.queue_name(self.site)),
        )

    def _answer(self, request: int, result: Result) -> None:
        if request:
            answer = result if isinstance(result, Problem | int) else None
            self.channel.post(frames.Done(request, answer))

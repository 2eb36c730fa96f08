"""The one interface through which every protocol's clients reach the node. No I/O.

Answers come as callbacks, in the order of the requests that they answer.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from meshmq import topics
from meshmq.errors import Problem, Refused
from meshmq.wire import MessageDisposition, QueueDeclaration, ReplayRequest
from meshmq_consensus.disk import BackgroundWorker
from meshmq_node.base.address_filter import Network
from meshmq_node.base.context import InlineWorker
from meshmq_node.base.listeners import Listeners
from meshmq_node.base.memory import Account
from meshmq_node.base.selectors import compile_selector
from meshmq_node.cluster.admission import SITE, Source
from meshmq_node.cluster.change_requests import ChangeRequest
from meshmq_node.cluster.log_view import Viewpoint
from meshmq_node.cluster.message_reader import NS_PER_WORK
from meshmq_node.core.node import Core
from meshmq_node.delivery.consumers import Binding, ConsumerSink, Finished
from meshmq_node.delivery.link_credit import Meter
from meshmq_node.delivery.mqtt_sessions import Sessions
from meshmq_node.delivery.scanning import browsing, replays
from meshmq_node.delivery.scanning.browsing import Page, Query
from meshmq_node.delivery.scanning.jobs import Job, Value
from meshmq_node.delivery.subscribers import SUBSCRIPTIONS_MAX, Subscriber, SubscriberSink
from meshmq_node.gateway.publishers import Publishers
from meshmq_node.gateway.queries import Queries
from meshmq_node.gateway.security import endpoints, read_rights
from meshmq_node.gateway.security.access import Access
from meshmq_node.gateway.security.login import Credentials
from meshmq_node.gateway.security.login import Login as Login
from meshmq_node.gateway.security.logins import CheckToken, Logins
from meshmq_node.gateway.security.passwords import Passwords
from meshmq_node.gateway.security.read_rights import GuardedSink
from meshmq_node.statemachine import problems
from meshmq_node.statemachine.access.rights import may_not_use
from meshmq_node.statemachine.access.users import AuditEntry
from meshmq_node.statemachine.commands import Barrier, Redeem, Retire
from meshmq_node.statemachine.effects import Result
from meshmq_node.statemachine.queues.backlog import Backlog
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.queues.ranges import Range
from meshmq_node.statemachine.queues.replay import ReplayPlan
from meshmq_node.statemachine.settings import SUBSCRIPTION_LEVELS_MAX

_UNCHECKED_BYTES_MAX = 2**17


class Gateway:
    def __init__(
        self,
        core: Core,
        wake: Callable[[], None],
        admin_password: str,
        body_bytes_max: int,
        *,
        hasher: BackgroundWorker | None = None,
        check_token: CheckToken = lambda tenant, settings, token, done: done(None),
        key: bytes = b"",
        listeners: Listeners | None = None,
        receiver_networks: Sequence[Network] = (),
    ) -> None:
        """`wake` sets the core's clock, and has it stepped soon. `key` is random."""
        self.core = core
        self.wake = wake
        self.body_bytes_max = body_bytes_max
        self.listeners = listeners or Listeners()
        self.receiver_networks = receiver_networks
        self.memory = core.memory
        self.slowed: Counter[str] = Counter()  # How often a client was made to wait, by the cause.
        self.shed: Counter[str] = Counter()  # Connections that were closed for want of something.
        self.site_name = core.me.site
        self.node_name = core.me.name
        self.node_id = core.me.id
        self.queries = Queries(lambda: core.state, core.me.id, core.sessions.connected_count)
        self.access = Access(core, is_open=not admin_password)
        self.publishers = Publishers(core, self.access, wake, body_bytes_max)
        self._shared_subscribers = read_rights.SharedSubscribers(self.access, core.subscribers)
        self._passwords = Passwords(hasher or InlineWorker(), core.clock, key)
        self.logins = Logins(
            core, self.access.auditor, admin_password, self._passwords, check_token
        )
        self._encoded: tuple[list[bytes], dict[object, Any]] = [], {}
        core.chores.append(self._step)
        core.sessions.may_publish = self._may_publish_will

    def _step(self) -> None:
        self._encoded = [], {}
        self._passwords.step()
        if self.access.step():
            self.core.consumers.review()
            self._shared_subscribers.review()

    def _may_publish_will(self, tenant: str, user: str, topic: str) -> bool:
        login = self.access.login_as(tenant, user, "")
        return self.access.pause(login) is None and self.access.rights(login).may_publish(topic)

    @property
    def wall_ms(self) -> int:
        """This node's wall clock, as of the last `wake` or step."""
        return self.core.clock.wall_ms

    @property
    def log_time_ms(self) -> int:
        """The time of the latest entry that this node has applied."""
        return self.core.state.now_ms

    @property
    def uptime_s(self) -> int:
        return self.core.sessions.uptime_s

    @property
    def has_quorum(self) -> bool:
        """Whether this node knew of a leader lately. A short election does not make it false."""
        return self.core.has_quorum

    @property
    def has_caught_up(self) -> bool:
        """Whether this node has caught up with its site since it last started or fell behind."""
        return self.core.batcher.is_open

    @property
    def can_commit(self) -> bool:
        """If this is false, clients that need the log are better off at another node."""
        return self.core.can_commit

    @property
    def is_ready(self) -> bool:
        """Whether this node can commit, and knows the leader right now."""
        return self.core.is_ready

    @property
    def has_peers(self) -> bool:
        """Whether another node of this site is connected."""
        return bool(self.core.roster.admitted)

    @property
    def node_with_full_disk(self) -> str | None:
        return self.core.roster.full_disk

    @property
    def site_version(self) -> int:
        """The version of the state machine that every node of the site has agreed to run."""
        return self.core.state.version

    def upgrade_unfinished(self, feature: str) -> Problem:
        """Explain that a feature must wait until the site runs a newer `site_version`."""
        return self.core.upgrade.unfinished(feature)

    def count_work(self, cost_ns: int) -> None:
        """Count work done in a long loop, so that the node sends its heartbeats meanwhile."""
        self.core.work.add(cost_ns)

    def is_examining(self, binding: Binding) -> bool:
        """Whether messages in the queue have yet to be tried against the binding's selector."""
        return self.core.consumers.is_examining(binding)

    def is_full(self, client: Source = SITE) -> bool:
        """While it is, protocols stop reading what this client would add to the log."""
        return self.core.batcher.is_full(client)

    def may_need_log(self, size: int) -> bool:
        """Whether a direct message of this size must wait for room, in case a queue wants it.

        A smaller one is taken first, and its client paused only if it was in fact promoted.
        """
        return size > _UNCHECKED_BYTES_MAX and self.core.has_quorum

    def is_behind(self, client: Source) -> bool:
        """Whether some of the client's messages have yet to be offered to direct subscribers."""
        return self.core.fan_out.is_behind(client) or client in self.core.flooders

    def spend(self, cost_ns: int) -> None:
        """A sink says what a delivery has cost it, so that the step ends in time."""
        self.core.fan_out.spent_ns += cost_ns
        self.core.bodies.work += cost_ns // NS_PER_WORK

    def encodings(self, envelopes: list[bytes]) -> dict[object, Any]:
        """Where the sinks that are offered this very list leave what they made of it, to share."""
        if self._encoded[0] is not envelopes:
            self._encoded = envelopes, {}
        return self._encoded[1]

    def inbox_prefix(self, login: Login) -> str:
        """Topics that start so reach this node from anywhere, and only this user may have them."""
        return f"{topics.INBOX_PREFIX}{self.core.me.site}/{self.core.me.id}/{login.user_hash}/"

    @property
    def sessions(self) -> Sessions:
        """MQTT's sessions."""
        self.wake()
        return self.core.sessions

    def log_in(self, credentials: Credentials, done: Callable[[Login | Problem], None]) -> None:
        """Check the credentials and the tenant. A connection then calls `access.enter`."""

        def checked(login: Login | Problem) -> None:
            if isinstance(login, Problem):
                done(login)
            else:
                self.check_tenant(login, lambda problem: done(problem or login))

        self.wake()
        self.logins.check(credentials, checked)

    def check_tenant(self, login: Login, done: Finished) -> None:
        """It may just have been made on another node, so a miss is checked with the site."""

        def look(_: object) -> None:
            is_known = login.tenant in self.core.state.tenants
            done(None if is_known else problems.tenant_not_found(login.tenant))

        if login.tenant in self.core.state.tenants:
            done(None)
        else:
            self.flush(login, look)

    def flush(self, login: Login, done: Finished) -> None:
        """Call back once this node has applied what the site had answered, and this client sent."""
        self.wake()
        self.core.batcher.submit(
            Barrier(),
            lambda result: done(result if isinstance(result, Problem) else None),
            source=login.client if login.tenant in self.core.state.tenants else SITE,
        )

    def subscribe(
        self, login: Login, subscriptions: list[str], sink: SubscriberSink, done: Callable[[], None]
    ) -> Subscriber:
        """`done` is called once it is in effect in the whole site. Raises Refused."""
        for subscription in subscriptions:
            topics.check_subscription(subscription)
        subscriber = self.add_subscriptions(login, subscriptions, self.guard(login, sink))
        if subscriber.is_inbox:
            done()
        else:
            self.core.spreading.wait(0, done)
        return subscriber

    def guard(self, login: Login, sink: SubscriberSink) -> GuardedSink:
        return GuardedSink(self.access, login, sink)

    def add_subscriptions(
        self, login: Login, subscriptions: Sequence[str], sink: GuardedSink
    ) -> Subscriber:
        """They must be well formed. Nothing waits for them to spread. Raises Refused."""
        self.wake()
        if self.core.subscribers.count + len(subscriptions) > SUBSCRIPTIONS_MAX:
            raise Refused(problems.too_many("direct subscriptions on a node", SUBSCRIPTIONS_MAX))
        if (
            self.core.subscribers.levels + topics.level_count(subscriptions)
            > SUBSCRIPTION_LEVELS_MAX
        ):
            raise Refused(
                problems.too_many("levels in a node's subscriptions", SUBSCRIPTION_LEVELS_MAX)
            )
        self.check_subscriptions(login, subscriptions)
        subscriber = Subscriber(login.tenant, tuple(dict.fromkeys(subscriptions)), sink)
        tenant = self.core.state.tenants.get(login.tenant)
        held = self.core.subscribers
        if problem := tenant and self.access.limits.refuse_subscriber(tenant, subscriber, held):
            raise Refused(problem)
        self._shared_subscribers.add(subscriber, login)
        return subscriber

    def check_subscriptions(
        self, login: Login, subscriptions: Sequence[str], *, is_shared: bool = False
    ) -> None:
        """Raises Refused."""
        rights = self.access.rights(login)
        if problem := self.access.pause(login) or rights.refuse_subscriptions(
            subscriptions, is_shared=is_shared
        ):
            raise Refused(self.access.refuse(login, problem))

    def check_queue(self, login: Login, queue: str) -> None:
        """Raises Refused."""
        if not self.access.rights(login).may_use(queue):
            raise Refused(self.access.refuse(login, may_not_use(queue)))

    def unsubscribe(self, subscriber: Subscriber) -> None:
        self.wake()
        self._shared_subscribers.remove(subscriber)

    def bind(
        self,
        login: Login,
        queue: str,
        credit: int,
        sink: ConsumerSink,
        *,
        selector: str = "",
        owner: bytes = b"",
        create: QueueDeclaration | None = None,
        replay: ReplayRequest | None = None,
        ticket: bytes = b"",
        is_metered: bool = False,
    ) -> Binding:
        """The sink hears how it went. Raises Refused.

        `create` makes a temporary queue, which only the same `owner` may bind to again, or a topic
        endpoint. With a `ticket`, the consumer is served once, and is settled by `redeem`. If it
        `is_metered`, it gets only what `allow` gives it.
        """
        self.wake()
        topics.check_queue_name(queue)
        if queue.startswith(topics.OUTBOX_PREFIX):
            raise Refused(problems.queue_protected(queue, "changed or consumed"))
        if selector:
            compile_selector(selector)
        if create is not None:
            for subscription in create.subscriptions:
                topics.check_subscription(subscription, on_queue=True)
            present = self.core.state.find_queue(login.tenant, queue)
            stored = present.settings.subscriptions if present else ()
            topics.check_new_patterns(create.subscriptions, stored)
        binding = Binding(
            login.tenant, queue, credit, login.client_id, sink, selector, owner, create
        )
        binding.ticket, binding.meter = ticket, Meter() if is_metered else None
        binding.viewpoint = Viewpoint(self.core.view)
        binding.refusal = lambda: (
            self.access.pause(login)
            or endpoints.refuse_kind(self.access.rights(login), self.core.state, binding)
            or read_rights.refuse_binding(self.access.rights(login), self.core.state, binding)
            or endpoints.refuse_binding(self.access.rights(login), self.core.state, login, binding)
        )
        if problem := binding.refusal():
            raise Refused(self.access.refuse(login, problem))
        if read_rights.is_filled_by_client(queue):
            binding.readable = partial(read_rights.readable_run, self.access, login, queue)
        if replay is None:
            self.core.consumers.bind(binding)
        else:
            replays.check_request(replay)
            binding.audit = self._open_change(login, f"replay into {queue}").audit
            self._bind_with_replay(login, binding, replay)
        return binding

    def _bind_with_replay(self, login: Login, binding: Binding, request: ReplayRequest) -> None:
        core = self.core

        def planned(plan: ReplayPlan | Problem) -> None:
            if binding.is_closed:
                return
            if isinstance(plan, Problem):
                binding.sink.ended(plan)
            else:
                binding.replay = plan
                core.consumers.bind(binding)

        self._read(
            login, lambda: replays.plan(core.bodies, core.state, binding.tenant, request), planned
        )

    def browse(
        self, login: Login, queue: str, query: Query, done: Callable[[Page | Problem], None]
    ) -> None:
        """Read a page of a queue's messages, and consume none. Raises InvalidInput."""
        topics.check_queue_name(queue)

        def job() -> Job[Page]:
            if not self.access.rights(login).may_use(queue):
                return self.access.refuse(login, may_not_use(queue))
            if (found := self.core.state.find_queue(login.tenant, queue)) is None:
                return problems.queue_not_found(queue)
            if found.is_endpoint:
                return problems.not_for_endpoints("browsed")
            return (yield from self.page(login.tenant, found.backlog, found, query))

        self._read(login, job, done)

    def page(self, tenant: str, backlog: Backlog, queue: Queue | None, query: Query) -> Job[Page]:
        """It checks no rights."""
        memory = Account(self.memory.output, tenant)
        return browsing.page(self.core.bodies, backlog, queue, query, memory)

    def _read(
        self, login: Login, job: Callable[[], Job[Value]], done: Callable[[Value | Problem], None]
    ) -> None:
        """Start a job once this node has applied all that the site had answered."""
        self.flush(
            login, lambda problem: done(problem) if problem else self.core.jobs.start(job(), done)
        )

    def unbind(
        self,
        binding: Binding,
        done: Finished | None = None,
        *,
        seen: list[Range] | None = None,
        is_final: bool = False,
        is_orderly: bool = False,
    ) -> None:
        """The unsettled messages that the client has `seen`, by default all, count as failed.

        With `is_final`, a temporary queue ends at once, and not after its grace period.
        A client that `is_orderly` meant to go, and cannot say which it had only fetched ahead.
        """
        self.wake()
        binding.is_closed = True
        held = list(binding.unsettled) if seen is None else seen
        if is_spared := is_orderly and bool(held):
            seen = [(held[0][0], held[0][0] + 1)]
        self.core.consumers.unbind(
            binding, done, seen=seen, is_final=is_final, is_interrupted=is_spared
        )

    def allow(self, binding: Binding, count: int, drained: Callable[[], None] | None) -> None:
        """A metered consumer may be sent `count` more messages, whatever it was allowed before.

        `drained` is called once it has had all that the site holds for it now, up to that count.
        """
        self.wake()
        self.core.consumers.meters.allow(binding, count, drained)

    def retire(self, login: Login, endpoint: str, done: Finished | None) -> None:
        """Delete a topic endpoint, unless it has a consumer."""
        self.wake()
        finish = done or (lambda problem: None)
        if not self.access.rights(login).may_use(endpoint):
            finish(self.access.refuse(login, may_not_use(endpoint)))
            return
        rights = self.access.rights(login)
        if problem := endpoints.refuse_deletion(rights, self.core.state, login, endpoint):
            finish(self.access.refuse(login, problem))
            return
        request = self._open_change(login, f"delete {endpoint}")
        request.source = login.client  # It must follow the client's Unbind.
        request.commit(
            Retire(login.tenant, endpoint),
            lambda result: finish(result if isinstance(result, Problem) else None),
        )

    def change_request(self, audit: AuditEntry | None = None) -> ChangeRequest:
        """Start a management request that may change the site."""
        return ChangeRequest(self.core, audit)

    def _open_change(self, login: Login, action: str) -> ChangeRequest:
        return self.access.auditor.open_change(login.tenant, login.user, login.source, action)

    def reach_sites(self, done: Callable[[], None]) -> None:
        """Call back once other sites route by our queues' subscriptions, or have had their time."""
        self.wake()
        self.core.spreading.reach_sites(done)

    def redeem(self, login: Login, command: Redeem, done: Callable[[Result], None]) -> None:
        """`done` gets a problem, or how many messages were settled."""
        self.wake()
        self.core.batcher.submit(command, done, source=login.client)

    def settle(
        self,
        binding: Binding,
        epoch: int,
        verdict: MessageDisposition,
        ranges: list[Range],
        done: Finished | None = None,
    ) -> None:
        self.wake()
        self.core.consumers.settle(binding, epoch, verdict, ranges, done)

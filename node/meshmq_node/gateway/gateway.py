"""The one interface through which every protocol's clients reach the node. It does no I/O.

`Gateway` itself logs clients in, manages direct subscriptions, and reports the node's condition.
Its attributes do the rest: `publishers`, `queues`, `declarations`, `exchanges`, `transactions`,
`queries`, `access` and `authenticator`. Answers come as callbacks, in the order of the requests
that they answer.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Final

from meshmq import topics
from meshmq.errors import Problem, Refused
from meshmq_consensus.disk import BackgroundWorker
from meshmq_node.base.address_filter import Network
from meshmq_node.base.context import InlineWorker
from meshmq_node.base.listeners import Listeners
from meshmq_node.cluster.admission import SITE, ClientKey
from meshmq_node.cluster.change_requests import ChangeRequest
from meshmq_node.cluster.message_reader import NS_PER_WORK
from meshmq_node.core.node import Core
from meshmq_node.delivery.binding import Finished
from meshmq_node.delivery.mqtt_sessions import Sessions
from meshmq_node.delivery.subscribers import SUBSCRIPTIONS_MAX, Subscriber, SubscriberSink
from meshmq_node.gateway.declarations import Declarations
from meshmq_node.gateway.exchanges import Exchanges
from meshmq_node.gateway.publishers import Publishers
from meshmq_node.gateway.queries import Queries
from meshmq_node.gateway.queues import Queues
from meshmq_node.gateway.security import read_rights
from meshmq_node.gateway.security.access import Access
from meshmq_node.gateway.security.audit import Auditor
from meshmq_node.gateway.security.authenticator import Authenticator, CheckToken
from meshmq_node.gateway.security.login import Credentials
from meshmq_node.gateway.security.login import Login as Login
from meshmq_node.gateway.security.passwords import Passwords
from meshmq_node.gateway.security.read_rights import GuardedSink
from meshmq_node.gateway.transactions import Transactions
from meshmq_node.statemachine import problems
from meshmq_node.statemachine.access.users import AuditEntry
from meshmq_node.statemachine.commands import Barrier
from meshmq_node.statemachine.settings import SUBSCRIPTION_LEVELS_MAX

_UNCHECKED_BYTES_MAX: Final = 2**17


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
        """`wake` must set the core's clock and schedule a step of the core.

        `key` must be random, because it keys the digests of the passwords that the node caches.
        """
        self._core = core
        self.wake = wake
        self.body_bytes_max = body_bytes_max
        self.listeners = listeners or Listeners()
        self.receiver_networks = receiver_networks
        self.memory = core.memory
        self.slowed: Counter[str] = Counter()  # How often clients were made to wait, by cause.
        self.shed: Counter[str] = Counter()  # Connections closed to protect the node, by cause.
        self.site_name = core.me.site
        self.node_name = core.me.name
        self.node_id = core.me.id
        status = self._status = core.status
        auditor = Auditor(status, core.batcher, self.change_request)
        self.queries = Queries(status, core.sessions.connected_count)
        self.access = Access(status, auditor, is_open=not admin_password)
        self.publishers = Publishers(
            status,
            core.batcher,
            core.fan_out,
            core.router,
            self.access,
            log_memory=core.memory.log,
            body_bytes_max=body_bytes_max,
            wake=wake,
            sent_to_peers=self._note_flooding,
        )
        self.queues = Queues(
            status,
            core.view,
            core.batcher,
            core.consumers,
            core.remote_queues,
            core.reader,
            core.jobs,
            self.access,
            output_memory=core.memory.output,
            wake=wake,
            flush=self.flush,
        )
        self.declarations = Declarations(status, core.batcher, self.access, wake)
        self.exchanges = Exchanges(
            status, self.access, wake=wake, flush=self.flush, reach_sites=self.reach_sites
        )
        self.transactions = Transactions(
            status,
            self.publishers,
            self.access,
            core.memory.transactions,
            wake,
            self.upgrade_unfinished,
        )
        self._shared_subscribers = read_rights.SharedSubscribers(self.access, core.subscribers)
        self._passwords = Passwords(hasher or InlineWorker(), core.clock, key)
        self.authenticator = Authenticator(
            status, auditor, admin_password, self._passwords, check_token
        )
        self._encoded: list[bytes] = []
        self._encodings: dict[object, Any] = {}
        core.step_hooks.append(self._step)
        core.sessions.may_publish = self._may_publish_will

    def _step(self) -> None:
        self.publishers.step()
        self.transactions.step()
        self.declarations.step()
        self._encoded, self._encodings = [], {}
        self._passwords.step()
        if self.access.step():
            self._core.consumers.end_unauthorised()
            self._core.remote_queues.remote.end_unauthorised()
            self._shared_subscribers.apply_rights()

    def _note_flooding(self, client: ClientKey) -> None:
        """Slow down a client that sends direct messages to peers whose sockets are backed up."""
        if self._core.is_site_backed_up():
            self._core.throttled_publishers.add(client)

    def _may_publish_will(self, tenant: str, user: str, topic: str) -> bool:
        login = self.access.login_as(tenant, user, "")
        return self.access.pause(login) is None and self.access.rights(login).may_publish(topic)

    @property
    def wall_ms(self) -> int:
        """This node's wall clock, as of the last `wake` or step."""
        return self._status.clock.wall_ms

    @property
    def log_time_ms(self) -> int:
        """The time of the latest entry that this node has applied."""
        return self._status.state.now_ms

    @property
    def uptime_s(self) -> int:
        return self._core.sessions.uptime_s

    @property
    def has_quorum(self) -> bool:
        """Whether this node knew of a leader lately. A short election does not make it false."""
        return self._status.has_quorum

    @property
    def standby_problem(self) -> Problem | None:
        """What to tell clients, if the site has no quorum only for lack of its standby."""
        return self._status.standby_problem

    @property
    def has_caught_up(self) -> bool:
        """Whether this node has caught up with its site since it last started or fell behind."""
        return self._status.has_caught_up

    @property
    def can_commit(self) -> bool:
        """If this is false, clients that need the log are better off at another node."""
        return self._status.can_commit

    @property
    def is_ready(self) -> bool:
        """Whether this node can commit, and knows the leader right now."""
        return self._status.is_ready

    @property
    def has_peers(self) -> bool:
        """Whether another node of this site is connected."""
        return bool(self._core.membership_manager.admitted)

    @property
    def node_with_full_disk(self) -> str | None:
        return self._status.full_disk

    @property
    def site_version(self) -> int:
        """The version of the state machine that every node of the site has agreed to run."""
        return self._status.state.version

    def upgrade_unfinished(self, feature: str) -> Problem:
        """Explain that a feature must wait until the site runs a newer `site_version`."""
        return self._core.upgrade.unfinished(feature)

    def count_work(self, cost_ns: int) -> None:
        """Count work done in a long loop, so that the node sends its heartbeats meanwhile."""
        self._core.work.add(cost_ns)

    def is_full(self, client: ClientKey = SITE) -> bool:
        """Whether too much waits for the log. If so, protocols stop reading from this client."""
        return self._core.batcher.is_full(client)

    def may_need_log(self, size: int) -> bool:
        """Whether a direct message of this size must wait for room in the log before it is read.

        A direct message that matches a queue is promoted, which means that it is also stored. A
        small message is published first, and its client is paused only if it was in fact promoted.
        """
        return size > _UNCHECKED_BYTES_MAX and self._status.has_quorum

    def is_behind(self, client: ClientKey) -> bool:
        """Whether some of the client's messages have yet to be offered to direct subscribers."""
        return self._core.fan_out.is_behind(client) or client in self._core.throttled_publishers

    def count_delivery(self, cost_ns: int) -> None:
        """Count the time that a sink spent on a delivery, so that the core's step ends on time."""
        self._core.fan_out.spent_ns += cost_ns
        self._core.reader.work += cost_ns // NS_PER_WORK

    @property
    def is_offer_shared(self) -> bool:
        """Whether other sinks get the direct messages that a sink is being offered."""
        return self._core.fan_out.is_shared

    def encodings(self, envelopes: list[bytes]) -> dict[object, Any]:
        """Return a cache in which the sinks that get this same list object share its encodings."""
        if self._encoded is not envelopes:
            self._encoded, self._encodings = envelopes, {}
        return self._encodings

    def inbox_prefix(self, login: Login) -> str:
        """Return the prefix of reply topics that reach this node, and that only this user reads."""
        return f"{topics.INBOX_PREFIX}{self.site_name}/{self.node_id}/{login.user_hash}/"

    @property
    def sessions(self) -> Sessions:
        """The MQTT sessions of this node's clients. Reading this property also calls `wake`."""
        self.wake()
        return self._core.sessions

    def log_in(self, credentials: Credentials, done: Callable[[Login | Problem], None]) -> None:
        """Check the credentials and the tenant. A connection must then call `access.enter`."""

        def checked(login: Login | Problem) -> None:
            if isinstance(login, Problem):
                done(login)
            else:
                self.check_tenant(login, lambda problem: done(problem or login))

        self.wake()
        self.authenticator.check(credentials, checked)

    def check_tenant(self, login: Login, done: Finished) -> None:
        """Check that the login's tenant exists.

        The tenant may just have been created through another node, so this node catches up with the
        site before it reports that the tenant is missing.
        """

        def look(_: object) -> None:
            is_known = login.tenant in self._status.state.tenants
            done(None if is_known else problems.tenant_not_found(login.tenant))

        if login.tenant in self._status.state.tenants:
            done(None)
        else:
            self.flush(login, look)

    def flush(self, login: Login, done: Finished) -> None:
        """Call back once this node has applied every command that came before.

        That covers all that the site has answered, and all that this client has sent.
        """
        self.wake()
        self._core.batcher.submit(
            Barrier(),
            lambda result: done(result if isinstance(result, Problem) else None),
            source=login.client if login.tenant in self._status.state.tenants else SITE,
        )

    def subscribe(
        self, login: Login, subscriptions: list[str], sink: SubscriberSink, done: Callable[[], None]
    ) -> Subscriber:
        """Add direct subscriptions, and call `done` once the whole site has them.

        Raises Refused.
        """
        for subscription in subscriptions:
            topics.check_subscription(subscription)
        subscriber = self.add_subscriptions(login, subscriptions, self.guard(login, sink))
        if subscriber.is_inbox:
            done()
        else:
            self._core.propagation.wait(0, done)
        return subscriber

    def guard(self, login: Login, sink: SubscriberSink) -> GuardedSink:
        return GuardedSink(self.access, login, sink)

    def add_subscriptions(
        self, login: Login, subscriptions: Sequence[str], sink: GuardedSink
    ) -> Subscriber:
        """Add direct subscriptions without waiting for other nodes to learn of them.

        The caller must have checked their syntax. Raises Refused.
        """
        self.wake()
        if self._core.subscribers.count + len(subscriptions) > SUBSCRIPTIONS_MAX:
            raise Refused(problems.too_many("direct subscriptions on a node", SUBSCRIPTIONS_MAX))
        if (
            self._core.subscribers.levels + topics.level_count(subscriptions)
            > SUBSCRIPTION_LEVELS_MAX
        ):
            raise Refused(
                problems.too_many("levels in a node's subscriptions", SUBSCRIPTION_LEVELS_MAX)
            )
        self.check_subscriptions(login, subscriptions)
        subscriber = Subscriber(login.tenant, tuple(dict.fromkeys(subscriptions)), sink)
        tenant = self._status.state.tenants.get(login.tenant)
        held = self._core.subscribers
        if problem := tenant and self.access.limits.refuse_subscriber(tenant, subscriber, held):
            raise Refused(problem)
        self._shared_subscribers.add(subscriber, login)
        return subscriber

    def check_subscriptions(
        self, login: Login, subscriptions: Sequence[str], *, is_shared: bool = False
    ) -> None:
        """Raise Refused unless the user may make these subscriptions now."""
        rights = self.access.rights(login)
        if problem := self.access.pause(login) or rights.refuse_subscriptions(
            subscriptions, is_shared=is_shared
        ):
            raise Refused(self.access.refuse(login, problem))

    def unsubscribe(self, subscriber: Subscriber) -> None:
        self.wake()
        self._shared_subscribers.remove(subscriber)

    def change_request(self, audit: AuditEntry | None = None) -> ChangeRequest:
        """Start a management request that may change the site."""
        core = self._core
        return ChangeRequest(self._status, core.view, core.batcher, core.upgrade, audit)

    def reach_sites(self, done: Callable[[], None]) -> None:
        """Call back once other sites know our queues' subscriptions, or after a bounded wait."""
        self.wake()
        self._core.propagation.reach_sites(done)

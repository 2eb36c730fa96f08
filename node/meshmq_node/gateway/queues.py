"""What a client may do with a queue: consume, settle and browse. This is `Gateway.queues`."""

from collections.abc import Callable

from meshmq import topics
from meshmq.errors import Problem, Refused
from meshmq.wire import MessageDisposition, QueueDeclaration, ReplayRequest
from meshmq_node.base.memory import Account, Pool
from meshmq_node.base.selectors import compile_selector
from meshmq_node.cluster.batching import Batcher
from meshmq_node.cluster.change_requests import ChangeRequest
from meshmq_node.cluster.log_view import LogView, ObservedLog
from meshmq_node.cluster.message_reader import MessageReader
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.delivery.binding import Binding, ConsumerSink, Finished, Got
from meshmq_node.delivery.consumers import Consumers
from meshmq_node.delivery.link_credit import LinkCredit
from meshmq_node.delivery.scanning import browsing, replays
from meshmq_node.delivery.scanning.browsing import Page, Query
from meshmq_node.delivery.scanning.jobs import Job, Jobs, Value
from meshmq_node.federation.remote_queues.inquiries import Told
from meshmq_node.federation.remote_queues.service import RemoteQueues
from meshmq_node.gateway.security import endpoints, read_rights
from meshmq_node.gateway.security.access import Access
from meshmq_node.gateway.security.login import Login
from meshmq_node.statemachine import problems
from meshmq_node.statemachine.access.rights import may_not_use
from meshmq_node.statemachine.commands import Redeem, Retire
from meshmq_node.statemachine.declared.problems import queue_locked
from meshmq_node.statemachine.effects import Result
from meshmq_node.statemachine.queues.backlog import Backlog
from meshmq_node.statemachine.queues.kinds import kind_of
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.queues.ranges import Range
from meshmq_node.statemachine.queues.replay import ReplayPlan
from meshmq_node.statemachine.sites.remote_queues import only_at_home

# No credit limits a getter. This only lets its acknowledgements share an entry with its next get.
_GETTER_CREDIT = 2**16


class Queues:
    def __init__(
        self,
        status: NodeStatus,
        view: LogView,
        batcher: Batcher,
        consumers: Consumers,
        remote_queues: RemoteQueues,
        reader: MessageReader,
        jobs: Jobs,
        access: Access,
        *,
        output_memory: Pool,
        wake: Callable[[], None],
        flush: Callable[[Login, Finished], None],
    ) -> None:
        self._status = status
        self._view = view
        self._batcher = batcher
        self._consumers = consumers
        self._remote = remote_queues.remote
        self._inquiries = remote_queues.inquiries
        self._reader = reader
        self._jobs = jobs
        self._access = access
        self._output_memory = output_memory
        self._wake = wake
        self._flush = flush

    def check_queue(self, login: Login, queue: str) -> None:
        """Raise Refused unless the user may use the queue."""
        if not self._access.rights(login).may_use(queue):
            raise Refused(self._access.refuse(login, may_not_use(queue)))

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
        is_sole: bool = False,
        is_auto_ack: bool = False,
        is_getter: bool = False,
        priority: int = 0,
    ) -> Binding:
        """Start consuming a queue. The sink is told of success or failure. Raises Refused.

        `create` declares a topic endpoint, or a temporary queue that only the same `owner` may bind
        to again. A consumer with a `ticket` gets one batch, which `settle_pull` settles. A consumer
        that `is_metered` gets only as many messages as `allow` grants. `is_sole`, `priority`,
        and the calls `getter`, `cancel` and `set_credit`, need version 2.
        """
        self._wake()
        topics.check_queue_name(queue)
        if (kind := kind_of(queue)).is_read_only:
            raise Refused(problems.queue_protected(queue, "changed or consumed"))
        if selector:
            compile_selector(selector)
        if create is not None:
            for subscription in create.subscriptions:
                topics.check_subscription(subscription, on_queue=True)
            present = self._status.state.find_queue(login.tenant, queue)
            stored = present.settings.subscriptions if present else ()
            topics.check_new_patterns(create.subscriptions, stored)
        binding = Binding(
            login.tenant, queue, credit, login.client_id, sink, selector, owner, create
        )
        binding.ticket, binding.link_credit = ticket, LinkCredit() if is_metered else None
        binding.is_sole, binding.priority = is_sole, priority
        binding.is_auto_ack, binding.is_getter = is_auto_ack, is_getter
        binding.log_at_request = ObservedLog(self._view)
        binding.refusal = lambda: (
            self._access.pause(login)
            or endpoints.refuse_kind(self._access.rights(login), self._status.state, binding)
            or read_rights.refuse_binding(self._access.rights(login), self._status.state, binding)
            or endpoints.refuse_binding(
                self._access.rights(login), self._status.state, login, binding
            )
        )
        if problem := binding.refusal():
            raise Refused(self._access.refuse(login, problem))
        if kind.is_filled_by_client:
            binding.readable = read_rights.Reader(self._access, login).readable_run
        if replay is None:
            self._consumers.bind(binding)
        else:
            replays.check_request(replay)
            binding.audit = self._open_change(login, f"replay into {queue}").audit
            self._bind_with_replay(login, binding, replay)
        return binding

    def _bind_with_replay(self, login: Login, binding: Binding, request: ReplayRequest) -> None:
        def planned(plan: ReplayPlan | Problem) -> None:
            if binding.is_closed:
                return
            if isinstance(plan, Problem):
                binding.sink.ended(plan)
            else:
                binding.replay = plan
                self._consumers.bind(binding)

        self._read(
            login,
            lambda: replays.plan(self._reader, self._status.state, binding.tenant, request),
            planned,
        )

    def allow(self, binding: Binding, count: int, drained: Callable[[], None] | None) -> None:
        """Let a metered consumer have `count` more messages, replacing any earlier allowance.

        `drained` is called once the consumer has had all that the site holds for it now, up to that
        count.
        """
        self._wake()
        self._consumers.link_credits.allow(binding, count, drained)
        if binding.at_home is not None:
            self._remote.credit_changed(binding)

    def getter(
        self, login: Login, queue: str, sink: ConsumerSink, *, owner: bytes = b""
    ) -> Binding:
        """Return a binding for `get`, which is started at once and in silence. Raises Refused."""
        return self.bind(login, queue, _GETTER_CREDIT, sink, owner=owner, is_getter=True)

    def get(self, binding: Binding, is_auto_ack: bool, done: Got) -> None:
        """Ask for one message. `done` is called once, unless the getter is unbound first."""
        self._wake()
        binding.is_auto_ack = is_auto_ack
        self._consumers.getters.get(binding, done)

    def cancel(self, binding: Binding, done: Finished) -> None:
        """Stop deliveries at once. Those made so far can still be settled, until `unbind`."""
        self._wake()
        binding.is_cancelled = True
        if binding.at_home is None:
            self._consumers.cancel(binding, done)
        else:
            self._remote.cancel(binding)
            done(None)

    def set_credit(self, binding: Binding, credit: int) -> None:
        """Change how many messages a consumer may hold. One of a remote queue keeps its credit."""
        self._wake()
        if binding.at_home is None and credit != binding.credit:
            binding.credit = credit
            self._consumers.set_credit(binding)

    def is_examining(self, binding: Binding) -> bool:
        """Whether messages in the queue have yet to be tried against the binding's selector."""
        return self._consumers.examiner.is_examining(binding)

    def settle(
        self,
        binding: Binding,
        epoch: int,
        disposition: MessageDisposition,
        ranges: list[Range],
        done: Finished | None = None,
        *,
        keeps_order: bool = False,
    ) -> None:
        """With `keeps_order`, which needs version 2, nothing passes these while they back off."""
        self._wake()
        if binding.at_home is None:
            self._consumers.settle(
                binding, epoch, disposition, ranges, done, keeps_order=keeps_order
            )
        else:
            self._remote.settle(binding, epoch, disposition, ranges, done)

    def rewind(self, binding: Binding, epoch: int, kept: list[Range]) -> bool:
        """Take back what a consumer has fetched ahead, and say whether its queue needed that."""
        self._wake()
        return binding.at_home is None and self._consumers.rewind(binding, epoch, kept)

    def settle_pull(
        self,
        login: Login,
        command: Redeem,
        done: Callable[[Result], None],
        *,
        is_remote: bool = False,
    ) -> None:
        """Settle messages by a pull's receipt. `done` gets a problem, or the number settled."""
        self._wake()
        if not (is_remote and self._remote.redeem(command, done)):
            self._batcher.submit(command, done, source=login.client)

    def unbind(
        self,
        binding: Binding,
        done: Finished | None = None,
        *,
        seen: list[Range] | None = None,
        is_final: bool = False,
        is_orderly: bool = False,
    ) -> None:
        """End a consumer. Each unsettled message in `seen` (by default all) counts one failure.

        With `is_final`, a temporary queue is deleted at once, and not after its grace period.
        `is_orderly` means that the client left on purpose but cannot say which messages it had only
        prefetched, so only the first of them is passed on as seen.
        """
        self._wake()
        binding.is_closed = True
        held = list(binding.unsettled) if seen is None else seen
        if is_spared := is_orderly and bool(held):
            seen = [(held[0][0], held[0][0] + 1)]
        if binding.at_home is None:
            self._consumers.unbind(
                binding, done, seen=seen, is_final=is_final, is_interrupted=is_spared
            )
        else:
            self._remote.unbind(binding, done, seen, is_spared)

    def ask_home(self, home: str, tenant: str, queue: str, seconds: float, told: Told) -> None:
        """Ask another site whether this one may use a queue of it. The caller checks rights."""
        self._wake()
        self._inquiries.ask(home, tenant, queue, seconds, told)

    def delete_endpoint(self, login: Login, endpoint: str, done: Finished | None) -> None:
        """Delete a topic endpoint, unless it has a consumer."""
        self._wake()
        finish = done or (lambda problem: None)
        if not self._access.rights(login).may_use(endpoint):
            finish(self._access.refuse(login, may_not_use(endpoint)))
            return
        rights = self._access.rights(login)
        if problem := endpoints.refuse_deletion(rights, self._status.state, login, endpoint):
            finish(self._access.refuse(login, problem))
            return
        request = self._open_change(login, f"delete {endpoint}")
        request.source = login.client  # The deletion must reach the log after the client's Unbind.
        request.commit(
            Retire(login.tenant, endpoint),
            lambda result: finish(result if isinstance(result, Problem) else None),
        )

    def browse(
        self, login: Login, queue: str, query: Query, done: Callable[[Page | Problem], None]
    ) -> None:
        """Read a page of a queue's messages, and consume none. Raises InvalidInput."""
        topics.check_queue_name(queue)

        def job() -> Job[Page]:
            if not self._access.rights(login).may_use(queue):
                return self._access.refuse(login, may_not_use(queue))
            if (found := self._status.state.find_queue(login.tenant, queue)) is None:
                return problems.queue_not_found(queue)
            if not found.kind.is_browsable:
                return problems.not_for_endpoints("browsed")
            if found.connection:
                return queue_locked(queue)
            if problem := only_at_home(found, "browsed"):
                return problem
            return (yield from self.page(login.tenant, found.backlog, found, query))

        self._read(login, job, done)

    def page(self, tenant: str, backlog: Backlog, queue: Queue | None, query: Query) -> Job[Page]:
        """Return a job that reads a page of messages. The caller must check the user's rights."""
        memory = Account(self._output_memory, tenant)
        return browsing.page(self._reader, backlog, queue, query, memory)

    def _read(
        self, login: Login, job: Callable[[], Job[Value]], done: Callable[[Value | Problem], None]
    ) -> None:
        """Start a job once this node has applied every change that the site has answered."""
        self._flush(
            login, lambda problem: done(problem) if problem else self._jobs.start(job(), done)
        )

    def _open_change(self, login: Login, action: str) -> ChangeRequest:
        return self._access.auditor.open_change(login.tenant, login.user, login.source, action)

"""Checks the messages that clients publish, and passes them to the log and to subscribers."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from meshmq import envelope
from meshmq.envelope import Stamp
from meshmq.envelope_bytes import split_by_size
from meshmq.errors import InvalidInput, Problem
from meshmq.topics import INBOX_PREFIX
from meshmq.wire import MESSAGES_PER_FRAME_MAX, Outcome
from meshmq_mesh.router import Router
from meshmq_node.base.counters import PublishCounts, TransactionCounts
from meshmq_node.base.memory import Pool
from meshmq_node.cluster import costs
from meshmq_node.cluster.admission import ClientKey, Done
from meshmq_node.cluster.batching import Batcher
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.delivery.fan_out import FanOut
from meshmq_node.gateway.publish_order import PublishOrder
from meshmq_node.gateway.security.access import Access
from meshmq_node.gateway.security.login import Login
from meshmq_node.gateway.storage_usage import StorageUsage
from meshmq_node.gateway.topic_statistics import TopicStatistics
from meshmq_node.statemachine import problems, work
from meshmq_node.statemachine.access.restrictions import PUBLISH_UNMATCHED, SEND
from meshmq_node.statemachine.access.rights import Rights
from meshmq_node.statemachine.commands import IdempotencyKey, ProducerSequence, Publish, Transaction
from meshmq_node.statemachine.effects import Published, Result
from meshmq_node.statemachine.mqtt.commands import Sender
from meshmq_node.statemachine.queues.ranges import equal_runs
from meshmq_node.statemachine.rules.commands import RuleInput
from meshmq_node.statemachine.sites.retirement import NOT_ACCEPTING

# The callback of a publish. It gets the outcomes of the next messages in order, or a problem if the
# node cannot say what became of them.
Answer = Callable[[list[Outcome] | Problem], None]


class Publishers:
    def __init__(
        self,
        status: NodeStatus,
        batcher: Batcher,
        fan_out: FanOut,
        router: Router,
        access: Access,
        *,
        log_memory: Pool,
        body_bytes_max: int,
        wake: Callable[[], None],
        sent_to_peers: Callable[[ClientKey], None],
    ) -> None:
        """`sent_to_peers` is called when a client's direct messages have gone to other nodes."""
        self.counts = PublishCounts()
        self.transaction_counts = TransactionCounts()
        self.promotions_shed = 0  # Direct messages that queues missed, as the log had no room.
        self.topic_statistics = TopicStatistics()
        self._storage_usage = StorageUsage()
        self._status = status
        self._batcher = batcher
        self._fan_out = fan_out
        self._router = router
        self._sent_to_peers = sent_to_peers
        self._access = access
        self._wake = wake
        self._body_bytes_max = body_bytes_max
        self._order = PublishOrder(log_memory, self._send_direct)

    def step(self) -> None:
        if not self._status.has_quorum:
            self._order.release_all()

    def publish(
        self,
        login: Login,
        envelopes: list[bytes],
        answer: Answer,
        *,
        producer_sequence: ProducerSequence | None = None,
        mandatory: bool = False,
        idempotency_key: IdempotencyKey | None = None,
        sender: Sender | None = None,
    ) -> None:
        """Publish persistently. `answer` is called until every message has had its outcome.

        An idempotency key can be given only for a single message that has no producer sequence.
        """
        self._wake()
        rights = self._access.rights(login)
        is_retained = sender is not None and sender.retain
        mandatory = mandatory or rights.restrictions.refuse(PUBLISH_UNMATCHED) is not None
        start = 0
        for run, refusal, cost_ns in self._runs(login, rights, envelopes, is_retained):
            numbers, own = producer_sequence, sender
            if numbers is not None and start:
                numbers = replace(numbers, sequence=numbers.sequence + start)
            if own is not None and len(run) < len(envelopes):
                own = replace(own, ids=own.ids[start : start + len(run)])
            command = Publish(
                login.tenant, login.user, login.client_id, run, numbers, mandatory, refusal
            )
            command.once, command.sender = idempotency_key, own
            self._submit(login, command, partial(self._answered, login, run, answer), cost_ns)
            start += len(run)

    def commit(
        self,
        login: Login,
        envelopes: list[bytes],
        transaction: Transaction,
        answer: Answer,
        producer_sequence: ProducerSequence | None,
    ) -> Problem | None:
        """Send a transaction to the log, or return why one of its messages is refused here."""
        rights, tenant = self._access.rights(login), self._status.state.tenants.get(login.tenant)
        if faults := self._faults(login, rights, envelopes, is_whole=True):
            return faults[min(faults)]
        cost_ns = 0 if tenant is None else costs.transaction_ns(tenant, envelopes)
        if problem := costs.transaction_refusal(envelopes, cost_ns):
            self._access.limits.refund(login.tenant, len(envelopes))
            return problem
        for each in transaction.settlements:
            cost_ns += len(each.settle.ranges) * work.RUN_NS + work.DISPATCH_NS
        if rights.restrictions.refuse(PUBLISH_UNMATCHED) is not None:
            transaction.mandatory = [(0, len(envelopes))]
        command = Publish(login.tenant, login.user, login.client_id, envelopes, producer_sequence)
        command.transaction = transaction
        self._submit(login, command, partial(self._committed, login, envelopes, answer), cost_ns)
        return None

    def refuse_commit(
        self,
        login: Login,
        count: int,
        problem: Problem,
        answer: Answer,
        producer_sequence: ProducerSequence | None,
    ) -> None:
        """Refuse a transaction. If it is numbered, the log may know that it applied before."""
        if producer_sequence is None:
            self.counts.refused[problem.code] += count
            self.transaction_counts.refused[problem.code] += 1
            answer([Outcome(0, count, problem)])
            return
        who = login.tenant, login.user, login.client_id
        command = Publish(*who, [b""] * count, producer_sequence, refusal=problem)
        self._submit(login, command, partial(self._committed, login, [], answer), 0)

    def _committed(self, login: Login, run: list[bytes], answer: Answer, result: Result) -> None:
        if isinstance(result, Published) and result.repeats:
            self._access.limits.refund(login.tenant, len(run))
        elif isinstance(result, Published):
            if (problem := result.outcomes[0].problem) is None:
                self.transaction_counts.committed += 1
            else:
                self.transaction_counts.refused[problem.code] += 1
                self._access.limits.refund(login.tenant, len(run))
        self._answered(login, run, answer, result)

    def _submit(self, login: Login, command: Publish, done: Done, cost_ns: int) -> None:
        self._batcher.submit(command, done, cost_ns, source=login.client)
        self._order.submitted(login.client)

    def _answered(self, login: Login, run: list[bytes], answer: Answer, result: Result) -> None:
        self._published(login, run, answer, result)
        self._order.answered(login.client)

    def republish(
        self, login: Login, run: list[bytes], rule_input: RuleInput, answer: Answer, cost_ns: int
    ) -> None:
        """Publish a rule's output, which its worker has checked and cut to fit an entry."""
        command = Publish(login.tenant, login.user, login.client_id, run, source=rule_input)
        self._batcher.submit(
            command, partial(self._published, login, run, answer), cost_ns, source=login.client
        )

    def _runs(
        self, login: Login, rights: Rights, envelopes: list[bytes], is_retained: bool
    ) -> list[tuple[list[bytes], Problem | None, int]]:
        """Split messages into runs that each fit one log entry.

        Returns each run's envelopes, refusal and cost. A refused message is replaced by an empty
        envelope, so that only its refusal goes through the log.
        """
        faults = self._faults(login, rights, envelopes)
        tenant = self._status.state.tenants.get(login.tenant)
        spans: list[tuple[Problem | None, int, int]] = [(None, 0, len(envelopes))]
        if faults:
            spans = list(equal_runs(map(faults.get, range(len(envelopes))), 0))
        runs: list[tuple[list[bytes], Problem | None, int]] = []
        for problem, start, end in spans:
            if problem is not None:
                runs.append(([b""] * (end - start), problem, 0))
                continue
            for run, cost_ns in costs.split(tenant, envelopes[start:end], is_retained=is_retained):
                runs.append((run, None, cost_ns))
        return runs

    def _faults(
        self, login: Login, rights: Rights, envelopes: list[bytes], *, is_whole: bool = False
    ) -> dict[int, Problem]:
        """Return why this node refuses any of these persistent messages, by their indexes."""
        if (node := self._status.full_disk) is not None:
            return dict.fromkeys(range(len(envelopes)), problems.disk_full(node))
        faults = envelope.faults(envelopes, self._body_bytes_max)
        if envelopes and (barred := rights.restrictions.refuse(SEND)) is not None:
            faults |= dict.fromkeys(range(len(envelopes)), self._access.refuse(login, barred))
        self._access.add_refusals(login, rights, envelopes, faults, is_whole=is_whole)
        costs.add_refusals(self._status.state.tenants.get(login.tenant), envelopes, faults)
        return faults

    def _published(self, login: Login, run: list[bytes], answer: Answer, result: Result) -> None:
        if not isinstance(result, Published):
            answer(result if isinstance(result, Problem) else problems.OUT_OF_SEQUENCE)
            return
        start, outcomes = 0, result.outcomes[:]
        for at, outcome in enumerate(outcomes):
            count, problem = outcome.count, outcome.problem
            # A resent message may have reached direct subscribers the first time, and they must not
            # get it twice.
            if problem is None and result.repeats <= start < len(run):
                stamp = Stamp(
                    outcome.incarnation,
                    outcome.index,
                    outcome.ordinal,
                    result.time_ms,
                    login.user,
                    login.client_id,
                )
                self._distribute_accepted(login.tenant, stamp, run[start : start + count])
                self.counts.persistent += count
                self.counts.unroutable += 0 if outcome.queues or outcome.sites else count
            elif problem is not None:
                self.counts.refused[problem.code] += count
                # The state machine keeps the original outcome, so only a copy is changed.
                if problem.code == problems.TENANT_FULL:
                    rights = self._access.rights(login)
                    explained = self.explain(problem, login.tenant, rights)
                    outcomes[at] = replace(outcome, problem=explained)
            start += count
        answer(outcomes)

    def explain(self, problem: Problem, tenant: str, rights: Rights) -> Problem:
        """If the problem is a full tenant, add the names of the queues that hold the most."""
        status = self._status
        return self._storage_usage.explain(problem, status.state, tenant, rights, status.clock.now)

    def publish_direct(
        self,
        login: Login,
        envelopes: list[bytes],
        *,
        retain: bool = False,
        refusals: dict[int, Problem] | None = None,
    ) -> bool:
        """Publish direct messages, and return whether any of them now waits for the log.

        A malformed message raises InvalidInput, and then none is sent. A message that rights or
        limits forbid is dropped, and its problem is put in `refusals` under its index.
        """
        self._wake()
        status, source = self._status, login.client
        tenant = status.state.tenants.get(source[0])
        for problem in envelope.faults(envelopes, self._body_bytes_max).values():
            self.counts.refused[problem.code] += len(envelopes)
            raise InvalidInput(problem)
        refusals = {} if refusals is None else refusals
        self._access.add_refusals(login, self._access.rights(login), envelopes, refusals)
        costs.add_refusals(tenant, envelopes, refusals)
        if status.state.retirement is not None:
            for at, each in enumerate(envelopes):
                # Consumers that drain the queues may still answer requests.
                if not envelope.topic_of(each).startswith(INBOX_PREFIX.encode()):
                    refusals.setdefault(at, NOT_ACCEPTING)
        if refusals:
            self._access.direct_refused += len(refusals)
            if not (envelopes := [each for at, each in enumerate(envelopes) if at not in refusals]):
                return False
        stamp = Stamp("", 0, 0, status.clock.wall_ms, login.user, login.client_id)
        is_held = self._order.must_wait(source) and status.has_quorum
        if not is_held:
            self._send_direct(source, stamp, envelopes)
        elif not self._order.hold(source, stamp, envelopes):
            self._fan_out.shed += len(envelopes)
        self.counts.direct += len(envelopes)
        if tenant is None:
            return False
        to_store = envelopes if retain else tenant.durable_among(envelopes)
        if to_store and (
            status.full_disk or (not status.has_quorum and self._batcher.is_full(source))
        ):
            # Waiting for the log now would stop direct messages too, so the queues miss these.
            self.promotions_shed += len(to_store)
        elif to_store:
            sender = Sender(retain=True) if retain else None
            for run, cost_ns in costs.split(tenant, to_store, is_retained=retain):
                command = Publish(login.tenant, login.user, login.client_id, run, sender=sender)
                command.is_direct = status.state.version > 1
                self._batcher.submit(command, None, cost_ns, source=source)
        return is_held or (bool(to_store) and status.has_quorum)

    def _send_direct(self, client: ClientKey, stamp: Stamp, envelopes: list[bytes]) -> None:
        sent = self._router.frames_to_peers
        self._distribute(client[0], stamp, envelopes)
        if self._router.frames_to_peers > sent:
            self._sent_to_peers(client)

    def _distribute_accepted(self, tenant: str, stamp: Stamp, envelopes: list[bytes]) -> None:
        """A large transaction goes in slices, so that no frame holds up a link."""
        done = 0
        for some in split_by_size(envelopes, costs.ENTRY_BYTES):
            self._distribute(tenant, stamp.skip(done) if done else stamp, some)
            done += len(some)

    def _distribute(self, tenant: str, stamp: Stamp, envelopes: list[bytes]) -> None:
        if len(envelopes) > MESSAGES_PER_FRAME_MAX:  # Another site would refuse so long a run.
            for at in range(0, len(envelopes), MESSAGES_PER_FRAME_MAX):
                self._distribute(
                    tenant, stamp.skip(at), envelopes[at : at + MESSAGES_PER_FRAME_MAX]
                )
            return
        self.topic_statistics.record(tenant, envelopes)
        self._fan_out.deliver(tenant, stamp, envelopes)
        self._router.publish(tenant, stamp, envelopes)

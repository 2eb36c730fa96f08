"""A rule's consumer on this node. Each node has one, and the rule's queue makes one active."""

from collections.abc import Callable
from functools import partial
from math import inf

import structlog

from meshmq.envelope import StampedRun
from meshmq.errors import InvalidInput, Problem
from meshmq_node.cluster.batching import Batcher
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.delivery.binding import Binding
from meshmq_node.delivery.consumers import Consumers
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.rules.budgets import Budgets
from meshmq_node.rules.outcome_reporter import OutcomeReporter
from meshmq_node.rules.plans import Plan
from meshmq_node.rules.republisher import WINDOW_MAX
from meshmq_node.rules.requests import OpenPool
from meshmq_node.rules.worker_epoch import WorkerEpoch
from meshmq_node.statemachine.effects import DeliveryHistory
from meshmq_node.statemachine.rules.commands import BINDING_OWNER, Claim, Report

log = structlog.get_logger()

_BACKOFF_S_MIN = 0.05
_BACKOFF_S_MAX = 2.0
_POSTING_CREDIT_MIN = 1000
_LOG_INTERVAL_S = 60.0


class RuleWorker:
    """A ConsumerSink that binds to the rule's queue, and runs a WorkerEpoch while active."""

    def __init__(
        self,
        gateway: Gateway,
        status: NodeStatus,
        batcher: Batcher,
        consumers: Consumers,
        plan: Plan,
        open_pool: OpenPool,
        budgets: Budgets,
        mark_due: Callable[["RuleWorker"], None],
    ) -> None:
        self.plan = plan
        self._gateway = gateway
        self._status = status
        self._batcher = batcher
        self._consumers = consumers
        self._open_pool = open_pool
        self._budgets = budgets
        self._mark_due = partial(mark_due, self)
        self._login = plan.login(gateway)
        self._binding: Binding | None = None
        self._worker_epoch: WorkerEpoch | None = None
        self._backoff_s = self._backoff_ends_at = 0.0
        self._logged_at = -inf

    @property
    def has_room(self) -> bool:
        return self._worker_epoch is not None and self._worker_epoch.has_room

    def started(self) -> None:
        pass

    def epoch_changed(self, epoch: int) -> None:
        self._end_epoch()
        plan, binding = self.plan, self._binding
        queue = self._status.state.find_queue(plan.tenant, plan.queue)
        if not (epoch and binding and queue):
            return
        reporter = OutcomeReporter(Claim(plan.name, binding.number, epoch), queue, self._submit)
        try:
            self._worker_epoch = WorkerEpoch(
                self._gateway,
                self._status,
                plan,
                self._login,
                reporter,
                self._open_pool,
                self._budgets,
                self._mark_due,
                self._update_backoff,
            )
        # The rule does not compile. The node that saved it may have run another version.
        except InvalidInput as error:
            reporter.report_problem(error.problem.message, is_held_up=True)
            reporter.flush()

    def deliver(
        self, runs: list[StampedRun], epoch: int, sequence: int, history: DeliveryHistory
    ) -> None:
        if self._worker_epoch is not None and self._binding is not None:
            # The worker settles these messages with its own commands. They leave `unsettled` so
            # that losing the worker never counts as a failed delivery.
            for stamp, envelopes in runs:
                self._binding.unsettled.remove(sequence, sequence + len(envelopes))
                self._worker_epoch.take(stamp, envelopes, sequence)
                sequence += len(envelopes)
            self._mark_due()

    def ended(self, problem: Problem) -> None:
        self._end_epoch()
        self._binding = None
        self._log(problem.message)
        self._update_backoff(False)

    def step(self) -> float:
        """Do the pending work. Returns when the worker is next due, unless marked due sooner."""
        if self._status.clock.now < self._backoff_ends_at:
            return self._backoff_ends_at
        if self._binding is None:
            self._bind()
        return self._worker_epoch.step() if self._worker_epoch else inf

    def stop(self) -> None:
        self._end_epoch()
        if self._binding is not None:
            self._gateway.queues.unbind(self._binding, seen=[])
            self._binding = None

    def _bind(self) -> None:
        """Bind directly, because the gateway lets no client bind to a rule's queue."""
        plan = self.plan
        credit = (
            max(_POSTING_CREDIT_MIN, 4 * plan.rule.bundle_size) if plan.receiver else WINDOW_MAX
        )
        self._binding = Binding(plan.tenant, plan.queue, credit, self._login.client_id, self)
        self._binding.owner = BINDING_OWNER
        self._consumers.bind(self._binding)

    def _end_epoch(self) -> None:
        if self._worker_epoch is not None:
            self._worker_epoch.close()
            self._worker_epoch = None

    def _update_backoff(self, has_succeeded: bool) -> None:
        self._backoff_s = (
            0 if has_succeeded else min(max(self._backoff_s * 2, _BACKOFF_S_MIN), _BACKOFF_S_MAX)
        )
        self._backoff_ends_at = self._status.clock.now + self._backoff_s
        self._mark_due()

    def _submit(self, report: Report) -> None:
        if self._status.state.version == 1:  # Version 1 of the Report command has no such fields.
            report.receiver, report.recovered = "", []
        self._batcher.submit(report, source=self._login.client)
        if report.problem:
            self._log(report.problem)

    def _log(self, problem: str) -> None:
        if self._status.clock.now - self._logged_at >= _LOG_INTERVAL_S:
            self._logged_at = self._status.clock.now
            plan = self.plan
            log.warning("a rule has a problem", tenant=plan.tenant, rule=plan.name, problem=problem)

"""Keeps a worker for each rule in the site's state, and steps those that have something to do."""

from math import inf
from typing import TYPE_CHECKING

from meshmq_node.cluster.batching import Batcher
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.delivery.consumers import Consumers
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.rules.budgets import Budgets
from meshmq_node.rules.plans import Plan
from meshmq_node.rules.requests import OpenPool
from meshmq_node.statemachine.rules.commands import Sighted
from meshmq_node.statemachine.rules.rule_table import behaviour_of

if TYPE_CHECKING:
    from meshmq_node.rules.worker import RuleWorker

_STEPS_MAX = 4  # Workers in one step of the node, each of which may take 10 ms.


class Supervisor:
    def __init__(
        self,
        gateway: Gateway,
        status: NodeStatus,
        batcher: Batcher,
        consumers: Consumers,
        open_pool: OpenPool,
    ) -> None:
        self._gateway = gateway
        self._status = status
        self._batcher = batcher
        self._consumers = consumers
        self._open_pool = open_pool
        self._budgets = Budgets(gateway.memory.rules)
        self._workers: dict[tuple[str, str], RuleWorker] = {}
        self._rights: dict[tuple[str, str], object] = {}  # That each was started with.
        self._due: dict[RuleWorker, float] = {}  # The one that has waited longest comes first.
        self._version: object = None
        self._index = 0  # What the node had applied at the last step.
        self._is_stopped = False

    def step(self) -> float:
        """Call this in each step of the node. Returns when it next has something to do."""
        status = self._status
        # Until then the state may be an old one, from the log's beginning.
        if self._is_stopped or not status.is_open:
            return inf
        state, now = status.state, status.clock.now
        if (version := (state, state.rule_changes, state.users_version)) != self._version:
            self._version = version
            self._reconcile()
            lasting = {each for each in state.tenants if state.has_tenant_since(each, self._index)}
            self._gateway.publishers.topic_statistics.keep_only(lasting)
        self._index = status.applied_index
        if status.can_commit and status.full_disk is None and not self._batcher.is_full():
            for tenant, counts in self._gateway.publishers.topic_statistics.take(now):
                self._batcher.submit(Sighted(tenant, counts))
        for worker in [each for each, due_at in self._due.items() if due_at <= now][:_STEPS_MAX]:
            del self._due[worker]
            if (due_at := worker.step()) < inf:
                self._due.setdefault(worker, due_at)
        return min(self._due.values(), default=inf)

    def stop(self) -> None:
        """Let go of the queues, so that another node's workers take over at once."""
        self._is_stopped = True
        for key in list(self._workers):
            self._stop_worker(key)

    def _reconcile(self) -> None:
        plans = {
            (tenant.name, name): plan
            for tenant in self._status.state.tenants.values()
            for name, rule in tenant.rule_table.rules.items()
            if rule.enabled and not (plan := Plan.of(tenant, name)).missing_right(self._gateway)
            if not (self._status.state.is_isolated and plan.makes_requests)
        }
        for key, worker in list(self._workers.items()):
            if not _is_alike(plans.get(key), worker.plan) or self._rights[key] != self._rights_of(
                worker.plan
            ):
                self._stop_worker(key)
        for key, plan in plans.items():
            if key not in self._workers:
                # A node with no rules never pays for loading this.
                from meshmq_node.rules.worker import RuleWorker

                self._workers[key] = RuleWorker(
                    self._gateway,
                    self._status,
                    self._batcher,
                    self._consumers,
                    plan,
                    self._open_pool,
                    self._budgets,
                    self._mark_due,
                )
                self._rights[key] = self._rights_of(plan)
                self._mark_due(self._workers[key])

    def _rights_of(self, plan: Plan) -> object:
        """What they are made from, so that a change to another user disturbs no request."""
        tenant = self._status.state.tenants[plan.tenant]
        user = tenant.users.get(plan.login(self._gateway).account)
        return user, user and tenant.profiles.get(user.profile or "")

    def _stop_worker(self, key: tuple[str, str]) -> None:
        worker = self._workers.pop(key)
        worker.stop()
        self._due.pop(worker, None)
        del self._rights[key]

    def _mark_due(self, worker: "RuleWorker") -> None:
        if self._workers.get((worker.plan.tenant, worker.plan.name)) is worker:
            self._due[worker] = -inf


def _is_alike(new: Plan | None, old: Plan) -> bool:
    """A new description must not restart a worker, which would repeat its requests."""
    return new is not None and _behaviour(new) == _behaviour(old)


def _behaviour(plan: Plan) -> list[object]:
    return [behaviour_of(each) for each in (plan.rule, plan.template, plan.receiver, plan.source)]

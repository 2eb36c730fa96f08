"""Keeps a worker for each rule in the site's state, and steps the workers that have work."""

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

_STEPS_MAX = 4  # The most workers to run in one step of the node. Each may take 10 ms.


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
        # The rights that each worker started with.
        self._rights: dict[tuple[str, str], object] = {}
        # When each worker is next due. The worker that has waited longest comes first.
        self._due: dict[RuleWorker, float] = {}
        self._version: object = None
        self._index = 0  # The log index that the node had applied at the last step.
        self._is_stopped = False

    def step(self) -> float:
        """Call this in each step of the node. Returns the time at which it is next due."""
        status = self._status
        # Until the node is open, it may still be replaying the log, and its state may be old.
        if self._is_stopped or not status.has_caught_up:
            return inf
        state, now = status.state, status.clock.now
        version = state, state.rule_changes, state.users_version, status.is_standby
        if version != self._version:
            self._version = version
            self._reconcile()
            unchanged = {
                each for each in state.tenants if state.has_tenant_since(each, self._index)
            }
            self._gateway.publishers.topic_statistics.keep_only(unchanged)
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
        """Unbind from the rules' queues, so that another node's workers take over at once."""
        self._is_stopped = True
        for key in list(self._workers):
            self._stop_worker(key)

    def _reconcile(self) -> None:
        """Stop each worker whose rule or rights have changed, and start those that are missing."""
        plans = {
            (tenant.name, name): plan
            for tenant in self._status.state.tenants.values()
            if not self._status.is_standby  # It is far from the leader, and may be far behind.
            for name, rule in tenant.rule_table.rules.items()
            if rule.enabled and not (plan := Plan.of(tenant, name)).missing_right(self._gateway)
            if not (self._status.state.is_isolated and plan.makes_requests)
        }
        for key, worker in list(self._workers.items()):
            is_same = _behaves_the_same(plans.get(key), worker.plan)
            if not is_same or self._rights[key] != self._rights_of(worker.plan):
                self._stop_worker(key)
        for key, plan in plans.items():
            if key not in self._workers:
                # Imported here so that a node with no rules never loads the workers' code.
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
        """Return the user and the profile that the rights of the rule's owner come from.

        Only these are compared, so that a change to another user interrupts no request.
        """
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


def _behaves_the_same(new: Plan | None, old: Plan) -> bool:
    """Whether two plans differ only in ways that do not affect behaviour, such as a description.

    Such a change must not restart a worker, because the worker would repeat its requests.
    """
    return new is not None and _behaviour(new) == _behaviour(old)


def _behaviour(plan: Plan) -> list[object]:
    return [behaviour_of(each) for each in (plan.rule, plan.template, plan.receiver, plan.source)]

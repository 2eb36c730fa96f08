"""Runs one seed, and collects the nodes' logs in its trace."""

import contextlib
import gc
import traceback
from collections import Counter
from dataclasses import dataclass

import structlog

from tests.simulator.exchanges.workload import ExchangeWorkload
from tests.simulator.faults import KINDS
from tests.simulator.operations.world import WorldWithOperators
from tests.simulator.remote_world import RemoteWorld
from tests.simulator.standby.world import RemoteStandbyWorld, StandbyWorld
from tests.simulator.transactions.workload import TransactionWorkload
from tests.simulator.world import ACCEPTED_MIN, World


@dataclass
class Run:
    seed: int
    counts: Counter
    trace: list[str]
    digest: int | None = None
    error: BaseException | None = None


@contextlib.contextmanager
def _logging_to(events):
    def keep(logger, level, event):
        events.trace.append(f"{events.now:8.3f}   log: {event}")
        raise structlog.DropEvent

    before = structlog.get_config()
    structlog.configure(processors=[keep], cache_logger_on_first_use=False)
    gc.disable()  # A run is short and small, and collecting takes a tenth of its time.
    try:
        yield
    finally:
        gc.enable()
        structlog.configure(**before)


def has_operators(seed):
    return seed % 5 == 2


def has_remote_queues(seed):
    return seed % 20 in (6, 10)


def has_standby(seed):
    """Of these ten in forty, one has remote queues, one rules, and one MQTT clients."""
    return seed % 40 in (0, 5, 10, 15, 18, 20, 21, 25, 35, 39)


def has_transactions(seed):
    """Of these five in forty, two have a standby."""
    return seed % 40 in (1, 5, 11, 16, 21)


def has_exchanges(seed):
    """Of these four in forty, one has a standby and rules, and one MQTT clients."""
    return seed % 40 in (18, 24, 31, 36)


WORKLOADS = {
    "operators": has_operators,
    "remote-queues": has_remote_queues,
    "standby": has_standby,
    "transactions": has_transactions,
    "exchanges": has_exchanges,
}


def world_for(seed):
    world = _kind_of_world(seed)(seed)
    if has_transactions(seed):
        world.transactions = TransactionWorkload(world)
    if has_exchanges(seed):
        world.exchanges = ExchangeWorkload(world)
    return world


def _kind_of_world(seed):
    if has_standby(seed):
        return RemoteStandbyWorld if has_remote_queues(seed) else StandbyWorld
    if has_remote_queues(seed):
        return RemoteWorld
    return WorldWithOperators if has_operators(seed) else World


def run_seed(seed):
    world = world_for(seed)
    run = Run(seed, world.events.counts, world.events.trace)
    with _logging_to(world.events):
        try:
            run.digest = world.run()
        except Exception as error:
            run.error = error
            run.trace += traceback.format_exc().splitlines()
    return run


def counts_of_passing_run(seed):
    """Assert that the run had traffic and faults and broke no invariant, and return its counts."""
    run = run_seed(seed)
    assert run.error is None, f"replay it: python -m tests.simulator --seed {seed}"
    assert run.counts["messages accepted"] >= ACCEPTED_MIN, seed
    assert any(run.counts[kind] for kind in KINDS), seed
    return run.counts

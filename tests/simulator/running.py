"""Runs one seed, quietly."""

import contextlib
import gc
import traceback
from collections import Counter
from dataclasses import dataclass

import structlog

from tests.simulator.operations.world import OperatedWorld
from tests.simulator.world import World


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


def world_for(seed):
    return OperatedWorld(seed) if seed % 5 == 2 else World(seed)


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

"""Runs full load with no faults, which must cause no election, no handover and no growth."""

import time
from collections.abc import Sequence

import meshmq
from benchmarks import site, traffic
from benchmarks.results import BenchmarkFailed, Figure, Options, progress
from meshmq_node.tools.local import LocalSite

_PROGRESS_S = 15
# The run is divided into this many periods, and the figures keep the peak of each for plotting.
_PERIODS = 30
# Steady growth would give a ratio of up to 3. Disk use also rises and falls with compaction.
_MEMORY_GROWTH_MAX, _DISK_GROWTH_MAX = 1.1, 1.25


async def run(options: Options) -> list[Figure]:
    async with site.three_nodes() as nodes:
        leader, follower, spare = await site.leader_first(nodes)
        async with (
            meshmq.connect(follower.url) as publisher,
            meshmq.connect(leader.url) as active,
            meshmq.connect(spare.url) as standby,
            active.consume(site.QUEUE, credit=traffic.WINDOW) as consumer,
            standby.consume(site.QUEUE),
        ):
            term, epoch = await _term_and_epoch(nodes)
            workload, use = (
                traffic.Workload(publisher, consumer),
                _ResourceUse(nodes, options.soak_seconds),
            )

            def watch() -> None:
                if consumer.epoch != epoch:
                    raise BenchmarkFailed(f"The consumer was replaced at {workload.delivered:,}.")
                use.sample()

            use.sample()
            rate = await workload.run(seconds=options.soak_seconds, each_second=watch)
            use.sample()
            last_term, last_epoch = await _term_and_epoch(nodes)
        await site.expect_depth(nodes, 0)
        memory = site.memory_mb(nodes, peak=True)
    return [
        Figure(f"rate over {options.soak_seconds} s", rate, "msg/s"),
        Figure("elections", last_term - term, target=("==", 0)),
        Figure("consumer handovers", last_epoch - epoch, target=("==", 0)),
        Figure("peak memory, largest node", max(memory), "MB", samples=memory),
        *_level("memory", use.memory, _MEMORY_GROWTH_MAX),
        *_level("disk", use.disk, _DISK_GROWTH_MAX),
    ]


class _ResourceUse:
    """Each node's peak use in each period of the run, in MB. A period with no sample has 0."""

    def __init__(self, nodes: LocalSite, seconds: int) -> None:
        self.memory = {node.name: [0.0] * _PERIODS for node in nodes.nodes}
        self.disk = {node.name: [0.0] * _PERIODS for node in nodes.nodes}
        self._nodes = nodes
        self._seconds = seconds
        self._started_at = time.monotonic()
        self._reported_s = 0.0

    def sample(self) -> None:
        elapsed = time.monotonic() - self._started_at
        period = min(int(elapsed / self._seconds * _PERIODS), _PERIODS - 1)
        memory, disk = site.memory_mb(self._nodes), list(map(site.disk_mb, self._nodes.nodes))
        for table, values in ((self.memory, memory), (self.disk, disk)):
            for peaks, value in zip(table.values(), values, strict=True):
                peaks[period] = max(peaks[period], value)
        if elapsed - self._reported_s >= _PROGRESS_S:
            self._reported_s = elapsed
            used = f"{max(memory):,.0f} MB of memory and {max(disk):,.0f} MB of disk"
            progress(f"{elapsed:.0f} of {self._seconds} s: a node has at most {used}")


def growth(peaks: Sequence[float]) -> float:
    """Return the peak of the run's last third, divided by that of its first third."""
    third = len(peaks) // 3
    return max(peaks[-third:]) / max(peaks[:third])


def _level(name: str, peaks: dict[str, list[float]], growth_max: float) -> list[Figure]:
    growths = tuple(map(growth, peaks.values()))
    return [
        *(
            Figure(f"{name} of {node}", max(each), "MB", None, tuple(each))
            for node, each in peaks.items()
        ),
        Figure(f"{name}, last third to first", max(growths), "x", ("<=", growth_max), growths),
    ]


async def _term_and_epoch(nodes: LocalSite) -> tuple[int, int]:
    """Both only rise, so comparing them before and after a run reveals any change in between."""
    term = await site.highest_term(nodes)
    return term, (await site.ask(nodes.nodes[0], "GET", f"queues/{site.QUEUE}"))["epoch"]

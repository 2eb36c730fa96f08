"""Full load with no faults, which must cause no election and no consumer handover."""

from itertools import count

import meshmq
from benchmarks import site, traffic
from benchmarks.results import BenchmarkFailed, Figure, Options, progress
from node.local import LocalSite

_PROGRESS_S = 15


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
            flow, seconds = traffic.Flow(publisher, consumer), count(1)

            def report() -> None:
                if consumer.epoch != epoch:
                    raise BenchmarkFailed(f"The consumer was replaced at {flow.delivered:,}.")
                if (second := next(seconds)) % _PROGRESS_S == 0:
                    progress(f"{second} of {options.soak_seconds} s: {flow.delivered:,} messages")

            rate = await flow.run(seconds=options.soak_seconds, each_second=report)
            last_term, last_epoch = await _term_and_epoch(nodes)
        await site.expect_depth(nodes, 0)
        memory = site.memory_mb(nodes, peak=True)
    return [
        Figure(f"rate over {options.soak_seconds} s", rate, "msg/s"),
        Figure("peak memory, largest node", max(memory), "MB", samples=memory),
        Figure("elections", last_term - term, target=("==", 0)),
        Figure("consumer handovers", last_epoch - epoch, target=("==", 0)),
    ]


async def _term_and_epoch(nodes: LocalSite) -> tuple[int, int]:
    """Neither ever falls, so their ends tell of everything between."""
    terms = [(await site.ask(node, "GET", "site"))["term"] for node in nodes.nodes]
    return max(terms), (await site.ask(nodes.nodes[0], "GET", f"queues/{site.QUEUE}"))["epoch"]

"""Measures disk use while one old message stays unacknowledged and many later ones are consumed."""

import meshmq
from benchmarks import site, traffic
from benchmarks.results import Figure, Options, progress

_OLD = 2**63  # A number that none of the later messages has.
_PERIODS = 10
# Steady growth would give a ratio of 2. Level use gives about 1, depending on where the samples
# fall between compactions.
_GROWTH_MAX = 1.25


async def run(options: Options) -> list[Figure]:
    peaks = [0.0] * _PERIODS
    async with site.three_nodes() as nodes:
        await traffic.fill(nodes.url, range(_OLD, _OLD + 1))
        async with (
            meshmq.connect(nodes.url) as client,
            client.consume(site.QUEUE, credit=traffic.WINDOW + 1) as consumer,
        ):
            old = await traffic.expect_next(consumer, _OLD)
            workload = traffic.Workload(client, consumer)

            def sample() -> None:
                period = min(workload.delivered * _PERIODS // options.passing, _PERIODS - 1)
                used = max(map(site.disk_mb, nodes.nodes))
                if not peaks[period]:
                    progress(
                        f"{workload.delivered:,} of {options.passing:,} passed: {used:,.0f} MB"
                    )
                peaks[period] = max(peaks[period], used)

            sample()
            await workload.run(count=options.passing, each_second=sample)
            sample()
        await site.crash(nodes)
        await site.restart(nodes)
        await site.expect_depth(nodes, 1)
        copies = 0
        for node in nodes.nodes:  # Each reads the body from its own disk.
            async with meshmq.connect(node.url) as client, client.consume(site.QUEUE) as consumer:
                copies += (await traffic.expect_next(consumer, _OLD)).id == old.id
    early, late = max(peaks[: _PERIODS // 2]), max(peaks[_PERIODS // 2 :])
    return [
        Figure("bodies that passed", options.passing * traffic.BODY_BYTES / 1e6, "MB"),
        Figure("peak use on a node", max(peaks), "MB", samples=tuple(peaks)),
        Figure("second half's peak to first's", late / early, "x", ("<=", _GROWTH_MAX)),
        Figure("nodes that deliver the old message", copies, target=("==", 3)),
    ]

"""Business events with large bodies, and with many queues.

Sites have three nodes, with the publishers on a follower and the subscribers on the leader.
"""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial

from benchmarks import brokers, eventload, site
from benchmarks.eventload import LoadSpec, Result
from benchmarks.results import Figure, Options, median_of, run_alternating, share_of

Round = Callable[[int], Awaitable[Result]]  # It takes its length in seconds.

KINDS = {"persistent": LoadSpec(persistent=True), "direct": LoadSpec(persistent=False)}

# A case misses its target if its rate is under this share of its baseline's.
_BASELINE_SHARE_MIN = 0.25
_SIZES = {"1 KB": 1000, "64 KB": 64_000, "1 MB": 1_000_000}  # The mean of each case's bodies.
# The most bytes in flight. MQTT drops direct messages for a subscriber that is 8 MiB behind.
_PERSISTENT_BYTES, _DIRECT_BYTES = 16_000_000, 4_000_000
_QUEUES = 10, 100


async def sizes(options: Options) -> list[Figure]:
    figures = []
    async with site.running(3) as nodes:
        for kind, spec in KINDS.items():
            rounds = {
                f"{kind}, {name}": partial(brokers.measure, nodes, _sized(spec, size))
                for name, size in _SIZES.items()
            }
            found = await rates(rounds, options)
            volumes = [
                median_of(rate.name, [each * size / 1e6 for each in rate.samples], "MB/s")
                for rate, size in zip(found, _SIZES.values(), strict=True)
            ]
            worst = min(volumes[1:], key=lambda figure: figure.value)
            share = share_of(f"{worst.name} to 1 KB", worst, volumes[0], _BASELINE_SHARE_MIN)
            figures += [*found, *volumes, share]
    return figures


async def queues(options: Options) -> list[Figure]:
    async with site.running(3) as nodes:
        rounds = {
            f"{count:,} queues": partial(brokers.measure, nodes, LoadSpec(True, subscribers=count))
            for count in _QUEUES
        }
        return with_shares(await rates(rounds, options), _BASELINE_SHARE_MIN)


async def rates(rounds: Mapping[str, Round], options: Options) -> list[Figure]:
    """Alternate the rounds, and return the median rate of each."""
    results = await run_alternating(
        rounds, options.with_fewer_rounds(), lambda each: f"{each['msgs_per_s']:,.0f} a second"
    )
    return [
        replace(
            median_of(name, [result["msgs_per_s"] for result in each], "msg/s"),
            note=eventload.limit_note(each),
        )
        for name, each in results.items()
    ]


def with_shares(figures: list[Figure], least: float) -> list[Figure]:
    """Add each later figure's share of the first, which is the baseline."""
    plain, *others = figures
    return [*figures, *(share_of(f"{each.name}: share", each, plain, least) for each in others)]


def _sized(spec: LoadSpec, size: int) -> LoadSpec:
    window = min(spec.window, (_PERSISTENT_BYTES if spec.persistent else _DIRECT_BYTES) // size)
    publishers = min(spec.publishers, window)
    return replace(spec, sizes=(size // 2, size * 3 // 2), window=window, publishers=publishers)

"""Benchmarks of what `table` leaves out: other protocols, large bodies, many queues and topics.

Sites have three nodes, with the publisher on a follower and the consumer on the leader.
"""

import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial

from benchmarks import amqp, brokers, rest, site, traffic
from benchmarks.mqttload import LoadSpec
from benchmarks.results import Figure, Options, median_of, run_alternating
from benchmarks.subprocesses import WAIT_S_MAX, output_of
from meshmq_node.tools.local import LocalNode, LocalSite

# Takes its length in seconds, and returns messages a second.
Round = Callable[[int], Awaitable[float]]
Generator = Callable[[LocalNode, LocalNode, int], Awaitable[float]]

_ROUNDS_MAX = 3
# A case misses its target if its rate is under this share of its baseline's.
_BASELINE_SHARE_MIN = 0.25
_KINDS = {"persistent": True, "direct": False}
_SIZES = {"1 KB": 1000, "64 KB": 64_000, "1 MB": 1_000_000}
# The most bytes in flight. MQTT drops direct messages for a subscriber that is 8 MiB behind.
_PERSISTENT_BYTES, _DIRECT_BYTES = 16_000_000, 4_000_000
_QUEUES = 100
_TOPICS = 10_000, 100_000  # The first count fits in a node's caches, and the second does not.


async def protocols(options: Options) -> list[Figure]:
    async with site.three_nodes() as nodes:
        rounds = {
            "MQTT": partial(_mqtt, nodes, LoadSpec(persistent=True)),
            "native client": partial(_native, nodes, 1),
            "AMQP": partial(_through_queue, nodes, amqp.rate),
            f"REST, {rest.CONNECTIONS} connections": partial(_through_queue, nodes, rest.rate),
        }
        figures = await _rates(rounds, options)
    return [*figures, _ratio("native client to MQTT", figures[1], figures[0], 0.5)]


async def sizes(options: Options) -> list[Figure]:
    figures = []
    async with site.running(3) as nodes:
        for kind, persistent in _KINDS.items():
            in_flight = _PERSISTENT_BYTES if persistent else _DIRECT_BYTES
            rounds = {
                f"{kind}, {name}": partial(
                    _mqtt, nodes, LoadSpec(persistent, size, min(traffic.WINDOW, in_flight // size))
                )
                for name, size in _SIZES.items()
            }
            rates = await _rates(rounds, options)
            volumes = [
                median_of(rate.name, [each * size / 1e6 for each in rate.samples], "MB/s")
                for rate, size in zip(rates, _SIZES.values(), strict=True)
            ]
            worst = min(volumes[1:], key=lambda figure: figure.value)
            figures += [*rates, *volumes, _ratio(f"{worst.name} to 1 KB", worst, volumes[0])]
    return figures


async def queues(options: Options) -> list[Figure]:
    async with site.running(3) as nodes:
        rounds = {
            "one publisher and queue": partial(_native, nodes, 1),
            f"{_QUEUES} publishers and queues": partial(_native, nodes, _QUEUES),
        }
        one, many = await _rates(rounds, options)
    return [one, many, _ratio(f"{_QUEUES} to one", many, one)]


async def topics(options: Options) -> list[Figure]:
    figures = []
    async with site.running(3) as nodes:
        for kind, persistent in _KINDS.items():
            specs = {f"{kind}, one topic, 100 bytes": LoadSpec(persistent)}
            for count in _TOPICS:
                varied = LoadSpec(persistent, size=20, flags=f"--size-max 180 --topics {count}")
                specs[f"{kind}, {count:,} topics, 20 to 180 bytes"] = varied
            rounds = {name: partial(_mqtt, nodes, spec) for name, spec in specs.items()}
            one, *others = await _rates(rounds, options)
            figures += [
                one,
                *others,
                *(_ratio(f"{each.name}, to one", each, one) for each in others),
            ]
    return figures


def fewer_rounds(options: Options) -> Options:
    return replace(options, rounds=min(options.rounds, _ROUNDS_MAX))


async def _rates(rounds: Mapping[str, Round], options: Options) -> list[Figure]:
    rates = await run_alternating(rounds, fewer_rounds(options))
    return [median_of(name, each, "msg/s") for name, each in rates.items()]


def _ratio(name: str, case: Figure, plain: Figure, least: float = _BASELINE_SHARE_MIN) -> Figure:
    return Figure(name, case.value / plain.value, "x", (">=", least))


async def _mqtt(nodes: LocalSite, spec: LoadSpec, seconds: int) -> float:
    return (await brokers.measure(nodes, spec, seconds))["msgs_per_s"]


async def _native(nodes: LocalSite, publishers: int, seconds: int) -> float:
    """Use the tested program's `meshmq bench`, so that compiled nodes get a compiled client."""
    leader, _, follower = await site.leader_first(nodes)
    arguments = (
        f"bench --json --url {follower.url} --consume-url {leader.url} "
        f"--publishers {publishers} --seconds {seconds}"
    )
    output = await output_of(*site.PROGRAM.get(), *arguments.split(), timeout=seconds + WAIT_S_MAX)
    return float(json.loads(output)["messages_per_second"])


async def _through_queue(nodes: LocalSite, generator: Generator, seconds: int) -> float:
    leader, _, follower = await site.leader_first(nodes)
    rate = await generator(follower, leader, seconds)
    await site.expect_depth(nodes, 0)
    return rate

"""Compares MeshMQ with other brokers, using `mqttload` as the load for all of them."""

import contextlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import NamedTuple

from benchmarks import brokers, site
from benchmarks.brokers import Broker, MeshMQ
from benchmarks.mqttload import LoadSpec, Result
from benchmarks.other_brokers import JetStream, Mosquitto, Nats, OtherBroker, RabbitMQ
from benchmarks.results import Figure, Options, median_of, progress, run_alternating

_AFTER_KILL_S = 2


class Metric(NamedTuple):
    field: str  # The key in mqttload's result.
    unit: str
    label: str = ""
    scale: float = 1

    def of(self, result: Result) -> float:
        return result[self.field] * self.scale


class Target(NamedTuple):
    peer: type[OtherBroker]
    ratio: float | None  # None reports the ratio without a target.
    form: str | None = None  # "compiled" or "pure", if the target is for only that form of MeshMQ.


_RATE = (Metric("msgs_per_s", "msg/s"),)


@dataclass(frozen=True, slots=True)
class Row:
    title: str
    nodes: int
    spec: LoadSpec
    targets: tuple[Target, ...]
    metrics: tuple[Metric, ...] = _RATE
    kills_leader: bool = False

    async def run(self, options: Options) -> list[Figure]:
        async with contextlib.AsyncExitStack() as stack:
            ours = [await stack.enter_async_context(brokers.meshmq(self.nodes))]
            if ours[0].form != "pure" and any(each.form == "pure" for each in self.targets):
                ours += await self._pure_too(stack)
            peers: dict[Target, Broker] = {
                each: await stack.enter_async_context(each.peer.running(self.nodes))
                for each in self.targets
                if options.with_peer and each.peer.is_installed()
            }
            rounds = {each.name: self._round_of(each) for each in (*ours, *peers.values())}
            results = await run_alternating(rounds, options, self._describe)
        return [
            figure
            for metric in self.metrics
            for figure in self.figures(metric, results, ours, peers)
        ]

    async def _pure_too(self, stack: contextlib.AsyncExitStack) -> list[MeshMQ]:
        """Start this environment's own MeshMQ as the pure form, unless it is compiled as well."""
        token = site.PROGRAM.set(site.OWN_PROGRAM)
        try:
            if await brokers.form() != "pure":
                progress("There is no pure MeshMQ here, so its target is left out.")
                return []
            return [await stack.enter_async_context(brokers.meshmq(self.nodes))]
        finally:
            site.PROGRAM.reset(token)

    def _round_of(self, broker: Broker) -> Callable[[int], Awaitable[Result]]:
        if not self.kills_leader:
            return partial(broker.measure, self.spec)
        is_warm = False

        async def one_round(seconds: int) -> Result:
            nonlocal is_warm
            if is_warm:
                return await broker.lose_leader(self.spec, _AFTER_KILL_S)
            is_warm = True  # Warming up needs no kill, which would cost a restart.
            return await broker.measure(LoadSpec(persistent=True), seconds)

        return one_round

    def _describe(self, result: Result) -> str:
        values = (f"{each.of(result):,.{2 * (each.unit == 'ms')}f}" for each in self.metrics)
        busy = f"the generator took {result['generator_cpu']:.0%} of a core"
        return f"{' and '.join(values)} {self.metrics[0].unit}; {busy}"

    def figures(
        self,
        metric: Metric,
        results: Mapping[str, list[Result]],
        ours: list[MeshMQ],
        peers: Mapping[Target, Broker],
    ) -> list[Figure]:
        title = f"{self.title}, {metric.label}" if metric.label else self.title
        samples = {name: list(map(metric.of, each)) for name, each in results.items()}
        figures = [
            median_of(f"{title}: {name}", each, metric.unit) for name, each in samples.items()
        ]
        for target, peer in peers.items():
            broker = next((each for each in ours if each.form == target.form), ours[0])
            ratio = median(samples[broker.name]) / median(samples[peer.name])
            figures.append(
                Figure(
                    f"{title}, {broker.form}" if target.form else title,
                    1 / ratio if metric.unit == "ms" else ratio,
                    "x",
                    (">=", target.ratio)
                    if target.ratio and target.form in (None, broker.form)
                    else None,
                    against=peer.name,
                )
            )
        return figures


_DIRECT, _PERSISTENT = LoadSpec(persistent=False), LoadSpec(persistent=True)
ROWS = {
    "direct": Row(
        "Direct, one to one",
        1,
        _DIRECT,
        (Target(Nats, 1, "compiled"), Target(Mosquitto, 2, "pure")),
    ),
    "fan-out": Row(
        "Direct, one to ten",
        1,
        LoadSpec(persistent=False, flags="--subscribers 10"),
        (Target(Nats, 1),),
        (Metric("deliveries_per_s", "deliveries/s"),),
    ),
    # NATS takes MQTT clients in a cluster only if it has three nodes, so both have three.
    "two-nodes": Row("Direct, between two nodes", 3, _DIRECT, (Target(Nats, 1),)),
    "varied": Row(
        "Direct, 10,000 topics",
        1,
        LoadSpec(persistent=False, size=20, flags="--size-max 180 --topics 10000"),
        (Target(Nats, None),),
    ),
    "one-node": Row("Persistent, one node", 1, _PERSISTENT, (Target(Mosquitto, 2),)),
    "quorum": Row("Persistent, three nodes", 3, _PERSISTENT, (Target(RabbitMQ, 3),)),
    "jetstream": Row("Persistent, three nodes", 3, _PERSISTENT, (Target(JetStream, 1.5),)),
    "latency": Row(
        "One at a time",
        3,
        LoadSpec(persistent=True, flags="--latency"),
        (Target(RabbitMQ, 1),),
        (Metric("p50_us", "ms", "p50", 1e-3), Metric("p99_us", "ms", "p99", 1e-3)),
    ),
    "pause": Row(
        "Pause after the leader is killed",
        3,
        # QoS 1 lets a broker deliver again what was unacknowledged when its leader died.
        LoadSpec(persistent=True, flags="--await-signal --allow-duplicates"),
        (Target(RabbitMQ, 1),),
        (Metric("max_ack_gap_ms", "ms"),),
        kills_leader=True,
    ),
}


def missing_peers(names: list[str]) -> list[str]:
    """Return installation advice for each broker that these rows need and that is missing."""
    peers = (target.peer for name in names if name in ROWS for target in ROWS[name].targets)
    return [
        f"{peer.title} is not installed, so MeshMQ is measured without it. {peer.remedy}"
        for peer in dict.fromkeys(peers)
        if not peer.is_installed()
    ]

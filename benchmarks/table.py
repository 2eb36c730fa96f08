"""Compares MeshMQ with other brokers, using `eventload` as the load for all of them."""

import contextlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from benchmarks import brokers, eventload, site
from benchmarks.brokers import Broker, MeshMQ
from benchmarks.eventload import ONE_TOPIC, LoadSpec, Result
from benchmarks.other_brokers import (
    JetStream,
    Mosquitto,
    Nats,
    NatsOverMqtt,
    OtherBroker,
    PeerPool,
    RabbitMQ,
)
from benchmarks.results import Figure, Options, median_of, progress, run_alternating

_AFTER_KILL_S = 2
_TIME_UNITS = "ms", "µs"


class Metric(NamedTuple):
    field: str  # The key in eventload's result.
    unit: str
    label: str = ""
    scale: float = 1
    is_judged: bool = True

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

    async def run(self, options: Options, pool: PeerPool) -> list[Figure]:
        if self.spec.is_one_topic:
            options = options.with_shorter_rounds()
        targets = [each for each in self.targets if options.with_peer and each.peer.is_installed()]
        running = await pool.run_only([each.peer for each in targets], self.nodes)
        peers: dict[Target, Broker] = dict(zip(targets, running, strict=True))
        async with contextlib.AsyncExitStack() as stack:
            ours = [await stack.enter_async_context(brokers.meshmq(self.nodes))]
            if ours[0].form != "pure" and any(each.form == "pure" for each in self.targets):
                ours += await self._pure_too(stack)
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
            return await broker.measure(replace(self.spec, flags=()), seconds)

        return one_round

    def _describe(self, result: Result) -> str:
        values = (
            f"{each.of(result):,.{2 * (each.unit == 'ms')}f} {each.unit}" for each in self.metrics
        )
        busy = f"the generator took {result['generator_cpu']:.0%} of a core"
        return f"{' and '.join(values)}; {busy}"

    def figures(
        self,
        metric: Metric,
        results: Mapping[str, list[Result]],
        ours: list[MeshMQ],
        peers: Mapping[Target, Broker],
    ) -> list[Figure]:
        """Return a ratio for each peer, and the plain figure of a form that met no peer."""
        title = f"{self.title}, {metric.label}" if metric.label else self.title

        def side(broker: Broker) -> Figure:
            rounds = results[broker.name]
            figure = median_of(broker.name, list(map(metric.of, rounds)), metric.unit)
            states_share = self.spec.is_amqp091 and metric.is_judged
            return replace(figure, note=eventload.limit_note(rounds, states_share))

        figures, unmatched = [], list(ours)
        for target, peer in peers.items():
            broker = next((each for each in ours if each.form == target.form), ours[0])
            unmatched = [each for each in unmatched if each is not broker]
            mine, theirs = side(broker), side(peer)
            ratio = mine.value / theirs.value
            is_judged = metric.is_judged and target.form in (None, broker.form)
            figures.append(
                Figure(
                    f"{title}, {broker.form}" if target.form else title,
                    1 / ratio if metric.unit in _TIME_UNITS else ratio,
                    "x",
                    (">=", target.ratio) if target.ratio and is_judged else None,
                    against=peer.name,
                    sides=(mine, theirs),
                )
            )
        return figures + [replace(side(each), name=f"{title}, {each.form}") for each in unmatched]


_DIRECT, _PERSISTENT = LoadSpec(persistent=False), LoadSpec(persistent=True)
_P50, _P99 = Metric("p50_us", "ms", "p50", 1e-3), Metric("p99_us", "ms", "p99", 1e-3)
EVENTS = {
    "direct": Row("Direct", 1, _DIRECT, (Target(Nats, 1.5),)),
    "two-nodes": Row("Direct, between two nodes", 3, _DIRECT, (Target(Nats, 1.2),)),
    "many-clients": Row(
        "Direct, 1,000 publishers and 100 subscribers",
        1,
        replace(_DIRECT, publishers=1000, subscribers=100),
        (Target(Nats, 1),),
    ),
    "one-node": Row("Persistent, one node", 1, _PERSISTENT, (Target(JetStream, 2),)),
    "three-nodes": Row(
        "Persistent, three nodes", 3, _PERSISTENT, (Target(JetStream, 3), Target(RabbitMQ, 9))
    ),
    "latency": Row(
        "Persistent, three nodes, 1,000 a second",
        3,
        replace(_PERSISTENT, flags=("--rate=1000",)),
        (Target(RabbitMQ, 2), Target(JetStream, None)),
        (_P50, _P99._replace(is_judged=False)),
    ),
}

_STORED = replace(ONE_TOPIC, persistent=True)
BEST_CASE = {
    "best-direct": Row(
        "Direct, one to one",
        1,
        ONE_TOPIC,
        (Target(NatsOverMqtt, 1, "compiled"), Target(Mosquitto, 2, "pure")),
    ),
    "best-fan-out": Row(
        "Direct, one to ten",
        1,
        replace(ONE_TOPIC, subscribers=10),
        (Target(NatsOverMqtt, 1),),
        (Metric("deliveries_per_s", "deliveries/s"),),
    ),
    # NATS takes MQTT clients in a cluster only if it has three nodes, so both have three.
    "best-two-nodes": Row("Direct, between two nodes", 3, ONE_TOPIC, (Target(NatsOverMqtt, 1),)),
    "best-one-node": Row("Persistent, one node", 1, _STORED, (Target(Mosquitto, 2),)),
    "best-three-nodes": Row(
        "Persistent, three nodes", 3, _STORED, (Target(JetStream, 1.5), Target(RabbitMQ, 3))
    ),
    "best-latency": Row(
        "One at a time",
        3,
        replace(_STORED, window=1, flags=("--latency",)),
        (Target(RabbitMQ, 1),),
        (_P50, _P99),
    ),
    "pause": Row(
        "Pause after the leader is killed",
        3,
        # QoS 1 lets a broker deliver again what was unacknowledged when its leader died.
        replace(_STORED, flags=("--await-signal", "--allow-repeats")),
        (Target(RabbitMQ, 1),),
        (Metric("max_ack_gap_ms", "ms"),),
        kills_leader=True,
    ),
}

_ORDERS = LoadSpec(True, publishers=12, subscribers=6, window=1200, is_amqp091=True)
_RATE_AND_COST = *_RATE, Metric("broker_cpu_us", "µs", "CPU time a message", is_judged=False)
AMQP_091 = {
    "amqp091-queues": Row("Six queues", 3, _ORDERS, (Target(RabbitMQ, 3),), _RATE_AND_COST),
    "amqp091-wide-window": Row(
        "Six queues, 6,000 in flight",
        3,
        replace(_ORDERS, window=6000, flags=("--prefetch=1000",)),
        (Target(RabbitMQ, 3),),
        _RATE_AND_COST,
    ),
    "amqp091-one-queue": Row(
        "One queue",
        3,
        # One consumer has as much prefetch as the six have together.
        replace(_ORDERS, subscribers=1, flags=("--prefetch=1200",)),
        (Target(RabbitMQ, None),),
        _RATE_AND_COST,
    ),
    "amqp091-one-at-a-time": Row(
        "Six queues, one at a time",
        3,
        replace(_ORDERS, window=_ORDERS.publishers),
        (Target(RabbitMQ, None),),
        _RATE_AND_COST,
    ),
}
ROWS = EVENTS | BEST_CASE | AMQP_091


def missing_peers(names: list[str]) -> list[str]:
    """Return installation advice for each broker that these rows need and that is missing."""
    peers = (target.peer for name in names if name in ROWS for target in ROWS[name].targets)
    remedies = {peer.title: peer.remedy for peer in peers if not peer.is_installed()}
    return [
        f"{title} is not installed, so MeshMQ is measured without it. {remedy}"
        for title, remedy in remedies.items()
    ]

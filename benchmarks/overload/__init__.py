"""Loads that must cause no election, no long wait for other clients, and no excess memory use.

Each runs on three fresh nodes, at its full size and at a tenth of it. Start at `LOADS` below.
"""

import resource
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial

from benchmarks import site
from benchmarks.overload import amqp091, fan_out, floods, held_state
from benchmarks.overload.measurement import LoadRun
from benchmarks.results import BenchmarkFailed, Figure, Options, Relation, progress
from meshmq_node.transport import ports

_WAIT_MS_MAX = 1000
_BUDGET_MB = 512
_OPEN_FILES = 11_000


@dataclass(frozen=True, slots=True)
class Load:
    apply_load: Callable[[LoadRun], Awaitable[None]]
    has_tls: bool = False
    memory_mb_max: int = _BUDGET_MB
    # The most by which the load's own figures may multiply between a tenth of the size and the
    # whole.
    growth_max: float | None = None

    async def run(self, options: Options) -> list[Figure]:
        scale = options.load_percent / 100
        ports.allow_many_connections()
        if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < _OPEN_FILES * scale:
            raise BenchmarkFailed(f"This needs {_OPEN_FILES:,} open files. Raise `ulimit -n`.")
        tenth, whole = [await self._run_at_size(size, options) for size in (scale / 10, scale)]
        target: tuple[Relation, float] | None = ("<=", self.growth_max) if self.growth_max else None
        growths = [
            Figure(f"{small.name}, whole to tenth", large.value / small.value, "x", target)
            for small, large in zip(tenth.figures, whole.figures, strict=True)
            if small.value
        ]
        tenths = [replace(each, name=f"a tenth: {each.name}") for each in self._figures(tenth)]
        return [*self._figures(whole), *tenths, *growths]

    async def _run_at_size(self, scale: float, options: Options) -> LoadRun:
        async with site.empty_mesh() as mesh:
            nodes = mesh.add_site("bench", tls=self.has_tls)
            await mesh.start()
            seconds = min(options.load_seconds, 10)
            load_run = LoadRun(mesh, nodes, await site.leader_first(nodes), scale, seconds)
            started_at = time.monotonic()
            await self.apply_load(load_run)
        progress(
            f"at {scale:.1%}: waited {load_run.worst_wait_s * 1000:,.0f} ms, {load_run.elections} "
            f"elections, {load_run.peak_mb:,.0f} MB, in {time.monotonic() - started_at:.1f} s"
        )
        return load_run

    def _figures(self, load_run: LoadRun) -> list[Figure]:
        return [
            Figure(
                "bystander's worst wait", load_run.worst_wait_s * 1000, "ms", ("<", _WAIT_MS_MAX)
            ),
            Figure("elections", load_run.elections, "", ("==", 0)),
            Figure("peak memory", load_run.peak_mb, "MB", ("<", self.memory_mb_max)),
            *load_run.figures,
        ]


def _flood(
    sender: floods.Sender, connections: int = 1000, is_linked: bool = False, has_tls: bool = False
) -> Load:
    apply_load = partial(floods.flood, sender=sender, connections=connections, is_linked=is_linked)
    return Load(apply_load, has_tls)


_QOS_0 = partial(floods.mqtt, qos=0)

AMQP_091_LOADS = {
    "flood-amqp091": _flood(floods.over_amqp091, 200),
    "flood-amqp091-unconfirmed": _flood(partial(floods.over_amqp091, confirms=False), 200),
    "large-amqp091": Load(partial(floods.large, sender=floods.over_amqp091)),
    "channels": Load(amqp091.channels),
    "unfinished": Load(amqp091.unfinished),
    "stalled-amqp091": Load(amqp091.stalled),
    "unacknowledged": Load(amqp091.unacknowledged),
    "declarations": Load(amqp091.declarations),
    "bindings-topic": Load(amqp091.topic_bindings),
    "bindings-headers": Load(amqp091.headers_bindings),
}
LOADS = {
    "absent-sessions": Load(fan_out.absent_sessions),
    "alternating": Load(partial(fan_out.alternating, queues=500, messages=4000)),
    "alternating-wide": Load(partial(fan_out.alternating, queues=10_000, messages=200)),
    "alternating-imported": Load(
        partial(fan_out.alternating, queues=500, messages=4000, is_imported=True)
    ),
    "broadcast": Load(partial(fan_out.broadcast, qos=1)),
    "broadcast-qos0": Load(partial(fan_out.broadcast, qos=0)),
    "flood-qos0": _flood(_QOS_0),
    "flood-qos1": _flood(floods.mqtt),
    "flood-qos2": _flood(partial(floods.mqtt, qos=2)),
    "flood-tls": _flood(floods.mqtt, has_tls=True),
    "flood-websocket": _flood(partial(floods.mqtt, is_websocket=True)),
    "flood-amqp": _flood(floods.over_amqp, 200),
    "flood-rest": _flood(floods.rest),
    "flood-native": _flood(floods.native, 200),
    "flood-link": _flood(floods.mqtt, is_linked=True),
    "flood-link-qos0": _flood(_QOS_0, is_linked=True),
    "restart": Load(fan_out.restart, growth_max=2),
    "retained": Load(held_state.retained, growth_max=2),
    # Snapshots add up to a third to the time at any large size, and the run at a tenth of the size
    # is too short to take one.
    "dead-letters": Load(held_state.dead_letters, growth_max=14),
    "stalled": Load(
        partial(held_state.stalled, qos=0, messages=1000, size=10_000), memory_mb_max=200
    ),
    "stalled-qos1": Load(partial(held_state.stalled, qos=1, messages=3, size=9_900_000)),
    "large-mqtt": Load(partial(floods.large, sender=floods.mqtt)),
    "large-tls": Load(partial(floods.large, sender=floods.mqtt), has_tls=True),
    "large-amqp": Load(partial(floods.large, sender=floods.over_amqp)),
    "large-rest": Load(partial(floods.large, sender=floods.rest)),
    "large-native": Load(partial(floods.large, sender=floods.native)),
    "filters": Load(partial(held_state.filters, qos=0)),
    "filters-qos1": Load(partial(held_state.filters, qos=1)),
    **AMQP_091_LOADS,
}

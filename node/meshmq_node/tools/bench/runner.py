"""Runs one benchmark on a running mesh, with topics and temporary queues of its own."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import meshmq
from meshmq.errors import ConnectionFailed, MeshMQError, NotFound, Problem, Refused
from meshmq_node.tools.bench.latencies import Latencies
from meshmq_node.tools.bench.shapes import FixedTopics, Orders, Shape
from meshmq_node.tools.bench.workload import Load, Stream, all_of

# A wildcard at the first level does not match this prefix, so even a queue that subscribes to every
# topic gets none of the benchmark's messages.
TOPIC_PREFIX = "#P2P/BENCH/"

_GRACE_MS = 10_000  # If a run is killed, the site deletes its temporary queues after this long.
_ROUTE_S_MAX = 20.0
_PROBE_S = 0.1
_CLOSE_S_MAX = 5.0
_DIALS_MAX = 10  # With more at once, a login could time out while the node checks the others.

_SMALLER = "Lower --publishers or --subscribers, or raise the limit."
# A node's own advice about rights and limits is meant for applications.
_REMEDIES = {
    "limit-reached": _SMALLER,
    "rate-limited": "The benchmark publishes at full speed. Use a tenant with no max_publish_rate.",
    "not-authorized": f"The user must be allowed to publish and subscribe to {TOPIC_PREFIX}>.",
}


@dataclass(frozen=True, slots=True)
class Plan:
    persistent: bool
    one_topic: bool  # Whether each publisher keeps to a topic and a subscriber of its own.
    body_bytes_min: int
    body_bytes_max: int
    publishers: int
    subscribers: int
    window: int  # The messages in flight, for all publishers together.
    latency: bool
    may_fill_replay_log: bool


async def run(
    plan: Plan, publish_url: str, consume_url: str, seconds: float, note: Callable[[str], None]
) -> dict[str, Any]:
    """Return the plan with its results. Raises MeshMQError."""
    name, latencies = os.urandom(6).hex(), Latencies()
    shape, clients = _shape(plan, f"{TOPIC_PREFIX}{name}/"), _Clients(name)
    try:
        publishers, streams = await _open(plan, shape, clients, publish_url, consume_url)
        load = Load(
            publishers, streams, shape, plan.window, latencies.add if plan.latency else None
        )
        elapsed = await _run_load(load, seconds, note)
    except MeshMQError as error:
        if (remedy := _REMEDIES.get(error.code)) is None:
            raise
        raise Refused(Problem(error.code, error.problem.message, remedy)) from None
    finally:
        await clients.close()
    report = asdict(plan) | {
        "body_bytes": round(load.ledger.sent_bytes / load.delivered),
        "messages": load.delivered,
        "seconds": round(elapsed, 3),
        "messages_per_second": round(load.delivered / elapsed, 1),
        "megabytes_per_second": round(load.ledger.sent_bytes / elapsed / 1e6, 3),
    }
    if plan.latency:
        for key, percent in (("p50_ms", 50), ("p99_ms", 99), ("max_ms", 100)):
            report[key] = latencies.percentile_ms(percent)
    return report


class _Clients:
    """The connections of one run."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._clients: list[meshmq.Client] = []
        self._dials = asyncio.Semaphore(_DIALS_MAX)

    async def connect(self, url: str) -> meshmq.Client:
        client = meshmq.connect(url, client_id=f"bench-{self._name}-{len(self._clients)}")
        self._clients.append(client)
        async with self._dials:
            return await client

    async def close(self) -> None:
        closings = (asyncio.wait_for(client.close(), _CLOSE_S_MAX) for client in self._clients)
        await asyncio.gather(*closings, return_exceptions=True)


def _shape(plan: Plan, prefix: str) -> Shape:
    sizes = plan.body_bytes_min, plan.body_bytes_max
    if plan.one_topic:
        topics = [f"{prefix}{number}" for number in range(plan.publishers)]
        return FixedTopics(topics, plan.subscribers, *sizes)
    return Orders(prefix, plan.subscribers, *sizes)


async def _open(
    plan: Plan, shape: Shape, clients: _Clients, publish_url: str, consume_url: str
) -> tuple[list[meshmq.Client], list[Stream]]:
    """Return the publishers, and the streams that their messages are known to reach."""
    # The first two connect alone, so that a wrong password is tried only once.
    publishers, readers = [await clients.connect(publish_url)], [await clients.connect(consume_url)]
    if plan.persistent and not plan.may_fill_replay_log:
        await _protect_replay_log(publishers[0])
        await _protect_replay_log(readers[0])
    try:
        publishers += await all_of(map(clients.connect, [publish_url] * (plan.publishers - 1)))
        readers += await all_of(map(clients.connect, [consume_url] * (plan.subscribers - 1)))
    except ConnectionFailed as error:
        # The nodes took the first connections, so the number of them is the likely cause.
        remedy = f"This run takes {plan.publishers + plan.subscribers:,} connections. {_SMALLER}"
        raise ConnectionFailed(Problem(error.code, error.problem.message, remedy)) from None

    async def open_stream(subscriber: int) -> Stream:
        client, subscription = readers[subscriber], shape.subscription(subscriber)
        stream: Stream = (
            client.consume_temporary(subscription, grace_ms=_GRACE_MS, credit=plan.window)
            if plan.persistent
            else client.subscribe(subscription)
        )
        await stream.__aenter__()  # The stream is closed when its client is.
        publisher = publishers[subscriber % plan.publishers]
        await _await_route(publisher, stream, shape.topic(subscriber, subscriber), plan.persistent)
        return stream

    return publishers, await all_of(map(open_stream, range(plan.subscribers)))


async def _run_load(load: Load, seconds: float, note: Callable[[str], None]) -> float:
    """Run the load, report the rate each second, and return the seconds that it took."""
    started_at = noted_at = time.monotonic()
    noted = 0

    def report() -> None:
        nonlocal noted, noted_at
        now = time.monotonic()
        rate = (load.delivered - noted) / (now - noted_at)
        note(f"{now - started_at:.0f} of {seconds:g} s: {rate:,.0f} messages a second")
        noted, noted_at = load.delivered, now

    await load.run(seconds=seconds, each_second=report)
    return time.monotonic() - started_at


async def _protect_replay_log(client: meshmq.Client) -> None:
    """Raise Refused if the tenant's replay log might store the benchmark's messages.

    A full replay log drops its oldest messages, so a few seconds of this load could erase a site's
    history.
    """
    exception = f"!{TOPIC_PREFIX}>"
    remedy = "Nothing was sent. Pass --direct, or --fill-replay-log to go on all the same"
    try:
        log = await client.replay_log().describe()
    except NotFound:
        return
    except Refused as error:
        fault = f"Whether a replay log would take the messages is unknown: {error.problem.message}"
        raise Refused(Problem("bench-fills-replay-log", fault, f"{remedy}.")) from None
    patterns = [each for each in log["subscriptions"] if not each.startswith("!")]
    may_match = not patterns or any("#" in each.partition("/")[0] for each in patterns)
    if may_match and not log["paused"] and exception not in log["subscriptions"]:
        fault = f"The replay log at node {client.node} would drop older messages to keep these."
        remedy += f", or add {exception!r} to the log's subscriptions."
        raise Refused(Problem("bench-fills-replay-log", fault, remedy))


async def _await_route(
    publisher: meshmq.Client, stream: Stream, topic: str, persistent: bool
) -> None:
    """Wait until the publisher's messages reach the stream, and consume every probe sent.

    A subscription takes a moment to reach another site.
    """
    try:
        async with asyncio.timeout(_ROUTE_S_MAX):
            message = None
            while message is None:
                await publisher.publish(topic, b"probe", persistent=persistent)
                with contextlib.suppress(TimeoutError):
                    message = await stream.receive(_PROBE_S)
            await publisher.publish(topic, b"last", persistent=persistent)
            while message.body != b"last":
                await message.ack()
                message = await stream.receive()
            await message.ack(confirm=True)
    except TimeoutError:
        fault = f"No message reached the consumer within {_ROUTE_S_MAX:g} s. Nothing was measured."
        remedy = (
            "Check that both URLs name the same tenant and linked sites, and that the user's "
            f"rights and the sites' export and import lists allow {TOPIC_PREFIX}>."
        )
        raise MeshMQError(Problem("bench-no-route", fault, remedy)) from None

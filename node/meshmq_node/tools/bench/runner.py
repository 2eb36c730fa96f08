"""Runs one benchmark on a running mesh, with topics and temporary queues of its own."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

import meshmq
from meshmq.errors import MeshMQError, NotFound, Problem, Refused
from meshmq_node.tools.bench.latencies import Latencies
from meshmq_node.tools.bench.workload import Stream, Workload

# A wildcard at the first level does not match this prefix, so even a queue that subscribes to every
# topic gets none of the benchmark's messages.
TOPIC_PREFIX = "#P2P/BENCH/"

_GRACE_MS = 10_000  # If a run is killed, the site deletes its temporary queues after this long.
_ROUTE_S_MAX = 20.0
_PROBE_S = 0.1
_CLOSE_S_MAX = 5.0

Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class Plan:
    persistent: bool
    body_bytes: int
    publishers: int
    window: int  # The messages in flight, for all publishers together.
    latency: bool
    may_fill_replay_log: bool


async def run(
    plan: Plan, publish_url: str, consume_url: str, seconds: float, note: Callable[[str], None]
) -> dict[str, Any]:
    """Return the plan with its results. Raises MeshMQError."""
    name, latencies = os.urandom(6).hex(), Latencies()
    clients: list[meshmq.Client] = []

    async def connect(url: str) -> meshmq.Client:
        client = await meshmq.connect(url, client_id=f"bench-{name}-{len(clients)}")
        clients.append(client)
        return client

    async def open_workload(number: int) -> Workload:
        topic = f"{TOPIC_PREFIX}{name}/{number}"
        window = len(range(number, plan.window, plan.publishers))
        publisher, client = await connect(publish_url), await connect(consume_url)
        if number == 0 and plan.persistent and not plan.may_fill_replay_log:
            await _protect_replay_log(publisher)
            await _protect_replay_log(client)
        stream: Stream = (
            client.consume_temporary(topic, grace_ms=_GRACE_MS, credit=window)
            if plan.persistent
            else client.subscribe(topic)
        )
        await stream.__aenter__()  # The stream is closed when its client is.
        await _await_route(publisher, stream, topic, plan.persistent)
        return Workload(
            publisher,
            stream,
            [topic],
            window=window,
            body_bytes=plan.body_bytes,
            on_delivery=latencies.add if plan.latency else None,
        )

    try:
        # The first one connects alone, so that a wrong password is tried only once.
        workloads = [await open_workload(0)]
        workloads += await _all_of(map(open_workload, range(1, plan.publishers)))
        elapsed = await _run_load(workloads, seconds, note)
    finally:
        closings = (asyncio.wait_for(client.close(), _CLOSE_S_MAX) for client in clients)
        await asyncio.gather(*closings, return_exceptions=True)
    messages = sum(workload.delivered for workload in workloads)
    report = asdict(plan) | {
        "messages": messages,
        "seconds": round(elapsed, 3),
        "messages_per_second": round(messages / elapsed, 1),
        "megabytes_per_second": round(messages * plan.body_bytes / elapsed / 1e6, 3),
    }
    if plan.latency:
        for key, percent in (("p50_ms", 50), ("p99_ms", 99), ("max_ms", 100)):
            report[key] = latencies.percentile_ms(percent)
    return report


async def _run_load(
    workloads: list[Workload], seconds: float, note: Callable[[str], None]
) -> float:
    """Run the workloads, report the rate each second, and return the seconds that they took."""
    started_at = noted_at = time.monotonic()
    noted = 0

    async def report() -> None:
        nonlocal noted, noted_at
        while True:
            await asyncio.sleep(1)
            now, delivered = time.monotonic(), sum(workload.delivered for workload in workloads)
            rate = (delivered - noted) / (now - noted_at)
            note(f"{now - started_at:.0f} of {seconds:g} s: {rate:,.0f} messages a second")
            noted, noted_at = delivered, now

    reporting = asyncio.create_task(report())
    try:
        await _all_of(workload.run(seconds=seconds) for workload in workloads)
    finally:
        reporting.cancel()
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


async def _all_of(coroutines: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """Run the coroutines together. The first error cancels the others, and is raised unwrapped."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = list(map(group.create_task, coroutines))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]

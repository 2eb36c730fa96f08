"""Business events over other protocols and under harder conditions, each against plain MQTT.

Unless a case says otherwise, a site has three nodes, with the publishers on a follower and the
subscribers on the leader. Each case takes turns with its plain baseline.
"""

import asyncio
import contextlib
import itertools
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import aiohttp

import meshmq
from benchmarks import amqp, brokers, cases, eventload, links, rest, security, site
from benchmarks.cases import Round
from benchmarks.eventload import LoadSpec, Result
from benchmarks.results import BenchmarkFailed, Figure, Options, median_of, progress
from benchmarks.subprocesses import WAIT_S_MAX, output_of
from meshmq import wire
from meshmq_node.tools.local import LocalNode, LocalSite

Generator = Callable[[LocalNode, LocalNode, int], Awaitable[float]]
# Given a pattern, it subscribes for the length of a block.
Subscribe = Callable[[str], contextlib.AbstractAsyncContextManager[Any]]

_SHARE_MIN = 0.7
_PROTOCOL_SHARE_MIN = 0.5
_REST_RATE_MIN = 6000
# With a known first level, rights and other subscriptions can name the traffic's topics.
_KINDS = {kind: replace(spec, flags=("--prefix=bench",)) for kind, spec in cases.KINDS.items()}
# None of these matches the traffic, but most share its first levels, and two all but its last.
_OTHER_PATTERNS = (
    "bench/Sales/SalesOrder/Created/v1/org{digit}/1{digit}/order{number}",
    "bench/Sales/SalesOrder/*/v1/*/*/customer{number}*",
    "bench/Sales/SalesOrder/*/v1/partner{number}/>",
    "bench/Sales/*/*/v2/org{number}/>",
    "bench/Billing/Invoice/Paid/v1/org{digit}/{number}",
    "plant{digit}/*/sensor{number}/>",
    "plant{digit}/line/{number}/state",
)
_PER_QUEUE = 4000
_CHANGES_PER_S = 100
_HOLD_S = 0.05  # How long each of the changing subscriptions lasts.


async def protocols(options: Options) -> list[Figure]:
    async with site.running(3) as nodes:
        rounds = {
            "MQTT": partial(brokers.measure, nodes, cases.KINDS["persistent"]),
            "native client": partial(_through, nodes, _native),
            "AMQP": partial(_through, nodes, amqp.rate),
            "REST": partial(_through, nodes, rest.rate),
        }
        *others, posts = await cases.rates(rounds, options.with_shorter_rounds())
    posts = replace(posts, target=(">=", _REST_RATE_MIN))
    return [*cases.with_shares(others, _PROTOCOL_SHARE_MIN), posts]


async def other_site(options: Options) -> list[Figure]:
    """Small sites show the cost of the link. With six nodes, they also compete for the cores."""
    figures = []
    for nodes, kinds in ((1, list(_KINDS)), (3, ["persistent"])):
        async with links.two_sites(nodes) as (near, far):
            for kind in kinds:
                spec = cases.KINDS[kind]
                rounds = {
                    "plain": partial(brokers.measure, near, spec),
                    "to another site": partial(_between, near, far, spec),
                }
                figures += await _compare(f"{kind}, sites of {nodes}", rounds, options)
    return figures


async def tls(options: Options) -> list[Figure]:
    if not eventload.has_tls():
        return []
    figures = []
    async with site.running(3) as plain, security.secure_site() as (secure, password):
        authority = f"--ca={secure.nodes[0].certificates}/ca.crt"
        login = authority, f"--user={security.USER}", f"--password={password}"
        for kind, spec in _KINDS.items():
            rounds = {
                "plain": partial(brokers.measure, plain, spec),
                "TLS and a user with rights": partial(
                    brokers.measure, secure, replace(spec, flags=spec.flags + login)
                ),
            }
            figures += await _compare(kind, rounds, options)
    return figures


async def many_subscriptions(options: Options) -> list[Figure]:
    """Half of the other subscriptions are on queues, and half are direct."""
    patterns = [_other_pattern(number) for number in range(options.subscriptions)]
    queued, direct = patterns[::2], patterns[1::2]
    figures = []
    async with (
        site.running(3) as plain,
        site.running(3) as crowded,
        meshmq.connect((await crowded.leader()).url) as client,
    ):
        progress(f"making {len(patterns):,} subscriptions")
        for start in range(0, len(queued), _PER_QUEUE):
            await site.put_queue(crowded, f"other{start}", queued[start : start + _PER_QUEUE])
        for start in range(0, len(direct), wire.PATTERNS_PER_FRAME_MAX):
            # They all end at once, with the connection.
            await client.subscribe(
                *direct[start : start + wire.PATTERNS_PER_FRAME_MAX]
            ).__aenter__()
        for kind, spec in _KINDS.items():
            rounds = {
                "plain": partial(brokers.measure, plain, spec),
                f"{len(patterns):,} other subscriptions": partial(brokers.measure, crowded, spec),
            }
            figures += await _compare(kind, rounds, options)
    return figures


async def changing_subscriptions(options: Options) -> list[Figure]:
    figures = []
    async with (
        site.three_nodes() as nodes,
        meshmq.connect((leader := await nodes.leader()).url) as client,
        aiohttp.ClientSession(leader.http_url) as session,
    ):
        changers = {
            "direct subscriptions changing": _Changer(client.subscribe),
            "a queue's subscriptions changing": _Changer(partial(_on_queue, session)),
        }
        for kind, spec in _KINDS.items():
            plain: Round = partial(brokers.measure, nodes, spec)
            rounds = {name: partial(each.during, plain) for name, each in changers.items()}
            figures += await _compare(kind, {"plain": plain, **rounds}, options)
    # A rate under fewer changes than were asked for would prove nothing.
    kept_up = 0.9 * _CHANGES_PER_S
    return figures + [
        median_of(name, each.rates, "changes/s", (">=", kept_up)) for name, each in changers.items()
    ]


PARTS = {
    "protocols": protocols,
    "other-site": other_site,
    "tls": tls,
    "many-subscriptions": many_subscriptions,
    "changing-subscriptions": changing_subscriptions,
}


def missing_libraries(names: list[str]) -> list[str]:
    if "tls" not in names or eventload.has_tls():
        return []
    return ["OpenSSL's headers are missing, so `tls` is left out. Run `apt install libssl-dev`."]


async def _compare(title: str, rounds: Mapping[str, Round], options: Options) -> list[Figure]:
    named = {f"{title}, {name}": each for name, each in rounds.items()}
    return cases.with_shares(await cases.rates(named, options.with_shorter_rounds()), _SHARE_MIN)


async def _through(nodes: LocalSite, generator: Generator, seconds: int) -> Result:
    leader, _, follower = await site.leader_first(nodes)
    return {"msgs_per_s": await generator(follower, leader, seconds)}


async def _native(publish_on: LocalNode, consume_on: LocalNode, seconds: int) -> float:
    """Use the tested program's `meshmq bench`, so that compiled nodes get a compiled client."""
    urls = f"--url={publish_on.url}", f"--consume-url={consume_on.url}"
    command = *site.PROGRAM.get(), "bench", "--json", *urls, f"--seconds={seconds}"
    output = await output_of(*command, timeout=seconds + WAIT_S_MAX)
    return float(json.loads(output)["messages_per_second"])


async def _between(near: LocalSite, far: LocalSite, spec: LoadSpec, seconds: int) -> Result:
    publish_on, consume_on = (await site.leader_first(near))[-1], await far.leader()
    return await eventload.run(spec, publish_on.mqtt_port, consume_on.mqtt_port, seconds)


def _other_pattern(number: int) -> str:
    return _OTHER_PATTERNS[number % len(_OTHER_PATTERNS)].format(number=number, digit=number % 10)


@contextlib.asynccontextmanager
async def _on_queue(session: aiohttp.ClientSession, pattern: str) -> AsyncIterator[None]:
    async def change(field: str) -> None:
        async with session.patch(f"/api/v1/queues/{site.QUEUE}", json={field: [pattern]}) as answer:
            text = await answer.text()
        if answer.status != 200:
            raise BenchmarkFailed(f"A change of subscriptions was answered with {text}.")

    await change("add_subscriptions")
    yield
    await change("remove_subscriptions")


class _Changer:
    """Adds new subscriptions and removes them, by the clock, however slowly each is confirmed."""

    def __init__(self, subscribe: Subscribe) -> None:
        self.rates: list[float] = []  # The changes a second that were confirmed in each round.
        self._subscribe = subscribe
        self._patterns = map(_other_pattern, itertools.count())
        self._confirmed = 0

    async def during(self, one_round: Round, seconds: int) -> Result:
        started_at, before = time.monotonic(), self._confirmed
        load = asyncio.ensure_future(one_round(seconds))
        changes: list[asyncio.Task[None]] = []
        try:
            while not load.done():
                changes.append(asyncio.create_task(self._add_and_remove()))
                due_at = started_at + 2 * len(changes) / _CHANGES_PER_S
                await asyncio.sleep(due_at - time.monotonic())
            self.rates.append((self._confirmed - before) / (time.monotonic() - started_at))
            await asyncio.gather(*changes)
            return load.result()
        finally:
            for task in (load, *changes):
                task.cancel()

    async def _add_and_remove(self) -> None:
        async with self._subscribe(next(self._patterns)):
            self._confirmed += 1
            await asyncio.sleep(_HOLD_S)
        self._confirmed += 1

"""Measures a site with TLS and access rules under a flood of bad logins."""

import asyncio
import contextlib
import itertools
import os
import sys
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import replace

import aiohttp

import meshmq
from benchmarks import site
from benchmarks.results import BenchmarkFailed, Figure, Options, progress
from benchmarks.traffic import WINDOW, Workload
from meshmq import tls
from meshmq.addresses import parse_url
from meshmq_node.tools.local import LocalNode, LocalSite

USER = "service"

_FLOOD_S_MAX = 20
# Guessers for each second of the flood, so that a short run is a light one too.
_GUESSERS_PER_S = 10
_OTHERS = [f"team{number}/*/>" for number in range(50)]
_RIGHTS = {
    # The pattern that allows the measured topics comes last, after 50 others and an exception.
    "publish": [*_OTHERS, "!bench/private/>", "bench/>"],
    "subscribe": ["replies/$client-username/>", "bench/Sales/>"],
    "queues": [site.QUEUE],
}


async def run(options: Options) -> list[Figure]:
    async with secure_site() as (nodes, password):
        await site.put_queue(nodes)
        return [
            Figure("messages before the flood", await _rate(nodes, password, 1), "msg/s"),
            *await _flood(nodes, password, min(options.load_seconds, _FLOOD_S_MAX)),
        ]


@contextlib.asynccontextmanager
async def secure_site() -> AsyncIterator[tuple[LocalSite, str]]:
    """Yield three nodes with TLS everywhere, and the password of USER, who may use `bench/`."""
    password = os.urandom(16).hex()
    secrets = {name: os.urandom(16).hex() for name in ("MESHMQ_SECRET", "MESHMQ_ADMIN_PASSWORD")}
    async with site.empty_mesh() as mesh:
        nodes = mesh.add_site("bench", nodes=3, tls=True, environment=secrets)
        await mesh.start()
        await site.ask(nodes.nodes[0], "PUT", f"users/{USER}", _RIGHTS | {"password": password})
        await _check_rules(_url(await nodes.leader(), USER, password))
        yield nodes, password


def _url(node: LocalNode, user: str, password: str) -> str:
    return replace(parse_url(node.url), user=user, password=password).text()


async def _check_rules(url: str) -> None:
    async with meshmq.connect(url) as client:
        try:
            await client.publish("bench/private/1")
        except meshmq.Refused as error:
            if error.code == "not-authorized":
                return
    raise BenchmarkFailed("The access rules were not applied.")


async def _rate(nodes: LocalSite, password: str, seconds: int) -> float:
    """The consumer is on the leader, and the publisher on a follower."""
    leader, follower, _ = await site.leader_first(nodes)
    async with (
        meshmq.connect(_url(follower, USER, password)) as publisher,
        meshmq.connect(_url(leader, USER, password)) as client,
        client.consume(site.QUEUE, credit=WINDOW) as consumer,
    ):
        rate = await Workload(publisher, consumer).run(seconds=seconds)
    await site.expect_depth(nodes, 0)
    return rate


async def _flood(nodes: LocalSite, password: str, seconds: int) -> list[Figure]:
    """Send bad logins while messages flow.

    Each login has its own TLS handshake, and half of them go to the leader.
    """
    progress("flooding with bad logins")
    term, outcomes = await site.highest_term(nodes), Counter[str]()
    ordered = await site.leader_first(nodes)
    targets = itertools.cycle([ordered[0], *ordered])
    guessers = [
        asyncio.create_task(_guess(next(targets), number, outcomes))
        for number in range(seconds * _GUESSERS_PER_S)
    ]
    try:
        rate = await _rate(nodes, password, seconds)
        while not outcomes["refused"] and not any(each.done() for each in guessers):
            await asyncio.sleep(0.1)
            if outcomes["turned away"] > len(guessers):
                raise BenchmarkFailed("No bad login was judged.")
    finally:
        for each in guessers:
            each.cancel()
        ends = await asyncio.gather(*guessers, return_exceptions=True)
    if failure := next((each for each in ends if isinstance(each, Exception)), None):
        raise failure
    elections = await site.highest_term(nodes) - term
    return [
        Figure(f"bad logins refused in {seconds} s", outcomes["refused"]),
        Figure("bad logins turned away unjudged", outcomes["turned away"]),
        Figure("messages during the flood", rate, "msg/s"),
        Figure("new terms during the flood", elections, "", ("==", 0)),
    ]


async def _guess(node: LocalNode, number: int, outcomes: Counter[str]) -> None:
    # A node throttles failed logins by source address, so on Linux each HTTP guesser uses a
    # loopback address of its own.
    source = f"127.0.1.{number % 250 + 1}" if sys.platform == "linux" else node.host
    context = tls.client_context(node.tls_files or tls.Files())
    connector = aiohttp.TCPConnector(ssl=context, force_close=True, local_addr=(source, 0))
    async with aiohttp.ClientSession(connector=connector) as session:
        for turn in itertools.count(number):
            guess = os.urandom(8).hex()
            user = (f"nobody{guess}", USER, "admin")[turn % 3]
            try:
                if number % 5:
                    headers = {"Authorization": aiohttp.encode_basic_auth(user, guess)}
                    async with session.get(f"{node.http_url}/api/v1/site", headers=headers) as got:
                        outcome = {401: "refused", 503: "turned away"}.get(got.status)
                else:
                    # These come from the real clients' address, so they use other user names, or
                    # the real clients would be throttled too.
                    async with meshmq.connect(_url(node, f"nobody{guess}", guess)):
                        outcome = None
            except meshmq.LoginFailed:
                outcome = "refused"
            except (meshmq.MeshMQError, aiohttp.ClientError, OSError):
                outcome = "turned away"
            if outcome is None:
                raise BenchmarkFailed(f"A wrong password for {user} was not refused.")
            outcomes[outcome] += 1

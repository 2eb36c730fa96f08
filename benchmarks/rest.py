"""A REST load generator: many connections post one message at a time, and one pulls batches."""

import asyncio
import base64
import contextlib
import time

import aiohttp

from benchmarks import site, traffic
from benchmarks.results import BenchmarkFailed
from benchmarks.subprocesses import WAIT_S_MAX
from meshmq_node.tools.bench.workload import number_of
from meshmq_node.tools.local import LocalNode

CONNECTIONS = 100

_POST = (
    f"POST /TOPIC/{site.TOPIC} HTTP/1.1\r\nHost: 127.0.0.1\r\n"
    f"Content-Length: {traffic.BODY_BYTES}\r\n\r\n"
).encode()


async def rate(publish_on: LocalNode, consume_on: LocalNode, seconds: int) -> float:
    """Return the messages a second through the queue of `site.three_nodes`.

    The time runs until the last message is acknowledged.
    """
    started_at = time.monotonic()
    posts = (
        _post(publish_on, connection, started_at + seconds) for connection in range(CONNECTIONS)
    )
    posting = asyncio.gather(*posts)
    expected = list(range(CONNECTIONS))  # Each connection's messages keep their order.
    try:
        async with asyncio.timeout(seconds + WAIT_S_MAX), aiohttp.ClientSession() as session:
            delivered = 0
            while not (posting.done() and delivered >= sum(posting.result())):
                for body in await _pull(session, consume_on):
                    connection = number_of(body) % CONNECTIONS
                    if body != traffic.body(expected[connection]):
                        raise BenchmarkFailed(
                            f"Message {expected[connection]:,} was due, not {body!r}."
                        )
                    expected[connection] += CONNECTIONS
                    delivered += 1
            return delivered / (time.monotonic() - started_at)
    finally:
        posting.cancel()


async def _post(node: LocalNode, connection: int, stop_at: float) -> int:
    """Post until `stop_at`, and return how many messages were accepted.

    This writes raw HTTP, because a library would use as much CPU as the node does.
    """
    reader, writer = await asyncio.open_connection(node.host, node.http_port)
    with contextlib.closing(writer):
        count = 0
        while time.monotonic() < stop_at:
            writer.write(_POST + traffic.body(connection + count * CONNECTIONS))
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            length = int(head.partition(b"content-length:")[2].partition(b"\r")[0])
            answer = await reader.readexactly(length)
            if not head.startswith(b"http/1.1 200"):
                raise BenchmarkFailed(f"A post was answered with {answer!r}.")
            count += 1
        return count


async def _pull(session: aiohttp.ClientSession, node: LocalNode) -> list[bytes]:
    pull = f"{node.http_url}/PULL/{site.QUEUE}?max={traffic.WINDOW}&wait=50ms"
    async with session.post(pull) as response:
        if response.status == 204:
            return []
        if response.status != 200:
            raise BenchmarkFailed(f"A pull was answered with {await response.text()}.")
        batch = await response.json()
    async with session.post(f"{node.http_url}/ACK/{batch['receipt']}") as response:
        if response.status != 200:
            raise BenchmarkFailed(f"An acknowledgement was answered with {await response.text()}.")
    return [
        base64.b64decode(each["body"])
        if each["body_encoding"] == "base64"
        else each["body"].encode()
        for each in batch["messages"]
    ]

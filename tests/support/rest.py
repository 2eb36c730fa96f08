"""Publishing, pulling and reading events over HTTP."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import aiohttp
from yarl import URL

from meshmq_node.tools.local import LocalNode
from tests.support.waiting import DEADLINE_S


class Answer(NamedTuple):
    status: int
    headers: Any
    body: bytes

    @property
    def json(self) -> Any:
        return json.loads(self.body)

    @property
    def error(self) -> tuple[int, str]:
        return self.status, self.json.get("code")

    @property
    def receipt(self) -> str:
        return self.headers["MeshMQ-Receipt"]


def _session() -> aiohttp.ClientSession:
    options = {"auto_decompress": False, "skip_auto_headers": ["Content-Type"]}
    return aiohttp.ClientSession(read_bufsize=2**24, **options)


async def post(node: LocalNode, path: str, body: bytes = b"", headers: Any = None) -> Answer:
    url = URL(node.http_url + path, encoded=True)
    async with _session() as session, session.post(url, data=body, headers=headers) as response:
        return Answer(response.status, response.headers, await response.read())


async def publish(node: LocalNode, path: str, body: bytes = b"", headers: Any = None) -> str:
    answer = await post(node, path, body, headers)
    assert answer.status == 200, answer
    return answer.json["id"]


async def pull(node: LocalNode, queue: str, options: str = "") -> Answer:
    answer = await post(node, f"/PULL/{queue}?wait=1m&{options}")
    assert answer.status == 200, answer
    return answer


async def settle(node: LocalNode, receipt: str, verb: str = "ACK") -> int:
    answer = await post(node, f"/{verb}/{receipt}")
    assert answer.status == 200, answer
    return answer.json["settled"]


class EventStream:
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._content = response.content

    async def next(self) -> tuple[str, Any]:
        """Return the type and the data of the next event."""
        async with asyncio.timeout(DEADLINE_S):
            while True:
                block = (await self._content.readuntil(b"\n\n")).decode()
                assert block, "the stream has ended"
                fields = dict(line.split(": ", 1) for line in block.split("\n") if line)
                if "data" in fields:
                    return fields.get("event", "message"), json.loads(fields["data"])


@contextlib.asynccontextmanager
async def events(node: LocalNode, path: str) -> AsyncIterator[EventStream]:
    url = URL(f"{node.http_url}/EVENTS/{path}", encoded=True)
    async with _session() as session, session.get(url) as response:
        assert (response.status, response.content_type) == (200, "text/event-stream")
        yield EventStream(response)

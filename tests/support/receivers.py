"""An HTTP server on loopback for rules to post to, and short forms for setting rules up."""

import asyncio
import contextlib
import json
import socket
from typing import Any, NamedTuple
from urllib.parse import quote

import pytest_asyncio
from aiohttp import web
from msgspec.structs import replace

import meshmq
from meshmq_node.rules.requests import Request
from meshmq_node.rules.webhook_client import WebhookClient
from tests.support.admin import call
from tests.support.waiting import eventually


class Post(NamedTuple):
    method: str
    target: str  # As it was written.
    headers: Any
    body: bytes

    @property
    def head_bytes(self):
        lines = [f"{self.method} {self.target} HTTP/1.1", *map(": ".join, self.headers.items()), ""]
        return sum(len(line) + 2 for line in lines)

    @property
    def json(self):
        return json.loads(self.body)


class Server:
    """`answer` may be replaced. It takes a Post, and returns a response, or None for 200."""

    def __init__(self, tls=None):
        self.asked = []
        self.taken = []  # The posts that were answered with a success.
        # This socket never listens. It holds the port, so that no other program gets the port while
        # the server is stopped.
        self.reservation = socket.socket()
        self.reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self.reservation.bind(("127.0.0.1", 0))
        self.port = self.reservation.getsockname()[1]
        self._tls = tls
        self._runner = None

    @property
    def url(self):
        return f"{'https' if self._tls else 'http'}://127.0.0.1:{self.port}"

    async def answer(self, post):
        return None

    async def start(self):
        app = web.Application(client_max_size=2**25)
        app.router.add_route("*", r"/{path:[\s\S]*}", self._handle)
        self._runner = web.AppRunner(
            app, shutdown_timeout=0.01, access_log=None, max_field_size=2**16
        )
        await self._runner.setup()
        options = {"ssl_context": self._tls, "reuse_port": True}
        await web.TCPSite(self._runner, "127.0.0.1", self.port, **options).start()

    async def stop(self):
        if self._runner is not None:
            await self._runner.cleanup()
            self._runner = None

    async def has_taken(self, count):
        await eventually(lambda: len(self.taken) >= count)
        assert len(self.taken) == count
        return self.taken

    async def _handle(self, request):
        post = Post(request.method, request.raw_path, request.headers, await request.read())
        self.asked.append(post)
        response = await self.answer(post)
        response = web.Response() if response is None else response
        if response.status < 300:
            self.taken.append(post)
        return response


@contextlib.asynccontextmanager
async def serving(tls=None):
    server = Server(tls)
    await server.start()
    try:
        yield server
    finally:
        await server.stop()
        server.reservation.close()


@pytest_asyncio.fixture(loop_scope="module")
async def server(us, name):
    """The test's rule is deleted before the server stops, so that nothing dials a freed port."""
    async with serving() as server:
        yield server
        await us.nodes[0].request("DELETE", f"/api/v1/rules/{name}")


async def posting(site, name, url, rule=None, **receiver):
    await put(site, "receivers", name, url=url, **{"retry_delay_ms": 10} | receiver)
    await put(site, "rules", name, subscriptions=[f"{name}/>"], receiver=name, **rule or {})


async def send(site, name, *bodies, **options):
    async with meshmq.connect(site.url) as client:
        sent = [client.publish_nowait(f"{name}/é", body, **options) for body in bodies]
        return [receipt.id for receipt in await asyncio.gather(*sent)]


@contextlib.asynccontextmanager
async def dialled(receiver):
    """Yields a function that sends a request as a rule would, and returns the reply."""

    async def ask(method="POST", body=b"{}"):
        reply = asyncio.Future()
        line.send(Request(method, receiver.url, (), body, "id"), reply.set_result)
        return await reply

    webhook_client = WebhookClient(lambda: None, ())
    line = webhook_client.open_pool(replace(receiver, allow_private=True))
    try:
        yield ask
    finally:
        line.close()
        await webhook_client.close()


async def put(where, collection: str, name: str, tenant: str = "", **settings) -> Any:
    async def attempt():
        answer = await call(where, "PUT", f"{collection}/{name}?tenant={tenant}", settings)
        assert not answer.get("pending_sites")
        return answer

    return await eventually(attempt)


async def rule_reaches(where, name: str, tenant: str = "", **facts) -> Any:
    """A fact is one of the rule's keys, or one of its counters."""

    async def has_reached():
        rule = await call(where, "GET", f"rules/{name}?tenant={tenant}")
        assert {key: (rule | rule["counters"])[key] for key in facts} == facts
        return rule

    return await eventually(has_reached)


async def messages_in(where, queue: str, tenant: str = "") -> list[Any]:
    path = f"queues/{quote(queue, safe='')}/messages?limit=1000&tenant={tenant}"
    return (await call(where, "GET", path))["messages"]


async def dead_letters(where, rule: str) -> list[tuple[str, str]]:
    """Return the reason and the body of each of the rule's dead letters."""
    return [
        (each["dead_letter"]["reason"], each["body"])
        for each in await messages_in(where, "#DEAD_MSG_QUEUE")
        if each["dead_letter"]["queue"] in (rule, f"#RULE/{rule}")
    ]

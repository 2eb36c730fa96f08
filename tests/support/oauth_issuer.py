"""An issuer of OAuth tokens on loopback, and a proxy to reach it through."""

import asyncio
import contextlib
import time

import jwt
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec

KEYS = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("old", "new", "stranger")}
OAUTH = {"audience": "meshmq", "issuer": "the-issuer"}


def public(key, algorithm="ES256", **more):
    return jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True) | more


def token(kid="old", key=None, algorithm="ES256", seconds=3600, **claims):
    usual = {"sub": "ann", "aud": "meshmq", "iss": "the-issuer", "exp": time.time() + seconds}
    given = {name: value for name, value in (usual | claims).items() if value is not None}
    key = None if algorithm == "none" else key or KEYS[kid]
    return jwt.encode(given, key, algorithm, {"kid": kid})


class Issuer:
    def __init__(self):
        self.listed, self.fetches, self.status = ["old"], 0, 200
        self.kid = None  # If set, every key is listed under it.
        self.may_answer = asyncio.Event()
        self.may_answer.set()

    async def serve(self, request):
        self.fetches += 1
        await self.may_answer.wait()
        keys = [public(KEYS[each], kid=self.kid or each) for each in self.listed]
        return web.json_response({"keys": keys}, status=self.status)

    async def redirect(self, request):
        raise web.HTTPFound(request.query["to"])


@contextlib.asynccontextmanager
async def issuing(context=None):
    issuer, app = Issuer(), web.Application()
    app.router.add_get("/keys", issuer.serve)
    app.router.add_get("/moved", issuer.redirect)
    await (runner := web.AppRunner(app, shutdown_timeout=0.1)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=context).start()
    issuer.url = f"http{'s' if context else ''}://127.0.0.1:{runner.addresses[0][1]}"
    issuer.oauth = OAUTH | {"jwks_url": f"{issuer.url}/keys"}
    try:
        yield issuer
    finally:
        issuer.may_answer.set()
        await runner.cleanup()


class Proxy:
    """An HTTP proxy that serves CONNECT, and only to loopback."""

    def __init__(self):
        self.heads, self.status = [], 200

    async def serve(self, reader, writer):
        with contextlib.closing(writer):
            self.heads.append(head := (await reader.readuntil(b"\r\n\r\n")).decode())
            writer.write(b"HTTP/1.1 %d Answer\r\n\r\n" % self.status)
            if self.status == 200:
                port = int(head.split()[1].rpartition(":")[2])
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
                await asyncio.gather(_relay(reader, far_writer), _relay(far_reader, writer))


async def _relay(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        while data := await reader.read(2**16):
            writer.write(data)


@contextlib.asynccontextmanager
async def proxying():
    proxy = Proxy()
    async with await asyncio.start_server(proxy.serve, "127.0.0.1", 0) as server:
        proxy.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        yield proxy

"""Carries requests to receivers, with aiohttp: logins, signatures, and the guard on addresses."""

import asyncio
import re
import socket
import ssl
import time
from base64 import b64encode
from collections.abc import Callable, Sequence
from functools import lru_cache
from math import inf
from typing import Annotated, Any
from urllib.parse import quote_plus, urlencode

import aiohttp
import msgspec
from multidict import CIMultiDict
from yarl import URL

from meshmq.addresses import why_unusable
from meshmq.version import __version__
from node.broker.rules.parts import Basic, Bearer, OAuth, Receiver
from node.rules import guard, requests
from node.rules.requests import Reply, Request

RECORD_BYTES_MAX = 4_000_000

_REPLY_BYTES_MAX = 64 * 2**10  # Of an answer that is no record: a token, or one to a post.
_REPEATABLE = "meshmq-ids", "solace-user-property-"
_TOKEN = re.compile(r"[!-~]{1,16000}")


class _Token(msgspec.Struct):
    access_token: str
    expires_in: Annotated[float, msgspec.Meta(ge=0)] | None = None


class _NoToken(Exception):
    """Its text holds no secret."""


@lru_cache(maxsize=64)
def trusting(authorities: str) -> ssl.SSLContext:
    """Raises ssl.SSLError, ValueError or TypeError for what is not PEM."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=authorities)
    return context


class Courier:
    def __init__(self, wake: Callable[[], None], networks: Sequence[guard.Network]) -> None:
        self.wake = wake
        self.networks = networks
        self.closing: set[asyncio.Task[None]] = set()

    def dial(self, receiver: Receiver) -> "_Line":
        return _Line(self, receiver)

    async def close(self) -> None:
        """Wait for the lines that have been closed."""
        await asyncio.gather(*self.closing)


class _Line:
    """It has connections of its own, so no other receiver can use them up."""

    def __init__(self, courier: Courier, receiver: Receiver) -> None:
        self._courier = courier
        self._receiver = receiver
        self._session: aiohttp.ClientSession | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._token, self._token_ends_at = "", -inf
        self._logging_in = asyncio.Lock()
        self._refusal = ""  # The guard's, which aiohttp may merge with other errors.

    def send(self, request: Request, done: Callable[[Reply], None]) -> None:
        task = asyncio.create_task(self._deliver(request, done))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._session is not None:
            closing = asyncio.create_task(self._session.close())
            self._courier.closing.add(closing)
            closing.add_done_callback(self._courier.closing.discard)

    async def _deliver(self, request: Request, done: Callable[[Reply], None]) -> None:
        timeout_s = self._receiver.timeout_ms / 1000
        try:
            async with asyncio.timeout(timeout_s):
                reply = await self._exchange(request)
        except TimeoutError:
            reply = Reply(problem=f"did not answer within {timeout_s:g} s")
        except Exception as error:  # The worker must hear of any, or it would wait for ever.
            reply = Reply(problem=self._describe(error))
        self._courier.wake()
        done(reply)

    def _describe(self, error: Exception) -> str:
        """A library's own words may quote the URL, which can hold a secret."""
        refusal, self._refusal = self._refusal, ""
        if isinstance(error, _NoToken):
            return f"could not be logged in to: its token_url {error}"
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            reason = getattr(error.certificate_error, "verify_message", "unknown")
            return f"has a certificate that is not trusted ({reason})"
        if isinstance(error, aiohttp.ClientSSLError):
            return "failed the TLS handshake"
        if isinstance(error, aiohttp.ClientConnectorDNSError):
            return f"was not reached: the name {error.host} cannot be resolved"
        if isinstance(error, aiohttp.ClientConnectorError):
            return f"was not reached: {refusal or why_unusable(error)}"
        return f"gave no whole answer in HTTP ({type(error).__name__})"

    async def _exchange(self, request: Request) -> Reply:
        receiver, headers = self._receiver, CIMultiDict[str]()
        for name, value in (*receiver.secret_headers.items(), *request.headers):
            if name.lower().startswith(_REPEATABLE):
                headers.add(name, value)
            else:
                headers[name] = value
        if receiver.auth is not None:
            headers["Authorization"] = await self._authorization(receiver.auth)
        if receiver.signing_secret is not None:
            headers.update(requests.signature(receiver.signing_secret, request, int(time.time())))
        bytes_max = RECORD_BYTES_MAX if request.method == "GET" else _REPLY_BYTES_MAX
        url = URL(request.url, encoded=True)  # Or its escapes would be undone.
        reply = await self._ask(request.method, url, headers, request.body, bytes_max)
        if reply.status == 401:
            self._token_ends_at = -inf
        return reply

    async def _ask(
        self, method: str, url: URL, headers: CIMultiDict[str], body: bytes, bytes_max: int
    ) -> Reply:
        data = None if method == "GET" else body
        async with self._open().request(
            method, url, headers=headers, data=data, allow_redirects=False
        ) as response:
            content = bytearray()
            while len(content) <= bytes_max and (piece := await response.content.readany()):
                content += piece
            return Reply(
                response.status,
                retry_after=response.headers.get("Retry-After", ""),
                body=bytes(content) if len(content) <= bytes_max else None,
                content_type=response.headers.get("Content-Type"),
            )

    def _open(self) -> aiohttp.ClientSession:
        if self._session is None:
            authorities = self._receiver.ca
            connector = aiohttp.TCPConnector(
                ssl=trusting(authorities) if authorities else True, socket_factory=self._socket
            )
            self._session = aiohttp.ClientSession(
                connector=connector,
                timeout=aiohttp.ClientTimeout(),
                cookie_jar=aiohttp.DummyCookieJar(),
                auto_decompress=False,
                headers={"User-Agent": f"MeshMQ/{__version__}", "Accept-Encoding": "identity"},
            )
        return self._session

    def _socket(self, found: tuple[Any, ...]) -> socket.socket:
        """Each address comes here just before it is dialled, so DNS cannot change it meanwhile."""
        family, kind, protocol, _, (address, *_) = found
        networks, allow_private = self._courier.networks, bool(self._receiver.allow_private)
        if refusal := guard.refusal(address, networks, allow_private=allow_private):
            self._refusal = f"the address {address} is refused, as {refusal}"
            raise PermissionError(self._refusal)
        return socket.socket(family, kind, protocol)

    async def _authorization(self, auth: Basic | Bearer | OAuth) -> str:
        if isinstance(auth, Basic):
            return _basic(auth.username, auth.password)
        if isinstance(auth, Bearer):
            return f"Bearer {auth.token}"
        async with self._logging_in:
            if time.monotonic() >= self._token_ends_at:
                asked_at, token = time.monotonic(), await self._fetch_token(auth)
                life_s = inf if token.expires_in is None else token.expires_in
                self._token, self._token_ends_at = token.access_token, asked_at + life_s * 0.9
        return f"Bearer {self._token}"

    async def _fetch_token(self, auth: OAuth) -> _Token:
        form = {"grant_type": "client_credentials", "scope": auth.scope, "audience": auth.audience}
        headers = CIMultiDict({"Content-Type": "application/x-www-form-urlencoded"})
        headers["Accept"] = "application/json"
        if auth.credentials_in == "body":
            form |= {"client_id": auth.client_id, "client_secret": auth.client_secret}
        else:  # RFC 6749 has both encoded first.
            headers["Authorization"] = _basic(
                *map(quote_plus, (auth.client_id, auth.client_secret))
            )
        body = urlencode({name: value for name, value in form.items() if value}).encode()
        try:
            reply = await self._ask("POST", URL(auth.token_url), headers, body, _REPLY_BYTES_MAX)
        except (aiohttp.ClientError, OSError) as error:
            raise _NoToken(self._describe(error)) from None
        if reply.status != 200:
            raise _NoToken(f"answered {reply.status}")
        try:
            token = msgspec.json.decode(reply.body or b"", type=_Token, strict=False)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            token = None
        if token is None or not _TOKEN.fullmatch(token.access_token):
            raise _NoToken("gave no access_token")
        return token


def _basic(user: str, password: str) -> str:
    return "Basic " + b64encode(f"{user}:{password}".encode()).decode()

"""Sends requests to receivers with aiohttp, adding logins, signatures and the address filter."""

import asyncio
import socket
import ssl
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from meshmq import tls
from meshmq.addresses import why_unusable
from meshmq.version import __version__
from meshmq_node.base import address_filter
from meshmq_node.rules import oauth, requests, responses
from meshmq_node.rules.requests import RECORD_BYTES_MAX, REQUEST_HEAD_BYTES_MAX, Reply, Request
from meshmq_node.statemachine.rules.parts import Basic, Bearer, OAuth, Receiver

_TOKEN_REPLY_BYTES_MAX = 64 * 2**10
_CLIENT_HEAD_BYTES = 160  # The method, User-Agent, Content-Length and the like.
_REPEATABLE = "solace-user-property-"


class WebhookClient:
    """Opens a connection pool for each use of a receiver. A node has one of these."""

    def __init__(
        self, wake: Callable[[], None], networks: Sequence[address_filter.Network]
    ) -> None:
        self.wake = wake
        self.networks = networks
        self.closing: set[asyncio.Task[None]] = set()

    def open_pool(self, receiver: Receiver) -> "_AiohttpPool":
        return _AiohttpPool(self, receiver)

    async def close(self) -> None:
        """Wait until the pools that have been closed have released their connections."""
        await asyncio.gather(*self.closing)


class _AiohttpPool:
    """The connections to one receiver. They are not shared, so no other can use them up."""

    def __init__(self, client: WebhookClient, receiver: Receiver) -> None:
        self._client = client
        self._receiver = receiver
        self._session: aiohttp.ClientSession | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._context: ssl.SSLContext | None = None
        self._tokens = oauth.TokenCache(receiver.auth) if isinstance(receiver.auth, OAuth) else None
        # The address filter's last refusal. It is kept here because aiohttp may merge it with other
        # errors.
        self._refusal = ""

    def send(self, request: Request, done: Callable[[Reply], None]) -> None:
        task = asyncio.create_task(self._deliver(request, done))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._session is not None:
            closing = asyncio.create_task(self._session.close())
            self._client.closing.add(closing)
            closing.add_done_callback(self._client.closing.discard)

    async def _deliver(self, request: Request, done: Callable[[Reply], None]) -> None:
        timeout_s = self._receiver.timeout_ms / 1000
        try:
            reply = await self._exchange(request, asyncio.get_running_loop().time() + timeout_s)
        except oauth.TokenError as error:
            problem = f"could not be logged in to: its token_url {error}"
            reply = Reply(problem=problem, retry_after=f"{error.wait_s:.3f}")
        except TimeoutError:
            reply = Reply(problem=f"did not answer within {timeout_s:g} s")
        # The worker must hear of every failure, or it would wait for ever.
        except Exception as error:
            reply = Reply(problem=self._describe(error))
        self._client.wake()
        done(reply)

    def _describe(self, error: Exception) -> str:
        """Describe a failure without the library's text, which may quote a secret in the URL."""
        refusal, self._refusal = self._refusal, ""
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

    async def _exchange(self, request: Request, ends_at: float) -> Reply:
        receiver, headers = self._receiver, CIMultiDict[str]()
        for name, value in (*receiver.secret_headers.items(), *request.headers):
            if name.lower().startswith(_REPEATABLE):
                headers.add(name, value)
            else:
                headers[name] = value
        if authorization := await self._authorization(ends_at):
            headers["Authorization"] = authorization
        if receiver.signing_secret is not None:
            headers.update(requests.signature(receiver.signing_secret, request, int(time.time())))
        if request.must_fit:
            whole = request._replace(headers=tuple(headers.items())).head_bytes + _CLIENT_HEAD_BYTES
            if whole > REQUEST_HEAD_BYTES_MAX:
                return Reply(added_head_bytes=whole - request.head_bytes)
        url = URL(request.url, encoded=True)  # Otherwise yarl would undo the URL's escapes.
        if request.method == "GET":
            reply = await self._request(
                url, ends_at, RECORD_BYTES_MAX, method="GET", headers=headers
            )
        else:
            options = {"method": request.method, "headers": headers, "data": request.body}
            reply = await self._request(url, ends_at, None, **options)
        if reply.status == 401 and self._tokens:
            self._tokens.invalidate(authorization)
        return reply

    async def _request(
        self, url: URL, ends_at: float, body_bytes_max: int | None, **request: Any
    ) -> Reply:
        if url.scheme == "https":
            # Loading the system's CA certificates is slow, so a thread does it.
            if self._context is None:
                self._context = await asyncio.to_thread(tls.trusting, self._receiver.ca or None)
            request["ssl"] = self._context
        return await responses.send_request(
            self._open(), ends_at, body_bytes_max, url=url, **request
        )

    def _open(self) -> aiohttp.ClientSession:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=responses.Connector(socket_factory=self._socket),
                timeout=aiohttp.ClientTimeout(),
                cookie_jar=aiohttp.DummyCookieJar(),
                auto_decompress=False,
                headers={"User-Agent": f"MeshMQ/{__version__}", "Accept-Encoding": "identity"},
            )
        return self._session

    def _socket(self, found: tuple[Any, ...]) -> socket.socket:
        """Create a socket, unless the address filter refuses the address.

        aiohttp calls this with each resolved address just before it connects, so DNS cannot change
        the address between the check and the connection.
        """
        family, kind, protocol, _, (address, *_) = found
        networks, allow_private = self._client.networks, bool(self._receiver.allow_private)
        if refusal := address_filter.refusal(address, networks, allow_private=allow_private):
            self._refusal = f"the address {address} is refused, as {refusal}"
            raise PermissionError(self._refusal)
        return socket.socket(family, kind, protocol)

    async def _authorization(self, ends_at: float) -> str:
        match self._receiver.auth:
            case Basic(username, password):
                return oauth.basic_authorization(username, password)
            case Bearer(token):
                return f"Bearer {token}"
            case OAuth(token_url) if self._tokens:
                async with asyncio.timeout_at(ends_at):
                    post = partial(self._post_to_issuer, URL(token_url), ends_at)
                    return await self._tokens.authorization(post)
        return ""

    async def _post_to_issuer(
        self, url: URL, ends_at: float, headers: dict[str, str], body: bytes
    ) -> Reply:
        try:
            return await self._request(
                url, ends_at, _TOKEN_REPLY_BYTES_MAX, method="POST", headers=headers, data=body
            )
        except TimeoutError:
            raise
        except (aiohttp.ClientError, OSError) as error:
            raise oauth.TokenError(self._describe(error)) from None

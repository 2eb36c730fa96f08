"""Fetches an issuer's public keys (its JWKS), and keeps them fresh in the background.

PyJWT's own JWKS client is not used because it blocks, and fetches while a login waits for it.
"""

import asyncio
import contextlib
import json
import ssl
import time
import urllib.request
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import structlog
from yarl import URL

from meshmq import tls
from meshmq.addresses import Address
from meshmq_node.base.proxies import is_direct, read_proxy, split_login
from meshmq_node.statemachine.settings import OAuthSettings

log = structlog.get_logger()

Keys = list[dict[str, Any]]

_BYTES_MAX = 2**20
_KEYS_MAX = 100
_REDIRECTS = 301, 302, 303, 307, 308
_REDIRECTS_MAX = 3
_FETCH_S_MAX = 10.0
# The least time between fetches. Anyone can send a token with an unknown key, and that must not
# make the node flood the issuer.
_FETCH_GAP_S = 1.0
_RETRY_GAP_S_MAX = 60.0
_REFRESH_S = 300.0
# Keys expire after this, so that blocking access to the issuer cannot keep a withdrawn key in use.
_STALE_S_MAX = 86_400.0


class Egress(NamedTuple):
    """How this node reaches issuers."""

    ca_file: Path | None = None  # For tenants that name no `ca` of their own.
    proxy: str | None = None

    def proxy_for(self, url: URL) -> str | None:
        if self.proxy is not None:
            return self.proxy
        variables = urllib.request.getproxies_environment()
        address = Address(url.raw_host or "", url.port or 0)
        if not (text := variables.get("https")) or is_direct(address, variables.get("no", "")):
            return None
        try:
            return read_proxy(text)
        except ValueError as error:
            raise ValueError(f"HTTPS_PROXY cannot be used. {error}") from None


class KeySource:
    """The keys of one tenant's issuer. It starts to fetch them as soon as it is made."""

    def __init__(self, tenant: str, settings: OAuthSettings, egress: Egress) -> None:
        self.settings = settings
        self._tenant = tenant
        self._egress = egress
        self._keys: Keys = list(settings.jwks["keys"]) if settings.jwks else []
        self._fetched_at = inf if settings.jwks else -inf  # When the last good fetch began.
        self._tried_at = self._fetched_at  # When the last fetch that has ended began.
        self._wanted = asyncio.Event()
        self._tried = asyncio.Event()
        url = settings.jwks_url
        self._task = asyncio.create_task(self._keep_fresh(URL(url))) if url else None

    @property
    def keys(self) -> Keys | None:
        """The usable keys, or None. The same list object is returned until the keys change."""
        is_usable = time.monotonic() - self._fetched_at < _STALE_S_MAX
        # An empty list from an issuer counts as no answer, since the issuer is probably starting
        # up.
        return self._keys if is_usable and (self._keys or self.settings.jwks) else None

    def is_fetched_since(self, moment: float) -> bool:
        return self._fetched_at >= moment

    async def wait_for_change(self, known: Keys | None, since: float, deadline: float) -> None:
        """Ask for a fetch, and wait until the keys change or one that began after `since` ends."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(deadline - time.monotonic()):
                while self.keys is known and self._tried_at < since:
                    self._wanted.set()
                    await self._tried.wait()

    def close(self) -> None:
        if self._task is not None:
            self._task.cancel()

    async def _keep_fresh(self, url: URL) -> None:
        retry_gap_s = _FETCH_GAP_S
        while True:
            started_at = time.monotonic()
            if (keys := await self._fetch(url)) is None:
                pause_s, retry_gap_s = retry_gap_s, min(retry_gap_s * 2, _RETRY_GAP_S_MAX)
            else:
                pause_s, retry_gap_s = _REFRESH_S, _FETCH_GAP_S
                self._fetched_at = started_at
                if keys != self._keys:  # A new list object invalidates the cached tokens.
                    self._keys = keys
            self._tried_at = started_at
            self._wanted.clear()  # A login that needs a later fetch sets this again.
            self._tried.set()
            self._tried.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause_s):
                    await self._wanted.wait()
            await asyncio.sleep(started_at + _FETCH_GAP_S - time.monotonic())

    async def _fetch(self, url: URL) -> Keys | None:
        try:
            async with asyncio.timeout(_FETCH_S_MAX):
                return keys_in(json.loads(await self._download(url)))
        except aiohttp.ClientHttpProxyError as error:
            reason = f"the proxy answered {error.status}"
        except aiohttp.ClientResponseError:
            reason = "the answer is not HTTP"
        except (aiohttp.ClientError, OSError, ValueError, RecursionError) as error:
            reason = str(error) or "timed out"
        log.warning("could not fetch a tenant's JWKS", tenant=self._tenant, reason=reason)
        return None

    async def _download(self, url: URL) -> bytes:
        # Plain HTTP goes only to loopback, and a proxy on the way could replace the keys.
        is_secure = url.scheme == "https"
        proxy = self._egress.proxy_for(url) if is_secure else None
        proxy, login = split_login(proxy) if proxy else (None, None)
        context = await asyncio.to_thread(self._tls_context) if is_secure else None
        async with aiohttp.ClientSession(proxy=proxy) as session:
            for _ in range(_REDIRECTS_MAX + 1):
                async with session.get(
                    url, allow_redirects=False, ssl=context or True, proxy_headers=login
                ) as answer:
                    if answer.status not in _REDIRECTS:
                        return await _body_of(answer)
                    target = url.join(URL(answer.headers.get("Location", "")))
                if (target.scheme, target.host, target.port) != (url.scheme, url.host, url.port):
                    raise ValueError("the issuer redirects to another scheme, host or port")
                url = target
        raise ValueError("the issuer redirects too often")

    def _tls_context(self) -> ssl.SSLContext:
        if self.settings.ca is None and self._egress.ca_file is not None:
            return tls.client_context(tls.Files(str(self._egress.ca_file)))
        return tls.trusting(self.settings.ca)


async def _body_of(answer: aiohttp.ClientResponse) -> bytes:
    if answer.status != 200:
        raise ValueError(f"the issuer answered {answer.status}")
    body = bytearray()
    async for piece in answer.content.iter_any():
        body += piece
        if len(body) > _BYTES_MAX:
            raise ValueError(f"it is over {_BYTES_MAX:,} bytes")
    return bytes(body)


def keys_in(document: object) -> Keys:
    """Raises ValueError."""
    keys = document.get("keys") if isinstance(document, dict) else None
    if (
        not isinstance(keys, list)
        or len(keys) > _KEYS_MAX
        or not all(isinstance(each, dict) for each in keys)
    ):
        raise ValueError(f'a JWKS is an object whose "keys" list at most {_KEYS_MAX} objects')
    return keys

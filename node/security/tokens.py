"""OAuth access tokens, checked against the keys that a tenant's issuer publishes."""

import asyncio
import json
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import sha256
from math import inf
from typing import Any

import aiohttp
import structlog
from yarl import URL

from meshmq.errors import invalid
from node.broker.settings import OAuthSettings
from node.security.bearer import Bearer, Verdict
from node.security.origins import is_loopback

log = structlog.get_logger()

# No HMAC: its key would be a secret in the tenant's settings, or a public key misread as one.
_ALGORITHMS = (
    "RS256",
    "RS384",
    "RS512",
    "PS256",
    "PS384",
    "PS512",
    "ES256",
    "ES384",
    "ES512",
    "EdDSA",
)
_KEYS_BYTES_MAX = 2**18
_KEYS_MAX = 100
_FETCH_S_MAX = 5.0
_KEYS_FRESH_S = 300.0
_FETCH_GAP_S = 1.0  # Anyone can name an unknown key, and must not make us flood the issuer.
_RETRY_GAP_S = 5.0
_REMEMBERED_MAX = 50_000
_CHECKING_MAX = 4096


@dataclass(slots=True)
class _Issuer:
    settings: OAuthSettings
    keys: list[dict[str, Any]] | None = None
    fetched_at: float = -inf  # When the last fetch that succeeded began.
    failed_at: float = -inf
    fetching: asyncio.Lock = field(default_factory=asyncio.Lock)


class Tokens:
    def __init__(self) -> None:
        self._issuers: dict[str, _Issuer] = {}  # By tenant.
        self._known: OrderedDict[bytes, tuple[object, float, Bearer]] = OrderedDict()
        self._tasks: set[asyncio.Task[None]] = set()
        self._one_at_a_time = asyncio.Lock()

    def __call__(
        self, tenant: str, settings: OAuthSettings, token: str, done: Callable[[Verdict], None]
    ) -> None:
        issuer = self._issuers.get(tenant)
        if issuer is None or issuer.settings != settings:
            keys = list(settings.jwks["keys"]) if settings.jwks else None
            issuer = self._issuers[tenant] = _Issuer(settings, keys)
        digest = sha256(f"{tenant} {token}".encode()).digest()
        known = self._known.get(digest)
        if known and known[0] is issuer.keys and time.time() < known[1]:
            done(known[2])
        elif len(self._tasks) >= _CHECKING_MAX:
            done(None)
        else:
            task = asyncio.create_task(self._check(issuer, token, digest, done))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _check(
        self, issuer: _Issuer, token: str, digest: bytes, done: Callable[[Verdict], None]
    ) -> None:
        asked_at = time.monotonic()
        await _refresh(issuer, asked_at - _KEYS_FRESH_S)
        verdict = await self._verify(keys := issuer.keys, issuer.settings, token)
        if verdict == _NO_KEY:
            await _refresh(issuer, asked_at)
            if issuer.keys is not keys:
                verdict = await self._verify(keys := issuer.keys, issuer.settings, token)
        if isinstance(verdict, Bearer):
            until = min(verdict.expires_ms / 1000, time.time() + _KEYS_FRESH_S)
            self._known[digest] = keys, until, verdict
            if len(self._known) > _REMEMBERED_MAX:
                self._known.popitem(last=False)
        done(verdict)

    async def _verify(
        self, keys: list[dict[str, Any]] | None, settings: OAuthSettings, token: str
    ) -> Verdict:
        if keys is None:
            return None
        async with self._one_at_a_time:
            return await asyncio.to_thread(verify, token, keys, settings)


async def _refresh(issuer: _Issuer, since: float) -> None:
    """Get keys at least as new as `since`. While the issuer cannot be reached, the last stay."""
    if (url := issuer.settings.jwks_url) is None or issuer.fetched_at >= since:
        return
    async with issuer.fetching:
        now = time.monotonic()
        if issuer.fetched_at >= since or now - issuer.failed_at < _RETRY_GAP_S:
            return
        await asyncio.sleep(max(issuer.fetched_at + _FETCH_GAP_S - now, 0))
        started_at = time.monotonic()
        try:
            keys = keys_in(await _download(url))
        except (aiohttp.ClientError, TimeoutError, ValueError, RecursionError) as error:
            log.warning("could not fetch a tenant's JWKS", reason=str(error) or "timed out")
            issuer.failed_at = time.monotonic()
            return
        issuer.fetched_at = started_at
        if keys != issuer.keys:  # A new list voids the verdicts that are remembered.
            issuer.keys = keys


async def _download(url: str) -> object:
    timeout = aiohttp.ClientTimeout(total=_FETCH_S_MAX)
    async with (
        aiohttp.ClientSession(timeout=timeout) as session,
        session.get(url, allow_redirects=False) as response,
    ):
        if response.status != 200:
            raise ValueError(f"the issuer answered {response.status}")
        body = bytearray()
        async for piece in response.content.iter_any():
            body += piece
            if len(body) > _KEYS_BYTES_MAX:
                raise ValueError(f"it is over {_KEYS_BYTES_MAX:,} bytes")
    return json.loads(body)


def check_settings(settings: OAuthSettings) -> None:
    """Raises InvalidInput."""
    try:
        if not settings.audience:
            raise ValueError("it needs an audience, or a token for any other service would do")
        if (settings.jwks_url is None) == (settings.jwks is None):
            raise ValueError("it needs either a jwks_url or a jwks")
        if settings.jwks_url is not None:
            _check_url(URL(settings.jwks_url))
        elif any("d" in each or "k" in each for each in keys_in(settings.jwks)):
            raise ValueError("its jwks holds a private key, and only public ones belong there")
    except ValueError as error:
        raise invalid(
            "setting", f"The oauth setting cannot be used: {error}. Nothing was changed."
        ) from None


def _check_url(url: URL) -> None:
    is_local = url.scheme == "http" and is_loopback(url.host or "")
    if not url.host or url.user or url.password or not (url.scheme == "https" or is_local):
        raise ValueError("its jwks_url must be https://, or http:// on loopback, with no password")


def keys_in(document: object) -> list[dict[str, Any]]:
    """Raises ValueError."""
    keys = document.get("keys") if isinstance(document, dict) else None
    if (
        not isinstance(keys, list)
        or len(keys) > _KEYS_MAX
        or not all(isinstance(each, dict) for each in keys)
    ):
        raise ValueError(f'a JWKS is an object whose "keys" list at most {_KEYS_MAX} objects')
    return keys


_NO_KEY = "the token was signed with a key that the issuer does not list"


def verify(token: str, keys: list[dict[str, Any]], settings: OAuthSettings) -> Bearer | str:
    """The reasons are our own words, since the library's may quote the token."""
    import jwt

    reasons: dict[type[Exception], str] = {
        jwt.ExpiredSignatureError: "the token has expired",
        jwt.ImmatureSignatureError: "the token is not valid yet",
        jwt.InvalidAudienceError: "the token is for another audience",
        jwt.InvalidIssuerError: "the token is from another issuer",
        jwt.MissingRequiredClaimError: "the token lacks exp, aud, iss or the user's name",
    }
    reason = _NO_KEY
    try:
        header = jwt.get_unverified_header(token)
        if (algorithm := header.get("alg")) not in _ALGORITHMS:
            return "the token is unsigned, or not signed with a public key"
        for each in keys:
            is_named = "kid" not in each or header.get("kid") in (None, each["kid"])
            if (
                not is_named
                or each.get("use", "sig") != "sig"
                or each.get("alg", algorithm) != algorithm
            ):
                continue
            try:
                claims = jwt.decode(
                    token,
                    jwt.PyJWK(each, algorithm),
                    [algorithm],
                    # An issuer whose clock is a little ahead would fail on the time of issue.
                    {"require": ["exp", settings.username_claim], "verify_iat": False},
                    audience=settings.audience,
                    issuer=settings.issuer,
                )
            except (jwt.InvalidSignatureError, jwt.InvalidKeyError, jwt.PyJWKError, KeyError):
                reason = "the token's signature is wrong"
                continue
            user = claims[settings.username_claim]
            if not isinstance(user, str) or not 0 < len(user) <= 256 or not user.isprintable():
                return "the token's user name is not short, printable text"
            if user.startswith("#"):
                return "the token's user name starts with #, which is kept for the broker"
            return Bearer(user, min(int(float(claims["exp"]) * 1000), 2**62))
    except (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError) as error:
        return reasons.get(type(error), "the token is malformed")
    return reason

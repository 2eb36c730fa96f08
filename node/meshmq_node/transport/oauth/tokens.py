"""OAuth access tokens, checked against the keys that a tenant's issuer publishes."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable
from hashlib import sha256
from typing import Any

from yarl import URL

from meshmq import tls
from meshmq.errors import invalid
from meshmq_node.gateway.security.bearer import TokenHolder, TokenResult
from meshmq_node.statemachine.access.users import NAME_CHARACTERS_MAX
from meshmq_node.statemachine.settings import OAuthSettings
from meshmq_node.statemachine.state import State
from meshmq_node.transport.http.origins import is_loopback
from meshmq_node.transport.oauth.jwks import Egress, Keys, KeySource, keys_in

# HMAC is left out, because its key would be either a secret in the tenant's settings or a public
# key misused as a secret.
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
_CLOCK_LEEWAY_S = 60
# A client that knows several nodes waits 3 s for each, and should be told to retry before then.
_KEYS_WAIT_S_MAX = 2.5
_CACHED_MAX = 50_000
_CHECKING_MAX = 4096
_CHECKING_CHARACTERS_MAX = 32 * 2**20

_UNKNOWN_KEY = "the token was signed with a key that the issuer does not list"
_WRONG_SIGNATURE = "the token's signature is wrong"
_EXPIRED = "the token has expired"


class TokenVerifier:
    def __init__(self, egress: Egress) -> None:
        self._egress = egress
        self._sources: dict[str, KeySource] = {}  # By tenant.
        self._followed: tuple[State | None, int] = None, 0
        self._cache: OrderedDict[bytes, tuple[Keys | None, TokenHolder]] = OrderedDict()
        self._tasks: set[asyncio.Task[None]] = set()
        self._checking_characters = 0
        self._one_at_a_time = asyncio.Lock()

    def follow(self, state: State) -> None:
        """Keep the keys of every tenant's issuer at hand, so that no login has to wait for them."""
        if self._followed == (state, state.users_version):
            return
        self._followed = state, state.users_version
        wanted = {name: each.settings.oauth for name, each in state.tenants.items()}
        for tenant in [each for each in self._sources if wanted.get(each) is None]:
            self._sources.pop(tenant).close()
        for tenant, settings in wanted.items():
            if settings is not None:
                self._source_for(tenant, settings)

    def close(self) -> None:
        for source in self._sources.values():
            source.close()
        for task in self._tasks:
            task.cancel()

    def __call__(
        self, tenant: str, settings: OAuthSettings, token: str, done: Callable[[TokenResult], None]
    ) -> None:
        source = self._source_for(tenant, settings)
        digest = sha256(f"{tenant} {token}".encode()).digest()
        keys, bearer = self._cache.get(digest, (None, None))
        if bearer and keys is source.keys and time.time() * 1000 < bearer.expires_ms:
            done(bearer)
        elif (
            len(self._tasks) >= _CHECKING_MAX
            or self._checking_characters >= _CHECKING_CHARACTERS_MAX
        ):
            done(None)
        else:
            self._checking_characters += len(token)
            task = asyncio.create_task(self._check(source, token, digest, done))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def _source_for(self, tenant: str, settings: OAuthSettings) -> KeySource:
        source = self._sources.get(tenant)
        if source is None or source.settings != settings:
            if source is not None:
                source.close()
            source = self._sources[tenant] = KeySource(tenant, settings, self._egress)
        return source

    async def _check(
        self, source: KeySource, token: str, digest: bytes, done: Callable[[TokenResult], None]
    ) -> None:
        try:
            keys, result = await self._verify_or_refetch(source, token)
        finally:
            self._checking_characters -= len(token)
        if isinstance(result, TokenHolder):
            self._cache[digest] = keys, result
            if len(self._cache) > _CACHED_MAX:
                self._cache.popitem(last=False)
        done(result)

    async def _verify_or_refetch(
        self, source: KeySource, token: str
    ) -> tuple[Keys | None, TokenResult]:
        """Verify a token, and wait for fresh keys only if no current one can verify it."""
        asked_at = time.monotonic()
        while True:
            result = await self._verify(keys := source.keys, source.settings, token)
            # Some issuers give a new key the id of the old one, so a wrong signature counts too.
            if result not in (None, _UNKNOWN_KEY, _WRONG_SIGNATURE):
                return keys, result
            await source.wait_for_change(keys, asked_at, asked_at + _KEYS_WAIT_S_MAX)
            if source.keys is keys:
                break
        # Without a fresh fetch, an unknown key may be one that the issuer has just added.
        is_certain = source.is_fetched_since(asked_at) or result == _WRONG_SIGNATURE
        return keys, result if is_certain else None

    async def _verify(self, keys: Keys | None, settings: OAuthSettings, token: str) -> TokenResult:
        if keys is None:
            return None
        async with self._one_at_a_time:
            return await asyncio.to_thread(verify, token, keys, settings)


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
        if settings.ca is not None:
            _check_ca(settings.ca, URL(settings.jwks_url or ""))
    except ValueError as error:
        raise invalid(
            "setting", f"The oauth setting cannot be used: {error}. Nothing was changed."
        ) from None


def _check_url(url: URL) -> None:
    is_local = url.scheme == "http" and is_loopback(url.host or "")
    if not url.host or url.user or url.password or not (url.scheme == "https" or is_local):
        raise ValueError("its jwks_url must be https://, or http:// on loopback, with no password")


def _check_ca(pem: str, url: URL) -> None:
    if url.scheme != "https":
        raise ValueError("its ca has no effect without a jwks_url that starts with https://")
    if "PRIVATE KEY" in pem:
        raise ValueError("its ca holds a private key, and only certificates belong there")
    try:
        tls.trusting(pem)
    except ValueError:
        raise ValueError("its ca must be the text of a certificate in PEM, not a path") from None


def verify(token: str, keys: Keys, settings: OAuthSettings) -> TokenHolder | str:
    """Return a token's bearer, or why it is refused. PyJWT's own reasons may quote the token."""
    import jwt

    reasons: dict[type[Exception], str] = {
        jwt.ExpiredSignatureError: _EXPIRED,
        jwt.ImmatureSignatureError: "the token is not valid yet",
        jwt.InvalidAudienceError: "the token is for another audience",
        jwt.InvalidIssuerError: "the token is from another issuer",
        jwt.MissingRequiredClaimError: "the token lacks exp, aud, iss or the user's name",
    }
    reason = _UNKNOWN_KEY
    try:
        header = jwt.get_unverified_header(token)
        if (algorithm := header.get("alg")) not in _ALGORITHMS:
            return "the token is unsigned, or not signed with a public key"
        for each in keys:
            if not _may_have_signed(each, header):
                continue
            try:
                key = jwt.PyJWK(each, algorithm)
            except (jwt.PyJWTError, ValueError, TypeError, KeyError):
                continue  # RFC 7517, section 5: a key that is not understood is ignored.
            try:
                claims = jwt.decode(
                    token,
                    key,
                    [algorithm],
                    # `iat` is not checked, since only `nbf` says when a token becomes valid. `sub`
                    # and `jti` are not checked, since some issuers use numbers for them.
                    {
                        "require": ["exp", settings.username_claim],
                        "verify_iat": False,
                        "verify_sub": False,
                        "verify_jti": False,
                    },
                    audience=settings.audience,
                    issuer=settings.issuer,
                    leeway=_CLOCK_LEEWAY_S,
                )
            except (jwt.InvalidSignatureError, jwt.InvalidKeyError):
                if "kid" in each and "kid" in header:
                    reason = _WRONG_SIGNATURE
                continue
            return _bearer_of(claims, settings.username_claim)
    except (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError) as error:
        return reasons.get(type(error), "the token is malformed")
    return reason


def _may_have_signed(key: dict[str, Any], header: dict[str, Any]) -> bool:
    is_named = "kid" not in key or header.get("kid") in (None, key["kid"])
    # Some issuers write null for a member that they do not set.
    return is_named and key.get("use") in (None, "sig") and key.get("alg") in (None, header["alg"])


def _bearer_of(claims: dict[str, Any], username_claim: str) -> TokenHolder | str:
    expires_ms = min(int(float(claims["exp"]) * 1000), 2**62)
    if expires_ms <= time.time() * 1000:  # The library has applied the leeway to `exp` too.
        return _EXPIRED
    user = claims[username_claim]
    user = str(user) if type(user) is int else user
    if not (isinstance(user, str) and 0 < len(user) <= NAME_CHARACTERS_MAX and user.isprintable()):
        return "the token's user name is not short, printable text"
    if user.startswith("#"):
        return "the token's user name starts with #, which is kept for the broker"
    return TokenHolder(user, expires_ms)

"""Fetches and caches a receiver's access token, using OAuth's client-credentials grant.

The grant is one form POST, so it is written here and not taken from an OAuth library. It has to go
through the receiver's own connections, which apply the address filter, the receiver's CA and the
request's deadline. The rest of this module handles issuers that depart from RFC 6749, and keeps
secrets out of error messages.
"""

import asyncio
import contextlib
import re
import time
from base64 import b64encode
from collections.abc import Awaitable, Callable
from math import inf
from typing import Any
from urllib.parse import parse_qsl, quote, quote_plus, urlencode

from meshmq.errors import InvalidInput, quoted
from meshmq.templates.bodies import as_utf8, read_json
from meshmq_node.rules.requests import Reply, retry_after_s
from meshmq_node.statemachine.rules.parts import OAuth

_TOKEN = re.compile(r"[!-~]+")
_CHANGED_BY_DECODING = re.compile(r"[^!-~]|[+%&]")
_BAD_LOGIN = 400, 401, 403
_BUSY = 429, 503
_SHOWN_CHARACTERS_MAX = 240

# Posts headers and a body to the token URL.
PostForm = Callable[[dict[str, str], bytes], Awaitable[Reply]]


class TokenError(Exception):
    """No token was obtained. The text is a clause about the issuer, and holds no secret."""

    def __init__(self, problem: str, wait_s: float = 0) -> None:
        super().__init__(problem)
        self.wait_s = wait_s


def basic_authorization(user: str, password: str) -> str:
    return "Basic " + b64encode(f"{user}:{password}".encode()).decode()


def _logins(auth: OAuth) -> list[str]:
    """Return the Authorization headers to try, with the likelier one first.

    RFC 6749 says to form-encode the id and the secret inside Basic, but many issuers, such as SAP's
    XSUAA, do not decode them. Both kinds of issuer accept plain text that decoding would leave
    unchanged.
    """
    encoded = basic_authorization(
        quote(auth.client_id, safe=""), quote(auth.client_secret, safe="")
    )
    plain = basic_authorization(auth.client_id, auth.client_secret)
    if plain == encoded or ":" in auth.client_id:
        return [encoded]
    is_ambiguous = _CHANGED_BY_DECODING.search(auth.client_id + auth.client_secret)
    return [encoded, plain] if is_ambiguous else [plain, encoded]


class TokenCache:
    def __init__(self, auth: OAuth) -> None:
        self._auth = auth
        self._logins = _logins(auth)
        self._lock = asyncio.Lock()
        self._token, self._token_ends_at = "", -inf
        self._problem, self._problem_ends_at = "", -inf

    async def authorization(self, post: PostForm) -> str:
        """Return the Authorization header, and fetch a new token first if necessary.

        Raises TokenError, or whatever `post` raises.
        """
        wanted_at = time.monotonic()
        async with self._lock:
            if (asked_at := time.monotonic()) < self._token_ends_at:
                return self._token
            # Requests that waited for the same failed grant, or that come before the issuer's
            # Retry-After has passed, do not ask again.
            if wanted_at < self._problem_ends_at:
                raise TokenError(self._problem, max(self._problem_ends_at - asked_at, 0))
            reply = await self._request_token(post)
            answer = _document(reply)
            token = answer.get("access_token")
            if reply.is_success and isinstance(token, str) and _TOKEN.fullmatch(token):
                self._token = f"Bearer {token}"
                self._token_ends_at = asked_at + _lifetime_s(answer.get("expires_in")) * 0.9
                return self._token
            wait_s = retry_after_s(reply.retry_after, int(time.time() * 1000))
            self._problem = self._describe(reply, answer)
            self._problem_ends_at = time.monotonic() + wait_s
            raise TokenError(self._problem, wait_s)

    def invalidate(self, authorization: str) -> None:
        """Drop a token that the receiver refused, unless a newer one has already replaced it."""
        if authorization == self._token:
            self._token_ends_at = -inf

    async def _request_token(self, post: PostForm) -> Reply:
        auth = self._auth
        form = {"grant_type": "client_credentials", "scope": auth.scope, "audience": auth.audience}
        if auth.credentials_in == "body":
            form |= {"client_id": auth.client_id, "client_secret": auth.client_secret}
        body = urlencode({name: value for name, value in form.items() if value}).encode()
        headers = {
            "Content-Type": "application/x-www-form-urlencoded",
            "Accept": "application/json",
        }
        if auth.credentials_in == "body":
            return await post(headers, body)
        first = await post(headers | {"Authorization": self._logins[0]}, body)
        if first.status not in _BAD_LOGIN or first.retry_after or len(self._logins) == 1:
            return first
        second = await post(headers | {"Authorization": self._logins[1]}, body)
        if _is_accepted(second):
            self._logins.reverse()
            return second
        return second if second.status in _BUSY or second.retry_after else first

    def _describe(self, reply: Reply, answer: dict[str, Any]) -> str:
        problem = "gave no access_token" if reply.is_success else f"answered {reply.status}"
        texts = answer.get("error"), answer.get("error_description")
        words = ": ".join(text for text in texts if text and isinstance(text, str))
        for secret in sorted(filter(None, self._secrets()), key=len, reverse=True):
            words = words.replace(secret, "\0")  # An issuer may quote what it was sent.
        words = words.replace("\0", "(secret)")[:_SHOWN_CHARACTERS_MAX]
        return f"{problem}, with the error {quoted(words)}" if words else problem

    def _secrets(self) -> list[str]:
        secret, query = self._auth.client_secret, self._auth.token_url.partition("?")[2]
        return [
            secret,
            secret.replace("+", " "),
            quote(secret, safe=""),
            quote_plus(secret),
            *(login.removeprefix("Basic ").rstrip("=") for login in self._logins),
            query,
            *(value for name, value in parse_qsl(query) if name != "grant_type" and value[7:]),
        ]


def _is_accepted(reply: Reply) -> bool:
    """Whether the issuer accepted the client's login, even if it refused something else."""
    errors = "invalid_scope", "invalid_target", "unsupported_grant_type"
    return reply.is_success or _document(reply).get("error") in errors


def _document(reply: Reply) -> dict[str, Any]:
    with contextlib.suppress(InvalidInput):
        if type(found := read_json(as_utf8(reply.body or b"", reply.content_type))) is dict:
            return found
    return {}


def _lifetime_s(expires_in: Any) -> float:
    """Return a token's lifetime, which some issuers write as text.

    A token with no usable lifetime is kept until the receiver answers 401.
    """
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if (seconds := float(expires_in)) >= 0:
            return seconds
    return inf

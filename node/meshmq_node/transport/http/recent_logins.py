"""Remembers each connection's last login, since HTTP repeats its credentials in every request."""

import time
from collections.abc import Awaitable, Callable
from weakref import WeakKeyDictionary

from aiohttp import web

from meshmq.errors import MeshMQError
from meshmq_node.gateway.security.authenticator import Authenticator
from meshmq_node.gateway.security.login import METRICS_TOKEN, Login
from meshmq_node.transport.http.web import ACCESS_TOKEN, is_console, is_publishing

_DOUBT_S = 3.0  # In this time a user's allowance of wrong passwords refills.

_Presented = tuple[str | None, str, bool]


class RecentLogins:
    """Gives a login again while its credentials and the site's users stay the same.

    Behind a proxy, a guesser may share a connection with its victim. A quick answer to the right
    password would evade the limit on guesses, so nothing is reused while anyone may be guessing.
    """

    def __init__(
        self, authenticator: Authenticator, log_in: Callable[[web.Request], Awaitable[Login]]
    ) -> None:
        self._authenticator = authenticator
        self._log_in = log_in
        self._by_connection = WeakKeyDictionary[web.RequestHandler, tuple[_Presented, Login]]()
        self._version = authenticator.version
        self._checking = 0
        self._doubted_until = 0.0

    def find(self, request: web.Request) -> Login | None:
        if (version := self._authenticator.version) != self._version:
            self._version = version
            self._by_connection.clear()
        if self._checking or time.monotonic() < self._doubted_until or is_console(request):
            return None
        found = self._by_connection.get(request.protocol)
        return found[1] if found is not None and found[0] == _presented(request) else None

    async def check(self, request: web.Request) -> Login:
        """Check a request's credentials in full. Raises MeshMQError."""
        version = self._authenticator.version
        self._checking += 1
        try:
            login = await self._log_in(request)
        except MeshMQError:
            if "Authorization" in request.headers or ACCESS_TOKEN in request.query:
                self._doubted_until = time.monotonic() + _DOUBT_S
            raise
        finally:
            self._checking -= 1
        # A token or a cookie can cease to be valid though no user changes.
        is_lasting = login.method not in ("token", METRICS_TOKEN) and not is_console(request)
        if is_lasting and version == self._version:
            self._by_connection[request.protocol] = _presented(request), login
        return login


def _presented(request: web.Request) -> _Presented:
    """Return the parts of a request that decide its login, beside those of its connection."""
    authorization = request.headers.get("Authorization")
    return authorization, request.rel_url.raw_query_string, is_publishing(request)

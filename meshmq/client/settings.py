"""Checks the arguments of `connect`, and builds a session from them."""

import os
import ssl
import sys

from meshmq import wire
from meshmq.addresses import parse_url
from meshmq.client.credentials import Credential, OnRefused, Secret
from meshmq.client.dialler import Dialler
from meshmq.client.producer import Producer
from meshmq.client.session import Session
from meshmq.errors import invalid

_WINDOW_BYTES_MAX = 256 * 2**20


class Settings:
    def __init__(
        self,
        url: str,
        client_id: str | None,
        timeout: float,
        heartbeat_timeout: float | None,
        window: int,
        ssl_context: ssl.SSLContext | None,
        token: Secret | None,
        password: Secret | None = None,
        on_refused: OnRefused | None = None,
        retry_refused: bool = True,
    ) -> None:
        if timeout <= 0 or window < 1:
            raise invalid("setting", "The timeout and the window must be above zero.")
        if heartbeat_timeout is not None and not 1 <= heartbeat_timeout <= 3600:
            raise invalid("setting", "The heartbeat_timeout must be from 1 to 3600 seconds.")
        self.client_id = client_id or f"python-{os.urandom(4).hex()}"
        if len(self.client_id) > wire.NAME_CHARACTERS_MAX or not self.client_id.isprintable():
            limit = wire.NAME_CHARACTERS_MAX
            raise invalid("setting", f"The client_id must be at most {limit} printable characters.")
        self._url = parse_url(url)
        if ssl_context is not None and (self._url.tls_files is None or any(self._url.tls_files)):
            raise invalid("setting", "An ssl_context needs a meshmqs:// URL that names no files.")
        if token is not None and self._url.password:
            raise invalid("setting", "Give either a token or a password in the URL, not both.")
        if password is not None and (token is not None or self._url.password):
            raise invalid("setting", "Give only one of password, token and a password in the URL.")
        self._credential = Credential("URL's password", self._url.password)
        if token is not None:
            self._credential = Credential("token", token)
        elif password is not None:
            self._credential = Credential("password", password)
        self._tenant_and_user = _split_long_login(self._url.tenant, self._url.user)
        self.on_refused = on_refused
        self._retry_refused = retry_refused
        self._trust = ssl_context or self._url.tls_files
        self._timeout = timeout
        self._heartbeat_timeout_ms = int((heartbeat_timeout or 0) * 1000)
        self._window = int(min(window, sys.maxsize))  # The compiled producer takes no float.

    def new_session(self) -> Session:
        """Return a session that is not yet open, with a producer of its own."""
        url, producer = self._url, Producer(self._window, _WINDOW_BYTES_MAX)
        login = *self._tenant_and_user, ""
        hello = wire.Hello(self.client_id, producer.id, *login, self._heartbeat_timeout_ms)
        dialler = Dialler(url.addresses, hello, self._credential, self._trust, self._timeout)
        return Session(dialler, producer, self._timeout, self.on_refused, self._retry_refused)


def _split_long_login(tenant: str, user: str) -> tuple[str, str]:
    """Return the tenant and the user, splitting a `user@tenant` too long for the user field."""
    if len(user) <= wire.NAME_CHARACTERS_MAX:
        return tenant, user
    name, _, named = user.rpartition("@")
    if not 0 < len(name) <= wire.NAME_CHARACTERS_MAX:
        raise invalid("url", f"A user's name has at most {wire.NAME_CHARACTERS_MAX} characters.")
    if tenant not in ("", named):
        raise invalid("tenant-name", "The login and the URL name different tenants.", "Use one.")
    return named, name

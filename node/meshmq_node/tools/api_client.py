"""A client of a node's HTTP API.

It is built on http.client, which loads in a fraction of aiohttp's time, follows no redirect, and
never sends a password to a proxy that the environment happens to name.
"""

import contextlib
import json
import re
import ssl
import time
from base64 import b64encode
from collections.abc import Iterator
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import quote, urlencode

from meshmq import tls
from meshmq.addresses import Address, why_unusable
from meshmq.errors import (
    ConnectionFailed,
    MeshMQError,
    Problem,
    Refused,
    error_for,
    outcome_unknown,
)
from meshmq_node.admin.definitions.file_errors import LocatedProblem
from meshmq_node.gateway.security.login import LOGIN_BUSY, NOT_CAUGHT_UP, TOKEN_TOO_LONG
from meshmq_node.tools import target

Document = dict[str, Any]

_DIAL_S_MAX = 3.0
_ANSWER_S_MAX = 30.0
_LOGIN_RETRY_PAUSE_S = 0.5  # The pause before retrying a login that no node could check yet.
_DOCUMENT_BYTES_MAX = 256 * 2**20
# These errors mean that nothing was changed, so the request is safe to send to another node.
_CODES_FOR_ANOTHER_NODE = (
    "connection-failed",
    "no-quorum",
    "overloaded",
    "standby-unreachable",
    "not-standby",
)
# A failover may cause any of these.
TRANSIENT_CODES = (*_CODES_FOR_ANOTHER_NODE, "outcome-unknown")


class WouldLose(Refused):
    """The change would destroy more messages than the request agreed to."""

    def __init__(self, problem: Problem, count: int) -> None:
        super().__init__(problem)
        self.count = count


def path_of(collection: str, name: str) -> str:
    return f"/api/v1/{collection}/{quote(name, safe='', errors='surrogateescape')}"


def _reason_of(error: Exception) -> str:
    return str(getattr(error, "reason", ""))


class Api:
    """A blocking client of the HTTP API, whose methods raise MeshMQError.

    A failed request is sent to the URL's next node only if repeating it is safe.
    """

    def __init__(self, url: str, timeout: float = _ANSWER_S_MAX) -> None:
        self._scheme, self._url = target.http_url(url)
        self._timeout = timeout
        self._addresses = list(self._url.addresses)
        # For each path, the precondition headers to send with the next PUT.
        self._conditions: dict[str, dict[str, str]] = {}

    @property
    def tenant(self) -> str:
        return self._url.tenant

    @property
    def label(self) -> str:
        """The URL's addresses and tenant, without its login, so that it can be shown."""
        addresses = ",".join(map(str, self._url.addresses))
        return f"{addresses}/{self.tenant}" if self.tenant else addresses

    def get(self, path: str) -> Document:
        return self.request("GET", path)

    def find(self, path: str, missing: str) -> Document | None:
        """Like `get`, but return None in place of an error whose code is `missing`."""
        try:
            return self.get(path)
        except MeshMQError as error:
            if error.code != missing:
                raise
            self._conditions[path] = {"If-None-Match": "*"}
            return None

    def request(self, method: str, path: str, document: Document | None = None) -> Document:
        """Send a request, and return the answer.

        A PUT to a path that this client has read, or found missing, is conditional on what it saw
        there. The PUT therefore cannot overwrite a change that someone else made in between.
        """
        place = path.partition("?")[0]
        headers = self._conditions.get(place) if method == "PUT" else None
        with self.open(method, path, document, headers) as response:
            answer, tag = self._document_of(response, method), response.getheader("ETag")
        if not answer.get("dry_run"):
            # A proxy that compresses answers may have marked the tag as weak.
            self._conditions[place] = {"If-Match": tag.removeprefix("W/")} if tag else {}
        return answer

    @contextlib.contextmanager
    def open(
        self,
        method: str,
        path: str,
        document: Document | None = None,
        headers: dict[str, str] | None = None,
    ) -> Iterator[HTTPResponse]:
        """Yield a successful response, unread, for an answer too large to hold in memory."""
        deadline = time.monotonic() + self._timeout
        while True:
            failures: list[MeshMQError] = []
            for _ in self._addresses:
                with contextlib.closing(self._connection()) as connection:
                    try:
                        response = self._exchange(connection, method, path, document, headers or {})
                    except MeshMQError as error:
                        if error.code not in _CODES_FOR_ANOTHER_NODE:
                            raise
                        failures.append(error)
                        self._addresses.append(self._addresses.pop(0))
                        continue
                    yield response
                    return
            is_login_deferred = any(
                each.problem in (LOGIN_BUSY, NOT_CAUGHT_UP) for each in failures
            )
            if not is_login_deferred or time.monotonic() + _LOGIN_RETRY_PAUSE_S > deadline:
                # Prefer the error of a node that answered, since it says more than a failure to
                # connect.
                raise min(failures, key=lambda error: isinstance(error, ConnectionFailed))
            time.sleep(_LOGIN_RETRY_PAUSE_S)

    @property
    def _address(self) -> Address:
        return self._addresses[0]

    def _connection(self) -> HTTPConnection:
        if self._url.tls_files is None:
            return HTTPConnection(*self._address, timeout=_DIAL_S_MAX)
        context = tls.client_context(self._url.tls_files)
        return HTTPSConnection(*self._address, timeout=_DIAL_S_MAX, context=context)

    def _exchange(
        self,
        connection: HTTPConnection,
        method: str,
        path: str,
        document: Document | None,
        headers: dict[str, str],
    ) -> HTTPResponse:
        url = self._url
        if url.tenant:
            path += ("&" if "?" in path else "?") + urlencode(
                {"tenant": url.tenant}, errors="replace"
            )
        headers = headers | {"Content-Type": "application/json"}
        if url.user:
            # HTTP Basic ends the user name at its first colon, so such a name is percent-encoded.
            # The node decodes it.
            user = quote(url.user, safe="") if ":" in url.user else url.user
            login = f"{user}:{url.password}".encode(errors="replace")
            headers["Authorization"] = f"Basic {b64encode(login).decode()}"
        try:
            connection.connect()
        except OSError as error:
            raise self._unreachable(error) from None
        try:
            connection.sock.settimeout(self._timeout)
            body = None if document is None else json.dumps(document).encode()
            connection.request(method, path, body, headers)
            response = connection.getresponse()
        except (OSError, HTTPException) as error:
            raise self._unanswered(error, method) from None
        if response.status >= 300:
            raise self._refusal(response.status, self._document_of(response, method))
        return response

    def _document_of(self, response: HTTPResponse, method: str) -> Document:
        try:
            document = json.loads(response.read(_DOCUMENT_BYTES_MAX))
        except (OSError, HTTPException) as error:
            raise self._unanswered(error, method) from None
        except (ValueError, RecursionError):
            document = None
        if not isinstance(document, dict):
            raise self._not_a_node(response.status)
        return document

    def _refusal(self, status: int, document: Document) -> MeshMQError:
        code, message, remedy = (document.get(key, "") for key in ("code", "message", "remedy"))
        if not (code and message and isinstance(code, str)):
            return self._not_a_node(status)
        if code == "login-failed" and message != TOKEN_TOO_LONG.message:
            remedy = "Set MESHMQ_ADMIN_PASSWORD, or pass --url http://admin:PASSWORD@HOST:PORT."
        if code == "precondition-failed":
            remedy = "Someone else was quicker. Look at it, and run the command again."
        if isinstance(count := document.get("messages"), int):
            return WouldLose(Problem(code, str(message), str(remedy)), count)
        if isinstance(key := document.get("key"), list):
            return error_for(LocatedProblem(code, str(message), str(remedy), tuple(map(str, key))))
        return error_for(Problem(code, str(message), str(remedy)))

    def _unreachable(self, error: Exception) -> MeshMQError:
        if isinstance(error, ssl.SSLError):
            message = f"Could not reach https://{self._address} (TLS: {tls.explain(error)})."
            remedy = "Check the URL's scheme and host, and its ?ca=FILE&cert=FILE&key=FILE."
            return ConnectionFailed(Problem("connection-failed", message, remedy))
        reason = why_unusable(error) if isinstance(error, OSError) else "no answer in HTTP"
        return ConnectionFailed(
            Problem(
                "connection-failed",
                f"Could not reach {self._scheme}://{self._address} ({reason}).",
                "Check that a node is running (`meshmq serve`), and that --url has its HTTP port.",
            )
        )

    def _unanswered(self, error: Exception, method: str) -> MeshMQError:
        # In TLS 1.3, a client learns that its certificate was refused only after it has sent the
        # request. The node has not acted on the request in that case.
        if method == "GET" or re.search("ALERT.*(CERTIFICATE|CA$)", _reason_of(error)):
            return self._unreachable(error)
        return error_for(outcome_unknown(f"{self._address} gave no answer in HTTP"))

    def _not_a_node(self, status: int) -> MeshMQError:
        message = f"{self._address} answered with status {status}, and not as a MeshMQ node does."
        return MeshMQError(Problem("not-a-node", message, "Check that --url has its HTTP port."))

"""A running site, as a test needs it: where it is, and how to prepare it."""

import json
import time
from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from typing import Any
from urllib.parse import quote

from meshmq.addresses import Address, Url
from meshmq.errors import MeshMQError, Problem

START_S_MAX = 60.0
_POLL_S = 0.05


@dataclass(frozen=True)
class Broker:
    """A running site. `nodes` has every node's native address; the rest are the first node's."""

    nodes: tuple[Address, ...]
    http: Address
    mqtt: Address
    amqp: Address
    password: str = field(default="", repr=False)

    @property
    def url(self) -> str:
        """The URL to give to `meshmq.connect`."""
        return Url(self.nodes, "", "admin" if self.password else "", self.password).text()

    def create_queue(self, name: str, *subscriptions: str, **settings: object) -> None:
        """Create a queue, or replace its subscriptions and settings. Raises MeshMQError."""
        document = {"subscriptions": subscriptions, **settings}
        self.request("PUT", f"queues/{quote(name, safe='')}", document)

    def depth(self, queue: str) -> int:
        """Return how many messages a queue holds. Raises MeshMQError."""
        return int(self.request("GET", f"queues/{quote(queue, safe='')}")["depth"])

    def request(self, method: str, path: str, document: object = None) -> Any:
        """Call a route under /api/v1, and return its JSON answer. Raises MeshMQError."""
        login = b64encode(f"admin:{self.password}".encode()).decode()
        headers = {"Authorization": f"Basic {login}"} if self.password else {}
        body = None if document is None else json.dumps(document)
        status, answer = _exchange(self.http, method, f"/api/v1/{path}", body, headers)
        if status != 200:
            raise MeshMQError(Problem(answer["code"], answer["message"], answer["remedy"]))
        return answer


def wait_until_ready(http: Address, failure: Callable[[], str | None]) -> None:
    """Wait until a node is ready. Raises MeshMQError if it ends first, or takes too long.

    `failure` returns the end of a node's log if that node has ended, and otherwise None.
    """
    deadline, reason = time.monotonic() + START_S_MAX, ""
    while time.monotonic() < deadline:
        if (log_tail := failure()) is not None:
            raise MeshMQError(Problem("start-failed", f"A node ended: {log_tail}"))
        try:
            status, answer = _exchange(http, "GET", "/readyz", None, {})
            if status == 200:
                return
            reason = answer["message"]
        except (OSError, HTTPException) as error:
            reason = str(error)
        time.sleep(_POLL_S)
    raise MeshMQError(Problem("start-failed", f"Not ready after {START_S_MAX:g} s: {reason}"))


def _exchange(
    http: Address, method: str, target: str, body: str | None, headers: dict[str, str]
) -> tuple[int, Any]:
    connection = HTTPConnection(http.host, http.port, timeout=30)
    try:
        connection.request(method, target, body, headers)
        response = connection.getresponse()
        return response.status, json.load(response)
    finally:
        connection.close()

"""Routes and requests of /api/v1, independent of HTTP so that the native protocol can carry them.

To add a route, return a `Route` from a module's `routes()`, and list that in server/wiring.py.
`Route(method, path, answer)` is enough to serve it. The other fields describe it in the OpenAPI
document:

    Route("PUT", "links/*", put, "Make or replace a link", LinkSettings, returns=schemas.Link)
    Route("GET", "links", links, "List the links", parameters=PAGING)

A list answers with `page_of(call.query).render("links", names, describe)`: see services/paging.py.
If a route lists `DISCARD_LIMIT`, the state machine checks that limit when it makes the change.
For ETags, see preconditions.py.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

import structlog

from meshmq import wire
from meshmq.errors import MeshMQError, Problem, outcome_unknown, quoted
from meshmq_node.admin.api.parameters import DISCARD_LIMIT, Parameter
from meshmq_node.admin.services import request_bodies
from meshmq_node.admin.services.management import Document
from meshmq_node.gateway.gateway import Login
from meshmq_node.gateway.security import permissions
from meshmq_node.gateway.security.access import Access
from meshmq_node.statemachine.commands import Precondition
from meshmq_node.transport.http.web import Handler

log = structlog.get_logger()


class Call(NamedTuple):
    method: str
    login: Login
    names: list[str]  # The value of each `*` in the route's path.
    query: Mapping[str, str]
    body: bytes

    @property
    def tenant(self) -> str:
        return self.login.tenant


class Download(NamedTuple):
    """A response that is not JSON. Only HTTP can carry one."""

    send: Handler


class Route(NamedTuple):
    method: str
    path: str  # Under /api/v1. `*` is one level, and a last `**` is all the rest.
    answer: Callable[[Call], Awaitable[Document | Download]]
    summary: str = ""
    body: object = None  # The type of the JSON that it takes, as msgspec understands types.
    parameters: tuple[Parameter, ...] = ()  # The query's parameters, apart from `tenant`.
    returns: object = Document  # The type of the response, or `bytes` for a download.
    body_bytes_max: int = request_bodies.BYTES_MAX

    async def serve(self, call: Call, wanted: Precondition | None = None) -> Document | Download:
        """Answer the call, attaching the caller's preconditions to any change that it makes."""
        if (request := permissions.REQUEST.get()) is not None:
            request.precondition = wanted
            if DISCARD_LIMIT in self.parameters:
                request.discard_max = DISCARD_LIMIT.number(call.query)
        return await self.answer(call)

    def names_in(self, raw_path: str) -> list[str] | None:
        """Return the values of the route's wildcards, or None if the path does not match.

        Bytes that are not UTF-8 are kept as surrogates, so that the checks on names can report
        them.
        """
        wanted = self.path.split("/")
        given = raw_path.split("/", len(wanted) - 1 if wanted[-1] == "**" else -1)
        levels = [unquote(each, errors="surrogateescape") for each in given]
        pairs = list(zip(wanted, levels, strict=False))
        if len(given) != len(wanted) or any(want not in ("*", "**", got) for want, got in pairs):
            return None
        return [got for want, got in pairs if want in ("*", "**")]


class Tunnel:
    """Serves management requests that arrive in the native protocol's Manage frames."""

    def __init__(self, routes: list[Route], access: Access) -> None:
        self._routes = routes
        self._access = access
        self._tasks: set[asyncio.Task[None]] = set()

    def __call__(self, login: Login, frame: wire.Manage, done: Callable[[wire.Done], None]) -> None:
        task = asyncio.create_task(self._serve(login, frame, done))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _serve(
        self, login: Login, frame: wire.Manage, done: Callable[[wire.Done], None]
    ) -> None:
        try:
            path = frame.target.partition("?")[0]
            levels = [unquote(each, errors="surrogateescape") for each in path.split("/")]
            with permissions.audited(
                self._access, login, frame.method, levels, login.source, path
            ) as outcome:
                answer = await self._answer(login, frame)
                outcome.text = permissions.outcome_of(answer)
            done(wire.Done(frame.request, None, answer))
        except MeshMQError as error:
            done(wire.Done(frame.request, error.problem))
        except Exception:
            log.exception("a management request failed")
            done(wire.Done(frame.request, outcome_unknown("The node met an error")))

    async def _answer(self, login: Login, frame: wire.Manage) -> Document:
        if len(frame.body) > request_bodies.BYTES_MAX:
            raise MeshMQError(request_bodies.too_large(len(frame.body)))
        path, _, query = frame.target.partition("?")
        for route in self._routes:
            if route.method == frame.method and (names := route.names_in(path)) is not None:
                parameters = dict(parse_qsl(query, keep_blank_values=True))
                answer = await route.serve(Call(frame.method, login, names, parameters, frame.body))
                if not isinstance(answer, Download):
                    return answer
        message = f"There is nothing to {quoted(frame.method)} at {quoted(path)}."
        raise MeshMQError(Problem("not-found", message, "In a name, write '/' as %2F."))

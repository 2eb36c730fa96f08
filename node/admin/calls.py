"""A request to /api/v1 apart from HTTP, so that the native protocol can carry it too."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

import structlog

from meshmq import wire
from meshmq.errors import MeshMQError, Problem, outcome_unknown, quoted
from node.admin import documents
from node.admin.service import Document
from node.gateway import Login

log = structlog.get_logger()


class Call(NamedTuple):
    method: str
    tenant: str
    names: list[str]  # What stands at each `*` of the route's path.
    query: Mapping[str, str]
    body: bytes


class Route(NamedTuple):
    method: str
    path: str
    answer: Callable[[Call], Awaitable[Document]]

    def names_in(self, raw_path: str) -> list[str] | None:
        """Bytes that are not UTF-8 are left for the checks on names to find."""
        given, wanted = raw_path.split("/"), self.path.split("/")
        levels = [unquote(each, errors="surrogateescape") for each in given]
        pairs = list(zip(wanted, levels, strict=False))
        if len(given) != len(wanted) or any(each not in ("*", level) for each, level in pairs):
            return None
        return [level for each, level in pairs if each == "*"]


class Tunnel:
    """Answers the native protocol's Manage frames."""

    def __init__(self, routes: list[Route]) -> None:
        self._routes = routes
        self._tasks: set[asyncio.Task[None]] = set()

    def __call__(self, login: Login, frame: wire.Manage, done: Callable[[wire.Done], None]) -> None:
        task = asyncio.create_task(self._serve(login, frame, done))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _serve(
        self, login: Login, frame: wire.Manage, done: Callable[[wire.Done], None]
    ) -> None:
        try:
            done(wire.Done(frame.request, None, await self._answer(login, frame)))
        except MeshMQError as error:
            done(wire.Done(frame.request, error.problem))
        except Exception:
            log.exception("a management request failed")
            done(wire.Done(frame.request, outcome_unknown("The node met an error")))

    async def _answer(self, login: Login, frame: wire.Manage) -> Document:
        if len(frame.body) > documents.BYTES_MAX:
            raise MeshMQError(documents.too_large(len(frame.body)))
        path, _, query = frame.target.partition("?")
        for route in self._routes:
            if route.method == frame.method and (names := route.names_in(path)) is not None:
                parameters = dict(parse_qsl(query, keep_blank_values=True))
                return await route.answer(
                    Call(frame.method, login.tenant, names, parameters, frame.body)
                )
        message = f"There is nothing to {quoted(frame.method)} at {quoted(path)}."
        raise MeshMQError(Problem("not-found", message, "In a name, write '/' as %2F."))

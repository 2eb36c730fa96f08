"""The part of /api/v1 that is about queues, topic endpoints, their messages, and replay."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from msgspec import UNSET, Struct, UnsetType

from meshmq import topics
from meshmq.errors import invalid, nearest, quoted
from meshmq.wire import ReplayRequest
from meshmq_node.admin.api import schemas
from meshmq_node.admin.api.calls import Call, Route
from meshmq_node.admin.api.parameters import (
    CURSOR,
    DISCARD_LIMIT,
    LIMIT,
    LIMIT_DEFAULT,
    SEARCHING,
    Parameter,
    search_page_of,
)
from meshmq_node.admin.services import request_bodies
from meshmq_node.admin.services.backlog_moves import BacklogMoves
from meshmq_node.admin.services.management import Document, Management
from meshmq_node.admin.services.messages import MessageManagement
from meshmq_node.admin.services.paging import Page
from meshmq_node.admin.services.queues import EndpointChanges, QueueManagement
from meshmq_node.admin.services.replays import ReplayManagement
from meshmq_node.base.selectors import compile_selector
from meshmq_node.delivery.scanning.browsing import STAGES, Query
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.statemachine.queues.kinds import QueueKind, kind_of
from meshmq_node.statemachine.settings import QueueChanges, ReplayLogSettings

_QUEUE_READ_ONLY = frozenset(schemas.QUEUE_STATUS_FIELDS)
_LOG_READ_ONLY = frozenset(("tenant", "depth", "bytes", "oldest_time", "trimmed"))
_CURSOR = CURSOR._replace(kind=int)
_STATE = Parameter("state", "Only messages in this state.", choices=tuple(STAGES))
_SELECTOR = Parameter("selector", "Only messages that match this selector.")
_BODY_BYTES = Parameter("body_bytes", "Cut each body to this size.", int)
_BROWSING = LIMIT, _CURSOR, _STATE, _SELECTOR, _BODY_BYTES
_DISCARD_LIMIT_ONLY = (DISCARD_LIMIT,)
_BacklogMoved = schemas.shape(
    "BacklogMoved",
    **dict.fromkeys(("to", "cursor"), str),
    **dict.fromkeys(("moved", "left", "passed_over", "arrived"), int),
    problem=schemas.Error | None,
    more=bool,
    dry_run=bool,
)


class ReplayOptions(Struct):
    from_time: int | None = None
    after_id: str | None = None
    until_time: int | None = None
    keep_existing: bool = False
    dry_run: bool = False


class Trim(Struct):
    before_time: int | UnsetType | None = UNSET
    dry_run: bool = False


class Target(Struct):
    to: str = ""


class BacklogTarget(Target):
    cursor: str | None = None
    dry_run: bool = False


class SendBack(Struct):
    origin: str | None = None
    dry_run: bool = False


class _Resource(NamedTuple):
    """Queues or topic endpoints, which have the same routes under different paths."""

    path: str
    noun: str
    kind: QueueKind
    body: object
    shown: object


_QUEUES = _Resource("queues", "queue", QueueKind.ORDINARY, QueueChanges, schemas.Queue)
_ENDPOINTS = _Resource(
    "topic-endpoints", "topic endpoint", QueueKind.TOPIC_ENDPOINT, EndpointChanges, schemas.Endpoint
)


def routes(management: Management, gateway: Gateway) -> list[Route]:
    queues = QueueManagement(management)
    messages = MessageManagement(management, queues, gateway)
    replays = ReplayManagement(management, queues, messages, gateway)
    return [
        *_shared_routes(_QUEUES, queues.queues, queues, messages, replays),
        *_shared_routes(_ENDPOINTS, queues.endpoints, queues, messages, replays),
        *_message_routes(messages, BacklogMoves(management, gateway)),
        *_log_routes(replays),
    ]


def _shared_routes(
    resource: _Resource,
    list_all: Callable[[str, Page], Awaitable[Document]],
    queues: QueueManagement,
    messages: MessageManagement,
    replays: ReplayManagement,
) -> list[Route]:
    def name_of(call: Call) -> str:
        topics.check_queue_name(name := resource.kind.queue_name(call.names[0]))
        return name

    async def page(call: Call) -> Document:
        return await list_all(call.tenant, search_page_of(call.query))

    def named(action: Callable[[str, str], Awaitable[Document]], call: Call) -> Awaitable[Document]:
        return action(call.tenant, name_of(call))

    async def put(call: Call) -> Document:
        name = name_of(call)
        return await queues.put(
            call.tenant, name, _changes(name, call.body), replace=call.method == "PUT"
        )

    async def browse(call: Call) -> Document:
        return await messages.browse(call.tenant, name_of(call), *_page(call))

    async def replay(call: Call) -> Document:
        asked = request_bodies.parse(call.body, ReplayOptions)
        request = ReplayRequest(
            asked.from_time, asked.after_id, asked.until_time, asked.keep_existing
        )
        return await replays.start(call.tenant, name_of(call), request, asked.dry_run)

    noun, body, shown = resource.noun, resource.body, resource.shown
    one, held = f"{resource.path}/*", f"{resource.path}/*/messages"
    listed = schemas.listing(resource.path.replace("-", "_"), shown)
    delete, purge, cancel = (
        partial(named, action) for action in (queues.delete, queues.purge, replays.cancel)
    )
    return [
        Route("GET", resource.path, page, f"List the {noun}s", None, SEARCHING, listed),
        Route("GET", one, partial(named, queues.queue), f"Show a {noun}", returns=shown),
        Route(
            "PUT",
            one,
            put,
            f"Make a {noun}, or replace its settings",
            body,
            _DISCARD_LIMIT_ONLY,
            shown,
        ),
        Route(
            "PATCH", one, put, f"Change some settings of a {noun}", body, _DISCARD_LIMIT_ONLY, shown
        ),
        Route(
            "DELETE", one, delete, f"Delete a {noun}", None, _DISCARD_LIMIT_ONLY, schemas.Deleted
        ),
        Route("GET", held, browse, "Browse messages", None, _BROWSING, schemas.Messages),
        Route("DELETE", held, purge, f"Purge a {noun}", None, _DISCARD_LIMIT_ONLY, schemas.Deleted),
        Route(
            "POST",
            f"{one}/replay",
            replay,
            "Start a replay",
            ReplayOptions,
            _DISCARD_LIMIT_ONLY,
            schemas.ReplayStarted,
        ),
        Route("DELETE", f"{one}/replay", cancel, "Cancel a replay", returns=shown),
    ]


def _message_routes(messages: MessageManagement, backlogs: BacklogMoves) -> list[Route]:
    def place(call: Call) -> tuple[str, str, str]:
        return call.tenant, _queue_name(call), call.names[1].strip().lower()

    async def show(call: Call) -> Document:
        return await messages.message(*place(call))

    async def delete(call: Call) -> Document:
        return await messages.delete(*place(call))

    async def send_back(call: Call) -> Document:
        return await messages.move(*place(call), None)

    async def move(call: Call, *, is_copy: bool = False) -> Document:
        target = _target_of(request_bodies.parse(call.body, Target))
        return await messages.move(*place(call), target, is_copy=is_copy)

    async def move_all(call: Call) -> Document:
        asked = request_bodies.parse(call.body, BacklogTarget)
        names = call.tenant, _queue_name(call), _target_of(asked)
        return await backlogs.move(*names, asked.cursor, dry_run=asked.dry_run)

    async def send_all_back(call: Call) -> Document:
        asked = request_bodies.parse(call.body, SendBack)
        return await messages.send_back(call.tenant, _queue_name(call), asked.origin, asked.dry_run)

    one, every, moved = "queues/*/messages/*", "queues/*/send-back", schemas.Moved
    copy = partial(move, is_copy=True)
    return [
        Route("GET", one, show, "Show a message", returns=schemas.Message),
        Route("DELETE", one, delete, "Delete a message", returns=schemas.Deleted),
        Route("POST", f"{one}/copy", copy, "Copy a message", Target, (), moved),
        Route("POST", f"{one}/move", move, "Move a message", Target, (), moved),
        Route("POST", f"{one}/send-back", send_back, "Send a dead letter back", returns=moved),
        Route(
            "POST", every, send_all_back, "Send dead letters back", SendBack, (), schemas.SentBack
        ),
        Route(
            "POST", "queues/*/move", move_all, "Move a backlog", BacklogTarget, (), _BacklogMoved
        ),
    ]


def _log_routes(replays: ReplayManagement) -> list[Route]:
    async def put(call: Call) -> Document:
        return await replays.put_log(
            call.tenant, request_bodies.parse(call.body, ReplayLogSettings, _LOG_READ_ONLY)
        )

    async def trim(call: Call) -> Document:
        asked = request_bodies.parse(call.body, Trim)
        if asked.before_time is UNSET:  # A forgotten body must not empty the log.
            message = "The request has no before_time. Nothing was deleted."
            raise invalid("setting", message, "Give a time, or null to delete every message.")
        return await replays.trim(call.tenant, asked.before_time, asked.dry_run)

    async def delete(call: Call) -> Document:
        return await replays.delete_log(call.tenant)

    async def browse(call: Call) -> Document:
        return await replays.browse(call.login, *_page(call))

    log, shown = "replay-log", schemas.ReplayLog
    return [
        Route("GET", log, lambda call: replays.log(call.tenant), "Show the log", returns=shown),
        Route(
            "PUT",
            log,
            put,
            "Make or replace the replay log",
            ReplayLogSettings,
            _DISCARD_LIMIT_ONLY,
            shown,
        ),
        Route(
            "DELETE",
            log,
            delete,
            "Delete the replay log",
            None,
            _DISCARD_LIMIT_ONLY,
            schemas.Deleted,
        ),
        Route(
            "GET", f"{log}/messages", browse, "Browse the log", None, _BROWSING, schemas.Messages
        ),
        Route(
            "POST",
            f"{log}/trim",
            trim,
            "Trim the replay log",
            Trim,
            _DISCARD_LIMIT_ONLY,
            schemas.Deleted,
        ),
    ]


def _queue_name(call: Call) -> str:
    topics.check_queue_name(call.names[0])
    return call.names[0]


def _target_of(asked: Target) -> str:
    if not asked.to:
        message = "The request does not say where to. Nothing was changed."
        raise invalid("setting", message, 'Name the queue, as in {"to": "orders"}.')
    return asked.to


def _changes(name: str, body: bytes) -> QueueChanges:
    if kind_of(name) is QueueKind.TOPIC_ENDPOINT:
        return request_bodies.parse(body, EndpointChanges, _QUEUE_READ_ONLY).for_queue()
    return request_bodies.parse(body, QueueChanges, _QUEUE_READ_ONLY)


def _page(call: Call) -> tuple[Query, int | None]:
    given, known = call.query, ("tenant", *(each.name for each in _BROWSING))
    for name, value in given.items():
        if value and name not in known:
            remedy = f"Did you mean {nearest(name, known)!r}?"
            raise invalid("setting", f"There is no parameter {quoted(name)}.", remedy)
    selector = _SELECTOR.text(given)
    query = Query(
        _CURSOR.number(given) or 0,
        LIMIT.number(given) or LIMIT_DEFAULT,
        _STATE.text(given),
        compile_selector(selector) if selector else None,
    )
    return query, _BODY_BYTES.number(given)

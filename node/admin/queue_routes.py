"""The part of /api/v1 that is about queues, topic endpoints, their messages, and replay."""

from collections.abc import Awaitable, Callable
from functools import partial

from msgspec import UNSET, Struct, UnsetType

from meshmq import topics
from meshmq.errors import invalid, nearest, quoted
from meshmq.wire import ReplayRequest
from node.admin import documents, paging
from node.admin.calls import Call, Route
from node.admin.messages import MessageManagement
from node.admin.paging import Page
from node.admin.parameters import Parameter
from node.admin.queues import QueueManagement
from node.admin.replays import ReplayManagement
from node.admin.service import Document, Management
from node.broker.settings import QueueChanges, ReplayLogSettings
from node.definitions.kinds import EndpointChanges
from node.gateway import Gateway
from node.scanning.browsing import STAGES, Query
from node.selectors import compile_selector

_QUEUE_FACTS = frozenset(
    "name tenant kind depth bytes oldest_age_ms in_flight scheduled epoch rates counters "  # noqa: SIM905
    "consumers replay_state replay pending_sites".split()
)
_LOG_FACTS = frozenset(("tenant", "depth", "bytes", "oldest_time", "trimmed"))
_CURSOR = paging.CURSOR._replace(kind=int)
_STATE = Parameter("state", "Only messages in this state.", choices=tuple(STAGES))
_SELECTOR = Parameter("selector", "Only messages that match this selector.")
_BODY_BYTES = Parameter("body_bytes", "Cut each body to this size.", int)
_BROWSING = paging.LIMIT, _CURSOR, _STATE, _SELECTOR, _BODY_BYTES


class _Replay(Struct):
    from_time: int | None = None
    after_id: str | None = None
    until_time: int | None = None
    keep_existing: bool = False
    dry_run: bool = False


class _Trim(Struct):
    before_time: int | UnsetType | None = UNSET
    dry_run: bool = False


class _Target(Struct):
    to: str = ""


class _SendBack(Struct):
    origin: str | None = None
    dry_run: bool = False


def routes(management: Management, gateway: Gateway) -> list[Route]:
    queues = QueueManagement(management, gateway)
    messages = MessageManagement(management, queues, gateway)
    replays = ReplayManagement(management, queues, messages, gateway)
    return [
        Route("GET", "queues", lambda call: queues.queues(call.tenant, Page.of(call.query))),
        Route(
            "GET",
            "topic-endpoints",
            lambda call: queues.endpoints(call.tenant, Page.of(call.query)),
        ),
        *_shared_routes("queues/*", _queue_name, queues, messages, replays),
        *_shared_routes("topic-endpoints/*", _endpoint_name, queues, messages, replays),
        *_message_routes(messages),
        *_log_routes(replays),
    ]


def _shared_routes(
    path: str,
    name_of: Callable[[Call], str],
    queues: QueueManagement,
    messages: MessageManagement,
    replays: ReplayManagement,
) -> list[Route]:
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
        asked = documents.parse(call.body, _Replay)
        request = ReplayRequest(
            asked.from_time, asked.after_id, asked.until_time, asked.keep_existing
        )
        return await replays.start(call.tenant, name_of(call), request, asked.dry_run)

    return [
        Route("GET", path, partial(named, queues.queue)),
        Route("PUT", path, put),
        Route("PATCH", path, put),
        Route("DELETE", path, partial(named, queues.delete)),
        Route("GET", f"{path}/messages", browse),
        Route("DELETE", f"{path}/messages", partial(named, queues.purge)),
        Route("POST", f"{path}/replay", replay),
        Route("DELETE", f"{path}/replay", partial(named, replays.cancel)),
    ]


def _message_routes(messages: MessageManagement) -> list[Route]:
    def place(call: Call) -> tuple[str, str, str]:
        return call.tenant, _queue_name(call), call.names[1].strip().lower()

    async def move(call: Call, *, is_copy: bool) -> Document:
        if not (target := documents.parse(call.body, _Target).to):
            message = "The request does not say where to. Nothing was changed."
            raise invalid("setting", message, 'Name the queue, as in {"to": "orders"}.')
        return await messages.move(*place(call), target, is_copy=is_copy)

    async def send_all_back(call: Call) -> Document:
        asked = documents.parse(call.body, _SendBack)
        return await messages.send_back(call.tenant, _queue_name(call), asked.origin, asked.dry_run)

    one = "queues/*/messages/*"
    return [
        Route("GET", one, lambda call: messages.message(*place(call))),
        Route("DELETE", one, lambda call: messages.delete(*place(call))),
        Route("POST", f"{one}/copy", partial(move, is_copy=True)),
        Route("POST", f"{one}/move", partial(move, is_copy=False)),
        Route("POST", f"{one}/send-back", lambda call: messages.move(*place(call), None)),
        Route("POST", "queues/*/send-back", send_all_back),
    ]


def _log_routes(replays: ReplayManagement) -> list[Route]:
    async def put(call: Call) -> Document:
        return await replays.put_log(
            call.tenant, documents.parse(call.body, ReplayLogSettings, _LOG_FACTS)
        )

    async def trim(call: Call) -> Document:
        asked = documents.parse(call.body, _Trim)
        if asked.before_time is UNSET:  # A forgotten body must not empty the log.
            message = "The request has no before_time. Nothing was deleted."
            raise invalid("setting", message, "Give a time, or null to delete every message.")
        return await replays.trim(call.tenant, asked.before_time, asked.dry_run)

    return [
        Route("GET", "replay-log", lambda call: replays.log(call.tenant)),
        Route("PUT", "replay-log", put),
        Route("DELETE", "replay-log", lambda call: replays.delete_log(call.tenant)),
        Route("GET", "replay-log/messages", lambda call: replays.browse(call.tenant, *_page(call))),
        Route("POST", "replay-log/trim", trim),
    ]


def _queue_name(call: Call) -> str:
    topics.check_queue_name(call.names[0])
    return call.names[0]


def _endpoint_name(call: Call) -> str:
    topics.check_queue_name(name := topics.ENDPOINT_PREFIX + call.names[0])
    return name


def _changes(name: str, body: bytes) -> QueueChanges:
    if name.startswith(topics.ENDPOINT_PREFIX):
        return documents.parse(body, EndpointChanges, _QUEUE_FACTS).for_queue()
    return documents.parse(body, QueueChanges, _QUEUE_FACTS)


def _page(call: Call) -> tuple[Query, int | None]:
    given, known = call.query, ("tenant", *(each.name for each in _BROWSING))
    for name, value in given.items():
        if value and name not in known:
            remedy = f"Did you mean {nearest(name, known)!r}?"
            raise invalid("setting", f"There is no parameter {quoted(name)}.", remedy)
    selector = _SELECTOR.text(given)
    query = Query(
        _CURSOR.number(given) or 0,
        paging.LIMIT.number(given) or paging.LIMIT_DEFAULT,
        _STATE.text(given),
        compile_selector(selector) if selector else None,
    )
    return query, _BODY_BYTES.number(given)

"""The part of /api/v1 that is about queues, topic endpoints, their messages, and replay."""

from collections.abc import Awaitable, Callable
from functools import partial

import msgspec
from msgspec import UNSET, Struct, UnsetType

from meshmq import topics
from meshmq.errors import invalid, nearest, quoted
from meshmq.wire import ReplayRequest
from node.admin import documents
from node.admin.calls import Call, Route
from node.admin.messages import MessageManagement
from node.admin.queues import QueueManagement
from node.admin.replays import ReplayManagement
from node.admin.service import Document, Management
from node.broker.settings import QueueChanges, ReplayLogSettings
from node.gateway import Gateway
from node.scanning.browsing import STAGES, Query
from node.selectors import compile_selector

PAGE_MESSAGES_MAX = 1000

_QUEUE_FACTS = frozenset(
    "name tenant kind depth bytes oldest_age_ms in_flight scheduled epoch rates counters "  # noqa: SIM905
    "consumers replay_state replay pending_sites".split()
)
_LOG_FACTS = frozenset(("tenant", "depth", "bytes", "oldest_time", "trimmed"))
_PAGE_PARAMETERS = ("limit", "cursor", "state", "selector", "body_bytes", "tenant")


class _EndpointChanges(QueueChanges, frozen=True):
    subscription: str | UnsetType = UNSET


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
        Route("GET", "queues", lambda call: queues.queues(call.tenant)),
        Route("GET", "topic-endpoints", lambda call: queues.endpoints(call.tenant)),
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
    if not name.startswith(topics.ENDPOINT_PREFIX):
        return documents.parse(body, QueueChanges, _QUEUE_FACTS)
    given = msgspec.structs.asdict(documents.parse(body, _EndpointChanges, _QUEUE_FACTS))
    if (subscription := given.pop("subscription")) is not UNSET:
        given["subscriptions"] = (subscription,)
    return QueueChanges(**given)


def _page(call: Call) -> tuple[Query, int | None]:
    given = {name: value for name, value in call.query.items() if value}
    for name in given:
        if name not in _PAGE_PARAMETERS:
            remedy = f"Did you mean {nearest(name, _PAGE_PARAMETERS)!r}?"
            raise invalid("setting", f"There is no parameter {quoted(name)}.", remedy)
    if (stage := given.get("state")) and stage not in STAGES:
        raise invalid(
            "setting", f"{quoted(stage)} is not a state.", f"Use one of {', '.join(STAGES)}."
        )
    query = Query(
        _number("cursor", given.get("cursor", "0"), 0, 2**62),
        _number("limit", given.get("limit", "100"), 1, PAGE_MESSAGES_MAX),
        stage,
        compile_selector(given["selector"]) if "selector" in given else None,
    )
    return query, _number("body_bytes", text, 0, 2**62) if (
        text := given.get("body_bytes")
    ) else None


def _number(name: str, text: str, least: int, most: int) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 20 and least <= int(text) <= most):
        remedy = "Use a page's next_cursor." if name == "cursor" else f"Use {least} to {most:,}."
        raise invalid("setting", f"{quoted(text)} is not a value for {name}.", remedy)
    return int(text)

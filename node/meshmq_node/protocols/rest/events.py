"""Server-sent events: GET /EVENTS/TOPIC/<subscription> and GET /EVENTS/QUEUE/<name>."""

import contextlib
from collections import deque
from collections.abc import AsyncIterator, Callable

import msgspec
from aiohttp import web

from meshmq.envelope import Stamp
from meshmq.errors import MeshMQError
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.protocols.rest import pull_routes, responses
from meshmq_node.protocols.rest.publish_routes import check_tenant
from meshmq_node.protocols.rest.pull import Pull
from meshmq_node.protocols.rest.pull_routes import PullRoutes
from meshmq_node.protocols.rest.waits import Wait, Waits
from meshmq_node.transport import waiting
from meshmq_node.transport.http.web import login_of, path_after

_BACKLOG_BYTES_MAX = 4 * 2**20
_MESSAGE_OVERHEAD_BYTES = 250
_MESSAGE_NS = 1000
_BURST_BYTES = 2**16
_BURST_MESSAGES = 200  # Roughly the most messages that fit in `_BURST_BYTES`.
_SILENCE_S_MAX = 15.0  # Proxies end a stream that is quiet for long.
_COMMENT = b": alive\n\n"
_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-store",
    "X-Accel-Buffering": "no",
}


def _event(document: object, kind: str = "message") -> bytes:
    """JSON escapes every line break, so no message can end its own event."""
    return b"event: %s\ndata: %s\n\n" % (kind.encode(), msgspec.json.encode(document))


class _Backlog:
    """The direct messages that a reader has yet to be sent, and counts of those that it missed."""

    def __init__(self, wait: Wait, spend: Callable[[int], None]) -> None:
        self.is_started = False
        self.items: deque[tuple[Stamp, bytes] | int] = deque()
        self._bytes = 0
        self._wait = wait
        self._spend = spend

    def started(self) -> None:
        self.is_started = True
        self._wait.notify()

    def offer(self, stamp: Stamp, envelopes: list[bytes]) -> bool:
        if self._bytes > _BACKLOG_BYTES_MAX or not self._wait.throttle.has_memory:
            self._wait.notify()
            if self.items and isinstance(missed := self.items[-1], int):
                self.items[-1] = missed + len(envelopes)
            else:
                self.items.append(len(envelopes))
            return False
        self.items += ((stamp.skip(offset), packed) for offset, packed in enumerate(envelopes))
        self.count(sum(map(len, envelopes)) + len(envelopes) * _MESSAGE_OVERHEAD_BYTES)
        self._spend(len(envelopes) * _MESSAGE_NS)
        self._wait.notify()
        return True

    def count(self, size: int) -> None:
        self._bytes += size
        self._wait.throttle.output.add(size)

    def close(self) -> None:
        self.count(-self._bytes)

    def take_burst(self) -> bytes:
        burst = bytearray()
        while self.items and len(burst) < _BURST_BYTES:
            if isinstance(item := self.items.popleft(), int):
                burst += _event({"messages": item}, "dropped")
            else:
                self.count(-len(item[1]) - _MESSAGE_OVERHEAD_BYTES)
                burst += _event(responses.document_for(*item))
        return bytes(burst)


class Events:
    def __init__(self, gateway: Gateway, waits: Waits, pulls: PullRoutes) -> None:
        self._gateway = gateway
        self._waits = waits
        self._pulls = pulls

    async def of_topic(self, request: web.Request) -> web.StreamResponse:
        login, gateway = login_of(request), self._gateway
        subscriptions = [path_after(request, 2), *request.query.getall("subscription", ())]
        await check_tenant(gateway, login)
        with self._waits.open(request) as wait:
            backlog = _Backlog(wait, gateway.count_delivery)
            subscriber = gateway.subscribe(login, subscriptions, backlog, backlog.started)
            try:
                await wait.until(lambda: backlog.is_started, waiting.ANSWER_S_MAX)
                async with _streaming(wait) as response:
                    while True:
                        await wait.until(lambda: backlog.items, _SILENCE_S_MAX)
                        await wait.wait_for_scheduler(min(len(backlog.items), _BURST_MESSAGES))
                        await wait.send(response, backlog.take_burst() or _COMMENT)
                return response
            finally:
                gateway.unsubscribe(subscriber)
                backlog.close()

    async def of_queue(self, request: web.Request) -> web.StreamResponse:
        """Stream a queue by making one pull after another."""
        login, options = login_of(request), pull_routes.options_of(request, path_after(request, 2))
        with self._waits.open(request) as wait:
            pull = await self._pulls.open(login, options, wait)
            try:
                async with _streaming(wait) as response:
                    while True:
                        await _relay(pull, wait, response)
                        pull = await self._pulls.open(login, options, wait)
                return response
            finally:
                pull.abandon()


async def _relay(pull: Pull, wait: Wait, response: web.StreamResponse) -> None:
    while not (messages := await pull.take(_SILENCE_S_MAX)):
        await wait.send(response, _COMMENT)
    data = b"".join([_event(pull_routes.document_of(pull, message)) for message in messages])
    del messages
    await wait.send(response, data)
    del data
    while not await wait.until(lambda: pull.is_over, _SILENCE_S_MAX):
        await wait.send(response, _COMMENT)


@contextlib.asynccontextmanager
async def _streaming(wait: Wait) -> AsyncIterator[web.StreamResponse]:
    """Stream a response. Its status is sent first, so a later problem becomes the last event."""
    response = web.StreamResponse(headers=_HEADERS)
    response.force_close()
    with contextlib.suppress(ConnectionError):
        try:
            await wait.send(response, _COMMENT)
            yield response
        except MeshMQError as error:
            await wait.send(response, _event(msgspec.structs.asdict(error.problem), "ended"))

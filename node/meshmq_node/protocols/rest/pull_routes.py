"""POST /PULL/<queue>, and POST /ACK, /NACK, /REJECT and /RELEASE with a receipt."""

from functools import partial

import msgspec
from aiohttp import web

from meshmq import topics
from meshmq.errors import MeshMQError, Problem
from meshmq.wire import MessageDisposition
from meshmq_node.gateway.gateway import Gateway, Login
from meshmq_node.protocols.rest import parameters, responses
from meshmq_node.protocols.rest.pull import REMOTE, Pull, Pulled, PullOptions, read_receipt
from meshmq_node.protocols.rest.waits import Wait, Waits
from meshmq_node.transport import waiting
from meshmq_node.transport.http import header_values
from meshmq_node.transport.http.web import json_response, login_of, path_after

PULLS_MAX = 10_000
BATCH_MESSAGES_MAX = 1000
PARAMETERS = "tenant", "max", "hold", "release", "selector"

_TOO_MANY = Problem(
    "overloaded",
    f"This node has {PULLS_MAX:,} pulls that wait or are not settled. Nothing was changed.",
    "Acknowledge what has been pulled, or try another node.",
)


def options_of(request: web.Request, queue: str) -> PullOptions:
    """Raises InvalidInput."""
    topics.check_queue_name(queue)
    count = parameters.count(request, "max", BATCH_MESSAGES_MAX) or 1
    hold_s = parameters.seconds(request, "hold", "30s", least="1ms", most="12h")
    releases = parameters.flag(request, "release")
    return PullOptions(queue, count, request.query.get("selector", ""), hold_s, releases)


def document_of(pull: Pull, message: Pulled) -> dict[str, object]:
    document = responses.document_for(message.stamp, message.envelope, message.history)
    document["epoch"], document["receipt"] = message.epoch, pull.receipt(message)
    return document


class PullRoutes:
    def __init__(self, gateway: Gateway, waits: Waits) -> None:
        self._gateway = gateway
        self._waits = waits
        self._pulls: set[Pull] = set()

    async def open(self, login: Login, options: PullOptions, wait: Wait) -> Pull:
        """Return a bound pull, which the caller must abandon if it fails. Raises MeshMQError."""
        await waiting.room_in_log(self._gateway, login.client)
        if len(self._pulls) >= PULLS_MAX:
            raise MeshMQError(_TOO_MANY)
        pull = Pull(self._gateway, login, options, wait, self._pulls)
        try:
            await pull.start()
        except BaseException:
            pull.abandon()
            raise
        return pull

    async def pull(self, request: web.Request) -> web.StreamResponse:
        options = options_of(request, path_after(request, 1))
        wait_s = parameters.seconds(request, "wait", "20s", least="0", most="1h")
        with self._waits.open(request) as wait:
            pull, is_sent = await self.open(login_of(request), options, wait), False
            try:
                if not (messages := await pull.take(wait_s)):
                    headers = {"MeshMQ-Active": str(pull.is_active).lower()}
                    return web.Response(status=204, headers=headers)
                is_batch = "max" in request.query
                response, body = _batch(pull, messages) if is_batch else _single(pull, messages[0])
                del messages  # A slow reader should cost only one copy of the messages.
                is_sent = await responses.send(wait, response, body)
                return response
            finally:
                if not is_sent:
                    pull.abandon()

    async def settle(self, request: web.Request) -> web.Response:
        disposition = MessageDisposition[request.match_info["verb"].upper()]
        login = login_of(request)
        command = read_receipt(receipt := path_after(request, 1), login.tenant, disposition)
        await waiting.room_in_log(self._gateway, login.client)
        result: object = await waiting.callback(
            partial(
                self._gateway.queues.settle_pull,
                login,
                command,
                is_remote=receipt.startswith(REMOTE),
            )
        )
        if isinstance(result, Problem):
            raise MeshMQError(result)
        return json_response({"settled": result})

    def stop(self) -> None:
        for pull in list(self._pulls):
            pull.withdraw()


def _single(pull: Pull, message: Pulled) -> tuple[web.StreamResponse, bytes]:
    response, body = responses.response_for(message.stamp, message.envelope)
    response.headers["MeshMQ-Receipt"] = pull.receipt(message)
    response.headers["MeshMQ-Epoch"] = str(message.epoch)
    response.headers["MeshMQ-Redelivered"] = str(message.history.redelivered).lower()
    response.headers["MeshMQ-Failures"] = str(message.history.failures)
    if letter := message.history.dead_letter:
        response.headers["MeshMQ-Dead-Letter-Reason"] = letter.reason
        response.headers["MeshMQ-Dead-Letter-Queue"] = header_values.write_text(letter.queue)
    return response, body


def _batch(pull: Pull, messages: list[Pulled]) -> tuple[web.StreamResponse, bytes]:
    documents = [document_of(pull, message) for message in messages]
    body = msgspec.json.encode({"receipt": pull.receipt(), "messages": documents}) + b"\n"
    return web.StreamResponse(headers={"Content-Type": "application/json"}), body

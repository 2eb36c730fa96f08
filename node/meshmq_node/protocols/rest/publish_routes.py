"""POST /TOPIC/<topic> and POST /QUEUE/<name>, with or without a wait for the reply."""

from dataclasses import replace
from functools import partial
from hashlib import sha256

import msgspec
from aiohttp import web

from meshmq import envelope
from meshmq.errors import MeshMQError, Problem, body_too_large, invalid, quoted
from meshmq_node.gateway.gateway import Gateway, Login
from meshmq_node.protocols.rest import parameters, responses
from meshmq_node.protocols.rest.destinations import topic_of
from meshmq_node.protocols.rest.publish_groups import PublishGroups, Receipt
from meshmq_node.protocols.rest.replies import Replies
from meshmq_node.protocols.rest.waits import Waits
from meshmq_node.statemachine.commands import IdempotencyKey
from meshmq_node.statemachine.problems import disk_full
from meshmq_node.transport import waiting
from meshmq_node.transport.http import limits, message_headers
from meshmq_node.transport.http.web import has_parameters, json_response, login_of, read_body

_FAN_OUT_S_MAX = 3.0
_FANNING_OUT = Problem(
    "overloaded",
    "This client's earlier direct messages have yet to reach all their subscribers. "
    "This one was not sent.",
    "Try again in a moment.",
)


class _RefusalCounter:
    """Counts a refusal that happens before the gateway is called. The gateway counts its own."""

    def __init__(self, gateway: Gateway) -> None:
        self._counts = gateway.publishers.counts

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, MeshMQError):
            self._counts.refused[error.code] += 1


class PublishRoutes:
    def __init__(self, gateway: Gateway, waits: Waits) -> None:
        self._gateway = gateway
        self._waits = waits
        self._replies = Replies(gateway)
        self._groups = PublishGroups(gateway)
        self._counting_refusal = _RefusalCounter(gateway)

    async def publish(self, request: web.Request) -> web.StreamResponse:
        with self._counting_refusal:
            topic = topic_of(request)
            is_mandatory = has_parameters(request) and parameters.flag(request, "mandatory")
            options, login = message_headers.read(request.headers.items()), login_of(request)
            if options.client_id:
                login = replace(login, client_id=options.client_id)
            if is_mandatory and not options.is_persistent:
                message = "A direct message gets no answer, so it cannot be mandatory."
                raise invalid("setting", message)
            header, limit = envelope.encode_header(options.header), self._gateway.body_bytes_max
            body = await read_body(request, limit, lambda size: body_too_large(size, limit))
        if options.reply_wait_ms is None:
            packed = envelope.pack(topic.encode(), header, body)
            idempotency_key = _idempotency_key(login, options.idempotency_key, topic, body)
            del body  # Otherwise every waiting publisher would hold its message twice.
            return json_response(
                await self._send(login, options, packed, is_mandatory, idempotency_key)
            )
        with self._counting_refusal:
            await check_tenant(self._gateway, login)
        with (
            self._waits.open(request) as wait,
            self._replies.expecting(login, wait.notify) as inbox,
        ):
            # Responders written for JMS or MQTT expect a correlation id to echo.
            given, token = options.header.correlation_id, inbox.address.rpartition("/")[2]
            asking = msgspec.structs.replace(
                options.header,
                reply_to=inbox.address,
                correlation_id=token if given is None else given,
            )
            packed = envelope.pack(topic.encode(), envelope.encode_header(asking), body)
            await self._send(login, options, packed, is_mandatory, None)
            del body, packed
            limits.release_body(request)
            try:
                await wait.until(lambda: inbox.reply, options.reply_wait_ms / 1000)
            except MeshMQError as error:
                raise _no_reply(topic, "in time. " + error.problem.message) from None
            if inbox.reply is None:
                raise _no_reply(topic, f"within {options.reply_wait_ms:,} ms.")
            response, body = responses.response_for(*inbox.reply)
            await responses.send(wait, response, body)
            return response

    async def _send(
        self,
        login: Login,
        options: message_headers.PublishOptions,
        packed: bytes,
        mandatory: bool,
        idempotency_key: IdempotencyKey | None,
    ) -> Receipt:
        gateway = self._gateway
        if not options.is_persistent:
            await self._send_direct(login, packed)
            return Receipt(None, 0, 0)
        with self._counting_refusal:
            # With an idempotency key, only the log knows whether the message was stored before the
            # disk filled.
            if idempotency_key is None and (node := gateway.node_with_full_disk) is not None:
                raise MeshMQError(disk_full(node))
            if gateway.is_full(login.client) or not gateway.is_ready:
                await waiting.room_in_log(gateway, login.client)
        answer = await self._groups.publish(login, packed, mandatory, idempotency_key)
        if isinstance(answer, Problem):
            raise MeshMQError(answer)
        return answer

    async def _send_direct(self, login: Login, packed: bytes) -> None:
        gateway = self._gateway
        with self._counting_refusal:
            if gateway.is_full(login.client) and gateway.has_quorum:
                await waiting.room_in_log(gateway, login.client)
            if gateway.is_behind(login.client):
                gateway.slowed["fan-out"] += 1
                if not await waiting.until(
                    lambda: not gateway.is_behind(login.client), _FAN_OUT_S_MAX
                ):
                    raise MeshMQError(_FANNING_OUT)
            await check_tenant(gateway, login)
        topic, refusals = envelope.topic_of(packed), dict[int, Problem]()
        problem = gateway.queries.route_problem(login.tenant, topic)
        if problem is None or not gateway.access.rights(login).may_publish(topic.decode()):
            gateway.publishers.publish_direct(login, [packed], refusals=refusals)
        else:
            gateway.publishers.counts.refused[problem.code] += 1
        if problem := refusals.get(0, problem):
            raise MeshMQError(problem)


async def check_tenant(gateway: Gateway, login: Login) -> None:
    """Raise MeshMQError if the tenant does not exist. A known tenant needs no quorum."""
    if not gateway.queries.has_tenant(login.tenant):
        await waiting.room_in_log(gateway)
        problem: Problem | None = await waiting.callback(partial(gateway.check_tenant, login))
        if problem is not None:
            raise MeshMQError(problem)


def _idempotency_key(
    login: Login, key: str | None, topic: str, body: bytes
) -> IdempotencyKey | None:
    """Hash the idempotency key, and make a fingerprint of the message.

    The fingerprint leaves out the headers, because a retry may have a new time stamp.
    """
    if key is None:
        return None
    fingerprint = sha256(topic.encode() + b"\0")
    fingerprint.update(body)
    scoped = sha256(msgspec.msgpack.encode((login.tenant, login.user, key)))
    return IdempotencyKey(scoped.digest()[:16], fingerprint.digest()[:8])


def _no_reply(topic: str, when: str) -> MeshMQError:
    message = f"The request on {quoted(topic)} was published, but got no reply {when}"
    remedy = "It may yet be processed. `meshmq trace --topic` shows who would get it."
    return MeshMQError(Problem("no-reply", message, remedy))

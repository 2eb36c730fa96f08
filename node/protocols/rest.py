"""Publishing over HTTP: POST /TOPIC/<topic> and POST /QUEUE/<name>."""

from functools import partial

from aiohttp import web

from meshmq import envelope, topics
from meshmq.errors import MeshMQError, Problem, body_too_large, invalid, quoted
from meshmq.wire import Outcome
from node import waiting
from node.broker.problems import disk_full
from node.gateway import Gateway, Login
from node.web import json_response, login_of, path_after, read_body, route

_PERSISTENT_BY_MODE = {"persistent": True, "non-persistent": True, "direct": False}


def routes(gateway: Gateway) -> list[web.RouteDef]:
    publish = partial(_publish, gateway)
    return [route("POST", r"/{kind:(?i:topic|queue)}/{rest:[\s\S]*}", publish)]


async def _publish(gateway: Gateway, request: web.Request) -> web.Response:
    login, destination = login_of(request), path_after(request, 1)
    to_queue = request.match_info["kind"].lower() == "queue"
    topic = topics.encode_topic(topics.queue_topic(destination) if to_queue else destination)
    _check_headers(request)
    is_persistent, is_mandatory = _mode_of(request), _flag(request, "mandatory")
    if is_mandatory and not is_persistent:
        raise invalid("setting", "A direct message gets no answer, so it cannot be mandatory.")
    content_type = request.headers.get("Content-Type")
    header = envelope.encode_header(
        envelope.Header(content_type=content_type, source_protocol="rest")
    )
    limit = gateway.body_bytes_max
    body = await read_body(request, limit, lambda size: body_too_large(size, limit))
    packed = envelope.pack(topic, header, body)
    if not is_persistent:
        await _publish_direct(gateway, login, packed)
        return json_response({"id": None, "queues": 0, "sites": 0})
    if (node := gateway.core.roster.full_disk) is not None:
        raise MeshMQError(disk_full(node))  # With no number to remember, this needs no log.
    await waiting.room_in_log(gateway)
    answer: list[Outcome] | Problem = await waiting.callback(
        lambda done: gateway.publish(login, [packed], done, mandatory=is_mandatory)
    )
    if isinstance(answer, Problem):
        raise MeshMQError(answer)
    (outcome,) = answer
    if outcome.problem is not None:
        raise MeshMQError(outcome.problem)
    message_id = envelope.message_id(outcome.incarnation, outcome.index, outcome.ordinal)
    return json_response({"id": message_id, "queues": outcome.queues, "sites": outcome.sites})


async def _publish_direct(gateway: Gateway, login: Login, packed: bytes) -> None:
    core = gateway.core
    if login.tenant not in core.state.tenants or (gateway.is_full and core.has_quorum):
        await waiting.room_in_log(gateway)
    problem: Problem | None = await waiting.callback(partial(gateway.check_tenant, login))
    problem = problem or core.state.tenants[login.tenant].routes[envelope.topic_of(packed)].problem
    if problem is not None:
        raise MeshMQError(problem)
    gateway.publish_direct(login, [packed])


def _check_headers(request: web.Request) -> None:
    """Ignoring one of these would let a publisher rely on something that does not happen."""
    for name in request.headers:
        is_promise = name.lower().startswith(("solace-", "idempotency-key"))
        if is_promise and name.lower() != "solace-delivery-mode":
            message = f"The header {quoted(name)} is not supported. The message was stored nowhere."
            raise MeshMQError(Problem("unsupported-header", message, "Leave it out."))


def _mode_of(request: web.Request) -> bool:
    mode = request.headers.get("Solace-Delivery-Mode", "persistent").strip().lower()
    if mode not in _PERSISTENT_BY_MODE:
        message = f"{quoted(mode)} is not a Solace-Delivery-Mode."
        raise invalid("setting", message, "Use persistent or direct.")
    return _PERSISTENT_BY_MODE[mode]


def _flag(request: web.Request, name: str) -> bool:
    value = request.query.get(name, "false").lower()
    if value not in ("true", "false"):
        raise invalid(
            "setting", f"{quoted(value)} is not a value for {name}.", "Use true or false."
        )
    return value == "true"

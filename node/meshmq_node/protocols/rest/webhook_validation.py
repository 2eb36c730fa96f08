"""Answers the validation handshake of the CloudEvents webhook specification."""

import re

from aiohttp import web

from meshmq.errors import MeshMQError, invalid, quoted
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.protocols.rest.destinations import topic_of
from meshmq_node.statemachine.access.rights import may_not_publish
from meshmq_node.transport.http.web import LOGIN

_SENDER = re.compile(r"[!-~]{1,255}")


async def validate(gateway: Gateway, request: web.Request) -> web.Response:
    """Consent to deliveries in the response itself, so the sender's callback is never called."""
    topic, rate = topic_of(request), "*"
    # Senders may leave their credentials out of the handshake. Each delivery still needs them.
    if (login := request.get(LOGIN)) is not None:
        if not gateway.access.rights(login).may_publish(topic):
            raise MeshMQError(gateway.access.refuse(login, may_not_publish(topic)))
        settings = gateway.queries.tenant_settings(login.tenant)
        if settings is not None and (per_second := settings.max_publish_rate) is not None:
            rate = str(per_second * 60)
    headers = {"Allow": "OPTIONS, POST"}
    if (sender := request.headers.get("WebHook-Request-Origin")) is not None:
        if not _SENDER.fullmatch(sender):
            message = f"WebHook-Request-Origin must be a DNS name, not {quoted(sender)}."
            raise invalid("header", message)
        headers |= {"WebHook-Allowed-Origin": sender, "WebHook-Allowed-Rate": rate}
    return web.Response(headers=headers)

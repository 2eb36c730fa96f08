"""Presents a message as an HTTP response, or as a JSON document."""

import contextlib
import time

from aiohttp import web

from meshmq import envelope
from meshmq.envelope import Stamp
from meshmq_node.delivery.scanning import message_json
from meshmq_node.delivery.scanning.browsing import Seen
from meshmq_node.protocols.rest.waits import Wait
from meshmq_node.statemachine.effects import DeliveryHistory
from meshmq_node.transport.http import message_headers

_NO_HISTORY = DeliveryHistory()
# The publisher chose the content type, and a browser must not run it as one of this node's pages.
_SAFEGUARDS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "sandbox",
    "X-Content-Type-Options": "nosniff",
}


def response_for(stamp: Stamp, packed: bytes) -> tuple[web.StreamResponse, bytes]:
    """Return the response, not yet begun, and its body."""
    topic, header = envelope.topic_of(packed).decode(), envelope.header_of(packed)
    lines = message_headers.write(topic, header, stamp, time.time_ns() // 1_000_000)
    body = packed[envelope.body_start(packed) :]
    return web.StreamResponse(headers=[*lines, *_SAFEGUARDS.items()]), body


def document_for(
    stamp: Stamp, packed: bytes, history: DeliveryHistory = _NO_HISTORY
) -> dict[str, object]:
    """Return a message as the management API shows it, without the fields about its queue."""
    document = message_json.message(Seen(0, stamp, packed, None, history, 0), None)
    del document["state"], document["truncated"]
    if history.dead_letter is not None:
        del document["dead_letter"]["time"]
    return document


async def send(wait: Wait, response: web.StreamResponse, body: bytes) -> bool:
    """Send a response, and return whether the client's socket took all of it."""
    response.content_length = len(body)
    with contextlib.suppress(ConnectionError):
        await wait.send(response, body)
        return True
    return False

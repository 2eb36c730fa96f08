"""Builds one HTTP request from a rule's events, and decides how many of them it can hold."""

from hashlib import blake2b
from math import inf

from meshmq_node.rules.cloud_events import BATCH_TYPE
from meshmq_node.rules.pipeline import RenderedEvent
from meshmq_node.rules.requests import REQUEST_HEAD_BYTES_MAX, Request
from meshmq_node.transport.http import header_values, message_headers

BUNDLE_BYTES_MAX = 1_000_000  # Many servers accept no more. A larger event is sent by itself.

# How long a 413 or a 431 limits later bundles. The limit expires because the server may have been
# reconfigured.
_LEARNED_LIMIT_S = 300.0
_ID_BYTES_WITHOUT_ROOM = 3000


def request_for(method: str, events: list[RenderedEvent], now_ms: int) -> Request:
    first, lines = events[0], []
    if all(event.topic == first.topic for event in events):
        lines.append(("MeshMQ-Topic", header_values.write_text(first.topic)))
    if first.own_headers is not None:
        lines += message_headers.write(first.topic, *first.own_headers, now_ms)
        return Request(method, first.url, (*lines, *first.headers), first.body, first.id)
    ids = ",".join(event.id for event in events)
    bundle_id = blake2b(ids.encode(), digest_size=16).hexdigest()
    content_type = BATCH_TYPE if first.cloud_version else "application/json"
    lines += ("Content-Type", content_type), ("MeshMQ-ID", bundle_id), ("MeshMQ-IDs", ids)
    body = b"[%b]" % b",".join(event.body for event in events)
    return Request(method, first.url, (*lines, *first.headers), body, bundle_id)


class Bundler:
    """Keeps bundles within common servers' limits, and within this receiver's observed limits."""

    def __init__(self, method: str) -> None:
        # What the connection pool last reported that it adds to a request's head.
        self.added_head_bytes = 0
        self._method = method
        self._count_max = self._body_bytes_max = inf
        self._limits_expire_at = inf

    def take(self, events: list[RenderedEvent], now: float, now_ms: int) -> tuple[int, Request]:
        """Return how many of the first events fit in one request (at least 1), and the request."""
        first = events[0]
        alone = request_for(self._method, [first], now_ms)
        if len(events) == 1 or first.own_headers is not None:
            return 1, alone
        if now >= self._limits_expire_at:
            self._count_max = self._body_bytes_max = self._limits_expire_at = inf
        room = REQUEST_HEAD_BYTES_MAX - self.added_head_bytes - alone.head_bytes
        # If the login or the URL alone is past the usual limit, the server must have a higher one.
        count = self._count(events, room if room >= 0 else _ID_BYTES_WITHOUT_ROOM)
        request = request_for(self._method, events[:count], now_ms)
        return count, request._replace(must_fit=room >= 0 and count > 1)

    def _count(self, events: list[RenderedEvent], id_bytes: int) -> int:
        first, body_bytes = events[0], len(events[0].body) + 2
        for count, event in enumerate(events[1:], 1):
            id_bytes -= len(event.id) + 1
            body_bytes += len(event.body) + 1
            is_compatible = event.cloud_version == first.cloud_version and event.own_headers is None
            is_full = id_bytes < 0 or body_bytes > self._body_bytes_max or count >= self._count_max
            if is_full or not is_compatible:
                return count
        return len(events)

    def record_refusal(self, status: int, events: list[RenderedEvent], now: float) -> None:
        """After a 413 or a 431, limit later bundles to half the size or count of this one."""
        if status == 413:
            self._body_bytes_max = sum(len(event.body) + 1 for event in events) // 2 + 1
        elif status == 431:
            self._count_max = (len(events) + 1) // 2
        else:
            return
        self._limits_expire_at = now + _LEARNED_LIMIT_S

"""Makes one request of a rule's events, and decides how many of them it can hold."""

from hashlib import blake2b
from math import inf

from meshmq_node.rules.cloud_events import BATCH_TYPE
from meshmq_node.rules.pipeline import RenderedEvent
from meshmq_node.rules.requests import HEAD_BYTES_MAX, Request
from meshmq_node.transport.http import header_values, message_headers

BUNDLE_BYTES_MAX = 1_000_000  # Many servers take no more. A larger event goes by itself.

_LESSON_S = 300.0  # How long a refusal limits later bundles. The server may have been put right.
_ID_BYTES_WITHOUT_ROOM = 3000


def request_for(method: str, letters: list[RenderedEvent], now_ms: int) -> Request:
    first, lines = letters[0], []
    if all(letter.topic == first.topic for letter in letters):
        lines.append(("MeshMQ-Topic", header_values.write_text(first.topic)))
    if first.own_headers is not None:
        lines += message_headers.write(first.topic, *first.own_headers, now_ms)
        return Request(method, first.url, (*lines, *first.headers), first.body, first.id)
    ids = ",".join(letter.id for letter in letters)
    own_id = blake2b(ids.encode(), digest_size=16).hexdigest()
    content_type = BATCH_TYPE if first.cloud_version else "application/json"
    lines += ("Content-Type", content_type), ("MeshMQ-ID", own_id), ("MeshMQ-IDs", ids)
    body = b"[%b]" % b",".join(letter.body for letter in letters)
    return Request(method, first.url, (*lines, *first.headers), body, own_id)


class Bundler:
    """Keeps bundles within what common servers take, and what this one has been seen to."""

    def __init__(self, method: str) -> None:
        self.added_head_bytes = 0  # What the line has said that it adds to a request's head.
        self._method = method
        self._count_max = self._body_bytes_max = inf
        self._forgets_at = inf

    def take(self, letters: list[RenderedEvent], now: float, now_ms: int) -> tuple[int, Request]:
        """A request for as many as fit, from the first on, and their count, which is never 0."""
        first = letters[0]
        alone = request_for(self._method, [first], now_ms)
        if len(letters) == 1 or first.own_headers is not None:
            return 1, alone
        if now >= self._forgets_at:
            self._count_max = self._body_bytes_max = self._forgets_at = inf
        room = HEAD_BYTES_MAX - self.added_head_bytes - alone.head_bytes
        # If the login or the URL alone is past the usual limit, the server must have a higher one.
        count = self._count(letters, room if room >= 0 else _ID_BYTES_WITHOUT_ROOM)
        request = request_for(self._method, letters[:count], now_ms)
        return count, request._replace(must_fit=room >= 0 and count > 1)

    def _count(self, letters: list[RenderedEvent], id_bytes: int) -> int:
        first, body_bytes = letters[0], len(letters[0].body) + 2
        for count, letter in enumerate(letters[1:], 1):
            id_bytes -= len(letter.id) + 1
            body_bytes += len(letter.body) + 1
            is_alike = letter.cloud_version == first.cloud_version and letter.own_headers is None
            is_full = id_bytes < 0 or body_bytes > self._body_bytes_max or count >= self._count_max
            if is_full or not is_alike:
                return count
        return len(letters)

    def record_refusal(self, status: int, letters: list[RenderedEvent], now: float) -> None:
        if status == 413:
            self._body_bytes_max = sum(len(letter.body) + 1 for letter in letters) // 2 + 1
        elif status == 431:
            self._count_max = (len(letters) + 1) // 2
        else:
            return
        self._forgets_at = now + _LESSON_S

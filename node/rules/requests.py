"""Requests to receivers as plain data: their signatures, and when to try one again."""

import base64
import hmac
from collections.abc import Callable
from datetime import UTC
from email.utils import parsedate_to_datetime
from math import inf
from typing import NamedTuple, Protocol

from node.broker.rules.parts import Receiver

RETRY_AFTER_S_MAX = 3600

_KEY_PREFIX = "whsec_"
_DOUBLINGS_MAX = 45


class Request(NamedTuple):
    method: str
    url: str
    headers: tuple[tuple[str, str], ...]  # Of two with one name, the later counts.
    body: bytes
    id: str


class Reply(NamedTuple):
    status: int = 0  # 0 if there was no answer.
    problem: str = ""  # Then why not. It never holds a secret.
    retry_after: str = ""
    body: bytes | None = b""  # None if it was too large.
    content_type: str | None = None


class Line(Protocol):
    """Connections to one receiver."""

    def send(self, request: Request, done: Callable[[Reply], None]) -> None:
        """`done` is called later, exactly once, unless the line is closed first."""

    def close(self) -> None: ...


Dial = Callable[[Receiver], Line]


def signing_key(secret: str) -> bytes:
    """Raises ValueError."""
    if secret.startswith(_KEY_PREFIX):
        return base64.b64decode(secret.removeprefix(_KEY_PREFIX), validate=True)
    return secret.encode()


def signature(secret: str, request: Request, time_s: int) -> dict[str, str]:
    """The headers of Standard Webhooks. The time is signed too, so that a copy soon goes stale."""
    signed = f"{request.id}.{time_s}.".encode() + request.body
    digest = base64.b64encode(hmac.digest(signing_key(secret), signed, "sha256")).decode()
    return {
        "webhook-id": request.id,
        "webhook-timestamp": str(time_s),
        "webhook-signature": f"v1,{digest}",
    }


def delay_s(receiver: Receiver, failures: int, retry_after: str, wall_ms: int) -> float:
    first_ms = receiver.retry_delay_ms
    most_ms = max(receiver.retry_delay_max_ms, first_ms)
    backed_off_s = min(first_ms << min(failures - 1, _DOUBLINGS_MAX), most_ms) / 1000
    return max(backed_off_s, min(_asked_s(retry_after.strip(), wall_ms), RETRY_AFTER_S_MAX))


def _asked_s(text: str, wall_ms: int) -> float:
    if text.isascii() and text.isdigit():
        return int(text) if len(text) < 20 else inf
    try:
        date = parsedate_to_datetime(text)
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp() - wall_ms / 1000
    except (ValueError, OverflowError, IndexError):
        return 0

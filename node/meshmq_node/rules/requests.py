"""Requests to receivers and their replies as plain data, with signatures and retry delays."""

import base64
import contextlib
import hmac
import re
from collections.abc import Callable
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import NamedTuple, Protocol

from meshmq_node.statemachine.rules.parts import Receiver

RETRY_AFTER_S_MAX = 3600
RECORD_BYTES_MAX = 4_000_000
# Common servers accept 8 KB for the request line and all headers together.
REQUEST_HEAD_BYTES_MAX = 8000

_KEY_PREFIX = "whsec_"
_DOUBLINGS_MAX = 45
_SECONDS = re.compile(r"[0-9]+(\.[0-9]+)?")


class Request(NamedTuple):
    method: str
    url: str
    headers: tuple[tuple[str, str], ...]  # If two have the same name, the later one wins.
    body: bytes
    id: str
    # If true, the request is sent only if its whole head is within REQUEST_HEAD_BYTES_MAX.
    must_fit: bool = False

    @property
    def head_bytes(self) -> int:
        """The size of the URL and headers, without the headers that the connection pool adds."""
        return len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)


class Reply(NamedTuple):
    status: int = 0  # 0 if there was no answer.
    problem: str = ""  # Why there was no answer. The text never holds a secret.
    retry_after: str = ""
    body: bytes | None = b""  # None if the body was too large.
    content_type: str | None = None
    # Set only if a `must_fit` request was too large, and so was not sent: the size of the
    # headers that the connection pool adds, such as the login and the signature.
    added_head_bytes: int = 0

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300


class ConnectionPool(Protocol):
    """The connections to one receiver. webhook_client.py implements this with aiohttp."""

    def send(self, request: Request, done: Callable[[Reply], None]) -> None:
        """`done` is called later, exactly once, unless the pool is closed first."""

    def close(self) -> None: ...


OpenPool = Callable[[Receiver], ConnectionPool]


def signing_keys(secret: str) -> list[bytes]:
    """Return the keys to sign with. Raises ValueError.

    The libraries of Standard Webhooks read a text secret as base64, with or without its prefix and
    its padding, and can also be given a key's raw bytes. A secret with no prefix may be meant
    either way, so a request is signed with both keys. A verifier accepts any one of the signatures.
    """
    if secret.startswith(_KEY_PREFIX):
        text = secret.removeprefix(_KEY_PREFIX).rstrip("=")
        keys = [base64.b64decode(text + "=" * (-len(text) % 4), validate=True)]
    else:
        keys = [secret.encode()]
        with contextlib.suppress(ValueError):
            keys.insert(0, base64.b64decode(secret + "=="))
    return [key for key in keys if key]


def signature(secret: str, request: Request, time_s: int) -> dict[str, str]:
    """Return the Standard Webhooks headers. The time is signed too, to limit replay attacks."""
    signed = f"{request.id}.{time_s}.".encode() + request.body
    digests = (hmac.digest(key, signed, "sha256") for key in signing_keys(secret))
    return {
        "webhook-id": request.id,
        "webhook-timestamp": str(time_s),
        "webhook-signature": " ".join(f"v1,{base64.b64encode(each).decode()}" for each in digests),
    }


def delay_s(receiver: Receiver, failures: int, retry_after: str, wall_ms: int) -> float:
    """Return the wait before a retry: exponential back-off, or Retry-After if that is longer."""
    first_ms = receiver.retry_delay_ms
    most_ms = max(receiver.retry_delay_max_ms, first_ms)
    backed_off_s = min(first_ms << min(failures - 1, _DOUBLINGS_MAX), most_ms) / 1000
    return max(backed_off_s, retry_after_s(retry_after, wall_ms))


def retry_after_s(header: str, wall_ms: int) -> float:
    """Return the wait that a Retry-After header gives, as seconds or a date, up to the limit."""
    if _SECONDS.fullmatch(text := header.strip()):
        return min(float(text), RETRY_AFTER_S_MAX)
    try:
        date = parsedate_to_datetime(text)
        asked_s = date.replace(tzinfo=date.tzinfo or UTC).timestamp() - wall_ms / 1000
    except (ValueError, OverflowError, IndexError):
        return 0
    return min(max(asked_s, 0), RETRY_AFTER_S_MAX)

"""A stored message as a JSON document, which the API and messaging over HTTP both answer with."""

import re
from base64 import b64encode
from typing import Any

from meshmq import envelope
from meshmq.properties import shown_value
from meshmq.units import format_time
from meshmq_node.delivery.scanning.browsing import Seen

_REF = re.compile(r"(.+)\.([0-9]{1,18})", re.DOTALL)


def ref(message_id: str | None, sequence: int) -> str:
    """Return a reference to one copy of a message, since a queue may hold several with one id."""
    return f"{message_id}.{sequence}"


def split_ref(text: str) -> tuple[str, int | None]:
    """Take an id or a ref, and return the id and any sequence."""
    found = _REF.fullmatch(text)
    return (found[1], int(found[2])) if found else (text, None)


def message(seen: Seen, body_bytes_max: int | None) -> dict[str, Any]:
    stamp, header, dead_letter = (
        seen.stamp,
        envelope.header_of(seen.envelope),
        seen.history.dead_letter,
    )
    body = seen.envelope[envelope.body_start(seen.envelope) :]
    due_ms, expiry_ms = (
        envelope.due_ms(header, stamp.time_ms),
        envelope.expiry_ms(header, stamp.time_ms),
    )
    message_id = envelope.message_id(stamp.incarnation, stamp.index, stamp.ordinal)
    return {
        "id": message_id,
        "ref": ref(message_id, seen.sequence),
        "topic": envelope.topic_of(seen.envelope).decode(),
        "properties": {name: shown_value(value) for name, value in header.properties},
        **_body(body, len(body) if body_bytes_max is None else body_bytes_max),
        "time": format_time(stamp.time_ms),
        "user": stamp.user,
        "client_id": stamp.client_id,
        "key": header.key,
        "priority": envelope.PRIORITY_DEFAULT if header.priority is None else header.priority,
        "reply_to": header.reply_to,
        "correlation_id": header.correlation_id,
        "content_type": header.content_type,
        "content_encoding": header.content_encoding,
        "application_id": header.application_id,
        "created_at": None if header.created_at_ms is None else format_time(header.created_at_ms),
        "deliver_at": format_time(due_ms) if due_ms else None,
        "expires_at": format_time(expiry_ms) if expiry_ms else None,
        "state": seen.stage,
        "redelivered": seen.history.redelivered,
        "failures": seen.history.failures,
        "dead_letter": dead_letter
        and {
            "reason": dead_letter.reason,
            "queue": dead_letter.queue or None,
            "time": format_time(seen.arrival_ms),
        },
    }


def _body(body: bytes, bytes_max: int) -> dict[str, Any]:
    shown = body[:bytes_max]
    try:
        body.decode()
        text, encoding = shown.decode(errors="ignore"), "utf-8"  # A cut may halve a character.
    except UnicodeError:
        text, encoding = b64encode(shown).decode(), "base64"
    return {
        "body": text,
        "body_encoding": encoding,
        "body_bytes": len(body),
        "truncated": len(shown) < len(body),
    }

"""A message as browsing a queue or the replay log shows it."""

from base64 import b64decode
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self

from meshmq.client.message import json_of, text_of
from meshmq.envelope import PropertyValue
from meshmq.wire import DeadLetter


@dataclass(frozen=True, slots=True)
class StoredMessage:
    """A browsed message. It has not been delivered, so there is nothing to acknowledge.

    Its fields mean the same as those of `Message`. `state` is "ready", "in-flight", "scheduled",
    "retrying" or "blocked", and None in the replay log. `body_bytes` is the size of the whole body,
    even if `body` was cut short. `ref` can be given in place of the id, and names this very copy
    where a queue holds several with one id.
    """

    id: str
    topic: str
    body: bytes = field(repr=False)
    body_bytes: int
    properties: dict[str, PropertyValue]
    key: str | None
    priority: int
    reply_to: str | None
    correlation_id: str | None
    content_type: str | None
    content_encoding: str | None
    application_id: str | None
    created_at: datetime | None
    user: str
    client_id: str
    time: datetime
    deliver_at: datetime | None
    expires_at: datetime | None
    state: str | None
    redelivered: bool
    failures: int
    dead_letter: DeadLetter | None
    ref: str = ""

    @property
    def truncated(self) -> bool:
        """Whether `body` is only the start of the message's body."""
        return len(self.body) < self.body_bytes

    @property
    def text(self) -> str:
        """The body, read as UTF-8. Raises InvalidInput, which is a ValueError."""
        return text_of(self.body, self.topic)

    def json(self) -> Any:
        """The body, read as JSON. Raises InvalidInput, which is a ValueError."""
        return json_of(self.body, self.topic)

    @classmethod
    def _from(cls, document: dict[str, Any]) -> Self:
        body, dead = document["body"], document.get("dead_letter")
        unchanged = "id topic body_bytes key priority reply_to correlation_id content_type"
        return cls(
            **{name: document[name] for name in unchanged.split()},
            body=b64decode(body) if document["body_encoding"] == "base64" else body.encode(),
            properties={name: _value(each) for name, each in document["properties"].items()},
            content_encoding=document["content_encoding"],
            application_id=document["application_id"],
            created_at=_time(document["created_at"]),
            user=document["user"],
            client_id=document["client_id"],
            time=datetime.fromisoformat(document["time"]),
            deliver_at=_time(document["deliver_at"]),
            expires_at=_time(document["expires_at"]),
            state=document.get("state"),
            redelivered=document.get("redelivered", False),
            failures=document.get("failures", 0),
            dead_letter=dead and DeadLetter(dead["reason"], dead["queue"] or ""),
            ref=document.get("ref", document["id"]),
        )


def _value(shown: PropertyValue | dict[str, str]) -> PropertyValue:
    return b64decode(shown["base64"]) if isinstance(shown, dict) else shown


def _time(shown: str | None) -> datetime | None:
    return None if shown is None else datetime.fromisoformat(shown)

"""A topic template fetched from the site, with which a publisher builds its own topics."""

import time
from functools import partial
from typing import Any

import msgspec

from meshmq import envelope, topics
from meshmq.envelope import Stamp


class TopicTemplate:
    """A template to pass to `publish` in place of a topic.

    Get one from `Client.topic_template`. Later changes at the site do not affect this copy.
    """

    def __init__(self, document: dict[str, Any], site: str, user: str, client_id: str) -> None:
        # Only a program that uses templates pays for loading JMESPath.
        from meshmq.templates.events import Event
        from meshmq.templates.expressions import Effort, compile_expression
        from meshmq.templates.levels import Context, Level, Template

        self.name: str = document["name"]
        self._effort = effort = Effort()
        context = Context(site, document["tenant"], partial(compile_expression, effort=effort))
        self._template = Template(msgspec.convert(document["levels"], list[Level]), context)
        self._event = Event
        self._sender = user, client_id

    def __repr__(self) -> str:
        return f"<TopicTemplate {self.name!r}>"

    def _render(self, header: bytes, body: bytes) -> bytes:
        """Raises InvalidInput."""
        self._effort.renew()
        stamp = Stamp("", 0, 0, time.time_ns() // 1_000_000, *self._sender)
        return self._template.render(self._event(stamp, 0, envelope.pack(b"", header, body)))


def encode_topic(topic: str | TopicTemplate, header: bytes, body: bytes) -> bytes:
    """Return a message's topic as it is sent. Raises InvalidInput."""
    if isinstance(topic, TopicTemplate):
        return topic._render(header, body)
    return topics.encode_topic(topic)

"""Browsing the messages in queues and in the replay log."""

from typing import Any
from urllib.parse import quote, urlencode

from tests.support.admin import call
from tests.support.load import take


def queue_subpath(queue: str, rest: str = "") -> str:
    return f"queues/{quote(queue, safe='')}{rest}"


async def browse(where, path: str, **query: object) -> list[Any]:
    """Return every message under a path, such as `replay-log` or `queues/orders`."""
    messages = []
    while True:
        page = await call(where, "GET", f"{path}/messages?{urlencode(query)}")
        messages += page["messages"]
        if page["next_cursor"] is None:
            return messages
        query["cursor"] = page["next_cursor"]


async def ids_in(where, path: str, **query: object) -> list[str]:
    return [message["id"] for message in await browse(where, path, **query)]


async def acknowledged(consumer, count: int) -> list[Any]:
    """Take and acknowledge messages one by one, so that there may be more than the credit."""
    messages = []
    for left in reversed(range(count)):
        messages += await take(consumer, 1)
        await messages[-1].ack(confirm=not left)
    return messages

"""Pages through the messages of a queue or of the replay log, and prints them."""

from base64 import b64decode
from collections import Counter
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlencode

import click

from meshmq.envelope import PRIORITY_DEFAULT
from meshmq_node.cli.common import quantities
from meshmq_node.cli.common.shared_options import stacked
from meshmq_node.tools import output
from meshmq_node.tools.api_client import Api, Document

_PAGE_MESSAGES_MAX = 1000
_PREVIEW_BYTES = 60


options = stacked(
    click.option(
        "--selector", metavar="SELECTOR", help="Only those that match, such as \"country = 'uk'\"."
    ),
    click.option(
        "--limit",
        type=quantities.COUNT,
        default="100",
        help="Stop after this many, or 'none'. [default: 100]",
    ),
    click.option(
        "--body-bytes",
        type=quantities.FINITE_SIZE,
        help=f"Show this much of each body. [default: {_PREVIEW_BYTES}, or all with --json]",
    ),
)


def browse(api: Api, path: str, flags: dict[str, Any], as_json: bool) -> None:
    """Print the messages under a path. The flags are those of `options`, and maybe `state`."""
    query = quantities.settings(flags)
    limit = query.pop("limit")
    if not as_json:
        query.setdefault("body_bytes", _PREVIEW_BYTES)
    is_first = True
    for page in _pages(api, path, query, limit):
        if as_json:
            for message in page:
                output.say_json(message)
        else:
            heading = [("ID", "TIME", "TOPIC", "DETAILS", "BODY")] if is_first else []
            copies = Counter(each["id"] for each in page)
            output.say_table([*heading, *(_row(each, copies[each["id"]]) for each in page)])
        is_first = False
    if is_first:
        output.note("There are no such messages.")


def _pages(api: Api, path: str, query: Document, limit: int | None) -> Iterator[list[Document]]:
    count = 0
    while limit is None or count < limit:
        query["limit"] = min(_PAGE_MESSAGES_MAX, limit - count if limit else _PAGE_MESSAGES_MAX)
        page = api.get(f"{path}/messages?{urlencode(query, errors='surrogateescape')}")
        if page["messages"]:
            count += len(page["messages"])
            yield page["messages"]
        if page["next_cursor"] is None:
            return
        query["cursor"] = page["next_cursor"]
    output.note(f"Stopped after {output.counted(count, 'message')}. For more, raise --limit.")


def _row(message: Document, copies: int) -> list[str]:
    name = message["ref"] if copies > 1 else message["id"]
    return [name, message["time"], message["topic"], _details(message), preview(message)]


def _details(message: Document) -> str:
    state, dead = message.get("state"), message.get("dead_letter")
    parts = [f"scheduled for {message['deliver_at']}" if state == "scheduled" else state]
    if dead:
        parts.append(f"{dead['reason']} in {dead['queue']}" if dead["queue"] else dead["reason"])
    if message.get("failures"):
        parts.append(output.counted(message["failures"], "failure"))
    if message["key"] is not None:
        parts.append(f"key {message['key']}")
    if message["priority"] not in (None, PRIORITY_DEFAULT):
        parts.append(f"priority {message['priority']}")
    return ", ".join(filter(None, parts)) or "-"


def body_of(message: Document) -> bytes:
    body: str = message["body"]
    return b64decode(body) if message["body_encoding"] == "base64" else body.encode()


def preview(message: Document) -> str:
    rest = f"... ({output.counted(message['body_bytes'], 'byte')})" if message["truncated"] else ""
    return body_of(message).decode(errors="backslashreplace") + rest

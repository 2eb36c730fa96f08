"""Pagination of lists of named objects.

A cursor holds a name and not an offset, so a change between two requests does not shift a page.
"""

import heapq
from base64 import b64decode, urlsafe_b64encode
from collections.abc import Callable, Iterable
from typing import NamedTuple

from meshmq.errors import invalid, quoted
from meshmq_node.admin.services.management import Document

# This prefix tells a real cursor from any other text that is valid base64.
_CURSOR_PREFIX = "after:"
PAGE_SIZE_MAX = 1000


class Page(NamedTuple):
    limit: int | None = None  # None asks for the whole list, with no `next_cursor`.
    after: str = ""
    search: str = ""

    def render(
        self, key: str, names: Iterable[str], describe: Callable[[str], Document]
    ) -> Document:
        """Return the response for this page, in order of name. Only its objects are described."""
        if self.search:
            names = (name for name in names if self.search in name.casefold())
        if self.limit is None:
            return {key: [describe(name) for name in sorted(names)]}
        found = heapq.nsmallest(self.limit + 1, (name for name in names if name > self.after))
        shown = found[: self.limit]
        cursor = (
            urlsafe_b64encode((_CURSOR_PREFIX + shown[-1]).encode()) if found != shown else None
        )
        return {
            key: [describe(name) for name in shown],
            "next_cursor": cursor and cursor.decode().rstrip("="),
        }


WHOLE_LIST = Page()


def decode_cursor(cursor: str) -> str:
    """Return the last name of the page that gave out this cursor. Raises InvalidInput."""
    try:
        text = b64decode(cursor + "=" * (-len(cursor) % 4), b"-_", validate=True).decode()
    except ValueError:
        text = ""
    if not text.startswith(_CURSOR_PREFIX):
        message = f"{quoted(cursor)} is not a value for cursor."
        raise invalid("setting", message, "Use a page's next_cursor.")
    return text.removeprefix(_CURSOR_PREFIX)

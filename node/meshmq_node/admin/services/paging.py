"""Pages of a list of named things. A cursor is a name, so changes meanwhile shift nothing."""

import heapq
from base64 import b64decode, urlsafe_b64encode
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Self

from meshmq.errors import invalid, quoted
from meshmq_node.admin.api.parameters import Parameter
from meshmq_node.admin.services.views import Document

LIMIT_DEFAULT = 100
LIMIT = Parameter("limit", "The most on a page.", int, least=1, most=1000)
CURSOR = Parameter("cursor", "The next_cursor of the page before.")
PARAMETERS = LIMIT, CURSOR
SEARCH = Parameter("search", "Only names that hold this text, in any letter case.")
SEARCHING = LIMIT, CURSOR, SEARCH

_MARK = "after:"  # So that text which was never a cursor is not taken for one.


class Page(NamedTuple):
    limit: int | None = None  # None is the whole list, with no next_cursor.
    after: str = ""
    search: str = ""

    @classmethod
    def searching(cls, query: Mapping[str, str]) -> Self:
        """Raises InvalidInput."""
        return cls.of(query)._replace(search=(SEARCH.text(query) or "").casefold())

    @classmethod
    def of(cls, query: Mapping[str, str]) -> Self:
        """Raises InvalidInput."""
        limit = LIMIT.number(query)
        if (cursor := CURSOR.text(query)) is None:
            return cls(limit)
        try:
            text = b64decode(cursor + "=" * (-len(cursor) % 4), b"-_", validate=True).decode()
        except ValueError:
            text = ""
        if not text.startswith(_MARK):
            message = f"{quoted(cursor)} is not a value for cursor."
            raise invalid("setting", message, "Use a page's next_cursor.")
        return cls(limit or LIMIT_DEFAULT, text.removeprefix(_MARK))

    def cut(self, key: str, names: Iterable[str], describe: Callable[[str], Document]) -> Document:
        """The answer, in order of name. Only what is on the page is described."""
        if self.search:
            names = (name for name in names if self.search in name.casefold())
        if self.limit is None:
            return {key: [describe(name) for name in sorted(names)]}
        found = heapq.nsmallest(self.limit + 1, (name for name in names if name > self.after))
        shown = found[: self.limit]
        cursor = urlsafe_b64encode((_MARK + shown[-1]).encode()) if found != shown else None
        return {
            key: [describe(name) for name in shown],
            "next_cursor": cursor and cursor.decode().rstrip("="),
        }


WHOLE = Page()

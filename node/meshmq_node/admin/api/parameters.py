"""Query parameters. Each is declared once, both for parsing and for the OpenAPI document."""

from collections.abc import Mapping
from typing import NamedTuple

from meshmq.errors import InvalidInput, invalid, quoted
from meshmq_node.admin.services.paging import PAGE_SIZE_MAX, Page, decode_cursor


class Parameter(NamedTuple):
    """One query parameter. An empty text or number counts as absent. Methods raise InvalidInput."""

    name: str
    summary: str
    kind: type = str  # Or `bool`, or `int`.
    choices: tuple[str, ...] = ()
    minimum: int = 0
    maximum: int = 2**62

    def text(self, query: Mapping[str, str]) -> str | None:
        text = query.get(self.name)
        if text and self.choices and text not in self.choices:
            raise self._refusal(text, f"Use one of {', '.join(self.choices)}.")
        return text or None

    def flag(self, query: Mapping[str, str]) -> bool:
        # A bare `?dry_run` is refused, because reading it as false would make the change.
        if (text := query.get(self.name, "false")).lower() not in ("true", "false"):
            raise self._refusal(text, f"Write {self.name}=true or {self.name}=false.")
        return text.lower() == "true"

    def number(self, query: Mapping[str, str]) -> int | None:
        if not (text := query.get(self.name)):
            return None
        is_number = text.isascii() and text.isdigit() and len(text) < 20
        if not (is_number and self.minimum <= int(text) <= self.maximum):
            is_cursor = self.name == "cursor"
            span = f"Use {self.minimum} to {self.maximum:,}."
            raise self._refusal(text, "Use a page's next_cursor." if is_cursor else span)
        return int(text)

    def _refusal(self, text: str, remedy: str) -> InvalidInput:
        return invalid("setting", f"{quoted(text)} is not a value for {self.name}.", remedy)


DRY_RUN = Parameter("dry_run", "Only say what would change.", bool)
DISCARD = Parameter("discard", "The most messages that may be destroyed. By default, none.", int)
DISCARD_LIMIT = DISCARD._replace(summary="Refuse it if it would destroy more messages than this.")
CONFIRM = Parameter("confirm", "Agree to a wider export list, or one for an unknown site.", bool)
BASIS = Parameter("basis", "A dry run's `basis`. With it, `confirm` lapses if the policy changes.")

LIMIT_DEFAULT = 100
LIMIT = Parameter("limit", "The most on a page.", int, minimum=1, maximum=PAGE_SIZE_MAX)
CURSOR = Parameter("cursor", "The next_cursor of the page before.")
_SEARCH = Parameter("search", "Only names that hold this text, in any letter case.")
PAGING = LIMIT, CURSOR
SEARCHING = LIMIT, CURSOR, _SEARCH


def page_of(query: Mapping[str, str]) -> Page:
    """Return the page that the `PAGING` parameters ask for. Raises InvalidInput."""
    limit = LIMIT.number(query)
    if (cursor := CURSOR.text(query)) is None:
        return Page(limit)
    return Page(limit or LIMIT_DEFAULT, decode_cursor(cursor))


def search_page_of(query: Mapping[str, str]) -> Page:
    """Return the page that the `SEARCHING` parameters ask for. Raises InvalidInput."""
    return page_of(query)._replace(search=(_SEARCH.text(query) or "").casefold())

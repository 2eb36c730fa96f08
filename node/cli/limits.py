"""Options that take a limit, or a word for having none."""

from typing import Any

import click

from meshmq.errors import quoted
from node.cli import values

UNLIMITED = "none"


class _Limit(click.ParamType[int | str]):
    def __init__(self, name: str, remedy: str) -> None:
        self.name = name
        self._remedy = remedy

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> int | str:
        text = str(value).strip().lower()
        try:
            if text == UNLIMITED:
                return text
            return values.size(text if self.name == "size" else str(int(text)))
        except ValueError:
            self.fail(f"{quoted(text)} is not {self._remedy}, or '{UNLIMITED}'.", param, ctx)


SIZE = _Limit("size", "a size such as 500MB")
COUNT = _Limit("n", "a whole number above 0")


def settings(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the flags that were given, as the API takes them."""
    given = {key: value for key, value in flags.items() if value is not None}
    return {key: None if value == UNLIMITED else value for key, value in given.items()}


def shown(limit: int | None) -> str:
    return UNLIMITED if limit is None else f"{limit:,}"

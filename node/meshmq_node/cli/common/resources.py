"""Builds the create, update, list, show and delete commands of users, tenants, rules and so on."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple
from urllib.parse import urlencode

import click

from meshmq.errors import MeshMQError, Problem, quoted
from meshmq_node.cli.common import prompts
from meshmq_node.tools import output, target
from meshmq_node.tools.api_client import Api, Document, path_of

_PAGE_MAX = 1000


class Resource(NamedTuple):
    """A kind of named object in the API, such as users."""

    noun: str
    example: str  # A name for the examples in `--help`.
    columns: Sequence[str]  # The keys that `list` prints.
    # Rewords the values of an object that would be hard to read in a table.
    readable: Callable[[Document], Document] = dict

    def path(self, name: str) -> str:
        if not name:
            raise click.UsageError(f"The {self.noun}'s name is empty.")
        return path_of(f"{self.noun}s", name)

    def label(self, name: str) -> str:
        return f"{self.noun} {quoted(name)}"

    def create(self, name: str, settings: Document, api: Api, as_json: bool) -> None:
        """Look for the object first, because a PUT would replace one that exists."""
        if api.find(self.path(name), f"{self.noun}-not-found") is None:
            document = api.request("PUT", self.path(name), settings)
            output.say_change(document, f"Created {self.label(name)}.", as_json)
            return
        message = f"The {self.label(name)} exists already. Nothing was changed."
        remedy = f"Change it with `meshmq {self.noun} update`."
        raise MeshMQError(Problem(f"{self.noun}-exists", message, remedy))

    def update(self, name: str, settings: Document, api: Api, as_json: bool) -> None:
        if not settings:
            raise click.UsageError("Give a setting to change.")
        document = api.request("PATCH", self.path(name), settings)
        output.say_change(document, f"Updated {self.label(name)}.", as_json)

    def commands(self) -> list[click.Command]:
        """Return the `list` and `show` commands."""

        def list_all(url: str, as_json: bool) -> None:
            key = f"{self.noun}s"
            document = Api(url).get(f"/api/v1/{key}")
            print_list(document, key.replace("-", "_"), self.columns, as_json, self.readable)
            if silent := document.get("unanswered_nodes"):
                output.note(f"Warning: no answer from {', '.join(silent)}, so some may be missing.")

        def show(name: str, url: str, as_json: bool) -> None:
            document = Api(url).get(self.path(name))
            if as_json:
                output.say_json(document)
            else:
                shown = self.readable(document)
                output.say_table([(key, _cell(value)) for key, value in shown.items()])

        return [
            self._command("list", f"List the {self.noun}s.", list_all, ""),
            self._command(
                "show", f"Show one {self.noun}.", click.argument("name")(show), self.example
            ),
        ]

    def deletion(self) -> click.Command:
        @click.argument("name")
        @prompts.yes_option
        def delete(name: str, yes: bool, url: str, as_json: bool) -> None:
            api, path = Api(url), self.path(name)
            # Only a user can be deleted while in use, so only then is there anything to warn of.
            others = prompts.dependents_of(api, path).rstrip() if self.noun == "user" else ""
            is_asked = not yes and os.isatty(0)  # No message is lost, so a script may go on.
            if others and is_asked:
                prompts.confirm(others.removesuffix("."), f"Delete {self.label(name)}?")
            document = api.request("DELETE", path)
            if others and not is_asked:
                output.note(others)
            output.say_change(document, f"Deleted {self.label(name)}.", as_json)

        return self._command("delete", f"Delete one {self.noun}.", delete, self.example)

    def _command(self, verb: str, text: str, run: Callable[..., None], name: str) -> click.Command:
        epilog = output.examples(f"meshmq {self.noun} {verb} {name}".rstrip())
        with_options = target.http_url_option(output.json_option(run))
        return click.command(verb, help=text, epilog=epilog)(with_options)


def paged(api: Api, key: str) -> Iterator[Document]:
    query: Document = {"limit": _PAGE_MAX, "cursor": ""}
    while query["cursor"] is not None:
        page = api.get(f"/api/v1/{key}?{urlencode(query)}")
        yield from page[key]
        query["cursor"] = page["next_cursor"]


def print_list(
    document: Document,
    key: str,
    columns: Sequence[str],
    as_json: bool,
    readable: Callable[[Document], Document] = dict,
) -> None:
    if as_json:
        output.say_json(document)
    elif listed := [readable(each) for each in document[key]]:
        rows = [[_cell(each[column]) for column in columns] for each in listed]
        output.say_table([[column.upper().replace("_", " ") for column in columns], *rows])
    else:
        output.say("There are none.")


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, list):
        return " ".join(map(str, value)) or "-"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else str(value or "-")

"""The options that set up rules and their parts, and how they become settings."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from meshmq.errors import quoted
from meshmq_node.cli.common import quantities
from meshmq_node.cli.common.shared_options import Decorator, local_option, stacked
from meshmq_node.statemachine.rules.parts import DEAD_LETTER_STATUSES
from meshmq_node.tools import output, target
from meshmq_node.tools.api_client import Document

_AUTHORITIES_BYTES_MAX = 64 * 2**10
_SECRET_BY_LOGIN = {"basic": "password", "bearer": "token", "oauth": "client_secret"}


def _list(
    flag: str, name: str, metavar: str, text: str, read: Callable[[str], str] = str
) -> Decorator:
    text += " It may repeat, and replaces the list."
    return click.option(flag, name, metavar=metavar, type=read, multiple=True, help=text)


def _text(flag: str, metavar: str, text: str) -> Decorator:
    return click.option(flag, metavar=metavar, help=text)


def _duration(flag: str, text: str) -> Decorator:
    name = f"{flag[2:].replace('-', '_')}_ms"
    return click.option(flag, name, type=quantities.FINITE_DURATION, help=text)


_HEADERS = (
    _list("--header", "headers", "NAME=VALUE", "A header, which may have ${...} in it."),
    _list("--secret-header", "secret_headers", "NAME=FILE", "A header whose value is in a file."),
)
TEMPLATE = (
    _list(
        "--level",
        "levels",
        "LEVEL",
        "TEXT, system:FIELD, level:NUMBER, property:NAME, value:JMESPATH, or JSON such as "
        '\'{"value": "a", "default": "none"}\'.',
    ),
)
EVENT = (
    click.option(
        "--topic",
        metavar="PATTERN",
        type=str.strip,
        help="Where it is published. It may have wildcards.",
    ),
    _list("--term", "terms", "WORDS", "More words to find it by."),
    _text("--example", "TEXT", "A body such as it has."),
)
RECEIVER = (
    _text("--to", "URL", "Where to post. Its path and query may have ${...} in them."),
    click.option("--method", type=click.Choice(["POST", "PUT"]), help="[default: POST]"),
    *_HEADERS,
    click.option(
        "--auth",
        type=click.Choice([*_SECRET_BY_LOGIN, "none"]),
        help="How to log in. Give the login's other options with it.",
    ),
    _text("--secret-file", "FILE", "Holds the password, the token or the client secret."),
    _text("--username", "NAME", "For basic."),
    _text("--token-url", "URL", "For oauth."),
    _text("--client-id", "ID", "For oauth."),
    _text("--scope", "SCOPES", "For oauth."),
    _text("--signing-secret-file", "FILE", "Sign bodies with the secret in this file."),
    _text("--ca-file", "FILE", "Trust only the authorities in this PEM file."),
    click.option(
        "--allow-private/--no-allow-private",
        default=None,
        help="Whether it may be at a private address. Only the operator can set it.",
    ),
    _duration("--timeout", "For one request. [default: 30s]"),
    _duration("--retry-delay", "The first wait, which then doubles. [default: 500ms]"),
    _duration("--retry-delay-max", "The longest such wait. [default: 1m]"),
    click.option("--max-attempts", type=quantities.COUNT, help="Then dead-letter. [default: none]"),
    _list(
        "--dead-letter-status",
        "dead_letter_statuses",
        "STATUS",
        "Do not retry after it. '' retries all. "
        f"[default: {' '.join(map(str, DEAD_LETTER_STATUSES))}]",
    ),
)
POSTING = (
    _text("--path", "PATH", "It is added to the receiver's URL, and may have ${...} in it."),
    *_HEADERS,
    click.option("--bundle-size", type=int, metavar="N", help="Post JSON arrays of up to N."),
    _duration("--bundle-wait", "The longest wait for a bundle to fill. [default: 1s]"),
)
RULE = (
    _list("--subscribe", "subscriptions", "PATTERN", "The events that it takes.", str.strip),
    _text("--queue", "NAME", "Take this queue's messages instead."),
    _text("--event-filter", "SELECTOR", "Over headers and properties."),
    _text("--lookup", "RECEIVER", "First fetch the full record from this receiver."),
    _text("--lookup-path", "PATH", "The lookup's path, such as \"/Partners('${value:id}')\"."),
    _text("--lookup-select", "JMESPATH", "The part of the lookup's answer to take."),
    _text("--payload-filter", "JMESPATH", "Over the body, or the record."),
    click.option(
        "--output", type=click.Choice(["id", "metadata", "payload"]), help="What to send."
    ),
    _text("--keys", "JMESPATH", "For the outputs id and metadata."),
    _text("--before", "JMESPATH", "For the output metadata."),
    _text("--after", "JMESPATH", "For the output metadata."),
    _list("--field", "fields", "PATH", "Send only this part of the payload."),
    _text("--topic-template", "NAME", "What makes the topic."),
    _text("--receiver", "NAME", "Post to this. With none, the rule republishes."),
    *POSTING,
    click.option(
        "--enable/--disable",
        "enabled",
        default=None,
        help="Whether the rule runs. While it is disabled, its messages wait.",
    ),
    _text("--owner", "USER", "Whose rights it has. [default: yours]"),
)
_SHARED = (
    _text("--description", "TEXT", "For people, and for the catalogue's search."),
    local_option,
    target.http_url_option,
    output.json_option,
)


def with_options(options: tuple[Decorator, ...]) -> Decorator:
    return stacked(*options, *_SHARED)


def settings(flags: dict[str, Any]) -> Document:
    """Return the settings that were given, as the API takes them. '' removes a setting."""
    given: Document = {
        key: [*filter(None, value)] if isinstance(value, tuple) else value
        for key, value in flags.items()
        if value not in (None, ())
    }
    _gather(given, "auth", _login, "secret_file", "username", "token_url", "client_id", "scope")
    _gather(given, "lookup", _lookup, "lookup_path", "lookup_select")
    for flag, (key, read) in _READERS.items():
        if flag in given:
            given[key] = read(given.pop(flag))
    kept = "description", "path", "url"
    return {key: None if value == "" and key not in kept else value for key, value in given.items()}


def _gather(given: Document, key: str, make: Callable[..., object], *parts: str) -> None:
    found = {part: given.pop(part) for part in parts if part in given}
    if key in given:
        given[key] = make(given[key], **found)
    elif found:
        raise click.UsageError(f"Give --{key} with --{next(iter(found)).replace('_', '-')}.")


def _login(kind: str, secret_file: str | None = None, **rest: str) -> Document | None:
    """No flag takes a secret itself, which other users of the machine could then read."""
    if kind == "none":
        return None
    if secret_file is None:
        raise click.UsageError("Give --secret-file with --auth.")
    secret = target.secret_in(secret_file, "--secret-file")
    return {"type": kind, _SECRET_BY_LOGIN[kind]: secret, **rest}


def _lookup(receiver: str, lookup_path: str = "", lookup_select: str | None = None) -> object:
    return receiver and {"receiver": receiver, "path": lookup_path, "select": lookup_select}


def _level(text: str) -> object:
    source, _, rest = text.partition(":")
    try:
        if text.startswith("{"):
            return json.loads(text)
        if source == "level":
            return {source: int(rest)}
    except (ValueError, RecursionError):
        raise click.UsageError(f"{quoted(text)} is not a level.") from None
    return {source: rest} if source in ("text", "system", "property", "value") else {"text": text}


def _pairs(texts: list[str]) -> dict[str, str]:
    if not all("=" in text for text in texts):
        raise click.UsageError("Write a header as NAME=VALUE, and a secret one as NAME=FILE.")
    return dict(text.split("=", 1) for text in texts)


def _secret_headers(texts: list[str]) -> dict[str, str]:
    return {name: target.secret_in(path, "--secret-header") for name, path in _pairs(texts).items()}


def _authorities(path: str) -> str:
    if not path:
        return ""
    try:
        with Path(path).open("rb") as file:
            return file.read(_AUTHORITIES_BYTES_MAX + 1).decode("ascii", "ignore")
    except OSError as error:
        raise click.UsageError(f"--ca-file cannot be read: {error.strerror}.") from None


def _statuses(texts: list[str]) -> list[object]:
    return [int(text) if text.isdecimal() and len(text) == 3 else text for text in texts]


_READERS: dict[str, tuple[str, Callable[[Any], object]]] = {
    "to": ("url", str),
    "levels": ("levels", lambda texts: list(map(_level, texts))),
    "headers": ("headers", _pairs),
    "secret_headers": ("secret_headers", _secret_headers),
    "signing_secret_file": (
        "signing_secret",
        lambda path: path and target.secret_in(path, "--signing-secret-file"),
    ),
    "ca_file": ("ca", _authorities),
    "max_attempts": (
        "max_attempts",
        lambda count: None if count == quantities.UNLIMITED else count,
    ),
    "dead_letter_statuses": ("dead_letter_statuses", _statuses),
    "fields": ("fields", lambda paths: paths or None),
}

"""Hides the secrets of receivers and rules in responses and exports, and restores them on input."""

import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from meshmq_node.admin.services.management import Document
from meshmq_node.admin.services.request_bodies import BadSetting
from meshmq_node.rules.request_templates import split_url
from meshmq_node.statemachine.rules.parts import OAuth, Part, Receiver, Rule

HIDDEN = "(secret)"

_IN_AUTH = "password", "token", "client_secret"
_SENSITIVE = re.compile(r"auth|key|token|secret|pass|cookie|sig|credential|^code$", re.IGNORECASE)
_PLACEHOLDER = r"\$\$\{|\$\{[^}]*\}?"  # A `?` or `&` inside a placeholder starts no parameter.
_PARAMETER = re.compile(rf"{_PLACEHOLDER}|(?<=[?&])([^=?&{{]+)=((?:{_PLACEHOLDER}|[^&])+)")

# This takes a secret's dotted path and its text, and returns the replacement.
Change = Callable[[str, str], str]


def plain(part: Part) -> Document:
    document: Document = msgspec.json.decode(msgspec.json.encode(part))
    del document["kind"]
    return document


def hide(document: Document) -> Document:
    return _changed(document, lambda place, text: HIDDEN)


def restore(new: Part, old: Part | None) -> Part:
    """Put the stored secrets back where the new part has `HIDDEN`. Raises BadSetting.

    A secret is restored only for the host that it was given for, so an edit cannot send it
    elsewhere.
    """
    stored: dict[str, str] = {}
    if old is not None and hosts(old) == hosts(new):
        _changed(plain(old), stored.setdefault)

    def recall(place: str, text: str) -> str:
        if text == HIDDEN and place not in stored:
            fault = f"The secret in {place} is hidden, and none is stored for this host."
            raise BadSetting(place.partition(".")[0], fault, "Give the secret itself.")
        if HIDDEN in text and text not in (HIDDEN, stored.get(place)):
            fault = f"The secret in {place} has {HIDDEN} in it, which only stands for a stored one."
            remedy = f"Give the whole of the new secret, or {HIDDEN} alone to keep the old one."
            raise BadSetting(place.partition(".")[0], fault, remedy)
        return stored[place] if text == HIDDEN else text

    restored = _changed(plain(new), recall)
    for name, text in restored.get("headers", {}).items():
        if text == HIDDEN and text != getattr(old, "headers", {}).get(name):
            # The placeholder was moved to a header whose name does not mark it as a secret.
            recall(f"headers.{name}", text)
    return msgspec.convert(restored, type(new))


def hosts(part: Part) -> object:
    if isinstance(part, Receiver):
        token_url = part.auth.token_url if isinstance(part.auth, OAuth) else part.url
        return split_url(part.url)[0], split_url(token_url)[0]
    return part.receiver if isinstance(part, Rule) else None


def _changed(document: Document, change: Change, above: str = "") -> Document:
    def changed(key: str, value: Any) -> Any:
        place = above + key
        if not value:
            return value
        if key in ("auth", "lookup"):
            return _changed(value, change, f"{place}.")
        if key in ("signing_secret", *_IN_AUTH):
            return change(place, value)
        if key in ("url", "path", "token_url"):
            return _PARAMETER.sub(partial(in_query, place, Counter()), value)
        if key in ("headers", "secret_headers"):
            return {
                name: change(f"{place}.{name}", text)
                if key == "secret_headers" or _is_sensitive(name, text)
                else text
                for name, text in value.items()
            }
        return value

    def in_query(place: str, seen: Counter[str], found: re.Match[str]) -> str:
        name, text = found.groups()
        if name is None or not _is_sensitive(name, text):
            return found[0]
        seen[name] += 1
        repeat = f" (number {seen[name]})" if seen[name] > 1 else ""
        return f"{name}={change(f'{place}.{name}{repeat}', text)}"

    return {key: changed(key, value) for key, value in document.items()}


def _is_sensitive(name: str, text: str) -> bool:
    """A value that is just one placeholder comes from the event, so it is never a secret."""
    return bool(_SENSITIVE.search(name)) and not re.fullmatch(r"\$\{[^}]*\}", text)

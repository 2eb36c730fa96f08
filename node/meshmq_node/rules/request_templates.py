"""Templates for a request's URL and headers, with placeholders such as ${value:data.id}.

Each value is escaped for its place, so that an event cannot change the structure of a request.
"""

import re
from collections.abc import Mapping
from typing import get_args
from urllib.parse import quote

from yarl import URL

from meshmq.errors import invalid, quoted
from meshmq.templates.bodies import unusable
from meshmq.templates.events import Event
from meshmq.templates.levels import Context, Level, Read, SystemField, reader
from meshmq_node.rules.odata_literals import SLOT, Write, writers_in_path, writers_in_query
from meshmq_node.transport.http.header_values import write_text

CHARACTERS_MAX = 8000  # The longest URL or header value. Few servers accept more.

Headers = tuple[tuple[str, str], ...]

_PLACEHOLDER = re.compile(r"\$\$\{|\$\{([^}]*)(\}?)")
_URL = re.compile(r"(https?://[\w.:\[\]-]+)([/?].*|)", re.IGNORECASE | re.DOTALL)
_LONE_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")
_DOT_LEVEL = re.compile(r"/(\.|%2[Ee]){1,2}(/|\Z)")
_HEADER_NAME = re.compile(r"[0-9A-Za-z!#$%&'*+.^_`|~-]{1,200}")
_HEADER_VALUE = re.compile(r"[ -~]*")
_OWN_HEADERS = re.compile(
    r"host|content-length|transfer-encoding|connection|upgrade|expect|te|trailer"
    r"|meshmq-ids?|webhook-(id|timestamp|signature)",
    re.IGNORECASE,
)


class TextTemplate:
    def __init__(self, text: str, context: Context, write_fixed: Write, write_value: Write) -> None:
        """Raises InvalidInput, whose message quotes at most a placeholder, and never a secret."""
        self._parts: list[tuple[str, Read, str]] = []
        fixed, end = "", 0
        for found in _PLACEHOLDER.finditer(text):
            fixed, end = fixed + text[end : found.start()], found.end()
            if found[1] is None:
                fixed += "${"
                continue
            read = reader(_level(found[1] if found[2] else ""), context)
            self._parts.append((write_fixed(fixed), read, found[0]))
            fixed = ""
        self._tail = write_fixed(fixed + text[end:])
        self.writers = [write_value] * len(self._parts)  # One for each placeholder.

    @property
    def outline(self) -> str:
        """The template's text, with SLOT in place of each placeholder."""
        return "".join(fixed + SLOT for fixed, _, _ in self._parts) + self._tail

    def render(self, event: Event, needs_all: bool = False) -> str:
        """Raises InvalidInput."""
        text = ""
        for (fixed, read, placeholder), write in zip(self._parts, self.writers, strict=True):
            value = (read(event) or "")[: CHARACTERS_MAX + 1]
            if needs_all and not value:
                raise unusable("missing-key", f"The event has nothing for {quoted(placeholder)}.")
            text += fixed + write(value)
            if len(text) > CHARACTERS_MAX:
                message = f"{quoted(placeholder)} makes a URL or a header too long."
                raise unusable("bad-target", message)
        return text + self._tail


def _level(inside: str) -> Level:
    source, _, argument = inside.partition(":")
    fields: dict[str, SystemField] = {each: each for each in get_args(SystemField)}
    if source == "system" and argument in fields:
        return Level(system=fields[argument])
    if source == "level" and re.fullmatch(r"-?[0-9]{1,3}", argument):
        return Level(level=int(argument))
    if source == "property":
        return Level(property=argument)
    if source == "value":
        return Level(value=argument)
    remedy = (
        "Write ${value:JMESPATH}, ${property:NAME}, ${level:NUMBER}, or ${system:FIELD} with "
        f"one of {', '.join(fields)}. For a plain ${{, write $${{."
    )
    raise invalid("template", "A ${...} in a URL or a header is unknown, or not closed.", remedy)


def split_url(url: str) -> tuple[str, str]:
    """Return the origin and the rest. Raises InvalidInput, which never repeats the URL."""
    found = _URL.fullmatch(url) if len(url) <= CHARACTERS_MAX else None
    try:
        origin = URL(found[1]) if found else None
        if found and origin and origin.raw_host and origin.port:
            origin.raw_host.encode("idna")  # Fail now on a name that the resolver could not encode.
            return str(origin), found[2]
    except ValueError:
        pass
    remedy = "Write http[s]://HOST[:PORT][/PATH], with no login and no ${...} before the path."
    raise invalid("url", "The URL is missing, too long or malformed.", remedy)


def fixed_in_url(text: str) -> str:
    """Percent-encode the fixed text of a URL, keeping its delimiters and existing escapes."""
    return quote(_LONE_PERCENT.sub("%25", text), safe="%/?:@!$&'()*+,;=[]")


class UrlTemplate:
    """A receiver's URL joined with a rule's path. The origin can hold no placeholder."""

    def __init__(self, url: str, path: str, context: Context) -> None:
        """Raises InvalidInput."""
        self.origin, rest = split_url(url)
        own, added = (TextTemplate(each, context, fixed_in_url, str) for each in (rest, path))
        (start, _, query), (more, _, more_query) = (
            each.outline.partition("?") for each in (own, added)
        )
        # An OData key's parentheses may open in the receiver's URL and close in the rule's path.
        in_path, own_count = writers_in_path(start + more), start.count(SLOT)
        own.writers = in_path[:own_count] + writers_in_query(query)
        added.writers = in_path[own_count:] + writers_in_query(more_query)
        self._templates = own, added

    def render(self, event: Event, needs_all: bool = False) -> str:
        """Raises InvalidInput."""
        (path, _, query), (more, _, more_query) = (
            each.render(event, needs_all).partition("?") for each in self._templates
        )
        path = path.removesuffix("/") + more if more.startswith("/") else (path or "/") + more
        # A server would resolve '.' or '..' as a relative path, even if it is escaped.
        if _DOT_LEVEL.search(path):
            raise unusable("bad-target", "A level of the URL would be '.' or '..'.")
        query = "&".join(filter(None, (query, more_query)))
        return f"{self.origin}{path}?{query}" if query else self.origin + path


def check_header(name: str, value: str) -> None:
    """Raises InvalidInput, which never repeats the value."""
    if not _HEADER_NAME.fullmatch(name):
        message = "A header's name is empty, too long, or holds what HTTP does not allow."
        raise invalid("header", message, "Use letters, digits and '-'.")
    if _OWN_HEADERS.fullmatch(name):
        raise invalid("header", f"The broker sets the header {name} itself.", "Leave it out.")
    if len(value) > CHARACTERS_MAX or not _HEADER_VALUE.fullmatch(value):
        message = (
            f"The header {name} must be at most {CHARACTERS_MAX:,} printable ASCII characters."
        )
        raise invalid("header", message)


class HeaderTemplates:
    def __init__(self, headers: Mapping[str, str], context: Context) -> None:
        """Raises InvalidInput."""
        self._templates = {
            name: TextTemplate(value, context, str, write_text) for name, value in headers.items()
        }

    def render(self, event: Event) -> Headers:
        """Raises InvalidInput."""
        return tuple((name, each.render(event)) for name, each in self._templates.items())

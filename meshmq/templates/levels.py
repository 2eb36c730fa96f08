"""Topic templates: where each level comes from, and how a value is kept to one plain level."""

import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from meshmq import topics
from meshmq.errors import InvalidInput, invalid, quoted
from meshmq.templates.bodies import unusable
from meshmq.templates.events import Event
from meshmq.units import format_time

SystemField = Literal[
    "site", "tenant", "user", "date", "time", "year", "month", "day", "id", "key", "topic"
]
Read = Callable[[Event], str | None]  # None or "" is a missing value.

_SOURCES = "text", "system", "level", "property", "value"
_SLICE_OF_TIME = {
    "date": slice(0, 10),
    "time": slice(11, 19),
    "year": slice(0, 4),
    "month": slice(5, 7),
    "day": slice(8, 10),
}
# The separator, our wildcards and MQTT's, control characters, and the signs that start a broker's
# own topic ($) or an exception (!).
_UNSAFE_IN_LEVEL = re.compile(r"[/*>+#\x00-\x1f\x7f]|\A[$!]")
_UNSAFE_IN_VALUE = re.compile(f"%|{_UNSAFE_IN_LEVEL.pattern}")


class Level(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One level of a template. Exactly one of the first five fields is set."""

    text: str | None = None
    system: SystemField | None = None
    level: int | None = None  # Of the source topic: from 1, or back from -1.
    property: str | None = None
    value: str | None = None  # JMESPath.
    default: str | None = None


class Context(NamedTuple):
    site: str
    tenant: str
    compile: Callable[[str], Callable[[object], object]]  # For JMESPath.


def reader(level: Level, context: Context) -> Read:
    """Return a function that reads a level's value, not yet escaped. Raises InvalidInput."""
    if sum(getattr(level, source) is not None for source in _SOURCES) != 1:
        message = f"A level needs exactly one of {', '.join(_SOURCES)}."
        raise invalid("template", message, 'Write {"text": "orders"} or {"value": "data.id"}.')
    if level.system is not None:
        return _system_reader(level.system, context)
    if level.level is not None:
        return _level_reader(level.level)
    if (name := level.property) is not None:
        return lambda event: _as_text(event.properties().get(name))
    if level.value is not None:
        search = context.compile(level.value)
        return lambda event: _as_text(search(event.payload()))
    return lambda event: level.text


def _system_reader(name: str, context: Context) -> Read:
    if part := _SLICE_OF_TIME.get(name):
        return lambda event: format_time(event.stamp.time_ms)[part]
    readers: dict[str, Read] = {
        "site": lambda event: context.site,
        "tenant": lambda event: context.tenant,
        "user": lambda event: event.stamp.user,
        "key": lambda event: event.header().key,
        "id": Event.id,
        "topic": Event.topic,
    }
    return readers[name]


def _level_reader(number: int) -> Read:
    if not 0 < abs(number) <= topics.TOPIC_LEVELS_MAX:
        remedy = "Count from 1, or back from -1."
        raise invalid("template", f"A topic has no level {number}.", remedy)

    def read(event: Event) -> str | None:
        levels = event.topic().split("/")
        return levels[number - (number > 0)] if abs(number) <= len(levels) else None

    return read


def _as_text(value: object) -> str | None:
    """Return a value as text, or None for null, an array or an object. Raises InvalidInput."""
    if type(value) is str:
        return value
    if type(value) is bool:
        return "true" if value else "false"
    if type(value) is bytes:
        return value.hex()
    try:
        return str(value) if type(value) in (int, float) else None
    except ValueError:  # A sum can have more digits than Python will write.
        raise unusable("expression-failed", "A number has too many digits.") from None


def _escaped(found: re.Match[str]) -> str:
    return f"%{ord(found[0]):02X}"


class Template:
    def __init__(self, levels: Sequence[Level], context: Context) -> None:
        """Raises InvalidInput."""
        if not 0 < len(levels) <= topics.TOPIC_LEVELS_MAX:
            raise invalid("template", f"A template needs 1 to {topics.TOPIC_LEVELS_MAX} levels.")
        self._levels: list[tuple[Read | None, re.Pattern[str], str | None]] = []
        for level in levels:
            read = reader(level, context)
            fixed = level.default if level.text is None else level.text
            _check_fixed(fixed or "")
            # A level of the source topic may be escaped already, so its "%" is left alone.
            unsafe = _UNSAFE_IN_VALUE if level.level is None else _UNSAFE_IN_LEVEL
            self._levels.append((read if level.text is None else None, unsafe, fixed))
        if text := "/".join(level.text for level in levels if level.text is not None):
            topics.encode_topic(text)

    def render(self, event: Event) -> bytes:
        """Raises InvalidInput."""
        levels = []
        for read, unsafe, fixed in self._levels:
            if read is not None and (value := read(event)):
                value = value[: topics.TOPIC_BYTES_MAX + 1]
                levels.append(value if value.isalnum() else unsafe.sub(_escaped, value))
            elif fixed is not None:
                levels.append(fixed)
        try:
            return topics.encode_topic("/".join(levels))
        except InvalidInput as error:
            raise unusable("bad-topic", error.problem.message) from None


def _check_fixed(text: str) -> None:
    if "/" in text or "\0" in text or text == ">" or text.endswith("*"):
        message = f"{quoted(text)} cannot be a level: it holds '/' or a NUL, or is a wildcard."
        raise invalid("template", message, "Give each level by itself.")

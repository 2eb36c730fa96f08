"""Declares SEMP's attributes, their defaults and supported values, and maps them to settings."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from meshmq.errors import invalid, nearest, quoted
from meshmq_node.admin.semp import errors

# An object's attributes, by SEMP's names. A name that starts with `_` is hidden from responses, and
# holds the object's children or other internal data.
Values = dict[str, Any]

MEGABYTE = 1_000_000
MEGABYTES_MAX = 6_000_000

THRESHOLD_PARTS = "clearPercent", "clearValue", "setPercent", "setValue"

_TYPES = {bool: "true or false", int: "a whole number", str: "a string", dict: "an object"}


class Attribute(NamedTuple):
    default: Any  # None means a number that is not shown until it is set.
    # The values that are accepted besides the default. None accepts any value.
    supported_values: tuple[Any, ...] | None = None
    minimum: int = 0
    maximum: int = 2**32 - 1  # This limits a number, or a string's length.
    is_secret: bool = False
    advice: str = ""

    def check(self, name: str, value: object) -> None:
        """Raises MeshMQError."""
        kind = int if self.default is None else type(self.default)
        if type(value) is not kind:
            raise errors.bad_value(name, f"It must be {_TYPES[kind]}.")
        if isinstance(value, dict):
            _check_threshold(name, value)
        elif self.supported_values is not None:
            if value != self.default and value not in self.supported_values:
                listed = (json.dumps(each) for each in (self.default, *self.supported_values))
                remedy = "Leave it out." if self.default is None else f"Use {' or '.join(listed)}."
                raise errors.unsupported(name, f"{remedy} {self.advice}".rstrip())
        elif type(value) is int and not self.minimum <= value <= self.maximum:
            remedy = f"It must be from {self.minimum:,} to {self.maximum:,}. {self.advice}"
            raise errors.bad_value(name, remedy.rstrip())
        elif isinstance(value, str) and (len(value) > self.maximum or not value.isprintable()):
            raise errors.bad_value(name, f"Use at most {self.maximum:,} printable characters.")


def _check_threshold(name: str, parts: Values) -> None:
    for part, value in parts.items():
        if part not in THRESHOLD_PARTS:
            raise errors.bad_value(name, f"Its parts are {', '.join(THRESHOLD_PARTS)}.")
        if value is not None:
            maximum = 100 if part.endswith("Percent") else 2**63 - 1
            Attribute(0, maximum=maximum).check(f"{name}.{part}", value)


def _whole_threshold(default: Values, parts: Values) -> Values:
    """A threshold is in percent or in values, and a part that is left out has its default."""
    given = {part: value for part, value in parts.items() if value is not None}
    has_values = any(part.endswith("Value") for part in given)
    return given if has_values and "setValue" not in default else default | given


Attributes = Mapping[str, Attribute]


class EffectiveValue(NamedTuple):
    """The value in force of an attribute that no request can change. Reads return this value."""

    value: Any
    advice: str
    harmless: tuple[Any, ...] = ()  # These values ask for no restriction, so they are accepted too.

    def check(self, name: str, value: object) -> None:
        """Raises MeshMQError."""
        if value != self.value and value not in self.harmless:
            remedy = f"Leave it out, or use {json.dumps(self.value)}. {self.advice}"
            raise errors.unsupported(name, remedy)


def text(default: str = "", maximum: int = 200, *, is_secret: bool = False) -> Attribute:
    return Attribute(default, maximum=maximum, is_secret=is_secret)


def one_of(default: object, *others: object, advice: str = "") -> Attribute:
    return Attribute(default, others, advice=advice)


def fixed(**defaults: object) -> dict[str, Attribute]:
    """Declare attributes that are accepted only at their defaults."""
    return {name: Attribute(default, ()) for name, default in defaults.items()}


def ignored(**defaults: object) -> dict[str, Attribute]:
    """Declare attributes that are safe to ignore. Any value is accepted, stored and read back."""
    return {
        name: text(default, 256) if isinstance(default, str) else Attribute(default)
        for name, default in defaults.items()
    }


def defaults_of(attributes: Attributes) -> Values:
    return {
        name: each.default
        for name, each in attributes.items()
        if each.default is not None and not each.is_secret
    }


def checked(document: Values, attributes: Attributes, identity: Values) -> Values:
    """Return the attributes that a body sets. A null counts as absent. Raises MeshMQError."""
    given = {}
    for name, value in document.items():
        if name not in attributes and name not in identity:
            message = f"There is no attribute {quoted(name)}. Nothing was changed."
            spellings = {each.lower(): each for each in (*attributes, *identity)}
            remedy = f"Did you mean {spellings[nearest(name, spellings)]!r}?" if spellings else ""
            raise invalid("attribute", message, remedy)
        if value is None:
            continue
        if name in identity:
            if value != identity[name]:
                raise errors.bad_value(
                    name, f"It must be {quoted(identity[name])}, as in the path."
                )
            continue
        attributes[name].check(name, value)
        is_threshold = isinstance(value, dict)
        given[name] = _whole_threshold(attributes[name].default, value) if is_threshold else value
    return given


def non_default(values: Values, attributes: Attributes) -> Values:
    """Return the values to store in a note: those that are neither secret nor at their default."""
    defaults = defaults_of(attributes)
    return {
        name: value
        for name, value in values.items()
        if value != defaults.get(name) and not (name in attributes and attributes[name].is_secret)
    }


def megabytes(size: int | None) -> int:
    return MEGABYTES_MAX if size is None else min(-(-size // MEGABYTE), MEGABYTES_MAX)


class Translation(NamedTuple):
    """Converts between SEMP's attributes and MeshMQ's settings. Only the settings have an effect.

    Many values of the attributes may give the same settings, as `maxTtl` does while
    `respectTtlEnabled` is off. A note then records which was written. The note is used only while
    it still gives the present settings, so that a change made outside SEMP shows.
    """

    attributes: Attributes
    to_settings: Callable[[Values], Values]
    from_settings: Callable[[Values], Values]

    def read(self, settings: Values, note: Values | None) -> Values:
        defaults, plain = defaults_of(self.attributes), self.from_settings(settings)
        if note:
            written = defaults | plain | note
            meant = self.to_settings(written)
            if meant.items() <= settings.items() or meant == self.to_settings(defaults | plain):
                return written
        return defaults | (note or {}) | plain

    def changes(self, old: Values | None, new: Values) -> Values:
        """Return only changed settings, so that one which SEMP shows rounded is not overwritten."""
        before = {} if old is None else self.to_settings(old)
        return dict(each for each in self.to_settings(new).items() if each not in before.items())

    def note(self, new: Values) -> Values | None:
        plain = defaults_of(self.attributes) | self.from_settings(self.to_settings(new))
        secrets = {name for name, each in self.attributes.items() if each.is_secret}
        return {
            name: value
            for name, value in new.items()
            if name not in secrets and value != plain.get(name)
        } or None


def check_label(key: str, name: str) -> None:
    """Check the name of an object that only SEMP has. Raises MeshMQError."""
    if not name or name in (".", ".."):
        raise errors.bad_value(key, "It must be a name that can be written in a URL.")
    text().check(key, name)

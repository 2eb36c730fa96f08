"""Looks up a message's properties by name, and converts their values for JSON."""

from base64 import b64encode
from collections.abc import Iterable
from math import isfinite

from meshmq.envelope import Header, PropertyValue


def typed_text_marks(flags: Iterable[bool]) -> bytes:
    """Return the `source_data` of an HTTP message: a byte for each property, 1 for typed text.

    Trailing zeros are dropped, so the usual message, which has no such property, takes no more
    room.
    """
    return bytes(flags).rstrip(b"\0")


class PropertyIndex:
    """Finds a header's properties by name. If a name is repeated, its last value counts."""

    __slots__ = ("_folded_places", "_header", "_places")

    def __init__(self, header: Header) -> None:
        self._header = header
        self._places = {name: place for place, (name, _) in enumerate(header.properties)}
        self._folded_places: dict[bytes, int] | None = None

    def get(self, name: str) -> PropertyValue:
        place = self._find(name)
        return None if place is None else self._header.properties[place][1]

    def is_untyped(self, name: str) -> bool:
        """Whether a property is text only because its publisher gave it no type."""
        header, place = self._header, self._find(name)
        if place is None or type(header.properties[place][1]) is not str:
            return False
        if header.source_protocol == "rest":
            return not any(header.source_data[place : place + 1])
        return header.source_protocol == "mqtt"

    def _find(self, name: str) -> int | None:
        """Names from HTTP match in any letter case, because proxies change the case of headers."""
        place = self._places.get(name)
        if place is not None or self._header.source_protocol != "rest":
            return place
        if self._folded_places is None:
            pairs = enumerate(self._header.properties)
            self._folded_places = {_folded(each): at for at, (each, _) in pairs}
        return self._folded_places.get(_folded(name))


def _folded(name: str) -> bytes:
    """Lower only ASCII. HTTP escapes other letters, whose cases vary with Python's version."""
    return name.encode(errors="surrogatepass").lower()


def shown_value(value: PropertyValue) -> object:
    """A property's value for JSON, which has neither bytes nor infinity."""
    if isinstance(value, bytes):
        return {"base64": b64encode(value).decode()}
    return str(value) if isinstance(value, float) and not isfinite(value) else value

"""The types of AMQP 1.0 that Python lacks (part 1 of the specification).

None, bool, str, bytes and list stand for themselves, int for a long, and float for a double.
"""

from typing import Any

from msgspec import Struct


class UByte(int):
    __slots__ = ()


class UShort(int):
    __slots__ = ()


class UInt(int):
    __slots__ = ()


class ULong(int):
    __slots__ = ()


class Byte(int):
    __slots__ = ()


class Short(int):
    __slots__ = ()


class Int(int):
    __slots__ = ()


class Timestamp(int):
    __slots__ = ()


class Float(float):
    __slots__ = ()


class Symbol(str):
    __slots__ = ()


class Map(tuple[tuple[Any, Any], ...]):
    """A map, kept as pairs so that a key may be of any type, and is never hashed."""

    __slots__ = ()

    def get(self, key: object) -> Any:
        return next((value for each, value in self if each == key), None)


class Array(tuple[Any, ...]):
    """Values of one type."""

    __slots__ = ()


class Described(Struct, frozen=True):
    descriptor: Any
    value: Any


class Opaque(Struct, frozen=True):
    """A decimal, a char or a UUID, kept as its type code and undecoded bytes."""

    code: int
    data: bytes

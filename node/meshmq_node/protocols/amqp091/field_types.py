"""The values that a table can hold. They are apart from tables.py so that it can be compiled."""

from decimal import Decimal


class Timestamp(int):
    """Seconds since 1970. Any 64-bit number is allowed, which a `datetime` could not hold."""


# A string that is not UTF-8 is read as bytes.
FieldValue = (
    bool | int | float | Decimal | str | bytes | list["FieldValue"] | dict[str, "FieldValue"] | None
)
Table = dict[str, FieldValue]

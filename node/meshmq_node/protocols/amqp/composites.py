"""AMQP's composite types: lists with named fields, encoded according to a class's annotations.

`fields.py` has the annotations. Each holds a form, which checks, reads and encodes a field's value.
"""

from collections.abc import Callable
from typing import Any, Final, TypeVar, get_args

from msgspec import Struct, structs

from meshmq.errors import InvalidInput, invalid
from meshmq_node.protocols.amqp import values
from meshmq_node.protocols.amqp.value_types import Array, Described, Symbol, Timestamp, ULong


class Form:
    """The base class. It takes any value as it is."""

    def __init__(self, name: str) -> None:
        self.name = name

    def read(self, value: Any) -> Any:
        """Return a decoded value as its field holds it, or None if it is of the wrong type."""
        return value

    def encode(self, value: Any) -> bytes:
        return values.encode(value)


class ExactForm(Form):
    def __init__(self, name: str, kind: type) -> None:
        super().__init__(name)
        self._kind = kind

    def read(self, value: Any) -> Any:
        return value if type(value) is self._kind else None


class UnsignedForm(Form):
    """It accepts any type of integer whose value fits."""

    def __init__(self, name: str, code: int, bits: int) -> None:
        super().__init__(name)
        self._code = code
        self._end = 1 << bits

    def read(self, value: Any) -> Any:
        if type(value) is bool or not isinstance(value, int):
            return None
        return value if 0 <= value < self._end else None

    def encode(self, value: Any) -> bytes:
        return values.encode_unsigned(self._code, value)


class TimeForm(Form):
    def read(self, value: Any) -> Any:
        return value if isinstance(value, int) else None

    def encode(self, value: Any) -> bytes:
        return values.encode(Timestamp(value))


class TextForm(Form):
    def read(self, value: Any) -> Any:
        return str(value) if isinstance(value, str) else None

    def encode(self, value: Any) -> bytes:
        return values.encode_text(value)


class SymbolForm(Form):
    def read(self, value: Any) -> Any:
        return value if _is_symbol(value) else None

    def encode(self, value: Any) -> bytes:
        return values.encode(Symbol(value))


class SymbolListForm(Form):
    def read(self, value: Any) -> Any:
        symbols = tuple(value) if isinstance(value, (Array, list)) else (value,)
        return symbols if all(map(_is_symbol, symbols)) else None

    def encode(self, value: Any) -> bytes:
        return values.encode(Array(map(Symbol, value)))


class NestedForm(Form):
    def read(self, value: Any) -> Any:
        return build(value) if type(value) is Described else None

    def encode(self, value: Any) -> bytes:
        return encode(value) if type(value) in _BY_KIND else values.encode(value)


def _is_symbol(value: Any) -> bool:
    return isinstance(value, str) and value.isascii()


class _Field:
    def __init__(self, declared: structs.FieldInfo, form: Form) -> None:
        self.name = declared.name
        self.form = form
        self.is_mandatory = declared.required
        self.default = declared.default


class _Schema:
    def __init__(self, kind: type[Struct], code: int, name: str) -> None:
        self.kind = kind
        self.descriptor = values.encode_descriptor(code)
        self.name = name
        self.fields = [
            _Field(each, _form_of(kind.__annotations__[each.name])) for each in structs.fields(kind)
        ]

    def fault(self, field: _Field, text: str) -> InvalidInput:
        return invalid("field", f"The {field.name.replace('_', '-')} of {self.name} {text}.")


_BY_KIND: Final[dict[type, _Schema]] = {}
_BY_DESCRIPTOR: Final[dict[object, _Schema]] = {}

Kind = TypeVar("Kind", bound=type[Struct])


def composite(code: int, name: str) -> Callable[[Kind], Kind]:
    def register(kind: Kind) -> Kind:
        schema = _Schema(kind, code, name)
        _BY_KIND[kind] = _BY_DESCRIPTOR[code] = _BY_DESCRIPTOR[f"amqp:{name}:list"] = schema
        return kind

    return register


def _form_of(annotation: Any) -> Form:
    first, second = get_args(annotation)
    # The second case is the annotation `X | None`.
    return second if isinstance(second, Form) else _form_of(first)


def build(value: Any) -> Any:
    """Return the composite that a value describes, or else the value. Raises InvalidInput."""
    if type(value) is not Described:
        return value
    descriptor = value.descriptor
    is_name = type(descriptor) is ULong or type(descriptor) is Symbol
    if not is_name or (schema := _BY_DESCRIPTOR.get(descriptor)) is None:
        return value
    items = value.value
    if not isinstance(items, list):
        raise values.malformed(f"{schema.name} is not a list")
    given = {}
    for at in range(min(len(items), len(schema.fields))):
        if (item := items[at]) is not None:
            field = schema.fields[at]
            if (item := field.form.read(item)) is None:
                raise schema.fault(field, f"must be of type {field.form.name}")
            given[field.name] = item
    try:
        return schema.kind(**given)
    except TypeError:
        missing = [each for each in schema.fields if each.is_mandatory and each.name not in given]
        raise schema.fault(missing[0], "is missing") from None


def encode(instance: Struct) -> bytes:
    """A field that has its default becomes null, and nulls at the end are left out."""
    schema, items = _BY_KIND[type(instance)], structs.astuple(instance)
    encoded: list[bytes] = []
    for at, field in enumerate(schema.fields):
        item = items[at]
        if item is not None and item != field.default:
            while len(encoded) < at:
                encoded.append(b"\x40")
            encoded.append(field.form.encode(item))
    return schema.descriptor + values.join_list(encoded)


def name_of(instance: Struct) -> str:
    return _BY_KIND[type(instance)].name

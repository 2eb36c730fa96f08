"""AMQP's composite types: lists with named fields, encoded according to a class's annotations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar, get_args

from msgspec import Struct, structs

from meshmq.errors import invalid
from meshmq_node.protocols.amqp import values
from meshmq_node.protocols.amqp.values import Array, Described, Map, Symbol, ULong


class Composite(Struct):
    pass


@dataclass(frozen=True, slots=True)
class _Form:
    name: str
    fits: Callable[[Any], bool]
    write: Callable[[Any], Any] = lambda value: value
    read: Callable[[Any], Any] | None = None


def _unsigned(kind: type, bits: int) -> _Form:
    """Return the form of an unsigned field, which accepts any type of integer whose value fits."""
    return _Form(
        kind.__name__.lower(),
        lambda value: isinstance(value, int) and type(value) is not bool and 0 <= value < 2**bits,
        kind,
    )


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Array | list) else (value,)


def _is_symbol(value: Any) -> bool:
    return isinstance(value, str) and value.isascii()


def _nested(value: Any) -> Any:
    return describe(value) if isinstance(value, Composite) else value


Boolean = Annotated[bool, _Form("boolean", lambda value: type(value) is bool)]
UByte = Annotated[int, _unsigned(values.UByte, 8)]
UShort = Annotated[int, _unsigned(values.UShort, 16)]
UInt = Annotated[int, _unsigned(values.UInt, 32)]
Size = Annotated[int, _unsigned(ULong, 64)]
Time = Annotated[int, _Form("timestamp", lambda value: isinstance(value, int), values.Timestamp)]
Text = Annotated[str, _Form("string", lambda value: isinstance(value, str), str, str)]
Binary = Annotated[bytes, _Form("binary", lambda value: type(value) is bytes)]
SymbolText = Annotated[str, _Form("symbol", _is_symbol, Symbol)]
SymbolList = Annotated[
    tuple[str, ...],
    _Form(
        "array of symbols",
        lambda value: all(map(_is_symbol, _as_tuple(value))),
        lambda symbols: Array(map(Symbol, symbols)),
        _as_tuple,
    ),
]
Fields = Annotated[Map, _Form("map", lambda value: type(value) is Map)]
Anything = Annotated[Any, _Form("value", lambda value: True)]
Nested = Annotated[
    Any,
    _Form("described value", lambda value: type(value) is Described, _nested, lambda v: build(v)),
]


@dataclass(frozen=True, slots=True)
class _Schema:
    kind: type[Composite]
    code: ULong
    name: str
    fields: list[tuple[str, _Form, bool, Any]]  # Name, form, whether mandatory, and default.


_BY_KIND: dict[type, _Schema] = {}
_BY_DESCRIPTOR: dict[int | str, _Schema] = {}

Kind = TypeVar("Kind", bound=type[Composite])


def composite(code: int, name: str) -> Callable[[Kind], Kind]:
    def register(kind: Kind) -> Kind:
        fields = [
            (each.name, _form_of(kind.__annotations__[each.name]), each.required, each.default)
            for each in structs.fields(kind)
        ]
        schema = _Schema(kind, ULong(code), name, fields)
        _BY_KIND[kind] = _BY_DESCRIPTOR[code] = _BY_DESCRIPTOR[f"amqp:{name}:list"] = schema
        return kind

    return register


def _form_of(annotation: Any) -> _Form:
    first, second = get_args(annotation)
    # The second case is the annotation `X | None`.
    return second if isinstance(second, _Form) else _form_of(first)


def build(value: Any) -> Any:
    """Return the composite that a value describes, or else the value. Raises InvalidInput."""
    if type(value) is not Described or not isinstance(value.descriptor, ULong | Symbol):
        return value
    if (schema := _BY_DESCRIPTOR.get(value.descriptor)) is None:
        return value
    if type(items := value.value) is not list:
        raise values.malformed(f"{schema.name} is not a list")
    given = {}
    for item, (name, form, _, _) in zip(items, schema.fields, strict=False):
        if item is None:
            continue
        if not form.fits(item):
            field = name.replace("_", "-")
            raise invalid("field", f"The {field} of {schema.name} must be of type {form.name}.")
        given[name] = form.read(item) if form.read else item
    try:
        return schema.kind(**given)
    except TypeError:
        name = next(name for name, _, needed, _ in schema.fields if needed and name not in given)
        field = name.replace("_", "-")
        raise invalid("field", f"The {field} of {schema.name} is missing.") from None


def describe(instance: Composite) -> Described:
    schema = _BY_KIND[type(instance)]
    items = [
        None if item is None or item == default else form.write(item)
        for item, (_, form, _, default) in zip(
            structs.astuple(instance), schema.fields, strict=True
        )
    ]
    while items and items[-1] is None:
        items.pop()
    return Described(schema.code, items)


def encode(instance: Composite) -> bytes:
    return values.encode(describe(instance))


def name_of(instance: Composite) -> str:
    return _BY_KIND[type(instance)].name

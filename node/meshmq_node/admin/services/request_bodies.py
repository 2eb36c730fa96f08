"""Reads the JSON body of a request into typed settings, naming whatever is wrong."""

import json
import re
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, inspect

from meshmq import units
from meshmq.errors import InvalidInput, Problem, invalid, nearest, quoted
from meshmq_node.base import pasted_text
from meshmq_node.statemachine.declarations import NUMBER_MAX, Declaration
from meshmq_node.statemachine.formats import structures_in
from meshmq_node.statemachine.settings import QUEUE_SETTINGS, QueueChanges

BYTES_MAX = 4 * 2**20
LEVELS_MAX = 32

Settings = TypeVar("Settings", bound=Struct)

_SHOWN_CHARACTERS_MAX = 80
_SECRET = re.compile("password|secret|token|auth|headers|signature|url|path|jwks|^key$")
_WORDS_BY_TYPE = {
    **dict.fromkeys(("dict", "object"), "an object"),
    **dict.fromkeys(("none", "null"), "null"),
    "any": "any value",
    "array": "a list",
    "bool": "true or false",
    "float": "a number",
    "int": "a whole number",
    "str": "a string",
}
_EXPECTED = {
    "oauth": "an object with an audience, and a jwks_url or a jwks; or null",
    "max_connections": "a whole number above 0, or null",
    "max_publish_rate": "a whole number above 0, or null",
    "max_subscriptions": "a whole number above 0, or null",
    "max_bytes": "a whole number above 0, or null",
    "outbox_max_bytes": "a whole number above 0, or null",
    "outbox_max_messages": "a whole number above 0, or null",
    "role": '"none", "viewer" or "admin"',
    "export": "a list of at most 1,000 patterns, or null",
    "export_to": "an object that gives sites, by name, a list of at most 1,000 patterns or null",
    "import": "a list of at most 1,000 patterns, or null",
    "relays": "a list of at most 1,000 sites, or null",
}


class BadSetting(InvalidInput):
    def __init__(self, key: str, fault: str, remedy: str) -> None:
        super().__init__(Problem("invalid-setting", f"{fault} Nothing was changed.", remedy))
        self.key = key


def too_large(size: int) -> Problem:
    message = f"A body of {size:,} bytes is over the API's limit of {BYTES_MAX:,}."
    return Problem(
        "body-too-large", f"{message} Nothing was changed.", "Send it in parts, by PATCH."
    )


def parse(body: bytes, shape: type[Settings], read_only: frozenset[str] = frozenset()) -> Settings:
    """Decode a request's body. Raises InvalidInput.

    The `read_only` keys are ignored, so that a caller can edit a response and send it back.
    """
    document = load(body)
    return convert({key: value for key, value in document.items() if key not in read_only}, shape)


def load(body: bytes) -> dict[str, Any]:
    """Decode a JSON object, taking an empty body for an empty object. Raises InvalidInput."""
    try:
        # Unlike msgspec, `json` accepts a byte-order mark and UTF-16, which Windows tools write.
        document = json.loads(body) if body.strip() else {}
        if is_too_deep(document):
            raise RecursionError
    except ValueError as error:
        at = error.doc[error.pos : error.pos + 1] if isinstance(error, json.JSONDecodeError) else ""
        message = f"The body is not JSON: {error}. Nothing was changed."
        raise invalid("json", message, pasted_text.remedy_for(at)) from None
    except RecursionError:
        message = f"The body nests too deeply: over {LEVELS_MAX} levels. Nothing was changed."
        raise invalid("json", message) from None
    if not isinstance(document, dict):
        raise invalid("json", "The body must be a JSON object. Nothing was changed.")
    return document


def is_too_deep(document: object) -> bool:
    level: list[Any] = [[document]]
    for _ in range(LEVELS_MAX + 1):
        inside = (each.values() if isinstance(each, dict) else each for each in level)
        level = [each for values in inside for each in values if isinstance(each, dict | list)]
        if not level:
            return False
    return True


def convert(document: dict[str, Any], shape: type[Settings]) -> Settings:
    """Convert a JSON object to typed settings. Raises BadSetting, which names the key at fault."""
    types, given = _types_of(shape), {}
    for key, value in document.items():
        if key not in types:
            remedy = f"Did you mean {nearest(key, types)!r}?" if types else "Send {}."
            raise BadSetting(key, f"There is no setting {quoted(key)}.", remedy)
        try:
            given[key] = _with_units_parsed(key, value)
            # Keys are checked one at a time, so that the error can name the one at fault.
            msgspec.convert(given[key], types[key])
            if not key.endswith("subscriptions"):  # checks.py names a bad subscription.
                msgspec.msgpack.encode(given[key])  # The log must be able to encode it too.
        except msgspec.ValidationError as error:
            remedy = _quoting_remedy(value, types[key]) or _expected(shape, key, error)
            raise _refusal(key, value, remedy) from None
        except UnicodeError:
            raise _refusal(key, value, "It must be text that UTF-8 can hold.") from None
        except OverflowError:
            raise _refusal(key, value, "A number must fit in 64 bits.") from None
        except ValueError as error:
            remedy = f"{error} {_quoting_remedy(value, types[key])}".rstrip()
            raise _refusal(key, value, remedy) from None
    try:
        return msgspec.convert(given, shape)
    except msgspec.ValidationError as error:
        raise BadSetting("", f"The settings are not complete: {error}.", "") from None


@cache
def _types_of(shape: type[Struct]) -> dict[str, Any]:
    return {field.encode_name: field.type for field in msgspec.structs.fields(shape)}


def _refusal(key: str, value: object, remedy: str) -> BadSetting:
    """The error quotes the value, unless that may be a secret or may hold one."""
    text = json.dumps(value)
    if value == {}:
        text = "empty"
    elif _SECRET.search(key) or (isinstance(value, dict | list) and _SECRET.search(text)):
        text = "what was given"
    elif len(text) > _SHOWN_CHARACTERS_MAX:
        text = f"{text[:_SHOWN_CHARACTERS_MAX]}..."
    pasted = pasted_text.remedy_for(value) if isinstance(value, str) else ""
    return BadSetting(key, f"The setting {key!r} cannot be {text}.", f"{pasted} {remedy}".strip())


def _quoting_remedy(value: object, kind: object) -> str:
    """Return a remedy if the only fault is extra or missing quotes, and otherwise ""."""
    if (
        _fits(value, kind, strict=False)
        and not _fits(value, kind, strict=True)
        and '"' in json.dumps(value)
    ):
        return "In quotes, a number, true, false or null is text. Remove the quotes."
    if isinstance(value, int | float) and _fits(str(value), kind, strict=True):
        return "It must be a string. Put quotes round it."
    return ""


def _fits(value: object, kind: object, *, strict: bool) -> bool:
    try:
        msgspec.convert(value, kind, strict=strict)
    except (ValueError, OverflowError):
        return False
    return True


def _with_units_parsed(key: str, value: object) -> object:
    """Turn a size, a duration or a time into a number, by the key's suffix. Raises ValueError."""
    if key.endswith("_time") and value is not None:
        return units.parse_time_ms(value if isinstance(value, str) else "", local=False)
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)  # Spreadsheets and templating tools write 1000 as 1000.0.
    if isinstance(value, str) and key.endswith("_bytes"):
        return units.parse_size(value)
    if isinstance(value, str) and key.endswith("_ms"):
        return units.parse_duration_ms(value)
    return value


def _expected(struct: type[Struct], key: str, error: msgspec.ValidationError) -> str:
    """Return a sentence that says which values a setting takes."""
    for declared in QUEUE_SETTINGS if issubclass(struct, QueueChanges) else ():
        if declared.name == key and (values := _declared_values(declared)):
            return f"It must be {values}{', or null' if declared.is_nullable else ''}."
    if key in _EXPECTED:
        return f"It must be {_EXPECTED[key]}."
    if key.endswith("_ms"):
        return 'It must be a whole number of milliseconds above 0, or a duration such as "30s".'
    shape = inspect.type_info(_types_of(struct)[key])
    if any(structures_in(shape)):  # The fault may be in any of its fields.
        return _fault_inside(key, str(error))
    return f"It must be {_describe_type(shape)}."


def _declared_values(declared: Declaration) -> str | None:
    """Return None if the general wording for the setting's type says all that there is to say."""
    if declared.choices:
        *others, last = map(json.dumps, declared.choices)
        return f"{', '.join(others)} or {last}"
    if declared.value_type is not int:
        return None
    minimum, maximum = declared.number_range
    if declared.kind == "duration":
        is_usual = declared.setting.minimum is None and declared.setting.maximum is None
        return None if is_usual else f"a duration from {minimum:,} to {maximum:,} milliseconds"
    if (minimum, maximum) == (1, NUMBER_MAX):
        return "a whole number above 0"
    return f"a whole number from {minimum:,} to {maximum:,}"


def _fault_inside(key: str, text: str) -> str:
    fault, _, place = text.partition(" - at ")
    fault = re.sub(r"`([\w| ]+)`", lambda found: _type_words(found[1]), fault)
    fault = re.sub(r"^Expected (.*), got .*", r"Give \1", fault).replace("Expected", "Give")
    fault = fault.replace("Object missing required field", "It needs")
    fault = fault.replace("Object contains unknown field", "There is no setting")
    place = place.strip("`").replace("$", key)
    return f"{fault} in {place}." if place else f"{fault}."


def _type_words(names: str) -> str:
    return " or ".join(_WORDS_BY_TYPE.get(name, repr(name)) for name in names.split(" | "))


def _describe_type(shape: inspect.Type) -> str:
    match shape:
        case inspect.Metadata():
            return _describe_type(shape.type)
        case inspect.UnionType():
            return ", or ".join(map(_describe_type, shape.types))
        case inspect.LiteralType():
            return " or ".join(map(json.dumps, shape.values))
        case inspect.IntType(ge=int(minimum), le=int(maximum)) if maximum < 2**31:
            return f"a whole number from {minimum:,} to {maximum:,}"
        case inspect.IntType(ge=1):
            return f"a whole number above 0, of at most {len(str(shape.le or 2**63)) - 1} digits"
        case inspect.StrType(max_length=int(maximum)):
            return f"text of {shape.min_length or 0} to {maximum:,} characters"
        case inspect.CollectionType():
            count = f"at most {shape.max_length:,} " if shape.max_length else ""
            if isinstance(shape.item_type, inspect.StrType):
                return f"a list of {count}strings"
            return f"a list of {count}values, each {_describe_type(shape.item_type)}"
        case inspect.DictType() if not isinstance(shape.value_type, inspect.AnyType):
            return f"an object whose values are each {_describe_type(shape.value_type)}"
    return _WORDS_BY_TYPE.get(type(shape).__name__.removesuffix("Type").lower(), "another value")

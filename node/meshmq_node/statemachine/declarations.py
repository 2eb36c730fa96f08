"""How a setting is declared, and how other layers read the declarations.

A setting is a field of a struct, annotated with a `Setting`. The field gives its name, type and
default, and the `Setting` gives its limits and its words. See `QueueSettings` in settings.py.
"""

from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import FieldInfo, fields

from meshmq.envelope import TIME_MS_MAX

NUMBER_MAX = 2**62

Kind = Literal["flag", "choice", "count", "size", "duration", "text", "list"]


class Setting(NamedTuple):
    """What a setting's type and default do not already say."""

    label: str  # Its name in the console's form.
    help: str  # Full sentences, for `--help`, OpenAPI and the console alike.
    group: str | None = None  # The folded section of the console's form that holds it.
    if_none: str = ""  # What null means. It completes the sentence "With none, ...".
    # The range of a number, or of the length of a text. A number is above 0 unless this says so.
    minimum: int | None = None
    maximum: int | None = None
    choice_labels: tuple[str, ...] = ()  # The console's name for each value of a `Literal`.
    example: str = ""
    metavar: str = "TEXT"  # What `--help` calls a text value.
    error_codes: tuple[str, ...] = ()  # The console shows these errors beside this field.
    # A pause is changed by `pause` and `resume`, so it has no option. It also keeps its value
    # when a definitions file leaves it out.
    is_pause: bool = False
    is_hidden_at_default: bool = False  # `show` prints it only if it has been changed.


class Declaration(NamedTuple):
    """Everything that is known about one setting."""

    name: str
    kind: Kind
    value_type: Any  # Without None.
    is_nullable: bool
    default: Any
    setting: Setting

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.value_type) if self.kind == "choice" else ()

    @property
    def number_range(self) -> tuple[int, int]:
        minimum, maximum = self.setting.minimum, self.setting.maximum
        largest = TIME_MS_MAX if self.kind == "duration" else NUMBER_MAX
        return 1 if minimum is None else minimum, largest if maximum is None else maximum

    def description(self, none: str) -> str:
        """Return the help and what null means. `none` is how the reader writes null."""
        text, if_none = self.setting.help, self.setting.if_none
        return f"{text} With {none}, {if_none}." if if_none else text

    def change_field(self) -> tuple[str, Any, Any]:
        """Return its field in a struct of changes, which checks its limits and may be left out.

        Only changes carry the limits, so that a stored value stays readable if they are narrowed.
        """
        checked = self.value_type
        if checked is int:
            minimum, maximum = self.number_range
            checked = Annotated[int, Meta(ge=minimum, le=maximum)]
        elif checked is str:
            limits = Meta(min_length=self.setting.minimum, max_length=self.setting.maximum)
            checked = Annotated[str, limits]
        optional = checked | UnsetType | None if self.is_nullable else checked | UnsetType
        return self.name, optional, UNSET


def declarations_of(struct: type[Struct]) -> tuple[Declaration, ...]:
    """Return them in the order of the fields. Raises TypeError for one that is badly declared."""
    return tuple(map(_declaration, fields(struct)))


def _declaration(field: FieldInfo) -> Declaration:
    if get_origin(field.type) is not Annotated:
        raise TypeError(f"Declare {field.name} as Annotated[<its type>, Setting(...)].")
    value_type, setting = get_args(field.type)
    if is_nullable := type(None) in get_args(value_type):
        (value_type,) = (each for each in get_args(value_type) if each is not type(None))
    kind = _kind(field.name, value_type)
    return Declaration(field.name, kind, value_type, is_nullable, field.default, setting)


def _kind(name: str, value_type: object) -> Kind:
    """The end of a number's name gives its unit, as it does everywhere in the API."""
    if value_type is int:
        if name.endswith("_bytes"):
            return "size"
        return "duration" if name.endswith("_ms") else "count"
    if get_origin(value_type) is Literal:
        return "choice"
    kinds: dict[object, Kind] = {bool: "flag", str: "text", tuple[str, ...]: "list"}
    if value_type not in kinds:
        raise TypeError(f"The command line and the console cannot show the type of {name}.")
    return kinds[value_type]

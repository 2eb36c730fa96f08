"""What SEMP's clients have written that no setting holds, kept so that they can read it back."""

from typing import Any

from msgspec import Struct

from meshmq.errors import Problem

Attributes = dict[str, Any]
Entry = tuple[str, str, Attributes | None]  # A kind, a name, and None to forget it.

OVERTAKEN = Problem(
    "overtaken", "Other changes to this tenant came first. Nothing was changed.", "Try again."
)


class SempNotes(Struct, forbid_unknown_fields=True):
    """The broker acts on none of it. It is its own image in a snapshot."""

    revision: int = 0
    kinds: dict[str, dict[str, Attributes]] = {}

    def of(self, kind: str) -> dict[str, Attributes]:
        return self.kinds.get(kind, {})

    def forget(self, kind: str, name: str) -> None:
        self.of(kind).pop(name, None)

    def write(self, entries: list[Entry]) -> None:
        self.revision += 1
        for kind, name, attributes in entries:
            if attributes is None:
                self.forget(kind, name)
            else:
                self.kinds.setdefault(kind, {})[name] = attributes

    def capture(self) -> "SempNotes":
        return SempNotes(self.revision, {kind: dict(each) for kind, each in self.kinds.items()})

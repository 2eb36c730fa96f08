"""SEMP attributes that no setting holds, kept so that SEMP's clients can read them back."""

from typing import Any

from msgspec import Struct

from meshmq.errors import Problem

Attributes = dict[str, Any]
# A kind, a name, and the attributes, or None to delete them.
Entry = tuple[str, str, Attributes | None]

# An endpoint always has one subscription. Until a consumer brings its own, this matches nothing.
NO_TOPIC = "!>"

OVERTAKEN = Problem(
    "overtaken", "Other changes to this tenant came first. Nothing was changed.", "Try again."
)


REPLAY_LOG_SHUT = Problem(
    "not-authorized",
    "The replay log is shut to replays. Nothing was changed.",
    "Set its egressEnabled, through SEMP.",
)


class SempNotes(Struct, forbid_unknown_fields=True):
    """A tenant's stored attributes. Applying a command never depends on their values.

    A snapshot stores this structure as it is.
    """

    revision: int = 0
    kinds: dict[str, dict[str, Attributes]] = {}

    def of(self, kind: str) -> dict[str, Attributes]:
        return self.kinds.get(kind, {})

    @property
    def is_replay_log_shut(self) -> bool:
        return self.of("replay-log").get("", {}).get("egressEnabled") is False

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

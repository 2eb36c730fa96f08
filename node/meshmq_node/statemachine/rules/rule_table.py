"""A tenant's rules with their parts, and the topics that it has seen."""

from copy import copy
from typing import cast

from msgspec import Struct, field
from msgspec.structs import replace

from meshmq_node.statemachine.rules.parts import SHAPES, Kind, Part, Rule


def behaviour_of(part: Part | None) -> Part | None:
    """A part without the settings that make no difference to any event."""
    return part and replace(part, description="", local=False)


class Progress(Struct, forbid_unknown_fields=True):
    """What a rule has done since it was made."""

    event_filtered: int = 0
    payload_filtered: int = 0
    published: int = 0
    posted: int = 0
    dead_lettered: int = 0
    requests: int = 0
    failed_requests: int = 0
    problem: str = ""
    problem_ms: int = 0
    is_held_up: bool = False
    # The receiver whose outage is the problem. The outage ends when it answers again.
    receiver: str = ""

    def end_outage(self) -> None:
        self.problem, self.problem_ms, self.is_held_up, self.receiver = "", 0, False, ""


class RuleTable(Struct, forbid_unknown_fields=True):
    """A tenant's rules and their parts. A snapshot stores this structure as it is."""

    parts: dict[Kind, dict[str, Part]] = field(
        default_factory=lambda: {kind: {} for kind in SHAPES}
    )
    progress: dict[str, Progress] = {}
    # Each topic's count and last time. The one that has been quiet for longest comes first.
    seen: dict[bytes, tuple[int, int]] = {}

    @property
    def rules(self) -> dict[str, Rule]:
        return cast(dict[str, Rule], self.parts["rule"])

    def users_of(self, kind: Kind, name: str) -> list[str]:
        return sorted(
            user for user, rule in self.rules.items() if (kind, name) in rule.references()
        )

    def rules_consuming(self, queue: str) -> list[str]:
        return sorted(name for name, rule in self.rules.items() if rule.queue_name(name) == queue)

    def capture(self) -> "RuleTable":
        return RuleTable(
            {kind: dict(parts) for kind, parts in self.parts.items()},
            {name: copy(progress) for name, progress in self.progress.items()},
            dict(self.seen),
        )

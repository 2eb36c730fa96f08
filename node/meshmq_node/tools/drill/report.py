"""What a drill found, as JSON and as text."""

from dataclasses import asdict, dataclass, field
from typing import Any

from meshmq_node.tools.drill.ledger import Counts
from meshmq_node.tools.drill.pause_timer import Pauses


@dataclass(frozen=True, slots=True)
class Event:
    """A fault that the drill caused or, on an existing mesh, a pause that it observed."""

    at_s: float
    fault: str
    description: str
    pauses: Pauses

    def document(self) -> dict[str, Any]:
        pauses = self.pauses
        return {
            "at_s": round(self.at_s, 2),
            "fault": self.fault,
            "description": self.description,
            "publish_pause_ms": _longest_ms(pauses.publish),
            "delivery_pause_ms": _longest_ms(pauses.delivery),
            "takeover_ms": _longest_ms(pauses.takeover),
        }

    def row(self) -> list[str]:
        tables = self.pauses.publish, self.pauses.delivery, self.pauses.takeover
        times = ("-" if (ms := _longest_ms(table)) is None else f"{ms:,} ms" for table in tables)
        return [f"{self.at_s:.1f} s", self.description, *times]

    def summary(self) -> str:
        _, description, publish, _, takeover = self.row()
        handover = "" if takeover == "-" else f", a consumer took over after {takeover}"
        return f"{description}: publishing paused {publish}{handover}"


@dataclass(slots=True)
class Report:
    seed: int | None
    seconds: float
    counts: Counts
    timeline: list[Event]
    problems: list[str] = field(default_factory=list)
    logs: str | None = None

    @property
    def passed(self) -> bool:
        return not self.counts.violations and not self.problems

    def document(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            **asdict(self.counts),
            "seed": self.seed,
            "seconds": round(self.seconds, 1),
            "timeline": [event.document() for event in self.timeline],
            "problems": self.problems,
            "logs": self.logs,
        }

    def timeline_table(self) -> list[list[str]]:
        heading = ["TIME", "FAULT", "PUBLISH PAUSE", "DELIVERY PAUSE", "TAKEOVER"]
        return [heading, *(event.row() for event in self.timeline)]

    def counts_table(self) -> list[list[str]]:
        return [[name, f"{count:,}"] for name, count in asdict(self.counts).items()]


def _longest_ms(by_site: dict[str, float]) -> int | None:
    return round(max(by_site.values()) * 1000) if by_site else None

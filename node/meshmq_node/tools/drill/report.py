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


@dataclass(frozen=True, slots=True)
class RegionLoss:
    """What became of one load, during which a region was destroyed and its standby promoted."""

    mode: str
    destroyed: list[str]
    promoted: str
    missing: int  # Accepted messages that a queue lacked after the promotion, before any salvage.
    salvaged: int
    counts: Counts

    def document(self) -> dict[str, Any]:
        fields = asdict(self)
        counts: dict[str, Any] = fields.pop("counts")
        return fields | counts


@dataclass(slots=True)
class Report:
    seed: int | None
    seconds: float
    counts: Counts
    timeline: list[Event]
    problems: list[str] = field(default_factory=list)
    regions: list[RegionLoss] = field(default_factory=list)
    logs: str | None = None

    @property
    def passed(self) -> bool:
        return not self.counts.violations and not self.problems

    def followed_by(self, later: "Report") -> "Report":
        """Add a later part of the same drill, whose times count from the same start."""
        return Report(
            self.seed,
            later.seconds,
            self.counts + later.counts,
            self.timeline + later.timeline,
            self.problems + later.problems,
            self.regions + later.regions,
        )

    def document(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            **asdict(self.counts),
            "seed": self.seed,
            "seconds": round(self.seconds, 1),
            "timeline": [event.document() for event in self.timeline],
            "regions": [loss.document() for loss in self.regions],
            "problems": self.problems,
            "logs": self.logs,
        }

    def tables(self) -> list[list[list[str]]]:
        timeline = (
            self.timeline_table() if self.timeline else [["No pause and no takeover was seen."]]
        )
        return [timeline, *([self.regions_table()] if self.regions else []), self.counts_table()]

    def timeline_table(self) -> list[list[str]]:
        heading = ["TIME", "FAULT", "PUBLISH PAUSE", "DELIVERY PAUSE", "TAKEOVER"]
        return [heading, *(event.row() for event in self.timeline)]

    def regions_table(self) -> list[list[str]]:
        names = "accepted", "missing", "salvaged", "lost", "duplicated", "reordered"
        losses = [loss.document() for loss in self.regions]
        rows = [[each["mode"], *(f"{each[name]:,}" for name in names)] for each in losses]
        return [["REGION LOST IN", *(name.upper() for name in names)], *rows]

    def counts_table(self) -> list[list[str]]:
        return _rows(asdict(self.counts))


@dataclass(slots=True)
class TransactionReport:
    seed: int
    seconds: float
    counts: dict[str, int]
    transactions: dict[str, int]  # By their outcome, as the worker saw it.
    kills: dict[str, int]  # By their victims.
    kills_in_commits: dict[str, int]
    problems: list[str]  # Any violation among the counts is here too.
    logs: str | None = None

    @property
    def passed(self) -> bool:
        return not self.problems

    def document(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            **self.counts,
            "transactions": self.transactions,
            "kills": [
                {"victims": victims, "count": count, "in_commit": self.kills_in_commits[victims]}
                for victims, count in sorted(self.kills.items())
            ],
            "seed": self.seed,
            "seconds": round(self.seconds, 1),
            "problems": self.problems,
            "logs": self.logs,
        }

    def tables(self) -> list[list[list[str]]]:
        kills = [
            [victims, f"{count:,}", f"{self.kills_in_commits[victims]:,}"]
            for victims, count in sorted(self.kills.items())
        ]
        return [
            [["KILLED", "TIMES", "IN A COMMIT"], *kills],
            [["OUTCOME", "TRANSACTIONS"], *_rows(self.transactions)],
            _rows(self.counts),
        ]


def _rows(counts: dict[str, int]) -> list[list[str]]:
    return [[name.replace("_", " "), f"{count:,}"] for name, count in counts.items()]


def _longest_ms(by_site: dict[str, float]) -> int | None:
    return round(max(by_site.values()) * 1000) if by_site else None

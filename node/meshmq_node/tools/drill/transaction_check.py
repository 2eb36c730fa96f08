"""The transaction drill's messages, and the check of what arrived. No I/O.

The check takes nothing from the worker: it compares the destination with what the source was given.
"""

from meshmq_node.tools.drill.number_set import NumberSet
from meshmq_node.tools.drill.transaction_worker import number_of

_FINDINGS_MAX = 20
_REPEATS = 12
# A transaction of over 1 MiB takes several entries of the log, so a kill can fall between them.
_LARGE_REPEATS = 140_000
_LARGE_ONE_IN = 5000


def body_of(number: int) -> bytes:
    is_large = number % _LARGE_ONE_IN == _LARGE_ONE_IN // 2
    return number.to_bytes(8) * (_LARGE_REPEATS if is_large else _REPEATS)


class Arrivals:
    """Is given the destination's messages in order, and expects each of 0 to `count` - 1 once."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._seen = NumberSet()
        self._violations = dict.fromkeys(("duplicated", "reordered", "invented"), 0)
        self._findings: list[str] = []

    def add(self, body: bytes) -> None:
        number = number_of(body)
        if number >= self._count or body != body_of(number):
            self._found("invented", f"A body arrived that nobody sent: {body[:16]!r}.")
        elif number in self._seen:
            self._found("duplicated", f"Number {number:,} arrived again.")
        else:
            if number < self._seen.end:
                self._found("reordered", f"Number {number:,} came after {self._seen.end - 1:,}.")
            self._seen.add(number)

    def counts(self) -> dict[str, int]:
        arrived = len(self._seen)
        return {"arrived": arrived, "lost": self._count - arrived, **self._violations}

    def findings(self) -> list[str]:
        """Return the first violations, in words. There are none only if all is well."""
        start, end = next(self._seen.runs(), (0, 0))
        missing = 0 if start else end
        lost = [f"Number {missing:,} is the first that never arrived."]
        return (lost if missing < self._count else []) + self._findings

    def _found(self, kind: str, finding: str) -> None:
        self._violations[kind] += 1
        if len(self._findings) < _FINDINGS_MAX:
            self._findings.append(finding)

"""Writes down management changes and refusals: in the node's log, and in the site's own record."""

from collections import deque

import structlog

from node.broker.commands import Audit
from node.broker.users import AuditEntry
from node.core import Core

log = structlog.get_logger()

# Of each kind. Anyone can cause them, so they must not be able to fill a disk.
_REFUSALS_PER_S_MAX = 20
_REFUSALS_AT_ONCE_MAX = 200
_TEXT_MAX = 300
_UNSENT_MAX = 500


class Auditor:
    def __init__(self, core: Core) -> None:
        self._core = core
        # Without a quorum they wait. The kinds are apart, so that a flood of one hides no other.
        self._unsent: dict[str, deque[AuditEntry]] = {}
        self._second = 0
        self._owed: dict[str, int] = {}  # By kind: those written, less what time has allowed.
        self._left_out = 0

    def change(self, tenant: str, user: str, source: str, action: str, outcome: str) -> None:
        """With no tenant, only the operator sees it."""
        self._write("change", tenant, user, source, action, outcome)

    def refusal(
        self, kind: str, tenant: str, user: str, source: str, action: str, reason: str
    ) -> None:
        self._start_second()
        if (owed := self._owed.get(kind, 0)) < _REFUSALS_AT_ONCE_MAX:
            self._owed[kind] = owed + 1
            self._write(kind, tenant, user, source, action, reason)
        else:
            self._left_out += 1

    def step(self) -> None:
        self._start_second()
        while self._unsent and self._core.has_quorum and not self._core.batcher.is_full:
            self._core.batcher.submit(Audit(list(self._unsent.pop(next(iter(self._unsent))))))

    def _start_second(self) -> None:
        if (second := int(self._core.clock.now)) != self._second:
            allowed = max(second - self._second, 0) * _REFUSALS_PER_S_MAX
            self._owed = {kind: max(owed - allowed, 0) for kind, owed in self._owed.items()}
            self._second, left_out, self._left_out = second, self._left_out, 0
            if left_out:
                self._write("omitted", "", "", "", f"{left_out:,} more refusals", "")

    def _write(self, kind: str, *texts: str) -> None:
        # Text from a URL may hold lone surrogates, which nothing could encode.
        safe = [each[:_TEXT_MAX].encode(errors="backslashreplace").decode() for each in texts]
        entry = AuditEntry(self._core.clock.wall_ms, self._core.me.name, kind, *safe)
        self._unsent.setdefault(kind, deque(maxlen=_UNSENT_MAX)).append(entry)
        facts = dict(zip(("tenant", "user", "source", "action", "outcome"), safe, strict=True))
        (log.info if kind == "change" else log.warning)("audit", kind=kind, **facts)

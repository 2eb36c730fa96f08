"""Writes down management changes and refusals: in the node's log, and in the site's own record."""

import structlog

from node.broker.commands import Audit
from node.broker.users import AuditEntry
from node.core import Core

log = structlog.get_logger()

_REFUSALS_PER_S_MAX = 20  # Anyone can cause them, so they must not be able to fill a disk.
_TEXT_MAX = 300


class Auditor:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._unsent: list[AuditEntry] = []
        self._second = 0
        self._refusals = 0  # In that second.

    def change(self, tenant: str, user: str, source: str, action: str, outcome: str) -> None:
        """With no tenant, only the operator sees it."""
        self._write("change", tenant, user, source, action, outcome)

    def refusal(
        self, kind: str, tenant: str, user: str, source: str, action: str, reason: str
    ) -> None:
        self._turn()
        self._refusals += 1
        if self._refusals <= _REFUSALS_PER_S_MAX:
            self._write(kind, tenant, user, source, action, reason)

    def step(self) -> None:
        self._turn()
        if self._unsent:
            unsent, self._unsent = self._unsent, []
            if self._core.has_quorum and not self._core.batcher.is_full:
                self._core.batcher.submit(Audit(unsent))

    def _turn(self) -> None:
        if (second := int(self._core.clock.now)) != self._second:
            left_out, self._second, self._refusals = self._refusals - _REFUSALS_PER_S_MAX, second, 0
            if left_out > 0:
                self._write("omitted", "", "", "", f"{left_out:,} more refusals", "")

    def _write(self, kind: str, *texts: str) -> None:
        # Text from a URL may hold lone surrogates, which nothing could encode.
        safe = [each[:_TEXT_MAX].encode(errors="backslashreplace").decode() for each in texts]
        entry = AuditEntry(self._core.clock.wall_ms, self._core.me.name, kind, *safe)
        self._unsent.append(entry)
        facts = dict(zip(("tenant", "user", "source", "action", "outcome"), safe, strict=True))
        (log.info if kind == "change" else log.warning)("audit", kind=kind, **facts)

"""Records management changes and refusals, in the node's log and in the site's audit trail."""

from collections import deque
from collections.abc import Callable

import structlog
from msgspec.structs import replace

from meshmq_node.cluster.admission import Done
from meshmq_node.cluster.batching import Batcher
from meshmq_node.cluster.change_requests import ChangeRequest
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.gateway.security.login import Login
from meshmq_node.statemachine.access.users import AuditEntry
from meshmq_node.statemachine.commands import Audit, Command
from meshmq_node.statemachine.effects import Result, is_change

log = structlog.get_logger()

# These limits apply to each kind of refusal. Anyone can cause refusals, so they must not be able to
# fill a disk.
_REFUSALS_PER_S_MAX = 20
_REFUSALS_AT_ONCE_MAX = 200
# An application may declare and delete in a loop, which must not push administrators' changes out
# of the trail.
_DECLARATIONS_AT_ONCE_MAX = 500
_SECONDS_PER_DECLARATION = 10
_TEXT_MAX = 300
_UNSENT_MAX = 500
_LOGGED = "kind", "tenant", "user", "source", "action", "outcome"

DONE = "done"


class Auditor:
    def __init__(
        self,
        status: NodeStatus,
        batcher: Batcher,
        new_request: Callable[[AuditEntry | None], ChangeRequest],
    ) -> None:
        self._status = status
        self._batcher = batcher
        self._new_request = new_request
        # Entries wait here while there is no quorum. Each kind has its own queue, so that a flood
        # of one kind cannot push out another. With each entry is the log index that had been
        # applied when it was written, or None if its tenant did not exist then.
        self._unsent: dict[str, deque[tuple[AuditEntry, int | None]]] = {}
        self._second = 0
        self._recent_counts: dict[str, int] = {}  # A leaky bucket for each kind of refusal.
        self._omitted = 0
        self._declarations_until = 0.0  # When the leaky bucket of declarations will be empty.
        self._omitted_declarations = 0

    def open_change(self, tenant: str, user: str, source: str, action: str) -> ChangeRequest:
        """Start an audited change. If `tenant` is empty, only the operator sees the entry."""
        return self._new_request(self._entry("change", tenant, user, source, action, DONE))

    def close_change(self, request: ChangeRequest, outcome: str) -> None:
        """Log how a request ended. A successful change is already in the site's audit trail."""
        request.is_answered = True
        if request.audit is not None:
            entry = replace(request.audit, time_ms=self._status.clock.wall_ms, outcome=outcome)
            self._write(entry, is_recorded=request.is_audited and outcome == DONE)

    def commit_declaration(
        self,
        login: Login,
        command: Command,
        action: str | None,
        done: Done,
        *,
        may_destroy: bool = False,
    ) -> None:
        """Commit a client's change to a queue or an exchange, and audit it if it has an `action`.

        Clients may make very many, so only one that may destroy messages is sure of an entry.
        """
        entry = None
        if action is not None and (may_destroy or self._has_room_for_declaration):
            entry = self._entry("change", login.tenant, login.user, login.source, action, DONE)
        request = self._new_request(entry)
        request.source = login.client  # It keeps its place among the client's messages.

        def answered(result: Result) -> None:
            if action is not None and is_change(command, result):
                self.close_change(request, DONE)
                self._count_declaration(is_audited=request.is_audited)
            done(result)

        request.commit(command, answered)

    @property
    def _has_room_for_declaration(self) -> bool:
        owed_s = self._declarations_until - self._status.clock.now
        return owed_s < _DECLARATIONS_AT_ONCE_MAX * _SECONDS_PER_DECLARATION

    def _count_declaration(self, *, is_audited: bool) -> None:
        if not is_audited:
            self._omitted_declarations += 1
        elif self._has_room_for_declaration:
            start = max(self._declarations_until, self._status.clock.now)
            self._declarations_until = start + _SECONDS_PER_DECLARATION

    def refusal(
        self, kind: str, tenant: str, user: str, source: str, action: str, reason: str
    ) -> None:
        self._start_second()
        if (recent := self._recent_counts.get(kind, 0)) < _REFUSALS_AT_ONCE_MAX:
            self._recent_counts[kind] = recent + 1
            self._write(self._entry(kind, tenant, user, source, action, reason))
        else:
            self._omitted += 1

    def step(self) -> None:
        self._start_second()
        while self._unsent and self._status.has_quorum and not self._batcher.is_full():
            unsent = self._unsent.pop(next(iter(self._unsent)))
            self._batcher.submit(Audit([self._scoped(*each) for each in unsent]))

    def _scoped(self, entry: AuditEntry, index: int | None) -> AuditEntry:
        """Give a deleted tenant's entry to the operator, so no new tenant of that name reads it."""
        is_orphan = index is not None and not self._status.state.has_tenant_since(
            entry.tenant, index
        )
        return entry.for_operator() if is_orphan else entry

    def _start_second(self) -> None:
        if (second := int(self._status.clock.now)) != self._second:
            allowed = max(second - self._second, 0) * _REFUSALS_PER_S_MAX
            self._recent_counts = {
                kind: max(recent - allowed, 0) for kind, recent in self._recent_counts.items()
            }
            self._second, omitted, self._omitted = second, self._omitted, 0
            if omitted:
                self._write(self._entry("omitted", "", "", "", f"{omitted:,} more refusals", ""))
            if self._omitted_declarations and self._has_room_for_declaration:
                action = f"{self._omitted_declarations:,} more declarations and deletions"
                self._omitted_declarations = 0
                self._write(self._entry("omitted", "", "", "", action, ""))

    def _entry(self, kind: str, *texts: str) -> AuditEntry:
        # Text from a URL may hold lone surrogates, which nothing could encode.
        safe = [each[:_TEXT_MAX].encode(errors="backslashreplace").decode() for each in texts]
        return AuditEntry(self._status.clock.wall_ms, self._status.me.name, kind, *safe)

    def _write(self, entry: AuditEntry, *, is_recorded: bool = False) -> None:
        if not is_recorded:
            index = (
                self._status.applied_index if entry.tenant in self._status.state.tenants else None
            )
            self._unsent.setdefault(entry.kind, deque(maxlen=_UNSENT_MAX)).append((entry, index))
        facts = {name: getattr(entry, name) for name in _LOGGED}
        (log.info if entry.kind == "change" else log.warning)("audit", **facts)

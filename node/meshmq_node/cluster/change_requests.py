"""Submits the commands of one management request, with a deadline and an audit entry.

Each command also says how much of the log the request had seen, so that the state machine can
refuse a command that arrives late.
"""

import structlog
from msgspec.structs import asdict, replace

from meshmq.errors import Problem
from meshmq.units import format_time
from meshmq_node.cluster.admission import ClientKey, Done
from meshmq_node.cluster.batching import Batcher
from meshmq_node.cluster.log_view import DEADLINE_S, LogView, ObservedLog
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.cluster.upgrades import Upgrade
from meshmq_node.statemachine import commands, formats
from meshmq_node.statemachine.access.users import AuditEntry
from meshmq_node.statemachine.apply import late_commands
from meshmq_node.statemachine.effects import Result, is_change

log = structlog.get_logger()

NO_QUORUM = Problem(
    "no-quorum",
    "This node has not caught up with a majority of its site. Nothing was stored or changed.",
    "Try another node, or start the site's missing nodes.",
)


class ChangeRequest:
    """Create this when the request arrives. `audit` is recorded once, with the first change."""

    def __init__(
        self,
        status: NodeStatus,
        view: LogView,
        batcher: Batcher,
        upgrade: Upgrade,
        audit: AuditEntry | None = None,
    ) -> None:
        # The last command's deadline. Site version 1 has no deadlines.
        self.deadline_ms: int | None = None
        self.is_audited = False
        self.is_answered = False
        # The caller's conditions apply only to the first change, because that change would itself
        # make them false.
        self.precondition: commands.Precondition | None = None
        self.discard_max: int | None = None
        self._status = status
        self._batcher = batcher
        self._upgrade = upgrade
        self.audit = audit
        # Management requests queue for the log separately from every tenant's clients.
        self.source: ClientKey = "", audit.tenant if audit else ""
        self._observed = ObservedLog(view)

    def catch_up(self, done: Done) -> None:
        """Call back once this node has applied every change that the site has answered."""
        sent_at = self._status.clock.now

        def answered(result: Result) -> None:
            self._observed.answered(sent_at)
            done(result)

        self._batcher.submit(commands.Barrier(), answered, source=self.source)

    def commit(self, command: commands.Command, done: Done) -> None:
        is_conditional = self.precondition is not None or self.discard_max is not None
        if not self._status.has_caught_up:  # The node does not yet know the site's version or time.
            done(NO_QUORUM)
        elif self._status.state.version > 1 or not is_conditional:
            self._submit(command, done)
        else:
            self.catch_up(lambda _: self._check_and_submit(command, done))

    def _check_and_submit(self, command: commands.Command, done: Done) -> None:
        """Site version 1 cannot store conditions, so the node checks them as late as it can."""
        if problem := late_commands.unmet_condition(self._status.state, self._guard(), command):
            done(problem)
        elif self.is_answered:  # The caller has given up, and the change has no deadline.
            done(late_commands.DEADLINE_PASSED)
        else:
            self._submit(command, done)

    def _guard(self) -> commands.Guard:
        guard = self._observed.guard(None if self.is_audited else self.audit)
        return replace(guard, precondition=self.precondition, discard_max=self.discard_max)

    def _submit(self, command: commands.Command, done: Done) -> None:
        sent_at, guard = self._status.clock.now, self._guard()
        is_guarded = self._status.state.version > 1

        def answered(result: Result) -> None:
            self._observed.answered(sent_at)
            is_late = result in (late_commands.DEADLINE_PASSED, late_commands.OBJECT_REPLACED)
            if is_late and self._observed.may_repeat():
                self.commit(command, done)
                return
            if is_change(command, result):
                self.precondition = self.discard_max = None
                if guard.audit is not None:
                    self._record_change(guard.audit, is_recorded=is_guarded)
            done(result)

        try:
            self._batcher.submit(command, answered, source=self.source, guard=guard)
        except formats.NotStorable as feature:
            done(self._upgrade.unfinished(str(feature)))
        else:
            self.deadline_ms = guard.deadline_ms if is_guarded else None

    def timed_out(self) -> Problem:
        """Return the problem for a caller that has waited `DEADLINE_S` with no answer."""
        message = (
            f"The site did not answer within {DEADLINE_S:g} s, "
            "so the change may or may not have been made."
        )
        if self.deadline_ms is None:
            message += " Until the site's upgrade is finished, it may also be made at any time."
        else:
            deadline = format_time(self.deadline_ms)
            message += f" Its deadline is {deadline} by the site's clock, and then it is void."
        remedy = "Ask a node that has a quorum whether it was made, before you repeat it."
        return Problem("outcome-unknown", message, remedy)

    def _record_change(self, entry: AuditEntry, *, is_recorded: bool) -> None:
        self.is_audited = True
        if not is_recorded:
            now_ms = self._status.clock.wall_ms
            self._batcher.submit(commands.Audit([replace(entry, time_ms=now_ms)]))
        if self.is_answered:
            log.info("applied a change after its caller's time-out", **asdict(entry))

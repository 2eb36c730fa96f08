"""Collects what a worker did with the messages of one epoch, and reports it to the site's log."""

from collections.abc import Callable

from meshmq.errors import InvalidInput
from meshmq.templates.bodies import unusable
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.rules.commands import Claim, Report

_DEAD_LETTERS_MAX = 1000  # The most in one Report, because a command is applied without a break.


class ReceiverFailure(InvalidInput):
    """A message is dead-lettered because its receiver is failing, not because it is faulty."""

    def __init__(self, receiver: str, reason: str, problem: str) -> None:
        super().__init__(unusable(reason, problem).problem)
        self.receiver = receiver


class OutcomeReporter:
    """Builds one Report command at a time. `flush` submits it, unless it is empty."""

    def __init__(self, claim: Claim, queue: Queue, submit: Callable[[Report], None]) -> None:
        self.claim = claim
        self.queue = queue
        self._submit = submit
        self._report = Report(claim)
        self._runs: list[tuple[int, bytearray]] = []
        self._is_empty = True

    @property
    def _changed_report(self) -> Report:
        """Return the report for writing to, and mark it as needing a flush."""
        self._is_empty = False
        return self._report

    def finish(self, start: int, fates: bytes | bytearray) -> None:
        """Record finished messages. `fates` has one byte for each sequence from `start` on."""
        self._is_empty = False
        if self._runs and self._runs[-1][0] + len(self._runs[-1][1]) == start:
            self._runs[-1][1].extend(fates)
        else:
            self._runs.append((start, bytearray(fates)))

    def dead_letter(self, sequence: int, error: InvalidInput) -> None:
        self._changed_report.dead.append((sequence, error.code.removeprefix("invalid-")))
        receiver = error.receiver if isinstance(error, ReceiverFailure) else ""
        problem = f"A message was dead-lettered. {error.problem.message}"
        self.report_problem(problem, is_held_up=False, receiver=receiver)
        if len(self._report.dead) >= _DEAD_LETTERS_MAX:
            self.flush()

    def report_problem(self, problem: str, *, is_held_up: bool, receiver: str = "") -> None:
        report = self._changed_report
        report.problem, report.is_held_up, report.receiver = problem, is_held_up, receiver
        report.recovered = [each for each in report.recovered if each != receiver]

    def record_recovery(self, receiver: str) -> None:
        self._changed_report.recovered.append(receiver)

    def count_request(self, *, has_failed: bool) -> None:
        self._changed_report.requests += 1
        self._report.failed_requests += has_failed

    def is_wanted(self, sequence: int) -> bool:
        """Whether a message that has been waiting should still be sent.

        The message may have expired, in which case it is released here, or an operator may have
        removed it.
        """
        if self.queue.expired.count and sequence in self.queue.expired:
            self._changed_report.released.append(sequence)
            return False
        return sequence in self.queue.in_flight

    def flush(self) -> None:
        if not self._is_empty:
            self._report.finished = [(start, bytes(fates)) for start, fates in self._runs]
            self._submit(self._report)
            self._report, self._runs, self._is_empty = Report(self.claim), [], True

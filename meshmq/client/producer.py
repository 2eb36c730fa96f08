"""A client's unanswered messages: numbering, the window, resending and time-outs."""

import asyncio
import os
from collections import deque
from collections.abc import Iterator
from typing import Any, Final

from meshmq import envelope, wire
from meshmq.client.commit import Commit, Receipt
from meshmq.errors import Problem, body_too_large, error_for, outcome_unknown

# The limits on what is sent and unanswered. The rest of the window waits in the client.
_SENT_MESSAGES_MAX: Final = wire.UNANSWERED_MAX
_SENT_BYTES_MAX: Final = 8 * 2**20
_FRAME_BYTES_MAX: Final = wire.ENVELOPES_BYTES_MAX

_DIRECT_RECEIPT: Final = Receipt(None, 0, 0)
_new_tuple: Final[Any] = tuple.__new__  # It makes a Receipt in half the time that the class does.


class _Pending:
    __slots__ = ("commit", "envelope", "future", "mode", "sent_at", "since")

    def __init__(
        self,
        packed: bytes,
        mode: tuple[bool, bool],
        future: "asyncio.Future[Receipt] | None",
        now: float,
        commit: Commit | None = None,
    ) -> None:
        """A transaction's message has its `commit` in place of a future."""
        self.commit = commit
        self.envelope = packed
        self.mode = mode  # (persistent, mandatory)
        self.future = future
        self.since = now
        self.sent_at: float | None = None


class Producer:
    def __init__(self, messages_max: int, bytes_max: int) -> None:
        self.id = os.urandom(16)
        self._messages_max = messages_max
        self._bytes_max = bytes_max
        self._floor = 0  # The sequence of the first unanswered persistent message.
        self._sent: deque[_Pending] = deque()
        self._unsent: deque[_Pending] = deque()
        self._bytes = 0
        self._sent_bytes = 0
        self._progress_at = 0.0

    def __len__(self) -> int:
        return len(self._sent) + len(self._unsent)

    @property
    def awaits_receipts(self) -> bool:
        return bool(self._sent)

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    @property
    def is_full(self) -> bool:
        count = len(self._sent) + len(self._unsent)
        return count >= self._messages_max or self._bytes >= self._bytes_max

    def add(
        self, packed: bytes, mode: tuple[bool, bool], future: "asyncio.Future[Receipt]", now: float
    ) -> None:
        self._unsent.append(_Pending(packed, mode, future, now))
        self._bytes += len(packed)

    def add_commit(self, commit: Commit, now: float) -> None:
        for packed in commit.envelopes or [b""]:
            self._unsent.append(_Pending(packed, (True, False), None, now, commit))
            self._bytes += len(packed)

    def rewind(self) -> None:
        """Send everything unanswered again, under the same numbers."""
        self._unsent.extendleft(reversed(self._sent))
        self._sent.clear()
        self._sent_bytes = 0

    def take_frames(self, body_bytes_max: int, now: float) -> Iterator[wire.Frame]:
        unsent = self._unsent
        while unsent and self._sent_bytes < _SENT_BYTES_MAX:
            if (commit := unsent[0].commit) is not None:
                if len(self._sent) + commit.sequence_count > _SENT_MESSAGES_MAX:
                    return
                yield from self._take_commit(commit, body_bytes_max, now)
                continue
            room = min(_SENT_MESSAGES_MAX - len(self._sent), wire.MESSAGES_PER_FRAME_MAX)
            if not room:
                return
            run = [unsent.popleft()]
            mode, size = run[0].mode, len(run[0].envelope)
            while unsent and len(run) < room and unsent[0].mode == mode:
                size += len(unsent[0].envelope)
                if size > _FRAME_BYTES_MAX or unsent[0].commit is not None:
                    break
                run.append(unsent.popleft())
            envelopes = [pending.envelope for pending in run]
            persistent, mandatory = mode
            if size > body_bytes_max:
                envelopes = _within_limit(envelopes, body_bytes_max)
            if persistent:
                sequence, age_ms = self._number(run, now)
                yield wire.Publish(sequence, self._floor, age_ms, mandatory, envelopes)
            else:
                # A direct send is no progress for unanswered persistent messages.
                if not self._sent:
                    self._progress_at = now
                for pending, packed in zip(run, envelopes, strict=True):
                    if packed:
                        self._accept(pending, _DIRECT_RECEIPT)
                    else:
                        size = _body_bytes(pending.envelope)
                        self._refuse(pending, body_too_large(size, body_bytes_max))
                if envelopes := [packed for packed in envelopes if packed]:
                    yield wire.PublishDirect(envelopes)

    def _take_commit(self, commit: Commit, body_bytes_max: int, now: float) -> list[wire.Frame]:
        """The caller must send all of these frames, or none, on one connection."""
        run = [self._unsent.popleft() for _ in range(commit.sequence_count)]
        sequence, age_ms = self._number(run, now)
        staged = commit.frames(_within_limit(commit.envelopes, body_bytes_max))
        return [*staged, wire.Commit(sequence, self._floor, age_ms)]

    def _number(self, run: list[_Pending], now: float) -> tuple[int, int]:
        """Count messages as sent. Returns the first one's sequence, and its age."""
        sequence, first_sent_at = self._floor + len(self._sent), run[0].sent_at
        for pending in run:
            self._sent_bytes += len(pending.envelope)
            if pending.sent_at is None:
                pending.sent_at = now
        self._sent.extend(run)
        age_ms = 0 if first_sent_at is None else max(int((now - first_sent_at) * 1000), 1)
        return sequence, age_ms

    def answer(self, outcome: wire.Outcome, now: float) -> None:
        """Settle the messages that an outcome covers. A node answers in sequence."""
        if outcome.sequence > self._floor:
            return
        self._progress_at = now
        prefix, ordinal = f"{outcome.incarnation}-{outcome.index}-", outcome.ordinal
        problem, queues, sites = outcome.problem, outcome.queues, outcome.sites
        start = self._floor - outcome.sequence  # Earlier messages have timed out.
        for offset in range(start, min(outcome.count, start + len(self._sent))):
            pending = self._sent.popleft()
            self._floor += 1
            self._sent_bytes -= len(pending.envelope)
            if problem is None:
                fields = prefix + str(ordinal + offset), queues, sites
                self._accept(pending, _new_tuple(Receipt, fields))
            else:
                self._refuse(pending, problem)

    def expire(self, now: float, timeout: float, cause: str = "") -> None:
        """Fail the messages older than the time-out, unless some answer came within it."""
        if now - self._progress_at < timeout:
            return
        while self and now - (self._sent or self._unsent)[0].since >= timeout:
            self._abandon_oldest(cause or f"No node answered within {timeout:g} s")

    def abandon(self, cause: str) -> None:
        while self:
            self._abandon_oldest(cause)

    def _abandon_oldest(self, cause: str) -> None:
        if self._sent:
            pending = self._sent.popleft()
            self._sent_bytes -= len(pending.envelope)
        else:
            pending = self._unsent.popleft()
        if pending.sent_at is None:
            remedy = "Check that the site is up, and publish it again."
            subject = "message" if pending.commit is None else "transaction"
            problem = Problem("not-sent", f"{cause}. The {subject} was never sent.", remedy)
        else:
            # Raising the floor keeps a late copy from being stored behind its successors.
            self._floor += 1
            problem = outcome_unknown(cause)
        self._refuse(pending, problem)

    def _accept(self, pending: _Pending, receipt: Receipt) -> None:
        self._bytes -= len(pending.envelope)
        if pending.commit is not None:
            pending.commit.accept(receipt)
        # Its caller may have cancelled the wait, which does not withdraw the message.
        elif pending.future is not None and not pending.future.done():
            pending.future.set_result(receipt)

    def _refuse(self, pending: _Pending, problem: Problem) -> None:
        self._bytes -= len(pending.envelope)
        if pending.commit is not None:
            pending.commit.refuse(problem)
        elif pending.future is not None and not pending.future.done():
            pending.future.set_exception(error_for(problem))


def _within_limit(envelopes: list[bytes], body_bytes_max: int) -> list[bytes]:
    """Put an empty envelope in place of each that this node, unlike the last, finds too large.

    It keeps the sequence number, and gets the original answer if the message was stored, or else a
    refusal.
    """
    return [
        b"" if len(each) > body_bytes_max and _body_bytes(each) > body_bytes_max else each
        for each in envelopes
    ]


def _body_bytes(packed: bytes) -> int:
    return len(packed) - envelope.body_start(packed)

"""A transaction on its way to the site: its frames, and the answers that it has had. No I/O."""

from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

from meshmq import wire
from meshmq.envelope_bytes import split_by_size
from meshmq.errors import Problem, outcome_unknown

_PARTLY_KNOWN = outcome_unknown("The site remembers only a part of the transaction")


class Receipt(NamedTuple):
    """Proof that a message was accepted.

    `id` is the message's id. `queues` is how many queues of this site it matched, and `sites` how
    many other sites. For a direct message they are None, 0 and 0.
    """

    id: str | None
    queues: int
    sites: int


class Commit:
    """It has a producer sequence for each message, or just one if it only acknowledges."""

    def __init__(
        self,
        envelopes: list[bytes],
        mandatory: list[bool],
        acks: list[wire.StageAcks],
        done: Callable[[list[Receipt] | Problem], None],
    ) -> None:
        self.envelopes = envelopes
        self.sequence_count = max(len(envelopes), 1)
        self._mandatory = mandatory
        self._acks = acks
        self._done = done
        self._receipts: list[Receipt] = []
        self._problems: list[Problem] = []

    def frames(self, envelopes: list[bytes]) -> list[wire.Frame]:
        """Return what precedes the Commit frame, with `envelopes` in place of its own."""
        frames: list[wire.Frame] = [*self._acks]
        start = 0
        for is_mandatory, run in groupby(self._mandatory):
            end = start + len(list(run))
            for at in range(start, end, wire.MESSAGES_PER_FRAME_MAX):
                some = envelopes[at : min(at + wire.MESSAGES_PER_FRAME_MAX, end)]
                for fitting in split_by_size(some, wire.ENVELOPES_BYTES_MAX):
                    frames.append(wire.StageMessages(is_mandatory, fitting))
            start = end
        return frames

    def accept(self, receipt: Receipt) -> None:
        self._receipts.append(receipt)
        self._finish_if_answered()

    def refuse(self, problem: Problem) -> None:
        self._problems.append(problem)
        self._finish_if_answered()

    def _finish_if_answered(self) -> None:
        if len(self._receipts) + len(self._problems) < self.sequence_count:
            return
        if not self._problems:
            self._done(self._receipts[: len(self.envelopes)])
        elif self._problems.count(self._problems[0]) == self.sequence_count:
            self._done(self._problems[0])
        else:  # After the loss of a region, the site may know of only some of the messages.
            self._done(_PARTLY_KNOWN)

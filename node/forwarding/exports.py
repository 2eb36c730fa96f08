"""Sending one outbox: a window of messages, and all of it again if no confirmation comes."""

from collections import deque

from meshmq.envelope import Stamp
from node.bodies import Bodies
from node.broker.notes import NO_NOTE
from node.broker.sites import Outbox
from node.forwarding.letters import Export

_LETTER_BYTES = 2**17
_LETTER_MESSAGES = 1024
_WINDOW_BYTES = 8 * 2**20
_WINDOW_LETTERS = 4096
_RESEND_S = 1.0
_RESEND_MAX_S = 4.0
_SLOWEST_BYTES_PER_S = 2**18  # So that a large message on a slow link is not taken for lost.


class Exporter:
    def __init__(self, tenant: str) -> None:
        self.released = 0  # A Release or a Reclaim up to here has been submitted.
        self._tenant = tenant
        self._confirmed = 0
        self._next = 0
        self._in_flight: deque[tuple[int, int]] = deque()  # end, bytes
        self._in_flight_bytes = 0
        self._progress_at = self._report_at = 0.0
        self._patience_s = _RESEND_S

    def confirm(self, end: int, now: float) -> None:
        """The destination has committed everything before `end`."""
        if end > self._confirmed:
            self._confirmed, self._progress_at, self._patience_s = end, now, _RESEND_S
            self._next = max(self._next, end)
            while self._in_flight and self._in_flight[0][0] <= end:
                self._in_flight_bytes -= self._in_flight.popleft()[1]
        elif self._in_flight:
            allowance_s = self._in_flight[0][1] / _SLOWEST_BYTES_PER_S
            if now - self._progress_at > self._patience_s + allowance_s:
                self.rewind()
                self._patience_s = min(self._patience_s * 2, _RESEND_MAX_S)

    def rewind(self) -> None:
        self._next, self._in_flight_bytes = self._confirmed, 0
        self._in_flight.clear()

    def take_letter(
        self, outbox: Outbox, bodies: Bodies, work_max: int, now: float
    ) -> Export | None:
        stream, stream_end = outbox.oldest_stream()
        # After a time-out the destination may be full, so one letter finds out for the rest.
        letters_max = _WINDOW_LETTERS if self._patience_s == _RESEND_S else 1
        is_full = len(self._in_flight) >= letters_max or self._in_flight_bytes >= _WINDOW_BYTES
        if is_full or self._next >= stream_end:
            return None
        start, backlog = self._next, outbox.backlog
        routing, routing_end = outbox.routing_at(start)
        end = min(stream_end, routing_end, start + _LETTER_MESSAGES)
        end, _ = backlog.fit(start, end, _LETTER_BYTES)
        positions = backlog.positions(start, end)
        runs: list[tuple[Stamp, list[bytes]]] = []
        notes = {}
        while self._next < end and (not runs or bodies.work < work_max):
            note, note_end = outbox.notes.at(self._next)
            if note != NO_NOTE:
                notes[len(runs)] = note
            stamp, run = bodies.run_at(positions, self._next - start, backlog.parts.get(self._next))
            runs.append((stamp, run[: note_end - self._next]))
            self._next += len(runs[-1][1])
        if not self._in_flight:
            self._progress_at = now
        size = sum(backlog.sizes(start, self._next))
        self._in_flight.append((self._next, size))
        self._in_flight_bytes += size
        held = outbox.streams[0][1], outbox.lowest
        return Export(self._tenant, stream, start, held, runs, notes, routing)

    def take_gap_report(self, outbox: Outbox, now: float) -> Export | None:
        """For a destination that has no record of some messages, when no other will tell it so."""
        if now < self._report_at:
            return None
        self._report_at = now + _RESEND_S
        stream, first_number = outbox.streams[0]
        return Export(self._tenant, stream, outbox.lowest, (first_number, outbox.lowest), [])

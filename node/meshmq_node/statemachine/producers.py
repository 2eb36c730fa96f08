"""Remembers what became of each native client's messages, so that a resend stores nothing twice."""

from collections import OrderedDict
from dataclasses import dataclass, field

from msgspec.structs import replace

from meshmq.errors import outcome_unknown
from meshmq.wire import Outcome
from meshmq_node.statemachine.commands import ProducerSequence

PRODUCERS_MAX = 50_000
IDLE_MS_MAX = 15 * 60 * 1000
_TRANSIT_MS_MAX = 5000  # A client cannot count the time that its resend spends on the way.
_STEP_MS_MAX = 10_000

_FORGOTTEN = outcome_unknown("The site no longer remembers this message's first sending")


def doubt_exports(outcomes: list[Outcome], index: int) -> list[Outcome]:
    """Make the outcome unknown for the messages for other sites that are in later entries."""
    return [
        Outcome(each.sequence, each.count, _FORGOTTEN)
        if each.sites and each.index > index
        else each
        for each in outcomes
    ]


@dataclass(slots=True)
class Producer:
    next_sequence: int
    # A message that was first sent up to this time may have been stored, and then forgotten.
    doubt_ms: int
    active_ms: int = 0
    # Outcomes that the client may not have seen yet. They are consecutive, up to next_sequence.
    unseen: list[Outcome] = field(default_factory=list)

    def record(self, outcomes: list[Outcome]) -> None:
        if outcomes:
            self.unseen += outcomes
            self.next_sequence = outcomes[-1].sequence + outcomes[-1].count

    def record_elsewhere(self, outcome: Outcome) -> None:
        """Take on an earlier generation's answer, in case the client has yet to resend."""
        start, end = self.next_sequence, outcome.sequence + outcome.count
        if start < outcome.sequence:
            self.record([Outcome(start, outcome.sequence - start, _FORGOTTEN), outcome])
        elif start < end:
            ordinal = outcome.ordinal + start - outcome.sequence
            self.record([replace(outcome, sequence=start, count=end - start, ordinal=ordinal)])

    def recall(self, start: int, end: int) -> list[Outcome]:
        """Return the outcomes that were given to these sequences."""
        if start >= end:
            return []
        remembered = self.unseen[0].sequence if self.unseen else self.next_sequence
        found = [Outcome(start, min(remembered, end) - start, _FORGOTTEN)] * (start < remembered)
        for outcome in self.unseen:
            first, last = max(outcome.sequence, start), min(outcome.sequence + outcome.count, end)
            if first < last:
                ordinal = outcome.ordinal + first - outcome.sequence
                found.append(replace(outcome, sequence=first, count=last - first, ordinal=ordinal))
        return found

    def forget_below(self, floor: int) -> None:
        self.next_sequence = max(self.next_sequence, floor)
        seen = 0
        for outcome in self.unseen:
            if outcome.sequence + outcome.count > floor:
                break
            seen += 1
        del self.unseen[:seen]


class Producers:
    def __init__(self) -> None:
        self.by_id: OrderedDict[tuple[str, bytes], Producer] = OrderedDict()  # Least recent first.
        # Producers' times are on this clock. It follows the log's clock, but advances only a little
        # with each entry, so that a lone node whose clock leaps ahead cannot expire every producer.
        self.clock_ms = 0
        self.forgotten_ms = 0  # No forgotten producer was active after this.

    def admit(self, tenant: str, numbers: ProducerSequence, count: int, now_ms: int) -> Producer:
        key = tenant, numbers.producer
        if (producer := self.by_id.get(key)) is None:
            doubt_ms = self.forgotten_ms and self.forgotten_ms + _TRANSIT_MS_MAX
            producer = self.by_id[key] = Producer(numbers.floor, doubt_ms)
        self.by_id.move_to_end(key)
        producer.active_ms = self.clock_ms
        producer.forget_below(numbers.floor)
        start, end = producer.next_sequence, numbers.sequence + count
        first_sent_ms = max(self.clock_ms - (now_ms - numbers.since_ms), 0)
        if first_sent_ms < producer.doubt_ms and numbers.sequence <= start < end:
            producer.record([Outcome(start, end - start, _FORGOTTEN)])
        return producer

    def doubt_exports_after(self, index: int) -> None:
        """Answer "outcome unknown" to resends of messages for other sites from later entries."""
        for producer in self.by_id.values():
            producer.unseen = doubt_exports(producer.unseen, index)

    def pass_time(self, elapsed_ms: int) -> None:
        self.clock_ms += min(elapsed_ms, _STEP_MS_MAX)
        while self.by_id:
            oldest = next(iter(self.by_id.values()))
            if len(self.by_id) <= PRODUCERS_MAX and self.clock_ms - oldest.active_ms < IDLE_MS_MAX:
                return
            self.forgotten_ms = max(oldest.active_ms, 1)
            self.by_id.popitem(last=False)

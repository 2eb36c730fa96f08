"""Compares what publishers were told with what consumers were given. No I/O.

Every message is meant for every queue, and every queue is exclusive. A consumer records each
delivery here before it acknowledges it, acknowledges in order, and never returns a message.

It follows that a correct broker makes the first delivery of each message in its publisher's order,
whichever consumer gets it. An epoch (one consumer's time as the active one) starts at the oldest
unacknowledged message, and all earlier messages are recorded. A client that disconnects drops only
the last deliveries of its epoch. So the order check needs no allowance for failovers.

The duplicate check needs one allowance: a replaced consumer may get a message's first delivery,
which has no redelivered mark, after its successor has had the marked one.

Salvaged messages come after later ones, so their order is checked only against each other.
"""

import operator
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from itertools import islice
from typing import Literal, NamedTuple

from meshmq_node.tools.drill.number_set import NumberSet

PublishOutcome = Literal["accepted", "refused", "unknown"]

_FINDINGS_MAX = 20


class Delivery(NamedTuple):
    queue: str
    publisher: int
    number: int
    id: str | None
    epoch: int
    redelivered: bool
    is_salvaged: bool = False


@dataclass(frozen=True, slots=True)
class Counts:
    accepted: int
    lost: int
    duplicated: int
    reordered: int
    invented: int
    refused: int
    unknown: int
    redelivered: int

    @property
    def violations(self) -> int:
        return self.lost + self.duplicated + self.reordered + self.invented

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*map(operator.add, astuple(self), astuple(other)))


class _Sent:
    """How many messages one publisher sent, and the outcome of each."""

    def __init__(self) -> None:
        self.count = 0
        self.outcomes: defaultdict[PublishOutcome, NumberSet] = defaultdict(NumberSet)


class _Seen:
    """What one queue delivered of one publisher's messages."""

    def __init__(self) -> None:
        self.numbers = NumberSet()
        self.unmarked = NumberSet()
        self.salvaged = NumberSet()
        self.by_epoch: defaultdict[int, NumberSet] = defaultdict(NumberSet)
        self.recent_ids: OrderedDict[int, str | None] = OrderedDict()


class Ledger:
    """Records publishes and deliveries, and finds violations of the guarantees.

    Memory use grows with failovers and violations, but not with the number of messages.
    """

    def __init__(self, publishers: int, queues: Iterable[str], credit: int) -> None:
        """`credit` is how many messages a consumer may hold unacknowledged."""
        self._credit = credit
        self._sent = [_Sent() for _ in range(publishers)]
        self._seen = {queue: [_Seen() for _ in range(publishers)] for queue in queues}
        self._duplicated = self._reordered = self._unknown_bodies = self._redelivered = 0
        self._findings: list[str] = []

    def next_number(self, publisher: int) -> int:
        self._sent[publisher].count += 1
        return self._sent[publisher].count - 1

    def answered(self, publisher: int, number: int, outcome: PublishOutcome) -> None:
        self._sent[publisher].outcomes[outcome].add(number)

    def delivered_unknown_body(self, queue: str) -> None:
        self._unknown_bodies += 1
        self._add_finding(f"{queue} delivered a body that nobody published.")

    def delivered(self, delivery: Delivery) -> None:
        queue, publisher, number, message_id, epoch, redelivered, is_salvaged = delivery
        if publisher >= len(self._sent) or number >= self._sent[publisher].count:
            self.delivered_unknown_body(queue)
            return
        seen = self._seen[queue][publisher]
        in_epoch = seen.by_epoch[epoch]
        self._redelivered += redelivered
        if number not in seen.numbers:
            earlier = seen.salvaged if is_salvaged else seen.numbers
            if number < earlier.end:
                self._reordered += 1
                self._report_delivery(delivery, f"after number {earlier.end - 1}")
            seen.numbers.add(number)
            if is_salvaged:
                seen.salvaged.add(number)
            seen.recent_ids[number] = message_id
            if len(seen.recent_ids) > self._credit:
                seen.recent_ids.popitem(last=False)
        elif reason := _why_duplicate(seen, delivery):
            self._duplicated += 1
            self._report_delivery(delivery, reason)
        elif number < in_epoch.end and number not in in_epoch:
            # Another consumer received this message first, but this consumer still received it out
            # of order.
            self._reordered += 1
            self._report_delivery(delivery, f"after number {in_epoch.end - 1}")
        in_epoch.add(number)
        if not redelivered:
            seen.unmarked.add(number)

    def counts(self) -> Counts:
        """Until the queues have drained, `lost` includes what is still on its way."""
        publishers = range(len(self._sent))
        return Counts(
            accepted=self._total("accepted"),
            lost=sum(len(self._missing(publisher)) for publisher in publishers),
            duplicated=self._duplicated,
            reordered=self._reordered,
            invented=self._unknown_bodies
            + sum(len(self._refused_but_delivered(each)) for each in publishers),
            refused=self._total("refused"),
            unknown=self._total("unknown"),
            redelivered=self._redelivered,
        )

    def findings(self) -> list[str]:
        """Describe the first few violations."""
        found = self._findings.copy()
        for queue, publishers in self._seen.items():
            for publisher, seen in enumerate(publishers):
                outcomes = self._sent[publisher].outcomes
                for numbers, verdict in (
                    (outcomes["accepted"] - seen.numbers, "never delivered the accepted"),
                    (outcomes["refused"] & seen.numbers, "delivered the refused"),
                ):
                    found += (
                        f"{queue} {verdict} {_span(*run)} of publisher {publisher}."
                        for run in islice(numbers.runs(), _FINDINGS_MAX)
                    )
        return found[:_FINDINGS_MAX]

    def _total(self, outcome: PublishOutcome) -> int:
        return sum(len(sent.outcomes[outcome]) for sent in self._sent)

    def _missing(self, publisher: int) -> NumberSet:
        missing = NumberSet()
        for seen in self._seen.values():
            missing |= self._sent[publisher].outcomes["accepted"] - seen[publisher].numbers
        return missing

    def _refused_but_delivered(self, publisher: int) -> NumberSet:
        delivered = NumberSet()
        for seen in self._seen.values():
            delivered |= self._sent[publisher].outcomes["refused"] & seen[publisher].numbers
        return delivered

    def _report_delivery(self, delivery: Delivery, reason: str) -> None:
        self._add_finding(
            f"{delivery.queue} delivered number {delivery.number} of publisher "
            f"{delivery.publisher} (id {delivery.id}, epoch {delivery.epoch}) {reason}."
        )

    def _add_finding(self, finding: str) -> None:
        if len(self._findings) < _FINDINGS_MAX:
            self._findings.append(finding)


def _why_duplicate(seen: _Seen, delivery: Delivery) -> str | None:
    """Return why a repeated delivery is a duplicate, or None if it is a correct redelivery."""
    number = delivery.number
    if not delivery.redelivered:
        earlier = (numbers for epoch, numbers in seen.by_epoch.items() if epoch <= delivery.epoch)
        if number in seen.unmarked or any(number in numbers for numbers in earlier):
            return "again, without the redelivered mark"
    if number in seen.recent_ids:
        first_id = seen.recent_ids[number]
        return None if first_id == delivery.id else f"as a second copy of {first_id}"
    # A full credit window of later messages has been delivered, so this message had left the queue,
    # and only a replaced consumer can still hold it. That is why older ids need not be remembered.
    return "again, after it was acknowledged" if delivery.epoch == max(seen.by_epoch) else None


def _span(start: int, end: int) -> str:
    return f"number {start}" if end == start + 1 else f"numbers {start} to {end - 1}"

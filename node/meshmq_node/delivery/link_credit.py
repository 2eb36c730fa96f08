"""Link credit: flow control in which each delivery uses up credit, as in AMQP.

Settling a message does not give such credit back. The site is told a limit on the total that it has
ever handed to the consumer. A consumer with no credit therefore keeps no messages from the others,
and a grant is not confused by messages that are already in flight.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Generic, Protocol, TypeVar

from meshmq.wire import MessageDisposition
from meshmq_node.cluster.admission import ClientKey
from meshmq_node.cluster.batching import Batcher
from meshmq_node.statemachine.commands import Grant, Settle
from meshmq_node.statemachine.effects import CheckedOut


class _Drain(Enum):
    """The stages of a drain.

    It ends once every message that the site held when the client asked has been considered.
    """

    ASKED = auto()
    GRANTED = auto()  # Once the Grant is applied, this node knows of all those messages.
    EXAMINING = auto()  # The selector has yet to be tried on some of them.
    SENDING = auto()


@dataclass(slots=True)
class LinkCredit:
    allowance: int = 0  # How many more messages the client may be sent.
    drained: Callable[[], None] | None = None
    # The remaining fields are reset by each bind.
    received: int = 0  # Messages that the site has checked out to the consumer.
    spent: int = 0  # How many of those no longer wait to be sent.
    limit: int = 0  # The total that the site was last told it may check out.
    unanswered: int = 0  # Grants that are not yet applied.
    drain: _Drain = _Drain.ASKED
    examine_to: int = 0


class CreditedConsumer(Protocol):
    """What link credit needs of a `Binding`. It is read for each grant, not for each message."""

    number: int
    epoch: int
    link_credit: LinkCredit | None
    examined: int
    unsent: deque[CheckedOut]
    offset: int

    @property
    def is_selective(self) -> bool: ...

    @property
    def source(self) -> ClientKey: ...


Consumer = TypeVar("Consumer", bound=CreditedConsumer)


class LinkCredits(Generic[Consumer]):
    """Keeps the site's limit for each consumer equal to the credit that its client has given."""

    def __init__(self, batcher: Batcher, unexamined_end: Callable[[Consumer], int]) -> None:
        """`unexamined_end` gives the sequence a consumer's selector has yet to reach, or 0."""
        self._batcher = batcher
        self._unexamined_end = unexamined_end
        self._dirty: dict[Consumer, None] = {}
        self._draining: dict[Consumer, None] = {}

    def allow(self, binding: Consumer, count: int, drained: Callable[[], None] | None) -> None:
        if (link_credit := binding.link_credit) is not None:
            link_credit.allowance, link_credit.drained, link_credit.drain = (
                count,
                drained,
                _Drain.ASKED,
            )
            self._dirty[binding] = None

    def restart(self, binding: Consumer) -> None:
        if (link_credit := binding.link_credit) is not None:
            binding.link_credit = LinkCredit(link_credit.allowance, link_credit.drained)
            self._dirty[binding] = None

    def recount(self, binding: Consumer) -> None:
        """Call when unsent messages have been dropped from a binding."""
        if (link_credit := binding.link_credit) is not None:
            waiting = sum(len(each.positions) for each in binding.unsent) - binding.offset
            link_credit.spent = link_credit.received - waiting
            self._dirty[binding] = None

    def step(self, bindings: dict[int, Consumer]) -> bool:
        """Call after sending. Returns whether there is more to do at once."""
        due, self._dirty, self._draining = self._dirty | self._draining, {}, {}
        for binding in due:
            if (link_credit := binding.link_credit) is not None and bindings.get(
                binding.number
            ) is binding:
                self._regulate(binding, link_credit)
        return bool(self._dirty)

    def _regulate(self, binding: Consumer, link_credit: LinkCredit) -> None:
        is_asked = link_credit.drained is not None and link_credit.drain is _Drain.ASKED
        if is_asked or link_credit.limit != link_credit.spent + link_credit.allowance:
            self._grant(binding, link_credit)
            link_credit.drain = _Drain.GRANTED if is_asked else link_credit.drain
        elif not link_credit.unanswered and link_credit.received > link_credit.limit:
            # Only now is it certain that no more messages are in flight, which could overtake those
            # that are released.
            self._release_excess(binding, link_credit.received - link_credit.limit)
        if link_credit.drained is not None:
            self._draining[binding] = None
            if not link_credit.unanswered:
                self._drain(binding, link_credit, link_credit.drained)

    def _drain(
        self, binding: Consumer, link_credit: LinkCredit, drained: Callable[[], None]
    ) -> None:
        if link_credit.drain is _Drain.GRANTED:
            link_credit.examine_to = self._unexamined_end(binding)
            link_credit.drain = _Drain.EXAMINING if binding.is_selective else _Drain.SENDING
        if link_credit.drain is _Drain.EXAMINING:
            if binding.examined >= min(link_credit.examine_to, self._unexamined_end(binding)):
                # This Grant is applied after the selector's matches.
                self._grant(binding, link_credit)
                link_credit.drain = _Drain.SENDING
        elif not binding.unsent:
            link_credit.drained = None
            drained()

    def _grant(self, binding: Consumer, link_credit: LinkCredit) -> None:
        def answered(_: object) -> None:
            link_credit.unanswered -= 1
            self._dirty[binding] = None

        link_credit.limit = link_credit.spent + link_credit.allowance
        link_credit.unanswered += 1
        self._batcher.submit(
            Grant(binding.number, link_credit.limit), answered, source=binding.source
        )

    def _release_excess(self, binding: Consumer, count: int) -> None:
        """Release unsent messages, because the client has withdrawn the credit for them."""
        ranges = []
        while count:
            last = binding.unsent.pop()
            sent = 0 if binding.unsent else binding.offset
            kept = max(len(last.positions) - count, sent)
            ranges.append((last.sequence + kept, last.sequence + len(last.positions)))
            count -= len(last.positions) - kept
            if kept > sent:
                binding.unsent.append(replace(last, positions=last.positions[:kept]))
            elif sent:
                binding.offset = 0
        self._batcher.submit(
            Settle(binding.number, binding.epoch, MessageDisposition.RELEASE, ranges),
            source=binding.source,
        )
        self.recount(binding)

"""Passes the client's dispositions to their links, or to the transactions that they name.

It joins the dispositions of one read into ranges, since many clients accept messages one by one.
Each range that is settled costs a command in the log, however few messages it has.
"""

from typing import TYPE_CHECKING

from meshmq_node.protocols.amqp.channel import Channel
from meshmq_node.protocols.amqp.conditions import UNKNOWN_TRANSACTION
from meshmq_node.protocols.amqp.performatives import (
    RECEIVER,
    Accepted,
    Disposition,
    Outcome,
    TransactionalState,
)

if TYPE_CHECKING:
    from meshmq_node.protocols.amqp.transaction import Transaction


class _Range:
    def __init__(self, channel: Channel, start: int, end: int, disposition: Disposition) -> None:
        self.channel = channel
        self.start = start
        self.end = end
        self.disposition = disposition


class Settler:
    def __init__(self, transactions: dict[bytes, "Transaction"]) -> None:
        self._transactions = transactions
        self._accepted: _Range | None = None

    def add(self, channel: Channel, disposition: Disposition) -> None:
        """Call `submit` before any other kind of frame takes effect, and at the end of a read."""
        start, end = channel.deliveries_in(disposition)
        held = self._accepted
        if not disposition.settled or type(disposition.state) is not Accepted:
            self.submit()
            self._settle(channel, start, end, disposition)
        elif held is not None and held.channel is channel and held.end == start:
            held.end = end
        else:
            self.submit()
            self._accepted = _Range(channel, start, end, disposition)

    def submit(self) -> None:
        if (held := self._accepted) is not None:
            self._accepted = None
            held.channel.settle(held.start, held.end, held.disposition)

    def _settle(self, channel: Channel, start: int, end: int, disposition: Disposition) -> None:
        state, settled = disposition.state, disposition.settled
        if isinstance(state, Outcome):
            channel.settle(start, end, disposition)
        elif type(state) is TransactionalState and isinstance(state.outcome, Outcome):
            self._retire(channel, start, end, state, settled)
        elif settled:
            for transaction in self._transactions.values():
                transaction.keep_outcomes(channel, start, end)
            channel.settle(start, end, disposition)

    def _retire(
        self, channel: Channel, start: int, end: int, state: TransactionalState, settled: bool
    ) -> None:
        transaction, unsettled = self._transactions.get(state.txn_id), channel.unsettled
        for run in unsettled.take(start, end) if settled else unsettled.within(start, end):
            link = run.owner
            if channel.watch is not None:
                channel.watch.retired(run)
            if (binding := link.binding) is None:
                # No queue has these messages, so there is nothing to commit or to undo.
                channel.settle(run.start, run.end, Disposition(RECEIVER, 0, state=state.outcome))
            elif transaction is not None:
                transaction.retire(run, binding, state.outcome, settled)
            elif not settled:
                link.fail(UNKNOWN_TRANSACTION)
            elif not link.is_stopped:
                # A client may settle after a rollback with the state that the delivery last had.
                link.settle(run, Disposition(RECEIVER, 0, settled=True))

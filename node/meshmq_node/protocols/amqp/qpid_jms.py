"""Notices when Qpid JMS, after a failover, holds other messages than it has told the node.

The library rolls back the transaction that a reconnect interrupts, and can go wrong in two ways:

- It releases what it has prefetched, and still hands that to the application. It sends no outcome
  for such a stale message, so a commit would store the output and leave the input in its queue.
- If it has yet to declare a transaction on the new connection, it sends no outcome for what the
  application receives, and never releases it. Later messages pass those forgotten ones.

Either shows in frames that an application's own `rollback()` never causes. That first stops each
link, by a drain if it has credit, and afterwards grants it exactly its prefetch.
"""

from meshmq.errors import Problem
from meshmq_node.delivery.unsettled import Run
from meshmq_node.protocols.amqp.channel import Channel, Sender

STALE_PREFETCH = Problem(
    "stale-prefetch",
    "Since it reconnected, Qpid JMS has lost track of messages that it had prefetched. "
    "The transaction was rolled back, so that none is processed twice or left behind.",
    "Carry on: the messages come again.",
)


class PrefetchWatch:
    """Follows one session's consumers, from its coordinator's attach until they prove sound."""

    def __init__(self, channel: Channel) -> None:
        self.has_forgotten = False
        self._channel = channel
        self._is_first = True  # Only a connection's first transaction can be an interrupted one.
        # The oldest delivery that each link was sent before there was a transaction to take it.
        self._early = {run.owner: run.start for run in reversed(channel.unsettled.all())}
        self._used: set[Sender] = set()  # These have an outcome in the open transaction.
        self._running: set[Sender] = set()  # These were not stopped for the first rollback.
        self._unsure: set[Sender] = set()  # These had no credit then, so they needed no drain.
        self._released: set[Sender] = set()  # Those of either kind that have since released any.

    @property
    def is_finished(self) -> bool:
        return not (self._is_first or self._early or self._running or self._unsure)

    def retired(self, run: Run[Sender]) -> None:
        self._used.add(run.owner)
        if len(self._used) > 2 * self._channel.connection.links:
            self._used = {link for link in self._used if not link.is_stopped}
        oldest = self._early.pop(run.owner, run.start)
        if oldest < run.start and self._channel.unsettled.within(oldest, oldest + 1):
            self.has_forgotten = True

    def released(self, link: Sender) -> None:
        if link in self._running or link in self._unsure:
            self._released.add(link)

    def flowed(self, link: Sender, *, is_over_prefetch: bool) -> None:
        """The library counts a stale message off twice, and so grants one credit too many."""
        if link in self._unsure:
            self._unsure.remove(link)
            if is_over_prefetch:
                self._running.add(link)

    def discharged(self, *, is_rollback: bool) -> bool:
        """Returns whether the application may have put stale messages in this transaction."""
        used, self._used = self._used, set()
        is_first, self._is_first = self._is_first, False
        if is_first and is_rollback:
            for link in used.union(run.owner for run in self._channel.unsettled.all()):
                (self._running if link.is_flowing else self._unsure).add(link)
            return False
        holders = {link for link in self._released if not link.is_stopped}
        self._running &= holders
        self._unsure &= holders
        if is_rollback:  # The first was not the application's, or credit would have followed it.
            self._running |= self._unsure
            self._unsure.clear()
        is_stale = bool(self._running)
        self._running -= used  # A delivery that the node knows of comes after all the stale ones.
        return is_stale

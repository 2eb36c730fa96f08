"""Dead-letters the messages that an outbox may no longer send, a limited number in each entry."""

from meshmq.envelope_bytes import by_topic
from meshmq.spans import joined
from meshmq_node.cluster.batching import Batcher
from meshmq_node.cluster.message_reader import WORK_PER_STEP, MessageReader
from meshmq_node.federation.outbox_reader import runs_of
from meshmq_node.statemachine import commands, work
from meshmq_node.statemachine.sites.remote_sites import Outbox, Review
from meshmq_node.statemachine.state import State

_MESSAGES_MAX = 512  # The most messages that one command dead-letters.
_READ_MESSAGES_MAX = 2048  # The most messages that are read for one command.


class Sweeper:
    """The leader's task for one term. It runs whether or not the other sites can be reached."""

    def __init__(self, state: State, batcher: Batcher, reader: MessageReader) -> None:
        self._state = state
        self._batcher = batcher
        self._reader = reader
        self._is_waiting = False

    def step(self) -> None:
        if self._is_waiting or not (found := self._next_command()):
            return
        self._is_waiting = True
        command, count = found
        self._batcher.submit_as_leader(command, self._answered, count * work.RUN_NS)

    def _answered(self, _: object) -> None:
        self._is_waiting = False

    def _next_command(self) -> tuple[commands.Command, int] | None:
        for site in self._state.sites.values():
            for tenant, outbox in site.outboxes.items():
                if outbox.lowest < outbox.forgotten_end:
                    end = min(outbox.forgotten_end, outbox.lowest + _MESSAGES_MAX)
                    stream = outbox.oldest_stream()[0]
                    reclaim = commands.Reclaim(site.name, tenant, stream, end, is_forgotten=True)
                    return reclaim, end - outbox.lowest
                if outbox.review is not None and tenant in self._state.tenants:
                    end, barred = self._read(site.name, outbox, outbox.review)
                    ranges = joined(barred)
                    withhold = commands.Withhold(
                        site.name, tenant, outbox.review.index, end, ranges
                    )
                    return withhold, len(barred)
        return None

    def _read(self, site: str, outbox: Outbox, review: Review) -> tuple[int, list[int]]:
        """Return where reading stopped, and the numbers of the messages that may not be sent."""
        policy, work_max = self._state.remote_sites.policy, self._reader.work + WORK_PER_STEP
        start = max(review.start, outbox.backlog.lowest)
        end = min(review.end, start + _READ_MESSAGES_MAX)
        barred: list[int] = []
        for number, stop in outbox.backlog.held.within(start, end):
            for _, run, _ in runs_of(outbox, self._reader, number, stop, is_whole=False):
                for topic, first, last in by_topic(run, str):
                    if not policy.may_export(topic, site):
                        barred += range(number + first, number + last)
                number += len(run)
                if len(barred) >= _MESSAGES_MAX or self._reader.work >= work_max:
                    return number, barred
        return end, barred

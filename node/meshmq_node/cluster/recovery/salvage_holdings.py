"""Lists what an old node's queues, outboxes and retained messages hold, in its log's order."""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

from meshmq_node.cluster.recovery.offline import Progress
from meshmq_node.statemachine.queues.backlog import CHUNK_MESSAGES, ORDINAL_BITS, Backlog, Run
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.queues.ranges import Range, equal_runs
from meshmq_node.statemachine.salvage.commands import RETAINED_STORE, Holder
from meshmq_node.statemachine.salvage.ledger import SalvageLedger
from meshmq_node.statemachine.sites.forwarding_flags import Addressed
from meshmq_node.statemachine.sites.remote_sites import Outbox
from meshmq_node.statemachine.state import State

_BUCKET_BITS = ORDINAL_BITS + 6  # The runs of 64 entries are sorted together.


class Held(NamedTuple):
    """Neighbours in one entry that have the same holders."""

    start: int  # A position.
    end: int
    holders: list[Holder]


class LogEnd(NamedTuple):
    committed: int  # The last entry that the old node knew to be committed.
    term: int  # That of its last entry.


class Holdings:
    """It takes 24 bytes for each run in each place, and never reads a message."""

    def __init__(
        self, state: State, first_index: int, end: LogEnd, live: SalvageLedger, progress: Progress
    ) -> None:
        """Entries before `first_index` are left out, as is what `live` says a site confirmed."""
        self.parts: dict[int, tuple[int, ...]] = {}  # Of each large message, by its position.
        self.last_indexes: dict[str, int] = {}  # The last entry with a message of each tenant.
        self._floor = first_index << ORDINAL_BITS
        self._end = end
        self._holders: dict[Holder, int] = {}
        self._buckets: defaultdict[int, array[int]] = defaultdict(lambda: array("Q"))
        queues = state.queues()
        for done, queue in enumerate(queues):
            progress("Looking through the queues", done, len(queues))
            self._add_queue(queue)
        for site in state.sites.values():
            for tenant, outbox in site.outboxes.items():
                self._add_outbox(site.name, tenant, outbox, live)
        for name, each in state.tenants.items():
            for record in each.mqtt.retained.records.values():
                self._add(name, Holder(RETAINED_STORE), record.run)

    def by_entry(self) -> Iterator[tuple[int, list[Held]]]:
        holders = list(self._holders)
        for _, bucket in sorted(self._buckets.items()):
            runs = sorted(zip(bucket[::3], bucket[1::3], bucket[2::3], strict=True))
            for index, group in groupby(runs, key=lambda run: run[0] >> ORDINAL_BITS):
                own = list(group)
                cuts = sorted({bound for start, end, _ in own for bound in (start, end)})
                pieces = [Held(start, end, []) for start, end in pairwise(cuts)]
                for start, end, number in own:
                    for piece in pieces[bisect_left(cuts, start) : bisect_left(cuts, end)]:
                        piece.holders.append(holders[number])
                yield index, [piece for piece in pieces if piece.holders]

    def _add_queue(self, queue: Queue) -> None:
        backlog, tenant = queue.backlog, queue.tenant
        for held in self._spans(backlog):
            for span in queue.outdated.outside(*held):
                marks = map(backlog.dead_letter, range(*span))
                for mark, start, end in equal_runs(marks, span[0]):
                    self._add_span(tenant, Holder(queue.name, mark), backlog, (start, end))
        if queue.displaced is not None:
            for span in self._spans(queue.displaced.backlog):
                self._add_span(tenant, Holder(queue.name), queue.displaced.backlog, span)
        for pending in queue.pending_dead_letters:
            if pending.target is not None:
                holder = Holder(pending.target, pending.dead_letter)
                for span in self._spans(pending.backlog):
                    self._add_span(tenant, holder, pending.backlog, span)

    def _add_outbox(self, site: str, tenant: str, outbox: Outbox, live: SalvageLedger) -> None:
        name, backlog = outbox.place[1], outbox.backlog
        for (stream, first), (_, stop) in pairwise([*outbox.streams, ("", backlog.end)]):
            confirmed = live.confirmed_end(site, tenant, stream)
            if not live.of(stream).numbered_as(site, self._end.term):
                confirmed = min(confirmed, self._first_uncommitted(backlog, first, stop))
            first = max(first, confirmed)
            for start, end in self._spans(backlog, first, stop):
                while start < end:
                    flags, flags_end = outbox.flags.at(start)
                    holder = Holder(name, flags=flags)
                    if isinstance(flags, Addressed):
                        holder = Holder(name, address=(flags.name, flags.home_queue))
                    self._add_span(tenant, holder, backlog, (start, min(end, flags_end)))
                    start = flags_end

    def _first_uncommitted(self, backlog: Backlog, first: int, stop: int) -> int:
        floor = self._end.committed + 1 << ORDINAL_BITS
        for start, end in self._spans(backlog, first, stop):
            for number, position in enumerate(backlog.positions(start, end), start):
                if position >= floor:
                    return number
        return stop

    def _spans(self, backlog: Backlog, first: int = 0, stop: int | None = None) -> Iterator[Range]:
        """Yield short ranges of the backlog, passing over those that are wholly too early."""
        for low, high in backlog.held.within(first, backlog.end if stop is None else stop):
            for start in range(low, high, CHUNK_MESSAGES):
                end = min(start + CHUNK_MESSAGES, high)
                if max(backlog.positions(start, end)) >= self._floor:
                    yield start, end

    def _add_span(self, tenant: str, holder: Holder, backlog: Backlog, span: Range) -> None:
        for run in backlog.runs(*span):
            self._add(tenant, holder, run)

    def _add(self, tenant: str, holder: Holder, run: Run) -> None:
        if run.position < self._floor:
            return
        number = self._holders.setdefault(holder, len(self._holders))
        bucket, index = self._buckets[run.position >> _BUCKET_BITS], run.position >> ORDINAL_BITS
        bucket.extend((run.position, run.position + len(run.sizes), number))
        self.last_indexes[tenant] = max(self.last_indexes.get(tenant, 0), index)
        if run.parts:
            self.parts[run.position] = run.parts

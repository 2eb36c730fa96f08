"""Works out, from an old node's folder, the commands that give the live site what only it has.

    old = examine(disk, progress)
    salvager = Salvager(old, describe(live_state, site), progress)
    fence(old, salvager.live)
    for command in salvager.commands():
        ...  # The live site applies each in turn. Stop at one that has a problem.
    finish(old)

Only the `Disk` does I/O. The live site decides what it has already, so the commands may be sent
any number of times, from any of the old nodes' folders.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from meshmq.envelope_bytes import split_by_size
from meshmq.errors import Problem, Refused, quoted
from meshmq.wire import MESSAGES_PER_FRAME_MAX
from meshmq_consensus import hard_state, recovery
from meshmq_consensus.disk import Disk
from meshmq_consensus.log import Sizes
from meshmq_consensus.store import Store
from meshmq_mesh.generations import Fork, Generation
from meshmq_node.base.context import InlineWorker
from meshmq_node.cluster import fencing, identity
from meshmq_node.cluster.costs import ENTRY_BYTES
from meshmq_node.cluster.identity import Identity
from meshmq_node.cluster.message_reader import MessageReader
from meshmq_node.cluster.recovery import failing_commands
from meshmq_node.cluster.recovery.offline import Progress, StoredLog
from meshmq_node.cluster.recovery.salvage_holdings import Held, Holdings, LogEnd
from meshmq_node.cluster.recovery.salvage_mark import marked
from meshmq_node.statemachine.access.users import AuditEntry
from meshmq_node.statemachine.commands import Batch, Import, Publish, WithMessages
from meshmq_node.statemachine.entries import open_entry
from meshmq_node.statemachine.queues.backlog import ORDINAL_BITS, ORDINAL_MASK
from meshmq_node.statemachine.rules.commands import SENT
from meshmq_node.statemachine.salvage import forks
from meshmq_node.statemachine.salvage.commands import (
    COPIES_MAX,
    FromClient,
    FromNode,
    FromSite,
    LogPoint,
    LogSalvaged,
    Salvage,
    Source,
)
from meshmq_node.statemachine.salvage.ledger import EndedIncarnation, SalvageLedger
from meshmq_node.statemachine.state import State


class LiveSite(Struct, frozen=True):
    """What salvage must know of the live site."""

    site: str
    generation: Generation
    generations: tuple[Generation, ...]
    is_isolated: bool
    tenants: dict[str, int]  # The entry that created each.
    ended: dict[str, EndedIncarnation]
    heirs_batches: list[tuple[str, int, int]]


def describe(state: State, site: str) -> LiveSite:
    return LiveSite(
        site,
        fencing.generation_of(state),
        state.generations,
        state.is_isolated,
        {name: tenant.first_index for name, tenant in state.tenants.items()},
        dict(state.salvage.ended),
        forks.heirs_batches(state),
    )


@dataclass(frozen=True, slots=True)
class OldNode:
    me: Identity
    store: Store
    # Includes the log's uncommitted tail, because another node may have accepted any of it.
    state: State

    @property
    def committed(self) -> int:
        log, header = self.store.log, self.store.header
        return max(min(log.commit_hint, log.last_index), header.index if header else 0)


def examine(disk: Disk, progress: Progress, skip_entries: Collection[int] = ()) -> OldNode:
    """Load a node's data without changing any file. Raises Halt or StorageError."""
    me, worker = identity.read(disk), InlineWorker()
    store = Store(disk, worker, worker, Sizes(), hard_state.read(disk))
    loaded, _ = recovery.load(store, partial(progress, "Checking"))
    if loaded is None:
        message = f"Node {me.name} holds none of its site's data."
        raise _refused("nothing-to-salvage", message, "Use another old node's folder.")
    stored = StoredLog(store, loaded, me.first_incarnation, progress)
    return OldNode(me, store, stored.replay(failing_commands.find(stored, skip_entries)).state)


def fence(old: OldNode, live: LiveSite) -> None:
    """Call before the first command, or the node could start again and deliver the same."""
    if old.me.fenced_by != live.generation:
        old.me.fenced_by = live.generation
        identity.save(old.store.disk, old.me)


def finish(old: OldNode) -> None:
    """Call once the live site has applied every command. The node may then join it again."""
    old.me.is_salvaged = True
    identity.save(old.store.disk, old.me)


class _Sent(NamedTuple):
    """A command of the old log that has messages."""

    start: int  # The position of the first.
    command: WithMessages


class Salvager:
    def __init__(
        self, old: OldNode, live: LiveSite, progress: Progress, new_tenants: Collection[str] = ()
    ) -> None:
        """Raises MeshMQError if the folder cannot be salvaged into this site.

        The messages of `new_tenants` may go to another tenant that has the same name.
        """
        self.live = live
        self.passed_over = 0  # Messages that the live site has, and so are in no command.
        self._old = old
        self._progress = progress
        self._ledger = SalvageLedger(live.ended)
        self._parent, self._fork = _fork_between(old, live)
        self._reader = MessageReader(self._read, old.state.incarnation_at)
        # The numbers of batches, queues and outboxes tell what the live site has only if the old
        # log begins with the fork. Otherwise one number may stand for two messages.
        is_alike = self._begins_with_fork()
        self._shared_index = self._fork.last if is_alike else self._fork.committed
        numbers = self._ledger if is_alike else SalvageLedger()
        is_whole = self._ledger.of(self._parent).is_whole
        batches = live.heirs_batches if is_alike or is_whole else []
        self._batches = {(node, boot): count for node, boot, count in batches}
        self._has_all_commits = is_whole and self._was_waiting_for_heirs()
        self._rule_inputs = numbers.of(self._parent).rule_inputs
        end = LogEnd(old.committed, old.store.log.last_term)
        self._holdings = Holdings(old.state, self._fork.committed + 1, end, numbers, progress)
        for tenant, index in self._holdings.last_indexes.items():
            if not self._is_inherited(index, self._entry(index)[1]):
                self._check_tenant(tenant, is_new=tenant in new_tenants)

    def lost_changes(self) -> list[AuditEntry]:
        """Return the management changes that only the old generation made."""
        forked_ms = self._ledger.of(self._parent).forked_ms
        return [
            each
            for each in self._old.state.audit.entries()
            if (each.kind, each.outcome) == ("change", "done")
            and each.time_ms > forked_ms
            and not each.action.startswith("GET ")  # A backup is audited too.
        ]

    def commands(self) -> Iterator[Salvage | LogSalvaged]:
        """Yield the commands, in the order of the old log. Raises StorageError."""
        first, last = self._fork.committed, self._old.store.log.last_index
        after: LogPoint | None = None
        for index, pieces in self._holdings.by_entry():
            self._progress("Salvaging", index - first, last - first)
            for command in self._from_entry(index, pieces):
                yield replace(command, after=after)
                end = command.start.position + len(command.envelopes)
                after = replace(command.start, position=end)
        yield LogSalvaged(after, self._ends())

    def _from_entry(self, index: int, pieces: list[Held]) -> Iterator[Salvage]:
        _, term, data = self._entry(index)
        if self._is_inherited(index, term):
            return
        time_ms, batch = open_entry(data[1:])
        self._reader.remember(index, time_ms, batch, len(data))
        point = self._point(term, index << ORDINAL_BITS)
        done = self._ledger.of(point.incarnation).has_salvaged(term)
        is_repeated = batch.number < self._batches.get((batch.node, batch.boot), -1)
        commands = _commands_with_messages(batch, index)
        sent = next(commands)
        for start, end, holders in pieces:
            while start < end:
                while start >= (stop := sent.start + len(sent.command.envelopes)):
                    sent = next(commands)
                stop = min(stop, end)
                own = min(max(start, done, self._remade_end(sent)), stop)
                if self._is_decided(sent.command, is_repeated=is_repeated):
                    own = stop
                self.passed_over += own - start
                yield from self._split(batch, sent, point, Held(own, stop, holders))
                start = stop

    def _is_decided(self, command: WithMessages, *, is_repeated: bool) -> bool:
        """Whether the live site's answer is final. `is_repeated` says that it had the batch."""
        if not isinstance(command, Publish):
            return is_repeated
        if command.transaction is None or not command.transaction.settlements:
            return is_repeated
        # A transaction that never committed must not publish, since its input comes again. The live
        # site refuses a repeated one, whose epochs have ended. But if that is numbered, its client
        # may have resent it to the old region, and been told that it was accepted.
        return self._has_all_commits or (is_repeated and command.numbering is None)

    def _split(self, batch: Batch, sent: _Sent, point: LogPoint, held: Held) -> Iterator[Salvage]:
        position = held.start
        count_max = min(max(COPIES_MAX // len(held.holders), 1), MESSAGES_PER_FRAME_MAX)
        while position < held.end:
            positions = range(position, min(position + count_max, held.end))
            stamp, read = self._reader.run_at(positions, 0, self._holdings.parts.get(position))
            for envelopes in split_by_size(list(map(marked, read)), ENTRY_BYTES):
                start, source = replace(point, position=position), _source(batch, sent, position)
                tenant = sent.command.tenant
                yield Salvage(tenant, start, None, source, stamp, held.holders, envelopes)
                position, stamp = position + len(envelopes), stamp.skip(len(envelopes))

    def _remade_end(self, sent: _Sent) -> int:
        """Return the end of a rule's outputs whose inputs the live site's rule has too."""
        command = sent.command
        if not isinstance(command, Publish) or (source := command.source) is None:
            return 0
        state, rule = self._old.state, (command.tenant, "rule", source.claim.rule)
        # A rule that was changed since may have had other outputs, or another queue.
        if max(state.created.get(rule, 0), state.changed.get(rule, 0)) > self._fork.last or (
            source.claim.rule not in state.tenants[command.tenant].rule_table.rules
        ):
            return 0
        inherited = self._rule_inputs.get(command.tenant, {})
        count = max(inherited.get(source.claim.rule, 0) - source.start, 0)
        return sent.start + source.fates.count(SENT, 0, count)

    def _ends(self) -> list[LogPoint]:
        """Return the end of the committed log, and that of each term after it."""
        log, committed = self._old.store.log, self._old.committed
        first_index, _ = self._old.state.incarnations[-1]
        indexes = range(max(committed, first_index), log.last_index + 1)
        ends = [
            index
            for index in indexes
            if index in (committed, log.last_index) or log.term_at(index) != log.term_at(index + 1)
        ]
        return [
            self._point(log.term_at(index) or 0, index << ORDINAL_BITS | ORDINAL_MASK)
            for index in ends
        ]

    def _point(self, term: int, position: int) -> LogPoint:
        state, index = self._old.state, position >> ORDINAL_BITS
        incarnation = state.incarnation_at(index)
        # What one incarnation commits of the log before it, that one may never have committed.
        is_committed = incarnation == state.incarnation and index <= self._old.committed
        return LogPoint(incarnation, term, position, is_committed)

    def _is_inherited(self, index: int, term: int) -> bool:
        state = self._old.state
        return state.incarnation_at(index) == self._parent and self._fork.includes(term, index)

    def _begins_with_fork(self) -> bool:
        fork, log = self._fork, self._old.store.log
        # If the log has been compacted past the fork, an unchanged term shows that it was the same.
        term = log.term_at(max(fork.last, log.base_index)) or 0
        return self._old.state.incarnation == self._parent and fork.includes(term, fork.last)

    def _was_waiting_for_heirs(self) -> bool:
        """Whether the rest of the old log could not be committed without the promoted standby."""
        log, committed = self._old.store.log, self._old.committed
        later = [each for each in self.live.generations if each.incarnations[-2] == self._parent]
        return (
            bool(later[-1].heirs)  # A restored site has none.
            and self._old.state.incarnation == self._parent
            and self._fork.includes(log.term_at(committed) or 0, committed)
            and all(
                log.membership_at(index).awaits_standby
                for index in range(committed, log.last_index + 1)
            )
        )

    def _check_tenant(self, name: str, *, is_new: bool) -> None:
        created, live_created = (
            self._old.state.tenants[name].first_index,
            self.live.tenants.get(name),
        )
        option = f"--new-tenant {quoted(name)}"
        if live_created is None:
            message = (
                f"The folder holds messages of tenant {quoted(name)}, which the live site lacks."
            )
            raise _refused("tenant-not-found", message, f"Create it there, and pass {option}.")
        if not is_new and (created != live_created or created > self._shared_index):
            message = (
                f"The folder holds messages of tenant {quoted(name)}, but the live site's tenant "
                "of that name was made separately, and may be someone else's."
            )
            raise _refused("consent-needed", message, f"If it may have them, pass {option}.")

    def _entry(self, index: int) -> tuple[int, int, bytes]:
        if (entry := self._old.store.read(index)) is None:
            raise LookupError(f"log entry {index} holds a queued message, but is in no segment")
        return entry

    def _read(self, index: int) -> bytes:
        return self._entry(index)[2][1:]


def _fork_between(old: OldNode, live: LiveSite) -> tuple[str, Fork]:
    """Return the last incarnation that the two have in common, and how much of its log."""
    me, own, present = old.me, fencing.generation_of(old.state), live.generation
    node = f"Node {me.name} of site {me.site}"
    # A backup that was restored under another name shares its first incarnation with the original.
    if live.site != me.site or own.incarnations[0] != present.incarnations[0]:
        which = "another site of that name" if live.site == me.site else f"site {live.site}"
        message = f"The folder belongs to site {me.site}, and --url leads to {which}."
        raise _refused("wrong-site", message, "Name a live node of the folder's own site.")
    if present.incarnation in (own.incarnation, me.incarnation):
        message = f"{node} is of the same generation, {own.number}, as the node at --url."
        remedy = "Start it with `meshmq serve`, or name a node of a later generation."
        raise _refused("nothing-to-salvage", message, remedy)
    if not present.supersedes(own):
        message = f"{node} is of a later generation than the node at --url."
        raise _refused("wrong-generation", message, "Name a node of the latest generation.")
    if live.is_isolated:
        message = f"Site {live.site} was restored and is isolated, so it may be a test's copy."
        raise _refused("site-isolated", message, "If it is to be live, run `meshmq site resume`.")
    for later in reversed(live.generations):
        if (parent := later.incarnations[-2]) in own.incarnations:
            fork = later.fork
            for sibling in old.state.generations:
                if sibling.incarnations[-2] == parent:
                    fork = replace(fork, committed=min(fork.committed, sibling.fork.committed))
            return parent, fork
    message = f"{node} is too many generations behind: the site no longer knows where they parted."
    raise _refused(
        "wrong-generation", message, "Keep the folder. `meshmq verify` counts its messages."
    )


def _commands_with_messages(batch: Batch, index: int) -> Iterator[_Sent]:
    position = index << ORDINAL_BITS
    for command in batch.commands:
        if isinstance(command, WithMessages):
            yield _Sent(position, command)
            position += len(command.envelopes)


def _source(batch: Batch, sent: _Sent, position: int) -> Source:
    command, offset = sent.command, position - sent.start
    if isinstance(command, Salvage):
        return replace(command.source, number=command.source.number + offset)
    if isinstance(command, Import):
        return FromSite(command.site, command.stream, command.number + offset)
    if (numbers := command.numbering) is not None:
        return FromClient(numbers.producer, numbers.sequence + offset, numbers.floor)
    number = max(batch.number, 0) << ORDINAL_BITS | position & ORDINAL_MASK
    once = None if command.once is None else (command.once.key, command.once.fingerprint)
    return FromNode(batch.node, batch.boot, number, once)


def _refused(code: str, message: str, remedy: str) -> Refused:
    return Refused(Problem(code, f"{message} Nothing was changed.", remedy))

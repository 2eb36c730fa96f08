"""Takes commands to the log: each node batches and numbers them, and the leader drops repeats.

A "boot" is one numbered sequence of a node's batches. A new boot begins at each start, and whenever
the node installs a snapshot. The node "has caught up" once it has applied the boot's first batch.
"""

from collections import deque
from dataclasses import dataclass
from math import inf
from typing import Final

import msgspec

from meshmq.envelope_bytes import by_topic, size_of
from meshmq.errors import outcome_unknown
from meshmq_mesh.versions import OLDEST
from meshmq_node.base.counters import Durations
from meshmq_node.base.memory import Pool
from meshmq_node.cluster import parts
from meshmq_node.cluster.admission import SITE, Admission, ClientKey, Done, Waiting
from meshmq_node.cluster.costs import ENTRY_BYTES, ENTRY_COST_NS
from meshmq_node.cluster.log_view import PROMPT_S, LogView
from meshmq_node.cluster.site_frames import Propose
from meshmq_node.statemachine import formats, work
from meshmq_node.statemachine.commands import (
    Barrier,
    Command,
    Guard,
    Part,
    Publish,
    Settle,
    SiteInterest,
    WithMessages,
)
from meshmq_node.statemachine.effects import Result
from meshmq_node.statemachine.state import State

_ENTRY_ITEMS: Final = 4096  # Counts commands and messages, so that each ordinal fits its 16 bits.
_IN_FLIGHT_BYTES_MAX = 4 * 2**20
_IN_FLIGHT_BATCHES_MAX = 64
_COMMAND_OVERHEAD_BYTES: Final = 1000
_MESSAGE_OVERHEAD_BYTES: Final = 100
# Per byte, a subscription or a setting takes far longer to apply than a message body.
_DEFINITION_BYTE_NS: Final = 300
_RESEND_S = 2.0
_LINGER_S = 0.025
# The longest time between the submissions of one batch's commands, because a batch records only the
# time of its first command.
_SPAN_S_MAX: Final = 0.25

_FELL_BEHIND = outcome_unknown("The node fell behind its site and lost track of the request")


@dataclass(slots=True)
class _SealedBatch:
    data: bytes  # An encoded batch, which no longer changes.
    # One for each result; None for a guard or a part, which has no callback.
    slots: list[Waiting | None]
    proposed_at: float | None = None  # When the batch was first sent.


class Batcher:
    """Gathers this node's commands into batches, and sends them to the leader.

    Each batch is resent until it is applied, so an election loses and reorders nothing.
    """

    def __init__(self, node: str, boot: int, view: LogView, memory: Pool) -> None:
        self.boot = boot
        self.view = view
        self.admission = Admission()
        self.leader_term = 0  # The last term in which this node did a leader's work.
        self.waits = Durations()
        self.due_at = inf  # When the lingering commands must be sent.
        self._is_urgent = False  # Whether some waiting command must be sent without lingering.
        self._node = node
        self._memory = memory
        self._serial = 0
        self._admitted: deque[Waiting] = deque()
        self._sealed: deque[_SealedBatch] = deque()
        self._lowest = 0  # The number of the first sealed batch.
        self._sent = 0  # How many of the sealed batches the present leader was sent.
        self._sent_bytes = 0
        self._leader: tuple[str, int] | None = None
        self._progress_at = 0.0
        self._begin_boot()

    @property
    def has_caught_up(self) -> bool:
        return self.view.has_caught_up

    @property
    def is_idle(self) -> bool:
        return not (self.admission.count or self._admitted or self._sealed)

    def is_full(self, source: ClientKey = SITE) -> bool:
        """Whether the caller must pause, refuse or drop its input instead of submitting more."""
        return self.has_no_memory(source[0]) or not self.admission.has_room(source)

    def has_no_memory(self, tenant: str) -> bool:
        """Whether a tenant has used up its memory for commands that are not yet applied.

        Other tenants may have overdrawn the pool, which must not stop a tenant that holds little.
        """
        pool = self._memory
        holds_little = pool.held_by(tenant) < pool.limit // 1024 and pool.used < 2 * pool.limit
        return pool.room(tenant) <= 0 and not holds_little

    def submit(
        self,
        command: Command,
        done: Done | None = None,
        cost_ns: int = 0,
        *,
        source: ClientKey = SITE,
        lingers: bool = False,
        guard: Guard | None = None,
    ) -> None:
        """Queue a command for the log. `done` gets the result once this node has applied it.

        The commands of one `source` are applied in order. `cost_ns` is the part of the cost that
        the command's size does not show: see costs.py. A command that `lingers` waits briefly to
        share a batch with others, which spares every node an entry and a sync. Site version 1 has
        no guards, so a site that is still at that version applies the command unchecked.

        Raises NotStorable, having changed nothing, if the site's version cannot hold the command.
        """
        state = self.view.state()
        packed_parts: list[bytes] = []
        sets_value = isinstance(command, Publish) and _sets_value(state, command)
        items, byte_ns = 1, _DEFINITION_BYTE_NS
        if isinstance(command, Settle):
            byte_ns = 0
            cost_ns += len(command.ranges) * work.RUN_NS + work.DISPATCH_NS
        elif isinstance(command, SiteInterest):
            byte_ns = 0
        elif isinstance(command, WithMessages):
            items, byte_ns = max(len(command.envelopes), 1), 0
            if size_of(command.envelopes) > ENTRY_BYTES:
                command, pieces = parts.cut(command)
                packed_parts = [formats.encode(Part(each), state.version) for each in pieces]
        packed = formats.encode(command, state.version)
        packed_guard = formats.encode(guard, state.version) if guard and state.version > 1 else b""
        size = len(packed) + size_of(packed_parts)
        apply_ns = cost_ns + work.COMMAND_NS + size * byte_ns
        # The size counts twice, because `done` also holds the messages until subscribers have had
        # them.
        memory = 2 * size + items * _MESSAGE_OVERHEAD_BYTES + _COMMAND_OVERHEAD_BYTES
        self._serial += 1
        total_ns = apply_ns + size * work.BYTE_NS
        waiting = Waiting(self._serial, source[0], packed, apply_ns, total_ns)
        waiting.parts, waiting.guard, waiting.items = packed_parts, packed_guard, items
        waiting.done, waiting.memory, waiting.sets_value = done, memory, sets_value
        waiting.submitted_at, waiting.tenant_index = self.view.clock.now, state.newest_tenant_index
        self._memory.add(source[0], memory)
        self.admission.add(source, waiting)
        self._is_urgent |= not lingers

    def submit_as_leader(
        self, command: Command, done: Done | None = None, cost_ns: int = 0, source: ClientKey = SITE
    ) -> None:
        """Submit a command that has no effect in a later term.

        The next leader works out again from the state what is needed.
        """
        self.submit(command, done, cost_ns, source=source, guard=Guard(self.leader_term))

    def take_proposals(self, leader: str, term: int, now: float) -> list[Propose]:
        if not self._sent:
            self._progress_at = now
        if (leader, term) != self._leader or now - self._progress_at > _RESEND_S:
            self._leader, self._progress_at = (leader, term), now
            self.rewind()
        if self.admission.count and not self._is_urgent:
            self.due_at = min(self.due_at, now + _LINGER_S)
            self._is_urgent = now >= self.due_at
        if self._is_urgent and self.has_caught_up:
            self._admitted += self.admission.take()
        if self._is_urgent:
            self.due_at, self._is_urgent = inf, self.admission.count > 0
        proposals = []
        while self._sent_bytes < _IN_FLIGHT_BYTES_MAX and self._sent < _IN_FLIGHT_BATCHES_MAX:
            if self._sent == len(self._sealed):
                if not (self._admitted and self.has_caught_up):
                    break
                self._seal_next()
            batch = self._sealed[self._sent]
            if batch.proposed_at is None:
                batch.proposed_at = now
            data = batch.data
            proposals.append(Propose(self.boot, self._lowest + self._sent, self._lowest, data))
            self._sent += 1
            self._sent_bytes += len(data)
        return proposals

    def rewind(self) -> None:
        """Send every unanswered batch again, because some may have been lost."""
        self._sent = self._sent_bytes = 0
        self.view.interruptions += 1

    def answer(self, results: list[Result], now: float) -> None:
        batch = self._sealed.popleft()
        if batch.proposed_at is not None:
            self.waits.add(now - batch.proposed_at)
            self.view.learn_time(is_fresh=now - batch.proposed_at <= PROMPT_S)
        self._lowest += 1
        if self._sent:
            self._sent -= 1
            self._sent_bytes -= len(batch.data)
        self.view.has_caught_up, self._progress_at = True, now
        for waiting, result in zip(batch.slots, results, strict=True):
            self._finish(waiting, result)

    def start_next_boot(self) -> None:
        """Call when a snapshot is installed, which hides whether the sealed batches were applied.

        Their commands fail with an unknown outcome. Unsealed commands never left this node, so they
        go on in the new boot.
        """
        lost, self._sealed = self._sealed, deque()
        self.boot += 1
        self.view.has_caught_up = False
        self._lowest = 0
        self.rewind()
        self._begin_boot()
        for batch in lost:
            for waiting in batch.slots:
                self._finish(waiting, _FELL_BEHIND)

    def _finish(self, waiting: Waiting | None, result: Result) -> None:
        if waiting is not None:
            self._memory.add(waiting.tenant, -waiting.memory)
            self.admission.finished(waiting)
            if waiting.done is not None:
                waiting.done(result)

    def _begin_boot(self) -> None:
        """Seal a boot's first batch, which tells the site that this node's previous boot is over.

        Later batches wait for its answer, from which the node learns the site's version and time.
        """
        self._seal([formats.encode(Barrier(), OLDEST)], [None], 0, ())

    def _seal_next(self) -> None:
        first = self._admitted.popleft()
        seen: tuple[int, ...] = ()
        if self.view.state().version > 1:
            seen = first.tenant_index, self.view.time_ms_at(first.submitted_at)
        while first.parts:  # Each part is released at once, to avoid a third copy of the message.
            self._seal([first.parts.pop(0)], [None], 0, seen)
        taken, size, items, cost_ns = [first], len(first.command), first.items, first.apply_ns
        while self._admitted and _may_follow(first, following := self._admitted[0]):
            size += len(following.command) + len(following.guard)
            items += following.items
            is_costly = cost_ns + following.apply_ns > ENTRY_COST_NS
            if size > ENTRY_BYTES or items > _ENTRY_ITEMS or is_costly:
                break
            cost_ns += following.apply_ns
            taken.append(self._admitted.popleft())
        commands: list[bytes] = []
        slots: list[Waiting | None] = []
        for each in taken:
            if each.guard:
                commands.append(each.guard)
                slots.append(None)
            commands.append(each.command)
            slots.append(each)
            each.command = b""  # The batch now has the only copy.
        self._seal(commands, slots, cost_ns, seen)

    def _seal(
        self,
        commands: list[bytes],
        slots: list[Waiting | None],
        cost_ns: int,
        seen: tuple[int, ...],
    ) -> None:
        number = self._lowest + len(self._sealed)
        # The fields of a Batch, whose commands have been encoded already.
        raw = [msgspec.Raw(each) for each in commands]
        data = msgspec.msgpack.encode((self._node, self.boot, number, raw, cost_ns, *seen))
        self._sealed.append(_SealedBatch(data, slots))


def _sets_value(state: State, command: Publish) -> bool:
    tenant = state.tenants.get(command.tenant)
    is_retained = command.is_retained
    if is_retained or command.refusal or tenant is None or not tenant.has_had_last_values:
        return is_retained
    runs = by_topic(command.envelopes, tenant.route)
    return any(route.has_last_values for route, _, _ in runs)


def _may_follow(first: Waiting, other: Waiting) -> bool:
    """Whether `other` may join the batch that `first` begins.

    A batch records what its node knew when the commands were submitted, and that record must be
    true of all of them.
    """
    has_same_tenant_index = other.tenant_index == first.tenant_index
    span_s = abs(other.submitted_at - first.submitted_at)
    return has_same_tenant_index and not other.parts and span_s <= _SPAN_S_MAX


class ProposalFilter:
    """The leader's check that keeps repeated and out-of-order batches out of the log.

    The state machine would skip such batches anyway, so this only saves space and work.
    """

    def __init__(self) -> None:
        self._expected: dict[str, tuple[int, int, int]] = {}  # By node: term, boot, next number.

    def admit(self, node: str, proposal: Propose, term: int) -> bool:
        held = self._expected.get(node, (0, 0, 0))
        expected = max(held, (term, proposal.boot, proposal.lowest))
        if (term, proposal.boot, proposal.number) != expected:
            return False
        self._expected[node] = term, proposal.boot, proposal.number + 1
        return True

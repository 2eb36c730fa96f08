"""How commands reach the log: gathered and numbered at their node, and taken in by the leader."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from math import inf

import msgspec
from msgspec.structs import replace

from mesh.versions import OLDEST
from meshmq.errors import outcome_unknown
from node.broker import formats
from node.broker.commands import Barrier, Command, Guard, Import, Part, Publish
from node.broker.effects import Result
from node.log_view import PROMPT_S, LogView
from node.metrics.tallies import Durations
from node.site_frames import Propose

ENTRY_BYTES = 256 * 2**10
ENTRY_COST_NS = 40_000_000
_ENTRY_ITEMS = 4096  # Commands and messages. It keeps every ordinal within its 16 bits.
_IN_FLIGHT_BYTES_MAX = 4 * 2**20
_IN_FLIGHT_BATCHES_MAX = 64
_BACKLOG_BYTES_MAX = 32 * 2**20
_COMMAND_OVERHEAD_BYTES = 400
_RESEND_S = 2.0
_LINGER_S = 0.025
_SPAN_S_MAX = 0.25  # Between the commands of one batch, which has only the time of its first.

Done = Callable[[Result], None]

_LOST_TRACK = outcome_unknown("The node fell behind its site and lost track of the request")


@dataclass(slots=True)
class _Waiting:
    parts: list[msgspec.Raw]  # Of a large message. Each becomes an entry of its own.
    guard: msgspec.Raw | None
    command: msgspec.Raw
    items: int
    done: Done | None
    cost_ns: int
    submitted_at: float
    tenant_index: int

    @property
    def size(self) -> int:
        return sum(map(len, self.parts)) + len(self.command) + _COMMAND_OVERHEAD_BYTES


@dataclass(slots=True)
class _Sealed:
    data: bytes
    callbacks: list[Done | None]
    proposed_at: float | None = None  # For the first time.


class Batcher:
    """Resends each batch until it is applied, so an election loses and reorders nothing."""

    def __init__(self, node: str, boot: int, view: LogView) -> None:
        self.boot = boot
        self.view = view
        self.led_term = 0  # The last term in which this node did a leader's work.
        self.waits = Durations()
        self.due_at = inf  # When the commands that linger must go.
        self._is_pressing = False  # Whether any that waits may not linger.
        self._node = node
        self._waiting: deque[_Waiting] = deque()
        self._waiting_bytes = 0
        self._sealed: deque[_Sealed] = deque()
        self._sealed_bytes = 0
        self._lowest = 0  # The number of the first sealed batch.
        self._sent = 0  # How many of the sealed batches the present leader was sent.
        self._sent_bytes = 0
        self._leader: tuple[str, int] | None = None
        self._progress_at = 0.0
        self._begin_boot()

    @property
    def is_open(self) -> bool:
        return self.view.is_open

    @property
    def is_full(self) -> bool:
        """Whoever submits must then pause, refuse or shed."""
        return self._waiting_bytes + self._sealed_bytes > _BACKLOG_BYTES_MAX

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._sealed)

    def submit(
        self,
        command: Command,
        done: Done | None = None,
        cost_ns: int = 0,
        *,
        lingers: bool = False,
        guard: Guard | None = None,
    ) -> None:
        """`done` gets the result once the command is applied here, in the order of submitting.

        One that `lingers` waits a moment for company, which spares every node an entry and a sync.
        Version 1 has no guards, so a site that is still at it applies the command unchecked.
        Raises NotStorable, having changed nothing, if the site's version cannot hold the command.
        """
        state = self.view.state()
        parts, items = [], 1
        if isinstance(command, Publish | Import) and command.envelopes:
            items = len(command.envelopes)
            if len(whole := command.envelopes[0]) > ENTRY_BYTES:
                parts = [
                    _encode(Part(whole[start : start + ENTRY_BYTES]), state.version)
                    for start in range(ENTRY_BYTES, len(whole), ENTRY_BYTES)
                ]
                command = replace(command, envelopes=[whole[:ENTRY_BYTES]], large=True)
        packed = _encode(command, state.version)
        checks = _encode(guard, state.version) if guard and state.version > 1 else None
        seen = self.view.clock.now, state.newest_tenant_index
        self._waiting.append(_Waiting(parts, checks, packed, items, done, cost_ns, *seen))
        self._waiting_bytes += self._waiting[-1].size
        self._is_pressing |= not lingers

    def submit_as_leader(
        self, command: Command, done: Done | None = None, cost_ns: int = 0
    ) -> None:
        """The command is void in a later term, whose leader works out afresh what is needed."""
        self.submit(command, done, cost_ns, guard=Guard(self.led_term))

    def take_proposals(self, leader: str, term: int, now: float) -> list[Propose]:
        if not self._sent:
            self._progress_at = now
        if (leader, term) != self._leader or now - self._progress_at > _RESEND_S:
            self._leader, self._progress_at = (leader, term), now
            self.rewind()
        if self._waiting and not self._is_pressing:
            self.due_at = min(self.due_at, now + _LINGER_S)
            self._is_pressing = now >= self.due_at
        if self._is_pressing:
            self.due_at = inf
        proposals = []
        while self._sent_bytes < _IN_FLIGHT_BYTES_MAX and self._sent < _IN_FLIGHT_BATCHES_MAX:
            if self._sent == len(self._sealed):
                if not (self._waiting and self._is_pressing and self.is_open):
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
        self._sent = self._sent_bytes = 0
        self.view.interruptions += 1

    def answer(self, results: list[Result], now: float) -> None:
        batch = self._sealed.popleft()
        if batch.proposed_at is not None:
            self.waits.add(now - batch.proposed_at)
            self.view.learn_time(is_fresh=now - batch.proposed_at <= PROMPT_S)
        self._lowest += 1
        self._sealed_bytes -= len(batch.data)
        if self._sent:
            self._sent -= 1
            self._sent_bytes -= len(batch.data)
        self.view.is_open, self._progress_at = True, now
        for done, result in zip(batch.callbacks, results, strict=True):
            if done is not None:
                done(result)

    def start_next_boot(self) -> None:
        """A snapshot hides whether the sealed batches were applied. The others never left."""
        lost, self._sealed = self._sealed, deque()
        self.boot += 1
        self.view.is_open = False
        self._lowest = self._sealed_bytes = 0
        self.rewind()
        self._begin_boot()
        for batch in lost:
            for done in filter(None, batch.callbacks):
                done(_LOST_TRACK)

    def _begin_boot(self) -> None:
        """The first batch tells the site that this node's last boot is over.

        The others wait for its answer, from which the node learns the site's version and its time.
        """
        self._seal([_encode(Barrier(), OLDEST)], [None], 0, ())

    def _seal_next(self) -> None:
        first = self._waiting.popleft()
        seen: tuple[int, ...] = ()
        if self.view.state().version > 1:
            seen = first.tenant_index, self.view.time_ms_at(first.submitted_at)
        for part in first.parts:
            self._seal([part], [None], 0, seen)
        taken, size, items, cost_ns = [first], len(first.command), first.items, first.cost_ns
        while self._waiting and _may_follow(first, following := self._waiting[0]):
            size += len(following.command) + len(following.guard or b"")
            items += following.items
            is_costly = cost_ns + following.cost_ns > ENTRY_COST_NS
            if size > ENTRY_BYTES or items > _ENTRY_ITEMS or is_costly:
                break
            cost_ns += following.cost_ns
            taken.append(self._waiting.popleft())
        self._waiting_bytes -= sum(each.size for each in taken)
        self._is_pressing = bool(self._waiting)
        commands: list[msgspec.Raw] = []
        callbacks: list[Done | None] = []
        for each in taken:
            if each.guard is not None:
                commands.append(each.guard)
                callbacks.append(None)
            commands.append(each.command)
            callbacks.append(each.done)
        self._seal(commands, callbacks, cost_ns, seen)

    def _seal(
        self,
        commands: list[msgspec.Raw],
        callbacks: list[Done | None],
        cost_ns: int,
        seen: tuple[int, ...],
    ) -> None:
        number = self._lowest + len(self._sealed)
        # The fields of a Batch, whose commands have been encoded already.
        data = msgspec.msgpack.encode((self._node, self.boot, number, commands, cost_ns, *seen))
        self._sealed.append(_Sealed(data, callbacks))
        self._sealed_bytes += len(data)


def _may_follow(first: _Waiting, other: _Waiting) -> bool:
    """A batch says what its node knew when its commands came, which must be true of them all."""
    is_alike = other.tenant_index == first.tenant_index
    return is_alike and not other.parts and other.submitted_at - first.submitted_at <= _SPAN_S_MAX


def _encode(command: Command, version: int) -> msgspec.Raw:
    return msgspec.Raw(formats.encode(command, version))


class Intake:
    """Keeps repeats and strays out of the log. The state machine would only skip them."""

    def __init__(self) -> None:
        self._expected: dict[str, tuple[int, int, int]] = {}  # By node: term, boot, next number.

    def admit(self, node: str, proposal: Propose, term: int) -> bool:
        held = self._expected.get(node, (0, 0, 0))
        expected = max(held, (term, proposal.boot, proposal.lowest))
        if (term, proposal.boot, proposal.number) != expected:
            return False
        self._expected[node] = term, proposal.boot, proposal.number + 1
        return True

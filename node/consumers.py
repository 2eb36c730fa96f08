"""The consumers that are connected to this node, and sending them what the site checked out."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol

from meshmq.envelope import Stamp
from meshmq.errors import Problem, stale_epoch
from meshmq.wire import Verdict
from node.batching import Batcher
from node.bodies import WORK_PER_STEP, Bodies
from node.broker.commands import Bind, Settle, Unbind
from node.broker.consuming import STALE
from node.broker.effects import Activated, CheckedOut, Evicted, Result
from node.broker.ranges import Range, Ranges

Finished = Callable[[Problem | None], None]


class ConsumerSink(Protocol):
    """A protocol's end of a consumer."""

    @property
    def has_room(self) -> bool:
        """While it is false, messages wait on disk. Wake the gateway when it turns true."""

    def started(self) -> None: ...

    def activity(self, epoch: int) -> None:
        """The consumer is now active in this epoch or, with 0, is no longer active."""

    def deliver(
        self, stamp: Stamp, envelopes: list[bytes], epoch: int, sequence: int, redelivered: bool
    ) -> None: ...

    def ended(self, problem: Problem) -> None: ...


@dataclass(slots=True, eq=False)
class Binding:
    """It keeps its sink when it has to bind again, but gets a new number and a new epoch."""

    tenant: str
    queue: str
    credit: int
    client_id: str
    sink: ConsumerSink
    number: int = 0
    epoch: int = 0
    is_started: bool = False
    unsent: deque[CheckedOut] = field(default_factory=deque)
    offset: int = 0  # How much of the first of those has been sent.
    unsettled: Ranges = field(default_factory=Ranges)


class Consumers:
    def __init__(self, batcher: Batcher, bodies: Bodies) -> None:
        self.bindings: dict[int, Binding] = {}
        self._batcher = batcher
        self._bodies = bodies
        self._numbers = count(1)
        self._backed_up: dict[Binding, None] = {}

    def bind(self, binding: Binding) -> None:
        number = binding.number = next(self._numbers)
        self.bindings[number] = binding

        def bound(result: Result) -> None:
            if self.bindings.get(number) is not binding:
                return
            if not isinstance(result, Problem):
                if not binding.is_started:
                    binding.is_started = True
                    binding.sink.started()
            elif result.code != "outcome-unknown":  # After that, every consumer binds again.
                self._forget(binding)
                binding.sink.ended(result)

        command = Bind(number, binding.tenant, binding.queue, binding.credit, binding.client_id)
        self._batcher.submit(command, bound)

    def unbind(self, binding: Binding, done: Finished | None = None) -> None:
        self._forget(binding)
        finish = done or (lambda problem: None)
        self._batcher.submit(Unbind(binding.number), lambda result: finish(_problem(result)))

    def settle(
        self,
        binding: Binding,
        epoch: int,
        verdict: Verdict,
        ranges: list[Range],
        done: Finished | None,
    ) -> None:
        # Only what was sent can be settled. Else a body could be swept while it waits to be read.
        claimed = ranges if epoch == binding.epoch else []
        ranges = [sent for named in claimed for sent in binding.unsettled.remove(*named)]

        def settled(result: Result) -> None:
            if done is not None:
                done(stale_epoch(binding.queue, epoch) if result == STALE else _problem(result))

        self._batcher.submit(Settle(binding.number, epoch, verdict, ranges), settled)

    def perform(self, effect: Activated | CheckedOut | Evicted) -> None:
        binding = self.bindings.get(effect.consumer)
        if binding is None:
            return  # It has left, and its Unbind is on the way.
        if isinstance(effect, CheckedOut):
            binding.unsent.append(effect)
            self._backed_up[binding] = None
        elif isinstance(effect, Activated):
            binding.epoch = effect.epoch
            binding.sink.activity(effect.epoch)
        elif effect.problem is None:
            self._bind_again(binding)
        else:
            self._forget(binding)
            binding.sink.ended(effect.problem)

    def stand_down(self, *, everyone: bool) -> None:
        """Make the active consumers, or all, stand by again. The site may have replaced them."""
        for binding in list(self.bindings.values()):
            if everyone or binding.epoch:
                self._bind_again(binding)

    def pump(self) -> bool:
        """Send what there is room for. Returns whether more could be sent at once."""
        work_max = self._bodies.work + WORK_PER_STEP
        ready = deque(binding for binding in self._backed_up if binding.sink.has_room)
        while ready and self._bodies.work < work_max:
            # A run each, by turns: it is fair, and those with messages in one entry share its read.
            binding = ready.popleft()
            self._send_run(binding)
            del self._backed_up[binding]
            if binding.unsent:
                self._backed_up[binding] = None
                if binding.sink.has_room:
                    ready.append(binding)
        return bool(ready)

    def _send_run(self, binding: Binding) -> None:
        checked_out, offset = binding.unsent[0], binding.offset
        sequence = checked_out.sequence + offset
        parts = checked_out.parts.get(sequence)
        stamp, envelopes = self._bodies.run_at(checked_out.positions, offset, parts)
        binding.offset += len(envelopes)
        if binding.offset == len(checked_out.positions):
            binding.unsent.popleft()
            binding.offset = 0
        binding.unsettled.add(sequence, sequence + len(envelopes))
        binding.sink.deliver(stamp, envelopes, binding.epoch, sequence, checked_out.redelivered)

    def _bind_again(self, binding: Binding) -> None:
        if binding.epoch:
            binding.sink.activity(0)
        self.unbind(binding)
        self.bind(binding)

    def _forget(self, binding: Binding) -> None:
        self.bindings.pop(binding.number, None)
        self._backed_up.pop(binding, None)
        binding.unsent.clear()
        binding.epoch, binding.offset, binding.unsettled = 0, 0, Ranges()


def _problem(result: Result) -> Problem | None:
    return result if isinstance(result, Problem) else None

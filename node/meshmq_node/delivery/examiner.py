"""Tries consumers' selectors and screens on their queues' messages, and proposes what matches.

The state machine never reads a stored message, so the consumer's node does this for it.
"""

from collections.abc import Callable

from meshmq.spans import joined
from meshmq_node.base.selectors import compile_selector
from meshmq_node.cluster.batching import Batcher
from meshmq_node.cluster.message_reader import WORK_PER_STEP, MessageReader
from meshmq_node.delivery.binding import Binding
from meshmq_node.delivery.scanning.walk import screened, selected, walk
from meshmq_node.statemachine.commands import Matched
from meshmq_node.statemachine.state import State


class Examiner:
    def __init__(self, batcher: Batcher, reader: MessageReader, state: Callable[[], State]) -> None:
        self._batcher = batcher
        self._reader = reader
        self._state = state
        self._unexamined: dict[Binding, None] = {}

    def add(self, binding: Binding) -> None:
        """Call when the binding's queue may have messages that it has not been tried on."""
        self._unexamined[binding] = None

    def forget(self, binding: Binding) -> None:
        self._unexamined.pop(binding, None)
        binding.examined = 0

    def is_examining(self, binding: Binding) -> bool:
        return binding in self._unexamined

    def examine_again(self, binding: Binding) -> None:
        """Call when the binding's screen may pass messages that it has turned down."""
        if binding.examined:
            binding.examined = 0
            self._unexamined[binding] = None

    def unexamined_end(self, binding: Binding) -> int:
        queue = self._state().find_queue(binding.tenant, binding.queue)
        return queue.arrived_end if queue is not None and self.is_examining(binding) else 0

    def step(self) -> bool:
        """Test selectors on the messages that they have not seen. Returns whether more wait."""
        work_max = self._reader.work + WORK_PER_STEP
        while self._unexamined and self._reader.work < work_max and not self._batcher.is_full():
            binding = next(iter(self._unexamined))
            del self._unexamined[binding]
            if binding.ticket and binding.unsettled:
                continue  # A pull that has been served gets no more messages.
            if (queue := self._state().find_queue(binding.tenant, binding.queue)) is None:
                continue
            selector = compile_selector(binding.selector) if binding.selector else None
            matches: list[int] = []
            for found in walk(self._reader, queue.backlog, binding.examined, queue.arrived_end):
                chosen = selected(self._reader, found, selector)
                matches += screened(found, chosen, binding.screen) if binding.screen else chosen
                binding.examined = found.end
                if self._reader.work >= work_max:
                    self._unexamined[binding] = None
                    break
            if matches:
                self._batcher.submit(
                    Matched(binding.number, joined(matches)), source=binding.source
                )
        return bool(self._unexamined) and not self._batcher.is_full()

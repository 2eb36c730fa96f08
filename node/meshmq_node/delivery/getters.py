"""AMQP 0-9-1's `basic.get`, which asks the site for one message at a time."""

from collections.abc import Callable

from meshmq.errors import Problem
from meshmq_node.cluster.batching import Batcher
from meshmq_node.delivery.binding import Binding, Got
from meshmq_node.statemachine.declared.commands import Get
from meshmq_node.statemachine.effects import Result


class Getters:
    def __init__(self, batcher: Batcher, is_bound: Callable[[Binding], bool]) -> None:
        self._batcher = batcher
        self._is_bound = is_bound
        # The gets that the site has answered with a message, and how many messages it had left.
        self._promised: dict[Binding, int] = {}

    def get(self, binding: Binding, done: Got) -> None:
        binding.got = done
        self._ask(binding)

    def _ask(self, binding: Binding) -> None:
        if binding.is_closed:
            return
        if not self._is_bound(binding):  # Its user has lost the right to the queue.
            _finish(binding, binding.refusal() if binding.refusal else None)
            return

        def answered(result: Result) -> None:
            if result is None or (isinstance(result, Problem) and result.code != "outcome-unknown"):
                _finish(binding, result)
            else:
                self._promised[binding] = result if isinstance(result, int) else 0

        command = Get(
            binding.tenant, binding.queue, binding.owner, binding.number, binding.client_id
        )
        self._batcher.submit(command, answered, source=binding.source)

    def announce(self, binding: Binding) -> None:
        """Call just before the message is delivered."""
        _finish(binding, self._promised.pop(binding, 0))

    def step(self) -> bool:
        """Ask again if a message was taken back before it was sent. Returns whether one was."""
        broken = [each for each in self._promised if not each.unsent]
        for binding in broken:
            del self._promised[binding]
            self._ask(binding)
        return bool(broken)


def _finish(binding: Binding, result: Problem | int | None) -> None:
    done, binding.got = binding.got, None
    if done is not None and not binding.is_closed:
        done(result)

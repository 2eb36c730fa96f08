"""What a node lets its consumers settle."""

from unittest.mock import Mock

import pytest

from meshmq.wire import MessageDisposition
from meshmq_node.base.context import Clock
from meshmq_node.cluster.log_view import LogView
from meshmq_node.delivery.binding import Binding
from meshmq_node.delivery.consumers import Consumers
from meshmq_node.statemachine.effects import Activated
from meshmq_node.statemachine.state import State


@pytest.mark.pure
@pytest.mark.parametrize("is_told_active", [True, False])
def test_a_message_that_was_not_sent_cannot_be_settled_even_by_guessing(is_told_active):
    batcher = Mock(view=LogView(Clock(), State, int))
    consumers, binding = (
        Consumers(batcher, Mock(), State, Mock()),
        Binding("default", "q", 10, "client", Mock()),
    )
    consumers.bind(binding)
    batcher.submit.call_args.args[1](None)
    if is_told_active:
        consumers.perform(Activated(binding.number, 1))
    consumers.settle(binding, 1, MessageDisposition.ACK, [(0, 10)], None)
    assert batcher.submit.call_args.args[0].ranges == []

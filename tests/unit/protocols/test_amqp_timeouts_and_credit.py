"""AMQP's time-outs and link credit, against a node that runs in memory."""

import pytest

from meshmq import envelope
from meshmq_node.protocols.amqp import frames
from meshmq_node.protocols.amqp import performatives as amqp
from meshmq_node.statemachine.commands import Publish
from meshmq_node.statemachine.snapshot import state_snapshot
from meshmq_node.transport.protocol_handler import TICK_S
from tests.support.amqp import (
    cause,
    flow,
    message,
)
from tests.support.amqp_fuzzing import MemorySocket
from tests.support.memory_node import MemoryNode


def seconds_until_closed(wire, each_beat=b""):
    """A handler measures time by its ticks, so no test has to wait in real time."""
    for ticks in range(1, 1000):
        wire.receive(each_beat) if each_beat else None
        wire.handler.tick(is_reading=True)
        if wire.is_closed:
            return ticks * TICK_S
    return None


def test_a_login_has_ten_seconds():
    wire = MemorySocket(MemoryNode(), opened=False)
    wire.receive(frames.AMQP_HEADER)
    assert seconds_until_closed(wire, frames.HEARTBEAT) == 10 + TICK_S
    assert cause(*wire.bodies(amqp.Close))[1] == "login-timeout"


def consume(memory, queue, wire=None, handle=0):
    wire = wire or MemorySocket(memory)
    wire.send(amqp.Attach(f"link{handle}", handle, amqp.RECEIVER, source=amqp.Source(queue)))
    wire.send(flow(0, 9, handle, 0, 9))
    memory.settle()
    return wire


def test_a_silent_consumer_is_replaced_sooner_than_a_silent_publisher_is_dropped():
    memory = MemoryNode()
    consumer, _, publisher = consume(memory, "a"), consume(memory, "a"), MemorySocket(memory)
    assert consumer.bodies(amqp.Open)[0].idle_time_out == 5000
    assert seconds_until_closed(consumer, frames.HEARTBEAT) is None
    assert (seconds_until_closed(consumer), seconds_until_closed(publisher)) == (10, 120 + TICK_S)
    assert cause(*consumer.bodies(amqp.Close))[1] == "heartbeat-timeout"
    memory.settle()
    (standby,) = memory.core.state.find_queue("default", "a").consumers
    assert standby.epoch


def test_a_silent_consumer_that_keeps_nobody_waiting_has_the_long_time_out():
    memory = MemoryNode()
    sharing, _ = consume(memory, "b"), consume(memory, "b")
    its_own_standby = consume(memory, "a", consume(memory, "a"), 1)
    for wire in sharing, its_own_standby:
        assert seconds_until_closed(wire) == 120 + TICK_S
    memory.settle()
    alone, standby = consume(memory, "a"), consume(memory, "a")
    assert seconds_until_closed(standby) == 120 + TICK_S
    memory.settle()
    assert seconds_until_closed(alone) == 120 + TICK_S
    assert cause(*alone.bodies(amqp.Close))[1] == "heartbeat-timeout"


def test_a_consumer_that_has_long_been_silent_is_replaced_once_a_standby_comes():
    memory = MemoryNode()
    silent = consume(memory, "a")
    for _ in range(int(30 / TICK_S)):
        silent.handler.tick(is_reading=True)
    assert not silent.is_closed
    consume(memory, "a")
    assert seconds_until_closed(silent) == TICK_S


def test_a_snapshot_keeps_what_a_link_has_left_of_its_credit():
    memory = MemoryNode()
    wire = MemorySocket(memory)
    wire.send(amqp.Attach("in", 0, amqp.SENDER, target=amqp.Target("a")))
    wire.send(amqp.Transfer(0, 0, b""), message())
    wire.send(amqp.Attach("out", 1, amqp.RECEIVER, source=amqp.Source("a")))
    wire.send(flow(0, 9, 1, 0, 3))
    memory.settle()
    restored = state_snapshot.restore(
        [bytes(part) for part in state_snapshot.capture(memory.core.state)()[1]]
    )
    (consumer,) = restored.find_queue("default", "a").consumers
    assert (consumer.in_flight.count, consumer.room) == (1, 2)


def test_credit_outlasts_a_consumer_being_bound_again():
    memory = MemoryNode()
    wire = MemorySocket(memory)
    wire.send(amqp.Attach("in", 0, amqp.SENDER, target=amqp.Target("a")))
    wire.send(amqp.Attach("out", 1, amqp.RECEIVER, source=amqp.Source("a")))
    wire.send(flow(0, 9, 1, 0, 3))
    for number in range(3):
        wire.send(amqp.Transfer(0, number, b""), message(b"%d" % number))
        memory.settle()
        if not number:
            memory.core.consumers.rebind(everyone=True)
    assert [each.payload[-1:] for each in wire.frames if each.payload] == [b"0", b"0", b"1"]
    assert memory.core.state.find_queue("default", "a").in_flight.count == 2


def test_direct_messages_wait_for_credit_only_within_a_bound():
    memory = MemoryNode()
    wire = MemorySocket(memory, frame_bytes=2**16)
    wire.send(amqp.Attach("in", 0, amqp.SENDER, target=amqp.Target("topic:t")))
    wire.send(amqp.Attach("out", 1, amqp.RECEIVER, amqp.SETTLED, source=amqp.Source("topic:t")))
    memory.settle()
    for number in range(400):
        wire.send(amqp.Transfer(0, number, b"", settled=True), message(bytes(60_000)))
    wire.send(flow(0, 999, 1, 0, 999))
    kept = len(wire.bodies(amqp.Transfer))
    assert 15 < kept * 60_000 / 2**20 < 17 and memory.core.fan_out.dropped == 400 - kept


def test_a_message_beyond_the_credit_ends_its_link_and_ids_may_wrap():
    memory = MemoryNode()
    wire = MemorySocket(memory)
    target, start = amqp.Target("a"), 2**32 - 10
    wire.send(amqp.Attach("a", 0, amqp.SENDER, target=target, initial_delivery_count=start))
    transfers = (amqp.Transfer(0, (start + each) % 2**32, b"") for each in range(4097))
    wire.receive(b"".join(frames.encode(each, payload=message()) for each in transfers))
    memory.settle()
    assert cause(*wire.bodies(amqp.Detach))[0] == "link:transfer-limit-exceeded"
    answered = [(each.first, each.last) for each in wire.bodies(amqp.Disposition)]
    assert (answered[0], answered[-1][1]) == ((start, 2**32 - 1), 4085)
    assert memory.core.state.find_queue("default", "a").backlog.count == 4096


def holding(memory, count):
    """Return a client that has published messages to the queue `a`, and been sent them all."""
    wire = MemorySocket(memory)
    wire.send(amqp.Attach("in", 0, amqp.SENDER, target=amqp.Target("a")))
    transfers = (amqp.Transfer(0, each, b"") for each in range(count))
    wire.receive(b"".join(frames.encode(each, payload=message()) for each in transfers))
    wire.send(amqp.Attach("out", 1, amqp.RECEIVER, source=amqp.Source("a")))
    wire.send(flow(0, 99, 1, 0, count))
    memory.settle()
    assert len(wire.bodies(amqp.Transfer)) == count
    return wire


def outcomes(state, *ids):
    bodies = (amqp.Disposition(amqp.RECEIVER, each, None, True, state) for each in ids)
    return b"".join(map(frames.encode, bodies))


def test_joined_dispositions_settle_only_what_they_name():
    memory = MemoryNode()
    wire = holding(memory, 8)
    accepted = amqp.Accepted()
    wire.receive(
        outcomes(accepted, 0, 1, 3) + outcomes(amqp.Released(), 4) + outcomes(accepted, 5, 6)
    )
    memory.settle()
    queue = memory.core.state.find_queue("default", "a")
    assert (queue.backlog.count, queue.in_flight.count) == (3, 2)


@pytest.mark.parametrize(
    "ending",
    [frames.encode(amqp.Detach(1, True)), frames.encode(amqp.Close()), bytes(8)],
    ids=["detach", "close", "malformed"],
)
def test_dispositions_take_effect_before_the_frame_that_ends_their_link(ending):
    memory = MemoryNode()
    holding(memory, 3).receive(outcomes(amqp.Accepted(), 0, 1) + ending)
    memory.settle()
    queue = memory.core.state.find_queue("default", "a")
    assert (queue.backlog.count, queue.in_flight.count) == (1, 0)


def test_one_disposition_answers_a_read_whatever_each_message_matched():
    memory = MemoryNode()
    wire = MemorySocket(memory)
    wire.send(amqp.Attach("in", 0, amqp.SENDER, target=amqp.Target()))
    addresses = "a", "topic://nobody", "b", "missing", "a"
    wire.receive(
        b"".join(
            frames.encode(amqp.Transfer(0, number, b""), payload=message(to=address))
            for number, address in enumerate(addresses)
        )
    )
    memory.settle()
    answers = [(each.first, each.last, type(each.state)) for each in wire.bodies(amqp.Disposition)]
    assert answers == [(0, 2, amqp.Accepted), (3, None, amqp.Rejected), (4, None, amqp.Accepted)]


@pytest.mark.parametrize(("mode", "sent"), [(amqp.SETTLED, 2), (amqp.UNSETTLED, 0)])
def test_messages_before_one_too_large_for_the_link_go_only_if_they_need_no_outcome(mode, sent):
    memory = MemoryNode()
    wire = MemorySocket(memory)
    packed = [envelope.pack(b"#P2P/QUE/a", b"", bytes(size)) for size in (1, 1, 5000, 1)]
    memory.core.batcher.submit(Publish("default", "", "", packed))
    memory.settle()
    source = amqp.Source("a")
    wire.send(amqp.Attach("out", 1, amqp.RECEIVER, mode, source=source, max_message_size=1000))
    wire.send(flow(0, 99, 1, 0, 4))
    memory.settle()
    assert (len(wire.bodies(amqp.Transfer)), len(wire.bodies(amqp.Detach))) == (sent, 1)
    assert memory.core.state.find_queue("default", "a").backlog.count == 4 - sent

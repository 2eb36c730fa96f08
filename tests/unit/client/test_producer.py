"""The client's window of unanswered messages, with a fake clock and a fake node."""

import asyncio

import pytest

from meshmq import OutcomeUnknown, Refused, envelope, wire
from meshmq.client.commit import Commit
from meshmq.client.producer import Producer
from meshmq.errors import Problem

LIMIT = 10_000_000


@pytest.fixture
def producer():
    return Producer(100_000, 2**30)


def add(producer, now=0.0, *, persistent=True, body=b""):
    future = asyncio.get_running_loop().create_future()
    producer.add(envelope.pack(b"t", b"", body), (persistent, False), future, now)
    return future


async def test_a_resend_keeps_its_numbers_and_says_its_age(producer):
    first, second = add(producer), add(producer)
    list(producer.take_frames(LIMIT, 1.0))
    producer.answer(wire.Outcome(0, 1, None, "life", 5, 0, 1, 0), 1.0)
    producer.rewind()
    (frame,) = producer.take_frames(LIMIT, 3.0)
    assert (frame.sequence, frame.floor, frame.age_ms, len(frame.envelopes)) == (1, 1, 2000, 1)
    assert (first.result().id, second.done()) == ("life-5-0", False)


async def test_a_time_out_is_unknown_only_for_what_was_sent(producer):
    sent = add(producer)
    list(producer.take_frames(LIMIT, 1.0))
    unsent = add(producer)
    producer.expire(30.0, 30.0)
    assert isinstance(sent.exception(), OutcomeUnknown)
    assert isinstance(unsent.exception(), Refused)
    add(producer, 31.0)
    assert [(each.sequence, each.floor) for each in producer.take_frames(LIMIT, 31.0)] == [(1, 1)]


async def test_direct_messages_do_not_postpone_the_time_out_of_a_persistent_one(producer):
    stuck = add(producer)
    for now in range(31):
        add(producer, now, persistent=False)
        list(producer.take_frames(LIMIT, now))
        producer.expire(now, 30.0)
    assert isinstance(stuck.exception(), OutcomeUnknown)


async def test_small_messages_make_no_frame_too_large_for_a_node_with_a_low_limit(producer):
    for _ in range(2000):
        add(producer, body=bytes(124))
    sizes = [len(wire.encode(frame)) for frame in producer.take_frames(124, 1.0)]
    assert max(sizes) <= 124 + wire.FRAME_OVERHEAD_BYTES


def add_commit(producer, count, now=0.0):
    answers = []
    packed = [envelope.pack(b"t", b"", b"")] * count
    producer.add_commit(Commit(packed, [False] * count, [], answers.append), now)
    return answers


async def test_a_transaction_is_sent_whole_once_the_window_has_room_for_it(producer):
    first, second = add_commit(producer, 10_000), add_commit(producer, 10_000)
    *staged, commit = producer.take_frames(LIMIT, 1.0)
    assert (sum(len(each.envelopes) for each in staged), commit) == (10_000, wire.Commit(0, 0, 0))
    producer.answer(wire.Outcome(0, 10_000, None, "life", 5, 0, 1, 0), 1.0)
    assert list(producer.take_frames(LIMIT, 1.0))[-1] == wire.Commit(10_000, 10_000, 0)
    producer.expire(40.0, 30.0)
    assert (len(first[0]), [each.code for each in second]) == (10_000, ["outcome-unknown"])


async def test_a_transaction_that_is_accepted_in_part_has_an_unknown_outcome(producer):
    answers = add_commit(producer, 2)
    list(producer.take_frames(LIMIT, 1.0))
    producer.answer(wire.Outcome(0, 1, None, "life", 5, 0, 1, 0), 1.0)
    producer.answer(wire.Outcome(1, 1, Problem("stale-consumer-epoch", "")), 1.0)
    assert [each.code for each in answers] == ["outcome-unknown"]

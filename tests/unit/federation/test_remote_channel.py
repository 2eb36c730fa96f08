"""A session's channel gives each item once and in order, whatever becomes of its frames."""

from collections import Counter
from random import Random
from types import SimpleNamespace

import pytest

from meshmq_node.federation.remote_queues import frames
from meshmq_node.federation.remote_queues.channel import Channel

COUNT = 300


@pytest.mark.parametrize("seed", range(5))
def test_items_survive_loss_repeats_and_overtaking(seed):
    random, in_flight, taken = Random(seed), [], [[], []]
    router = SimpleNamespace(
        link_state=SimpleNamespace(routes=SimpleNamespace(sites={})),
        counters=Counter(),
        is_jammed=lambda *_: random.random() < 0.1,
    )

    def sender(to):
        return lambda segment, _: in_flight.extend([(to, segment)] * random.choice([0, 1, 1, 2]))

    ends = [Channel(router, "far", sender(1)), Channel(router, "far", sender(0))]
    for turn in range(COUNT + 2000):
        now = turn / 10
        random.shuffle(in_flight)
        for _ in range((len(in_flight) + 1) // 2):
            to, segment = in_flight.pop()
            ends[to].receive(segment, now)
        for end, got in zip(ends, taken, strict=True):
            while (items := end.take()) is not None:
                got += [each.consumer for each in frames.events.decode(items)]
            if turn < COUNT:
                end.post(frames.Started(turn))
            end.flush(now)
    assert taken == [list(range(COUNT))] * 2
    assert [end.held_bytes for end in ends] == [0, 0]
    assert router.counters["remote_queue_resends"]

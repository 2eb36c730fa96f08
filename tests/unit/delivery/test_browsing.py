"""What the jobs that gather messages for a move read from them."""

import pytest

from meshmq import envelope
from meshmq.envelope import Header, Stamp
from meshmq_node.cluster.message_reader import MessageReader
from meshmq_node.delivery.scanning import browsing
from meshmq_node.statemachine import commands
from tests.support.old_folders import Folder
from tests.support.state_machine import TENANT, far_interest

DAY_MS = 86_400_000


@pytest.mark.parametrize("skew_ms", [DAY_MS, -100])
def test_a_move_keeps_the_due_time_whatever_the_origins_clock_said(skew_ms):
    site = Folder().start()
    site.put("q")
    site.run(far_interest(1))
    packed = envelope.pack(b"t", envelope.encode_header(Header(delay_ms=300)), b"")
    stamp = Stamp("far-life", 7, 0, site.now_ms + skew_ms, "", "")
    site.run(commands.Import(TENANT, "far", "far-life", 0, (0, 0), stamp, [packed]))
    queue = site.state.find_queue(TENANT, "q")
    reader = MessageReader(lambda at: site.store.read(at)[2][1:], site.state.incarnation_at)

    def gather():
        yield (yield from browsing.to_move(reader, queue.backlog, 0))

    (_, _, attributes), _ = list(gather())[-1]
    assert attributes.due_ms == [queue.due_times.next_ms] == [min(stamp.time_ms, site.now_ms) + 300]

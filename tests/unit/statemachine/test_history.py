"""The record of what became of messages, and the search through it."""

import pytest

from meshmq.topics import DEAD_MESSAGE_QUEUE
from meshmq.wire import MessageDisposition
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.commands import Settle, Unbind
from meshmq_node.statemachine.history import message_history, search
from meshmq_node.statemachine.history.history_page import Page
from meshmq_node.statemachine.queues.backlog import ORDINAL_BITS
from tests.support.state_machine import TENANT, Site, bind, far_interest, imported


@pytest.fixture(
    params=[1, 3, message_history.PAGE_RECORDS], ids=lambda records: f"pages-of-{records}"
)
def site(request, monkeypatch):
    monkeypatch.setattr(message_history, "PAGE_RECORDS", request.param)
    site = Site()
    site.put("q")
    return site


def states(site, message: str, life: str = "life", tenant: str = TENANT):
    index, ordinal = map(int, message.split("-"))
    pages, open_page = site.state.history.capture()
    wanted = search.MessageId(life, index << ORDINAL_BITS | ordinal)
    pages.append(Page.pack(*open_page))
    found, _ = search.find(pages, tenant, wanted, is_native=life == "life")
    return [(fate.queue, fate.state, fate.deliveries) for fate in found]


def test_each_message_of_a_batch_has_its_own_outcome_across_pages_and_a_snapshot(site):
    ids = site.publish(5)
    site.run(bind(1, credit=4))
    site.run(Settle(1, 1, MessageDisposition.NACK, [(2, 3)]))
    site.restore()
    site.run(Settle(1, 1, MessageDisposition.REJECT, [(1, 2)]))
    site.run(Settle(1, 1, MessageDisposition.ACK, [(0, 1)]))
    assert states(site, ids[3]) == [("q", "delivered", 1)]
    site.run(Unbind(1))
    site.restore()
    assert [states(site, each) for each in ids[:3]] == [
        [("q", "acknowledged", 1)],
        [("q", "dead-lettered", 1), (DEAD_MESSAGE_QUEUE, "waiting", 0)],
        [("q", "waiting", 2)],
    ]
    assert states(site, ids[0], tenant="other") == []


def test_a_queue_that_is_made_again_does_not_change_the_fates_in_the_old_one(site):
    (old,) = site.publish()
    site.run(commands.DeleteQueue(TENANT, "q"))
    site.put("q")
    (new,) = site.publish()
    site.run(bind(1))
    assert states(site, old) + states(site, new) == [("q", "removed", 0), ("q", "delivered", 1)]


def test_an_import_is_found_by_its_origins_id_and_an_outbox_is_a_place(site):
    site.run(far_interest(1, "out"))
    sent, forgotten = site.publish(2, "out")
    site.run(imported(0, 3))
    site.run(commands.Release("far", TENANT, "life", 1))
    site.run(commands.ForgetSite("far"))
    assert states(site, "1-2", "far-life") == [("q", "waiting", 0)]
    assert states(site, "1-3", "far-life") == states(site, "1-2", "third-life") == []
    assert states(site, sent) == [("#OUTBOX/far", "acknowledged", 0)]
    assert states(site, forgotten) == [("#OUTBOX/far", "removed", 0)]


def test_trimming_keeps_every_place_of_the_promised_number_of_messages(monkeypatch):
    monkeypatch.setattr(message_history, "PAGE_RECORDS", 3)
    monkeypatch.setattr(message_history, "MESSAGES_MIN", 20)
    site, ids = Site(), []
    site.put("q")
    site.put("r")
    for count in [1, 7, 20, 2, 1, 25, 3] * 4:
        ids += site.publish(count)
        site.restore()
        assert len(states(site, ids[-20:][0])) == 2
    assert states(site, ids[0]) == []


def test_the_last_million_messages_are_kept_and_older_ones_let_go(monkeypatch):
    monkeypatch.setattr(message_history, "PAGE_RECORDS", 64)
    site = Site()
    site.put("q")
    firsts = [site.publish(1000)[0] for _ in range(1200)]
    assert (states(site, firsts[0]), states(site, firsts[-1000])) == ([], [("q", "waiting", 0)])


def test_no_numbers_in_an_import_can_break_a_snapshot(site):
    for stream in "abcde":
        command = imported(2**62, 1)
        command.stream, command.held = stream, (0, 2**62)
        site.run(command)
    site.restore()
    assert site.depth("q") == 5

"""A salvaged message is found by its id, though the live log has another entry at that index."""

from meshmq_node.cluster.message_reader import MessageReader
from meshmq_node.delivery.scanning import browsing
from meshmq_node.statemachine.history import search
from meshmq_node.statemachine.history.history_page import Page
from meshmq_node.statemachine.queues.backlog import ORDINAL_BITS
from tests.support.old_folders import Folder
from tests.support.state_machine import TENANT


def test_an_id_from_just_past_the_fork_is_traced_and_browsed():
    old = Folder().start()
    old.put("q")
    live = old.twin().promote()
    old.put_out("late")
    assert live.salvaged(old) == 1
    state, wanted = live.state, search.MessageId("life", old.index << ORDINAL_BITS)
    assert state.gave_id("life", old.index)

    pages, open_page = state.history.capture()
    fates, _ = search.find([*pages, Page.pack(*open_page)], TENANT, wanted, is_native=True)
    assert [fate.queue for fate in fates] == ["q"]

    reader = MessageReader(lambda at: live.store.read(at)[2][1:], state.incarnation_at)

    def browse():
        backlog = state.find_queue(TENANT, "q").backlog
        yield (yield from browsing.find(reader, state, backlog, wanted))

    assert list(browse())[-1] == 0

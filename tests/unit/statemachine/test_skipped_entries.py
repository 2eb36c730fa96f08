"""What the state machine does with an entry that the operator has told it to skip."""

import pytest

from meshmq_node.statemachine.apply import skipped_entries
from meshmq_node.statemachine.commands import Batch
from meshmq_node.statemachine.entries import make_entry, open_entry
from tests.support.state_machine import (
    TENANT,
    Site,
    far_interest,
    imported,
    numbered,
    publish,
)


def test_the_other_commands_of_an_entry_keep_their_ids_and_a_skipped_import_is_kept_as_dead():
    site = Site()
    site.put("q")
    site.run(far_interest(1))
    batch = [publish(2, numbering=numbered(0)), imported(0, 3), publish(1)]
    site.machine.skips = {(site.index + 1, 0): frozenset({0, 1})}
    site.apply(Batch("node", 1, 2, batch))
    backlog = site.state.find_queue(TENANT, "q").backlog
    assert list(backlog.positions(0, backlog.end)) == [site.index << 16 | 5]
    site.run(imported(0, 3))
    assert (site.depth("q"), site.depth("#DEAD_MSG_QUEUE")) == (1, 3)
    site.restore()
    assert site.state.skipped == [site.index - 1]
    assert site.publish(2, numbering=numbered(0)) == [skipped_entries.SKIPPED.code] * 2


def test_an_entry_of_which_nothing_can_be_read_is_named_and_can_be_skipped():
    site, opened = Site(), open_entry(make_entry(1, b"\xc1"))
    with pytest.raises(
        skipped_entries.EntryFailed, match="entry 1 cannot be applied: its command Unre"
    ):
        site.machine.apply(1, *opened)
    site = Site()
    site.machine.skips = {(1, 0): frozenset({0})}
    site.machine.apply(1, *opened)
    assert site.state.skipped == [1]

"""The state machine's packed containers, against plain sets and dictionaries."""

from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from meshmq_node.statemachine.queues import ranges as ranges_module
from meshmq_node.statemachine.queues import timetable
from meshmq_node.statemachine.queues.backlog import CHUNK_MESSAGES, Backlog, Column, Run
from meshmq_node.statemachine.queues.ranges import Ranges
from meshmq_node.statemachine.queues.timetable import Timetable
from tests.support.invariants import members

numbers = st.integers(0, 60)
lengths = st.sampled_from([-1, 0, 1, 1, 1, 1, 2, 3, 25])


@patch.object(ranges_module, "BLOCK_BOUNDS", 2)
@given(st.lists(st.tuples(st.booleans(), numbers, lengths), min_size=40))
def test_ranges_behave_as_a_set(steps):
    ranges, model = Ranges(), set()
    for is_adding, start, length in steps:
        end = max(start + length, 0)
        named = set(range(start, end))
        assert members(ranges.outside(start, end)) == sorted(named - model)
        assert members(ranges.remove(start, end)) == sorted(model & named)
        model -= named
        if is_adding:
            ranges.add(start, end)
            model |= named
        assert (members(ranges), ranges.count) == (sorted(model), len(model))
        assert len(list(ranges)) == sum(number - 1 not in model for number in model)
        assert {number for number in range(90) if number in ranges} == model
    assert list(Ranges.unpack(ranges.pack())) == list(ranges)


counts = st.sampled_from([1, 2, 700, 1000, CHUNK_MESSAGES - 1, CHUNK_MESSAGES, CHUNK_MESSAGES + 1])


@given(st.lists(st.tuples(st.booleans(), counts, st.integers(0, 3000)), max_size=10))
def test_a_backlog_behaves_as_a_dictionary(steps):
    backlog, model = Backlog(), {}
    for index, (is_adding, count, place) in enumerate(steps):
        if is_adding:
            start, sizes = backlog.end, [place + offset for offset in range(count)]
            backlog.append(Run(index << 16, sizes), index)
            if index % 2:
                backlog.set_values(Column.KEY, start, sizes)
            for at, size in enumerate(sizes):
                model[start + at] = (index << 16) + at, size, size * (index % 2), index
        else:
            for start, end in list(backlog.held.within(place, place + count)):
                freed = sum(model.pop(sequence)[1] for sequence in range(start, end))
                assert backlog.release(start, end) == freed
        found = [
            facts
            for run in backlog.held
            for facts in zip(
                backlog.positions(*run),
                backlog.sizes(*run),
                backlog.values(Column.KEY, *run),
                map(backlog.arrival_ms, range(*run)),
                strict=True,
            )
        ]
        assert found == list(model.values())
        assert (backlog.count, backlog.bytes) == (len(model), sum(each[1] for each in found))
        assert set(backlog.chunks) == {sequence // CHUNK_MESSAGES for sequence in model}


def test_a_message_that_stays_behind_does_not_keep_its_whole_chunk():
    backlog = Backlog()
    backlog.append(Run(0, list(range(CHUNK_MESSAGES))), 5)
    backlog.release(0, 500)
    backlog.release(501, CHUNK_MESSAGES)
    assert list(backlog.chunks[0].sizes) == list(backlog.sizes(500, 501)) == [500]


def test_a_run_is_cut_where_it_reaches_the_limit_and_always_holds_one_message():
    backlog = Backlog()
    backlog.append(Run(0, [10, 10, 10]), 0)
    fits = [backlog.fit(0, 3, limit) for limit in (1, 10, 11, 99)]
    assert fits == [(1, 10), (1, 10), (2, 20), (3, 30)]


def test_the_parts_of_a_large_message_go_with_it():
    backlog, runs = Backlog(), [Run(0, [1]), Run(1, [600_000], (7, 8))]
    for run in runs:
        backlog.append(run, 0)
    assert backlog.parts_in(0, 2) == {1: (7, 8)}
    found = [(run.position, run.sizes, run.parts) for run in backlog.runs(0, 2)]
    assert found == [(0, [1], ()), (1, [600_000], (7, 8))]
    backlog.release(1, 2)
    assert backlog.parts == {}


@patch.object(timetable, "BLOCK_RUNS", 2)
@given(st.lists(st.tuples(numbers, st.booleans()), min_size=30))
def test_a_timetable_gives_what_is_live_in_order_of_time(steps):
    table, live = Timetable(), Ranges()
    for sequence, (time_ms, stays) in enumerate(steps):
        live.add(sequence, sequence + 1)
        table.add(time_ms, sequence, sequence + 1, live)
        if not stays:
            live.remove(sequence, sequence + 1)
    taken = []
    while table.blocks:
        taken.append((table.next_ms, table.take(1)[0]))
    expected = sorted((time_ms, at) for at, (time_ms, stays) in enumerate(steps) if stays)
    assert [each for each in taken if each[1] in live] == expected


def test_a_timetable_does_not_grow_with_messages_that_have_left():
    table, live = Timetable(), Ranges([(0, 1)])
    table.add(1, 0, 1, live)
    for sequence in range(1, 50_000):
        table.add(sequence, sequence, sequence + 1, live)
    assert sum(len(times) for times, _ in table.blocks) <= 4 * timetable.BLOCK_RUNS

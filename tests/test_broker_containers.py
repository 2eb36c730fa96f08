"""The state machine's packed containers, against plain sets and dictionaries."""

from hypothesis import given
from hypothesis import strategies as st

from node.broker.backlog import CHUNK_MESSAGES, Backlog
from node.broker.ranges import Ranges

numbers = st.integers(0, 24)


def members(ranges) -> list[int]:
    return [number for start, end in ranges for number in range(start, end)]


@given(st.lists(st.tuples(st.booleans(), numbers, numbers), min_size=10))
def test_ranges_behave_as_a_set(steps):
    ranges, model = Ranges(), set()
    for is_adding, start, end in steps:
        named = set(range(start, end))
        assert members(ranges.remove(start, end)) == sorted(model & named)
        model -= named
        if is_adding:
            ranges.add(start, end)
            model |= named
        assert (members(ranges), ranges.count) == (sorted(model), len(model))
        assert len(list(ranges)) == sum(number - 1 not in model for number in model)


counts = st.sampled_from([1, 2, 700, CHUNK_MESSAGES - 1, CHUNK_MESSAGES, CHUNK_MESSAGES + 1])


@given(st.lists(st.tuples(st.booleans(), counts, st.integers(0, 3000)), max_size=10))
def test_a_backlog_behaves_as_a_dictionary(steps):
    backlog, held, model = Backlog(), Ranges(), {}
    for index, (is_adding, count, place) in enumerate(steps):
        if is_adding:
            start, sizes = backlog.end, [place + offset for offset in range(count)]
            backlog.extend(index << 16, sizes)
            held.add(start, start + count)
            model |= {start + at: ((index << 16) + at, size) for at, size in enumerate(sizes)}
        else:
            for start, end in held.remove(place, place + count):
                freed = sum(model.pop(sequence)[1] for sequence in range(start, end))
                assert backlog.release(start, end) == freed
        found = [
            pair
            for run in held
            for pair in zip(backlog.positions(*run), backlog.sizes(*run), strict=True)
        ]
        assert found == list(model.values())
        assert (backlog.count, backlog.bytes) == (len(model), sum(size for _, size in found))
        assert set(backlog.chunks) == {sequence // CHUNK_MESSAGES for sequence in model}


def test_a_run_is_cut_where_it_reaches_the_limit_and_always_holds_one_message():
    backlog = Backlog()
    backlog.extend(0, [10, 10, 10])
    fits = [backlog.fit(0, 3, limit) for limit in (1, 10, 11, 99)]
    assert fits == [(1, 10), (1, 10), (2, 20), (3, 30)]


def test_the_parts_of_a_large_message_go_with_it():
    backlog = Backlog()
    backlog.extend(0, [1])
    backlog.extend(9 << 16, [600_000], (7, 8))
    assert backlog.parts_in(0, 2) == {1: (7, 8)}
    backlog.release(1, 2)
    assert backlog.parts == {}

"""The transaction drill's check, and its schedule of kills."""

import pytest

from meshmq_node.tools.drill import schedule
from meshmq_node.tools.drill.transaction_check import Arrivals, body_of

SOUND = {"arrived": 4, "lost": 0, "duplicated": 0, "reordered": 0, "invented": 0}


def arrivals_of(bodies):
    arrivals = Arrivals(4)
    for each in bodies:
        arrivals.add(body_of(each) if isinstance(each, int) else each)
    return arrivals


def test_each_message_once_and_in_order_is_sound():
    arrivals = arrivals_of([0, 1, 2, 3])
    assert (arrivals.counts(), arrivals.findings()) == (SOUND, [])


@pytest.mark.parametrize(
    ("bodies", "differences", "finding"),
    [
        ([], {"arrived": 0, "lost": 4}, "Number 0 is the first that never arrived."),
        ([1, 2, 3], {"arrived": 3, "lost": 1}, "Number 0 is the first that never arrived."),
        ([0, 1, 3], {"arrived": 3, "lost": 1}, "Number 2 is the first that never arrived."),
        ([0, 1, 2], {"arrived": 3, "lost": 1}, "Number 3 is the first that never arrived."),
        ([0, 1, 2, 3, 3], {"duplicated": 1}, "Number 3 arrived again."),
        ([0, 1, 0, 1, 2, 3], {"duplicated": 2}, "Number 0 arrived again."),
        ([0, 2, 1, 3], {"reordered": 1}, "Number 1 came after 2."),
        ([0, 1, 2, 3, 4], {"invented": 1}, "nobody sent"),
        ([0, 1, 2, 3, b""], {"invented": 1}, "nobody sent"),
        ([0, 1, 2, body_of(3)[:-1]], {"arrived": 3, "lost": 1, "invented": 1}, "Number 3 is"),
    ],
)
def test_a_violation_is_counted_and_described(bodies, differences, finding):
    arrivals = arrivals_of(bodies)
    assert arrivals.counts() == SOUND | differences
    assert finding in arrivals.findings()[0]


def test_the_findings_are_bounded():
    assert len(arrivals_of([0, 1, 2, 3] * 100).findings()) == 20


@pytest.mark.parametrize("messages", [1, 2000, 2001, 100_000])
def test_each_stretch_has_a_kill_within_it(messages):
    start = 0
    for kill in schedule.kills(7, messages):
        assert start <= kill.number < kill.stretch_end <= start + schedule.STRETCH
        start = kill.stretch_end
    assert start == messages


def test_the_seed_fixes_the_kills_and_ten_of_them_cover_every_kind():
    one, same, other = (list(schedule.kills(seed, 20_000)) for seed in (7, 7, 8))
    assert one == same != other
    assert len({kill.victims for kill in one}) == 8

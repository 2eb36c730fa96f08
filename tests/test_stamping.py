"""The time that a leader puts on an entry."""

import pytest

from node.context import Clock
from node.stamping import Stamper

VOTERS = ["leader", "second", "third"]
TRUE_MS, YEAR_MS = 2 * 10**12, 365 * 86_400_000


@pytest.mark.parametrize(
    ("own_ms", "others_ms"),
    [
        (TRUE_MS + YEAR_MS, [TRUE_MS, TRUE_MS]),
        (TRUE_MS + YEAR_MS, [TRUE_MS]),
        (TRUE_MS, [TRUE_MS + YEAR_MS, TRUE_MS]),
        (TRUE_MS, [TRUE_MS + YEAR_MS]),
        (TRUE_MS, [TRUE_MS - YEAR_MS, TRUE_MS]),
    ],
)
def test_one_wrong_clock_does_not_move_the_stamp(own_ms, others_ms):
    stamper = Stamper(Clock(5.0, own_ms))
    for peer, time_ms in zip(VOTERS[1:], others_ms, strict=False):
        stamper.heard(peer, time_ms)
    assert stamper.stamp(VOTERS, 0) == TRUE_MS


def test_a_jump_of_the_leaders_own_clock_is_not_followed():
    clock = Clock(5.0, TRUE_MS)
    stamper = Stamper(clock)
    stamper.heard("second", TRUE_MS)
    clock.now, clock.wall_ms = 6.0, TRUE_MS + YEAR_MS
    assert stamper.stamp(VOTERS, 0) == TRUE_MS + 1000


def test_time_stands_still_without_a_majority_of_clocks_and_never_runs_back():
    stamper = Stamper(Clock(5.0, TRUE_MS))
    stamper.heard("learner", TRUE_MS)
    assert stamper.stamp(VOTERS, 7) == 7
    assert stamper.stamp(["leader"], TRUE_MS + 1) == TRUE_MS + 1

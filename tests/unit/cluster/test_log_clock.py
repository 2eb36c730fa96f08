"""The time that a leader puts on an entry."""

import pytest

from meshmq_node.base.context import Clock
from meshmq_node.cluster.log_clock import LogClock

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
    log_clock = LogClock(Clock(5.0, own_ms))
    for peer, time_ms in zip(VOTERS[1:], others_ms, strict=False):
        log_clock.heard(peer, time_ms)
    assert log_clock.stamp(VOTERS, 0) == TRUE_MS


def test_a_jump_of_the_leaders_own_clock_is_not_followed():
    clock = Clock(5.0, TRUE_MS)
    log_clock = LogClock(clock)
    log_clock.heard("second", TRUE_MS)
    clock.now, clock.wall_ms = 6.0, TRUE_MS + YEAR_MS
    assert log_clock.stamp(VOTERS, 0) == TRUE_MS + 1000


def test_time_stands_still_without_a_majority_of_clocks_and_never_runs_back():
    log_clock = LogClock(Clock(5.0, TRUE_MS))
    log_clock.heard("learner", TRUE_MS)
    assert log_clock.stamp(VOTERS, 7) == 7
    assert log_clock.stamp(["leader"], TRUE_MS + 1) == TRUE_MS + 1


def test_time_goes_on_while_the_other_clocks_are_out_of_reach():
    clock = Clock(5.0, TRUE_MS)
    log_clock = LogClock(clock)
    log_clock.heard("second", TRUE_MS)
    log_clock.stamp(VOTERS, 0)
    log_clock.forget("second")
    clock.now, clock.wall_ms = 65.0, TRUE_MS + YEAR_MS
    assert log_clock.stamp(VOTERS, TRUE_MS) == TRUE_MS + 60_000


def test_after_a_clock_is_set_back_time_goes_at_half_speed_until_it_has_caught_up():
    clock, stamps = Clock(0.0, TRUE_MS), [TRUE_MS + 2000]
    log_clock = LogClock(clock)
    for second in range(7):
        clock.now, clock.wall_ms = second, TRUE_MS + second * 1000
        stamps.append(log_clock.stamp(["leader"], stamps[-1]))
    assert [each - TRUE_MS for each in stamps[1:]] == [2000, 2500, 3000, 3000, 4000, 5000, 6000]

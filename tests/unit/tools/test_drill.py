"""The drill's schedule of faults, and its timing of pauses."""

from itertools import islice

from meshmq_node.tools.drill import schedule
from meshmq_node.tools.drill.pause_timer import PauseTimer
from meshmq_node.tools.drill.schedule import Action, Target


def test_a_seed_fixes_the_faults() -> None:
    first, again, other = (list(islice(schedule.faults(seed), 50)) for seed in (1, 1, 2))
    assert first == again != other
    assert {fault.target for fault in first} == set(Target)
    assert {fault.action for fault in first} == set(Action)
    wiped = {fault.target for fault in first if fault.action is Action.WIPE}
    assert wiped == {Target.LEADER, Target.FOLLOWER, Target.CONSUMER}


def test_a_replaced_consumers_late_messages_do_not_shorten_a_pause() -> None:
    pause_timer = PauseTimer(["eu"], ["eu"], now=0)
    for epoch, now in ((1, 1), (2, 4), (1, 7), (2, 10)):
        pause_timer.delivered("eu", epoch, now)
    assert not pause_timer.all_moved_since(5)
    pause_timer.accepted(0, 8)
    assert pause_timer.all_moved_since(5)
    pauses = pause_timer.take_pauses()
    assert (pauses.takeover, pauses.delivery, pauses.publish) == ({"eu": 3}, {"eu": 6}, {"eu": 8})
    assert not pause_timer.take_pauses().takeover

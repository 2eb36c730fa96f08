"""Which standby node stands in a forced promotion, once votes have been cast."""

from random import Random
from types import SimpleNamespace

from meshmq_consensus.elections import takeover_term
from meshmq_consensus.membership import Member, Membership
from meshmq_node.cluster.site_frames import Position, TakeOver
from meshmq_node.cluster.standby import problems
from meshmq_node.cluster.standby.takeover import Takeover

LAST, FLOOR = (1, 50), (0, 0)


def voter_for_a(*connected):
    """Node c of the standby a, b, c. The logs are equal, so c would be the first choice."""
    members = Membership(tuple(Member(each, each, "", True, True) for each in "abc"))
    log = SimpleNamespace(
        term=takeover_term(1), vote="a", last=LAST, floor=FLOOR, membership=members
    )
    status = SimpleNamespace(
        me=SimpleNamespace(id="c", name="c", incarnation="life"),
        state=SimpleNamespace(now_ms=0),
        clock=SimpleNamespace(now=1),
    )
    replica = SimpleNamespace(id="c", log=log, leading=None, is_catching_up=False)
    takeover = Takeover(status, replica, None, Random(0))
    takeover.positions = {each: Position(LAST, FLOOR, 0) for each in connected}
    return takeover


def test_a_voter_leaves_the_next_attempt_to_its_candidate_who_may_have_won():
    takeover = voter_for_a("a")
    assert takeover.choose()[0] == "a"
    assert takeover.begin(TakeOver("life")) is problems.UNDER_WAY


def test_a_voter_whose_candidate_is_lost_stands_only_with_most_of_the_standby():
    assert voter_for_a("b").choose()[0] == "c"
    assert voter_for_a().begin(TakeOver("life")) is problems.UNDER_WAY

"""A neighbour that is a little behind is sent the changes, and not a whole set of subscriptions."""

from meshmq_mesh.frames import Interest
from meshmq_mesh.interest import InterestTable


def table_after(changes: int) -> InterestTable:
    table = InterestTable()
    table.apply(Interest("n", None, (1, 0), [("default", "first")], []))
    for count in range(changes):
        table.apply(Interest("n", (1, count), (1, count + 1), [("default", f"t/{count}")], []))
    return table


def test_a_little_behind_gets_only_what_it_lacks():
    changes = table_after(5).sets["n"].since("n", (1, 3))
    assert [change.added for change in changes] == [[("default", "t/3")], [("default", "t/4")]]


def test_far_behind_gets_the_whole_set():
    [whole] = table_after(500).sets["n"].since("n", (1, 3))
    assert (whole.base, len(whole.added)) == (None, 501)


def test_changes_from_before_a_whole_set_are_not_sent():
    table = table_after(5)
    table.apply(whole := Interest("n", None, (2, 0), [("default", "anew")], []))
    assert table.sets["n"].since("n", (1, 3)) == [whole]

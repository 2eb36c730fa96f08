"""The ledger catches each violation, and raises no alarm at what a correct failover does."""

import tracemalloc
from collections.abc import Iterable

from hypothesis import given
from hypothesis import strategies as st

from meshmq_node.tools.drill.ledger import Delivery, Ledger, PublishOutcome
from meshmq_node.tools.drill.number_set import NumberSet

CREDIT = 5


def ledger_with(*outcomes: PublishOutcome, queues: tuple[str, ...] = ("q",)) -> Ledger:
    ledger = Ledger(1, queues, CREDIT)
    for outcome in outcomes:
        ledger.answered(0, ledger.next_number(0), outcome)
    return ledger


def accepted(count: int) -> Ledger:
    outcomes: list[PublishOutcome] = ["accepted"] * count
    return ledger_with(*outcomes)


def deliver(
    ledger: Ledger, numbers: Iterable[int], epoch: int = 1, marked: bool = False, copy: str = "a"
) -> None:
    for number in numbers:
        ledger.delivered(Delivery("q", 0, number, f"{copy}-{number}", epoch, marked))


def violations(ledger: Ledger) -> dict[str, int]:
    counts = ledger.counts()
    names = "lost", "duplicated", "reordered", "invented"
    found = {name: getattr(counts, name) for name in names if getattr(counts, name)}
    assert counts.violations == sum(found.values())
    assert bool(ledger.findings()) == bool(found)
    return found


def test_an_accepted_message_that_never_comes_is_lost() -> None:
    ledger = accepted(5)
    deliver(ledger, [0, 2, 3])
    assert violations(ledger) == {"lost": 2}
    assert ledger.findings()[0] == "q never delivered the accepted number 1 of publisher 0."


def test_salvaged_messages_may_be_late_but_not_repeated_or_out_of_their_own_order() -> None:
    def salvage(ledger: Ledger, *numbers: int) -> dict[str, int]:
        deliver(ledger, [0, 3])
        for number in numbers:
            ledger.delivered(Delivery("q", 0, number, f"a-{number}", 1, False, is_salvaged=True))
        return violations(ledger)

    assert salvage(accepted(4), 1, 2) == {}
    assert salvage(accepted(4), 2, 1) == {"reordered": 1}
    assert salvage(accepted(4), 1, 2, 3) == {"duplicated": 1}


def test_a_message_must_reach_every_queue() -> None:
    ledger = ledger_with("accepted", "accepted", queues=("q", "far"))
    deliver(ledger, [0])
    assert violations(ledger) == {"lost": 2}


def test_an_unknown_message_may_come_or_not() -> None:
    ledger = ledger_with("unknown", "unknown", "refused", "accepted")
    deliver(ledger, [1, 3])
    assert violations(ledger) == {}
    assert (ledger.counts().unknown, ledger.counts().refused) == (2, 1)


def test_a_refused_message_is_invented_even_if_it_comes_before_the_refusal() -> None:
    ledger = ledger_with()
    number = ledger.next_number(0)
    deliver(ledger, [number])
    ledger.answered(0, number, "refused")
    assert violations(ledger) == {"invented": 1}


def test_what_nobody_sent_is_invented() -> None:
    ledger = accepted(1)
    deliver(ledger, [0, 1])
    ledger.delivered(Delivery("q", 7, 0, "a", 1, False))
    ledger.delivered_unknown_body("q")
    assert violations(ledger) == {"invented": 3}


def test_a_repeat_without_the_redelivered_flag_is_a_duplicate() -> None:
    for first_is_marked in (False, True):
        for epoch in (1, 2):
            ledger = accepted(1)
            deliver(ledger, [0], marked=first_is_marked)
            deliver(ledger, [0], epoch)
            assert violations(ledger) == {"duplicated": 1}


def test_two_unmarked_deliveries_are_duplicates_whichever_comes_first() -> None:
    ledger = accepted(1)
    deliver(ledger, [0], epoch=2)
    deliver(ledger, [0], epoch=1)
    assert violations(ledger) == {"duplicated": 1}


def test_the_redelivered_flag_does_not_hide_a_second_copy() -> None:
    ledger = accepted(1)
    deliver(ledger, [0])
    deliver(ledger, [0], epoch=2, marked=True, copy="b")
    assert violations(ledger) == {"duplicated": 1}


def test_the_redelivered_flag_does_not_hide_the_return_of_a_message_long_acknowledged() -> None:
    ledger = accepted(CREDIT + 1)
    deliver(ledger, range(CREDIT + 1))
    deliver(ledger, range(CREDIT + 1), epoch=2, marked=True)
    assert violations(ledger) == {"duplicated": 1}


def test_first_deliveries_out_of_order_are_reordered_marked_or_not() -> None:
    for marked in (False, True):
        ledger = accepted(3)
        deliver(ledger, [0, 2])
        deliver(ledger, [1], epoch=2, marked=marked)
        assert violations(ledger) == {"reordered": 1}


def test_redeliveries_keep_their_order_too() -> None:
    ledger = accepted(2)
    deliver(ledger, [0, 1])
    deliver(ledger, [1, 0], epoch=2, marked=True)
    assert violations(ledger) == {"reordered": 1}


def test_publishers_are_ordered_apart() -> None:
    ledger = Ledger(2, ["q"], CREDIT)
    for publisher in (0, 0, 1, 1):
        number = ledger.next_number(publisher)
        ledger.answered(publisher, number, "accepted")
        ledger.delivered(Delivery("q", publisher, number, f"{publisher}-{number}", 1, False))
    assert violations(ledger) == {}


def test_a_replaced_consumer_may_get_first_deliveries_late() -> None:
    ledger = accepted(50)
    deliver(ledger, [0])
    deliver(ledger, range(CREDIT), epoch=2, marked=True)
    deliver(ledger, range(CREDIT, 50), epoch=2)
    deliver(ledger, range(1, CREDIT), epoch=1)
    assert violations(ledger) == {}
    assert ledger.counts().redelivered == CREDIT


@given(st.lists(st.tuples(st.sampled_from(["read", "read", "commit", "fail"]), st.integers(0, 9))))
def test_no_history_of_a_correct_queue_raises_an_alarm(steps: list[tuple[str, int]]) -> None:
    """Each epoch's deliveries are read in order, but at any time, or only in part."""
    total = 40
    ledger = accepted(total)
    unread: list[list[tuple[int, bool]]] = [[]]
    oldest = handed_end = read_end = cursor = 0

    def step(action: str, choice: int) -> None:
        nonlocal oldest, handed_end, read_end, cursor
        while handed_end < min(oldest + CREDIT, total):
            unread[-1].append((handed_end, handed_end < cursor))
            handed_end += 1
            cursor = max(cursor, handed_end)
        epoch = max(len(unread) - choice // 4, 1)
        if action == "read" and unread[epoch - 1]:
            number, marked = unread[epoch - 1].pop(0)
            deliver(ledger, [number], epoch, marked)
            read_end = number + 1 if epoch == len(unread) else read_end
        elif action == "commit":
            oldest = read_end
        elif action == "fail":
            unread.append([])
            handed_end = read_end = oldest

    for action, choice in [*steps, *[("read", 0), ("commit", 0)] * total, *[("read", 4)] * CREDIT]:
        step(action, choice)
    assert violations(ledger) == {}


def test_memory_does_not_grow_with_the_messages() -> None:
    tracemalloc.start()
    try:
        ledger = ledger_with()
        for _ in range(20_000):
            number = ledger.next_number(0)
            ledger.answered(0, number, "accepted")
            deliver(ledger, [number])
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert ledger.counts().accepted == 20_000 > held


@given(st.lists(st.integers(0, 30)), st.lists(st.integers(0, 30)))
def test_numbers_behave_as_a_set(left: list[int], right: list[int]) -> None:
    def build(members: Iterable[int]) -> NumberSet:
        numbers = NumberSet()
        for member in members:
            numbers.add(member)
        return numbers

    for found, expected in (
        (build(left) | build(right), set(left) | set(right)),
        (build(left) - build(right), set(left) - set(right)),
        (build(left) & build(right), set(left) & set(right)),
    ):
        assert {number for number in range(32) if number in found} == expected
        assert list(found.runs()) == list(build(sorted(expected)).runs())
        assert len(found) == len(expected)

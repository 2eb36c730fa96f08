"""The REST benchmark notices a delivery that is lost, repeated or changed."""

import pytest

from benchmarks import rest
from benchmarks.results import BenchmarkFailed

FAULTS = {
    "lost": lambda first, second: [second],
    "repeated": lambda first, second: [first, first],
    "topic": lambda first, second: [rest._Message(f"x{first.topic}", first.body)],
    "body": lambda first, second: [rest._Message(first.topic, first.body[:-1])],
}


def orders_for_first_queue():
    orders = rest._Orders()
    made = [rest._Message(*orders.make(7, number)) for number in range(200)]
    return orders, [each for each in made if "/org0/" in each.topic]


def test_the_right_deliveries_pass():
    orders, messages = orders_for_first_queue()
    assert all(200 <= len(each.body) <= 1200 for each in messages)
    assert orders.awaited(0) == len(messages) > 0
    orders.check(0, messages)
    assert (orders.awaited(0), orders.delivered) == (0, len(messages))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_delivery_fails(fault):
    orders, messages = orders_for_first_queue()
    with pytest.raises(BenchmarkFailed):
        orders.check(0, FAULTS[fault](*messages[:2]))

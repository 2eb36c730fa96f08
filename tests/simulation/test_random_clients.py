"""MQTT and AMQP clients that act at random, against a node that runs in memory."""

from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import mqtt_packets as packets
from tests.support.amqp_fuzzing import busy_worker, check_connection
from tests.support.mqtt_fuzzing import check_bytes, check_moves


@pytest.mark.parametrize("first", [0, 10, 20])
def test_clients_that_act_at_random_break_no_rule_and_leave_nothing_behind(first):
    for seed in range(first, first + 10):
        check_moves(Random(seed).randbytes(600))
        check_bytes(
            packets.publish(5, "a", Random(seed).randbytes(3), 1, 1) + Random(seed).randbytes(9)
        )


def test_no_transaction_strands_a_message():
    for seed in range(20):
        check_connection(busy_worker(Random(seed)))


@settings(max_examples=60)
@given(st.randoms(use_true_random=True))
def test_no_client_leaves_anything_behind(random):
    check_connection(random.randbytes(900))

"""Bindings that need a test are filed so that a message meets few of them."""

import random

import pytest

from meshmq_node.statemachine.exchanges.binding_index import BindingIndex
from meshmq_node.statemachine.exchanges.checks import binding
from meshmq_node.statemachine.exchanges.patterns import Matcher


def matcher(kind, number):
    key = f"#.hall.#.line{number}.#.alarm" if kind == "topic" else ""
    arguments = {"kind": "order", "store": number} if kind == "headers" else {}
    return Matcher(binding("events", f"q{number % 7}", key, arguments, False), kind)


@pytest.mark.parametrize("kind", ["topic", "headers"])
def test_what_all_bindings_share_does_not_gather_them_and_removal_leaves_nothing(kind) -> None:
    index = BindingIndex(is_by_headers=kind == "headers")
    matchers = [matcher(kind, number) for number in range(200)]
    for each in matchers:
        index.add(each)
    assert max(map(len, index.filed.values())) == 1
    random.Random(1).shuffle(matchers)
    for each in matchers:
        index.remove(each)
    assert not (index.filed or index.places or index.destinations or index.most_tried)

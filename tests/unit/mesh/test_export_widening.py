"""Finding out whether a new export list lets out a topic that the old one did not."""

from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshmq_mesh.export_widening import ExportListComparer, TooComplex
from meshmq_mesh.topic_list import TopicList

_LEVELS = ["a", "ab", "a*", "*", "$s"]
_patterns = st.builds(
    lambda sign, levels, tail: sign + ("/".join(levels + tail) or ">"),
    st.sampled_from(["", "", "!"]),
    st.lists(st.sampled_from(_LEVELS), max_size=2),
    st.sampled_from([[], [">"]]),
)
_lists = st.none() | st.lists(_patterns, max_size=4).map(tuple)
_TOPICS = [
    "/".join(levels)
    for length in range(1, 5)
    for levels in product(
        ["a", "ab", "ax", "x", "$s", "$x"][: 6 if length < 4 else 5], repeat=length
    )
] + ["$x/x/x/x"]


@given(_lists, _lists)
def test_a_list_is_found_wider_exactly_if_it_lets_another_topic_out(old, new):
    before, after = TopicList(old), TopicList(new)
    is_wider = any(after.allows(topic) and not before.allows(topic) for topic in _TOPICS)
    assert any(ExportListComparer(10**6).widenings(old, new)) == is_wider


def test_comparing_lists_has_a_bound():
    old = tuple(f"!a/{number}" for number in range(1000))
    with pytest.raises(TooComplex):
        list(
            ExportListComparer(50_000).widenings(
                old, tuple(f"b/{number}" for number in range(1000))
            )
        )

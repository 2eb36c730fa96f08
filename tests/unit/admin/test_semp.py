"""SEMP's queue attributes and `where` patterns, with no node."""

import fnmatch

from hypothesis import given
from hypothesis import strategies as st

from meshmq_node.admin.semp import queries, queue_attributes
from meshmq_node.admin.semp.attributes import defaults_of


@given(
    st.fixed_dictionaries(
        {},
        optional={
            name: st.sampled_from(
                (each.default, *each.supported_values)
                if each.supported_values is not None
                else {bool: (False, True), str: ("", "x"), dict: ({"setValue": 9},)}.get(
                    type(each.default), (each.minimum, 1, 255)
                )
            )
            for name, each in queue_attributes.QUEUE.attributes.items()
        },
    )
)
def test_any_queue_reads_back_as_it_was_written(attributes):
    translation = queue_attributes.QUEUE
    written = defaults_of(translation.attributes) | attributes
    assert translation.read(translation.to_settings(written), translation.note(written)) == written


@given(st.text("ab*", max_size=7), st.text("ab", max_size=7))
def test_a_star_in_where_matches_as_in_a_shell(pattern, text):
    conditions = queries.Conditions(f"name=={pattern}", ["name"])
    assert conditions.hold({"name": text}) == fnmatch.fnmatchcase(text, pattern)

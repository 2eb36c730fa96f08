"""Work on runs of envelopes gives what work on each would."""

from collections import Counter
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from meshmq import envelope, envelope_bytes
from meshmq.envelope import Header

# The values are few and similar, so that runs of equal envelopes form, and so that one topic with
# its header can look like another.
TOPICS = st.sampled_from([b"a", b"a/b", b"a/c", b"b", b"a\x80"])
HEADERS = st.sampled_from([b"", b"\x80", b"\xc1", envelope.encode_header(Header(key="k"))])
PARTS = st.lists(st.tuples(TOPICS, HEADERS, st.sampled_from([b"", b"/b", b"/c", b"long"])))


def packed(parts):
    return [envelope.pack(*each) for each in parts]


@given(PARTS, st.integers(0, 3))
def test_runs_by_topic_cover_each_message_and_are_as_long_as_can_be(parts, start):
    parts = [each for each in parts if each[0].isascii()]
    runs = envelope_bytes.by_topic(packed(parts), len, start)
    spread = [(at, value) for value, first, end in runs for at in range(first, end)]
    assert spread == [(at, len(topic)) for at, (topic, _, _) in enumerate(parts)][start:]
    assert all(one[0] != other[0] for one, other in pairwise(runs))


@given(PARTS)
def test_topics_are_counted_and_headers_listed(parts):
    counts = {}
    envelope_bytes.count_topics(packed(parts), counts)
    assert counts == Counter(topic for topic, _, _ in parts)
    headers = [
        header for header, count in envelope_bytes.headers(packed(parts)) for _ in range(count)
    ]
    assert headers == [header for _, header, _ in parts]


@given(PARTS)
def test_a_good_neighbour_hides_no_fault(parts):
    bad = {
        at
        for at, (topic, header, body) in enumerate(parts)
        if topic == b"a\x80" or header == b"\xc1" or len(body) > 2
    }
    assert set(envelope.faults(packed(parts), 2)) == bad

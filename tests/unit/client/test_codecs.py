"""The envelope, the framing and the native frames."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshmq import InvalidInput, envelope, wire
from meshmq.envelope import Header, Stamp
from meshmq.errors import Problem
from meshmq.framing import LENGTH, FrameTooLarge, frame

PREAMBLE = b"MESHMQ\x00\x01"
values = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(allow_nan=False),
    st.text(),
    st.binary(),
)
headers = st.builds(
    Header,
    st.lists(st.tuples(st.text(), values), max_size=4).map(tuple),
    *[st.none() | st.text()] * 4,
)


@given(st.text("ab/é*", min_size=1, max_size=100), headers, st.binary())
def test_an_envelope_gives_back_what_was_packed(topic, header, body):
    packed = envelope.pack(topic.encode(), envelope.encode_header(header), body)
    assert envelope.faults([packed], len(body)) == {}
    assert envelope.topic_of(packed).decode() == topic
    # Unlike ==, this comparison tells True from 1.
    assert repr(envelope.header_of(packed)) == repr(header)
    assert packed[envelope.body_start(packed) :] == body


def test_absent_fields_cost_nothing():
    assert envelope.pack(b"t", envelope.encode_header(Header()), b"body") == b"\x01\x00\x00tbody"


def with_header(header: object) -> bytes:
    return envelope.pack(b"t", msgspec.msgpack.encode(header), b"")


def test_a_header_key_from_a_later_version_is_let_through():
    packed = with_header({"k": "key", "future": [1]})
    assert envelope.faults([packed], 10) == {}
    assert envelope.header_of(packed).key == "key"


@pytest.mark.parametrize(
    ("packed", "code"),
    [
        (b"", "invalid-envelope"),
        (b"\x05\x00\x00t", "invalid-envelope"),
        (b"\x00\x00\x00body", "invalid-topic"),
        (b"\x01\x00\x00\xff", "invalid-topic"),
        (b"\x01\x00\x01t\xc1", "invalid-header"),
        (envelope.pack(b"t", b"\x81\xa1z" + b"\x91" * 60_000, b""), "invalid-header"),
        (with_header([1]), "invalid-header"),
        (with_header({"k": 1}), "invalid-header"),
        (with_header({"p": [["a", [1]]]}), "invalid-property"),
        (with_header({"y": 10}), "invalid-header"),
        (with_header({"x": -1}), "invalid-header"),
        (with_header({"d": 2**46}), "invalid-header"),
        (envelope.pack(b"t", b"", bytes(11)), "body-too-large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_envelope_is_found_among_good_ones(packed, code):
    good = envelope.pack(b"t", b"", bytes(10))
    found = envelope.faults([good, packed, good], 10)
    assert {place: problem.code for place, problem in found.items()} == {1: code}


@given(st.binary(max_size=12))
def test_any_header_is_refused_or_can_be_opened(header):
    packed = envelope.pack(b"t", header, b"")
    assert envelope.faults([packed], 10) or isinstance(envelope.header_of(packed), Header)


@pytest.mark.parametrize(
    "properties",
    [{"a": [1]}, {1: "a"}, {"a": 2**64}, {"a": "\ud800"}, {"a": bytes(2**16)}, ["abc"], "ab", 5],
)
def test_bad_properties_are_refused_before_sending(properties):
    with pytest.raises(InvalidInput):
        envelope.encode_header(Header(envelope.property_pairs(properties)))


@given(st.lists(st.binary(max_size=20), min_size=1), st.integers(1, 30))
def test_splitting_keeps_the_order_and_the_limit(envelopes, limit):
    runs = list(envelope.split_by_size(envelopes, limit))
    assert [each for run in runs for each in run] == envelopes
    assert all(len(run) == 1 or 0 <= sum(map(len, run)) <= limit for run in runs)
    assert all(runs)


@given(st.lists(st.binary(max_size=30), max_size=8), st.integers(1, 40))
def test_frames_come_out_whole_however_the_input_is_cut(payloads, piece_bytes):
    stream, reader, taken = PREAMBLE + b"".join(map(frame, payloads)) + b"\0", wire.reader(), []
    for start in range(0, len(stream), piece_bytes):
        reader.feed(stream[start : start + piece_bytes])
        taken += iter(reader.take, None)
    assert taken == payloads


def test_an_oversized_frame_is_refused_from_its_length_alone():
    reader = wire.reader(100)
    reader.feed(PREAMBLE + frame(bytes(100)) + LENGTH.pack(101))
    assert reader.take() == bytes(100)
    with pytest.raises(FrameTooLarge, match="101 bytes is over the limit of 100"):
        reader.take()


@pytest.mark.parametrize(
    ("start", "code"), [(b"G", "invalid-protocol"), (b"MESHMQ\x00\x02", "unsupported-version")]
)
def test_another_protocol_or_version_is_refused_at_once(start, code):
    reader = wire.reader()
    reader.feed(start)
    with pytest.raises(InvalidInput) as caught:
        reader.take()
    assert caught.value.code == code


@pytest.mark.parametrize(
    ("message", "array"),
    [
        (wire.Heartbeat(), [0, True, None]),
        (wire.Hello("c", bytes(16), "t", "u", "p", 5), [1, "c", bytes(16), "t", "u", "p", 5]),
        (wire.Publish(3, 2, 1, True, [b"e"]), [2, 3, 2, 1, True, [b"e"]]),
        (wire.PublishDirect([b"e"]), [3, [b"e"]]),
        (wire.Subscribe(1, ["a"]), [4, 1, ["a"]]),
        (wire.Consume(1, "q", 9), [5, 1, "q", 9, "", None, None]),
        (
            wire.Consume(
                1, "q", 9, "s", wire.ReplayRequest(2, "i", 3), wire.QueueDeclaration(("a",), 4)
            ),
            [5, 1, "q", 9, "s", [2, "i", 3, False], [["a"], 4]],
        ),
        (wire.Cancel(2, 1, [(0, 4)]), [6, 2, 1, [[0, 4]]]),
        (wire.Settle(2, 1, 7, wire.MessageDisposition.REJECT, [(0, 4)]), [7, 2, 1, 7, 2, [[0, 4]]]),
        (wire.Flush(1), [8, 1]),
        (wire.Manage(1, "PUT", "queues/q", b"{}"), [9, 1, "PUT", "queues/q", b"{}"]),
        (wire.StageMessages(True, [b"e"]), [10, True, [b"e"]]),
        (wire.StageAcks(1, 7, [(0, 4)]), [11, 1, 7, [[0, 4]]]),
        (wire.Commit(3, 2, 1), [12, 3, 2, 1]),
        (wire.Rollback(), [13]),
        (wire.Rewind(1, 7, [(0, 4)]), [14, 1, 7, [[0, 4]]]),
        (wire.Welcome("s", "n", 10, 20, "p", True), [16, "s", "n", 10, 20, "p", True]),
        (
            wire.Receipts([wire.Outcome(1, 2, None, "i", 3, 4, 5, 6)]),
            [17, [[1, 2, None, "i", 3, 4, 5, 6]]],
        ),
        (wire.Done(1, Problem("c", "m", "r")), [18, 1, ["c", "m", "r"], None]),
        (wire.Done(1, None, {"depth": 2}), [18, 1, None, {"depth": 2}]),
        (
            wire.Deliver(
                1, Stamp("i", 2, 3, 4, "u", "c"), [b"e"], 5, 6, True, 7, wire.DeadLetter("r", "q")
            ),
            [19, 1, ["i", 2, 3, 4, "u", "c"], [b"e"], 5, 6, True, 7, ["r", "q"]],
        ),
        (wire.Activity(1, 2), [20, 1, 2]),
        (wire.Goodbye(Problem("c", "m"), True), [21, ["c", "m", ""], True]),
        (wire.Rewound(1, 7, True), [22, 1, 7, True]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_frames_keep_their_documented_layout_and_ignore_later_fields(message, array):
    assert wire.encode(message) == frame(msgspec.msgpack.encode(array))
    decoder = wire.client_frames if array[0] < 16 else wire.node_frames
    assert wire.decode(decoder, msgspec.msgpack.encode([*array, "later"])) == message


# Each gives a frame's number of fields and its tag. The last four are for transactions.
FRAME_STARTS = b"\x92\x03", b"\x93\x04", b"\x96\x07"
FRAME_STARTS += b"\x93\x0a", b"\x94\x0b", b"\x94\x0c", b"\x94\x0e"


@given(st.sampled_from([b"", *FRAME_STARTS]), st.binary(max_size=20))
def test_any_bytes_make_a_frame_or_a_clear_error(start, rest):
    try:
        assert isinstance(wire.decode(wire.client_frames, start + rest), wire.Frame)
    except InvalidInput as error:
        assert error.code == "invalid-frame"

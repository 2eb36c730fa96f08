"""Reading WebSocket frames."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshmq_node.transport import websocket_frames as frames


def frame(opcode, payload, mask=b"\x01\x02\x03\x04", final=True):
    head = bytearray(frames.header(opcode, len(payload)))
    head[0] &= 0xFF if final else 0x7F
    head[1] |= 0x80
    return bytes(head) + mask + bytes(each ^ mask[at % 4] for at, each in enumerate(payload))


def test_the_masked_ping_of_the_specification_is_read():
    ping = bytes.fromhex("898537fa213d7f9f4d5158")
    assert list(frames.Reader().read(ping)) == [(frames.PING, b"Hello")]


@given(
    st.lists(st.binary(max_size=200), min_size=1, max_size=5),
    st.binary(min_size=4, max_size=4),
    st.integers(1, 300),
)
def test_fragments_with_pings_between_arrive_however_they_are_cut(fragments, mask, step):
    stream = b"".join(
        frame(0 if at else frames.BINARY, each, mask, final=at == len(fragments) - 1)
        + frame(frames.PING, each[:125], mask)
        for at, each in enumerate(fragments)
    )
    reader = frames.Reader()
    got = [each for at in range(0, len(stream), step) for each in reader.read(stream[at:][:step])]
    assert b"".join(data for code, data in got if code == frames.BINARY) == b"".join(fragments)
    assert [data for code, data in got if code == frames.PING] == [each[:125] for each in fragments]


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (frame(frames.TEXT, b"a"), 1003),
        (frames.header(frames.BINARY, 1) + b"a", 1002),
        (frame(frames.CONTINUATION, b"a"), 1002),
        (frame(frames.BINARY, b"a", final=False) + frame(frames.BINARY, b"a"), 1002),
        (frame(frames.PING, bytes(126)), 1002),
        (frame(frames.PING, b"", final=False), 1002),
        (frame(0x42, b"a"), 1002),
        (b"\x82\xff" + b"\xff" * 12, 1002),
    ],
)
def test_a_malformed_frame_has_its_status(data, status):
    with pytest.raises(frames.Malformed) as caught:
        list(frames.Reader().read(data))
    assert caught.value.status == status

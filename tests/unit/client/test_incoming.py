"""How deliveries get from a connection's bytes to the buffers of their streams."""

from meshmq import envelope, wire
from meshmq.client import incoming
from meshmq.envelope import Stamp


def delivery(stream, publisher, bodies, sequence=0):
    envelopes = [envelope.pack(b"t", b"", body) for body in bodies]
    return wire.Deliver(
        stream, Stamp("life", 5, sequence, 0, "", publisher), envelopes, 1, sequence
    )


def test_deliveries_keep_their_stamps_and_never_pass_another_frame():
    arrivals = []
    buffer = incoming.QueueBuffer(None, lambda: arrivals.append(True))
    frames = [
        delivery(1, "ann", [b"a", b"b"]),
        delivery(2, "ann", [b"for a stream that has ended"]),
        delivery(1, "bob", [b"c"], 2),
        wire.Activity(1, 2),
        delivery(1, "ann", [b"d"], 3),
    ]
    reader = wire.reader()
    reader.feed(reader.preamble + b"".join(map(wire.encode, frames)))

    assert incoming.read(reader, {1: buffer}) == wire.Activity(1, 2)
    assert [(each.id, each.client_id, each.body) for each in iter(buffer.take, None)] == [
        ("life-5-0", "ann", b"a"),
        ("life-5-1", "ann", b"b"),
        ("life-5-2", "bob", b"c"),
    ]
    assert (buffer.seen, len(arrivals)) == ({0, 1, 2}, 1)
    assert incoming.read(reader, {1: buffer}) is None
    assert (buffer.take().body, len(arrivals)) == (b"d", 2)


def test_clearing_forgets_a_delivery_that_is_partly_read():
    buffer = incoming.QueueBuffer(None, lambda: None)
    buffer.add(delivery(1, "ann", [b"a", b"b"]))
    buffer.take()
    buffer.clear()
    assert (buffer.take(), buffer.seen) == (None, set())
    buffer.add(delivery(1, "ann", [b"c", b"d"]))
    assert buffer.take().body == b"c"


def test_a_subscription_drops_messages_only_while_it_is_full():
    dropped, large = [], delivery(1, "ann", [bytes(2**20)] * 2)
    buffer = incoming.DirectBuffer(None, lambda: None, dropped.append)
    for _ in range(33):
        buffer.add(large)
    assert dropped == [2]
    buffer.take()
    buffer.add(large)
    assert (dropped, sum(1 for _ in iter(buffer.take, None))) == ([2], 65)

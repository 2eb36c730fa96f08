"""The AMQP load generator sends what a real client would, and checks what comes back."""

from types import SimpleNamespace

import pytest

from benchmarks import amqp
from benchmarks.results import BenchmarkFailed
from meshmq_node.protocols.amqp import frames, performatives, sections


@pytest.mark.system
def test_its_transfers_are_those_of_proton_byte_for_byte():
    import proton  # `make test` runs without it.

    ends = [(proton.Connection(), proton.Transport()) for _ in range(2)]
    for connection, transport in ends:
        transport.bind(connection)
        connection.open()
    (client, outgoing), (broker, incoming) = ends

    def pump(source, sink):
        data = bytes(source.peek(source.pending()))
        source.pop(len(data))
        sink.push(data)
        return data

    session = client.session()
    session.open()
    sender = session.sender("out")
    sender.open()
    pump(outgoing, incoming)
    broker.session_head(0).open()
    broker.link_head(0).open()
    broker.link_head(0).flow(300)
    pump(incoming, outgoing)
    for number in range(300):
        order, body = f"7-{number}", bytes(300 + number)
        address = f"topic://Sales/{order}"
        message = proton.Message(body, id=order, address=address, durable=True, inferred=True)
        message.send(sender, tag=str(number))
        section = sections.encode(sections.DATA, body)
        bare = amqp.bare_message(order.encode(), address.encode(), section)
        assert pump(outgoing, incoming) == amqp.transfer(number, bare)


def test_it_counts_the_deliveries_that_a_disposition_accepts():
    for first, last in (0, None), (0, 9), (255, 256), (70_000, None), (70_000, 70_001):
        body = performatives.Disposition(True, first, last, True, performatives.Accepted())
        assert amqp.count_accepted(frames.encode(body)) == (last or first) - first + 1


@pytest.mark.parametrize(
    "spoil",
    [
        lambda sent: sent[1:],
        lambda sent: [*sent, sent[-1]],
        lambda sent: sent[::-1],
        lambda sent: [sent[0].replace(b"Sales", b"Tales")],
        lambda sent: [sent[0][:-20] + bytes(12) + sent[0][-8:]],
    ],
    ids=["lost", "repeated", "reordered", "topic", "body"],
)
async def test_it_fails_on_a_wrong_delivery(spoil):
    def deliver(change):
        written = []
        link = SimpleNamespace(write=written.append)
        kinds = (each for each in amqp._kinds("run") if each.queue == 0)
        publisher = amqp._Publisher(0, link, 3, kinds)
        publisher.fill()
        sent, _ = amqp._whole_frames(written[0])
        amqp._Workload([publisher], [link], 0)._take_deliveries(0, change(sent))
        return publisher.delivered

    assert deliver(list) == 3
    with pytest.raises(BenchmarkFailed, match="not due"):
        deliver(spoil)

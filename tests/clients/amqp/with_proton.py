"""python-qpid-proton's tour, as test_amqp_clients.py drives it: PART URL QUEUE."""

import sys
import time
import uuid

import proton
import pytest
from proton import Delivery, Link, Message, Terminus, Timeout
from proton.handlers import TransactionHandler
from proton.reactor import AtMostOnce, Copy, DurableSubscription, ReceiverOption, Selector
from proton.reactor import Container as ProtonContainer
from proton.utils import BlockingConnection, LinkDetached, SendException

part, url, queue = sys.argv[1:]


def connect(container_id="tour", **options):
    container = ProtonContainer()
    container.container_id = container_id
    return BlockingConnection(url, timeout=60, container=container, **options)


def drain(connection, receiver):
    receiver.link.drain(100)
    connection.wait(lambda: not (receiver.link.draining() or receiver.link.queued))
    receiver.link.drain_mode = False
    return [receiver.fetcher.pop() for _ in range(receiver.fetcher.has_message)]


def messages():
    """Every kind of body and of field comes back as it was sent."""
    connection = connect(max_frame_size=1024)
    sender = connection.create_sender(queue)
    receiver = connection.create_receiver(queue, credit=10)
    typed = [proton.ubyte(1), proton.int32(-1), proton.float32(0.5), proton.char("é"), None]
    typed += proton.symbol("s"), proton.timestamp(5), uuid.uuid4(), proton.decimal64(7), b"\0"
    properties = {f"naïve {number}": each for number, each in enumerate(typed)}
    bodies = (bytes(range(256)) * 4000, True), (b"\0", False), ("é", False), (None, False)
    for body, is_inferred in (*bodies, (typed, True), ({"a": typed}, False)):
        sent = Message(body, inferred=is_inferred, properties=properties, durable=True)
        sent.id, sent.correlation_id, sent.subject = uuid.uuid4(), proton.ulong(7), "subject"
        sent.user_id, sent.reply_to, sent.group_sequence = b"me", "amqp://elsewhere/q", 3
        sent.priority, sent.annotations = 200, {proton.symbol("x-opt-mine"): 1}
        sender.send(sent)
        received = receiver.receive()
        receiver.accept()
        assert received.annotations["x-opt-mine"] == 1 and received.first_acquirer
        received.annotations, received.first_acquirer = sent.annotations, False
        assert bytes(received.encode()) == bytes(sent.encode())
    connection.close()


def outcomes():
    connection = connect()
    sender = connection.create_sender(f"queue://{queue}")
    for number in range(4):
        sender.send(Message(number, properties={"n": number}))
    browser = connection.create_receiver(queue, name="browser", options=[Copy(), Selector("n > 1")])
    assert [each.body for each in drain(connection, browser)] == [2, 3]
    receiver = connection.create_receiver(queue)
    assert [each.body for each in drain(connection, receiver)] == [0, 1, 2, 3]
    receiver.accept()
    receiver.reject()
    receiver.release(delivered=False)
    receiver.fetcher.unsettled[0].local.failed = True
    receiver.settle(Delivery.MODIFIED)
    receiver.close()
    receiver = connection.create_receiver(queue, name="again", options=AtMostOnce())
    assert [(each.body, each.delivery_count) for each in drain(connection, receiver)] == [
        (2, 0),
        (3, 1),
    ]
    connection.close()


def subscriptions():
    topic = f"topic://{queue}/>"
    options = {"name": "news", "options": [DurableSubscription(), Selector("n <> 1")]}
    connection = connect(queue)
    connection.create_receiver(topic, **options)
    connection.close()
    connection = connect(queue)
    live = connection.create_receiver(topic, name="live")
    sender = connection.create_sender(None)
    for number in range(3):
        sender.send(Message(number, address=f"topic:{queue}/a", properties={"n": number}))
    assert [each.body for each in drain(connection, live)] == [0, 1, 2]
    durable = connection.create_receiver(topic, **options)
    assert [each.body for each in drain(connection, durable)] == [0, 2]
    durable.close()  # That ends the subscription.
    durable = connection.create_receiver(topic, **options)
    assert drain(connection, durable) == []
    durable.close()
    replies = connection.create_receiver(None, dynamic=True, credit=1)
    connection.create_sender(replies.link.remote_source.address).send(Message("reply"))
    assert replies.receive().body == "reply"
    replies.accept()
    connection.close()


class Told(TransactionHandler):
    """Runs one step of a transaction at a time, and returns the event that ended it."""

    def __init__(self, connection):
        self._connection, self._events = connection, []

    def on_transaction_declared(self, event):
        self._events.append(event.transaction)

    def on_transaction_committed(self, event):
        self._events.append("committed")

    def on_transaction_aborted(self, event):
        self._events.append("aborted")

    def on_transaction_commit_failed(self, event):
        self._events.append(event.delivery.remote.condition)

    def declare(self, **options):
        self._connection.container.declare_transaction(self._connection.conn, self, **options)
        return self.next()

    def next(self):
        self._connection.wait(lambda: self._events)
        return self._events.pop()


def transactions():
    connection = connect()
    told, sender = Told(connection), connection.create_sender(None)
    receiver = connection.create_receiver(queue)
    connection.wait(lambda: sender.link.credit)

    def forward(address, **options):
        transaction, messages = told.declare(**options), []
        while len(messages) < 2:  # They back off after their third failure.
            messages += drain(connection, receiver)
        for each in messages:
            transaction.accept(receiver.fetcher.unsettled.popleft())
            transaction.send(sender.link, Message(each.body + 10, address=address))
        return transaction, [(each.body, each.delivery_count) for each in messages]

    transaction = told.declare()
    for number in range(2):
        transaction.send(sender.link, Message(number, address=queue))
    assert drain(connection, receiver) == []
    transaction.commit()
    assert told.next() == "committed"
    # Proton itself releases what it has left unsettled, which counts as no failure.
    for is_settled, count in ((False, 0), (True, 0), (True, 1)):
        transaction, seen = forward(queue, settle_before_discharge=is_settled)
        assert seen == [(0, count), (1, count)]
        transaction.abort()
        assert told.next() == "aborted"
    for is_settled in (False, True):
        transaction, seen = forward("missing", settle_before_discharge=is_settled)
        assert seen == [(0, 2), (1, 2)]
        transaction.commit()
        refusal = told.next()
        assert (refusal.name, refusal.info["code"]) == (
            "amqp:transaction:rollback",
            "queue-not-found",
        )
    for address, is_settled, first in ((queue, False, 0), ("topic://nobody", True, 10)):
        transaction, seen = forward(address, settle_before_discharge=is_settled)
        assert [body for body, _ in seen] == [first, first + 1]
        transaction.commit()
        assert told.next() == "committed"
    connection.close()


class AsCoordinator(ReceiverOption):
    def test(self, link: Link):
        return True

    def apply(self, link: Link):
        link.target.type = Terminus.COORDINATOR
        link.target.capabilities.put_object(proton.symbol("amqp:distributed-transactions"))


def refusals():
    connection = connect()
    with pytest.raises(LinkDetached, match=r"amqp:not-implemented.*Distributed"):
        connection.create_sender(queue, options=AsCoordinator())
    with pytest.raises(LinkDetached, match=r"amqp:not-found.*missing"):
        connection.create_receiver("missing")
    with pytest.raises(SendException):
        connection.create_sender(None).send(Message(address="missing"))
    connection.close()


def heartbeats():
    """Proton hangs up on a peer that is silent for longer than it has allowed."""
    connection = connect(heartbeat=3)
    transport = connection.conn.transport
    start, deadline = transport.frames_input, time.monotonic() + 60
    while transport.frames_input < start + 3:
        assert time.monotonic() < deadline
        with pytest.raises(Timeout):
            connection.wait(lambda: False, timeout=0.2)
    connection.close()


def slow_work():
    """A blocking client is silent while it works, here for longer than --heartbeat-timeout."""
    connection = connect()
    connection.create_sender(queue).send(Message("slow"))
    receiver = connection.create_receiver(queue, credit=1)
    assert receiver.receive().body == "slow"
    time.sleep(12)
    receiver.accept()
    connection.close()


globals()[part]()
print("done")

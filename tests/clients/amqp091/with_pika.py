"""A tour of AMQP 0-9-1 with pika, which passes against RabbitMQ too.

Usage: with_pika.py URL NAME. Every queue and exchange that it declares starts with NAME.
"""

import contextlib
import datetime
import decimal
import sys

import pika
from pika.exceptions import ChannelClosedByBroker, NackError, UnroutableError

URL, NAME = sys.argv[1:]


def take(channel, queue, count, **options):
    """Consume so many messages, and return each as its method, properties and body."""
    messages = channel.consume(queue, **options)
    taken = [next(messages) for _ in range(count)]
    channel.cancel()
    return taken


def drain(channel, queue):
    return list(iter(lambda: channel.basic_get(queue, auto_ack=True)[2], None))


def private_queue(channel, suffix, **arguments):
    arguments = {f"x-{name.replace('_', '-')}": value for name, value in arguments.items()}
    channel.queue_declare(f"{NAME}.{suffix}", exclusive=True, arguments=arguments)
    return f"{NAME}.{suffix}"


@contextlib.contextmanager
def raises(kind, reply_code=None):
    try:
        yield
    except kind as error:
        assert getattr(error, "reply_code", None) == reply_code, error
    else:
        raise AssertionError(f"no {kind.__name__}")


def properties(channel):
    queue = private_queue(channel, "properties")
    sent = pika.BasicProperties(
        content_type="application/json",
        content_encoding="identity",
        delivery_mode=2,
        priority=3,
        correlation_id="c-1",
        reply_to=queue,
        expiration="600000",
        message_id="m-1",
        timestamp=1_700_000_000,
        type="order.new",
        app_id="till",
        headers={
            "text": "für",
            "number": -(2**40),
            "price": decimal.Decimal("12.50"),
            "at": datetime.datetime(2024, 5, 1, tzinfo=datetime.UTC),
            "nested": {"list": [1, "two", None, True]},
            "raw": b"\xff\x00",
        },
    )
    body = bytes(range(256)) * 2000  # Several frames.
    channel.basic_publish("", queue, body, sent)
    [(method, received, received_body)] = take(channel, queue, 1, auto_ack=True)
    assert (method.exchange, method.routing_key, method.redelivered) == ("", queue, False)
    assert vars(received) == vars(sent), received
    assert received_body == body


def routing(channel):
    orders, by_header, rest = (f"{NAME}.{each}" for each in ("orders", "by-header", "rest"))
    channel.exchange_declare(rest, "fanout", auto_delete=True)
    channel.exchange_declare(by_header, "headers", auto_delete=True)
    channel.exchange_declare(
        orders, "topic", auto_delete=True, arguments={"alternate-exchange": rest}
    )
    paid, urgent, others = (private_queue(channel, each) for each in ("paid", "urgent", "others"))
    channel.queue_bind(paid, orders, "#.paid")
    channel.exchange_bind(by_header, orders, "uk.*")
    channel.queue_bind(urgent, by_header, arguments={"x-match": "any", "urgent": True})
    channel.queue_bind(others, rest)

    for key in "uk.paid", "uk.new", "us.east.paid", "us.new":
        headers = {"urgent": key == "uk.new"}
        channel.basic_publish(orders, key, key, pika.BasicProperties(headers=headers))
    assert drain(channel, paid) == [b"uk.paid", b"us.east.paid"]
    assert drain(channel, urgent) == [b"uk.new"]
    assert drain(channel, others) == [b"us.new"]


def retry_after_a_delay(channel):
    work, waiting = f"{NAME}.work", f"{NAME}.waiting"
    private_queue(channel, "work", dead_letter_exchange="", dead_letter_routing_key=waiting)
    private_queue(
        channel, "waiting", message_ttl=50, dead_letter_exchange="", dead_letter_routing_key=work
    )
    channel.basic_publish("", work, b"job")
    messages = channel.consume(work)
    for _ in range(2):
        channel.basic_reject(next(messages)[0].delivery_tag, requeue=False)
    deaths = next(messages)[1].headers["x-death"]
    assert [(each["queue"], each["reason"], each["count"]) for each in deaths] == [
        (waiting, "expired", 2),
        (work, "rejected", 2),
    ]


def priorities(channel):
    queue = private_queue(channel, "priorities", max_priority=20)
    for priority in 1, 20, 12:
        channel.basic_publish("", queue, str(priority), pika.BasicProperties(priority=priority))
    assert drain(channel, queue) == [b"20", b"12", b"1"]


def refusals(channel):
    queue = private_queue(channel, "short", max_length=1, overflow="reject-publish")
    channel.basic_publish("", queue, b"fits")
    with raises(NackError):
        channel.basic_publish("", queue, b"does not")
    with raises(UnroutableError):
        channel.basic_publish("", f"{NAME}.missing", b"", mandatory=True)
    with raises(ChannelClosedByBroker, 406):
        private_queue(channel, "short", max_length=2)
    with raises(ChannelClosedByBroker, 404):
        channel.connection.channel().queue_declare(f"{NAME}.missing", passive=True)


def transactions(channel):
    queue = private_queue(channel, "transactions")
    transacted = channel.connection.channel()
    transacted.tx_select()
    transacted.basic_publish("", queue, b"rolled back")
    transacted.tx_rollback()
    transacted.basic_publish("", queue, b"committed")
    assert drain(channel, queue) == []
    transacted.tx_commit()
    assert drain(channel, queue) == [b"committed"]


with pika.BlockingConnection(pika.URLParameters(URL)) as connection:
    for part in properties, routing, retry_after_a_delay, priorities, refusals, transactions:
        confirmed = connection.channel()
        confirmed.confirm_delivery()
        part(confirmed)
print("done")

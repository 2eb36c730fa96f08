"""Fixed sequences, for what random ones leave out: shared queues, timers and direct replies."""

from tests.differential.operation import DIRECT_REPLY, EXCHANGES, QUEUES, REPLY_ADDRESS, Operation

Q, OTHER, X = QUEUES[0], QUEUES[1], EXCHANGES[0]
TO_OTHER = {"dead_letter_exchange": "", "dead_letter_routing_key": OTHER}


def declare(queue=Q, **arguments):
    named = {f"x-{name.replace('_', '-')}": each for name, each in arguments.items()}
    return Operation(1, "queue.declare", queue=queue, durable=True, arguments=named)


def publish(body="m", key=Q, exchange="", **properties):
    fields = {"exchange": exchange, "routing_key": key, "body": body.encode(), "mandatory": True}
    return Operation(1, "basic.publish", **fields, properties=properties)


def consume(channel, tag, queue=Q, **fields):
    return Operation(channel, "basic.consume", queue=queue, consumer_tag=tag, **fields)


def get(queue=Q, channel=1):
    return Operation(channel, "basic.get", queue=queue)


def qos(channel, count, **fields):
    return Operation(channel, "basic.qos", prefetch_count=count, **fields)


def ack(channel=1):
    return Operation(channel, "basic.ack", held=0)


def reject(channel=1, *, requeue):
    return Operation(channel, "basic.reject", held=0, requeue=requeue)


SCRIPTS = {
    "consumers take turns": [
        *(declare(), consume(1, "a"), consume(2, "b"), consume(3, "c", no_ack=True)),
        *map(publish, "1234567"),
    ],
    "a busy consumer is passed over": [
        *(declare(), qos(1, 1), consume(1, "a"), qos(3, 1), consume(3, "b")),
        *map(publish, "12345"),
        *(ack(3), ack(3), ack(1), Operation(3, "channel.close"), ack(1)),
    ],
    "a channel's consumers share a global prefetch": [
        *(declare(), declare(OTHER), qos(1, 2, global_qos=True)),
        *(consume(1, "a"), consume(1, "b", OTHER), publish("1"), publish("2", OTHER)),
        *(ack(), publish("3"), ack(), ack(), ack()),
    ],
    "a message expires by its own time": [
        *(declare(OTHER), declare(**TO_OTHER), publish(expiration="20")),
        *(Operation(1, "wait", queue=OTHER, messages=1), get(OTHER)),
    ],
    "an unused queue expires, and its messages are not dead-lettered": [
        *(declare(OTHER), declare(expires=150, **TO_OTHER), publish().but(mandatory=False)),
        *(Operation(1, "wait", queue=Q, messages=None), get(OTHER), publish()),
    ],
    "a quorum queue gives up after twenty redeliveries": [
        *(declare(OTHER), declare(queue_type="quorum", **TO_OTHER), publish(), consume(1, "a")),
        *[reject(requeue=True)] * 21,
        get(OTHER),
    ],
    "a repeated death names the exchange that the message last came through": [
        declare(dead_letter_exchange="amq.fanout"),
        Operation(1, "queue.bind", queue=Q, exchange="amq.fanout"),
        *(publish(), consume(1, "a"), reject(requeue=False), reject(requeue=False)),
    ],
    "a direct reply comes back": [
        *(declare(), consume(1, "replies", DIRECT_REPLY, no_ack=True), consume(3, "server")),
        publish("question", reply_to=DIRECT_REPLY, correlation_id="1"),
        Operation(3, "queue.declare", queue=REPLY_ADDRESS, passive=True),
        Operation(3, "basic.publish", routing_key=REPLY_ADDRESS, body=b"answer"),
        Operation(1, "basic.cancel", consumer_tag="replies"),
        Operation(3, "basic.publish", routing_key=REPLY_ADDRESS, body=b"too late"),
    ],
    "a cycle of exchanges and alternates ends": [
        declare(),
        *(
            Operation(1, "exchange.declare", exchange=name, arguments={"alternate-exchange": other})
            for name, other in (EXCHANGES[:2], EXCHANGES[1::-1])
        ),
        publish("unroutable", "k", X),
        Operation(1, "exchange.bind", source=X, destination=EXCHANGES[1], routing_key="k"),
        Operation(1, "exchange.bind", source=EXCHANGES[1], destination=X, routing_key="k"),
        *(
            Operation(1, "queue.bind", queue=Q, exchange=each, routing_key="k")
            for each in EXCHANGES[:2]
        ),
        *(publish("once", "k", X), get(), get()),
    ],
}

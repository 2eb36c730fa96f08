"""Operations that are wrong, or that only look it. The generator sends each on any channel."""

from tests.differential.operation import DIRECT_REPLY, EXCHANGES, QUEUES, Operation

_QUEUE, _NEW_QUEUE, _EXCHANGE, _NEW_EXCHANGE = QUEUES[0], QUEUES[3], EXCHANGES[0], EXCHANGES[3]
_MISSING = "diff.missing"
_QUORUM = {"x-queue-type": "quorum"}

_QUEUE_ARGUMENTS = [
    *({"x-message-ttl": each} for each in (-1, "5", True, 2**62)),
    *({"x-expires": each} for each in (0, -1, "5")),
    *({name: each} for name in ("x-max-length", "x-max-length-bytes") for each in (-1, "5")),
    *({"x-max-priority": each} for each in (-1, 0, 256, "5")),
    *({"x-overflow": each} for each in ("other", 1, "drop-head")),
    *({"x-queue-type": each} for each in ("other", 1, "classic")),
    *({"x-single-active-consumer": each} for each in ("yes", 1, False)),
    {"x-dead-letter-exchange": 1},
    {"x-dead-letter-routing-key": "a"},
    {"x-dead-letter-exchange": _MISSING, "x-dead-letter-routing-key": 1},
    {"x-delivery-limit": 1},
    {"x-queue-mode": "lazy"},
    {"own": 1},
    _QUORUM | {"x-max-priority": 3},
    _QUORUM | {"x-delivery-limit": "1"},
]
_PROPERTIES = [
    *({"expiration": each} for each in ("soon", "-1", "", "1.5", "9" * 20)),
    {"user_id": "another"},
    {"reply_to": DIRECT_REPLY},
    {"headers": {"CC": "not a list"}},
]
_ODD_EXCHANGES = "", "amq.direct", "amq.other", _MISSING


def _each(name, *variants, **common):
    return [Operation(1, name, **common | fields) for fields in variants or [{}]]


WRONG = [
    *_each("exchange.declare", *({"exchange": each} for each in _ODD_EXCHANGES), passive=True),
    *_each("exchange.declare", *({"exchange": each} for each in _ODD_EXCHANGES[:3]), type="direct"),
    *_each("exchange.declare", exchange="amq.topic", type="topic", durable=True),
    *_each(
        "exchange.declare",
        {"type": "other"},
        {"type": ""},
        {"type": "direct", "arguments": {"alternate-exchange": 1}},
        {"type": "direct", "arguments": {"own": 1}},
        exchange=_NEW_EXCHANGE,
    ),
    *_each("exchange.delete", *({"exchange": each} for each in _ODD_EXCHANGES)),
    *(
        Operation(1, f"exchange.{verb}", source=source, destination=destination)
        for verb in ("bind", "unbind")
        for odd in ("", _MISSING)
        for source, destination in ((odd, _EXCHANGE), (_EXCHANGE, odd))
    ),
    *(
        Operation(1, f"queue.{verb}", queue=queue, exchange=exchange, routing_key="")
        for verb in ("bind", "unbind")
        for queue in (_QUEUE, _MISSING, "")
        for exchange in (_EXCHANGE, _MISSING, "")
    ),
    *_each(
        "queue.bind",
        *({"arguments": {"x-match": each}} for each in ("some", 1)),
        queue=_QUEUE,
        exchange="amq.match",
    ),
    *_each("queue.declare", {"queue": "amq.other"}, {"queue": _MISSING, "passive": True}),
    *_each(
        "queue.declare",
        *({"arguments": each} for each in _QUEUE_ARGUMENTS),
        {"arguments": _QUORUM, "durable": False},
        {"arguments": _QUORUM, "exclusive": True},
        {"arguments": _QUORUM, "auto_delete": True},
        {"arguments": _QUORUM, "queue": ""},
        queue=_NEW_QUEUE,
        durable=True,
    ),
    *_each("queue.delete", *[{"queue": _NEW_QUEUE}] * 6, {"queue": _MISSING}, {"queue": ""}),
    *_each("queue.purge", {"queue": _MISSING}, {"queue": ""}),
    *_each("basic.get", {"queue": _MISSING}, {"queue": ""}),
    *_each(
        "basic.consume",
        *[{"queue": _QUEUE}] * 4,  # The tag is in use the second time.
        {"queue": _MISSING},
        {"queue": DIRECT_REPLY},
        {"queue": DIRECT_REPLY, "no_ack": True, "consumer_tag": "replies"},
        {"queue": _QUEUE, "no_local": True},
        {"queue": _QUEUE, "arguments": {"x-priority": "high"}},
        consumer_tag="same",
    ),
    *_each(
        "basic.publish",
        *({"properties": each} for each in _PROPERTIES),
        {"exchange": _MISSING},
        {"immediate": True},
        {"routing_key": "", "mandatory": True},
        {"routing_key": "no queue > is * named so", "mandatory": True},
        {"routing_key": f"{DIRECT_REPLY}.gone"},
        exchange="",
        routing_key=_QUEUE,
    ),
    *_each("basic.ack", {"delivery_tag": 0}, {"delivery_tag": 999, "multiple": True}),
    *_each("basic.nack", {"delivery_tag": 999}),
    *_each("basic.reject", {"delivery_tag": 999}, {"delivery_tag": 0}),
    *_each("basic.recover", requeue=False),
    *_each("basic.qos", prefetch_size=1, prefetch_count=0),
    *_each("channel.flow", {"active": True}, {"active": False}),
    *_each("channel.open"),
    *_each("tx.select"),
    *_each("tx.commit"),
    *_each("tx.rollback"),
    *_each("confirm.select"),
]

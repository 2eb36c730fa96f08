"""Turns any bytes into what an AMQP 0-9-1 client sends: whole conversations, sound or damaged."""

from collections import deque

from tests.differential.operation import DIRECT_REPLY, EXCHANGES, QUEUES
from tests.differential.wrong import WRONG
from tests.support import amqp091_wire as wire

CHANNELS = 1, 2, 3
CLOSING = {"reply_code": 200, "reply_text": "", "class_id": 0, "method_id": 0}
FRAME_BYTES = 8192

_QUEUES = *QUEUES[:2], *QUEUES[:2], "", "a", "b"
_EXCHANGES = *EXCHANGES[:2], EXCHANGES[0], "amq.topic", "amq.headers"
_KEYS = "", "k", "k", "#", "*.k", "k..#"
# By queue, so that most declarations agree with the one before.
_ARGUMENTS = [
    {},
    {"x-max-length": 2, "x-dead-letter-exchange": EXCHANGES[0]},
    {"x-max-length-bytes": 100, "x-overflow": "reject-publish"},
    {"x-message-ttl": 0, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": QUEUES[0]},
    {"x-message-ttl": 500, "x-max-priority": 12, "x-dead-letter-exchange": "amq.topic"},
    {"x-expires": 1000, "x-single-active-consumer": True},
    {"x-queue-type": "quorum", "x-delivery-limit": 1},
]
_PROPERTIES = [
    {},
    {},
    {"delivery_mode": 2, "priority": 11, "headers": {"h": 1, "nested": {"list": [None, True]}}},
    {"expiration": "300", "message_id": "m", "timestamp": 1, "reply_to": QUEUES[0]},
    {"headers": {"x-death": [{"count": 1, "queue": QUEUES[0], "reason": "expired"}]}},
]


class Choices:
    """Each choice takes one byte, so a fuzzer that changes a byte changes one choice."""

    def __init__(self, data):
        self.left = deque(data)

    def byte(self):
        return self.left.popleft() if self.left else 0

    def pick(self, *options):
        return options[self.byte() % len(options)]

    def one_in(self, count):
        return self.byte() % count == count - 1

    def flags(self, **odds):
        return {name: self.one_in(count) for name, count in odds.items()}


def frames_of(channel, name, /, body=b"", properties=None, **fields):
    frames = [wire.method_frame(channel, name, **fields)]
    if name == "basic.publish":
        frames += wire.content_frames(channel, properties or {}, body, FRAME_BYTES)
    return frames


def next_command(choices, channel, held, variant):
    """Return a command's frames. `held` has the tags of unsettled deliveries, and loses some."""
    pick, flags = choices.pick, choices.flags
    queue, exchange, key = pick(*_QUEUES), pick(*_EXCHANGES), pick(*_KEYS)
    kind = pick(
        *["publish"] * 8,
        *["settle"] * 5,
        *["declare", "bind", "consume", "get", "mode"] * 2,
        *("exchange", "remove", "cancel", "close", "wrong"),
    )
    if kind == "settle" and held:
        tag, name = pick(*held), pick("basic.ack", "basic.nack", "basic.reject")
        fields = {} if name == "basic.reject" else flags(multiple=3)
        fields |= {} if name == "basic.ack" else flags(requeue=2)
        held[:] = [
            each for each in held if each > tag or (each < tag and not fields.get("multiple"))
        ]
        return frames_of(channel, name, delivery_tag=tag, **fields)
    match kind:
        case "publish" | "settle":
            name, body = "basic.publish", bytes(pick(0, 1, 1, 60, 60, 20_000))
            address = pick(("", queue), ("", queue), (exchange, key))
            fields = {"exchange": address[0], "routing_key": address[1], **flags(mandatory=2)}
            fields |= {"body": body, "properties": pick(*_PROPERTIES)}
        case "declare":
            return declaration(channel, queue, variant + choices.one_in(8), **flags(nowait=6))
        case "bind" if choices.one_in(4):
            name = pick("exchange.bind", "exchange.bind", "exchange.unbind")
            fields = {"source": exchange, "destination": pick(*_EXCHANGES), "routing_key": key}
        case "bind":
            name = pick("queue.bind", "queue.bind", "queue.unbind")
            fields = {"queue": queue, "exchange": exchange, "routing_key": key}
        case "consume":
            name, tag = "basic.consume", pick("", "", "", "", "", "c")
            fields = {
                "queue": queue,
                "consumer_tag": tag,
                **flags(no_ack=4, exclusive=12, nowait=6),
            }
            if choices.one_in(8):
                fields |= {"queue": DIRECT_REPLY, "no_ack": True}
        case "get":
            name, fields = "basic.get", {"queue": queue, **flags(no_ack=4)}
        case "mode":
            name, fields = pick(
                ("basic.qos", {"prefetch_count": pick(0, 1, 2), **flags(global_qos=3)}),
                ("basic.recover", {"requeue": True}),
                *[("tx.commit" if channel == 1 else "confirm.select", {})] * 3,
                ("tx.rollback" if channel == 1 else "channel.flow", {}),
            )
            fields = {"active": True} if name == "channel.flow" else fields
            return frames_of(channel, "tx.select") * name.startswith("tx.") + frames_of(
                channel, name, **fields
            )
        case "exchange":
            return exchange_declaration(channel, pick(*EXCHANGES[:2]), variant)
        case "remove":
            name, fields = pick(
                ("queue.purge", {"queue": queue}),
                ("queue.delete", {"queue": queue, **flags(if_unused=3, if_empty=3)}),
                ("exchange.delete", {"exchange": exchange, **flags(if_unused=2)}),
            )
        case "cancel":
            name, fields = "basic.cancel", {"consumer_tag": "c", **flags(nowait=3)}
        case "close":
            name, fields = "channel.close", CLOSING
        case _:
            name, fields = (wrong := pick(*WRONG)).name, wrong.fields
    return frames_of(channel, name, **fields)


def declaration(channel, queue, variant, **fields):
    variant += len(queue) + (queue == QUEUES[1])
    arguments = _ARGUMENTS[variant % len(_ARGUMENTS)]
    is_lasting = "x-queue-type" in arguments
    fields |= {"durable": is_lasting or variant % 2 == 0}
    fields |= {"exclusive": not queue or variant % 11 == 0, "auto_delete": variant % 5 == 0}
    if is_lasting:
        fields |= {"exclusive": False, "auto_delete": False}
    return frames_of(channel, "queue.declare", queue=queue, arguments=arguments, **fields)


def exchange_declaration(channel, name, variant):
    variant += name == EXCHANGES[1]
    kind = ("fanout", "topic", "direct", "headers")[variant % 4]
    arguments = {"alternate-exchange": EXCHANGES[variant % 2]} if variant % 3 else {}
    fields = {"type": kind, "auto_delete": variant % 5 == 0, "arguments": arguments}
    return frames_of(channel, "exchange.declare", exchange=name, **fields)


def damage(choices, frame):
    """Return what is sent in a frame's place."""
    pick = choices.pick
    kind, channel, payload = frame[0], int.from_bytes(frame[1:3]), frame[7:-1]
    at = (choices.byte() * 256 + choices.byte()) % max(min(len(payload), 400), 1)
    odd = bytes([pick(0, 1, 0x7F, 0x80, 0xFF, choices.byte())])
    return pick(
        *[wire.frame(kind, channel, payload[:at] + odd + payload[at + 1 :])] * 6,
        wire.frame(kind, channel, payload[:at] + odd * 4 + payload[at + 4 :]),
        wire.frame(kind, channel, payload[:at]),
        wire.frame(kind, channel, payload + odd * at),
        wire.frame(pick(0, 1, 2, 3, 4, 8), channel, payload),
        wire.frame(kind, pick(0, *CHANNELS, 64, 65, 65_535), payload),
        frame[:3] + pick(0, len(payload) + 1, 2**17, 2**32 - 1).to_bytes(4) + frame[7:],
        frame[:-1] + odd,
        frame[: at + 1],
        frame * 2,
        b"",
        wire.frame(wire.HEARTBEAT, pick(0, 0, channel), b"") + frame,
        wire.PROTOCOL_HEADER + frame,
    )

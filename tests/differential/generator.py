"""Draws operations at random, most of them sensible for what exists at that moment.

A seed has a theme, since a sequence that did a little of everything would get deep into nothing.
"""

import struct
from random import Random

from tests.differential.operation import (
    BRIEF_MS,
    CONNECTION_OF,
    DIRECT_REPLY,
    EXCHANGES,
    LONG_MS,
    QUEUES,
    Operation,
)
from tests.differential.picture import BUILT_IN
from tests.differential.wrong import WRONG
from tests.support.amqp091_wire import Field

_USUAL = {"publish": 30, "get": 5, "consume": 5, "settle": 15, "qos": 3, "cancel": 2}
_USUAL |= {"recover": 1, "close": 1, "confirm": 2, "declare_queue": 2, "remove": 1}
_ROUTING = {"publish": 30, "bind": 14, "unbind": 2, "declare_exchange": 2, "confirm": 1}
# For each theme: how many exchanges it starts with, and the weight of each move.
THEMES = {
    "topics": (1, {"publish": 30, "bind": 8, "unbind": 2}),
    "headers": (1, {"publish": 30, "bind": 8, "unbind": 2}),
    "exchanges": (4, _ROUTING | {"remove": 1}),
    "lifetimes": (
        3,
        {"declare_queue": 10, "declare_exchange": 8, "bind": 10, "unbind": 8, "remove": 8}
        | {"consume": 8, "cancel": 6, "close": 4, "publish": 6, "get": 2, "settle": 2},
    ),
    "consumers": (0, _USUAL | {"consume": 8, "qos": 6, "cancel": 4, "remove": 3}),
    "limits": (1, _USUAL | {"bind": 2, "get": 10, "consume": 2}),
    "dead letters": (1, _USUAL | {"bind": 2, "get": 20, "settle": 25, "consume": 3}),
    "retries": (0, {"publish": 6, "get": 20, "settle": 25, "consume": 1, "qos": 2, "close": 1}),
    "transactions": (1, _USUAL | {"transact": 16, "bind": 2, "get": 10}),
    "quorum": (0, _USUAL | {"get": 14, "settle": 25}),
    "mistakes": (2, _USUAL | {"wrong": 90, "bind": 5, "declare_exchange": 5}),
}
_EVERY_TYPE = {
    **{
        kind: Field(kind, b"\x81" * size)
        for kind, size in zip("bBsuIi", (1, 1, 2, 2, 4, 4), strict=True)
    },
    "t": True,
    "l": -(2**40),
    "S": "é",
    "raw": "\udcff",
    "V": None,
    "x": Field("x", b"\0\xff"),
    "f": Field("f", struct.pack(">f", 0.1)),
    "d": Field("d", struct.pack(">d", 0.1)),
    "D": Field("D", b"\2\0\0\1\1"),
    "T": Field("T", (10**9).to_bytes(8)),
    "A": [1, "a", [], {"n": None}],
    "F": {"inner": {"deep": [True]}},
}
_PROPERTIES = {
    "content_type": ["text/plain", "no type", ""],
    "content_encoding": ["gzip", ""],
    "delivery_mode": [1, 2],
    "correlation_id": ["c", ""],
    "reply_to": ["answers", "a/b.c", ""],
    "expiration": [str(LONG_MS)],
    "message_id": ["id", ""],
    "timestamp": [0, 1_700_000_000],
    "type": ["order"],
    "user_id": ["guest"],
    "app_id": ["shop"],
    "cluster_id": ["old"],
    "headers": [{}, _EVERY_TYPE, {"x-own": "1", "traceparent": "none"}],
}


def theme_of(seed):
    return list(THEMES)[seed % len(THEMES)]


class Generator:
    def __init__(self, seed, picture):
        self._random, self._picture, self._side = Random(seed), picture, picture.side
        self.theme = theme_of(seed)
        self._is_routing = self.theme in ("topics", "headers", "exchanges")
        self._count = 0

    def operations(self, length):
        exchanges, weights = THEMES[self.theme]
        yield from map(self._declare_exchange, EXCHANGES[:exchanges])
        queues = QUEUES if self._is_routing else QUEUES[: self._pick(2, 3) if exchanges else 3]
        yield from map(self._declare_queue, queues)
        for _ in range(exchanges * 2 + 2 * self._is_routing):
            yield self._bind()
        if self.theme == "transactions":
            yield Operation(1, "tx.select")
        for move in self._random.choices(list(weights), list(weights.values()), k=length):
            if operation := getattr(self, f"_{move}")():
                yield operation
        yield from self._look_at_what_is_left()

    def _look_at_what_is_left(self):
        for number, channel in list(self._side.channels.items()):
            if channel.held or channel.consumers or channel.uncommitted is not None:
                yield Operation(number, "channel.close")
        for queue, declared in list(self._side.queues.items()):
            if self._picture.ready(queue):
                fields = {"queue": queue, "consumer_tag": f"rest of {queue}", "no_ack": True}
                yield Operation(declared.channel, "basic.consume", **fields)
        for exchange in list(self._picture.exchanges):
            yield Operation(3, "exchange.declare", exchange=exchange, passive=True)

    def _pick(self, *choices):
        return self._random.choice(choices)

    def _chance(self, share):
        return self._random.random() < share

    def _flags(self, **shares):
        return {name: True for name, share in shares.items() if self._chance(share)}

    def _on_any_channel(self, name, /, **fields):
        return Operation(self._pick(1, 1, *CONNECTION_OF), name, **fields)

    def _queue(self):
        is_blind = self._chance(0.04) or not self._side.queues
        return self._pick(*QUEUES if is_blind else self._side.queues)

    def _exchange(self):
        if self._chance(0.2 if self.theme == "topics" else 0.06):
            return "amq.topic" if self.theme == "topics" else self._pick(*BUILT_IN)
        is_blind = self._chance(0.02) or not self._picture.exchanges
        return self._pick(*EXCHANGES if is_blind else self._picture.exchanges)

    def _key(self, *wildcards):
        if self.theme != "topics":
            return self._pick("a", "a", "b", "a.b", "", *wildcards)
        odd = self._pick("*", "#", "a*", ">", "a/b", "$a", "é", "+", "#a", " ")
        words = "a", "a", "a", "b", "", "", odd, *wildcards, *wildcards
        if not wildcards and self._picture.bindings and self._chance(0.5):
            bound = self._pick(*self._picture.bindings).get("routing_key").split(".")
            return ".".join(
                self._pick(*words, "a.b") if each in ("*", "#") else each for each in bound
            )
        return ".".join(self._pick(*words) for _ in range(self._pick(0, 1, 1, 2, 2, 2, 3, 3, 4)))

    def _headers(self):
        values = {"h": ("1", "1", 1, 2), "k": ("a", "a", True, None), "x-h": ("1", "2")}
        return {name: self._pick(*each) for name, each in values.items() if self._chance(0.5)}

    def _declare_exchange(self, name=None):
        name = name or self._pick(*EXCHANGES)
        if (declared := self._picture.exchanges.get(name)) and self._chance(0.7):
            return self._on_any_channel(declared.name, **declared.fields | self._flags(passive=0.5))
        kind = self._pick("direct", "direct", "fanout", "topic", "headers")
        kind = {"topics": "topic", "headers": "headers"}.get(self.theme, kind)
        fields = self._flags(durable=0.5, nowait=0.1)
        if self.theme in ("exchanges", "lifetimes"):
            fields |= self._flags(internal=0.1, auto_delete=0.1 if self._is_routing else 0.6)
            if self._chance(0.4):
                fields["arguments"] = {"alternate-exchange": self._pick(*EXCHANGES)}
        return self._on_any_channel("exchange.declare", exchange=name, type=kind, **fields)

    def _declare_queue(self, name=None):
        name = name or self._pick(*QUEUES, "")
        if (declared := self._side.queues.get(name)) and self._chance(0.7):
            return self._on_any_channel(declared.name, **declared.fields | self._flags(passive=0.4))
        fields = self._flags(durable=0.6)
        if self.theme in ("lifetimes", "mistakes"):
            fields |= self._flags(exclusive=0.3, auto_delete=0.4)
        if arguments := self._queue_arguments(name):
            fields["arguments"] = arguments
        if self.theme == "quorum":
            fields["durable"] = True
        return self._on_any_channel("queue.declare", queue=name, **fields)

    def _queue_arguments(self, name):
        pick, theme = self._pick, self.theme
        limits = [
            {"x-max-length": pick(0, 1, 2, 3)},
            {"x-max-length-bytes": pick(0, 8, 20)},
            {"x-max-length": pick(1, 2), "x-overflow": pick("reject-publish", "drop-head")},
            {"x-max-length-bytes": 12, "x-overflow": pick("reject-publish", "reject-publish-dlx")},
            {"x-message-ttl": pick(0, BRIEF_MS, LONG_MS)},
            {"x-max-priority": pick(1, 3, 9, 20)},
            {"x-max-priority": pick(2, 5)},
        ]
        dead_letters = pick(
            {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": pick(*QUEUES[:3])},
            {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": pick(*QUEUES[:2])},
            {"x-dead-letter-exchange": EXCHANGES[0], "x-dead-letter-routing-key": pick("a", "b")},
            {"x-dead-letter-exchange": pick(EXCHANGES[0], EXCHANGES[0], "")},
        )
        single = {"x-single-active-consumer": True}
        if theme == "limits":
            return pick(*limits) | pick({}, {}, *limits)
        if theme == "dead letters":
            return pick({}, {}, limits[0], *limits) | pick({}, *[dead_letters] * 6)
        if theme == "retries":  # What is rejected waits in the second queue, and then comes back.
            is_waiting = name == QUEUES[1]
            onward = {"x-dead-letter-routing-key": QUEUES[0 if is_waiting else 1]}
            ttl = {"x-message-ttl": pick(0, BRIEF_MS)} if is_waiting else pick({}, {}, limits[0])
            return {"x-dead-letter-exchange": ""} | onward | ttl
        if theme == "quorum":
            if name == QUEUES[2]:
                return {}
            dead_letters = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": QUEUES[2]}
            limit = {"x-delivery-limit": pick(0, 0, 1, 2)}
            return (
                {"x-queue-type": "quorum"}
                | pick({}, limit, limit, limit, single)
                | pick({}, *[dead_letters] * 4)
            )
        if theme == "transactions":
            return pick({}, {}, {}, dead_letters, *limits[:3])
        if theme == "consumers":
            return pick({}, {}, single, {"x-queue-type": "classic"})
        return {} if self._is_routing else pick({}, {}, {"x-expires": LONG_MS}, single)

    def _bind(self):
        source = self._exchange()
        fields = {"routing_key": self._key("*", "#")}
        if self._picture.type_of(source) == "headers" or self._chance(0.05):
            mode = self._pick(None, "all", "any", "any", "all-with-x", "any-with-x")
            fields["arguments"] = self._headers() | ({"x-match": mode} if mode else {})
        fields |= self._flags(nowait=0.05)
        if self.theme in ("exchanges", "lifetimes") and self._chance(0.45):
            ends = {"source": source, "destination": self._pick(*EXCHANGES)}
            return self._on_any_channel("exchange.bind", **ends, **fields)
        return self._on_any_channel("queue.bind", queue=self._queue(), exchange=source, **fields)

    def _unbind(self):
        is_blind = self._chance(0.15) or not self._picture.bindings
        binding = self._bind() if is_blind else self._pick(*self._picture.bindings)
        fields = {name: each for name, each in binding.fields.items() if name != "nowait"}
        return self._on_any_channel(binding.name.replace("bind", "unbind"), **fields)

    def _remove(self):
        if self._chance(0.3):
            return self._on_any_channel("queue.purge", queue=self._queue())
        if self._picture.exchanges and self._chance(0.4):
            fields = {"exchange": self._pick(*EXCHANGES), **self._flags(if_unused=0.5)}
            return self._on_any_channel("exchange.delete", **fields)
        channels = self._side.channels.values()
        consumed = [
            each.get("queue") for channel in channels for each in channel.consumers.values()
        ]
        queue = self._pick(self._queue(), *(each for each in consumed if each != DIRECT_REPLY))
        flags = self._flags(if_unused=0.2, if_empty=0.2, nowait=0.1)
        return self._on_any_channel("queue.delete", queue=queue, **flags)

    def _publish(self):
        self._count += 1
        exchange, key = "", self._queue()
        if self._is_routing or (self._picture.exchanges and self._chance(0.3)):
            exchange, key = self._exchange(), self._key()
        properties = {}
        if self._chance(0.15):
            chosen = self._random.sample(list(_PROPERTIES), self._pick(1, 3, len(_PROPERTIES)))
            properties = {name: self._pick(*_PROPERTIES[name]) for name in chosen}
        if self.theme in ("headers", "exchanges") and self._chance(0.9):
            properties["headers"] = self._headers()
        if not self._is_routing and self._chance(0.05 if self.theme == "quorum" else 0.5):
            properties["priority"] = self._pick(0, 1, 2, 3, 4, 5, 9, 10, 255)
        if self.theme in ("limits", "dead letters") and self._chance(0.06):
            properties["expiration"] = "0"
        body = str(self._count).encode() * self._pick(1, 1, 1, 1, 3, 5)
        body = self._pick(b"", body.ljust(300_000)) if self._chance(0.02) else body
        fields = {"exchange": exchange, "routing_key": key, "body": body}
        fields |= self._flags(mandatory=0.4) | ({"properties": properties} if properties else {})
        return self._on_any_channel("basic.publish", **fields)

    def _get(self):
        waiting = [each for each in self._side.queues if self._picture.ready(each)]
        queue = self._pick(*waiting) if waiting and self._chance(0.9) else self._queue()
        return self._on_any_channel("basic.get", queue=queue, **self._flags(no_ack=0.15))

    def _consume(self):
        self._count += 1
        fields = {"queue": "" if self._chance(0.04) else self._queue()}
        fields |= self._flags(no_ack=0.15, exclusive=0.08, nowait=0.05)
        if self._chance(0.4):
            fields["arguments"] = {"x-priority": self._pick(-1, 1, 2, 3)}
        return self._on_any_channel("basic.consume", consumer_tag=f"c{self._count}", **fields)

    def _cancel(self):
        channels = self._side.channels.items()
        consumers = [(number, tag) for number, each in channels for tag in each.consumers]
        number, tag = self._pick(*consumers or [(1, "nobody")])
        return Operation(number, "basic.cancel", consumer_tag=tag, **self._flags(nowait=0.1))

    def _qos(self):
        return self._on_any_channel("basic.qos", prefetch_count=self._pick(0, 1, 1, 1, 2, 3))

    def _settle(self):
        if not (holders := [number for number, each in self._side.channels.items() if each.held]):
            return None
        name = self._pick("basic.ack", "basic.nack", "basic.nack", "basic.reject")
        fields = {} if name == "basic.reject" else self._flags(multiple=0.4)
        if name != "basic.ack":
            fields["requeue"] = self._chance(
                0.2 if self.theme in ("dead letters", "retries") else 0.6
            )
        is_all = fields.get("multiple") and self._chance(0.2)
        fields |= {"delivery_tag": 0} if is_all else {"held": self._random.randrange(6)}
        return Operation(self._pick(*holders), name, **fields)

    def _recover(self):
        return self._on_any_channel(self._pick("basic.recover", "basic.recoverasync"), requeue=True)

    def _close(self):
        return self._on_any_channel(
            self._pick("channel.close", "channel.close", "connection.close")
        )

    def _confirm(self):
        return self._on_any_channel("confirm.select", **self._flags(nowait=0.2))

    def _transact(self):
        number = self._pick(1, 1, 1, 3)
        if self._side.channels[number].uncommitted is None:
            return Operation(number, "tx.select")
        return Operation(number, self._pick("tx.commit", "tx.commit", "tx.rollback"))

    def _wrong(self):
        operation = self._pick(*WRONG)
        return self._on_any_channel(operation.name, **operation.fields)

"""A message of the exchange workload. Its body repeats its address, for the model to go by."""

import json
from collections import Counter
from dataclasses import dataclass, replace

from meshmq import envelope
from meshmq.envelope import Header
from meshmq_node.base.exchange_topics import address_of, topic_for

TENANT = "bazaar"


def pack(name, exchange, key, properties=(), ttl_ms=None):
    header = envelope.encode_header(Header(properties=tuple(properties), ttl_ms=ttl_ms))
    body = json.dumps([name, exchange, key]).encode()
    return envelope.pack(topic_for(exchange, key).encode(), header, body)


def _body_of(packed):
    return json.loads(packed[envelope.body_start(packed) :])


@dataclass(frozen=True)
class Letter:
    name: str
    exchange: str
    key: str
    properties: tuple
    ttl_ms: int | None
    deaths: tuple = ()  # The queue and the reason of each, oldest first.

    @classmethod
    def published_as(cls, packed):
        header = envelope.header_of(packed)
        return cls(*_body_of(packed), header.properties, header.ttl_ms)

    def after_death(self, queue, reason, exchange, key):
        deaths = (*self.deaths, (queue, reason))
        key = self.key if key is None else key
        return replace(self, exchange=exchange, key=key, ttl_ms=None, deaths=deaths)

    def would_circle(self, queue):
        """Whether it has died in this queue since a consumer last rejected it."""
        for place, reason in reversed(self.deaths):
            if reason == "rejected":
                break
            if place == queue:
                return True
        return False

    def is_in(self, packed):
        header = envelope.header_of(packed)
        address = address_of(envelope.topic_of(packed).decode())
        deaths = [((each.queue, each.reason), each.count) for each in header.deaths]
        return (
            (_body_of(packed)[0], *address) == (self.name, self.exchange, self.key)
            and (header.properties, header.ttl_ms) == (self.properties, self.ttl_ms)
            and deaths == list(Counter(reversed(self.deaths)).items())
        )

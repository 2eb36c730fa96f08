"""Events, and the context in which rules evaluate them, for tests with no node."""

import json

from meshmq import envelope
from meshmq.envelope import Header, Stamp
from meshmq.templates.events import Event
from meshmq.templates.expressions import Effort
from meshmq_node.rules.pipeline import context_for

STAMP = Stamp("life", 7, 0, 1000, "ana", "client")
CONTEXT = context_for("eu", "default", Effort())


def event_of(body, **header):
    packed = envelope.encode_header(Header(**header))
    return Event(STAMP, 0, envelope.pack(b"in/1", packed, json.dumps(body).encode()))

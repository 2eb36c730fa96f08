"""Evaluates a selector against a sample message, in SQL's three-valued logic."""

from meshmq.envelope import Header, Stamp, encode_header, pack
from meshmq_node.base.selectors import compile_selector

STAMP = Stamp("life", 7, 10, 1_000_000, "ann", "till-1")
PROPERTIES = {
    "n": 17,
    "price": 2.5,
    "country": "UK",
    "digits": "2",
    "yes": True,
    "no": False,
    "raw": b"UK",
    "nothing": None,
    "order-id": 5,
    "topic": "mine",
    "quote": "it's",
    "größe": 3,
    "JMSType": "car",
    "JMSPriority": "a property",
}


def envelope_with(properties=PROPERTIES, **fields):
    return pack(b"orders/uk", encode_header(Header(tuple(properties.items()), **fields)), b"body")


def truth(text, envelope=None):
    """True, False, or None for unknown, which neither a selector nor its negation matches."""
    for value, selector in ((True, text), (False, f"NOT ({text})")):
        if compile_selector(selector).matches(STAMP, 2, envelope or envelope_with()):
            return value
    return None

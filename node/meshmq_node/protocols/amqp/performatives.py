"""The performatives that frames carry, and the other composites (parts 2 to 5 of the standard).

Trailing fields that the node never uses are left out.
"""

from typing import Final

from meshmq_node.protocols.amqp.composites import composite
from meshmq_node.protocols.amqp.fields import (
    Anything,
    Binary,
    Boolean,
    Composite,
    Fields,
    Nested,
    Size,
    SymbolList,
    SymbolText,
    Text,
    Time,
    UByte,
    UInt,
    UShort,
)
from meshmq_node.protocols.amqp.value_types import Map

SERIAL: Final = 2**32  # Ids and counts wrap around at this.
SENDER, RECEIVER = False, True
UNSETTLED, SETTLED, MIXED = range(3)


def ahead(serial: int, of: int) -> int:
    """How far one wrapping number is ahead of another. It is negative if it is behind."""
    return (serial - of + SERIAL // 2) % SERIAL - SERIAL // 2


@composite(0x10, "open")
class Open(Composite):
    container_id: Text
    hostname: Text = ""
    max_frame_size: UInt = SERIAL - 1
    channel_max: UShort = 65_535
    idle_time_out: UInt = 0
    outgoing_locales: SymbolList = ()
    incoming_locales: SymbolList = ()
    offered_capabilities: SymbolList = ()
    desired_capabilities: SymbolList = ()
    properties: Fields = Map()


@composite(0x11, "begin")
class Begin(Composite, kw_only=True):
    remote_channel: UShort | None = None
    next_outgoing_id: UInt
    incoming_window: UInt
    outgoing_window: UInt
    handle_max: UInt = SERIAL - 1


@composite(0x12, "attach")
class Attach(Composite):
    name: Text
    handle: UInt
    role: Boolean
    snd_settle_mode: UByte = MIXED
    rcv_settle_mode: UByte = 0
    source: Nested = None
    target: Nested = None
    unsettled: Fields = Map()
    incomplete_unsettled: Boolean = False
    initial_delivery_count: UInt | None = None
    max_message_size: Size = 0
    offered_capabilities: SymbolList = ()
    desired_capabilities: SymbolList = ()
    properties: Fields = Map()


@composite(0x13, "flow")
class Flow(Composite, kw_only=True):
    next_incoming_id: UInt | None = None
    incoming_window: UInt
    next_outgoing_id: UInt
    outgoing_window: UInt
    handle: UInt | None = None
    delivery_count: UInt | None = None
    link_credit: UInt | None = None
    available: UInt | None = None
    drain: Boolean = False
    echo: Boolean = False
    properties: Fields = Map()


@composite(0x14, "transfer")
class Transfer(Composite):
    handle: UInt
    delivery_id: UInt | None = None
    delivery_tag: Binary | None = None
    message_format: UInt | None = None
    settled: Boolean = False
    more: Boolean = False
    rcv_settle_mode: UByte | None = None
    state: Nested = None
    resume: Boolean = False
    aborted: Boolean = False


@composite(0x15, "disposition")
class Disposition(Composite):
    role: Boolean
    first: UInt
    last: UInt | None = None
    settled: Boolean = False
    state: Nested = None


@composite(0x16, "detach")
class Detach(Composite):
    handle: UInt
    closed: Boolean = False
    error: Nested = None


@composite(0x17, "end")
class End(Composite):
    error: Nested = None


@composite(0x18, "close")
class Close(Composite):
    error: Nested = None


@composite(0x1D, "error")
class Error(Composite):
    condition: SymbolText
    description: Text = ""
    info: Fields = Map()


@composite(0x24, "accepted")
class Accepted(Composite):
    pass


@composite(0x25, "rejected")
class Rejected(Composite):
    error: Nested = None


@composite(0x26, "released")
class Released(Composite):
    pass


@composite(0x27, "modified")
class Modified(Composite):
    delivery_failed: Boolean = False
    undeliverable_here: Boolean = False


Outcome = Accepted | Rejected | Released | Modified


@composite(0x28, "source")
class Source(Composite):
    address: Text | None = None
    durable: UInt = 0
    expiry_policy: SymbolText = "session-end"
    timeout: UInt = 0
    dynamic: Boolean = False
    dynamic_node_properties: Fields = Map()
    distribution_mode: SymbolText | None = None
    filter: Fields = Map()
    default_outcome: Nested = None
    outcomes: SymbolList = ()
    capabilities: SymbolList = ()


@composite(0x29, "target")
class Target(Composite):
    address: Text | None = None
    durable: UInt = 0
    expiry_policy: SymbolText = "session-end"
    timeout: UInt = 0
    dynamic: Boolean = False
    dynamic_node_properties: Fields = Map()
    capabilities: SymbolList = ()


@composite(0x30, "coordinator")
class Coordinator(Composite):
    capabilities: SymbolList = ()


@composite(0x31, "declare")
class Declare(Composite):
    global_id: Anything = None


@composite(0x32, "discharge")
class Discharge(Composite):
    txn_id: Binary
    fail: Boolean = False


@composite(0x33, "declared")
class Declared(Composite):
    txn_id: Binary


@composite(0x34, "transactional-state")
class TransactionalState(Composite):
    txn_id: Binary
    outcome: Nested = None


@composite(0x40, "sasl-mechanisms")
class SaslMechanisms(Composite):
    mechanisms: SymbolList


@composite(0x41, "sasl-init")
class SaslInit(Composite):
    mechanism: SymbolText
    initial_response: Binary = b""
    hostname: Text = ""


@composite(0x42, "sasl-challenge")
class SaslChallenge(Composite):
    challenge: Binary


@composite(0x43, "sasl-response")
class SaslResponse(Composite):
    response: Binary


@composite(0x44, "sasl-outcome")
class SaslOutcome(Composite):
    code: UByte


@composite(0x70, "header")
class Header(Composite):
    durable: Boolean = False
    priority: UByte | None = None
    ttl: UInt | None = None
    first_acquirer: Boolean = False
    delivery_count: UInt = 0


@composite(0x73, "properties")
class Properties(Composite):
    message_id: Anything = None
    user_id: Binary | None = None
    to: Text | None = None
    subject: Anything = None
    reply_to: Text | None = None
    correlation_id: Anything = None
    content_type: SymbolText | None = None
    content_encoding: SymbolText | None = None
    absolute_expiry_time: Time | None = None
    creation_time: Time | None = None
    group_id: Text | None = None

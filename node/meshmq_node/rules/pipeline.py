"""Compiles a rule's steps. Workers and `meshmq rule test` both run this same code.

A step raises InvalidInput for an event that can never be handled, and so must be dead-lettered.
"""

from functools import partial
from itertools import accumulate
from typing import NamedTuple, cast

import msgspec
from msgspec.structs import replace

from meshmq import envelope
from meshmq.envelope import Header
from meshmq.templates.bodies import unusable
from meshmq.templates.events import Event
from meshmq.templates.expressions import Effort, compile_expression, is_true
from meshmq.templates.levels import Context, Template
from meshmq_node.base.selectors import compile_selector
from meshmq_node.rules import cloud_events, odata_pages, outputs
from meshmq_node.rules.plans import Plan
from meshmq_node.rules.request_templates import Headers, HeaderTemplates, UrlTemplate
from meshmq_node.rules.requests import Request
from meshmq_node.statemachine.rules.parts import Receiver, Rule

HOPS_MAX = 8
BYTES_PER_STEP = 64  # Processing this much JSON takes about as long as one step of an expression.

_LARGE_BYTES = 100_000
_JSON = "application/json"
# MQTT flags for QoS 2 without retain, which is how a message from another protocol is treated.
_MQTT_ANY_QOS = 2
_encode_json = msgspec.json.Encoder().encode


class RenderedEvent(NamedTuple):
    """An event with its URL, headers and body worked out, ready to be posted to a receiver."""

    url: str
    headers: Headers
    topic: str
    id: str
    body: bytes
    # The message's own header and stamp, to send as HTTP headers. None for a member of a bundle,
    # which has no room for them.
    own_headers: tuple[Header, envelope.Stamp] | None
    own_header_bytes: int
    cloud_version: str = ""  # The specversion, if the body is a member of a CloudEvents batch.


def context_for(site: str, tenant: str, effort: Effort) -> Context:
    return Context(site, tenant, partial(compile_expression, effort=effort))


def _makes_batches(receiver: Receiver, rule: Rule) -> bool:
    """Whether bundles of CloudEvents are posted in the CloudEvents batch format.

    A user who sets any other Content-Type gets a plain JSON array, even of CloudEvents.
    """
    given = receiver.secret_headers, receiver.headers, rule.headers, rule.secret_headers
    types = [
        text for each in given for name, text in each.items() if name.lower() == "content-type"
    ]
    return not types or cloud_events.media_type(types[-1]) == cloud_events.BATCH_TYPE


class Pipeline:
    def __init__(self, plan: Plan, site: str, body_bytes_max: int) -> None:
        """Raises InvalidInput."""
        rule = plan.rule
        self.effort = Effort()
        context = context_for(site, plan.tenant, self.effort)
        self._is_bundled = rule.bundle_size > 1
        self._body_bytes_max = body_bytes_max
        self._selector = compile_selector(rule.event_filter) if rule.event_filter else None
        self._filter = context.compile(rule.payload_filter) if rule.payload_filter else None
        self._shape = outputs.compile_output(rule, context)
        self._template = plan.template and Template(plan.template.levels, context)
        self._select = None
        self._last_header: tuple[bytes, int, bytes] | None = None
        if rule.lookup and plan.source:
            self._source = UrlTemplate(plan.source.url, rule.lookup.path, context)
            self._source_headers = HeaderTemplates(plan.source.headers, context)
            self._select = context.compile(rule.lookup.select or "@")
            self._service = odata_pages.Service.of(plan.source.url, rule.lookup.select)
        if plan.receiver:
            self._target = UrlTemplate(plan.receiver.url, rule.path, context)
            self._headers = HeaderTemplates(plan.receiver.headers | rule.headers, context)
            self._secret_headers = tuple(rule.secret_headers.items())
            self._makes_batches = _makes_batches(plan.receiver, rule)

    def admits(self, event: Event) -> bool:
        selector = self._selector
        return selector is None or selector.matches(event.stamp, event.offset, event.packed)

    def lookup(self, event: Event) -> Request:
        """Return the request that fetches the event's record.

        Every placeholder in the URL must have a value, because a request without its key would
        fetch all the records.
        """
        headers = ("Accept", _JSON), *self._source_headers.render(event)
        return Request("GET", self._source.render(event, True), headers, b"", event.id() or "")

    def pages(self, lookup: Request) -> odata_pages.Pages:
        return odata_pages.Pages(self._service, lookup.url)

    def take_record(self, event: Event, answer: object) -> None:
        event.record = record = self._select(answer) if self._select else answer
        # `select` can build an object of nulls from an empty answer, and that counts as not found.
        # Any other result, such as a count of the rows, is kept.
        if odata_pages.is_empty(record) or (type(record) is dict and odata_pages.is_empty(answer)):
            raise unusable("record-not-found", "The lookup's answer holds no record.")

    def passes(self, event: Event) -> bool:
        return self._filter is None or is_true(self._filter(event.payload()))

    def topic(self, event: Event) -> bytes:
        return self._template.render(event) if self._template else envelope.topic_of(event.packed)

    def body(self, event: Event) -> bytes:
        if self._keeps_body:
            if not self._is_bundled:
                return event.body()
            event.document()  # Check that the body is JSON, or it would spoil its whole bundle.
            return event.text()
        shaped = self._shape(event) if self._shape else event.record
        if type(shaped) is dict and self._shape and len(event.packed) > _LARGE_BYTES:
            # Each field may repeat the whole body, so the size is checked field by field, before
            # all of a huge output has been encoded.
            for size in accumulate(len(self._encoded(each)) for each in shaped.values()):
                self._check_size(size)
        return self._encoded(shaped)

    def _encoded(self, value: object) -> bytes:
        try:
            encoded = _encode_json(value)
        except (ValueError, TypeError, RecursionError, msgspec.EncodeError):
            raise unusable("expression-failed", "The output cannot be written as JSON.") from None
        self.effort.steps += len(encoded) // BYTES_PER_STEP
        self._check_size(len(encoded))
        return encoded

    def _check_size(self, size: int) -> None:
        if size > self._body_bytes_max:
            message = f"The output is over the limit of {self._body_bytes_max:,} bytes."
            raise unusable("too-large", message)

    def republished(self, event: Event) -> bytes:
        packed, time_ms = event.packed, event.stamp.time_ms
        header = packed[3 + packed[0] : envelope.body_start(packed)]
        last = self._last_header  # Consecutive messages mostly have the same header.
        if last is None or last[0] != header or last[1] != time_ms:
            last = self._last_header = header, time_ms, self._next_header(event)
        return envelope.pack(self.topic(event), last[2], self.body(event))

    def render(self, event: Event) -> RenderedEvent:
        url, headers = self._target.render(event), self._headers.render(event)
        topic, body = self.topic(event).decode(), self.posted_body(event)
        own, version = None, ""
        if not self._is_bundled or self._is_batch(event):
            own = self._header(event), event.stamp.skip(event.offset)
        elif self._makes_batches:
            version = cloud_events.version_of(body)
        own_bytes = envelope.body_start(event.packed) if own else 0
        headers += self._secret_headers
        return RenderedEvent(
            url, headers, topic, cast(str, event.id()), body, own, own_bytes, version
        )

    @property
    def _keeps_body(self) -> bool:
        return self._shape is None and self._select is None

    def _is_batch(self, event: Event) -> bool:
        """Whether the message is already a CloudEvents batch, which is posted alone, unchanged."""
        if not (self._makes_batches and self._keeps_body):
            return False
        return cloud_events.media_type(event.header().content_type) == cloud_events.BATCH_TYPE

    def posted_body(self, event: Event) -> bytes:
        """Return the body to post for an event.

        A bundle has no HTTP headers for each event, so a binary-mode CloudEvent is rewritten as
        JSON that holds both its attributes and its data.
        """
        is_member = self._is_bundled and self._makes_batches and self._keeps_body
        if is_member and (members := cloud_events.from_binary_mode(event)):
            return _encode_json(members)
        return self.body(event)

    def _header(self, event: Event) -> Header:
        if self._keeps_body:
            return event.header()
        header = replace(event.header(), content_type=_JSON, content_encoding=None, is_text=True)
        # REST and MQTT keep their `source_protocol`, because it decides how selectors and templates
        # read the properties.
        if header.source_protocol == "rest":
            return header
        if header.source_protocol == "mqtt":
            return replace(header, source_flags=_MQTT_ANY_QOS)
        return replace(header, source_protocol="native", source_flags=0, source_data=b"")

    def _next_header(self, event: Event) -> bytes:
        """Return the encoded header of the republished message, with one more hop counted.

        The source's delay is dropped, because it has already passed. The new message expires when
        its source would have.
        """
        header = self._header(event)
        if header.hops >= HOPS_MAX:
            message = f"Rules have republished it {HOPS_MAX} times. They may form a cycle."
            raise unusable("hop-limit", message)
        expiry_ms = min(envelope.expiry_ms(header, event.stamp.time_ms), envelope.TIME_MS_MAX)
        timing = {"due_at_ms": None, "delay_ms": None, "ttl_ms": None}
        header = replace(
            header, hops=max(header.hops, 0) + 1, expires_at_ms=expiry_ms or None, **timing
        )
        encoded = msgspec.msgpack.encode(header)
        if len(encoded) > envelope.HEADER_BYTES_MAX:
            raise unusable("too-large", "The header has no room left for the count of hops.")
        return encoded

"""The sinks through which a client gets messages from direct subscriptions and from queues."""

from meshmq.envelope import Stamp, StampedRun, topic_of
from meshmq.envelope_bytes import uniform_run
from meshmq.errors import Problem
from meshmq_node.delivery.retained_delivery import RetainedDelivery
from meshmq_node.delivery.subscribers import Subscriber
from meshmq_node.protocols.mqtt.client import Client
from meshmq_node.protocols.mqtt.delivery_options import (
    DeliveryOptions,
    FilterTable,
    Retain,
    options_of,
)
from meshmq_node.protocols.mqtt.message_mapping import MappedHead
from meshmq_node.protocols.mqtt.outbound import Outbound, Run
from meshmq_node.protocols.mqtt.writer import Writer
from meshmq_node.statemachine.effects import DeliveryHistory
from meshmq_node.statemachine.mqtt import commands, filters
from meshmq_node.statemachine.mqtt.filters import Filter
from meshmq_node.statemachine.mqtt.session_lifecycle import CUT_OFF
from meshmq_node.statemachine.queues.ranges import joined

_DIRECT_BYTES_MAX = 8 * 2**20  # Direct messages are dropped when this much output is unwritten.
_RETAINED_BYTES_MAX = 2**20
_SESSION_CREDIT = 4096
_SHARED_CREDIT_MAX = 256  # Kept low, since no other member can get what one has prefetched.

_PURGED = Problem("session-purged", "The session's queue was purged.", "Connect again.")


class _Messages:
    """Consecutive messages that have the same topic, header and size."""

    def __init__(self, mapped: MappedHead, start: int, end: int, body_at: int) -> None:
        self.mapped = mapped
        self.start = start
        self.end = end
        self.body_at = body_at


class _DirectSink:
    """Encodes direct messages once for all subscribers that have the same delivery options."""

    def __init__(self, client: Client, writer: Writer) -> None:
        self._client = client
        self._writer = writer

    def offer(self, stamp: Stamp, envelopes: list[bytes]) -> bool:
        writer, client = self._writer, self._client
        # The client's filters are still being restored or removed, a slice at a time.
        if not client.is_connected:
            return True
        if writer.unwritten_bytes > _DIRECT_BYTES_MAX or not client.socket.has_memory:
            return False
        shared = client.gateway.encodings(envelopes)
        if (parts := shared.get(key := ("mqtt", client.dialect.version))) is None:
            parts = shared[key] = self._split_by_head(envelopes)
        all_options = self.options_for(parts, stamp.client_id == client.login.client_id)
        packet_key = key, client.dialect.packet_bytes_max, all_options
        if writer.has_aliases or (pieces := shared.get(packet_key)) is None:
            for at, part in enumerate(parts):
                if (options := all_options[at if len(all_options) > 1 else 0]) is not None:
                    writer.add(
                        stamp, part.mapped, options, envelopes[part.start : part.end], part.body_at
                    )
            pieces = writer.take()
            if not writer.has_aliases:
                shared[packet_key] = pieces
        writer.send(pieces)
        return True

    def options_for(
        self, parts: list[_Messages], is_own: bool
    ) -> tuple[DeliveryOptions | None, ...]:
        """Return the delivery options for each part, or a single value for all parts.

        None means that the client must not get that part through this sink.
        """
        raise NotImplementedError

    def _split_by_head(self, envelopes: list[bytes]) -> list[_Messages]:
        parts, start = [], 0
        while start < len(envelopes):
            head, end = uniform_run(envelopes, start, len(envelopes))
            parts.append(_Messages(self._writer.map_head(head), start, end, len(head)))
            start = end
        return parts


class DirectFeed(_DirectSink):
    """All of a client's subscriptions of QoS 0 that are not shared."""

    def __init__(
        self,
        client: Client,
        writer: Writer,
        table: FilterTable,
        deliveries: dict[str, RetainedDelivery],
    ) -> None:
        super().__init__(client, writer)
        self._table = table
        self._retained = deliveries
        self._sink = client.gateway.guard(client.login, self)

    @property
    def has_room(self) -> bool:
        return self._writer.unwritten_bytes < _RETAINED_BYTES_MAX and self._client.socket.has_memory

    def add(self, parsed: Filter) -> None:
        """Raises Refused."""
        self._client.gateway.add_subscriptions(self._client.login, parsed.patterns, self._sink)

    def remove(self, parsed: Filter) -> None:
        client = self._client
        client.gateway.unsubscribe(Subscriber(client.login.tenant, parsed.patterns, self._sink))

    def options_for(
        self, parts: list[_Messages], is_own: bool
    ) -> tuple[DeliveryOptions | None, ...]:
        """Skip a message that also matches a filter of QoS 1 or 2, since the queue delivers it."""
        table = self._table
        if not (is_own or self._retained) and (sole := table.sole_options()) is not None:
            return (sole,)
        all_options: list[DeliveryOptions | None] = []
        for part in parts:
            mapped = part.mapped
            options = table.options(mapped.topic, is_own and mapped.is_mqtt)
            all_options.append(None if options is None or options.qos else options)
            for each in table.matching(mapped.topic) if mapped.retain else ():
                if not each.qos and (delivery := self._retained.get(each.filter)) is not None:
                    delivery.hear(mapped.topic)
        self._client.gateway.count_delivery(len(parts) * table.cost_ns)
        return tuple(all_options)

    def send_retained(self, parsed: Filter, stamp: Stamp, envelope: bytes) -> None:
        client, writer = self._client, self._writer
        if client.gateway.access.rights(client.login).may_read(topic_of(envelope).decode()):
            head, _ = uniform_run([envelope], 0, 1)
            options = options_of(self._table.held[parsed.text])._replace(retain=Retain.ALWAYS)
            if not (mapped := writer.map_head(head)).is_immediate:
                writer.add(stamp, mapped, options, [envelope], len(head))
                writer.send(writer.take())


class GroupFeed(_DirectSink):
    """A shared subscription of QoS 0."""

    def __init__(
        self, client: Client, writer: Writer, subscription: commands.Subscription, parsed: Filter
    ) -> None:
        """Raises Refused."""
        super().__init__(client, writer)
        self._filter = parsed
        self._options = options_of(subscription)
        self._subscriber = client.gateway.subscribe(
            client.login, parsed.direct_subscriptions, self, lambda: None
        )

    def close(self) -> None:
        self._client.gateway.unsubscribe(self._subscriber)

    def options_for(
        self, parts: list[_Messages], is_own: bool
    ) -> tuple[DeliveryOptions | None, ...]:
        parsed = self._filter
        if self._client.gateway.queries.queue_settings(self._client.login.tenant, parsed.queue):
            return (None,)  # The group has a queue, and gets its messages from that.
        return tuple(
            [self._options if parsed.matches(each.mapped.topic) else None for each in parts]
        )


class _QueueFeed:
    is_session = False

    def __init__(self, client: Client, outbound: Outbound, queue: str, credit: int) -> None:
        self._client = client
        self._outbound = outbound
        owner = commands.BINDING_OWNER
        self.binding = client.gateway.queues.bind(client.login, queue, credit, self, owner=owner)

    @property
    def has_room(self) -> bool:
        return self._outbound.has_room

    def close(self) -> None:
        seen = joined(self._outbound.forget(self))
        self._client.gateway.queues.unbind(
            self.binding, seen=seen, is_orderly=not self._client.is_lost
        )

    def started(self) -> None:
        pass

    def epoch_changed(self, epoch: int) -> None:
        self._outbound.forget(self)

    def deliver(
        self, runs: list[StampedRun], epoch: int, sequence: int, history: DeliveryHistory
    ) -> None:
        for stamp, envelopes in runs:
            size = sum(map(len, envelopes))
            self._outbound.send(
                Run(self, stamp, envelopes, epoch, sequence, history.redelivered, size)
            )
            sequence += len(envelopes)

    def ended(self, problem: Problem) -> None:
        self._client.end(problem)

    def options_for(self, run: Run, mapped: MappedHead) -> DeliveryOptions | None:
        raise NotImplementedError


class SharedFeed(_QueueFeed):
    """Consumes the queue of a shared subscription, or a queue that a `$queue/` filter names."""

    def __init__(
        self,
        client: Client,
        outbound: Outbound,
        subscription: commands.Subscription,
        parsed: Filter,
    ) -> None:
        super().__init__(client, outbound, parsed.queue, min(outbound.window, _SHARED_CREDIT_MAX))
        self._filter = parsed
        self.change(subscription)

    def change(self, subscription: commands.Subscription) -> None:
        queue_filter = self._filter if self._filter.names_queue else None
        self._options = options_of(subscription)._replace(queue_filter=queue_filter)

    def is_keeping_others_waiting(self, *, only_standbys: bool) -> bool:
        """Whether the client holds messages that another consumer would take over."""
        return bool(self.binding.unsettled) and self._client.gateway.queries.has_other_consumers(
            self.binding, only_standbys=only_standbys
        )

    def ended(self, problem: Problem) -> None:
        client = self._client
        # Unless it is removed, the filter would end every later connection too.
        if problem.code == "queue-not-found":
            command = commands.Unsubscribe(client.attachment.client, [self._filter.text])
            client.gateway.sessions.submit(client.attachment, command)
        client.end(problem)

    def options_for(self, run: Run, mapped: MappedHead) -> DeliveryOptions | None:
        is_extra = self._filter.is_loose and not self._filter.matches(mapped.topic)
        return None if is_extra else self._options


class SessionFeed(_QueueFeed):
    is_session = True

    def __init__(self, client: Client, outbound: Outbound, table: FilterTable) -> None:
        queue = filters.session_queue(client.login.client_id)
        super().__init__(client, outbound, queue, _SESSION_CREDIT)
        self._table = table

    def epoch_changed(self, epoch: int) -> None:
        # The consumer was deactivated. Unfinished QoS 2 exchanges can be resumed only from the log,
        # which a new connection does.
        if not epoch:
            self._client.end(_PURGED if self._client.gateway.has_quorum else CUT_OFF)

    def options_for(self, run: Run, mapped: MappedHead) -> DeliveryOptions | None:
        client, table = self._client, self._table
        session = client.gateway.sessions.find(client.attachment.client)
        if session and (text := session.recalled.get(run.sequence)) in session.subscriptions:
            return options_of(session.subscriptions[text or ""])._replace(retain=Retain.ALWAYS)
        is_own = mapped.is_mqtt and run.stamp.client_id == client.login.client_id
        options = table.options(mapped.topic, is_own)
        if options is not None and options.qos:
            return options
        if is_own or table.loose_count:
            return None  # The queue's subscriptions match more messages than the filters do.
        # The message's filter was replaced or removed after it was queued. A delivery that has
        # begun must still be finished.
        return options or (DeliveryOptions(1, Retain.NEVER, b"") if run.redelivered else None)

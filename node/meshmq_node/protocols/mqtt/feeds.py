"""The sinks through which a client gets messages from direct subscriptions and from queues."""

from typing import Final

from meshmq.envelope import Stamp, StampedRun, topic_of
from meshmq.envelope_bytes import by_topic, end_of_head
from meshmq.errors import Problem
from meshmq.spans import joined
from meshmq_node.base.memory import Piece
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
from meshmq_node.protocols.mqtt.outbound import Batch, Outbound
from meshmq_node.protocols.mqtt.writer import Writer
from meshmq_node.statemachine.effects import DeliveryHistory
from meshmq_node.statemachine.mqtt import commands, filters
from meshmq_node.statemachine.mqtt.filters import Filter
from meshmq_node.statemachine.mqtt.session_lifecycle import CUT_OFF
from meshmq_node.statemachine.mqtt.session_table import MqttSession

# Direct messages are dropped when this much output is unwritten.
_DIRECT_BYTES_MAX: Final = 8 * 2**20
_RETAINED_BYTES_MAX = 2**20
_SESSION_CREDIT = 4096
_SHARED_CREDIT_MAX = 256  # Kept low, since no other member can get what one has prefetched.

_PURGED = Problem("session-purged", "The session's queue was purged.", "Connect again.")


class _DirectSink:
    """Encodes direct messages once for all subscribers that have the same delivery options."""

    def __init__(self, client: Client, writer: Writer) -> None:
        self._client = client
        self._client_id = client.login.client_id
        self._writer = writer

    def offer(self, stamp: Stamp, envelopes: list[bytes]) -> bool:
        writer, client = self._writer, self._client
        # The client's filters are still being restored or removed, a slice at a time.
        if not client.is_connected:
            return True
        if writer.unwritten_bytes > _DIRECT_BYTES_MAX or not client.socket.has_memory:
            return False
        all_options = self.options_for(envelopes, stamp.client_id == self._client_id)
        if writer.has_aliases or not client.gateway.is_offer_shared:
            writer.send(self._encode(stamp, envelopes, all_options))
            return True
        shared, dialect = client.gateway.encodings(envelopes), client.dialect
        key = dialect.version, dialect.packet_bytes_max, all_options
        if (pieces := shared.get(key)) is None:
            pieces = shared[key] = self._encode(stamp, envelopes, all_options)
        writer.send(pieces)
        return True

    def options_for(
        self, envelopes: list[bytes], is_own: bool
    ) -> tuple[DeliveryOptions | None, ...]:
        """Return the delivery options for each message, or a single value for all.

        None means that the client must not get that message through this sink.
        """
        raise NotImplementedError

    def _encode(
        self, stamp: Stamp, envelopes: list[bytes], all_options: tuple[DeliveryOptions | None, ...]
    ) -> list[Piece]:
        writer, start = self._writer, 0
        while start < len(envelopes):
            end = end_of_head(envelopes, start, len(envelopes))
            if (options := all_options[start if len(all_options) > 1 else 0]) is not None:
                mapped = writer.map_head(envelopes[start])
                for at in range(start, end):
                    writer.add(stamp, mapped, options, envelopes[at])
            start = end
        return writer.take()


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
        self, envelopes: list[bytes], is_own: bool
    ) -> tuple[DeliveryOptions | None, ...]:
        """Skip a message that also matches a filter of QoS 1 or 2, since the queue delivers it."""
        table = self._table
        if not (is_own or self._retained) and table.uniform_options is not None:
            return (table.uniform_options,)
        all_options: list[DeliveryOptions | None] = []
        while (start := len(all_options)) < len(envelopes):
            end = end_of_head(envelopes, start, len(envelopes))
            mapped = self._writer.map_head(envelopes[start])
            self._client.gateway.count_delivery(table.cost_ns)
            options = table.options(mapped.topic, is_own and mapped.header.is_mqtt)
            all_options += [None if options is None or options.qos else options] * (end - start)
            for each in table.matching(mapped.topic) if mapped.header.retain else ():
                if not each.qos and (delivery := self._retained.get(each.filter)) is not None:
                    delivery.hear(mapped.topic)
        return tuple(all_options)

    def send_retained(self, parsed: Filter, stamp: Stamp, envelope: bytes) -> None:
        client, writer = self._client, self._writer
        if client.gateway.access.rights(client.login).may_read(topic_of(envelope).decode()):
            options = options_of(self._table.held[parsed.text])._replace(retain=Retain.ALWAYS)
            if not (mapped := writer.map_head(envelope)).header.is_immediate:
                writer.add(stamp, mapped, options, envelope)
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
        self, envelopes: list[bytes], is_own: bool
    ) -> tuple[DeliveryOptions | None, ...]:
        parsed = self._filter
        if self._client.gateway.queries.queue_settings(self._client.login.tenant, parsed.queue):
            return (None,)  # The group has a queue, and gets its messages from that.
        all_options: list[DeliveryOptions | None] = []
        for is_wanted, start, end in by_topic(envelopes, parsed.matches):
            all_options += [self._options if is_wanted else None] * (end - start)
        return tuple(all_options)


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
        self._outbound.send(Batch(self, runs, epoch, sequence, history.redelivered))

    def ended(self, problem: Problem) -> None:
        self._client.end(problem)

    def options_for(self, batch: Batch, mapped: MappedHead) -> DeliveryOptions | None:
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
        if problem.code in ("queue-not-found", "site-not-listed"):
            command = commands.Unsubscribe(client.attachment.client, [self._filter.text])
            client.gateway.sessions.submit(client.attachment, command)
        client.end(problem)

    def options_for(self, batch: Batch, mapped: MappedHead) -> DeliveryOptions | None:
        is_extra = self._filter.is_loose and not self._filter.matches(mapped.topic)
        return None if is_extra else self._options


class SessionFeed(_QueueFeed):
    is_session = True

    def __init__(self, client: Client, outbound: Outbound, table: FilterTable) -> None:
        queue = filters.session_queue(client.login.client_id)
        super().__init__(client, outbound, queue, _SESSION_CREDIT)
        self._table = table
        self._client_id = client.login.client_id
        self._session: MqttSession | None = None

    def deliver(
        self, runs: list[StampedRun], epoch: int, sequence: int, history: DeliveryHistory
    ) -> None:
        self._session = self._client.gateway.sessions.find(self._client.attachment.client)
        super().deliver(runs, epoch, sequence, history)

    def epoch_changed(self, epoch: int) -> None:
        # The consumer was deactivated. Unfinished QoS 2 exchanges can be resumed only from the log,
        # which a new connection does.
        if not epoch:
            self._client.end(_PURGED if self._client.gateway.has_quorum else CUT_OFF)

    def options_for(self, batch: Batch, mapped: MappedHead) -> DeliveryOptions | None:
        table, session = self._table, self._session
        text = session.recalled.get(batch.sequence) if session is not None else None
        if session is not None and text is not None and text in session.subscriptions:
            return options_of(session.subscriptions[text])._replace(retain=Retain.ALWAYS)
        is_own = mapped.header.is_mqtt and batch.stamp.client_id == self._client_id
        options = table.options(mapped.topic, is_own)
        if options is not None and options.qos:
            return options
        if is_own or table.loose_count:
            return None  # The queue's subscriptions match more messages than the filters do.
        # The message's filter was replaced or removed after it was queued. A delivery that has
        # begun must still be finished.
        return options or (DeliveryOptions(1, Retain.NEVER, b"") if batch.redelivered else None)

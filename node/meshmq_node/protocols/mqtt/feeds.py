"""Where a client's messages come from: direct subscriptions, and queues."""

from meshmq.envelope import Stamp, topic_of
from meshmq.errors import Problem
from meshmq.layout import alike
from meshmq_node.delivery.retained_delivery import Recall
from meshmq_node.delivery.subscribers import Subscriber
from meshmq_node.protocols.mqtt.client import Client
from meshmq_node.protocols.mqtt.delivery_options import Retain, Selection, Terms, terms_of
from meshmq_node.protocols.mqtt.message_mapping import Spelling
from meshmq_node.protocols.mqtt.outbound import Outflow, Run
from meshmq_node.protocols.mqtt.writer import Writer
from meshmq_node.statemachine.effects import Past
from meshmq_node.statemachine.mqtt import commands, filters
from meshmq_node.statemachine.mqtt.filters import Filter
from meshmq_node.statemachine.mqtt.session_lifecycle import CUT_OFF
from meshmq_node.statemachine.queues.ranges import joined

_DIRECT_BYTES_MAX = 8 * 2**20  # Of unwritten output, beyond which direct messages are dropped.
_RECALL_BYTES_MAX = 2**20
_SESSION_CREDIT = 4096
_SHARED_CREDIT_MAX = 256  # What one member holds, no other can work on.

_PURGED = Problem("session-purged", "The session's queue was purged.", "Connect again.")


class _Messages:
    """Those of a run that have the same head and size."""

    def __init__(self, spelled: Spelling, start: int, end: int, body_at: int) -> None:
        self.spelled = spelled
        self.start = start
        self.end = end
        self.body_at = body_at


class _DirectSink:
    """Subscribers whose terms are the same get the very same bytes."""

    def __init__(self, client: Client, writer: Writer) -> None:
        self._client = client
        self._writer = writer

    def offer(self, stamp: Stamp, envelopes: list[bytes]) -> bool:
        writer, client = self._writer, self._client
        if not client.is_connected:  # Its filters are being taken up, or let go, in slices.
            return True
        if writer.unwritten_bytes > _DIRECT_BYTES_MAX or not client.socket.has_memory:
            return False
        shared = client.gateway.encodings(envelopes)
        if (parts := shared.get(key := ("mqtt", client.dialect.version))) is None:
            parts = shared[key] = self._take_apart(envelopes)
        verdicts = self.judge(parts, stamp.client_id == client.login.client_id)
        packet_key = key, client.dialect.packet_bytes_max, verdicts
        if writer.has_aliases or (pieces := shared.get(packet_key)) is None:
            for at, part in enumerate(parts):
                if (terms := verdicts[at if len(verdicts) > 1 else 0]) is not None:
                    writer.add(
                        stamp, part.spelled, terms, envelopes[part.start : part.end], part.body_at
                    )
            pieces = writer.take()
            if not writer.has_aliases:
                shared[packet_key] = pieces
        writer.send(pieces)
        return True

    def judge(self, parts: list[_Messages], is_own: bool) -> tuple[Terms | None, ...]:
        """The terms of each part, or one for all. None if the client is not to get it this way."""
        raise NotImplementedError

    def _take_apart(self, envelopes: list[bytes]) -> list[_Messages]:
        parts, start = [], 0
        while start < len(envelopes):
            head, end = alike(envelopes, start, len(envelopes))
            parts.append(_Messages(self._writer.spell(head), start, end, len(head)))
            start = end
        return parts


class DirectFeed(_DirectSink):
    """All of a client's subscriptions of QoS 0 that are not shared."""

    def __init__(
        self, client: Client, writer: Writer, selection: Selection, recalls: dict[str, Recall]
    ) -> None:
        super().__init__(client, writer)
        self._selection = selection
        self._recalls = recalls
        self._sink = client.gateway.guard(client.login, self)

    @property
    def has_room(self) -> bool:
        return self._writer.unwritten_bytes < _RECALL_BYTES_MAX and self._client.socket.has_memory

    def add(self, parsed: Filter) -> None:
        """Raises Refused."""
        self._client.gateway.add_subscriptions(self._client.login, parsed.patterns, self._sink)

    def remove(self, parsed: Filter) -> None:
        client = self._client
        client.gateway.unsubscribe(Subscriber(client.login.tenant, parsed.patterns, self._sink))

    def judge(self, parts: list[_Messages], is_own: bool) -> tuple[Terms | None, ...]:
        """What a queue gets too is left to that queue."""
        selection = self._selection
        if not (is_own or self._recalls) and (sole := selection.sole_terms()) is not None:
            return (sole,)
        verdicts: list[Terms | None] = []
        for part in parts:
            spelled = part.spelled
            terms = selection.terms(spelled.topic, is_own and spelled.is_mqtt)
            verdicts.append(None if terms is None or terms.qos else terms)
            for each in selection.matching(spelled.topic) if spelled.retain else ():
                if not each.qos and (recall := self._recalls.get(each.filter)) is not None:
                    recall.hear(spelled.topic)
        self._client.gateway.spend(len(parts) * selection.cost_ns)
        return tuple(verdicts)

    def recalled(self, parsed: Filter, stamp: Stamp, envelope: bytes) -> None:
        client, writer = self._client, self._writer
        if client.gateway.access.rights(client.login).may_read(topic_of(envelope).decode()):
            head, _ = alike([envelope], 0, 1)
            terms = terms_of(self._selection.held[parsed.text])._replace(retain=Retain.ALWAYS)
            if not (spelled := writer.spell(head)).is_immediate:
                writer.add(stamp, spelled, terms, [envelope], len(head))
                writer.send(writer.take())


class GroupFeed(_DirectSink):
    """A shared subscription of QoS 0."""

    def __init__(
        self, client: Client, writer: Writer, subscription: commands.Subscription, parsed: Filter
    ) -> None:
        """Raises Refused."""
        super().__init__(client, writer)
        self._filter = parsed
        self._terms = terms_of(subscription)
        self._subscriber = client.gateway.subscribe(
            client.login, parsed.direct_subscriptions, self, lambda: None
        )

    def close(self) -> None:
        self._client.gateway.unsubscribe(self._subscriber)

    def judge(self, parts: list[_Messages], is_own: bool) -> tuple[Terms | None, ...]:
        parsed = self._filter
        if self._client.gateway.queries.queue_settings(self._client.login.tenant, parsed.queue):
            return (None,)  # The group gets it from there.
        return tuple(
            [self._terms if parsed.matches(each.spelled.topic) else None for each in parts]
        )


class _QueueFeed:
    is_session = False

    def __init__(self, client: Client, outflow: Outflow, queue: str, credit: int) -> None:
        self._client = client
        self._outflow = outflow
        owner = commands.BINDING_OWNER
        self.binding = client.gateway.bind(client.login, queue, credit, self, owner=owner)

    @property
    def has_room(self) -> bool:
        return self._outflow.has_room

    def close(self) -> None:
        seen = joined(self._outflow.forget(self))
        self._client.gateway.unbind(self.binding, seen=seen, is_orderly=not self._client.is_lost)

    def started(self) -> None:
        pass

    def activity(self, epoch: int) -> None:
        self._outflow.forget(self)

    def deliver(
        self, stamp: Stamp, envelopes: list[bytes], epoch: int, sequence: int, past: Past
    ) -> None:
        size = sum(map(len, envelopes))
        self._outflow.send(Run(self, stamp, envelopes, epoch, sequence, past.redelivered, size))

    def ended(self, problem: Problem) -> None:
        self._client.end(problem)

    def judge(self, run: Run, spelled: Spelling) -> Terms | None:
        raise NotImplementedError


class SharedFeed(_QueueFeed):
    """A group's queue, or one that `$queue/` names."""

    def __init__(
        self, client: Client, outflow: Outflow, subscription: commands.Subscription, parsed: Filter
    ) -> None:
        super().__init__(client, outflow, parsed.queue, min(outflow.window, _SHARED_CREDIT_MAX))
        self._filter = parsed
        self.change(subscription)

    def change(self, subscription: commands.Subscription) -> None:
        queue_filter = self._filter if self._filter.names_queue else None
        self._terms = terms_of(subscription)._replace(queue_filter=queue_filter)

    def is_keeping_others_waiting(self, *, only_standbys: bool) -> bool:
        """Whether the client holds messages that another consumer would take over."""
        return bool(self.binding.unsettled) and self._client.gateway.queries.has_other_consumers(
            self.binding, only_standbys=only_standbys
        )

    def ended(self, problem: Problem) -> None:
        client = self._client
        if problem.code == "queue-not-found":  # The filter would end every later connection too.
            command = commands.Unsubscribe(client.attachment.client, [self._filter.text])
            client.gateway.sessions.submit(client.attachment, command)
        client.end(problem)

    def judge(self, run: Run, spelled: Spelling) -> Terms | None:
        is_extra = self._filter.is_loose and not self._filter.matches(spelled.topic)
        return None if is_extra else self._terms


class SessionFeed(_QueueFeed):
    is_session = True

    def __init__(self, client: Client, outflow: Outflow, selection: Selection) -> None:
        queue = filters.session_queue(client.login.client_id)
        super().__init__(client, outflow, queue, _SESSION_CREDIT)
        self._selection = selection

    def activity(self, epoch: int) -> None:
        if not epoch:  # Its exchanges can be taken up only from the log, as a new connection does.
            self._client.end(_PURGED if self._client.gateway.has_quorum else CUT_OFF)

    def judge(self, run: Run, spelled: Spelling) -> Terms | None:
        client, selection = self._client, self._selection
        session = client.gateway.sessions.find(client.attachment.client)
        if session and (text := session.recalled.get(run.sequence)) in session.subscriptions:
            return terms_of(session.subscriptions[text or ""])._replace(retain=Retain.ALWAYS)
        is_own = spelled.is_mqtt and run.stamp.client_id == client.login.client_id
        terms = selection.terms(spelled.topic, is_own)
        if terms is not None and terms.qos:
            return terms
        if is_own or selection.loose_count:
            return None  # The queue takes more than its filters do.
        # Its filter has been replaced or removed since. What was begun must still be finished.
        return terms or (Terms(1, Retain.NEVER, b"") if run.redelivered else None)

"""Where a client's messages come from: direct subscriptions, and queues."""

from meshmq.envelope import Stamp, topic_of
from meshmq.errors import Problem
from meshmq.layout import alike
from node.broker.effects import Past
from node.broker.mqtt import commands, filters
from node.broker.mqtt.filters import Filter
from node.broker.mqtt.sessions import CUT_OFF
from node.broker.ranges import joined
from node.protocols.mqtt.client import Client
from node.protocols.mqtt.outflow import Outflow, Run
from node.protocols.mqtt.spelling import Spelling
from node.protocols.mqtt.terms import Retain, Selection, Terms, terms_of
from node.protocols.mqtt.writer import Writer
from node.recalls import Recall

_DIRECT_BYTES_MAX = 8 * 2**20  # Of unwritten output, beyond which direct messages are dropped.
_RECALL_BYTES_MAX = 2**20
_SESSION_CREDIT = 4096
_SHARED_CREDIT_MAX = 256  # What one member holds, no other can work on.

_PURGED = Problem("session-purged", "The session's queue was purged.", "Connect again.")


class DirectFeed:
    """A subscription of QoS 0."""

    __slots__ = ("_client", "_filter", "_selection", "_subscriber", "_terms", "_writer", "recall")

    def __init__(
        self,
        client: Client,
        writer: Writer,
        selection: Selection,
        subscription: commands.Subscription,
        parsed: Filter,
    ) -> None:
        """Raises Refused."""
        self.recall: Recall | None = None
        self._client = client
        self._writer = writer
        self._selection = selection
        self._filter = parsed
        self._terms = terms_of(subscription)
        self._subscriber = client.gateway.subscribe(
            client.login, parsed.direct_subscriptions, self, lambda: None
        )

    @property
    def has_room(self) -> bool:
        return self._writer.unwritten_bytes < _RECALL_BYTES_MAX

    def close(self) -> None:
        self._client.gateway.unsubscribe(self._subscriber)

    def offer(self, stamp: Stamp, envelopes: list[bytes]) -> bool:
        writer, start = self._writer, 0
        if writer.unwritten_bytes > _DIRECT_BYTES_MAX:
            return False
        is_own = stamp.client_id == self._client.login.client_id
        while start < len(envelopes):
            head, end = alike(envelopes, start, len(envelopes))
            spelled, body_at = writer.spell(head), len(head)
            if (terms := self._judge(spelled.topic, is_own and spelled.is_mqtt)) is not None:
                writer.add(stamp, spelled, terms, [each[body_at:] for each in envelopes[start:end]])
            if spelled.retain and self.recall is not None:
                self.recall.hear(spelled.topic)
            start = end
        writer.flush()
        return True

    def recalled(self, stamp: Stamp, envelope: bytes) -> None:
        if not self._client.gateway.access.rights(self._client.login).may_read(
            topic_of(envelope).decode()
        ):
            return
        head, _ = alike([envelope], 0, 1)
        terms = self._terms._replace(retain=Retain.ALWAYS)
        self._writer.add(stamp, self._writer.spell(head), terms, [envelope[len(head) :]])
        self._writer.flush()

    def _judge(self, topic: str, is_own: bool) -> Terms | None:
        """What a queue gets too is left to that queue."""
        parsed = self._filter
        if parsed.group:
            is_queued = self._client.gateway.has_queue(self._client.login, parsed.queue)
            return None if is_queued or not parsed.matches(topic) else self._terms
        if not (is_own or parsed.is_loose) and self._selection.has_only(parsed):
            return self._terms  # Its patterns have matched, and they take no more than it does.
        terms = self._selection.terms(topic, is_own)
        return terms if terms and not terms.qos and terms.filter == parsed.text else None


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
        self._client.gateway.unbind(self.binding, seen=joined(self._outflow.forget(self)))

    def started(self) -> None:
        pass

    def activity(self, epoch: int) -> None:
        self._outflow.forget(self)

    def deliver(
        self, stamp: Stamp, envelopes: list[bytes], epoch: int, sequence: int, past: Past
    ) -> None:
        self._outflow.send(Run(self, stamp, envelopes, epoch, sequence, past.redelivered))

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
        self._terms = terms_of(subscription)._replace(is_binding=self._filter.names_queue)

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
            self._client.end(_PURGED if self._client.gateway.core.has_quorum else CUT_OFF)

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
        return terms or (Terms(1, Retain.NEVER, b"", "") if run.redelivered else None)

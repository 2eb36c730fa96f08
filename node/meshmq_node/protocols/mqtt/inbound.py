"""Takes in the messages that a client publishes, and acknowledges them."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Final

from meshmq.envelope_bytes import pack_head
from meshmq.errors import InvalidInput, Problem, body_too_large
from meshmq.wire import Outcome
from meshmq_node.protocols.mqtt import bridges, encoding, message_mapping
from meshmq_node.protocols.mqtt.client import Client
from meshmq_node.protocols.mqtt.packets import V5, Kind, Publishes, Reason, Violation, forbidden
from meshmq_node.statemachine.access.rights import may_not_publish
from meshmq_node.statemachine.commands import Barrier
from meshmq_node.statemachine.mqtt.commands import Exchanges, Sender

# The Receive Maximum is enforced only for QoS 2 in MQTT 5. Paho ignores it, and a node need not
# refuse a burst of QoS 1, because it stops reading while the log is behind.
RECEIVE_MAXIMUM = 1024
ALIAS_MAXIMUM = 128
_BATCH_MESSAGES: Final = 1024
_ALIASED_BYTES_MAX = 1024  # A longer name is refused anyway.
_ANSWERS: Final = {1: Kind.PUBACK, 2: Kind.PUBREC}


class Inbound:
    __slots__ = (
        "_aliases",
        "_client",
        "_deferred",
        "_envelopes",
        "_ids",
        "_qos",
        "_retain",
        "_room",
        "_unreleased",
    )

    def __init__(self, client: Client, unreleased: Iterable[int]) -> None:
        self._client = client
        self._aliases: dict[int, bytes] = {}
        self._qos, self._retain = 0, False  # The flags of the current batch.
        self._envelopes: list[bytes] = []
        self._ids: list[int] = []
        # The actions behind the last barrier, while no message or other packet has followed it.
        self._deferred: list[Callable[[], None]] | None = None
        # QoS 2 ids that await their PUBREL, and whether each counts against this connection's
        # Receive Maximum.
        self._unreleased = dict.fromkeys(unreleased, False)
        self._room = RECEIVE_MAXIMUM

    def take(self, packet: Publishes) -> None:
        """Gather messages, for `flush` to publish. Raises Violation."""
        client, qos, self._deferred = self._client, packet.qos, None
        if qos != self._qos or packet.retain != self._retain or len(self._ids) >= _BATCH_MESSAGES:
            self.flush()
            self._qos, self._retain = qos, packet.retain
        # Neighbours usually have the same properties, and sometimes the same topic too.
        topic, properties, head = b"", packet.properties[0], b""
        read = message_mapping.read_properties(properties, qos, packet.retain)
        for at in range(len(packet.ids)):
            packet_id, payload = packet.ids[at], packet.payloads[at]
            if packet.properties[at] != properties:
                properties, head = packet.properties[at], b""
                read = message_mapping.read_properties(properties, qos, packet.retain)
            try:
                if not head or packet.topics[at] != topic:
                    topic, head = packet.topics[at], b""
                    head = self._read_head(topic, read)
                problem: Problem | None = None
            except InvalidInput as error:
                problem = error.problem
            if len(payload) > client.gateway.body_bytes_max:
                problem = body_too_large(len(payload), client.gateway.body_bytes_max)
            if problem is not None:
                self._refuse(packet_id, problem)
                if client.holds:
                    return
                continue
            if qos == 2:
                self._take_once(packet_id, head + payload)
            elif not (qos and topic.startswith(b"$SYS/") and self._drop_notice(topic, packet_id)):
                self._envelopes.append(head + payload)
                self._ids.append(packet_id)

    def _read_head(self, name: bytes, read: message_mapping.ReadProperties) -> bytes:
        """Raises Violation, or InvalidInput for what MQTT allows and a node cannot take."""
        if read.alias is not None:
            name = self._follow_alias(read.alias, name)
        elif not name:
            raise forbidden("a PUBLISH with neither a topic nor an alias")
        topic = message_mapping.read_topic(name, self._retain)
        if read.problem is not None:
            raise InvalidInput(read.problem)
        return pack_head(topic, read.header)

    def flush(self) -> None:
        if not self._envelopes:
            return
        client, qos, retain = self._client, self._qos, self._retain
        envelopes, ids, self._envelopes, self._ids = self._envelopes, self._ids, [], []
        self._deferred = None
        if not qos:
            is_logged = client.gateway.publishers.publish_direct(
                client.login, envelopes, retain=retain
            )
            if is_logged and client.gateway.is_full(client.login.client):
                client.socket.pause()
            return
        kept_ids = ids[:] if qos == 2 and client.is_persistent else []
        sender = Sender(client.attachment.client, retain, kept_ids, client.dialect.version != V5)
        client.awaited += len(ids)
        answer = partial(self._answer, _ANSWERS[qos], ids)
        client.gateway.publishers.publish(client.login, envelopes, answer, sender=sender)

    def release(self, ids: list[int]) -> None:
        """Answer PUBREL. PUBCOMP lets the client reuse an id, so the log must first forget it."""
        client, answers = self._client, []
        for packet_id in ids:
            if packet_id in self._unreleased:
                self._room += self._unreleased.pop(packet_id)
                answers.append(encoding.acks(Kind.PUBCOMP, [packet_id]))
            else:
                reason = Reason.PACKET_ID_NOT_FOUND
                answers.append(client.dialect.failure(Kind.PUBCOMP, packet_id, reason, None))
        if client.is_persistent:
            command = Exchanges(client.attachment.client, released=ids)
            client.commit(command, lambda _: client.socket.write(b"".join(answers)))
        else:
            client.socket.write(b"".join(answers))

    def _drop_notice(self, name: bytes, packet_id: int) -> bool:
        """Drop a bridge's forbidden report of its state, and return whether this was one.

        An MQTT 5 client can be refused without being disconnected, so it gets the usual refusal.
        """
        client, topic = self._client, name.decode()
        gateway = client.gateway
        if client.dialect.version == V5:
            return False
        if not bridges.is_forbidden_notification(gateway, client.login, topic):
            return False
        problem = gateway.access.refuse(client.login, may_not_publish(topic))
        gateway.publishers.counts.refused[problem.code] += 1
        self._after_earlier_answers(
            partial(client.socket.write, encoding.acks(Kind.PUBACK, [packet_id]))
        )
        return True

    def _follow_alias(self, alias: int, name: bytes) -> bytes:
        if not 1 <= alias <= ALIAS_MAXIMUM:
            message = f"A topic alias must be from 1 to {ALIAS_MAXIMUM}, not {alias}."
            raise Violation(Reason.ALIAS_INVALID, message)
        if len(name) > _ALIASED_BYTES_MAX:
            raise Violation(Reason.TOPIC_INVALID, f"The topic for alias {alias} is far too long.")
        if name:
            self._aliases[alias] = name
        elif alias not in self._aliases:
            raise forbidden(f"the use of topic alias {alias} before it is set")
        return self._aliases[alias]

    def _take_once(self, packet_id: int, envelope: bytes) -> None:
        if packet_id in self._unreleased:
            self._after_earlier_answers(partial(self._answer_repeat, packet_id))
            return
        self._use_room(1)
        self._unreleased[packet_id] = True
        self._envelopes.append(envelope)
        self._ids.append(packet_id)

    def _use_room(self, count: int) -> None:
        self._room -= count
        if self._room < 0 and self._client.dialect.version == V5:
            message = f"More than {RECEIVE_MAXIMUM:,} messages of QoS 2 were unfinished."
            raise Violation(
                Reason.RECEIVE_MAXIMUM_EXCEEDED, message, "Keep to the CONNACK's limit."
            )

    def _after_earlier_answers(self, act: Callable[[], None]) -> None:
        """Act after all earlier messages have had their answers."""
        self.flush()
        if self._deferred is not None:
            self._deferred.append(act)
            return
        actions = self._deferred = [act]

        def act_on_all(_: object) -> None:
            for each in actions:
                each()

        self._client.commit(Barrier(), act_on_all)

    def _refuse(self, packet_id: int, problem: Problem) -> None:
        client = self._client
        client.gateway.publishers.counts.refused[problem.code] += 1
        if self._qos and client.dialect.version == V5:
            if self._qos == 2:
                self._use_room(1)
            self._after_earlier_answers(
                partial(self._answer_refused, _ANSWERS[self._qos], [packet_id], problem)
            )
            return
        client.hold()
        self.flush()
        if client.awaited:
            self._after_earlier_answers(partial(client.end, problem))
        else:
            client.end(problem)

    def _answer(self, kind: Kind, ids: list[int], outcomes: list[Outcome] | Problem) -> None:
        """Answer as many of `ids` as the outcomes cover, and remove those from the list."""
        client = self._client
        if isinstance(outcomes, Problem):
            client.end(outcomes)
            return
        for outcome in outcomes:
            covered = ids[: outcome.count]
            del ids[: outcome.count]
            client.awaited -= len(covered)
            if outcome.problem is None:
                client.socket.write(encoding.acks(kind, covered))
            # A reason code would say that the message is stored nowhere. MQTT has none that means
            # "unknown", and a connection that closes with no answer tells the client exactly that.
            elif client.dialect.version == V5 and outcome.problem.code != "outcome-unknown":
                for packet_id in covered if kind is Kind.PUBREC else ():
                    self._unreleased.pop(packet_id, None)
                self._answer_refused(kind, covered, outcome.problem)
            else:
                client.end(outcome.problem)
                return

    def _answer_refused(self, kind: Kind, ids: list[int], problem: Problem) -> None:
        reason, dialect = encoding.reason_for(problem), self._client.dialect
        self._room += len(ids) if kind is Kind.PUBREC else 0
        self._client.socket.write(
            b"".join(dialect.failure(kind, packet_id, reason, problem) for packet_id in ids)
        )

    def _answer_repeat(self, packet_id: int) -> None:
        """Acknowledge a resent message, unless the original has been refused or released since."""
        if packet_id in self._unreleased:
            self._client.socket.write(encoding.acks(Kind.PUBREC, [packet_id]))

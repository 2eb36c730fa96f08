"""One broker's side of a comparison: it applies operations, and records what comes of them."""

import time
from dataclasses import dataclass, field

from tests.differential.connection import Connection
from tests.differential.operation import (
    BRIEF_MS,
    CONNECTION_OF,
    DIRECT_REPLY,
    EXCHANGES,
    QUEUES,
    REPLY_ADDRESS,
    SERVER_NAMED,
    SETTLEMENTS,
)
from tests.support.amqp091_wire import Field
from tests.support.waiting import DEADLINE_S

_BARRIER_QUEUE, _BARRIER_CHANNEL, _FIRST_CENSUS_CHANNEL = "diff.barrier", 9, 10
_QUIET_ROUNDS = 2
_WITHOUT_REPLY = "basic.publish", "basic.recoverasync", *SETTLEMENTS
_CLOSING = {"reply_code": 200, "reply_text": "", "class_id": 0, "method_id": 0}


@dataclass(eq=False)
class Held:
    """A message that a channel has yet to settle."""

    tag: int
    step: int
    consumer: str  # Empty after `basic.get`.
    queue: str
    is_redelivered: bool
    expiration: str | None


@dataclass
class Channel:
    consumers: dict = field(default_factory=dict)  # By tag: the operation that made each.
    held: list = field(default_factory=list)
    uncommitted: list | None = None  # In transaction mode: what was settled since the commit.
    published: int | None = None  # In confirm mode: how many were.
    unconfirmed: set = field(default_factory=set)
    last_tag: int = 0
    last_queue: str = ""

    def chosen(self, operation):
        """Return the held messages that a settlement covers, in an order that both sides share.

        Two consumers' deliveries of one step may have their tags in any order, so a settlement of
        many takes all of such a step or none of it.
        """
        held = sorted(self.held, key=lambda each: (each.step, each.consumer, each.tag))
        if (place := operation.get("held")) is None:
            return held if operation.get("multiple") and not operation.get("delivery_tag") else []
        if not held:
            return []
        last = held[place % len(held)]
        if not operation.get("multiple"):
            return [last]
        step = [each for each in held if each.step == last.step]
        if len({each.consumer for each in step}) > 1:
            last = max(step, key=lambda each: each.tag)
        return [each for each in held if each.tag <= last.tag]


class Side:
    """`seen` holds the present step's results by stream. Only within a stream is there an order."""

    def __init__(self, url):
        self._url, self._step, self._events, self._named = url, 0, 0, []
        self._connections = [Connection(url, self._notice) for _ in range(2)]
        self._keeper = Connection(url, self._pass_barrier)
        self._is_at_barrier = self._needs_barrier = False
        self._operation, self._reply_address = None, ""
        self.channels = {number: Channel() for number in CONNECTION_OF}
        self.queues, self.seen = {}, {}  # `queues` has the operation that declared each.

    def clear(self):
        """Remove all that a sequence may have made, and start again on new connections."""
        for connection in self._connections:
            connection.close()
        for queue in QUEUES + self._named:
            self._keeper.call(1, "queue.delete", queue=queue)
        for exchange in EXCHANGES:
            self._keeper.call(1, "exchange.delete", exchange=exchange)
        self._connections = [Connection(self._url, self._notice) for _ in range(2)]
        self.channels = {number: Channel() for number in CONNECTION_OF}
        self.queues, self._named, self._needs_barrier = {}, [], False

    def close(self):
        self.clear()
        self._keeper.call(1, "queue.delete", queue=_BARRIER_QUEUE)
        for connection in (*self._connections, self._keeper):
            connection.close()

    def apply(self, operation):
        self._step, self.seen, self._operation = self._step + 1, {}, operation
        number, name = operation.channel, operation.name
        connection = self._connections[CONNECTION_OF[number]]
        if name == "connection.close":
            self._reconnect(CONNECTION_OF[number])
        elif name != "wait":
            self._call(connection, operation)

    def _call(self, connection, operation):
        number, name = operation.channel, operation.name
        fields = self._prepare(operation)
        connection.send(number, name, **fields)
        if has_no_reply := name in _WITHOUT_REPLY or fields.get("nowait"):
            connection.ping(number)
        reply = connection.reply(number)
        if reply.name in ("channel.close", "connection.close"):
            self._note_closing(number, reply)
        else:
            self._note_success(operation, reply)
            if reply.name == "basic.getok":
                self._note_message("reply", reply)
            elif not has_no_reply:
                self._note("reply", {"method": reply.name, **reply.fields})

    def _prepare(self, operation):
        """Return the fields to send, and note what the broker may act on before it replies."""
        channel, fields = self.channels[operation.channel], dict(operation.fields)
        for each in ("queue", "routing_key"):
            if fields.get(each) == SERVER_NAMED and self._named:
                fields[each] = self._named[-1]
            elif fields.get(each) == REPLY_ADDRESS:
                fields[each] = self._reply_address
        if operation.name in SETTLEMENTS:
            chosen = channel.chosen(operation)
            if fields.pop("held", None) is not None:
                fields["delivery_tag"] = max((each.tag for each in chosen), default=10**6)
            channel.held = [each for each in channel.held if each not in chosen]
            if channel.uncommitted is not None:
                channel.uncommitted += chosen
        elif operation.name.startswith("basic.recover"):
            channel.held = []
        elif operation.name == "basic.publish" and channel.published is not None:
            channel.published += 1
            channel.unconfirmed.add(channel.published)
        elif operation.name == "basic.consume":
            consumer = operation.but(queue=operation.get("queue") or channel.last_queue)
            channel.consumers.setdefault(fields["consumer_tag"], consumer)
        elif operation.name == "channel.close":
            return _CLOSING
        return fields

    def _note_success(self, operation, reply):
        channel = self.channels[operation.channel]
        match operation.name:
            case "queue.declare":
                if not (queue := operation.get("queue")):
                    self._named.append(reply.fields["queue"])
                    queue = SERVER_NAMED
                channel.last_queue = queue
                if not operation.get("passive"):
                    self.queues.setdefault(queue, operation)
                    arguments = operation.get("arguments", {})
                    if arguments.keys() & {"x-dead-letter-exchange", "x-queue-type"}:
                        self._set_up_barrier()
            case "basic.cancel":
                channel.consumers.pop(operation.get("consumer_tag"), None)
            case "confirm.select":
                channel.published = channel.published or 0
            case "tx.select":
                channel.uncommitted = channel.uncommitted or []
            case "tx.commit":
                channel.uncommitted = []
            case "tx.rollback":
                channel.held, channel.uncommitted = channel.held + channel.uncommitted, []
            case "channel.close":
                self.channels[operation.channel] = Channel()

    def _note_closing(self, number, closing):
        # Only the name of the code is compared, since the rest of the text is each broker's own.
        fields = closing.fields | {"reply_text": closing.fields["reply_text"].split(" - ")[0]}
        self._note("reply", {"method": closing.name, **fields})
        self.channels[number] = Channel()
        if closing.name == "connection.close":
            self._reconnect(CONNECTION_OF[number])

    def _reconnect(self, place):
        self._connections[place].close()
        self._connections[place] = Connection(self._url, self._notice)
        self.channels |= {each: Channel() for each, at in CONNECTION_OF.items() if at == place}

    def _notice(self, command):
        number, fields = command.channel, command.fields
        channel = self.channels[number]
        if command.name == "basic.deliver":
            self._note_message(f"consumer {number} {fields['consumer_tag']}", command)
        elif command.name == "basic.cancel":
            channel.consumers.pop(fields["consumer_tag"], None)
            self._note(f"consumer {number} {fields['consumer_tag']}", {"method": command.name})
        elif command.name == "basic.return":
            is_late = channel.published and not channel.unconfirmed
            self._note_message(f"returns {number}{' after the confirm' * bool(is_late)}", command)
        else:
            tag = fields["delivery_tag"]
            earlier = {each for each in channel.unconfirmed if each < tag and fields["multiple"]}
            for each in sorted(earlier | {tag}):
                channel.unconfirmed.discard(each)
                self._note(f"confirm {number} {each}", {"method": command.name})

    def _note_message(self, stream, command):
        channel, fields = self.channels[command.channel], dict(command.fields)
        if (tag := fields.pop("delivery_tag", None)) is not None:
            channel.last_tag += 1
            assert tag == channel.last_tag, f"delivery tag {tag} came, not {channel.last_tag}"
            consumer = fields.get("consumer_tag", "")
            asked = channel.consumers[consumer] if consumer else self._operation
            if not asked.get("no_ack"):
                queue = asked.get("queue") or channel.last_queue
                facts = fields["redelivered"], command.properties.get("expiration")
                channel.held.append(Held(tag, self._step, consumer, queue, *facts))
        message = {**fields, **command.properties, "body": command.body}
        self._note(stream, {"method": command.name, **message})

    def _note(self, stream, event):
        self._events += 1
        self.seen.setdefault(stream, []).append(self._portable(event))

    def _portable(self, value):
        """Replace what a broker may choose for itself: names that it makes up, and the time."""
        match value:
            case dict():
                return {key: self._portable(each) for key, each in value.items()}
            case list():
                return list(map(self._portable, value))
            case Field("T", data) if abs(int.from_bytes(data) - time.time()) < 600:
                return Field("T", b"now")
            case str() if value in self._named:
                return SERVER_NAMED
            case str() if value.startswith(f"{DIRECT_REPLY}."):
                self._reply_address = value
                return REPLY_ADDRESS
        return value

    def come_to_rest(self):
        """Make rounds until several in a row find nothing new, and nothing is still awaited."""
        started, quiet, before = time.monotonic(), 0, None
        while quiet < _QUIET_ROUNDS + self._needs_barrier:
            waited_s = time.monotonic() - started
            assert waited_s < DEADLINE_S, f"the broker does not come to rest: {self.seen}"
            if not (is_done := self._round()):
                time.sleep(waited_s / 2)  # It grows, since each look renews a queue's `x-expires`.
            now = self._events, self.seen["queues"]
            quiet, before = (quiet * (now == before) + 1) * is_done, now

    def _round(self):
        """Ask every queue and every channel for a reply, which follows what it has yet to do."""
        if self._needs_barrier:
            self._is_at_barrier = True
            self._keeper.send(_BARRIER_CHANNEL, "basic.publish", routing_key=_BARRIER_QUEUE)
            self._keeper.flush()
        asked = []
        for number, (queue, declared) in enumerate(self.queues.items(), _FIRST_CENSUS_CHANNEL):
            connection = self._connections[CONNECTION_OF[declared.channel]]
            name = self._named[-1] if queue == SERVER_NAMED else queue
            connection.send(number, "queue.declare", queue=name, passive=True)
            asked.append((queue, connection, number))
        for number, place in CONNECTION_OF.items():
            self._connections[place].ping(number)
        for connection in self._connections:
            connection.flush()
        is_done = self._take_census(asked)
        for number, place in CONNECTION_OF.items():
            reply = self._connections[place].reply(number)
            assert reply.name == "exchange.declareok", f"{reply} came unasked"
        while self._is_at_barrier:
            self._keeper.receive()
        return is_done and not any(each.unconfirmed for each in self.channels.values())

    def _take_census(self, asked):
        counts, is_done = {}, True
        for queue, connection, number in asked:
            fields = connection.reply(number).fields
            if fields.get("reply_code") == 404:
                del self.queues[queue]
            elif "reply_code" in fields:  # It is still locked by a connection that has ended.
                is_done = False
            else:
                counts[queue] = {each: fields[f"{each}_count"] for each in ("message", "consumer")}
                ttl_ms = self.queues[queue].get("arguments", {}).get("x-message-ttl")
                is_done &= not (ttl_ms == BRIEF_MS and fields["message_count"])
        self.seen["queues"] = counts
        if (awaited := self._operation).name == "wait":
            is_done &= counts.get(awaited.get("queue"), {}).get("message") == awaited.get(
                "messages"
            )
        return is_done

    def _set_up_barrier(self):
        """Dead letters and quorum queues wait for a log, which a confirmed message goes through."""
        if not self._needs_barrier:
            self._needs_barrier = True
            arguments = {"x-queue-type": "quorum", "x-max-length": 1}
            fields = {"queue": _BARRIER_QUEUE, "durable": True, "arguments": arguments}
            self._keeper.call(_BARRIER_CHANNEL, "queue.declare", **fields)
            self._keeper.call(_BARRIER_CHANNEL, "confirm.select")

    def _pass_barrier(self, confirm):
        self._is_at_barrier = False

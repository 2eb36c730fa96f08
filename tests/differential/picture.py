"""What exists at RabbitMQ, as its replies tell, and which steps a race would decide.

AMQP leaves two things open: which of two consumers with room gets a message, and the order of
messages that reach a queue from two senders at once. After either, the brokers may rightly differ
in everything. The picture does not route: it only needs to know where a message might go.
"""

from collections import defaultdict

from tests.differential.operation import BRIEF_MS, CONNECTION_OF, SERVER_NAMED, SETTLEMENTS

BUILT_IN = {f"amq.{each}": each for each in ("direct", "fanout", "topic", "headers")}
_CLIENT = "client"


class Picture:
    def __init__(self, side):
        self.side, self.counts = side, {}
        self.exchanges = {}  # The operation that declared each.
        self.bindings = []  # The operations that made them. Some may have gone since.
        self._prefetch, self._consumer_prefetch = defaultdict(int), {}
        self._transactions, self._has_expiring = defaultdict(list), False
        self._channels = dict(side.channels)

    def type_of(self, exchange):
        declared = self.exchanges.get(exchange)
        return declared.get("type") if declared else BUILT_IN.get(exchange)

    def arguments(self, queue):
        declared = self.side.queues.get(queue)
        return declared.get("arguments", {}) if declared else {}

    def is_quorum(self, queue):
        return self.arguments(queue).get("x-queue-type") == "quorum"

    def ready(self, queue):
        return self.counts.get(queue, {}).get("message", 0)

    def queue_of(self, operation):
        return operation.get("queue") or self.side.channels[operation.channel].last_queue

    def uncommitted(self, number):
        return [each for each, _ in self._transactions[number]]

    def before(self, operation):
        channel = self.side.channels[operation.channel]
        if channel.uncommitted is not None and operation.name in ("basic.publish", *SETTLEMENTS):
            self._transactions[operation.channel].append((operation, channel.chosen(operation)))

    def after(self, operation):
        number, seen = operation.channel, self.side.seen
        self.counts = seen["queues"]
        for each, channel in self.side.channels.items():
            if channel is not self._channels[each]:
                self._channels[each], self._prefetch[each] = channel, 0
                self._transactions[each] = []
        if closing_of(seen):
            return
        match operation.name:
            case "exchange.declare" if not operation.get("passive"):
                self.exchanges[operation.get("exchange")] = operation
            case "exchange.delete":
                self.exchanges.pop(operation.get("exchange"), None)
            case "queue.bind":
                queue = self.queue_of(operation)
                key = operation.get("routing_key") or ("" if operation.get("queue") else queue)
                self.bindings.append(operation.but(queue=queue, routing_key=key))
            case "exchange.bind":
                self.bindings.append(operation)
            case "basic.qos":
                self._prefetch[number] = operation.get("prefetch_count")
            case "basic.consume":
                prefetch = 0 if operation.get("no_ack") else self._prefetch[number]
                self._consumer_prefetch[number, operation.get("consumer_tag")] = prefetch
            case "basic.publish":
                self._has_expiring |= is_expiring(operation)
            case "tx.commit" | "tx.rollback":
                self._transactions[number] = []

    def reach(self, exchange, key):
        """Return the queues that a message might reach. A `key` of None is any key."""
        if not exchange:
            return {each for each in self.side.queues if key in (each, None)}
        queues, passed = set(), [exchange]
        for source in passed:
            declared = self.exchanges.get(source)
            onward = [declared.get("arguments", {}).get("alternate-exchange")] if declared else []
            is_keyed = key is not None and self.type_of(source) == "direct"
            for binding in self.bindings:
                if source != binding.get("exchange", binding.get("source")):
                    continue
                if not is_keyed or binding.get("routing_key") == key:
                    queues.add(binding.get("queue"))
                    onward.append(binding.get("destination"))
            passed += {each for each in onward if each and each not in passed}
        return queues & self.side.queues.keys()

    def is_determined(self, operation):
        """Whether the operation, if it succeeds, can have only one result."""
        number, name = operation.channel, operation.name
        channel = self.side.channels[number]
        if name in ("channel.close", "connection.close"):
            return self.is_closing_determined(number, name)
        if name in ("basic.consume", "basic.get"):
            return self.arguments(self.queue_of(operation)).get("x-message-ttl") != BRIEF_MS
        if name == "queue.declare" and not operation.get("queue"):
            return SERVER_NAMED not in self.side.queues
        if name.startswith("basic.recover"):
            return _Flow(self).returns(channel.held).is_determined()
        if name == "tx.commit":
            steps = self._transactions[number]
        elif name in ("basic.publish", *SETTLEMENTS) and channel.uncommitted is None:
            steps = [(operation, channel.chosen(operation))]
        else:
            return True
        flow = _Flow(self)
        for each, chosen in steps:
            flow.add(each, chosen)
        return flow.is_determined()

    def is_closing_determined(self, number, name):
        """A connection's channels end one by one, so one may get what another gives back."""
        fellows = [each for each, at in CONNECTION_OF.items() if at == CONNECTION_OF[number]]
        numbers = fellows if name == "connection.close" else [number]
        channels = [self.side.channels[each] for each in numbers]
        busy = [each for each in channels if each.held or each.uncommitted or each.consumers]
        held = [each for channel in busy for each in channel.held + (channel.uncommitted or [])]
        return len(busy) < 2 and _Flow(self).returns(held).is_determined()

    def takers(self, queue, freed):
        """Count the consumers that could be given one of this queue's messages."""
        if self.arguments(queue).get("x-single-active-consumer"):
            return 1
        count = 0
        for number, channel in self.side.channels.items():
            for tag, consumer in channel.consumers.items():
                held = sum(each.consumer == tag and each not in freed for each in channel.held)
                has_room = not 0 < self._consumer_prefetch[number, tag] <= held
                count += consumer.get("queue") == queue and has_room
        return count

    def may_discard(self, queue):
        limits = {"x-message-ttl", "x-max-length", "x-max-length-bytes"}
        return self._has_expiring or self.is_quorum(queue) or limits & self.arguments(queue).keys()


def is_expiring(operation):
    return operation.get("properties", {}).get("expiration") == "0"


def closing_of(seen):
    """Return "channel.close" or "connection.close" if the broker answered the step so."""
    methods = (each["method"] for each in seen.get("reply", []))
    return next((each for each in methods if each.endswith(".close")), None)


class _Flow:
    """Follows all that one step might set moving, to find who might send to each queue."""

    def __init__(self, picture):
        self._picture, self._senders = picture, defaultdict(set)
        self._starts, self._freed, self._messages, self._is_expiring = [], [], 0, False

    def returns(self, held):
        self._freed += held
        self._messages += len(held)
        self._starts += [(_CLIENT, each.queue) for each in held]
        return self

    def add(self, operation, chosen):
        picture = self._picture
        if operation.name == "basic.publish":
            self._messages += 1
            self._is_expiring |= is_expiring(operation)
            queues = picture.reach(operation.get("exchange"), operation.get("routing_key"))
            self._starts += [(_CLIENT, each) for each in queues]
        elif operation.get("requeue"):
            self.returns(chosen)
        else:
            self._freed += chosen
            self._messages += len(chosen)
            if operation.name != "basic.ack":
                for queue in {each.queue for each in chosen}:
                    self._starts += [(queue, each) for each in self._dead_letter_targets(queue)]

    def is_determined(self):
        for sender, queue in self._starts:
            self._arrive([sender], queue)
        picture = self._picture
        moving = {each.queue for each in self._freed if picture.ready(each.queue)}
        if any(picture.takers(each, self._freed) > 1 for each in moving | self._senders.keys()):
            return False
        return all(len(each) == 1 for each in self._senders.values())

    def _arrive(self, path, queue):
        # A lone message that comes round again comes after its own first arrival.
        if queue not in path or self._messages > 1 or not self._senders[queue]:
            self._senders[queue].add(path[-1])
        if path.count(queue) < 2 and (self._is_expiring or self._picture.may_discard(queue)):
            for target in self._dead_letter_targets(queue):
                self._arrive([*path, queue], target)

    def _dead_letter_targets(self, queue):
        arguments = self._picture.arguments(queue)
        if (exchange := arguments.get("x-dead-letter-exchange")) is None:
            return set()
        return self._picture.reach(exchange, arguments.get("x-dead-letter-routing-key"))

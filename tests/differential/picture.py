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
        self._channels, self._held_before = dict(side.channels), []
        self.with_returns = set()  # The queues in which requeued messages may be waiting.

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

    @property
    def has_uncommitted_messages(self):
        steps = (each for some in self._transactions.values() for each, _ in some)
        return any(each.name == "basic.publish" for each in steps)

    def before(self, operation):
        channel = self.side.channels[operation.channel]
        self._held_before = [
            each for channel in self.side.channels.values() for each in channel.held
        ]
        if channel.uncommitted is not None and operation.name in ("basic.publish", *SETTLEMENTS):
            self._transactions[operation.channel].append((operation, channel.chosen(operation)))

    def after(self, operation):
        number, seen = operation.channel, self.side.seen
        self.counts = seen["queues"]
        held = [each for channel in self.side.channels.values() for each in channel.held]
        if operation.name != "basic.ack" and operation.get("requeue", True):
            self.with_returns |= {each.queue for each in self._held_before if each not in held}
        self.with_returns = set(filter(self.ready, self.with_returns))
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
        name = operation.name
        if name == "connection.close" and len(self.ended_by(operation)) > 1:
            return False  # Channels end one by one, so one may get what another gives back.
        if name in ("basic.consume", "basic.get"):
            return self.arguments(self.queue_of(operation)).get("x-message-ttl") != BRIEF_MS
        if name == "queue.declare" and not operation.get("queue"):
            return SERVER_NAMED not in self.side.queues
        return self.flow(operation).is_determined()

    def flow(self, operation):
        number, name = operation.channel, operation.name
        channel, flow = self.side.channels[number], Flow(self)
        if name.endswith(".close"):
            for each in self.ended_by(operation):
                flow.give_back(each.held + (each.uncommitted or []))
        elif name.startswith("basic.recover"):
            flow.give_back(channel.held)
        elif name == "tx.commit":
            for each, chosen in self._transactions[number]:
                flow.add(each, chosen)
        elif name in ("basic.publish", *SETTLEMENTS) and channel.uncommitted is None:
            flow.add(operation, channel.chosen(operation))
        return flow.follow()

    def ended_by(self, closing):
        """Return the channels that a close ends, of those that have anything to lose."""
        place = CONNECTION_OF[closing.channel]
        fellows = [each for each, at in CONNECTION_OF.items() if at == place]
        numbers = fellows if closing.name == "connection.close" else [closing.channel]
        channels = [self.side.channels[each] for each in numbers]
        return [each for each in channels if each.held or each.uncommitted or each.consumers]

    def has_rivals(self, queue, freed):
        """Whether two of the queue's consumers have room, and the same priority."""
        if self.arguments(queue).get("x-single-active-consumer"):
            return False
        priorities = []
        for number, channel in self.side.channels.items():
            for tag, consumer in channel.consumers.items():
                held = sum(each.consumer == tag and each not in freed for each in channel.held)
                has_room = not 0 < self._consumer_prefetch[number, tag] <= held
                if consumer.get("queue") == queue and has_room:
                    priorities.append(consumer.get("arguments", {}).get("x-priority", 0))
        return len(set(priorities)) < len(priorities)

    def may_discard(self, queue):
        limits = {"x-message-ttl", "x-max-length", "x-max-length-bytes"}
        return self._has_expiring or self.is_quorum(queue) or limits & self.arguments(queue).keys()


def is_expiring(operation):
    return operation.get("properties", {}).get("expiration") == "0"


def closing_of(seen):
    """Return "channel.close" or "connection.close" if the broker answered the step so."""
    methods = (each["method"] for each in seen.get("reply", []))
    return next((each for each in methods if each.endswith(".close")), None)


class Flow:
    """All that one step might set moving."""

    def __init__(self, picture):
        self.senders = defaultdict(set)  # For each queue: the queues, or the client.
        self.published = []  # For each message: the operation, and the queues that it might reach.
        self.returned, self.rejected, self.freed = [], [], []  # Held messages.
        self._picture, self._starts = picture, []

    def give_back(self, held):
        self.freed += held
        self.returned += held
        self._starts += [(_CLIENT, each.queue) for each in held]

    def add(self, operation, chosen):
        if operation.name == "basic.publish":
            queues = self._picture.reach(operation.get("exchange"), operation.get("routing_key"))
            self.published.append((operation, queues))
            self._starts += [(_CLIENT, each) for each in queues]
        elif operation.get("requeue"):
            self.give_back(chosen)
        else:
            self.freed += chosen
            if operation.name != "basic.ack":
                self.rejected += chosen
                for queue in {each.queue for each in chosen}:
                    self._starts += [(queue, each) for each in self.dead_letter_targets(queue)]

    def follow(self):
        for sender, queue in self._starts:
            self._arrive([sender], queue)
        return self

    def is_determined(self):
        picture = self._picture
        moving = {each.queue for each in self.freed if picture.ready(each.queue)}
        if any(picture.has_rivals(each, self.freed) for each in moving | self.senders.keys()):
            return False
        return all(len(each) == 1 for each in self.senders.values())

    def _arrive(self, path, queue):
        # A lone message that comes round again comes after its own first arrival.
        is_alone = len(self.published) + len(self.freed) == 1
        if not (is_alone and queue in path and self.senders[queue]):
            self.senders[queue].add(path[-1])
        expires = any(is_expiring(each) for each, _ in self.published)
        if path.count(queue) < 2 and (expires or self._picture.may_discard(queue)):
            for target in self.dead_letter_targets(queue):
                self._arrive([*path, queue], target)

    def dead_letter_targets(self, queue):
        arguments = self._picture.arguments(queue)
        if (exchange := arguments.get("x-dead-letter-exchange")) is None:
            return set()
        return self._picture.reach(exchange, arguments.get("x-dead-letter-routing-key"))

"""The model's queues: what each holds, who has it, and when it must end."""

from dataclasses import dataclass, field
from math import inf

from meshmq.errors import Problem
from meshmq.wire import MessageDisposition
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.declared import commands as declared
from meshmq_node.statemachine.queues.declaration import ClientDeclaration
from tests.simulator.exchanges.letters import TENANT, Letter

GRACE_MS = 60_000
_LIMITS = {"maxlen": "x-max-length", "delivery_limit": "x-delivery-limit"}
_NOT_DECLARED = ClientDeclaration(True, False, False, False, {})


@dataclass(eq=False)
class Copy:
    """One message in one queue."""

    letter: Letter
    queue: "ModelQueue"
    since_ms: int
    verdicts: set = field(default_factory=set)  # Of the settlements that the log has.
    purged_ms: int | None = None
    is_delivered: bool = False
    is_delivered_unmarked: bool = False
    has_died: bool = False

    def has_cause(self, reason, now_ms):
        arguments = self.queue.declaration.arguments
        if reason == "expired":
            ttls = [self.letter.ttl_ms, arguments.get("x-message-ttl")]
            return any(each is not None and self.since_ms + each <= now_ms for each in ttls)
        if reason == "rejected":
            return MessageDisposition.REJECT in self.verdicts
        return _LIMITS.get(reason) in arguments

    def may_leave(self, now_ms):
        if self.has_died or self.purged_ms == now_ms or MessageDisposition.ACK in self.verdicts:
            return True
        if self.queue.dead_letter_address is not None:
            return False
        reasons = ["maxlen"] if self.queue.is_lasting else ["maxlen", "expired", "rejected"]
        return any(self.has_cause(each, now_ms) for each in reasons)


@dataclass(eq=False)
class ModelQueue:
    """One lifetime of a queue."""

    name: str
    declaration: ClientDeclaration = _NOT_DECLARED
    subscriptions: tuple = ()
    is_paused: bool = False
    copies: list = field(default_factory=list)  # By sequence.
    held: set = field(default_factory=set)
    consumers: set = field(default_factory=set)  # Without those that get, or were cancelled.
    connection: bytes | None = None  # Of an exclusive queue's owner.
    node: str | None = None  # Of that connection, until either is gone.
    unowned_ends_ms: float = inf
    unconsumed_ends_ms: float = inf
    has_had_cancel: bool = False

    @property
    def ends_ms(self):
        return min(self.unowned_ends_ms, self.unconsumed_ends_ms)

    @property
    def is_lasting(self):
        asked = self.declaration
        return asked.is_durable and not (asked.is_exclusive or asked.is_auto_delete)

    @property
    def dead_letter_address(self):
        arguments = self.declaration.arguments
        if (exchange := arguments.get("x-dead-letter-exchange")) is None:
            return None
        return exchange, arguments.get("x-dead-letter-routing-key")

    def add(self, letter, since_ms):
        self.held.add(len(self.copies))
        self.copies.append(Copy(letter, self, since_ms))
        return self.copies[-1]

    def is_locked_against(self, connection):
        return self.connection not in (None, connection)


class Queues:
    """Follows the commands that concern queues. `run` returns the refusal that one deserves."""

    def __init__(self, routing, counts):
        self.by_name = {}
        self.every = []  # Those that have ended too.
        self.now_ms = 0
        self._routing, self._counts = routing, counts
        self._consumed = {}  # By a consumer's node and number.

    def add(self, queue):
        self.by_name[queue.name] = queue
        self.every.append(queue)
        return queue

    def run(self, node, command, result):
        match command:
            case declared.OnQueue(tenant=tenant) if tenant == TENANT:
                return self._on_queue(node, command, result)
            case commands.Bind(tenant=tenant) if tenant == TENANT:
                return self._bind(node, command)
            case commands.PutQueue(tenant=tenant, changes=changes) if tenant == TENANT:
                is_paused = changes.publishing_paused is True
                self.add(ModelQueue(command.name, _NOT_DECLARED, changes.subscriptions, is_paused))
            case commands.DeleteQueue(tenant=tenant) if tenant == TENANT:
                self._end(self.by_name[command.name])
            case commands.Settle() if result is None:
                self._settle(node, command)
            case commands.Unbind():
                self._leave((node, command.consumer), GRACE_MS * command.is_interrupted)
                self._consumed.pop((node, command.consumer), None)
            case declared.Cancel() if queue := self._consumed.get((node, command.consumer)):
                queue.has_had_cancel = True
                self._leave((node, command.consumer), 0)
            case declared.ReleaseQueues():
                for queue in self._owned_by(command.connection):
                    queue.node, queue.unowned_ends_ms = None, self.now_ms
                    self._counts["exclusive queues that went with their connection"] += 1
            case declared.KeepQueues():
                for queue in self._owned_by(command.connection):
                    self._counts["exclusive queues claimed again"] += queue.node is None
                    queue.node, queue.unowned_ends_ms = node, inf
        return code_of(result)

    def _owned_by(self, connection):
        return [each for each in self.by_name.values() if each.connection == connection]

    def _on_queue(self, node, command, result):
        queue = self._unless_over(command.queue)
        if isinstance(command, declared.DeclareQueue):
            return self._declare(node, queue, command)
        if queue is None:
            return None if isinstance(command, declared.DeleteDeclared) else "queue-not-found"
        if queue.is_locked_against(command.connection):
            return "queue-locked"
        match command:
            case declared.DeleteDeclared() if command.if_unused and queue.consumers:
                return "queue-in-use"
            case declared.DeleteDeclared():
                self._end(queue)
            case declared.PurgeWaiting():
                for sequence in queue.held:
                    queue.copies[sequence].purged_ms = self.now_ms
            case declared.Get():
                self._consumed[node, command.consumer] = queue
        return None

    def _declare(self, node, queue, command):
        asked = command.declaration
        if queue is None:
            queue = self.add(ModelQueue(command.queue, asked))
        elif queue.is_locked_against(command.connection) and queue.node is not None:
            return "queue-locked"
        elif asked != queue.declaration:
            return "declared-otherwise"
        elif queue.is_locked_against(command.connection):
            self._counts["exclusive queues taken over"] += 1
        queue.unconsumed_ends_ms = inf
        if asked.is_exclusive:
            queue.connection, queue.node, queue.unowned_ends_ms = command.connection, node, inf
        return None

    def _bind(self, node, command):
        if (queue := self._unless_over(command.queue)) is None:
            return "queue-not-found"
        if queue.is_locked_against(command.owner):
            return "queue-locked"
        self._consumed[node, command.consumer] = queue
        queue.consumers.add((node, command.consumer))
        queue.unconsumed_ends_ms = inf
        return None

    def _settle(self, node, command):
        if (queue := self._consumed.get((node, command.consumer))) is not None:
            for start, end in command.ranges:
                for copy in queue.copies[start:end]:
                    copy.verdicts.add(command.verdict)

    def _leave(self, consumer, grace_ms):
        if (queue := self._consumed.get(consumer)) is not None and consumer in queue.consumers:
            queue.consumers.remove(consumer)
            if queue.declaration.is_auto_delete and not queue.consumers:
                queue.unconsumed_ends_ms = self.now_ms + grace_ms

    def lose(self, node):
        for queue in self.by_name.values():
            if queue.node == node:
                queue.node, queue.unowned_ends_ms = None, self.now_ms + GRACE_MS
        for consumer in [each for each in self._consumed if each[0] == node]:
            self._leave(consumer, GRACE_MS)
            del self._consumed[consumer]

    def end_those_due(self):
        for name in list(self.by_name):
            self._unless_over(name)

    def _unless_over(self, name):
        queue = self.by_name.get(name)
        if queue and queue.ends_ms <= self.now_ms:
            self._counts["auto-delete queues that ended"] += queue.unconsumed_ends_ms <= self.now_ms
            self._end(queue)
        return self.by_name.get(name)

    def _end(self, queue):
        del self.by_name[queue.name]
        self._routing.unbind_all(queue.name, to_exchange=False)


def code_of(result):
    return result.code if isinstance(result, Problem) else None

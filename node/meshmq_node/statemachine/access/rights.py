"""What one user may do with topics, queues and exchanges."""

from collections.abc import Callable, Sequence
from typing import Final

from meshmq import envelope, topics
from meshmq.envelope_bytes import header_bytes_of, topic_of
from meshmq.errors import Problem, quoted
from meshmq.topics import EXCHANGE_PREFIX, INBOX_PREFIX, QUEUE_PREFIX, TEMPORARY_PREFIX
from meshmq_node.base.exchange_topics import (
    TOPIC_EXCHANGE,
    address_of,
    exchange_of_level,
    exchange_root,
)
from meshmq_node.statemachine.access.patterns import Patterns
from meshmq_node.statemachine.access.restrictions import NONE, RECEIVE, Restrictions
from meshmq_node.statemachine.access.users import Role
from meshmq_node.statemachine.queues.kinds import QueueKind

TEMPORARY_TOPIC_PREFIX = "#P2P/TTMP/"
RESPONSE_PREFIX = "$reply/"

# For each kind of reply address: how many levels come before its owner's hash.
_OWNER_LEVELS = {
    INBOX_PREFIX: 4,
    TEMPORARY_TOPIC_PREFIX: 2,
    TEMPORARY_PREFIX: 2,
    RESPONSE_PREFIX: 1,
}
_REPLY_PREFIXES: Final = (*_OWNER_LEVELS, QUEUE_PREFIX + TEMPORARY_PREFIX)
_REMEMBERED_BYTES_MAX = 128
_NO_NAMES: Final = Patterns((), "")  # Shared, since a node keeps the rights of many users.


class Rights:
    def __init__(
        self,
        user: str = "",
        user_hash: str = "",
        publish: tuple[str, ...] = (),
        subscribe: tuple[str, ...] = (),
        queues: tuple[str, ...] = (),
        role: Role = "none",
        is_invited: Callable[[str], bool] = lambda queue: False,
        restrictions: Restrictions = NONE,
        *,
        exchanges: tuple[str, ...] = (),
        declare: tuple[str, ...] = (),
    ) -> None:
        """`user_hash` identifies the user's own reply addresses. If empty, the user has none."""
        self.is_unlimited = False
        self.role = role
        self.restrictions = restrictions
        self._user_hash = user_hash
        self._harmless_header = b""  # The last header that was found to have no reply address.
        self._is_invited = is_invited
        self._publish = Patterns(publish, user)
        self._subscribe = Patterns(subscribe, user)
        self._queues = Patterns(queues, user, private="#")
        self._exchanges = Patterns(exchanges, user, private="#") if exchanges else _NO_NAMES
        self._declare = Patterns(declare, user, private="#") if declare else _NO_NAMES
        self._can_be_asked = any(not each.startswith("!") for each in (*subscribe, *queues))

    def may_publish(self, topic: str) -> bool:
        if self._can_be_asked and topic.startswith(_REPLY_PREFIXES):
            # A reply address cannot be guessed, so the user must have been given it.
            return not self._publish.forbids(topic)
        if topic.startswith(QUEUE_PREFIX) and self.lists(topic.removeprefix(QUEUE_PREFIX)):
            return not self._publish.forbids(topic)
        if topic.startswith(EXCHANGE_PREFIX):
            return self._allows_at_exchange(self._publish, topic)
        return self._publish.allows(topic)

    def refuse_message(self, packed: bytes) -> Problem | None:
        """Check a message's topic, and its reply address too.

        A responder publishes with its own rights, so a requester must not be able to direct the
        reply to a topic that the requester has no right to.
        """
        if not self.may_publish(topic := topic_of(packed).decode()):
            return may_not_publish(topic)
        if (header := header_bytes_of(packed)) == self._harmless_header:
            return None
        address = envelope.header_of(packed).reply_to
        if not address and len(header) <= _REMEMBERED_BYTES_MAX:
            self._harmless_header = header
        if not address or address.startswith(_REPLY_PREFIXES):
            return None
        if self.may_read(address) or self.may_publish(address):
            return None
        return denied(f"ask for replies at {quoted(address)}", "subscribe")

    def may_read(self, topic: str) -> bool:
        if topic.startswith(_REPLY_PREFIXES):
            return self._is_own(topic)
        if topic.startswith(QUEUE_PREFIX):
            return self.may_use(topic.removeprefix(QUEUE_PREFIX))
        if topic.startswith(EXCHANGE_PREFIX):
            return self._allows_at_exchange(self._subscribe, topic)
        return self._subscribe.allows(topic)

    def _allows_at_exchange(self, patterns: Patterns, topic: str) -> bool:
        """Only `exchanges` grants an exchange's topics, but `patterns` may make exceptions."""
        level, slash, path = topic.removeprefix(EXCHANGE_PREFIX).partition("/")
        name = exchange_of_level(level)
        if not self.may_use_exchange(name) or (
            name == TOPIC_EXCHANGE and not patterns.allows(path)
        ):
            return False
        # A name can be percent-encoded in many ways, and an exception must hold for them all.
        return not patterns.forbids(exchange_root(name) + slash + path if "%" in level else topic)

    def may_subscribe(self, subscription: str, *, is_shared: bool = False) -> bool:
        """Return whether the user may subscribe. Topics under an exception are withheld later.

        On a shared subscription that would keep those messages from other users too, so a shared
        one that overlaps an exception is refused.
        """
        pattern = topics.pattern_of(subscription)
        if pattern.startswith(_REPLY_PREFIXES):
            return self._is_own(pattern)
        is_shared = is_shared or bool(topics.share_of(subscription))
        if is_shared and self._subscribe.has_exception_in(pattern):
            return False
        if pattern.startswith(EXCHANGE_PREFIX) and self.may_use_exchange(_exchange_in(pattern)):
            return True
        return self._subscribe.covers(pattern)

    def may_read_all(self, pattern: str) -> bool:
        """Return whether the user may read every topic of a pattern, with no exception."""
        if self._subscribe.has_exception_in(pattern):
            return False
        if pattern.startswith(EXCHANGE_PREFIX):
            return self._has_whole_exchange(pattern)
        # Rights to reply addresses and queues go by their owners, and no pattern proves those.
        return not pattern.startswith(("#P2P", RESPONSE_PREFIX)) and self._subscribe.covers(pattern)

    def may_publish_all(self, pattern: str) -> bool:
        """Return whether the user may publish on every topic of a pattern, with no exception."""
        if self._publish.has_exception_in(pattern):
            return False
        if pattern.startswith(EXCHANGE_PREFIX):
            return self._has_whole_exchange(pattern)
        if pattern.startswith(QUEUE_PREFIX):
            names = pattern.removeprefix(QUEUE_PREFIX)
            if self._queues.covers(names) and not self._queues.has_exception_in(names):
                return True
        return self._publish.covers(pattern)

    def _has_whole_exchange(self, pattern: str) -> bool:
        name = _exchange_in(pattern)
        return name != TOPIC_EXCHANGE and self.may_use_exchange(name)

    def refuse_subscriptions(
        self, subscriptions: Sequence[str], *, is_shared: bool = False
    ) -> Problem | None:
        """MQTT's `a/#` is `a` and `a/>`, and a right to the second is enough for the pair."""
        if self.is_unlimited:
            return None
        given = set(subscriptions)
        for each in subscriptions:
            if problem := self.restrictions.refuse_share(each):
                return problem
            is_parent = f"{each}/>" in given and not each.endswith(">")
            if not is_parent and not self.may_subscribe(each, is_shared=is_shared):
                return denied(f"subscribe to {quoted(each)}", "subscribe")
        return None

    def may_use(self, queue: str) -> bool:
        """A queue's own settings may invite the user to read it, but never to publish to it."""
        if self.restrictions.refuse(RECEIVE):
            return False
        return self.lists(queue) or (self._is_invited(queue) and not self._bars(queue))

    def may_use_exchange(self, name: str) -> bool:
        """The default exchange and amq.topic go by the rights to queues and topics instead."""
        return bool(name) and self._exchanges.allows(name)

    def may_declare(self, name: str) -> bool:
        """An administrator could make or delete the same queue or exchange through the API."""
        return self.role == "admin" or self._declare.allows(name)

    def lists(self, queue: str) -> bool:
        names = {queue, QueueKind.TOPIC_ENDPOINT.short_name(queue)}
        return any(map(self._queues.allows, names)) and not self._bars(queue)

    def _bars(self, queue: str) -> bool:
        return any(map(self._queues.forbids, {queue, QueueKind.TOPIC_ENDPOINT.short_name(queue)}))

    def _is_own(self, address: str) -> bool:
        for prefix, depth in _OWNER_LEVELS.items():
            if address.startswith(prefix):
                return bool(self._user_hash) and address.split("/")[depth : depth + 1] == [
                    self._user_hash
                ]
        return False


def _exchange_in(pattern: str) -> str:
    """Return the one exchange that a pattern of exchanges' topics is about, or "" if several."""
    level = pattern.removeprefix(EXCHANGE_PREFIX).partition("/")[0]
    return "" if level == ">" or level.endswith("*") else exchange_of_level(level)


class _Unlimited(Rights):
    def __init__(self) -> None:
        super().__init__(role="admin")
        self.is_unlimited = True

    def may_publish(self, topic: str) -> bool:
        return True

    def refuse_message(self, packed: bytes) -> Problem | None:
        return None

    def may_read(self, topic: str) -> bool:
        return True

    def may_subscribe(self, subscription: str, *, is_shared: bool = False) -> bool:
        return True

    def may_read_all(self, pattern: str) -> bool:
        return True

    def may_publish_all(self, pattern: str) -> bool:
        return True

    def may_use(self, queue: str) -> bool:
        return True

    def may_use_exchange(self, name: str) -> bool:
        return True


EVERYTHING: Rights = _Unlimited()
NOTHING = Rights()


def denied(action: str, setting: str) -> Problem:
    return Problem(
        "not-authorized",
        f"This user may not {action}. Nothing was stored or changed.",
        f"An administrator can grant it in the user's `{setting}`.",
    )


def may_not_publish(topic: str) -> Problem:
    if topic.startswith(QUEUE_PREFIX):
        return may_not_use(topic.removeprefix(QUEUE_PREFIX))
    if topic.startswith(EXCHANGE_PREFIX):
        exchange, key = address_of(topic)
        action = f"publish to exchange {quoted(exchange)} with the key {quoted(key)}"
        return denied(action, "exchanges")
    return denied(f"publish to {quoted(topic)}", "publish")


def may_not_use_exchange(name: str) -> Problem:
    return denied(f"use exchange {quoted(name)}", "exchanges")


def may_not_use(queue: str) -> Problem:
    return denied(f"use queue {quoted(queue)}", "queues")

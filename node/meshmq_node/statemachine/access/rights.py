"""What one user may do with topics and queues."""

from collections.abc import Callable, Sequence
from typing import Final

from meshmq import envelope, topics
from meshmq.envelope_bytes import header_bytes_of, topic_of
from meshmq.errors import Problem, quoted
from meshmq.topics import INBOX_PREFIX, QUEUE_PREFIX, TEMPORARY_PREFIX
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
        self._can_be_asked = any(not each.startswith("!") for each in (*subscribe, *queues))

    def may_publish(self, topic: str) -> bool:
        if self._can_be_asked and topic.startswith(_REPLY_PREFIXES):
            # A reply address cannot be guessed, so the user must have been given it.
            return not self._publish.forbids(topic)
        if topic.startswith(QUEUE_PREFIX) and self.lists(topic.removeprefix(QUEUE_PREFIX)):
            return not self._publish.forbids(topic)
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
        return self._subscribe.allows(topic)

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
        return self._subscribe.covers(pattern)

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

    def may_use(self, queue: str) -> bool:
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
    return denied(f"publish to {quoted(topic)}", "publish")


def may_not_use(queue: str) -> Problem:
    return denied(f"use queue {quoted(queue)}", "queues")

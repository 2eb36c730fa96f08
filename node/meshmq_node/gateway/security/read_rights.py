"""Decides who may bind to a queue, and hides from each reader the messages it may not read."""

from meshmq import topics
from meshmq.envelope import Stamp
from meshmq.envelope_bytes import by_topic
from meshmq.errors import Problem
from meshmq.topics import QUEUE_PREFIX
from meshmq_node.delivery.binding import Binding
from meshmq_node.delivery.subscribers import Subscriber, Subscribers, SubscriberSink
from meshmq_node.gateway.security.access import Access
from meshmq_node.gateway.security.login import Login
from meshmq_node.statemachine.access.rights import NOTHING, Rights, may_not_use
from meshmq_node.statemachine.mqtt.commands import BINDING_OWNER
from meshmq_node.statemachine.queues.kinds import QueueKind, kind_of
from meshmq_node.statemachine.state import State


class Reader:
    """A login's current rights to read, which are looked up again only after a change."""

    __slots__ = ("_access", "_login", "_revision", "_rights", "is_paused")

    def __init__(self, access: Access, login: Login) -> None:
        self._access = access
        self._login = login
        self._revision = -1
        self._rights = NOTHING
        self.is_paused = False

    def rights(self) -> Rights:
        """Return the rights, and bring `is_paused` up to date too."""
        access = self._access
        if self._revision != (revision := access.revision()):
            self._revision, self._rights = revision, access.rights(self._login)
            self.is_paused = access.pause(self._login) is not None
        return self._rights

    def readable_run(self, queue: str, envelopes: list[bytes]) -> tuple[bool, int]:
        """Return whether a queue's first message may be read, and for how many that holds."""
        rights = self.rights()
        if rights.is_unlimited:
            return True, len(envelopes)

        def may_read(topic: str) -> bool:
            return rights.may_read(topic) or topic.removeprefix(QUEUE_PREFIX) == queue

        may, _, count = by_topic(envelopes, may_read)[0]
        return may, count


class GuardedSink:
    """Checks rights at each delivery, so that a change of rights needs no new subscription."""

    __slots__ = ("_reader", "_sink")

    def __init__(self, access: Access, login: Login, sink: SubscriberSink) -> None:
        self._reader = Reader(access, login)
        self._sink = sink

    def offer(self, stamp: Stamp, envelopes: list[bytes]) -> bool:
        rights = self._reader.rights()
        if self._reader.is_paused:
            return False
        if rights.is_unlimited:
            return self._sink.offer(stamp, envelopes)
        runs = by_topic(envelopes, rights.may_read)
        if len(runs) == 1:  # Pass on the same list object, so that sinks can share its encoding.
            return runs[0][0] and self._sink.offer(stamp, envelopes)
        taken = [
            self._sink.offer(stamp.skip(start), envelopes[start:end])
            for may, start, end in runs
            if may
        ]
        # If none was taken, another member of a shared subscription may take them.
        return any(taken)


class SharedSubscribers:
    """Suspends members of a shared subscription while they have no right to it.

    Otherwise other nodes would go on sending them their share of messages, which nobody would get.
    """

    def __init__(self, access: Access, subscribers: Subscribers) -> None:
        self._access = access
        self._subscribers = subscribers
        self._logins: dict[Subscriber, Login] = {}
        self._suspended: set[Subscriber] = set()

    def add(self, subscriber: Subscriber, login: Login) -> None:
        self._subscribers.add(subscriber)
        if any(map(topics.share_of, subscriber.subscriptions)):
            self._logins[subscriber] = login

    def remove(self, subscriber: Subscriber) -> None:
        self._logins.pop(subscriber, None)
        if subscriber in self._suspended:
            self._suspended.remove(subscriber)
        else:
            self._subscribers.remove(subscriber)

    def apply_rights(self) -> None:
        for subscriber, login in self._logins.items():
            shares = list(filter(topics.share_of, subscriber.subscriptions))
            rights = self._access.rights(login)
            may = not (self._access.pause(login) or rights.refuse_subscriptions(shares))
            if may and subscriber in self._suspended:
                self._suspended.remove(subscriber)
                self._subscribers.add(subscriber)
            elif not may and subscriber not in self._suspended:
                self._suspended.add(subscriber)
                self._subscribers.remove(subscriber)


def refuse_binding(rights: Rights, state: State, binding: Binding) -> Problem | None:
    name = binding.queue
    if rights.is_unlimited:
        return None
    kind = kind_of(name)
    is_own = kind is QueueKind.TEMPORARY or (kind.is_mqtt and binding.owner == BINDING_OWNER)
    if not (is_own or rights.may_use(name)):
        return may_not_use(name)
    is_shared = kind.is_shared_by_users
    if binding.create is not None:
        subscriptions = binding.create.subscriptions
    elif is_shared and (queue := state.find_queue(binding.tenant, name)):
        subscriptions = queue.settings.subscriptions
    else:
        return None
    wanted = [each for each in subscriptions if not each.startswith("!")]
    return rights.refuse_subscriptions(wanted, is_shared=is_shared)

"""The subscriptions that are in effect on one connection, and the feeds that serve them."""

from itertools import islice

from meshmq.errors import Refused
from meshmq_node.delivery.retained_delivery import RetainedDelivery
from meshmq_node.protocols.mqtt import statistics
from meshmq_node.protocols.mqtt.client import Client
from meshmq_node.protocols.mqtt.delivery_options import SHAPES_MAX, FilterTable
from meshmq_node.protocols.mqtt.feeds import DirectFeed, GroupFeed, SessionFeed, SharedFeed
from meshmq_node.protocols.mqtt.outbound import Outbound
from meshmq_node.statemachine import work
from meshmq_node.statemachine.mqtt import filters
from meshmq_node.statemachine.mqtt.commands import Subscription
from meshmq_node.statemachine.mqtt.filters import Filter
from meshmq_node.statemachine.mqtt.session_table import MqttSession, filters_per_session_max
from meshmq_node.statemachine.problems import too_many

SLICE_FILTERS = 1000  # A node handles this many filters at a time, then serves its other clients.
_SHARED_MAX = SLICE_FILTERS  # Each needs a consumer, and a connection restores them all at once.
_TOO_MANY_SHAPES = too_many("arrangements of wildcards in a session's filters", SHAPES_MAX)
_TOO_MANY_SHARED = too_many("groups and named queues in a session", _SHARED_MAX)


class ActiveSubscriptions:
    """A client may have thousands of filters, so an ordinary one has no object of its own here."""

    __slots__ = (
        "_client",
        "_direct_feed",
        "_outbound",
        "_retained",
        "_session_feed",
        "_shared",
        "_table",
        "is_closed",
        "wants_statistics",
    )

    def __init__(self, client: Client, outbound: Outbound) -> None:
        self.is_closed = False
        self.wants_statistics = False  # Whether the client has ever had a filter under `$SYS/`.
        self._client = client
        self._outbound = outbound
        self._table = FilterTable()
        # Subscriptions to groups and to named queues, by filter.
        self._shared: dict[str, GroupFeed | SharedFeed] = {}
        self._retained: dict[str, RetainedDelivery] = {}  # Retained messages being sent, by filter.
        self._direct_feed: DirectFeed | None = None
        self._session_feed: SessionFeed | None = None

    @property
    def queues(self) -> list[str]:
        feeds = self._session_feed, *self._shared.values()
        return [each.binding.queue for each in feeds if isinstance(each, SessionFeed | SharedFeed)]

    @property
    def shared_feeds(self) -> list[SharedFeed]:
        return [each for each in self._shared.values() if isinstance(each, SharedFeed)]

    @property
    def filters_max(self) -> int:
        return filters_per_session_max(self._client.gateway.site_version)

    def has(self, text: str) -> bool:
        return text in self._table.held or text in self._shared

    def is_queued(self, text: str) -> bool:
        held = self._table.held.get(text)
        return isinstance(self._shared[text], SharedFeed) if held is None else held.qos > 0

    def has_shared_queue(self, text: str) -> bool:
        return isinstance(self._shared.get(text), SharedFeed)

    def check_room(self, parsed: Filter) -> None:
        """Raises Refused."""
        if not (parsed.queue or self._table.has_room_for(parsed)):
            raise Refused(_TOO_MANY_SHAPES)
        if parsed.queue and len(self._shared) >= _SHARED_MAX and parsed.text not in self._shared:
            raise Refused(_TOO_MANY_SHARED)

    def add(self, subscription: Subscription) -> None:
        """Add a subscription, or replace one with the same filter with no gap. Raises Refused."""
        client, parsed = self._client, filters.parse(subscription.filter)
        count = len(self._table.held) + len(self._shared)
        if count >= self.filters_max and not self.has(parsed.text):
            raise Refused(too_many("filters in a session", self.filters_max))
        self.check_room(parsed)
        if parsed.queue:
            self._add_shared(subscription, parsed)
            return
        self.wants_statistics |= parsed.text.startswith(statistics.PREFIX)
        if not subscription.qos:
            self._direct_feed = self._direct_feed or DirectFeed(
                client, self._outbound.writer, self._table, self._retained
            )
            self._direct_feed.add(parsed)
        elif self._session_feed is None and client.is_connected:
            self._session_feed = SessionFeed(client, self._outbound, self._table)
        self.remove(parsed.text)
        self._table.add(subscription, parsed)
        if subscription.wants_retained:
            client.gateway.sessions.retained.listen(client.login.tenant, parsed, self)

    def _add_shared(self, subscription: Subscription, parsed: Filter) -> None:
        client, outbound, old = self._client, self._outbound, self._shared.get(parsed.text)
        feed: GroupFeed | SharedFeed
        if not subscription.qos:
            feed = GroupFeed(client, outbound.writer, subscription, parsed)
        elif isinstance(old, SharedFeed):
            old.change(subscription)  # The consumer keeps its place in the queue's order.
            return
        else:
            feed = SharedFeed(client, outbound, subscription, parsed)
        self.remove(parsed.text)
        self._shared[parsed.text] = feed

    def remove(self, text: str) -> None:
        if (feed := self._shared.pop(text, None)) is not None:
            feed.close()
        if (subscription := self._table.held.get(text)) is None:
            return
        client, parsed = self._client, filters.parse(text)
        self._table.remove(parsed)
        if self._direct_feed is not None and not subscription.qos:
            self._direct_feed.remove(parsed)
        if subscription.wants_retained:
            client.gateway.sessions.retained.stop_listening(client.login.tenant, parsed, self)
        if (delivery := self._retained.pop(text, None)) is not None:
            client.gateway.sessions.retained.stop(delivery)

    def resume_session_queue(self, session: MqttSession) -> None:
        """Go on with the session's QoS 2 exchanges, and consume its queue. Raises Refused."""
        client = self._client
        in_queue = client.gateway.queries.unacknowledged(session)
        held, end = in_queue or ({}, 0)
        received = [each for each in session.outgoing if each not in held]
        self._outbound.resume(held, received, end)
        if in_queue is not None:
            self._session_feed = SessionFeed(client, self._outbound, self._table)

    def close(self) -> None:
        self.is_closed, sessions = True, self._client.gateway.sessions
        for text in list(self._shared):
            self.remove(text)
        if self._session_feed is not None:
            self._session_feed.close()
        for delivery in self._retained.values():
            sessions.retained.stop(delivery)
        self._retained.clear()
        if self._remove_slice():
            sessions.run_in_slices(self._remove_slice)

    def _remove_slice(self) -> bool:
        """Returns whether more filters are left."""
        for text in list(islice(self._table.held, SLICE_FILTERS)):
            self._client.gateway.count_work(work.SUBSCRIPTION_NS)
            self.remove(text)
        return bool(self._table.held)

    def send_statistics(self, new_filter: str = "") -> None:
        statistics.send(self._client, self._outbound.writer, self._table, new_filter)

    def copy_arrived(self, topic: str) -> None:
        if not self._client.is_connected:
            return
        for each in self._table.matching(topic):
            if each.wants_retained:
                delivery = self._retained.get(each.filter) or self.new_retained_delivery(
                    each, None, 0
                )
                self._client.gateway.sessions.retained.add(delivery, topic)

    def new_retained_delivery(
        self, subscription: Subscription, after: str | None, serial: int
    ) -> RetainedDelivery:
        client, parsed = self._client, filters.parse(subscription.filter)
        sink = None if subscription.qos else self._direct_feed
        who = client.login.client, client.attachment.client
        delivery = self._retained[parsed.text] = RetainedDelivery(
            *who, parsed, sink, after, self._retained_finished, serial
        )
        return delivery

    def start_retained_delivery(self, delivery: RetainedDelivery) -> None:
        """Send a new subscription its retained messages, unless it has been removed or replaced."""
        if self._retained.get(delivery.filter.text) is delivery:
            if delivery.filter.text.startswith(statistics.PREFIX):
                self.send_statistics(delivery.filter.text)
            self._client.gateway.sessions.retained.start(delivery)

    def _retained_finished(self, delivery: RetainedDelivery) -> None:
        self._retained.pop(delivery.filter.text, None)
        if not self._retained:
            self._retained.clear()  # Only this makes a dictionary give its memory back.

"""One client's subscriptions: making them, answering for them, and taking them up again."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice

import structlog

from meshmq.errors import Problem, Refused, invalid, quoted
from meshmq_node.delivery.retained_delivery import Recall
from meshmq_node.protocols.mqtt import packets, statistics
from meshmq_node.protocols.mqtt.client import Client
from meshmq_node.protocols.mqtt.delivery_options import SHAPES_MAX, FilterTable
from meshmq_node.protocols.mqtt.feeds import DirectFeed, GroupFeed, SessionFeed, SharedFeed
from meshmq_node.protocols.mqtt.outbound import Outbound
from meshmq_node.protocols.mqtt.packets import forbidden
from meshmq_node.statemachine import work
from meshmq_node.statemachine.effects import Result, Subscribed
from meshmq_node.statemachine.mqtt import commands, filters
from meshmq_node.statemachine.mqtt.commands import Subscription
from meshmq_node.statemachine.mqtt.filters import Filter
from meshmq_node.statemachine.mqtt.session_table import MqttSession, filters_per_session_max
from meshmq_node.statemachine.problems import too_many

log = structlog.get_logger()

_UNANSWERED_MAX = 64
_SLICE_FILTERS = 1000  # A node deals with so many at once, and then serves its other clients.
_SHARED_MAX = _SLICE_FILTERS  # Each has a consumer, so a connection takes them all up at once.
_TOO_MANY_SHAPES = too_many("arrangements of wildcards in a session's filters", SHAPES_MAX)
_TOO_MANY_SHARED = too_many("groups and named queues in a session", _SHARED_MAX)


@dataclass(slots=True)
class _Subscribing:
    """A SUBSCRIBE, and what has come of its filters so far."""

    packet: packets.Subscribe
    results: list[int | Problem]
    recalls: list[Recall]


class Subscriptions:
    """A client may have thousands of filters, so an ordinary one has no object of its own here."""

    __slots__ = (
        "_client",
        "_direct_feed",
        "_has_logged_refusal",
        "_is_closed",
        "_outbound",
        "_recalls",
        "_session_feed",
        "_shared",
        "_table",
        "_unanswered",
        "wants_statistics",
    )

    def __init__(self, client: Client, outbound: Outbound) -> None:
        self._client = client
        self._outbound = outbound
        self._table = FilterTable()
        self._shared: dict[str, GroupFeed | SharedFeed] = {}  # Groups, and queues by name.
        self._recalls: dict[str, Recall] = {}  # These two are by filter.
        self._direct_feed: DirectFeed | None = None
        self._session_feed: SessionFeed | None = None
        self._unanswered = 0
        self._is_closed = False
        self.wants_statistics = False  # Whether it has ever had a filter under `$SYS/`.
        self._has_logged_refusal = False  # Once for a connection, so that none can flood the log.

    @property
    def queues(self) -> list[str]:
        feeds = self._session_feed, *self._shared.values()
        return [each.binding.queue for each in feeds if isinstance(each, SessionFeed | SharedFeed)]

    @property
    def shared_feeds(self) -> list[SharedFeed]:
        return [each for each in self._shared.values() if isinstance(each, SharedFeed)]

    @property
    def _filters_max(self) -> int:
        return filters_per_session_max(self._client.gateway.site_version)

    def send_statistics(self, new_filter: str = "") -> None:
        statistics.send(self._client, self._outbound.writer, self._table, new_filter)

    def restore(self, session: MqttSession, done: Callable[[Problem | None], None]) -> None:
        """Take up the session's ordinary filters, which get no message before the CONNACK."""
        stored = reversed(session.subscriptions.values())
        left = [each for each in stored if not each.filter.startswith(filters.QUEUE_PREFIXES)]

        def restore_slice() -> bool:
            if self._is_closed:
                return False
            try:
                self._restore_filters([left.pop() for _ in range(min(len(left), _SLICE_FILTERS))])
            except Refused as error:
                done(error.problem)
                return False
            if not left:
                done(None)
            return bool(left)

        if len(left) > _SLICE_FILTERS:
            self._client.gateway.sessions.run_in_slices(restore_slice)
        else:
            restore_slice()

    def resume(self, session: MqttSession) -> None:
        """Consume the session's queues again, after `restore` and the CONNACK. Raises Refused."""
        client = self._client
        in_queue = client.gateway.queries.unacknowledged(session)
        held, end = in_queue or ({}, 0)
        received = [each for each in session.outgoing if each not in held]
        self._outbound.resume(held, received, end)
        if in_queue is not None:
            self._session_feed = SessionFeed(client, self._outbound, self._table)
        stored = session.subscriptions.values()
        self._restore_filters(
            [each for each in stored if each.filter.startswith(filters.QUEUE_PREFIXES)]
        )

    def subscribe(self, packet: packets.Subscribe) -> None:
        """The client's next packet waits for the log, so it may publish to what it has just asked.

        Raises Violation.
        """
        for each in packet.requests:
            if each.no_local and each.filter.startswith(filters.SHARE_PREFIX):
                raise forbidden("No Local on a shared subscription")
        self._client.hold()
        self._subscribe_slice(_Subscribing(packet, [], []))

    def unsubscribe(self, packet: packets.Unsubscribe) -> None:
        client, existed = self._client, []
        texts = [text for text in dict.fromkeys(packet.filters) if self._has(text)]
        needs_log = any(map(self._is_queued, texts))
        for text in packet.filters:
            existed.append(self._has(text))
            self._let_go(text)
        answer = client.dialect.unsuback(packet.id, existed)
        command = commands.Unsubscribe(client.attachment.client, texts)
        if self._can_wait(needs_log):
            client.commit(command, lambda _: client.socket.write(answer))
        else:
            self._log_later(command)
            client.socket.write(answer)

    def close(self) -> None:
        self._is_closed, sessions = True, self._client.gateway.sessions
        for text in list(self._shared):
            self._let_go(text)
        if self._session_feed is not None:
            self._session_feed.close()
        for recall in self._recalls.values():
            sessions.recalls.stop(recall)
        self._recalls.clear()
        if self._let_go_of_slice():
            sessions.run_in_slices(self._let_go_of_slice)

    def copy_arrived(self, topic: str) -> None:
        if not self._client.is_connected:
            return
        for each in self._table.matching(topic):
            if each.wants_retained:
                recall = self._recalls.get(each.filter) or self._recall(each, None, 0)
                self._client.gateway.sessions.recalls.add(recall, topic)

    def _restore_filters(self, stored: list[Subscription]) -> None:
        """Raises Refused."""
        client, forbidden_now = self._client, []
        if (pause := client.gateway.access.pause(client.login)) is not None:
            raise Refused(pause)  # It must not pass for the loss of each subscription's right.
        for subscription in stored:
            client.gateway.count_work(work.RESUME_NS)
            try:
                self._check(filters.parse(subscription.filter), subscription.qos)
            except Refused:  # It was allowed when it was made, and must not keep the client out.
                forbidden_now.append(subscription.filter)
            else:
                self._hold(subscription)
        self._withdraw(forbidden_now)

    def _withdraw(self, texts: list[str]) -> None:
        """One command takes them all, since each command may make the session's queue afresh."""
        if texts:
            self._log_later(commands.Unsubscribe(self._client.attachment.client, texts))

    def _let_go_of_slice(self) -> bool:
        """Returns whether more filters are left."""
        for text in list(islice(self._table.held, _SLICE_FILTERS)):
            self._client.gateway.count_work(work.SUBSCRIPTION_NS)
            self._let_go(text)
        return bool(self._table.held)

    def _subscribe_slice(self, progress: _Subscribing) -> None:
        client, packet, start = self._client, progress.packet, len(progress.results)
        requests = enumerate(packet.requests[start : start + _SLICE_FILTERS], start)
        validated = [self._validate(each, packet.identifier, at) for at, each in requests]
        wanted = [each for each in validated if isinstance(each, Subscription)]
        for each in wanted:
            is_queued = isinstance(self._shared.get(each.filter), SharedFeed)
            if not each.qos and is_queued and filters.parse(each.filter).group:
                self._let_go(each.filter)  # The group's queue may end with this.
        command = commands.Subscribe(client.attachment.client, wanted)
        needs_log = any(each.qos for each in wanted)
        if self._can_wait(needs_log):
            client.commit(command, partial(self._subscribed, progress, validated))
        else:
            self._log_later(command)
            self._subscribed(progress, validated, Subscribed([None] * len(wanted), 0))

    def _has(self, text: str) -> bool:
        return text in self._table.held or text in self._shared

    def _is_queued(self, text: str) -> bool:
        held = self._table.held.get(text)
        return isinstance(self._shared[text], SharedFeed) if held is None else held.qos > 0

    def _can_wait(self, needs_log: bool) -> bool:
        """Without a quorum, direct subscriptions in a session that will not last go on."""
        return needs_log or self._client.is_persistent or self._client.gateway.has_quorum

    def _log_later(self, command: commands.MqttCommand) -> None:
        gateway = self._client.gateway
        if gateway.has_quorum or not gateway.is_full(self._client.login.client):
            gateway.sessions.submit(self._client.attachment, command)

    def _validate(
        self, request: packets.Request, identifier: int, at: int
    ) -> Subscription | Problem:
        # The count lets the node send its heartbeats in the midst of a long packet.
        self._client.gateway.count_work(work.RESUME_NS)
        if at >= self._filters_max:
            return too_many("filters in a session", self._filters_max)
        try:
            parsed = filters.parse(request.filter)
            self._check(parsed, request.qos)
        except Refused as error:
            return error.problem
        if request.no_local and parsed.queue:
            message = f"No Local cannot be honoured on {quoted(request.filter)}."
            return invalid("option", message, "Subscribe without it.").problem
        return Subscription(
            request.filter,
            # After a failure another consumer may get the message, so QoS 2 could not be kept.
            min(request.qos, 1) if parsed.queue else request.qos,
            request.no_local,
            request.retain_as_published,
            request.retain_handling != 2 and not parsed.queue,
            identifier,
        )

    def _check(self, parsed: Filter, qos: int) -> None:
        """Raises Refused."""
        gateway, login = self._client.gateway, self._client.login
        self._check_room(parsed)
        if not parsed.names_queue:
            gateway.check_subscriptions(login, parsed.direct_subscriptions)
            return
        gateway.queues.check_queue(login, parsed.queue)
        if not qos:
            message = f"At QoS 0, {quoted(parsed.text)} would remove messages that may not arrive."
            problem = invalid("option", message, "Subscribe with QoS 1.").problem
        elif parsed.appends_topic and gateway.site_version < 2:
            problem = gateway.upgrade_unfinished("$queue/<name>/#")
        else:
            return
        if not self._has_logged_refusal:
            # Neither MQTT 3.1.1 nor a resumed session can be told why.
            self._has_logged_refusal = True
            facts = {"tenant": login.tenant, "client_id": login.client_id, "code": problem.code}
            log.warning("refused an MQTT subscription", **facts, reason=str(problem))
        raise Refused(problem)

    def _check_room(self, parsed: Filter) -> None:
        """Raises Refused."""
        if not (parsed.queue or self._table.has_room_for(parsed)):
            raise Refused(_TOO_MANY_SHAPES)
        if parsed.queue and len(self._shared) >= _SHARED_MAX and parsed.text not in self._shared:
            raise Refused(_TOO_MANY_SHARED)

    def _subscribed(
        self, progress: _Subscribing, validated: list[Subscription | Problem], result: Result
    ) -> None:
        if not isinstance(result, Subscribed):
            return
        packet, results, recalls = progress.packet, progress.results, progress.recalls
        refusals, refused_here = iter(result.refusals), []
        session = self._client.gateway.sessions.find(self._client.attachment.client)
        requests = packet.requests[len(results) : len(results) + len(validated)]
        for request, each in zip(requests, validated, strict=True):
            if isinstance(each, Problem):
                results.append(each)
            elif refusal := next(refusals):
                results.append(refusal)
            else:
                search = request.retain_handling == 0 or not self._has(each.filter)
                stored = session.subscriptions.get(each.filter) if session else None
                try:
                    self._hold(stored if stored and stored == each else each)  # One copy will do.
                    if search and each.wants_retained:
                        recalls.append(self._recall(each, "", result.serial))
                    results.append(each.qos)
                except Refused as error:
                    results.append(error.problem)
                    self._let_go(each.filter)
                    refused_here.append(each.filter)
        self._withdraw([text for text in refused_here if not self._has(text)])
        if len(results) < len(packet.requests):
            self._subscribe_slice(progress)
            return
        answer = partial(self._answer, self._client.dialect.suback(packet.id, results), recalls)
        self._unanswered += 1
        self._client.gateway.reach_sites(partial(self._catch_up, answer, recalls))
        if self._unanswered < _UNANSWERED_MAX:
            self._client.release()

    def _catch_up(self, answer: "partial[None]", recalls: list[Recall]) -> None:
        """What another node retained before it knew of a direct subscription must be found here."""
        client = self._client
        gateway = client.gateway
        if gateway.has_peers and gateway.has_quorum and any(each.sink for each in recalls):
            gateway.flush(client.login, lambda _: answer())
        else:
            answer()

    def _answer(self, suback: bytes, recalls: list[Recall]) -> None:
        client = self._client
        client.socket.write(suback)
        for recall in recalls:
            if self._recalls.get(recall.filter.text) is recall:
                if recall.filter.text.startswith(statistics.PREFIX):
                    self.send_statistics(recall.filter.text)
                client.gateway.sessions.recalls.start(recall)
        self._unanswered -= 1
        if self._unanswered == _UNANSWERED_MAX - 1:
            client.release()

    def _recall(self, subscription: Subscription, after: str | None, serial: int) -> Recall:
        client, parsed = self._client, filters.parse(subscription.filter)
        sink = None if subscription.qos else self._direct_feed
        who = client.login.client, client.attachment.client
        recall = self._recalls[parsed.text] = Recall(
            *who, parsed, sink, after, self._recalled, serial
        )
        return recall

    def _recalled(self, recall: Recall) -> None:
        self._recalls.pop(recall.filter.text, None)
        if not self._recalls:
            self._recalls.clear()  # Only this makes a dictionary give its memory back.

    def _hold(self, subscription: Subscription) -> None:
        """It replaces a subscription with the same filter, with no gap. Raises Refused."""
        client, parsed = self._client, filters.parse(subscription.filter)
        count = len(self._table.held) + len(self._shared)
        if count >= self._filters_max and not self._has(parsed.text):
            raise Refused(too_many("filters in a session", self._filters_max))
        self._check_room(parsed)
        if parsed.queue:
            self._hold_shared(subscription, parsed)
            return
        self.wants_statistics |= parsed.text.startswith(statistics.PREFIX)
        if not subscription.qos:
            self._direct_feed = self._direct_feed or DirectFeed(
                client, self._outbound.writer, self._table, self._recalls
            )
            self._direct_feed.add(parsed)
        elif self._session_feed is None and client.is_connected:
            self._session_feed = SessionFeed(client, self._outbound, self._table)
        self._let_go(parsed.text)
        self._table.add(subscription, parsed)
        if subscription.wants_retained:
            client.gateway.sessions.recalls.listen(client.login.tenant, parsed, self)

    def _hold_shared(self, subscription: Subscription, parsed: Filter) -> None:
        client, outbound, old = self._client, self._outbound, self._shared.get(parsed.text)
        feed: GroupFeed | SharedFeed
        if not subscription.qos:
            feed = GroupFeed(client, outbound.writer, subscription, parsed)
        elif isinstance(old, SharedFeed):
            old.change(subscription)  # It keeps its place among the queue's consumers.
            return
        else:
            feed = SharedFeed(client, outbound, subscription, parsed)
        self._let_go(parsed.text)
        self._shared[parsed.text] = feed

    def _let_go(self, text: str) -> None:
        if (feed := self._shared.pop(text, None)) is not None:
            feed.close()
        if (subscription := self._table.held.get(text)) is None:
            return
        client, parsed = self._client, filters.parse(text)
        self._table.remove(parsed)
        if self._direct_feed is not None and not subscription.qos:
            self._direct_feed.remove(parsed)
        if subscription.wants_retained:
            client.gateway.sessions.recalls.stop_listening(client.login.tenant, parsed, self)
        if (recall := self._recalls.pop(text, None)) is not None:
            client.gateway.sessions.recalls.stop(recall)

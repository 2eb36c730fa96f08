"""One client's subscriptions: making them, answering for them, and taking them up again."""

from functools import partial

import structlog

from meshmq.errors import Problem, Refused, invalid, quoted
from node.broker import work
from node.broker.effects import Result, Subscribed
from node.broker.mqtt import commands, filters
from node.broker.mqtt.book import MqttSession, filters_per_session_max
from node.broker.mqtt.commands import Subscription
from node.broker.mqtt.filters import Filter
from node.broker.problems import too_many
from node.protocols.mqtt import packets, statistics
from node.protocols.mqtt.client import Client
from node.protocols.mqtt.feeds import DirectFeed, GroupFeed, SessionFeed, SharedFeed
from node.protocols.mqtt.outflow import Outflow
from node.protocols.mqtt.packets import forbidden
from node.protocols.mqtt.terms import SHAPES_MAX, Selection
from node.recalls import Recall

log = structlog.get_logger()

_UNANSWERED_MAX = 64
_TOO_MANY_SHAPES = too_many("arrangements of wildcards in a session's filters", SHAPES_MAX)


class Subscriptions:
    """A client may have thousands of filters, so an ordinary one has no object of its own here."""

    __slots__ = (
        "_client",
        "_direct_feed",
        "_has_logged_refusal",
        "_outflow",
        "_recalls",
        "_selection",
        "_session_feed",
        "_shared",
        "_unanswered",
        "wants_statistics",
    )

    def __init__(self, client: Client, outflow: Outflow) -> None:
        self._client = client
        self._outflow = outflow
        self._selection = Selection()
        self._shared: dict[str, GroupFeed | SharedFeed] = {}  # Groups, and queues by name.
        self._recalls: dict[str, Recall] = {}  # These two are by filter.
        self._direct_feed: DirectFeed | None = None
        self._session_feed: SessionFeed | None = None
        self._unanswered = 0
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
        return filters_per_session_max(self._client.gateway.core.state.version)

    def send_statistics(self, new_filter: str = "") -> None:
        statistics.send(self._client, self._outflow.writer, self._selection, new_filter)

    def resume(self, session: MqttSession) -> None:
        """Raises Refused."""
        client = self._client
        if (pause := client.gateway.access.pause(client.login)) is not None:
            raise Refused(pause)  # It must not pass for the loss of each subscription's right.
        queue = client.gateway.core.state.find_queue(session.tenant, session.queue)
        held = {
            id_: at for id_, at in session.outgoing.items() if queue and at in queue.backlog.held
        }
        received = [each for each in session.outgoing if each not in held]
        self._outflow.resume(held, received, 0 if queue is None else queue.backlog.end)
        if queue is not None:
            self._session_feed = SessionFeed(client, self._outflow, self._selection)
        for subscription in list(session.subscriptions.values()):
            client.gateway.core.work.add(work.RESUME_NS)
            try:
                self._check(filters.parse(subscription.filter), subscription.qos)
            except Refused:  # It was allowed when it was made, and must not keep the client out.
                self._log_later(
                    commands.Unsubscribe(client.attachment.client, [subscription.filter])
                )
                continue
            self._hold(subscription)

    def subscribe(self, packet: packets.Subscribe) -> None:
        """The client's next packet waits for the log, so it may publish to what it has just asked.

        Raises Violation.
        """
        client = self._client
        judged = [
            self._judge(each, packet.identifier, at) for at, each in enumerate(packet.requests)
        ]
        wanted = [each for each in judged if isinstance(each, Subscription)]
        for each in wanted:
            is_queued = isinstance(self._shared.get(each.filter), SharedFeed)
            if not each.qos and is_queued and filters.parse(each.filter).group:
                self._let_go(each.filter)  # The group's queue may end with this.
        command = commands.Subscribe(client.attachment.client, wanted)
        client.hold()
        needs_log = any(each.qos for each in wanted)
        if self._can_wait(needs_log):
            client.commit(command, partial(self._subscribed, packet, judged))
        else:
            self._log_later(command)
            self._subscribed(packet, judged, Subscribed([None] * len(wanted), 0))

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
        for text in [*self._shared, *self._selection.held]:
            self._client.gateway.core.work.add(work.SUBSCRIPTION_NS)
            self._let_go(text)
        if self._session_feed is not None:
            self._session_feed.close()

    def copy_arrived(self, topic: str) -> None:
        for each in self._selection.matching(topic):
            if each.wants_retained:
                recall = self._recalls.get(each.filter) or self._recall(each, None, 0)
                self._client.gateway.sessions.recalls.add(recall, topic)

    def _has(self, text: str) -> bool:
        return text in self._selection.held or text in self._shared

    def _is_queued(self, text: str) -> bool:
        held = self._selection.held.get(text)
        return isinstance(self._shared[text], SharedFeed) if held is None else held.qos > 0

    def _can_wait(self, needs_log: bool) -> bool:
        """Without a quorum, direct subscriptions in a session that will not last go on."""
        return needs_log or self._client.is_persistent or self._client.gateway.core.has_quorum

    def _log_later(self, command: commands.MqttCommand) -> None:
        gateway = self._client.gateway
        if gateway.core.has_quorum or not gateway.is_full(self._client.login.client):
            gateway.sessions.submit(self._client.attachment, command)

    def _judge(self, request: packets.Request, identifier: int, at: int) -> Subscription | Problem:
        self._client.gateway.core.work.add(
            work.RESUME_NS
        )  # A long packet must not stop heartbeats.
        if at >= self._filters_max:
            return too_many("filters in a session", self._filters_max)
        try:
            parsed = filters.parse(request.filter)
            self._check(parsed, request.qos)
        except Refused as error:
            return error.problem
        if request.no_local and parsed.group:
            raise forbidden("No Local on a shared subscription")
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
        if not (parsed.queue or self._selection.has_room_for(parsed)):
            raise Refused(_TOO_MANY_SHAPES)
        if not parsed.names_queue:
            gateway.check_subscriptions(login, parsed.direct_subscriptions)
            return
        gateway.check_queue(login, parsed.queue)
        if not qos:
            message = f"At QoS 0, {quoted(parsed.text)} would remove messages that may not arrive."
            problem = invalid("option", message, "Subscribe with QoS 1.").problem
        elif parsed.appends_topic and gateway.core.state.version < 2:
            problem = gateway.core.upgrade.unfinished("$queue/<name>/#")
        else:
            return
        if not self._has_logged_refusal:
            # Neither MQTT 3.1.1 nor a resumed session can be told why.
            self._has_logged_refusal = True
            facts = {"tenant": login.tenant, "client_id": login.client_id, "code": problem.code}
            log.warning("refused an MQTT subscription", **facts, reason=str(problem))
        raise Refused(problem)

    def _subscribed(
        self, packet: packets.Subscribe, judged: list[Subscription | Problem], result: Result
    ) -> None:
        if not isinstance(result, Subscribed):
            return
        refusals, recalls = iter(result.refusals), []
        session = self._client.gateway.sessions.find(self._client.attachment.client)
        results: list[int | Problem] = []
        for request, each in zip(packet.requests, judged, strict=True):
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
                    self._log_later(
                        commands.Unsubscribe(self._client.attachment.client, [each.filter])
                    )
        answer = partial(self._answer, self._client.dialect.suback(packet.id, results), recalls)
        self._unanswered += 1
        self._client.gateway.reach_sites(partial(self._catch_up, answer, recalls))
        if self._unanswered < _UNANSWERED_MAX:
            self._client.release()

    def _catch_up(self, answer: "partial[None]", recalls: list[Recall]) -> None:
        """What another node retained before it knew of a direct subscription must be found here."""
        client = self._client
        core = client.gateway.core
        if core.roster.admitted and core.has_quorum and any(each.sink for each in recalls):
            client.gateway.flush(client.login, lambda _: answer())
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
        count = len(self._selection.held) + len(self._shared)
        if count >= self._filters_max and not self._has(parsed.text):
            raise Refused(too_many("filters in a session", self._filters_max))
        if parsed.queue:
            self._hold_shared(subscription, parsed)
            return
        if not self._selection.has_room_for(parsed):
            raise Refused(_TOO_MANY_SHAPES)
        self.wants_statistics |= parsed.text.startswith(statistics.PREFIX)
        if not subscription.qos:
            self._direct_feed = self._direct_feed or DirectFeed(
                client, self._outflow.writer, self._selection, self._recalls
            )
            self._direct_feed.add(parsed)
        elif self._session_feed is None:
            self._session_feed = SessionFeed(client, self._outflow, self._selection)
        self._let_go(parsed.text)
        self._selection.add(subscription, parsed)
        if subscription.wants_retained:
            client.gateway.sessions.recalls.listen(client.login.tenant, parsed, self)

    def _hold_shared(self, subscription: Subscription, parsed: Filter) -> None:
        client, outflow, old = self._client, self._outflow, self._shared.get(parsed.text)
        feed: GroupFeed | SharedFeed
        if not subscription.qos:
            feed = GroupFeed(client, outflow.writer, subscription, parsed)
        elif isinstance(old, SharedFeed):
            old.change(subscription)  # It keeps its place among the queue's consumers.
            return
        else:
            feed = SharedFeed(client, outflow, subscription, parsed)
        self._let_go(parsed.text)
        self._shared[parsed.text] = feed

    def _let_go(self, text: str) -> None:
        if (feed := self._shared.pop(text, None)) is not None:
            feed.close()
        if (subscription := self._selection.held.get(text)) is None:
            return
        client, parsed = self._client, filters.parse(text)
        self._selection.remove(parsed)
        if self._direct_feed is not None and not subscription.qos:
            self._direct_feed.remove(parsed)
        if subscription.wants_retained:
            client.gateway.sessions.recalls.stop_listening(client.login.tenant, parsed, self)
        if (recall := self._recalls.pop(text, None)) is not None:
            client.gateway.sessions.recalls.stop(recall)

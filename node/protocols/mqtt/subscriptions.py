"""One client's subscriptions: making them, answering for them, and taking them up again."""

from dataclasses import dataclass
from functools import partial

from meshmq.errors import Problem, Refused, invalid, quoted
from node.broker.effects import Result, Subscribed
from node.broker.mqtt import commands, filters
from node.broker.mqtt.book import FILTERS_PER_SESSION_MAX, MqttSession, group_of
from node.broker.mqtt.commands import Subscription
from node.broker.mqtt.filters import Filter
from node.broker.problems import too_many
from node.protocols.mqtt import packets
from node.protocols.mqtt.client import Client
from node.protocols.mqtt.feeds import DirectFeed, SessionFeed, SharedFeed
from node.protocols.mqtt.outflow import Outflow
from node.protocols.mqtt.packets import forbidden
from node.protocols.mqtt.terms import Selection
from node.recalls import Recall

_UNANSWERED_MAX = 64
_TOO_MANY = too_many("filters in a session", FILTERS_PER_SESSION_MAX)


@dataclass(slots=True)
class _Held:
    subscription: Subscription
    filter: Filter
    feed: DirectFeed | SharedFeed | None  # None if the session's queue serves it.
    recall: Recall | None = None


class Subscriptions:
    __slots__ = ("_client", "_held", "_outflow", "_selection", "_session_feed", "_unanswered")

    def __init__(self, client: Client, outflow: Outflow) -> None:
        self._client = client
        self._outflow = outflow
        self._held: dict[str, _Held] = {}
        self._selection = Selection()
        self._session_feed: SessionFeed | None = None
        self._unanswered = 0

    @property
    def queues(self) -> list[str]:
        feeds = self._session_feed, *(held.feed for held in self._held.values())
        return [each.binding.queue for each in feeds if isinstance(each, SessionFeed | SharedFeed)]

    def resume(self, session: MqttSession) -> None:
        """Raises Refused."""
        client = self._client
        queue = client.gateway.core.state.find_queue(session.tenant, session.queue)
        held = {
            id_: at for id_, at in session.outgoing.items() if queue and at in queue.backlog.held
        }
        self._outflow.resume(held, [each for each in session.outgoing if each not in held])
        if queue is not None:
            self._session_feed = SessionFeed(client, self._outflow, self._selection)
        for subscription in list(session.subscriptions.values()):
            try:
                self._check_rights(filters.parse(subscription.filter))
            except Refused:  # The right has gone since, and must not keep the client out.
                self._log_later(
                    commands.Unsubscribe(client.attachment.client, [subscription.filter])
                )
                continue
            if (recall := self._hold(subscription, search=False, serial=0).recall) is not None:
                client.gateway.sessions.recalls.start(recall)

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
            if (
                not each.qos
                and (held := self._held.get(each.filter))
                and group_of(held.subscription)
            ):
                self._let_go(self._held.pop(each.filter))  # The group's queue may end with this.
        command = commands.Subscribe(client.attachment.client, wanted)
        client.hold()
        needs_log = any(each.qos or filters.parse(each.filter).names_queue for each in wanted)
        if self._can_wait(needs_log):
            client.commit(command, partial(self._subscribed, packet, judged))
        else:
            self._log_later(command)
            self._subscribed(packet, judged, Subscribed([None] * len(wanted), 0))

    def unsubscribe(self, packet: packets.Unsubscribe) -> None:
        client, existed = self._client, []
        texts = [text for text in dict.fromkeys(packet.filters) if text in self._held]
        needs_log = any(not isinstance(self._held[text].feed, DirectFeed) for text in texts)
        for text in packet.filters:
            existed.append(text in self._held)
            self._let_go(self._held.pop(text, None))
        answer = client.dialect.unsuback(packet.id, existed)
        command = commands.Unsubscribe(client.attachment.client, texts)
        if self._can_wait(needs_log):
            client.commit(command, lambda _: client.socket.write(answer))
        else:
            self._log_later(command)
            client.socket.write(answer)

    def close(self) -> None:
        while self._held:
            self._let_go(self._held.popitem()[1])
        if self._session_feed is not None:
            self._session_feed.close()

    def _can_wait(self, needs_log: bool) -> bool:
        """Without a quorum, direct subscriptions in a session that will not last go on."""
        return needs_log or self._client.is_persistent or self._client.gateway.core.has_quorum

    def _log_later(self, command: commands.MqttCommand) -> None:
        if not self._client.gateway.is_full:
            self._client.gateway.sessions.submit(self._client.attachment, command)

    def _judge(self, request: packets.Request, identifier: int, at: int) -> Subscription | Problem:
        if at >= FILTERS_PER_SESSION_MAX:
            return _TOO_MANY
        try:
            parsed = filters.parse(request.filter)
            self._check_rights(parsed)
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

    def _check_rights(self, parsed: Filter) -> None:
        """Raises Refused."""
        gateway, login = self._client.gateway, self._client.login
        if parsed.names_queue:
            gateway.check_queue(login, parsed.queue)
        else:
            gateway.check_subscriptions(login, parsed.patterns, is_shared=bool(parsed.group))

    def _subscribed(
        self, packet: packets.Subscribe, judged: list[Subscription | Problem], result: Result
    ) -> None:
        if not isinstance(result, Subscribed):
            return
        refusals, made = iter(result.refusals), []
        results: list[int | Problem] = []
        for request, each in zip(packet.requests, judged, strict=True):
            if isinstance(each, Problem):
                results.append(each)
            elif refusal := next(refusals):
                results.append(refusal)
            else:
                search = request.retain_handling == 0 or each.filter not in self._held
                try:
                    made.append(self._hold(each, search=search, serial=result.serial))
                    results.append(each.qos)
                except Refused as error:
                    results.append(error.problem)
                    self._let_go(self._held.pop(each.filter, None))
                    self._log_later(
                        commands.Unsubscribe(self._client.attachment.client, [each.filter])
                    )
        answer = partial(self._answer, self._client.dialect.suback(packet.id, results), made)
        self._unanswered += 1
        self._client.gateway.reach_sites(partial(self._catch_up, answer, made))
        if self._unanswered < _UNANSWERED_MAX:
            self._client.release()

    def _catch_up(self, answer: "partial[None]", made: list[_Held]) -> None:
        """What another node retained before it knew of a direct subscription must be found here."""
        core = self._client.gateway.core
        if core.roster.admitted and core.has_quorum and any(h.recall and h.feed for h in made):
            self._client.gateway.flush(lambda _: answer())
        else:
            answer()

    def _answer(self, suback: bytes, made: list[_Held]) -> None:
        client = self._client
        client.socket.write(suback)
        for held in made:
            if held.recall is not None and self._held.get(held.filter.text) is held:
                client.gateway.sessions.recalls.start(held.recall)
        self._unanswered -= 1
        if self._unanswered == _UNANSWERED_MAX - 1:
            client.release()

    def _hold(self, subscription: Subscription, *, search: bool, serial: int) -> _Held:
        """It replaces a subscription with the same filter, with no gap. Raises Refused."""
        client, parsed = self._client, filters.parse(subscription.filter)
        old = self._held.get(parsed.text)
        if old is None and len(self._held) >= FILTERS_PER_SESSION_MAX:
            raise Refused(_TOO_MANY)
        held = self._held[parsed.text] = _Held(subscription, parsed, self._feed(subscription, old))
        self._let_go(old)
        if not parsed.queue:
            self._selection.add(subscription, parsed)
        if subscription.wants_retained:
            sink = held.feed if isinstance(held.feed, DirectFeed) else None
            who = client.login.tenant, client.attachment.client
            held.recall = Recall(*who, parsed, sink, "" if search else None, serial)
            if sink is not None:
                sink.recall = held.recall
        return held

    def _feed(
        self, subscription: Subscription, old: _Held | None
    ) -> DirectFeed | SharedFeed | None:
        client, outflow, parsed = self._client, self._outflow, filters.parse(subscription.filter)
        if not (subscription.qos or parsed.names_queue):
            return DirectFeed(client, outflow.writer, self._selection, subscription, parsed)
        if not parsed.queue:
            self._session_feed = self._session_feed or SessionFeed(client, outflow, self._selection)
            return None
        if old is None or not isinstance(feed := old.feed, SharedFeed):
            return SharedFeed(client, outflow, subscription, parsed)
        old.feed = None  # It keeps its place among the queue's consumers.
        feed.change(subscription)
        return feed

    def _let_go(self, held: _Held | None) -> None:
        if held is None:
            return
        if held.feed is not None:
            held.feed.close()
        if held.recall is not None:
            self._client.gateway.sessions.recalls.stop(held.recall)
        if not held.filter.queue:
            self._selection.remove(held.filter)

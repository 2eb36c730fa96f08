"""Handles SUBSCRIBE and UNSUBSCRIBE, and restores the subscriptions of a resumed session.

Each filter is validated and stored in the log here. active_subscriptions.py puts it into effect.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import structlog

from meshmq.errors import Problem, Refused, invalid, quoted
from meshmq_node.delivery.retained_delivery import RetainedDelivery
from meshmq_node.protocols.mqtt import packets
from meshmq_node.protocols.mqtt.active_subscriptions import SLICE_FILTERS, ActiveSubscriptions
from meshmq_node.protocols.mqtt.client import Client
from meshmq_node.protocols.mqtt.packets import forbidden
from meshmq_node.statemachine import work
from meshmq_node.statemachine.effects import Result, Subscribed
from meshmq_node.statemachine.mqtt import commands, filters
from meshmq_node.statemachine.mqtt.commands import Subscription
from meshmq_node.statemachine.mqtt.filters import Filter
from meshmq_node.statemachine.mqtt.session_table import MqttSession
from meshmq_node.statemachine.problems import too_many

log = structlog.get_logger()

_UNANSWERED_MAX = 64


@dataclass(slots=True)
class _Subscribing:
    """A SUBSCRIBE, and what has come of its filters so far."""

    packet: packets.Subscribe
    results: list[int | Problem]
    deliveries: list[RetainedDelivery]


class Subscriptions:
    __slots__ = ("_active", "_client", "_has_logged_refusal", "_unanswered")

    def __init__(self, client: Client, active: ActiveSubscriptions) -> None:
        self._client = client
        self._active = active
        self._unanswered = 0  # SUBSCRIBE packets that wait for other sites before their SUBACK.
        self._has_logged_refusal = False  # Only the first is logged, so no client floods the log.

    def restore(self, session: MqttSession, done: Callable[[Problem | None], None]) -> None:
        """Restore the session's ordinary filters. They get no messages before the CONNACK."""
        stored = reversed(session.subscriptions.values())
        left = [each for each in stored if not each.filter.startswith(filters.QUEUE_PREFIXES)]

        def restore_slice() -> bool:
            if self._active.is_closed:
                return False
            try:
                self._restore_filters([left.pop() for _ in range(min(len(left), SLICE_FILTERS))])
            except Refused as error:
                done(error.problem)
                return False
            if not left:
                done(None)
            return bool(left)

        if len(left) > SLICE_FILTERS:
            self._client.gateway.sessions.run_in_slices(restore_slice)
        else:
            restore_slice()

    def resume(self, session: MqttSession) -> None:
        """Consume the session's queues again, after `restore` and the CONNACK. Raises Refused."""
        self._active.resume_session_queue(session)
        stored = session.subscriptions.values()
        self._restore_filters(
            [each for each in stored if each.filter.startswith(filters.QUEUE_PREFIXES)]
        )

    def subscribe(self, packet: packets.Subscribe) -> None:
        """Handle a SUBSCRIBE. Raises Violation.

        The client's next packet waits until the log has the subscriptions, so that the client can
        publish to them at once.
        """
        for each in packet.requests:
            if each.no_local and each.filter.startswith(filters.SHARE_PREFIX):
                raise forbidden("No Local on a shared subscription")
        self._client.hold()
        self._subscribe_slice(_Subscribing(packet, [], []))

    def unsubscribe(self, packet: packets.Unsubscribe) -> None:
        client, existed = self._client, []
        texts = [text for text in dict.fromkeys(packet.filters) if self._active.has(text)]
        needs_log = any(map(self._active.is_queued, texts))
        for text in packet.filters:
            existed.append(self._active.has(text))
            self._active.remove(text)
        answer = client.dialect.unsuback(packet.id, existed)
        command = commands.Unsubscribe(client.attachment.client, texts)
        if self._can_wait(needs_log):
            client.commit(command, lambda _: client.socket.write(answer))
        else:
            self._log_later(command)
            client.socket.write(answer)

    def _restore_filters(self, stored: list[Subscription]) -> None:
        """Raises Refused."""
        client, forbidden_now = self._client, []
        if (pause := client.gateway.access.pause(client.login)) is not None:
            # Otherwise a pause would look like lost rights, and remove every subscription.
            raise Refused(pause)
        for subscription in stored:
            client.gateway.count_work(work.RESUME_NS)
            try:
                self._check(filters.parse(subscription.filter), subscription.qos)
            except Refused:  # The filter was allowed when it was made, so it is dropped, not fatal.
                forbidden_now.append(subscription.filter)
            else:
                self._active.add(subscription)
        self._remove_from_log(forbidden_now)

    def _remove_from_log(self, texts: list[str]) -> None:
        """Remove filters in one command, since each command may rebuild the session's queue."""
        if texts:
            self._log_later(commands.Unsubscribe(self._client.attachment.client, texts))

    def _subscribe_slice(self, progress: _Subscribing) -> None:
        client, packet, start = self._client, progress.packet, len(progress.results)
        requests = enumerate(packet.requests[start : start + SLICE_FILTERS], start)
        validated = [self._validate(each, packet.identifier, at) for at, each in requests]
        wanted = [each for each in validated if isinstance(each, Subscription)]
        for each in wanted:
            is_queued = self._active.has_shared_queue(each.filter)
            if not each.qos and is_queued and filters.parse(each.filter).group:
                self._active.remove(each.filter)  # The group's queue may end with this.
        command = commands.Subscribe(client.attachment.client, wanted)
        needs_log = any(each.qos for each in wanted)
        if self._can_wait(needs_log):
            client.commit(command, partial(self._subscribed, progress, validated))
        else:
            self._log_later(command)
            self._subscribed(progress, validated, Subscribed([None] * len(wanted), 0))

    def _can_wait(self, needs_log: bool) -> bool:
        """Whether to wait for the log before answering.

        Without a quorum, direct subscriptions in a session that is not persistent take effect at
        once.
        """
        return needs_log or self._client.is_persistent or self._client.gateway.has_quorum

    def _log_later(self, command: commands.MqttCommand) -> None:
        gateway = self._client.gateway
        if gateway.has_quorum or not gateway.is_full(self._client.login.client):
            gateway.sessions.submit(self._client.attachment, command)

    def _validate(
        self, request: packets.Request, identifier: int, at: int
    ) -> Subscription | Problem:
        # Counting the work lets the node send its heartbeats during a long packet.
        self._client.gateway.count_work(work.RESUME_NS)
        if at >= self._active.filters_max:
            return too_many("filters in a session", self._active.filters_max)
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
        self._active.check_room(parsed)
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

    def _subscribed(
        self, progress: _Subscribing, validated: list[Subscription | Problem], result: Result
    ) -> None:
        if not isinstance(result, Subscribed):
            return
        packet, results, deliveries = progress.packet, progress.results, progress.deliveries
        refusals, refused_here = iter(result.refusals), []
        session = self._client.gateway.sessions.find(self._client.attachment.client)
        requests = packet.requests[len(results) : len(results) + len(validated)]
        for request, each in zip(requests, validated, strict=True):
            if isinstance(each, Problem):
                results.append(each)
            elif refusal := next(refusals):
                results.append(refusal)
            else:
                search = request.retain_handling == 0 or not self._active.has(each.filter)
                stored = session.subscriptions.get(each.filter) if session else None
                try:
                    # Reuse the stored object, to save memory.
                    self._active.add(stored if stored and stored == each else each)
                    if search and each.wants_retained:
                        deliveries.append(
                            self._active.new_retained_delivery(each, "", result.serial)
                        )
                    results.append(each.qos)
                except Refused as error:
                    results.append(error.problem)
                    self._active.remove(each.filter)
                    refused_here.append(each.filter)
        self._remove_from_log([text for text in refused_here if not self._active.has(text)])
        if len(results) < len(packet.requests):
            self._subscribe_slice(progress)
            return
        answer = partial(self._answer, self._client.dialect.suback(packet.id, results), deliveries)
        self._unanswered += 1
        self._client.gateway.reach_sites(partial(self._catch_up, answer, deliveries))
        if self._unanswered < _UNANSWERED_MAX:
            self._client.release()

    def _catch_up(self, answer: "partial[None]", deliveries: list[RetainedDelivery]) -> None:
        """Catch up with the log before searching for a direct subscription's retained messages.

        Another node may have retained a message before it knew of the subscription.
        """
        client = self._client
        gateway = client.gateway
        if gateway.has_peers and gateway.has_quorum and any(each.sink for each in deliveries):
            gateway.flush(client.login, lambda _: answer())
        else:
            answer()

    def _answer(self, suback: bytes, deliveries: list[RetainedDelivery]) -> None:
        client = self._client
        client.socket.write(suback)
        for delivery in deliveries:
            self._active.start_retained_delivery(delivery)
        self._unanswered -= 1
        if self._unanswered == _UNANSWERED_MAX - 1:
            client.release()

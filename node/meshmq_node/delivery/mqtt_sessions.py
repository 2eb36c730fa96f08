"""The MQTT sessions that are connected to this node, and the leader's tasks for all sessions."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count, islice

import structlog

from meshmq.envelope import Stamp, topic_of
from meshmq.errors import Problem
from meshmq_mesh.router import Router
from meshmq_node.cluster import costs
from meshmq_node.cluster.admission import ClientKey
from meshmq_node.cluster.batching import Batcher
from meshmq_node.cluster.membership import MembershipManager
from meshmq_node.cluster.message_reader import MessageReader
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.cluster.propagation_barrier import PropagationBarrier
from meshmq_node.delivery.fan_out import FanOut
from meshmq_node.delivery.retained_delivery import RetainedDeliveries
from meshmq_node.statemachine import work
from meshmq_node.statemachine.access.rights import may_not_publish
from meshmq_node.statemachine.commands import Barrier, Publish
from meshmq_node.statemachine.effects import (
    Published,
    Result,
    SessionEffect,
    SessionEnded,
    SessionLost,
)
from meshmq_node.statemachine.mqtt import commands, session_lifecycle
from meshmq_node.statemachine.mqtt.session_table import DueWill, MqttSession
from meshmq_node.statemachine.tenant import Tenant

log = structlog.get_logger()

_WILLS_IN_FLIGHT_MAX = 256


@dataclass(slots=True, eq=False)
class Attachment:
    """One connection's claim to a client id."""

    client: int
    tenant: str
    user: str
    client_id: str
    ended: Callable[[Problem], None]  # Called when the connection loses its session.
    may_ask_again: bool = True  # Until the client has been told that it is connected.

    @property
    def source(self) -> ClientKey:
        return self.tenant, self.client_id


class Sessions:
    def __init__(
        self,
        status: NodeStatus,
        batcher: Batcher,
        reader: MessageReader,
        membership_manager: MembershipManager,
        propagation: PropagationBarrier,
        fan_out: FanOut,
        router: Router,
    ) -> None:
        self.retained = RetainedDeliveries(batcher, reader, lambda: status.state, self.find)
        self.may_publish: Callable[[str, str, str], bool] = lambda tenant, user, topic: True
        self._status = status
        self._batcher = batcher
        self._membership_manager = membership_manager
        self._propagation = propagation
        self._fan_out = fan_out
        self._router = router
        self._numbers = count(1)
        self._attachments: dict[int, Attachment] = {}
        self._by_client_id: dict[tuple[str, str], Attachment] = {}
        self._wills: set[tuple[str, str]] = set()  # The wills whose commands are in flight.
        # Each site and tenant with a SendCopies in flight.
        self._copying: set[tuple[str, str]] = set()
        # The generations of the due wills that every node has had its chance to publish.
        self._unclaimed_wills: dict[tuple[str, str], int] = {}
        self._is_polling_nodes = False
        self._sliced: deque[Callable[[], bool]] = deque()
        self._started_at = status.clock.now
        self._connected_counts: dict[str, int] = {}  # By tenant.
        self._counted_at_s = 0

    @property
    def uptime_s(self) -> int:
        return int(self._status.clock.now - self._started_at)

    def connected_count(self, tenant: Tenant) -> int:
        """The count may be a second old, because making it visits every session."""
        if self._counted_at_s != self.uptime_s:
            self._connected_counts, self._counted_at_s = {}, self.uptime_s
        if tenant.name not in self._connected_counts:
            connected = [each for each in tenant.mqtt.sessions.values() if each.node]
            self._connected_counts[tenant.name] = len(connected)
        return self._connected_counts[tenant.name]

    def new_client_id(self) -> str:
        return f"{self._status.me.id}-{self._status.me.starts}-{next(self._numbers)}"

    def attach(
        self, tenant: str, user: str, client_id: str, ended: Callable[[Problem], None]
    ) -> Attachment:
        """Claim a client id.

        Another connection with that id on this node is ended at once, which needs no quorum.
        """
        if (old := self._by_client_id.get((tenant, client_id))) is not None:
            old.ended(session_lifecycle.TAKEN_OVER)
        attachment = Attachment(next(self._numbers), tenant, user, client_id, ended)
        self._attachments[attachment.client] = self._by_client_id[tenant, client_id] = attachment
        return attachment

    def open(
        self,
        attachment: Attachment,
        clean_start: bool,
        expiry_ms: int,
        will: commands.Will | None,
        done: Callable[[MqttSession, bool], None],
    ) -> None:
        """Open the session in the log. `done` gets it, and whether it existed before.

        If opening fails, the attachment ends.
        """
        key = attachment.tenant, attachment.client_id

        def finish(is_present: bool) -> None:
            if attachment.client in self._attachments and (found := self.find(attachment.client)):
                done(found, is_present)

        def opened(result: Result) -> None:
            if result == session_lifecycle.OVERTAKEN and attachment.may_ask_again:
                self.open(attachment, clean_start, expiry_ms, will, done)
            elif isinstance(result, Problem):
                attachment.ended(result)
            elif (due := self._status.state.due_wills.get(key)) is not None:
                # Publish the previous connection's will first. If that were left to the leader, an
                # old "offline" message could follow this connection's "online".
                self._publish_will(key, due, lambda: finish(bool(result)))
            else:
                finish(bool(result))

        state = self._status.state
        # If the tenant is gone, the command will fail.
        tenant = state.tenants.get(attachment.tenant)
        held = tenant.mqtt.sessions.get(attachment.client_id) if tenant else None
        seen = max(self._status.clock.wall_ms, state.now_ms), held.generation if held else 0
        who = attachment.client, attachment.tenant, attachment.user, attachment.client_id
        command = commands.Open(*who, *seen, clean_start, expiry_ms, will)
        self._batcher.submit(
            command,
            lambda result: opened(result) if who[0] in self._attachments else None,
            _ending_ns(held) if clean_start else _resuming_ns(held),
            source=attachment.source,
        )

    def close(self, attachment: Attachment, expiry_ms: int | None, *, drops_will: bool) -> None:
        if self._attachments.pop(attachment.client, None) is not None:
            del self._by_client_id[attachment.tenant, attachment.client_id]
            command = commands.Close(attachment.client, expiry_ms, drops_will)
            session = self.find(attachment.client)
            is_ending = session and not (session.expiry_ms if expiry_ms is None else expiry_ms)
            cost_ns = _ending_ns(session) if is_ending else work.QUEUE_NS
            generation = session.generation if session and not drops_will else 0
            closed = partial(self._publish_own_will, attachment.source, generation)
            self._batcher.submit(command, closed, cost_ns, source=attachment.source)

    def _publish_own_will(self, key: tuple[str, str], generation: int, _: Result) -> None:
        """Publish a will from the client's node, so that it follows the client's other messages."""
        due = self._status.state.due_wills.get(key)
        if due is not None and due.generation == generation and key not in self._wills:
            self._publish_will(key, due, lambda: None)

    def submit(
        self,
        attachment: Attachment,
        command: commands.MqttCommand | Barrier,
        done: Callable[[Result], None] | None = None,
    ) -> None:
        """`done` is called only if the command succeeds and the attachment has not ended."""

        def applied(result: Result) -> None:
            if attachment.client not in self._attachments:
                return
            if isinstance(result, Problem):
                attachment.ended(result)
            elif done is not None:
                done(result)

        cost_ns = _cost_ns(self.find(attachment.client), command)
        self._batcher.submit(command, applied, cost_ns, source=attachment.source)

    def find(self, client: int) -> MqttSession | None:
        """The session that a connection has, as far as this node has applied the log."""
        boot = self._status.state.boots.get(self._status.me.id)
        return boot.clients.get(client) if boot and boot.number == self._batcher.boot else None

    def perform(self, effect: SessionEffect) -> None:
        if isinstance(effect, SessionLost):
            if (attachment := self._attachments.get(effect.client)) is not None:
                attachment.ended(effect.problem)
        elif not isinstance(effect, SessionEnded):
            self.retained.copies_arrived(effect.tenant, effect.topics)
        elif self._batcher.has_caught_up:  # Otherwise the node is replaying old entries of its log.
            facts = {"tenant": effect.tenant, "client_id": effect.client_id, "cause": effect.cause}
            write = log.warning if effect.count or effect.dead_lettered else log.info
            counts = {"discarded_messages": effect.count, "dead_lettered": effect.dead_lettered}
            write("ended an MQTT session", **facts, **counts)

    def abandon(self) -> None:
        """Call when a new boot starts: the site ends every connection of the previous boot."""
        for attachment in list(self._attachments.values()):
            attachment.ended(session_lifecycle.CUT_OFF)

    def run_in_slices(self, do_slice: Callable[[], bool]) -> None:
        """Call `do_slice` once in each step, until it returns False.

        Tasks run one after another, so an old connection's filters are removed before the new
        connection's are added.
        """
        self._sliced.append(do_slice)

    def step(self) -> bool:
        """Returns whether more could be done at once."""
        if self._sliced and not self._sliced[0]():
            self._sliced.popleft()
        return self.retained.step() or bool(self._sliced)

    def lead(self) -> None:
        """As the leader, publish due wills and send retained messages to the sites that need them.

        This works from the current state, so a new leader continues whatever was left undone.
        """
        state = self._status.state
        if self._batcher.is_full():
            return
        for key, due in islice(state.due_wills.items(), _WILLS_IN_FLIGHT_MAX):
            if key in self._wills or self._batcher.is_full(key):
                continue
            if (
                self._unclaimed_wills.get(key) == due.generation
                or not self._membership_manager.admitted
            ):
                self._publish_will(key, due, lambda: None)
            else:
                self._poll_nodes()
        if not state.due_wills:
            self._unclaimed_wills.clear()
        for site in state.sites.values():
            for tenant in site.owed:
                # Send one lot at a time, so that a site which keeps asking cannot fill its outbox.
                outbox = site.outboxes.get(tenant)
                if (site.name, tenant) not in self._copying and not (outbox and outbox.has_copies):
                    self._send_copies(site.name, tenant)

    def _poll_nodes(self) -> None:
        """Wait until the running nodes have applied the log this far, before publishing due wills.

        A will must not overtake messages that the client's node has yet to send to subscribers.
        """
        if self._is_polling_nodes:
            return
        self._is_polling_nodes = True
        generations = {key: due.generation for key, due in self._status.state.due_wills.items()}

        def caught_up() -> None:
            self._unclaimed_wills, self._is_polling_nodes = generations, False

        self._propagation.wait(self._status.applied_index, caught_up)

    def _send_copies(self, site: str, tenant: str) -> None:
        self._copying.add((site, tenant))
        command = commands.SendCopies(site, tenant)
        self._batcher.submit_as_leader(command, lambda _: self._copying.discard((site, tenant)))

    def _publish_will(self, key: tuple[str, str], due: DueWill, done: Callable[[], None]) -> None:
        (tenant, client_id), envelopes = key, [due.will.envelope]

        topic = topic_of(due.will.envelope).decode()
        refusal = None if self.may_publish(tenant, due.user, topic) else may_not_publish(topic)

        def published(result: Result) -> None:
            self._wills.discard(key)
            if isinstance(result, Published) and refusal is None:
                outcome = result.outcomes[0]
                if outcome.problem is not None:
                    log.warning("stored no will", client_id=client_id, reason=str(outcome.problem))
                where = outcome.incarnation, outcome.index, outcome.ordinal
                stamp = Stamp(*where, result.time_ms, due.user, client_id)
                self._fan_out.deliver(tenant, stamp, envelopes)
                self._router.publish(tenant, stamp, envelopes)
            done()

        self._wills.add(key)
        sender = commands.Sender(retain=due.will.retain, will=due.generation)
        self._batcher.submit(
            Publish(tenant, due.user, client_id, envelopes, refusal=refusal, sender=sender),
            published,
            costs.split(self._status.state.tenants.get(tenant), envelopes)[0][1],
            source=key,
        )


def _ending_ns(session: MqttSession | None) -> int:
    return work.QUEUE_NS + len(session.subscriptions) * work.SUBSCRIPTION_NS if session else 0


def _resuming_ns(session: MqttSession | None) -> int:
    return len(session.subscriptions) * work.RESUME_NS if session else 0


def _cost_ns(session: MqttSession | None, command: commands.MqttCommand | Barrier) -> int:
    """Estimate a command's cost. Removing a filter rebuilds the queue from the other filters."""
    if isinstance(command, commands.Subscribe):
        texts = [each.filter for each in command.subscriptions]
        dropped = [each.filter for each in command.subscriptions if not each.qos]
    elif isinstance(command, commands.Unsubscribe):
        texts = dropped = command.filters
    else:
        return 0
    rebuild_ns = _ending_ns(session) if session and session.queues_any(dropped) else 0
    return work.QUEUE_NS + len(texts) * work.SUBSCRIPTION_NS + rebuild_ns

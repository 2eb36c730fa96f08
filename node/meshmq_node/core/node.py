"""`Core`: a whole node with no I/O, which builds the node's parts and steps them in order.

Input arrives through method calls. Output leaves as frames for the network, jobs for disk workers,
and callbacks. The core never waits or reads a real clock, so server/event_loop.py can drive it with
real sockets and files, and the simulator with fake ones. Call `step` after any input, and again at
`due_at`.

A persistent message passes through these parts:

- `batcher` (cluster/) takes the gateway's command, and `_propose` sends it to the leader.
- `replica` (meshmq_consensus) stores it in the log of a majority of the site's nodes.
- `machine` (statemachine/) applies it on every node, which puts the message in its queues. `_apply`
  hands the resulting effects to the other parts.
- `consumers` (delivery/) reads the message back through `reader`, and sends it to clients.
- `LeaderTasks` forwards it to other sites (federation/), on the leader only.

A direct message skips the log: `fan_out` offers it to this node's subscribers, and `router` sends
it to other nodes. Start reading at `Core.step` and `Core._step_all`.
"""

import contextlib
from collections.abc import Callable
from math import inf
from random import Random
from typing import Final

import msgspec
import structlog

from meshmq.envelope import Stamp
from meshmq.errors import InvalidInput
from meshmq_consensus import messages
from meshmq_consensus.disk import BackgroundWorker
from meshmq_consensus.records import Damaged
from meshmq_consensus.replica import Replica
from meshmq_consensus.snapshot import Snapshot
from meshmq_consensus.store import Store
from meshmq_mesh import frames
from meshmq_mesh.ingress import Ingress
from meshmq_mesh.link_state import LinkStateDatabase
from meshmq_mesh.network import Network, Peer, Plane
from meshmq_mesh.router import Router
from meshmq_mesh.versions import NEWEST
from meshmq_node.base.context import Clock
from meshmq_node.base.memory import MemoryBudget
from meshmq_node.cluster import site_frames, upgrades
from meshmq_node.cluster.admission import HEAVY_NS, ClientKey
from meshmq_node.cluster.batching import Batcher
from meshmq_node.cluster.fencing import Fencing
from meshmq_node.cluster.founding import NodeAddresses
from meshmq_node.cluster.identity import Identity
from meshmq_node.cluster.log_view import LogView
from meshmq_node.cluster.membership import MembershipManager
from meshmq_node.cluster.message_reader import MessageReader
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.cluster.pacing import Pacing
from meshmq_node.cluster.propagation_barrier import PropagationBarrier
from meshmq_node.cluster.site_frames import Presence, WallClock
from meshmq_node.cluster.standby.standby import Standby
from meshmq_node.cluster.standby.takeover import Takeover
from meshmq_node.core.leader_tasks import LeaderTasks
from meshmq_node.core.peer_frames import PeerFrames
from meshmq_node.core.snapshots import Snapshots
from meshmq_node.delivery.consumers import Consumers
from meshmq_node.delivery.fan_out import FanOut
from meshmq_node.delivery.mqtt_sessions import Sessions
from meshmq_node.delivery.scanning.jobs import Jobs
from meshmq_node.delivery.subscribers import Subscribers
from meshmq_node.federation.remote_queues.service import RemoteQueues
from meshmq_node.federation.tracing.tracer import Tracer
from meshmq_node.statemachine import effects, work
from meshmq_node.statemachine.apply import skipped_entries
from meshmq_node.statemachine.entries import open_entry
from meshmq_node.statemachine.machine import Machine
from meshmq_node.statemachine.state import State

log = structlog.get_logger()

_TICK_S: Final = 0.1  # The longest gap between full steps, so that parts with no timer can poll.
# How often peers get this node's wall clock, which a new leader needs.
_CLOCK_INTERVAL_S: Final = 1.0
_STALL_S: Final = 0.2  # A longer gap between two steps means that the node was not listening.
_APPLY_NS: Final = 10_000_000  # The budget for applying entries in one step.
# A node that is behind multiplies that budget by this, and so reads less from clients.
_BEHIND_FACTOR: Final = 5
# Boot numbers must rise across restarts, but only the count of starts is stored. Each start
# therefore gets a range of this many, and uses one more of them for each snapshot that it installs.
_BOOTS_PER_START: Final = 2**24

_CONSENSUS: Final = Plane.CONSENSUS
_encode: Final = msgspec.msgpack.Encoder().encode


class Core:
    def __init__(
        self,
        me: Identity,
        addresses: NodeAddresses,
        store: Store,
        loaded: Snapshot | None,
        network: Network,
        clock: Clock,
        random: Random,
        searcher: BackgroundWorker,
        memory: MemoryBudget | None = None,
    ) -> None:
        self.me = me
        self.clock = clock
        self.memory = memory or MemoryBudget()
        self.work = work.Work()
        self.work.keep_alive = self._send_keep_alives
        self.due_at = clock.now
        self.damage: Damaged | None = None  # Damage found outside a step. The next step raises it.
        self.machine = Machine(State(), me.id, me.starts * _BOOTS_PER_START)
        self.machine.state.work = self.work
        self.view = LogView(clock, lambda: self.state, lambda: self.replica.applied_index)
        self.batcher = Batcher(me.id, self.machine.boot, self.view, self.memory.log)
        self.replica = Replica(me.id, store, self._install, random, clock.now)
        advert = frames.Advert(me.id, (me.starts, 0), me.name, me.site, me.incarnation, ())
        self.link_state = LinkStateDatabase(advert, network)
        self.router = Router(self.link_state, network, self)
        self.reader = MessageReader(
            self.replica.read, lambda index: self.state.incarnation_at(index)
        )
        self.tracer = Tracer(lambda: self.state, self.router, self.reader, searcher)
        self.fencing = Fencing(me, self.replica, self.link_state, lambda: self.state)
        self.membership_manager = MembershipManager(
            me, addresses, self.replica, network, clock, self.fencing, self
        )
        self.status = NodeStatus(
            me,
            clock,
            self.machine,
            self.replica,
            self.view,
            self.membership_manager,
            self.link_state,
            self.fencing,
        )
        takeover = Takeover(self.status, self.replica, self.fencing, random)
        self.standby = Standby(
            self.status, self.replica, self.membership_manager, network, takeover
        )
        self.upgrade = upgrades.Upgrade(self.membership_manager, self.replica, lambda: self.state)
        self.propagation = PropagationBarrier(
            self.replica,
            self.link_state,
            self.membership_manager,
            network,
            clock,
            lambda: self.state,
            lambda: self.status.has_quorum,
        )
        self.subscribers = Subscribers(self.link_state)
        self.fan_out = FanOut(self.subscribers, self.memory.direct)
        self.pacing = Pacing(
            self.batcher.admission,
            self.replica,
            self.membership_manager,
            network,
            clock,
            lambda: self.state,
            self.propagation,
        )
        self.consumers = Consumers(
            self.batcher,
            self.reader,
            lambda: self.state,
            lambda done: self.propagation.wait(self.replica.applied_index, done),
        )
        self.remote_queues = RemoteQueues(
            self.status, self.router, self.batcher, self.reader, self.consumers
        )
        self.jobs = Jobs(self.reader)
        self.sessions = Sessions(
            self.status,
            self.batcher,
            self.reader,
            self.membership_manager,
            self.propagation,
            self.fan_out,
            self.router,
        )
        self._snapshots = Snapshots(
            me, self.machine, self.replica, self.fencing, self.pacing, self.work
        )
        self._network = network
        self._ingress = Ingress(self.link_state, self.router, network)
        self._has_export_policy = False
        self._leader_tasks = LeaderTasks(
            self.status,
            self.replica,
            self.membership_manager,
            self.upgrade,
            self.batcher,
            self.reader,
            self.propagation,
            self.router,
            self.sessions,
        )
        self.peer_frames = PeerFrames(
            clock,
            self.replica,
            self._ingress,
            self.membership_manager,
            self._leader_tasks,
            self.propagation,
            self.pacing,
            self.standby,
        )
        # The layers above the core set these hooks. Each of `step_hooks` is called in every full
        # step.
        self.step_hooks: list[Callable[[], None]] = []
        self.on_traffic_frame: Callable[[frames.SiteToSite], None] = lambda _: None
        self.step_rules: Callable[[], float] = lambda: inf  # Returns when the rules are next due.
        self.on_applied: Callable[[int, bytes], None] | None = None  # Lets tests compare replicas.
        # Writes frames out in the middle of a step.
        self.flush_peers: Callable[[], None] = lambda: None
        self.is_site_backed_up: Callable[[], bool] = lambda: False
        # The publishers that sent direct messages to other nodes while the site was backed up.
        self.throttled_publishers: set[ClientKey] = set()
        self._last_leader: str | None = None
        self._clock_at = clock.now
        # The leader, the term, and whether the node was catching up, as of the last full step.
        self._leadership: tuple[str | None, int, bool] = None, 0, False
        if loaded is not None:
            self._snapshots.load(loaded, self.batcher.boot)

    @property
    def state(self) -> State:
        return self.machine.state

    @property
    def leader(self) -> str | None:
        return self.replica.leader

    def peer_up(self, peer: Peer) -> None:
        if peer.is_link:
            self._ingress.link_up(peer.id)
        else:
            self.membership_manager.peer_up(peer)

    def peer_down(self, peer: str) -> None:
        self.peer_dismissed(peer)
        self.membership_manager.peer_down(peer)

    def peer_dismissed(self, peer: str) -> None:
        self.replica.now = self.clock.now
        if peer in self.membership_manager.admitted:
            self._leader_tasks.down_since[peer] = self.clock.now
        self.replica.disconnected(peer)
        self._ingress.peer_down(peer)
        self.propagation.peer_down(peer)
        self.standby.peer_down(peer)
        self._leader_tasks.log_clock.forget(peer)

    def report_damage(self, damage: Damaged) -> None:
        """Record damage that a read outside a step has met, so that the next step raises it."""
        self.damage = damage

    def deliver_direct(self, tenant: str, stamp: Stamp, envelopes: list[bytes], share: str) -> None:
        if share:
            self.fan_out.deliver_shared(tenant, share, stamp, envelopes)
        else:
            self.fan_out.deliver(tenant, stamp, envelopes)

    def deliver_site_to_site(self, frame: frames.SiteToSite) -> None:
        if frame.subject is frames.Subject.TRACING:
            with contextlib.suppress(InvalidInput):  # The neighbour only relayed it.
                self.tracer.receive(frame)
        elif frame.subject is frames.Subject.QUEUES:
            with contextlib.suppress(InvalidInput):
                self.remote_queues.receive(frame)
        elif frame.subject is frames.Subject.TRAFFIC:
            self.on_traffic_frame(frame)
        elif self._leader_tasks.forwarder is not None:
            self._leader_tasks.forwarder.receive(
                frame, has_disk_room=self.membership_manager.full_disk is None
            )

    def step(self, *, has_client_input: bool = True) -> None:
        """Act on all input since the last step, and set `due_at`.

        `has_client_input` is false when only peer frames and disk syncs have arrived. Most such
        steps only replicate entries, or follow direct messages that this node merely relayed, so
        they skip everything above the log.
        """
        replica, now = self.replica, self.clock.now
        replica.now = now
        if self.damage is not None:
            raise self.damage
        if (stall_s := now - self.status.stepped_at - _STALL_S) > 0:
            replica.discount_stall(stall_s)
        self.status.stepped_at = now
        self.work.begin()
        has_input = has_client_input or self.peer_frames.needs_full_step
        has_input |= self.me.incarnation != self.link_state.own.incarnation
        is_quiet = not has_input and now < self.due_at and not self.memory.direct.used
        if not is_quiet:
            self.membership_manager.step()
            self._open_links()
        if self.me.fenced_by is not None:
            self.status.leader_seen_at, self.due_at = -inf, now + _TICK_S
            return
        replica.advance()
        leadership = replica.leader, replica.log.term, replica.is_catching_up
        if is_quiet and leadership == self._leadership and not replica.has_unapplied:
            self._step_replica()
        else:
            self._leadership, self.peer_frames.needs_full_step = leadership, False
            self._step_all(now)

    def _open_links(self) -> None:
        self.fencing.step()
        self._ingress.open(self.me.incarnation, self.status.is_isolated)

    def _step_replica(self) -> None:
        self._send(self.replica.step())

    def _send(self, outgoing: list[tuple[str, messages.Message]]) -> None:
        last: messages.Message | None = None
        payload = b""
        for peer, message in outgoing:
            if message != last:  # Followers that keep up are sent the same entries.
                last, payload = message, _encode(message)
            self._network.send(peer, _CONSENSUS, payload, urgent=type(message) in messages.URGENT)

    def _send_keep_alives(self) -> None:
        """Send heartbeats during long work that cannot be split, so that peers do not time out."""
        self._send(self.replica.keep_alive_messages())
        if self.batcher.has_caught_up:
            self.pacing.say_behind(is_stalled=True)
        self.flush_peers()

    def _apply_slice(self) -> None:
        if not self.replica.has_unapplied:
            return
        factor = _BEHIND_FACTOR if self.pacing.is_behind else 1
        limit_ns = self.work.done_ns + _APPLY_NS * factor
        for index, entry in self.replica.take_committed(factor):
            self._apply(index, entry)
            if self.work.done_ns >= limit_ns:
                return

    def _step_all(self, now: float) -> None:
        replica = self.replica
        self._apply_slice()
        self.view.learn_time()
        if self.state.version > self.me.version:
            self.upgrade.mark_folder()
        self._snapshots.take_if_due()
        self.standby.step()
        self._watch_leader()
        for hook in self.step_hooks:
            hook()
        has_more = self.remote_queues.step()
        has_more |= self.fan_out.step() | self.consumers.pump() | self.jobs.step()
        rules_due_at = self.step_rules()
        self._step_mesh()
        self.remote_queues.flush()
        self.propagation.step()
        has_more |= self.sessions.step()
        has_more |= self._leader_tasks.step()
        pacing_due_at = self.pacing.step(has_caught_up=self.batcher.has_caught_up)
        batch_due_at = min(pacing_due_at, self._propose())
        self._step_replica()
        if now >= self._clock_at:
            self._clock_at = now + _CLOCK_INTERVAL_S
            self.reader.forget_large()
            for peer in self.membership_manager.admitted:
                site_frames.send(self._network, peer, WallClock(self.clock.wall_ms))
        has_more |= replica.has_unapplied or self.propagation.has_work or rules_due_at <= now
        due_at = min(replica.due_at, rules_due_at, batch_due_at, self._leader_tasks.due_at)
        if self.throttled_publishers and self.is_site_backed_up():
            due_at = now  # No event reports that a socket has drained, so poll.
        else:
            self.throttled_publishers.clear()
        self.due_at = now if has_more else min(max(due_at, now + 0.002), now + _TICK_S)

    def _step_mesh(self) -> None:
        # The export policy may have changed while this node was away, so no message crosses to
        # another site until the node has caught up.
        if self._has_export_policy or self.batcher.has_caught_up:
            self._has_export_policy = True
            self.router.set_policy(self.state.remote_sites.policy)
        leader_term = self.replica.leading.term if self.replica.leading else 0
        own, is_standby = self.link_state.own, self.status.is_standby
        if leader_term != own.leads or is_standby != own.is_standby:
            self.link_state.advertise(leads=leader_term, is_standby=is_standby)
        self.link_state.step(self.clock.now)

    def skipped_entries(self) -> tuple[int, ...]:
        return tuple(self.state.skipped)

    def site_version(self) -> int:
        return self.state.version

    def why_refused(self, name: str, presence: Presence) -> str:
        return upgrades.why_refused(self.state, self.replica.applied_index, name, presence)

    def peer_admitted(self, peer: str, presence: Presence) -> None:
        self._open_links()
        self._leader_tasks.down_since.pop(peer, None)
        self.replica.connected(peer)
        self.link_state.set_version(peer, min(presence.versions[1], NEWEST))
        self.link_state.neighbour_up(peer)
        self.batcher.rewind()
        site_frames.send(self._network, peer, WallClock(self.clock.wall_ms))

    def _install(self, snapshot: Snapshot) -> None:
        """Replace the state with the leader's snapshot.

        The effects of the entries that the snapshot covers are lost, so the node starts a new boot.
        """
        self.batcher.start_next_boot()
        self.state.clear_backlogs()
        self._snapshots.load(snapshot, self.batcher.boot)
        self.sessions.abandon()
        self.consumers.rebind(everyone=True)
        self.jobs.abandon()
        self._leader_tasks.forwarder = None
        if snapshot.state:
            log.info("caught up from the leader's snapshot", index=snapshot.header.index)

    def _apply(self, index: int, entry: bytes) -> None:
        time_ms, batch = open_entry(entry)
        self.work.add(work.ENTRY_NS)
        self.pacing.applied(batch.cost_ns)
        if batch.cost_ns > HEAVY_NS:
            # Tell followers of the commit now, so that all nodes stall at the same time.
            self._send_keep_alives()
        if self.consumers.bindings or (self._leader_tasks.forwarder and self.state.sites):
            self.reader.remember(index, time_ms, batch, len(entry))
        term = self.replica.log.term_at(index) or 0
        for effect in self.machine.apply(index, time_ms, batch, term):
            match effect:
                case effects.Answered():
                    if self.state.incarnation != self.me.incarnation:
                        self.fencing.doubt_inherited(effect.results)
                    self.batcher.answer(effect.results, self.clock.now)
                case effects.InterestChanged():
                    self._leader_tasks.interest_history.record(effect)
                case effects.SessionLost() | effects.SessionEnded() | effects.CopiesArrived():
                    self.sessions.perform(effect)
                case effects.ImportGap():
                    log.warning(
                        "another site no longer holds messages that this one has no record of",
                        peer_site=effect.site,
                        tenant=effect.tenant,
                        count=effect.count,
                        remedy="If this site's region was lost, run `meshmq standby salvage`.",
                    )
                case _:
                    self.consumers.perform(effect)
        if self.machine.skips and (index, term) in self.machine.skips:
            for action in skipped_entries.descriptions(self.state, [index]):
                log.warning("skipped part of an entry", action=action)
            # After a snapshot, no restart or new node has to apply the entry again.
            self.replica.is_snapshot_urgent = True
        if self.on_applied is not None:
            self.on_applied(index, entry)

    def _watch_leader(self) -> None:
        leader = self.leader
        if leader != self._last_leader:
            self._last_leader = leader
            member = self.replica.log.membership.find(leader)
            event = "new leader" if leader else "no leader"
            log.info(event, leader=member.name if member else leader, term=self.replica.log.term)
        problem, self.status.standby_problem = self.standby.why_blocked(), None
        if leader is not None and problem is None:
            self.status.leader_seen_at = self.clock.now
        elif not self.status.has_quorum:
            self.status.standby_problem = problem
            self.consumers.rebind(everyone=False)

    def _propose(self) -> float:
        """Send this node's batches to the leader. Returns when more will be due."""
        replica, leader = self.replica, self.leader
        if (
            leader is None
            or replica.is_catching_up
            or (replica.leading and not replica.may_propose)
        ):
            return inf
        self._leader_tasks.raise_version()
        for proposal in self.batcher.take_proposals(leader, replica.log.term, self.clock.now):
            if replica.leading:
                self._leader_tasks.append_proposal(self.me.id, proposal)
            else:
                site_frames.send(self._network, leader, proposal)
        return self.batcher.due_at

"""The leader's exchange with the other sites: status, durable subscriptions and messages.

Each site tells the others its "interest", which is its queues' subscriptions. A matching message
waits in an outbox, is sent as an `Export`, and is released once the destination's `Status` shows it
committed. A `Forwarder` lasts for one term.
"""

from dataclasses import dataclass, field
from functools import partial
from math import inf

import msgspec
import structlog

from meshmq import topics, wire
from meshmq.envelope import Stamp
from meshmq.errors import InvalidInput, invalid
from meshmq_mesh import remote_checks
from meshmq_mesh.frames import Origin, SiteToSite, Subject
from meshmq_mesh.router import Router
from meshmq_mesh.topology import SiteRoute
from meshmq_node.base.context import Clock
from meshmq_node.cluster import costs
from meshmq_node.cluster.admission import SITE
from meshmq_node.cluster.batching import Batcher
from meshmq_node.cluster.message_reader import WORK_PER_STEP, MessageReader
from meshmq_node.cluster.propagation_barrier import PropagationBarrier
from meshmq_node.federation import forwarding_frames
from meshmq_node.federation.exporter import Exporter
from meshmq_node.federation.forwarding_frames import Content, Export, InterestPiece, Status
from meshmq_node.federation.interest import InterestHistory, InterestSender
from meshmq_node.federation.outbox_sweeper import Sweeper
from meshmq_node.federation.reach import ReachReporter
from meshmq_node.federation.retirement_reports import RetirementReports
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.queues.kinds import QueueKind
from meshmq_node.statemachine.salvage.commands import OldStreamConfirmed
from meshmq_node.statemachine.sites.forwarding_flags import NO_FLAGS
from meshmq_node.statemachine.sites.remote_sites import Outbox, RemoteSite
from meshmq_node.statemachine.state import State
from meshmq_node.statemachine.work import SUBSCRIPTION_NS

log = structlog.get_logger()

_STATUS_INTERVAL_S = 1.0  # A status is also sent whenever it changes, or may have been lost.
# The longest that confirming a site's interest waits for retained messages to be copied to it.
_RETAINED_WAIT_S_MAX = 1.0
_RECLAIM_MESSAGES_MAX = 1024  # The most that one entry reclaims.
_NO_STAMP = Stamp("", 0, 0, 0, "", "")


@dataclass(slots=True)
class _SiteExchange:
    """The exchange with one incarnation of a site. A new leader can rebuild all of it."""

    incarnation: str
    route: SiteRoute
    received_status: Status | None = None
    imported: dict[tuple[str, str], int] = field(default_factory=dict)
    refused: dict[tuple[str, str], int] = field(default_factory=dict)
    old_streams: dict[tuple[str, str], int] = field(default_factory=dict)  # As last submitted.
    sent_status: Status | None = None
    status_sent_at: float = -inf
    interest: InterestSender = field(default_factory=InterestSender)
    held_version: int = -1  # The last InterestHeld submitted.
    propagating_index: int = -1
    # The other site's interest version, once all of this site's nodes have applied it.
    in_effect: tuple[str, int] | None = None
    interest_at: float = -inf  # When the other site's interest last changed.
    exporters: dict[str, Exporter] = field(default_factory=dict)
    # By tenant, for the imports that are in flight to the log: their stream, their end number, and
    # their count.
    imports_in_flight: dict[str, tuple[str, int, int]] = field(default_factory=dict)

    def import_answered(self, tenant: str, _: object) -> None:
        stream, end, unanswered = self.imports_in_flight.pop(tenant)
        if unanswered > 1:
            self.imports_in_flight[tenant] = stream, end, unanswered - 1


class Forwarder:
    def __init__(
        self,
        term: int,
        state: State,
        router: Router,
        batcher: Batcher,
        reader: MessageReader,
        history: InterestHistory,
        propagation: PropagationBarrier,
        clock: Clock,
    ) -> None:
        self.term = term
        self._state = state
        self._router = router
        self._batcher = batcher
        self._reader = reader
        self._history = history
        self._propagation = propagation
        self._clock = clock
        self._exchanges: dict[str, _SiteExchange] = {}
        self._sweeper = Sweeper(state, batcher, reader)
        self._retirement_reports = RetirementReports(state, batcher)
        self._tick_at = -inf
        self._reach = ReachReporter(state, batcher)

    def receive(self, frame: SiteToSite, *, has_disk_room: bool) -> None:
        exchange = self._exchanges.get(frame.origin.site)
        if exchange is None or exchange.incarnation != frame.origin.incarnation:
            return
        try:
            match content := wire.decode(forwarding_frames.decoder, frame.payload):
                case Status():
                    self._receive_status(exchange, content)
                    self._record_old_streams(exchange, frame.origin.site)
                case InterestPiece() if not self._batcher.has_no_memory(SITE[0]):
                    self._receive_interest(frame, content)
                case Export() if has_disk_room:
                    self._receive_export(exchange, frame.origin.site, content)
        except InvalidInput as error:
            log.warning("ignored a site's letter", peer_site=frame.origin.site, reason=str(error))

    def step(self) -> bool:
        """Returns whether more could be sent at once."""
        self._sweeper.step()
        self._reach.step(self._router.link_state.routes)
        routes, has_more = self._router.link_state.routes.sites, False
        self._exchanges = {
            name: exchange for name, exchange in self._exchanges.items() if name in routes
        }
        for name, route in routes.items():
            exchange = self._exchanges.get(name)
            if exchange is None or exchange.incarnation != route.incarnation:
                exchange = self._exchanges[name] = _SiteExchange(route.incarnation, route)
            if exchange.route != route:
                exchange.route = route
                self._rewind(exchange)
            site = self._state.sites.get(name) or RemoteSite(name)
            self._send_status(exchange, site)
            if exchange.received_status is not None:
                self._send_interest(exchange, site, exchange.received_status)
                has_more |= self._send_outboxes(exchange, site)
        if self._state.retirement is not None:
            statuses = {name: each.received_status for name, each in self._exchanges.items()}
            self._retirement_reports.step(statuses, self._clock.now)
        return has_more

    def _send(self, site: str, content: Content, origin: Origin | None = None) -> None:
        payload, urgent = msgspec.msgpack.encode(content), isinstance(content, Status)
        self._router.send_to_site(site, Subject.FORWARDING, payload, urgent=urgent, origin=origin)

    @staticmethod
    def _rewind(exchange: _SiteExchange) -> None:
        exchange.sent_status = None
        exchange.interest.rewind()
        for exporter in exchange.exporters.values():
            exporter.rewind()

    def _send_status(self, exchange: _SiteExchange, site: RemoteSite) -> None:
        if site.interest_index > exchange.propagating_index:
            # Before confirming the interest, wait until every node knows it. A direct message may
            # arrive at any node, which must then store it in an outbox.
            held = site.incarnation, site.interest_version
            exchange.propagating_index, exchange.in_effect = site.interest_index, None
            exchange.held_version, exchange.interest_at = -1, self._clock.now

            def in_effect() -> None:
                if held == (site.incarnation, site.interest_version):
                    exchange.in_effect = held

            self._propagation.wait(site.interest_index, in_effect)
        staged = 0, 0, 0
        if site.pieces and site.pieces[0].incarnation == exchange.incarnation:
            staged = site.pieces[0].base, site.pieces[0].version, len(site.pieces)
        imported = [(tenant, stream, end) for (tenant, stream), end in site.imported.items()]
        refused = [(tenant, stream, end) for (tenant, stream), end in site.refused.items()]
        now = self._clock.now
        # The other site's new subscribers wait for this confirmation, and should then find this
        # site's retained messages there.
        awaits_copies = now - exchange.interest_at < _RETAINED_WAIT_S_MAX and site.awaits_copies
        interest = None if awaits_copies else exchange.in_effect
        status = Status(
            self.term, interest, imported, exchange.received_status is None, staged, refused
        )
        status.outbox_depth = site.outbox_depth if site.is_retiring else None
        status.terms = dict(site.terms)
        if status != exchange.sent_status or now - exchange.status_sent_at >= _STATUS_INTERVAL_S:
            exchange.sent_status, exchange.status_sent_at = status, now
            self._send(site.name, status)

    def _receive_status(self, exchange: _SiteExchange, status: Status) -> None:
        if exchange.received_status is not None and status.term < exchange.received_status.term:
            return
        if (
            exchange.received_status is None
            or status.asks
            or status.term > exchange.received_status.term
        ):
            # The other site's leader is new, and has dropped whatever was in flight.
            self._rewind(exchange)
        exchange.received_status = status
        exchange.imported = {(tenant, stream): end for tenant, stream, end in status.imported}
        if self._state.version > 1:  # At version 1 exports carry no routing, so none is refused.
            exchange.refused = {(tenant, stream): end for tenant, stream, end in status.refused}

    def _record_old_streams(self, exchange: _SiteExchange, site: str) -> None:
        """Record what a site has had from earlier generations, so that salvage leaves that out."""
        ledger, status = self._state.salvage, exchange.received_status
        if status is None or not ledger.ended:
            return
        for key, end in exchange.imported.items():
            known = max(ledger.confirmed_end(site, *key), exchange.old_streams.get(key, 0))
            # What the site refused is still owed to the dead-letter queue.
            if key[1] in ledger.ended and end > known and key not in exchange.refused:
                exchange.old_streams[key] = end
                term = status.terms.get(key[1])
                self._batcher.submit_as_leader(OldStreamConfirmed(site, *key, end, term))

    def _send_interest(
        self, exchange: _SiteExchange, site: RemoteSite, received_status: Status
    ) -> None:
        if received_status.interest is None:
            return
        state, now = self._state, self._clock.now
        held = (
            received_status.interest[1] if received_status.interest[0] == state.incarnation else 0
        )
        if site.incarnation == exchange.incarnation and held not in (
            site.holds_version,
            exchange.held_version,
        ):
            exchange.held_version = held
            self._batcher.submit_as_leader(
                commands.InterestHeld(site.name, exchange.incarnation, held)
            )
        if not self._router.is_jammed(site.name):
            for piece in exchange.interest.take(
                self._history, state, held, received_status.staged, now
            ):
                self._send(site.name, piece)

    def _receive_interest(self, frame: SiteToSite, piece: InterestPiece) -> None:
        site = self._state.sites.get(frame.origin.site)
        if (
            site
            and site.incarnation == frame.origin.incarnation
            and piece.version <= site.interest_version
        ):
            return
        # An invalid subscription would otherwise enter the log, where every node would fail on it
        # at every start.
        for _, _, subscription in piece.added:
            topics.check_subscription(subscription, on_queue=True)
        origin = frame.origin.site, frame.origin.incarnation
        command = commands.SiteInterest(*origin, *msgspec.structs.astuple(piece))
        # The pieces before the last are only stored. They all take effect with the last.
        items = piece.piece * forwarding_frames.PIECE_ITEMS + len(piece.added) + len(piece.removed)
        cost_ns = items * SUBSCRIPTION_NS if piece.piece + 1 == piece.pieces else 0
        source = SITE[0], QueueKind.OUTBOX.queue_name(frame.origin.site)
        self._batcher.submit_as_leader(command, None, cost_ns, source)

    def _send_outboxes(self, exchange: _SiteExchange, site: RemoteSite) -> bool:
        has_more, now = False, self._clock.now
        policy, routes = self._state.remote_sites.policy, self._router.link_state.routes
        for tenant, outbox in site.outboxes.items():
            if (exporter := exchange.exporters.get(tenant)) is None:
                exporter = exchange.exporters[tenant] = Exporter(site.name, tenant)
            if outbox.lowest < outbox.forgotten_end:
                continue
            if outbox.is_empty:
                stream, first_number = outbox.streams[0]
                is_behind = exchange.imported.get((tenant, stream), first_number) < outbox.lowest
                if is_behind and (report := exporter.take_gap_report(outbox, now)) is not None:
                    self._send(site.name, report)
                continue
            self._release(exchange, site.name, tenant, outbox)
            if outbox.held_until_ms > self._state.now_ms:
                if now >= self._tick_at:  # The log's time passes only with its entries.
                    self._tick_at = now + _STATUS_INTERVAL_S
                    self._batcher.submit_as_leader(commands.Barrier())
                continue
            # Each outbox has a share of the step, so that a deep one holds up no other.
            work_max = self._reader.work + WORK_PER_STEP // len(self._exchanges) // len(
                site.outboxes
            )
            exporter.watch_path(policy, routes)
            while not self._router.is_jammed(site.name, exporter.path.origin):
                export = exporter.take_frame(outbox, self._reader, policy, routes, work_max, now)
                if export is None:
                    break
                export.term = self.term if export.stream == self._state.incarnation else 0
                self._send(site.name, export, exporter.path.origin)
                if self._reader.work >= work_max:
                    has_more = True
                    break
        return has_more

    def _release(self, exchange: _SiteExchange, site: str, tenant: str, outbox: Outbox) -> None:
        """Release what the destination has committed, after reclaiming what it refused.

        The refused messages come first in the stream.
        """
        exporter, (stream, stream_end) = exchange.exporters[tenant], outbox.oldest_stream()
        confirmed = max(outbox.lowest, min(exchange.imported.get((tenant, stream), 0), stream_end))
        exporter.confirm(confirmed, self._clock.now)
        refused = min(exchange.refused.get((tenant, stream), 0), confirmed)
        if outbox.lowest < refused:
            if exporter.released <= outbox.lowest:
                exporter.released = end = min(refused, outbox.lowest + _RECLAIM_MESSAGES_MAX)
                self._batcher.submit_as_leader(commands.Reclaim(site, tenant, stream, end))
        elif confirmed > max(outbox.lowest, exporter.released):
            exporter.released = confirmed
            self._batcher.submit_as_leader(commands.Release(site, tenant, stream, confirmed))

    def _receive_export(self, exchange: _SiteExchange, origin: str, export: Export) -> None:
        """Log only what can be imported now. The origin keeps the rest, and sends it again."""
        tenant, site = self._state.tenants.get(export.tenant), self._state.sites.get(origin)
        expected = site.imported.get((export.tenant, export.stream), 0) if site else 0
        client = export.tenant, QueueKind.OUTBOX.queue_name(origin)
        if self._batcher.has_no_memory(export.tenant):
            return
        if export.queues and self._state.version == 1:
            return  # This site cannot store them until its upgrade is finished.
        # A costly frame may take longer to apply than its origin's time-out, and so arrive again.
        stream, logged_end, unanswered = exchange.imports_in_flight.get(export.tenant, ("", 0, 0))
        if unanswered and stream == export.stream:
            expected = max(expected, logged_end)
        routing = export.routing if self._state.version > 1 else None
        imports, number = [], export.number
        if not export.runs and tenant is not None and self._state.version > 1:
            source = export.tenant, origin, export.stream, number, export.held
            self._batcher.submit_as_leader(commands.Import(*source, _NO_STAMP, []), source=client)
        for run_index, (stamp, envelopes) in enumerate(export.runs):
            remote_checks.check_run(stamp, envelopes)
            if not stamp.index:
                raise invalid("frame", "An export holds a message that has no id.")
            flags = export.notes.get(run_index, NO_FLAGS)
            for run, cost_ns in costs.split(tenant, envelopes, is_retained=flags.is_retained):
                if number + len(run) > expected:
                    source = export.tenant, origin, export.stream, number, export.held
                    command = commands.Import(*source, stamp, run, note=flags, routing=routing)
                    command.queue = export.queues.get(run_index, "")
                    command.term = export.term if self._state.version > 1 else 0
                    imports.append((command, cost_ns))
                number, stamp = number + len(run), stamp.skip(len(run))
        if not imports or tenant is None:
            return
        first = imports[0][0].envelopes[max(expected - imports[0][0].number, 0)]
        if not tenant.queued_bytes or tenant.has_import_room(len(first)):
            if export.number <= expected or not expected:  # Otherwise an earlier frame was lost.
                stream, logged_end = export.stream, number
            unanswered += len(imports)
            exchange.imports_in_flight[export.tenant] = stream, logged_end, unanswered
            for command, cost_ns in imports:
                done = partial(exchange.import_answered, export.tenant)
                self._batcher.submit_as_leader(command, done, cost_ns, client)

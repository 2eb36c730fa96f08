"""A session: its links, its windows, and the deliveries that it has sent."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from meshmq.errors import Problem, Refused, invalid
from meshmq_node.protocols.amqp import frames
from meshmq_node.protocols.amqp.composites import Composite, name_of
from meshmq_node.protocols.amqp.conditions import violation
from meshmq_node.protocols.amqp.connection import Connection
from meshmq_node.protocols.amqp.inbound import InboundLink
from meshmq_node.protocols.amqp.link import Link
from meshmq_node.protocols.amqp.outbound import OutboundLink
from meshmq_node.protocols.amqp.performatives import (
    MIXED,
    RECEIVER,
    SERIAL,
    Attach,
    Begin,
    Detach,
    Disposition,
    End,
    Flow,
    Transfer,
    ahead,
)
from meshmq_node.protocols.amqp.publisher import Publisher
from meshmq_node.protocols.amqp.unsettled import Unsettled
from meshmq_node.statemachine import problems

LINKS_MAX = 10_000  # On a connection.
HANDLE_MAX = 65_535
_NAME_CHARACTERS_MAX = 1024
# A queue limits what its consumer holds, but not how much a client leaves from past epochs.
_UNSETTLED_RUNS_MAX = 250_000
# Link credit and the pause of a full node hold a publisher back, so the window need not.
_WINDOW = 2**31 - 1


@dataclass(slots=True)
class PendingTransfers:
    """Messages that have used their link's credit, and may have to wait for the window."""

    link: OutboundLink
    messages: deque[bytes]
    epoch: int
    sequence: int  # Of the first message.
    offset: int = 0  # How much of it has been sent.


class Session:
    def __init__(
        self,
        connection: Connection,
        publisher: Publisher,
        channel: int,
        begin: Begin,
        forget: Callable[[], object],
    ) -> None:
        self.connection = connection
        self.publisher = publisher
        self._unsettled: Unsettled[OutboundLink] = Unsettled()
        self.pending: PendingTransfers | None = None
        self.is_ending = False
        self._has_ended = False
        self._channel = channel
        self._forget = forget
        self._links: dict[int, Link] = {}
        self._detaching: dict[tuple[str, bool], Link] = {}  # Those whose detach awaits its answer.
        self._next_incoming_id = begin.next_outgoing_id
        self._next_outgoing_id = 0
        self._deliveries = 0  # How many have been begun. An id is this, wrapped around.
        self._window = begin.incoming_window
        windows = {"incoming_window": _WINDOW, "outgoing_window": _WINDOW}
        self.send(
            Begin(remote_channel=channel, next_outgoing_id=0, handle_max=HANDLE_MAX, **windows)
        )

    @property
    def has_room(self) -> bool:
        return self._window > 0 and self.pending is None and self.connection.has_room

    def send(self, body: Composite) -> None:
        if not self._has_ended:
            self.connection.send(body, self._channel)

    def send_flow(
        self,
        handle: int | None = None,
        delivery_count: int | None = None,
        credit: int | None = None,
        *,
        drain: bool = False,
    ) -> None:
        flow = Flow(
            next_incoming_id=self._next_incoming_id,
            incoming_window=_WINDOW,
            next_outgoing_id=self._next_outgoing_id,
            outgoing_window=_WINDOW,
            handle=handle,
            delivery_count=delivery_count,
            link_credit=credit,
            drain=drain,
        )
        self.send(flow)

    def handle(self, body: Composite) -> None:
        match body:
            case Disposition():
                self._settle(body)
            case Flow():
                self._flow(body)
            case Attach():
                self._attach(body)
            case Detach():
                link = self._link_at(body.handle, body)
                self._detaching[link.name, link.role] = link
                link.detach(body)
            case _:
                raise violation("illegal-state", f"A session has no use for {name_of(body)}.")

    def transfer(self, transfer: Transfer, payload: bytes) -> None:
        self._next_incoming_id = (self._next_incoming_id + 1) % SERIAL
        if not isinstance(link := self._link_at(transfer.handle, transfer), InboundLink):
            raise violation("illegal-state", "A transfer came on a link on which the node sends.")
        try:
            if not link.is_stopped:
                link.transfer(transfer, payload)
        except Refused as error:
            link.connection.gateway.publishers.counts.refused[error.code] += 1
            link.fail(error.problem)

    def tick(self) -> None:
        for link in list(self._links.values()):
            link.tick()

    def end(self) -> None:
        self.is_ending = True
        self.drop_links()
        self.connection.after_commit(self.answer_end)

    def answer_end(self, problem: Problem | None) -> None:
        if not self._has_ended:
            self.send(End(self.connection.error(problem)))
            self._has_ended = True
            self._forget()

    def drop_links(self) -> None:
        for link in list(self._links.values()):
            link.stop()
            self.forget(link)

    def forget(self, link: Link) -> None:
        if self._links.get(link.handle) is link:
            del self._links[link.handle]
            self.connection.links -= 1
        if self._detaching.get((link.name, link.role)) is link:
            del self._detaching[link.name, link.role]

    def _link_at(self, handle: int, body: Composite) -> Link:
        if (link := self._links.get(handle)) is None or link.has_client_detached:
            message = f"A {name_of(body)} names the handle {handle}, which has no link."
            raise violation("unattached-handle", message)
        return link

    def _attach(self, asked: Attach) -> None:
        if asked.handle > HANDLE_MAX:
            raise invalid("frame", f"Handle {asked.handle} is over the handle-max of {HANDLE_MAX}.")
        if len(asked.name) > _NAME_CHARACTERS_MAX:
            raise invalid("field", f"A link's name may have {_NAME_CHARACTERS_MAX:,} characters.")
        if asked.snd_settle_mode > MIXED or asked.rcv_settle_mode > 1:
            raise invalid("field", "A link's snd-settle-mode or rcv-settle-mode is unknown.")
        # A client need not wait for the answer to its detach, but that must come before this one's.
        for old in (
            self._links.get(asked.handle),
            self._detaching.get((asked.name, not asked.role)),
        ):
            if old is not None and not old.has_client_detached:
                raise violation("handle-in-use", f"Handle {asked.handle} has a link already.")
            if old is not None:
                old.answer_detach(None)
        # Even a refused link lasts until its client lets go.
        if self.connection.links >= LINKS_MAX:
            raise Refused(problems.too_many("links on a connection", LINKS_MAX))
        link = OutboundLink(self, asked) if asked.role == RECEIVER else InboundLink(self, asked)
        self._links[asked.handle] = link
        self.connection.links += 1
        try:
            link.open(asked)
        except Refused as error:
            link.fail(error.problem)

    def _flow(self, flow: Flow) -> None:
        unseen = ahead(self._next_outgoing_id, flow.next_incoming_id or 0)
        was_shut, self._window = self._window <= 0, flow.incoming_window - max(unseen, 0)
        if flow.handle is None:
            if flow.echo:
                self.send_flow()
        elif not (link := self._link_at(flow.handle, flow)).is_stopped:
            link.flow(flow)
        if was_shut and self._window > 0:
            self._send_pending()
            self.connection.gateway.wake()
            self.tick()

    def _settle(self, disposition: Disposition) -> None:
        if disposition.role != RECEIVER or not OutboundLink.is_decided(disposition):
            return  # Whatever the client sends, the node has settled first.
        first = disposition.first
        start = self._deliveries + ahead(first, self._deliveries % SERIAL)
        count = 1 + ((first if disposition.last is None else disposition.last) - first) % SERIAL
        for run in self._unsettled.take(start, start + count):
            if not run.owner.is_stopped:
                run.owner.settle(run, disposition)

    def dispatch(
        self, link: OutboundLink, messages: list[bytes], epoch: int, sequence: int
    ) -> None:
        """Call only while it has room."""
        self.connection.count_blocked(sum(map(len, messages)))
        self.pending = PendingTransfers(link, deque(messages), epoch, sequence)
        self._send_pending()

    def drop_pending(self) -> None:
        if self.pending is not None:
            self.connection.count_blocked(-sum(map(len, self.pending.messages)))
            self.pending = None

    def _send_pending(self) -> None:
        if (pending := self.pending) is None:
            return
        start = pending.sequence
        self.connection.write(b"".join(self._frames_of(pending)))
        self.pending = pending if pending.messages else None
        pending.link.sent(pending.epoch, start, pending.sequence)
        self._unsettled.prune(lambda link: not link.is_stopped)
        if len(self._unsettled) > _UNSETTLED_RUNS_MAX:
            message = f"A session has left over {_UNSETTLED_RUNS_MAX:,} deliveries unsettled."
            self.connection.fail(Problem("limit-reached", message, "Settle each delivery."))

    def _frames_of(self, pending: PendingTransfers) -> list[bytes]:
        """As many as the window has room for."""
        link, pieces, sent_bytes = pending.link, [], 0
        room = self.connection.frame_bytes_max - frames.TRANSFER_OVERHEAD_BYTES
        while pending.messages and self._window > 0:
            if not pending.offset:
                if not link.is_settled:
                    self._unsettled.add(self._deliveries, link, pending.epoch, pending.sequence)
                self._deliveries += 1
            message = pending.messages[0]
            payload = message[pending.offset : pending.offset + room]
            pending.offset += len(payload)
            more = pending.offset < len(message)
            delivery = self._channel, link.handle, (self._deliveries - 1) % SERIAL, link.is_settled
            pieces += [frames.transfer_head(*delivery, more, len(payload)), payload]
            self._next_outgoing_id = (self._next_outgoing_id + 1) % SERIAL
            self._window -= 1
            if not more:
                sent_bytes += len(pending.messages.popleft())
                pending.sequence, pending.offset = pending.sequence + 1, 0
        self.connection.count_blocked(-sent_bytes)
        return pieces

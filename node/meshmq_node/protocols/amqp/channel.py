"""The part of a session that its links write to: frames, transfer windows and delivery ids.

`session.py` has the other part, which reads the client's frames and passes each to its link.
"""

from typing import Protocol

from meshmq.errors import Problem
from meshmq_node.delivery.binding import Binding
from meshmq_node.delivery.unsettled import Run, Unsettled
from meshmq_node.protocols.amqp import frames
from meshmq_node.protocols.amqp.connection import Connection
from meshmq_node.protocols.amqp.fields import Composite
from meshmq_node.protocols.amqp.performatives import (
    SENDER,
    SERIAL,
    Begin,
    Disposition,
    End,
    Flow,
    Outcome,
    ahead,
)

HANDLE_MAX = 65_535
# A queue limits how many messages its consumer holds now. It does not limit the deliveries that a
# client leaves unsettled from earlier epochs, so this does.
_UNSETTLED_RUNS_MAX = 250_000
# The window is as large as possible, since link credit and paused reads already slow a publisher.
_WINDOW = 2**31 - 1


class Sender(Protocol):
    """What a channel and a transaction need of a link on which the node sends."""

    channel: "Channel"
    handle: int
    is_settled: bool
    is_stopped: bool
    default_outcome: Outcome

    @property
    def binding(self) -> Binding | None:
        """The link's consumer, if its messages come from a queue and are settled there."""

    @property
    def is_leaving(self) -> bool: ...

    @property
    def is_flowing(self) -> bool:
        """Whether the link has credit that its client has not asked to drain."""

    def fail(self, problem: Problem) -> None: ...

    def sent(self, epoch: int, start: int, end: int) -> None: ...

    def settle(self, run: "Run[Sender]", disposition: Disposition) -> None: ...


class DeliveryWatch(Protocol):
    """Is told what the client does with a session's deliveries: see qpid_jms.py."""

    def retired(self, run: Run[Sender]) -> None: ...

    def released(self, link: Sender) -> None: ...

    def flowed(self, link: Sender, *, is_over_prefetch: bool) -> None: ...


class PendingTransfers:
    """Messages that have used their link's credit, and may have to wait for the window."""

    def __init__(self, link: Sender, messages: list[bytes], epoch: int, sequence: int) -> None:
        self.link = link
        self.messages = messages[::-1]  # The next to be sent is last, where removing it is cheap.
        self.epoch = epoch
        self.sequence = sequence  # The queue sequence of the next message.
        self.offset = 0  # How many bytes of the next message have been sent.


class Channel:
    def __init__(self, connection: Connection, number: int, begin: Begin) -> None:
        """Answer the client's `begin` at once, on the channel of the same number."""
        self.connection = connection
        self.pending: PendingTransfers | None = None
        self.is_ending = False  # The client has ended the session, or closed the connection.
        self.has_ended = False  # The node has sent its own end, and may send nothing more.
        self.unsettled: Unsettled[Sender] = Unsettled()
        self.watch: DeliveryWatch | None = None
        self.read_with_new_sender = -1  # The last read that attached a link for the client to send.
        self._number = number
        self._next_incoming_id = begin.next_outgoing_id
        self._next_outgoing_id = 0
        self._deliveries = 0  # How many were begun. A delivery id is this count, modulo SERIAL.
        self._window = begin.incoming_window  # How many more transfers the client will accept.
        windows = {"incoming_window": _WINDOW, "outgoing_window": _WINDOW}
        self.send(
            Begin(remote_channel=number, next_outgoing_id=0, handle_max=HANDLE_MAX, **windows)
        )

    @property
    def has_room(self) -> bool:
        return self._window > 0 and self.pending is None and self.connection.has_room

    def send(self, body: Composite) -> None:
        if not self.has_ended:
            self.connection.send(body, self._number)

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

    def send_settled(self, run: Run[Sender], outcome: Outcome) -> None:
        self.send(Disposition(SENDER, run.start % SERIAL, (run.end - 1) % SERIAL, True, outcome))

    def send_end(self, problem: Problem | None) -> None:
        self.send(End(self.connection.error(problem)))
        self.has_ended = True

    def count_inbound_transfer(self) -> None:
        self._next_incoming_id = (self._next_incoming_id + 1) % SERIAL

    @property
    def is_window_open(self) -> bool:
        return self._window > 0

    def update_window(self, flow: Flow) -> None:
        """Take the client's window, less the transfers that it had not seen when it sent `flow`."""
        unseen = ahead(self._next_outgoing_id, flow.next_incoming_id or 0)
        self._window = flow.incoming_window - max(unseen, 0)

    def deliveries_in(self, disposition: Disposition) -> tuple[int, int]:
        """Return the start and the end of a disposition's range, counted without wrapping."""
        first = disposition.first
        start = self._deliveries + ahead(first, self._deliveries % SERIAL)
        count = 1 + ((first if disposition.last is None else disposition.last) - first) % SERIAL
        return start, start + count

    def settle(self, start: int, end: int, disposition: Disposition) -> None:
        """Pass the client's outcome to each link that sent a delivery in this range."""
        for run in self.unsettled.take(start, end):
            if not run.owner.is_stopped:
                run.owner.settle(run, disposition)

    def dispatch(self, link: Sender, messages: list[bytes], epoch: int, sequence: int) -> None:
        """Send messages, as far as the window allows. Call this only while `has_room` is true."""
        self.connection.count_blocked(sum(map(len, messages)))
        self.pending = PendingTransfers(link, messages, epoch, sequence)
        self.send_pending()

    def drop_pending(self) -> None:
        if self.pending is not None:
            self.connection.count_blocked(-sum(map(len, self.pending.messages)))
            self.pending = None

    def send_pending(self) -> None:
        if (pending := self.pending) is None:
            return
        start = pending.sequence
        self.connection.write(b"".join(self._frames_of(pending)))
        self.pending = pending if pending.messages else None
        pending.link.sent(pending.epoch, start, pending.sequence)
        self.unsettled.prune(lambda link: not link.is_stopped)
        if len(self.unsettled) > _UNSETTLED_RUNS_MAX:
            message = f"A session has left over {_UNSETTLED_RUNS_MAX:,} deliveries unsettled."
            self.connection.fail(Problem("limit-reached", message, "Settle each delivery."))

    def _frames_of(self, pending: PendingTransfers) -> list[bytes]:
        """Return as many transfer frames as the window allows, and advance `pending` past them."""
        link, pieces, sent_bytes = pending.link, [], 0
        handle, is_settled = link.handle, link.is_settled
        room = self.connection.frame_bytes_max - frames.TRANSFER_OVERHEAD_BYTES
        while pending.messages and self._window > 0:
            if not pending.offset:
                if not is_settled:
                    self.unsettled.add(self._deliveries, link, pending.epoch, pending.sequence)
                self._deliveries += 1
            message = pending.messages[-1]
            payload = message[pending.offset : pending.offset + room]
            pending.offset += len(payload)
            more = pending.offset < len(message)
            number = (self._deliveries - 1) % SERIAL
            head = frames.transfer_head(
                self._number, handle, number, is_settled, more, len(payload)
            )
            pieces.append(head)
            pieces.append(payload)
            self._next_outgoing_id = (self._next_outgoing_id + 1) % SERIAL
            self._window -= 1
            if not more:
                sent_bytes += len(pending.messages.pop())
                pending.sequence, pending.offset = pending.sequence + 1, 0
        self.connection.count_blocked(-sent_bytes)
        return pieces

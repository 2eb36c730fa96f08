"""An AMQP session: it attaches links, and passes each of the client's frames to its link."""

from collections.abc import Callable

from meshmq.errors import Problem, Refused, invalid
from meshmq_node.protocols.amqp.channel import HANDLE_MAX, Channel
from meshmq_node.protocols.amqp.composites import name_of
from meshmq_node.protocols.amqp.conditions import violation
from meshmq_node.protocols.amqp.connection import Connection
from meshmq_node.protocols.amqp.fields import Composite
from meshmq_node.protocols.amqp.inbound import InboundLink
from meshmq_node.protocols.amqp.link import Link
from meshmq_node.protocols.amqp.outbound import OutboundLink
from meshmq_node.protocols.amqp.performatives import (
    MIXED,
    RECEIVER,
    Attach,
    Begin,
    Detach,
    Disposition,
    Flow,
    Transfer,
)
from meshmq_node.protocols.amqp.publisher import Publisher
from meshmq_node.protocols.amqp.settler import Settler
from meshmq_node.statemachine import problems

LINKS_MAX = 10_000  # For a whole connection, and not for each session.
_NAME_CHARACTERS_MAX = 1024


class Session:
    def __init__(
        self,
        connection: Connection,
        publisher: Publisher,
        settler: Settler,
        channel: int,
        begin: Begin,
        on_ended: Callable[[], object],
    ) -> None:
        self._connection = connection
        self._publisher = publisher
        self._settler = settler
        self._on_ended = on_ended
        self._links: dict[int, Link] = {}  # By handle.
        # The links whose detach the node has yet to answer, by name and role.
        self._detaching: dict[tuple[str, bool], Link] = {}
        self._channel = Channel(connection, channel, begin)

    @property
    def is_ending(self) -> bool:
        return self._channel.is_ending

    def handle(self, body: Composite) -> None:
        match body:
            case Disposition():
                # The node settles every message that it receives, so a sender has nothing to add.
                if body.role == RECEIVER:
                    self._settler.add(self._channel, body)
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
        self._channel.count_inbound_transfer()
        if not isinstance(link := self._link_at(transfer.handle, transfer), InboundLink):
            raise violation("illegal-state", "A transfer came on a link on which the node sends.")
        try:
            link.transfer(transfer, payload)
        except Refused as error:
            self._connection.gateway.publishers.counts.refused[error.code] += 1
            link.refuse(transfer, error.problem)

    def tick(self) -> None:
        for link in list(self._links.values()):
            link.tick()

    def end(self) -> None:
        self.stop()
        self._connection.after_commit(self.answer_end)

    def answer_end(self, problem: Problem | None) -> None:
        if not self._channel.has_ended:
            self._channel.send_end(problem)
            self._on_ended()

    def stop(self) -> None:
        """Drop the links because the client has ended the session or closed the connection."""
        self._channel.is_ending = True
        self.drop_links()

    def drop_links(self) -> None:
        for link in list(self._links.values()):
            link.stop()
            self._forget(link)

    def _forget(self, link: Link) -> None:
        if self._links.get(link.handle) is link:
            del self._links[link.handle]
            self._connection.links -= 1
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
        # A client may attach again without waiting for the answer to its detach. That answer must
        # still be sent before the answer to this attach.
        for old in (
            self._links.get(asked.handle),
            self._detaching.get((asked.name, not asked.role)),
        ):
            if old is not None and not old.has_client_detached:
                raise violation("handle-in-use", f"Handle {asked.handle} has a link already.")
            if old is not None:
                old.answer_detach(None)
        # A refused link counts too, because it holds its handle until the client detaches it.
        if self._connection.links >= LINKS_MAX:
            raise Refused(problems.too_many("links on a connection", LINKS_MAX))
        link: Link
        if asked.role == RECEIVER:
            link = OutboundLink(self._channel, asked, self._forget)
        else:
            link = InboundLink(self._channel, asked, self._forget, self._publisher)
        self._links[asked.handle] = link
        self._connection.links += 1
        try:
            link.open(asked)
        except Refused as error:
            link.fail(error.problem)

    def _flow(self, flow: Flow) -> None:
        channel = self._channel
        was_open = channel.is_window_open
        channel.update_window(flow)
        if flow.handle is None:
            if flow.echo:
                channel.send_flow()
        elif not (link := self._link_at(flow.handle, flow)).is_stopped:
            link.flow(flow)
        if channel.is_window_open and not was_open:
            channel.send_pending()
            self._connection.gateway.wake()
            self.tick()

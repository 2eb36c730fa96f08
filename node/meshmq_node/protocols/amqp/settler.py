"""Joins the dispositions of one read into ranges, since many clients accept messages one by one.

Each range that is settled costs a command in the log, however few messages it has.
"""

from meshmq_node.protocols.amqp.channel import Channel
from meshmq_node.protocols.amqp.performatives import Accepted, Disposition


class _Range:
    def __init__(self, channel: Channel, start: int, end: int, disposition: Disposition) -> None:
        self.channel = channel
        self.start = start
        self.end = end
        self.disposition = disposition


class Settler:
    def __init__(self) -> None:
        self._accepted: _Range | None = None

    def add(self, channel: Channel, disposition: Disposition) -> None:
        """Call `submit` before any other kind of frame takes effect, and at the end of a read."""
        start, end = channel.deliveries_in(disposition)
        held = self._accepted
        if not disposition.settled or type(disposition.state) is not Accepted:
            self.submit()
            channel.settle(start, end, disposition)
        elif held is not None and held.channel is channel and held.end == start:
            held.end = end
        else:
            self.submit()
            self._accepted = _Range(channel, start, end, disposition)

    def submit(self) -> None:
        if (held := self._accepted) is not None:
            self._accepted = None
            held.channel.settle(held.start, held.end, held.disposition)

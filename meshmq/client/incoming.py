"""Takes deliveries from a connection, and holds them until the application reads them."""

from collections import deque
from collections.abc import Callable
from typing import Final

from meshmq import wire
from meshmq.client.message import Message, MessageSource
from meshmq.framing import FrameReader

_DIRECT_MESSAGES_MAX: Final = 250_000
_DIRECT_BYTES_MAX: Final = 64 * 2**20


class MessageBuffer:
    """One stream's unread messages. Each becomes a `Message` only when it is taken."""

    def __init__(self, stream: MessageSource, on_arrival: Callable[[], None]) -> None:
        """`on_arrival` is called when the buffer ceases to be empty."""
        self._stream = stream
        self._on_arrival = on_arrival
        self._deliveries: deque[wire.Deliver] = deque()
        self._offset = 0  # How many messages of the first delivery have been taken.
        self._count = 0
        self._bytes = 0
        self._pauses = 0

    def add(self, delivery: wire.Deliver) -> None:
        if not (envelopes := delivery.envelopes):
            return
        was_empty = not self._count
        self._deliveries.append(delivery)
        self._count += len(envelopes)
        for each in envelopes:
            self._bytes += len(each)
        if was_empty:
            self._on_arrival()

    def take(self) -> Message | None:
        if not self._count or self._pauses:
            return None
        delivery, offset = self._deliveries[0], self._offset
        envelopes = delivery.envelopes
        self._count -= 1
        self._bytes -= len(envelopes[offset])
        self._offset += 1
        if self._offset == len(envelopes):
            self._deliveries.popleft()
            self._offset = 0
        self._note_taken(delivery, offset)
        return Message(delivery, offset, self._stream)

    def pause(self) -> None:
        """Hand out nothing until `resume`, because the node may take these messages back."""
        self._pauses += 1

    def resume(self, *, is_taken_back: bool) -> None:
        self._pauses = max(self._pauses - 1, 0)
        if is_taken_back:
            self._drop_unread()
        self._on_arrival()

    def clear(self) -> None:
        self._pauses = 0
        self._drop_unread()

    def _drop_unread(self) -> None:
        self._deliveries.clear()
        self._offset = self._count = self._bytes = 0

    def _note_taken(self, delivery: wire.Deliver, offset: int) -> None:
        pass


class QueueBuffer(MessageBuffer):
    """A consumer's messages. Its credit bounds them."""

    def __init__(self, stream: MessageSource, on_arrival: Callable[[], None]) -> None:
        super().__init__(stream, on_arrival)
        self.seen: set[int] = set()  # The sequences that the application took and still holds.

    def clear(self) -> None:
        super().clear()
        self.seen.clear()

    def _note_taken(self, delivery: wire.Deliver, offset: int) -> None:
        self.seen.add(delivery.sequence + offset)


class DirectBuffer(MessageBuffer):
    """A subscription's messages. While it is full, new ones are dropped."""

    def __init__(
        self, stream: MessageSource, on_arrival: Callable[[], None], on_drop: Callable[[int], None]
    ) -> None:
        super().__init__(stream, on_arrival)
        self._on_drop = on_drop

    def add(self, delivery: wire.Deliver) -> None:
        if self._bytes > _DIRECT_BYTES_MAX or self._count > _DIRECT_MESSAGES_MAX:
            self._on_drop(len(delivery.envelopes))
        else:
            super().add(delivery)


def read(reader: FrameReader, buffers: dict[int, MessageBuffer]) -> wire.NodeFrame | None:
    """Put deliveries in their streams' buffers, and return the first frame of another kind.

    Returns None once the reader has no whole frame left. Raises InvalidInput.
    """
    while (payload := reader.take()) is not None:
        frame = wire.decode(wire.node_frames, payload)
        if not isinstance(frame, wire.Deliver):
            return frame
        if (buffer := buffers.get(frame.stream)) is not None:
            buffer.add(frame)
    return None

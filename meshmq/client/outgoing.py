"""What a client has yet to write. All the calls of one turn of the loop share one write."""

import asyncio
from time import monotonic
from typing import Final

from meshmq import envelope, wire
from meshmq.client.commit import Commit, Receipt
from meshmq.client.connection import Connection
from meshmq.client.producer import Producer
from meshmq.errors import InvalidInput, Problem, WindowFull, body_too_large

_STAGING: Final = wire.StageMessages, wire.StageAcks  # A Commit must follow these.


class Outgoing:
    def __init__(self, producer: Producer, progress: asyncio.Event) -> None:
        """`progress` is set after each write or answer, as messages may have left the window."""
        self._loop = asyncio.get_running_loop()
        self._producer = producer
        self._progress = progress
        self._connection: Connection | None = None
        self._body_bytes_max = 0  # That of the latest node, which is kept between connections.
        self._frames: list[wire.Frame] = []
        self._is_scheduled = False

    def attach(self, connection: Connection, body_bytes_max: int) -> None:
        self._connection, self._body_bytes_max = connection, body_bytes_max
        self.send_soon()

    def detach(self) -> None:
        self._connection = None
        self._frames.clear()
        self._producer.rewind()

    def check_body(self, body: bytes) -> None:
        if len(body) > self._body_bytes_max:
            raise InvalidInput(body_too_large(len(body), self._body_bytes_max))

    def publish(
        self, topic: bytes, header: bytes, body: bytes, persistent: bool, mandatory: bool
    ) -> "asyncio.Future[Receipt]":
        """Raises InvalidInput or WindowFull."""
        self.check_body(body)
        if self._producer.is_full:
            message = f"{len(self._producer):,} messages are unanswered. This one was not sent."
            remedy = "Await earlier receipts, or use publish(), which waits for room."
            raise WindowFull(Problem("window-full", message, remedy))
        future: asyncio.Future[Receipt] = self._loop.create_future()
        packed = envelope.pack(topic, header, body)
        self._producer.add(packed, (persistent, mandatory), future, monotonic())
        self.send_soon()
        return future

    def commit(self, commit: Commit) -> None:
        self._producer.add_commit(commit, monotonic())
        self.send_soon()

    def answer(self, outcomes: list[wire.Outcome]) -> None:
        now = monotonic()
        for outcome in outcomes:
            self._producer.answer(outcome, now)
        self._progress.set()
        if self._producer.has_unsent:
            self.send_soon()

    def send(self, frame: wire.Frame) -> None:
        """Queue a frame for the present connection, or drop it if there is none."""
        if self._connection is not None:
            self._frames.append(frame)
            self.send_soon()

    def settle(
        self, stream: int, epoch: int, disposition: wire.MessageDisposition, start: int, end: int
    ) -> None:
        """Queue a disposition that needs no answer. Consecutive ones share a frame."""
        last = self._frames[-1] if self._frames else None
        if (
            isinstance(last, wire.Settle)
            and (not last.request and last.stream == stream and last.epoch == epoch)
            and last.verdict is disposition
            and len(ranges := last.ranges) < wire.RANGES_PER_FRAME_MAX
        ):
            if ranges[-1][1] == start:
                start = ranges.pop()[0]
            ranges.append((start, end))
        else:
            self.send(wire.Settle(0, stream, epoch, disposition, [(start, end)]))

    def send_soon(self) -> None:
        if not self._is_scheduled:
            self._is_scheduled = True
            self._loop.call_soon(self._send_now)

    def _may_send(self, connection: Connection) -> bool:
        return self._producer.has_unsent and connection.takes_messages

    def _send_now(self) -> None:
        self._is_scheduled = False
        if (connection := self._connection) is None:
            return
        frames, self._frames = self._frames, []
        # Messages go first, as far as there is room. The rest must not hold up acknowledgements.
        if self._may_send(connection):
            for frame in self._producer.take_frames(self._body_bytes_max, monotonic()):
                connection.write(wire.encode(frame))
                if not (self._may_send(connection) or isinstance(frame, _STAGING)):
                    break
        if frames:
            connection.write(b"".join([wire.encode(each) for each in frames]))
        self._progress.set()

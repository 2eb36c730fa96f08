"""Sends one outbox through a sliding window, and resends the window if it is not confirmed."""

from collections import deque
from collections.abc import Iterator

from meshmq import envelope
from meshmq.envelope import Stamp
from meshmq.envelope_bytes import body_start, by_topic, header_bytes_of
from meshmq.topics import QUEUE_PREFIX
from meshmq_mesh.policy import Policy
from meshmq_mesh.topology import Routes
from meshmq_node.cluster.message_reader import MessageReader
from meshmq_node.federation.forwarding_frames import Export
from meshmq_node.federation.outbox_reader import runs_of
from meshmq_node.federation.paths import PathChoice
from meshmq_node.statemachine.sites.forwarding_flags import NO_FLAGS, Addressed, ForwardingFlags
from meshmq_node.statemachine.sites.remote_sites import Outbox

_FRAME_BYTES = 2**17
_FRAME_MESSAGES = 1024
_WINDOW_BYTES = 8 * 2**20
_WINDOW_FRAMES = 4096
_RESEND_S = 1.0
_RESEND_MAX_S = 4.0
# Extends the time-out, so that a large message on a slow link is not taken for lost.
_SLOWEST_BYTES_PER_S = 2**18

# The placeholder takes the number of a withheld message. Its flags make a destination of any
# version store nothing.
_PLACEHOLDER = envelope.pack(b"#P2P/WITHHELD", b"", b"")
_PLACEHOLDER_FLAGS = ForwardingFlags(is_optional=True, is_copy=True)


class Exporter:
    def __init__(self, site: str, tenant: str) -> None:
        self.path = PathChoice(site)
        self.released = 0  # A Release or a Reclaim up to here has been submitted.
        self._tenant = tenant
        self._confirmed = 0
        self._next = 0
        # Each frame's end number and size in bytes.
        self._in_flight: deque[tuple[int, int]] = deque()
        self._in_flight_bytes = 0
        self._progress_at = self._report_at = 0.0
        self._timeout_s = _RESEND_S
        # The number and topic of a message with no path.
        self._held_up: tuple[int, str] | None = None

    def confirm(self, end: int, now: float) -> None:
        """The destination has committed everything before `end`."""
        if end > self._confirmed:
            self._confirmed, self._progress_at, self._timeout_s = end, now, _RESEND_S
            self._next = max(self._next, end)
            while self._in_flight and self._in_flight[0][0] <= end:
                self._in_flight_bytes -= self._in_flight.popleft()[1]
        elif self._in_flight:
            allowance_s = self._in_flight[0][1] / _SLOWEST_BYTES_PER_S
            if now - self._progress_at > self._timeout_s + allowance_s:
                self.rewind()
                self._timeout_s = min(self._timeout_s * 2, _RESEND_MAX_S)

    def rewind(self) -> None:
        self._next, self._in_flight_bytes = self._confirmed, 0
        self._in_flight.clear()

    def watch_path(self, policy: Policy, routes: Routes) -> None:
        """Resend if the chosen path has changed.

        A path that avoids some sites may break while the shortest path holds.
        """
        if self.path.is_outdated(policy, routes):
            self.rewind()
            self.path.reset()

    def take_frame(
        self,
        outbox: Outbox,
        reader: MessageReader,
        policy: Policy,
        routes: Routes,
        work_max: int,
        now: float,
    ) -> Export | None:
        """Return the next frame, if any may go.

        It must be sent with the origin that `path` then has.
        """
        if not self._in_flight:
            self.path.reset()
        stream, stream_end = outbox.oldest_stream()
        # After a time-out the destination may be full, so probe it with a single frame.
        frames_max = _WINDOW_FRAMES if self._timeout_s == _RESEND_S else 1
        is_full = len(self._in_flight) >= frames_max or self._in_flight_bytes >= _WINDOW_BYTES
        if is_full or self._next >= stream_end:
            return None
        start = self._next
        # Check the remembered topic first, so that a message which waits for a path is not read
        # again in every step.
        if (held_up := self._held_up) and held_up[0] == start and start in outbox.backlog.held:
            if not self.path.admit(held_up[1], policy, routes):
                return None
            self._held_up = None
        routing, routing_end = outbox.routing_at(start)
        end = min(stream_end, routing_end, start + _FRAME_MESSAGES)
        runs: list[tuple[Stamp, list[bytes]]] = []
        notes, queues, size = {}, {}, 0
        for stamp, run, flags in _contents(outbox, reader, stream, start, end):
            is_free = flags is _PLACEHOLDER_FLAGS or not policy.limits_exports
            count = len(run) if is_free else self._count_admitted(run, policy, routes)
            if count:
                if isinstance(flags, Addressed):
                    queues[len(runs)], run = flags.home_queue, _renamed(run, flags)
                elif flags != NO_FLAGS:
                    notes[len(runs)] = flags
                runs.append((stamp, run[:count]))
                self._next += count
                size += sum(map(len, runs[-1][1]))
            if count < len(run) or reader.work >= work_max:
                break
        if not runs:
            return None
        if not self._in_flight:
            self._progress_at = now
        self._in_flight.append((self._next, size))
        self._in_flight_bytes += size
        held = outbox.streams[0][1], outbox.lowest
        return Export(self._tenant, stream, start, held, runs, notes, routing, queues)

    def _count_admitted(self, run: list[bytes], policy: Policy, routes: Routes) -> int:
        for topic, first, _ in by_topic(run, str):
            if not self.path.admit(topic, policy, routes):
                self._held_up = self._next + first, topic
                return first
        return len(run)

    def take_gap_report(self, outbox: Outbox, now: float) -> Export | None:
        """Return an empty export that reports which messages the outbox no longer holds.

        This is for a destination that has no record of them, when no other export will tell it.
        """
        if now < self._report_at:
            return None
        self._report_at = now + _RESEND_S
        stream, first_number = outbox.streams[0]
        return Export(self._tenant, stream, outbox.lowest, (first_number, outbox.lowest), [])


def _renamed(run: list[bytes], address: Addressed) -> list[bytes]:
    """Give the messages that were published to a remote queue the topic of its home queue."""
    if address.name == address.home_queue:
        return run
    here, there = ((QUEUE_PREFIX + each).encode() for each in (address.name, address.home_queue))
    return [
        envelope.pack(there, header_bytes_of(each), each[body_start(each) :])
        if envelope.topic_of(each) == here
        else each
        for each in run
    ]


def _contents(
    outbox: Outbox, reader: MessageReader, stream: str, start: int, end: int
) -> Iterator[tuple[Stamp, list[bytes], ForwardingFlags]]:
    """Yield what one frame has room for, with a placeholder for each withheld message."""
    number, room = start, _FRAME_BYTES
    for first, stop in [*outbox.backlog.held.within(start, end), (end, end)]:
        if number < first:
            nobody = Stamp(stream, 1, 0, 0, "", "")  # A log's first entry holds no message.
            yield nobody, [_PLACEHOLDER] * (first - number), _PLACEHOLDER_FLAGS
        number, size = outbox.backlog.fit(first, stop, room)
        yield from runs_of(outbox, reader, first, number, is_whole=True)
        if (room := room - size) <= 0:
            return

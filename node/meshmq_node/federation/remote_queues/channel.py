"""Carries a session's requests or events once each and in order, over frames that may be lost."""

from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Final, NamedTuple

import msgspec

from meshmq_mesh.frames import Origin
from meshmq_mesh.router import Router
from meshmq_mesh.topology import SiteRoute
from meshmq_node.federation.remote_queues.frames import Event, Request, Segment

WINDOW_BYTES_MAX: Final = 8 * 2**20
_WINDOW_BYTES_MIN: Final = 2**15
_SHARED_BYTES: Final = 32 * 2**20
_SEGMENT_BYTES: Final = 2**17
_SEGMENTS_MAX: Final = 4096  # In flight at once.
_ITEM_BYTES: Final = 64
_RESEND_S: Final = 1.0
# Extends the time-out, so that a large message on a slow link is not taken for lost.
_SLOWEST_BYTES_PER_S: Final = 2**18


def window_bytes(sharers: int) -> int:
    """Return the size of each of so many windows, which share one allowance of the node."""
    return max(min(_SHARED_BYTES // max(sharers, 1), WINDOW_BYTES_MAX), _WINDOW_BYTES_MIN)


class _Sealed(NamedTuple):
    items: bytes
    origin: Origin | None  # The relays that its messages may pass, if fewer than the site allows.


class Channel:
    """One end of a session's stream. Segments may take different paths, so they may overtake."""

    def __init__(
        self, router: Router, site: str, send: Callable[[Segment, Origin | None], None]
    ) -> None:
        self.taken = 0  # The number of the other end's next segment.
        self.confirmed = 0  # The other end has taken this end's segments below this number.
        self.held_bytes = 0  # Posted, and not yet confirmed.
        self._router = router
        self._site = site
        self._send = send
        self._open: list[Request | Event] = []
        self._open_bytes = 0
        self._open_origin: Origin | None = None
        self._sealed: deque[_Sealed] = deque()
        self._sent = 0  # How many of the sealed segments are in flight.
        self._progress_at = 0.0
        self._route: SiteRoute | None = None
        self._arrived: dict[int, bytes] = {}
        self._arrived_bytes = 0
        self._owes_receipt = False

    @property
    def end(self) -> int:
        """Once `confirmed` reaches this, the other end has acted on all that has been posted."""
        return self.confirmed + len(self._sealed) + bool(self._open)

    @property
    def newest(self) -> Request | Event | None:
        """The last item that was posted, as long as it may still be changed."""
        return self._open[-1] if self._open else None

    @property
    def waiting_origin(self) -> Origin | None:
        """The origin of the first segment that could not be sent, if it has one of its own."""
        return self._sealed[self._sent].origin if self._sent < len(self._sealed) else None

    def post(self, item: Request | Event, size: int = 0, origin: Origin | None = None) -> None:
        if origin != self._open_origin or self._open_bytes >= _SEGMENT_BYTES:
            self._seal()
        self._open.append(item)
        self._open_origin = origin
        self._open_bytes += size + _ITEM_BYTES
        self.held_bytes += size + _ITEM_BYTES

    def _seal(self) -> None:
        if self._open:
            items = msgspec.msgpack.encode(self._open)
            self._sealed.append(_Sealed(items, self._open_origin))
            self.held_bytes += len(items) - self._open_bytes
            self._open, self._open_bytes = [], 0

    def receive(self, segment: Segment, now: float) -> None:
        while self.confirmed < segment.taken and self._sealed:
            self.held_bytes -= len(self._sealed.popleft().items)
            self.confirmed += 1
            self._sent, self._progress_at = max(self._sent - 1, 0), now
        if not segment.items:
            return
        ahead = segment.number - self.taken
        self._owes_receipt |= ahead < 0  # The receipt for it may have been lost.
        fits = 0 < ahead < _SEGMENTS_MAX and self._arrived_bytes < WINDOW_BYTES_MAX
        if (fits or not ahead) and segment.number not in self._arrived:
            self._arrived[segment.number] = segment.items
            self._arrived_bytes += len(segment.items)

    def take(self) -> bytes | None:
        """Return the items of the next segment, if it has come. Act on them before `flush`."""
        if (items := self._arrived.pop(self.taken, None)) is not None:
            self.taken += 1
            self._arrived_bytes -= len(items)
            self._owes_receipt = True
        return items

    def flush(self, now: float) -> None:
        self._seal()
        route = self._router.link_state.routes.sites.get(self._site)
        if self._sent and (route != self._route or self._is_overdue(now)):
            self._router.counters["remote_queue_resends"] += 1
            self._sent = 0
        self._route = route
        if not self._sent:
            self._progress_at = now
        for items, origin in list(islice(self._sealed, self._sent, _SEGMENTS_MAX)):
            if self._router.is_jammed(self._site, origin):
                break
            self._send(Segment(self.taken, self.confirmed + self._sent, items), origin)
            self._sent += 1
            self._owes_receipt = False
        if self._owes_receipt:
            self._owes_receipt = False
            self._send(Segment(self.taken, 0, b""), None)

    def _is_overdue(self, now: float) -> bool:
        allowance_s = len(self._sealed[0].items) / _SLOWEST_BYTES_PER_S
        return now - self._progress_at > _RESEND_S + allowance_s

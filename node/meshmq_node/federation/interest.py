"""Sends this site's durable subscriptions to another site: as changes if possible, or whole."""

from collections import deque

from meshmq_node.federation.forwarding_frames import PIECE_ITEMS, InterestPiece
from meshmq_node.statemachine.commands import Interest
from meshmq_node.statemachine.effects import InterestChanged
from meshmq_node.statemachine.state import State

_HISTORY_ITEMS_MAX = 10_000
_WINDOW_PIECES = 32
_RESEND_S = 2.0


class InterestHistory:
    def __init__(self) -> None:
        self._changes: deque[InterestChanged] = deque()
        self._items = 0

    def record(self, change: InterestChanged) -> None:
        self._changes.append(change)
        self._items += len(change.added) + len(change.removed)
        while self._items > _HISTORY_ITEMS_MAX:
            oldest = self._changes.popleft()
            self._items -= len(oldest.added) + len(oldest.removed)

    def pieces(self, state: State, held_version: int) -> list[InterestPiece]:
        changes = [change for change in self._changes if change.version > held_version]
        net: dict[Interest, bool] = {}
        if held_version and len(changes) == state.interest_version - held_version:
            base = held_version
            for change in changes:
                net |= dict.fromkeys(change.added, True) | dict.fromkeys(change.removed, False)
        else:
            base, net = 0, dict.fromkeys(state.interest(), True)
        items = sorted(net)  # Sorted, so that a new leader makes the same pieces and can carry on.
        groups = [items[at : at + PIECE_ITEMS] for at in range(0, len(items) or 1, PIECE_ITEMS)]
        return [
            InterestPiece(
                base,
                state.interest_version,
                [item for item in group if net[item]],
                [item for item in group if not net[item]],
                piece,
                len(groups),
            )
            for piece, group in enumerate(groups)
        ]


class InterestSender:
    """Brings one site up to date, a window of pieces at a time."""

    def __init__(self) -> None:
        self._held_version = -1  # What the site held when the pieces were made.
        self._pieces: list[InterestPiece] = []
        self._confirmed = 0
        self._sent = 0
        self._progress_at = 0.0

    def rewind(self) -> None:
        self._sent = 0

    def take(
        self,
        history: InterestHistory,
        state: State,
        held_version: int,
        staged: tuple[int, int, int],
        now: float,
    ) -> list[InterestPiece]:
        if held_version >= state.interest_version:
            self._pieces = []
            return []
        # A list of several pieces is finished even if a newer version exists. Otherwise steady
        # changes would keep restarting it.
        is_overtaken = len(self._pieces) == 1 and self._pieces[0].version < state.interest_version
        if not self._pieces or held_version != self._held_version or is_overtaken:
            self._held_version, self._pieces = held_version, history.pieces(state, held_version)
            self._sent, self._progress_at = 0, now
        first = self._pieces[0]
        confirmed = staged[2] if staged[:2] == (first.base, first.version) else 0
        if confirmed != self._confirmed:
            self._confirmed, self._progress_at = confirmed, now
        elif now - self._progress_at > _RESEND_S:
            self._sent, self._progress_at = 0, now
        start, self._sent = max(self._sent, confirmed), max(self._sent, confirmed + _WINDOW_PIECES)
        return self._pieces[start : self._sent]

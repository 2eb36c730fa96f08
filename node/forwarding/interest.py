"""This site's durable interest as another site needs it: a delta if we can, or else the whole."""

from collections import deque

from node.broker.commands import Interest
from node.broker.effects import InterestChanged
from node.broker.state import State
from node.forwarding.letters import InterestPiece

_HISTORY_ITEMS_MAX = 10_000
_PIECE_ITEMS = 500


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
        items = list(net)
        groups = [items[at : at + _PIECE_ITEMS] for at in range(0, len(items) or 1, _PIECE_ITEMS)]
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

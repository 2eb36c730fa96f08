"""LIKE patterns, matched in one pass from left to right.

One regular expression for a whole pattern could backtrack for a very long time over its `%` signs.
"""

import re

_PLAIN_NS = 2
_WILD_NS = 6


class Pattern:
    """A pattern split at its `%` signs. A piece has a fixed length, so its first match is best."""

    def __init__(self, pattern: str, escape: str | None) -> None:
        """Raises ValueError if the escape character is misused."""
        pieces: list[list[str]] = [[]]
        characters = iter(pattern)
        for character in characters:
            if character == escape:
                if (escaped := next(characters, None)) not in ("_", "%", escape):
                    raise ValueError("the escape character must come before _, % or itself")
                pieces[-1].append(re.escape(escaped))
            elif character == "%":
                pieces.append([])
            else:
                pieces[-1].append("." if character == "_" else re.escape(character))
        self._pieces = [re.compile("".join(piece), re.DOTALL) for piece in pieces]
        self._last_length = len(pieces[-1])
        # The worst cost for each character of a text. The first and last pieces need no search, and
        # a piece with a `_` may be tried in full at every position.
        self.search_ns = max(
            (_WILD_NS + len(piece) if "." in piece else _PLAIN_NS for piece in pieces[1:-1]),
            default=0,
        )

    def matches(self, text: str) -> bool:
        pieces = self._pieces
        if len(pieces) == 1:
            return pieces[0].fullmatch(text) is not None
        end = len(text) - self._last_length
        if end < 0 or not pieces[-1].match(text, end):
            return False
        found = pieces[0].match(text, 0, end)
        for piece in pieces[1:-1]:
            found = found and piece.search(text, found.end(), end)
        return found is not None

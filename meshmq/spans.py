"""Writes sequence numbers as spans, each of which includes its start and not its end."""

from collections.abc import Iterable


def joined(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """Turn rising numbers into as few spans as possible."""
    found: list[tuple[int, int]] = []
    start = end = -1
    for number in numbers:
        if number != end:
            if start < end:
                found.append((start, end))
            start = number
        end = number + 1
    return [*found, (start, end)] if start < end else found

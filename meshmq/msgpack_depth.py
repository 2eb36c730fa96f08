"""Checks how deeply MessagePack data nests, without recursion.

msgspec has no depth limit of its own. It recurses until the interpreter's limit, so whether it
decodes deep input depends on the depth of its caller. A fixed limit makes sure that every node can
decode a message that one node has accepted.
"""

_OPENERS = bytes([*range(0x80, 0xA0), *range(0xDC, 0xE0)])
# By an item's first byte: the width of its length field, and how many more bytes it has besides
# those that the length counts.
_SIZES = {
    0xC4: (1, 0),
    0xC5: (2, 0),
    0xC6: (4, 0),
    0xD9: (1, 0),
    0xDA: (2, 0),
    0xDB: (4, 0),
    0xC7: (1, 1),
    0xC8: (2, 1),
    0xC9: (4, 1),
    0xCA: (0, 4),
    0xCB: (0, 8),
    **{first + power: (0, 2**power) for first in (0xCC, 0xD0) for power in range(4)},
    **{0xD4 + power: (0, 1 + 2**power) for power in range(5)},
    **{0xA0 + length: (0, length) for length in range(32)},
}


def exceeds(packed: bytes, levels_max: int) -> bool:
    """Whether the data has containers nested more than `levels_max` deep."""
    if len(packed) - len(packed.translate(None, _OPENERS)) <= levels_max:
        return False
    at, awaited = 0, [1]  # How many more items each open container has.
    while awaited and at < len(packed):
        first, at, awaited[-1] = packed[at], at + 1, awaited[-1] - 1
        if first in _OPENERS:
            width = 0 if first < 0xA0 else 2 if first % 2 == 0 else 4
            count = int.from_bytes(packed[at : at + width]) if width else first % 16
            awaited.append(count * 2 if first < 0x90 or first >= 0xDE else count)
            at += width
            if len(awaited) > levels_max + 1:
                return True
        else:
            width, more = _SIZES.get(first, (0, 0))
            at += width + more + int.from_bytes(packed[at : at + width])
        while awaited and not awaited[-1]:
            awaited.pop()
    return False

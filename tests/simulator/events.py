"""The simulator's event queue, clock, random generator and trace."""

import heapq
import re
import zlib
from collections import Counter
from itertools import count
from random import Random

from tests.support.stored_types import RENAMED


class Violation(AssertionError):
    """An invariant of the broker was broken."""


class Events:
    def __init__(self, seed):
        self.now = 0.0
        self.random = Random(seed)
        self.counts = Counter()  # Counts faults, and the rare paths that they led to.
        self.trace = []
        self._heap = []
        self._order = count()

    def at(self, time, action, *arguments):
        heapq.heappush(self._heap, (time, next(self._order), action, arguments))

    def after(self, delay, action, *arguments):
        self.at(self.now + delay, action, *arguments)

    def note(self, kind, *details):
        self.counts[kind] += 1
        self.trace.append(" ".join([f"{self.now:8.3f}", kind, *map(str, details)]))

    def digest(self, fates):
        """A checksum of the whole run, by which two versions of the code can be compared.

        The trace prints commands. Their classes count under their released names, since renaming
        one changes no behaviour.
        """
        released = {name: old for old, name in RENAMED.items()}
        text = repr((self.trace, self.now, fates))
        return zlib.crc32(re.sub(r"\w+(?=\()", lambda m: released.get(m[0], m[0]), text).encode())

    def run_for(self, seconds):
        heap, end = self._heap, self.now + seconds
        while heap and heap[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(heap)
            action(*arguments)
        self.now = end

    def run_until(self, unmet, seconds):
        """`unmet` returns what is still missing, or None."""
        deadline = self.now + seconds
        while (missing := unmet()) is not None:
            if self.now >= deadline:
                raise Violation(f"no progress within {seconds} s: {missing}")
            self.run_for(0.1)

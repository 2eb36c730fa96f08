"""What happened to recent messages, as part of the replicated state.

A record covers a run of messages that are neighbours in the log. Full pages are
compressed and never change, so a search may read them on another thread.
"""

from array import array
from collections import deque
from enum import IntEnum

import msgspec

from meshmq_node.statemachine.history.history_page import FIELDS, Page, Summary
from meshmq_node.statemachine.queues.backlog import Place

MESSAGES_MIN = 1_000_000
PAGE_RECORDS = 2048
PAGES_MAX = 8192  # Enough for that many messages, sent one at a time, each to five queues.
NAME_SEPARATOR = "\n"  # No queue's or site's name holds a control character.


class Event(IntEnum):
    IMPORTED = 0  # `start` is the position in the origin's log. For the rest it is a sequence.
    ARRIVED = 1
    DELIVERED = 2
    RETURNED = 3
    ACKNOWLEDGED = 4
    DEAD_LETTERED = 5
    REMOVED = 6
    EXPIRED = 7
    DROPPED = 8  # By a setting of the queue, such as its overflow policy.
    MOVED = 9
    EVENT_FILTERED = 10
    PAYLOAD_FILTERED = 11
    # These three record queues or sites that the messages did not reach. Their place is the tenant,
    # the first few names, and how many names there were.
    UNSELECTED = 12
    NOT_EXPORTED = 13
    NOT_IMPORTED = 14


class History:
    def __init__(self) -> None:
        self.index = 0  # The index and the time of the entry that is being applied.
        self.now_ms = 0
        self.pages: deque[Page] = deque()
        self._paged_messages = 0
        self._summary = Summary()
        self._places: dict[Place, int] = {}
        self._records: array[int] = array("Q")

    def count(self, messages: int) -> None:
        """Count new messages once, however many places they go to.

        Call this before their first record, or its page could be dropped while they still count.
        """
        self._summary.messages += messages

    def record(self, event: Event, place: Place, start: int, end: int, position: int = 0) -> None:
        if len(self._records) >= PAGE_RECORDS * FIELDS:
            self._turn_page()
        summary = self._summary
        if summary.last_index != self.index or not summary.since_ms:
            summary.since_ms, summary.last_index = summary.since_ms or self.now_ms, self.index
        if event is Event.IMPORTED:
            low, high = summary.imports.get(place[1], (start, end))
            summary.imports[place[1]] = min(low, start), max(high, end)
        elif 0 < position < summary.lowest_position:
            summary.lowest_position = position
        if (number := self._places.get(place)) is None:
            number = self._places[place] = len(self._places)
        self._records.fromlist([event, number, start, end - start, self.now_ms, position])

    def capture(self) -> tuple[list[Page], tuple[Summary, list[Place], "array[int]"]]:
        """Return the full pages, and a copy of what `Page.pack` needs for the open one."""
        summary = msgspec.structs.replace(self._summary, imports=dict(self._summary.imports))
        return list(self.pages), (summary, list(self._places), self._records[:])

    def restore(self, pages: list[Page]) -> None:
        *full, last = pages
        self.pages = deque(full)
        self._paged_messages = sum(page.summary.messages for page in full)
        places, self._records = last.unpack()
        self._summary = last.summary
        self._places = {place: number for number, place in enumerate(places)}

    def _turn_page(self) -> None:
        self.pages.append(Page.pack(self._summary, list(self._places), self._records))
        self._paged_messages += self._summary.messages
        self._summary, self._places, self._records = Summary(), {}, array("Q")
        while (
            len(self.pages) > PAGES_MAX
            or self._paged_messages - self.pages[0].summary.messages >= MESSAGES_MIN
        ):
            self._paged_messages -= self.pages.popleft().summary.messages

"""The time that a leader puts on an entry."""

from node.context import Clock


class Stamper:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        # Each peer's wall clock, less our steady one, so that a jump of our own moves none of them.
        self._offsets_ms: dict[str, int] = {}

    def heard(self, peer: str, time_ms: int) -> None:
        self._offsets_ms[peer] = time_ms - int(self._clock.now * 1000)

    def forget(self, peer: str) -> None:
        self._offsets_ms.pop(peer, None)

    def stamp(self, voters: list[str], last_ms: int) -> int:
        """Never ahead of the voters' median, so one wrong clock cannot expire everything."""
        now_ms, own_ms = int(self._clock.now * 1000), self._clock.wall_ms
        times = [now_ms + self._offsets_ms[peer] for peer in voters if peer in self._offsets_ms]
        times = sorted([own_ms, *times], reverse=True)
        majority = len(voters) // 2 + 1
        if len(times) < majority:
            return last_ms
        return max(last_ms, min(own_ms, times[majority - 1]))

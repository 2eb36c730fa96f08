"""Chooses the time that the leader writes into each log entry."""

from meshmq_node.base.context import Clock


class LogClock:
    """Follows the voters' wall clocks, so that the log's time is one a majority has reached."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        # Each peer's wall clock minus this node's monotonic clock, so that a jump of this node's
        # wall clock changes none of the offsets.
        self._offsets_ms: dict[str, int] = {}
        # The same offset, for the time that a majority last agreed on.
        self._agreed_offset_ms: int | None = None
        # While the log runs at half speed: its time when that began, and the monotonic time then.
        self._half_speed_from: tuple[int, int] | None = None

    def heard(self, peer: str, time_ms: int) -> None:
        self._offsets_ms[peer] = time_ms - int(self._clock.now * 1000)

    def forget(self, peer: str) -> None:
        self._offsets_ms.pop(peer, None)

    def stamp(self, voters: list[str], last_ms: int) -> int:
        """Return the time for the next entry, given the last entry's.

        It is never ahead of the voters' median, so one wrong clock cannot expire every message.
        """
        now_ms, own_ms = int(self._clock.now * 1000), self._clock.wall_ms
        times = [now_ms + self._offsets_ms[peer] for peer in voters if peer in self._offsets_ms]
        times.append(own_ms)
        times.sort()
        majority = len(voters) // 2 + 1
        if len(times) >= majority:
            self._agreed_offset_ms = min(own_ms, times[-majority]) - now_ms
        if self._agreed_offset_ms is None:
            return last_ms
        if (agreed_ms := now_ms + self._agreed_offset_ms) >= last_ms:
            self._half_speed_from = None
            return agreed_ms
        return self._run_at_half_speed(now_ms, last_ms)

    def _run_at_half_speed(self, now_ms: int, last_ms: int) -> int:
        """Advance at half speed while the log is ahead of the clocks, as after one was set back.

        Standing still would stop every timer until the clocks had caught up. At half speed, timers
        still fire and the clocks still catch up.
        """
        from_ms, since_ms = self._half_speed_from or (0, now_ms)
        if (slowed_ms := from_ms + (now_ms - since_ms) // 2) >= last_ms:
            return slowed_ms
        self._half_speed_from = last_ms, now_ms
        return last_ms

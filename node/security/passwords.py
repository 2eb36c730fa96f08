"""Checks passwords so that guessing is slow, and a flood of guesses costs the node little."""

import heapq
import hmac
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count

from consensus.disk import Worker
from node.context import Clock
from node.security import hashing

_REMEMBERED_MAX = 100_000
_FREE_STRIKES = 3
_FAILURE_S_MIN = 0.2  # Longer than a hash takes, so the wait does not tell whether a name exists.
_DELAY_S_MAX = 1.0
_FORGIVEN_AFTER_S = 60.0
_WAITING_PER_SOURCE_MAX = 1024
_WAITING_MAX = 16_384
_PATIENCE_S = 8.0
_SUSPECT_GAP_S = 0.2

Guesser = tuple[str, str, str]  # A source, a tenant and a user.


@dataclass(slots=True)
class _Attempt:
    guesser: Guesser
    stored: str | None  # The hash. None can never match.
    password: str
    done: Callable[[bool | None], None]
    since: float


class Passwords:
    def __init__(self, worker: Worker, clock: Clock, key: bytes) -> None:
        """`key` must be random. It keeps what is remembered here useless anywhere else."""
        self._worker = worker
        self._clock = clock
        self._key = key
        self._known: OrderedDict[str, bytes] = OrderedDict()  # A digest of the password, by hash.
        self._strikes: OrderedDict[Guesser, tuple[int, float]] = OrderedDict()
        self._waiting: Counter[str] = Counter()
        self._waiting_count = 0
        self._later: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._trusted: deque[_Attempt] = deque()
        self._suspect: deque[_Attempt] = deque()
        self._is_hashing = False
        self._suspect_at = 0.0

    def learn(self, stored: str, password: str) -> None:
        self._known[stored] = self._digest(password)
        if len(self._known) > _REMEMBERED_MAX:
            self._known.popitem(last=False)

    def check(
        self,
        guesser: Guesser,
        stored: str | None,
        password: str,
        done: Callable[[bool | None], None],
    ) -> None:
        """`done` gets None if the node is too busy to say.

        Once a guesser has failed a few times, even the right password waits. Else a quick answer
        would be the only one worth waiting for.
        """
        now = self._clock.now
        strikes, at = self._strikes.get(guesser, (0, now))
        strikes = strikes if now - at < _FORGIVEN_AFTER_S else 0
        if strikes < _FREE_STRIKES and self._recall(stored, password):
            done(True)
            return
        self._strike(guesser, strikes + 1)
        if (
            self._waiting[guesser[0]] >= _WAITING_PER_SOURCE_MAX
            or self._waiting_count >= _WAITING_MAX
        ):
            done(None)
            return
        self._waiting[guesser[0]] += 1
        self._waiting_count += 1
        attempt = _Attempt(guesser, stored, password, done, now)
        if strikes < _FREE_STRIKES:
            self._judge(self._trusted, attempt)
        else:
            delay_s = min(0.1 * 2 ** min(strikes - _FREE_STRIKES, 8), _DELAY_S_MAX)
            self._after(now + delay_s, partial(self._judge, self._suspect, attempt))

    def step(self) -> None:
        now = self._clock.now
        while self._later and self._later[0][0] <= now:
            heapq.heappop(self._later)[2]()
        for line in (self._trusted, self._suspect):
            while line and (
                (known := self._recall(line[0].stored, line[0].password)) is not None
                or now - line[0].since > _PATIENCE_S
            ):
                self._conclude(line.popleft(), known)
        if self._is_hashing or not (self._trusted or (self._suspect and now >= self._suspect_at)):
            return
        attempt, self._is_hashing = (self._trusted or self._suspect).popleft(), True
        work = partial(hashing.verify, attempt.stored or "", attempt.password)
        self._worker.submit(work, partial(self._hashed, attempt))

    def _judge(self, line: deque[_Attempt], attempt: _Attempt) -> None:
        if (known := self._recall(attempt.stored, attempt.password)) is None:
            line.append(attempt)
        else:
            self._conclude(attempt, known)

    def _hashed(self, attempt: _Attempt, is_right: bool) -> None:
        self._is_hashing = False
        if is_right and attempt.stored:
            self.learn(attempt.stored, attempt.password)
        else:
            self._suspect_at = self._clock.now + _SUSPECT_GAP_S
        self._conclude(attempt, is_right)

    def _conclude(self, attempt: _Attempt, is_right: bool | None) -> None:
        def finish() -> None:
            self._waiting[attempt.guesser[0]] -= 1
            self._waiting_count -= 1
            if not self._waiting[attempt.guesser[0]]:
                del self._waiting[attempt.guesser[0]]
            attempt.done(is_right)

        if is_right:
            self._strike(attempt.guesser, self._strikes.get(attempt.guesser, (0, 0.0))[0] // 2)
            finish()
        else:
            self._after(attempt.since + _FAILURE_S_MIN, finish)

    def _recall(self, stored: str | None, password: str) -> bool | None:
        """A hash has one password, so once that is known no other needs hashing."""
        if stored is None:
            return False
        known = self._known.get(stored)
        return None if known is None else hmac.compare_digest(known, self._digest(password))

    def _digest(self, password: str) -> bytes:
        return hmac.digest(self._key, password.encode(errors="replace"), "sha256")

    def _strike(self, guesser: Guesser, strikes: int) -> None:
        self._strikes.pop(guesser, None)
        if strikes:
            self._strikes[guesser] = strikes, self._clock.now
            if len(self._strikes) > _REMEMBERED_MAX:
                self._strikes.popitem(last=False)

    def _after(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._later, (time, next(self._order), action))

"""Checks passwords so that guessing is slow, and a flood of guesses costs the node little.

Each user has an allowance of wrong passwords, which refills over time. While the allowance is used
up, no attempt is checked, because a quick answer to the right password would tell a guesser all
that it needs. Clients and addresses that have logged in before have separate allowances from
strangers, so a guesser cannot use theirs up.
"""

import heapq
import hmac
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from math import inf
from typing import Literal, NamedTuple, TypeVar

from meshmq_consensus.disk import BackgroundWorker
from meshmq_node.base.context import Clock
from meshmq_node.gateway.security import hashing

_REMEMBERED_MAX = 100_000
_GUESS_GAP_S = 0.5
_GUESSES_AT_ONCE = 5
# A failure takes longer than a hash does, so its timing does not show whether a user exists.
_FAILURE_S_MIN = 0.2
_WAITING_PER_SOURCE_MAX = 1024
_WAITING_MAX = 16_384
_WAIT_S_MAX = 8.0
_SUSPECT_GAP_S = 0.2

_Familiarity = Literal["known client", "known address", "stranger"]
_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value")


class Claimant(NamedTuple):
    tenant: str
    user: str
    source: str
    protocol: str = ""
    client: str = ""  # The client id or, if there is none, the connection.

    @property
    def address_key(self) -> int:
        return hash(self[:-1])

    @property
    def client_key(self) -> int:
        return hash(self)


@dataclass(slots=True)
class _Attempt:
    claimant: Claimant
    hashes: tuple[str, ...]  # The password must match any one of these.
    password: str
    digest: bytes
    done: Callable[[bool | None], None]
    since: float


@dataclass(slots=True)
class _Allowance:
    """One user's allowance of wrong passwords, shared by claimants of one familiarity."""

    spent_until: float = -inf
    is_busy: bool = False  # True while an attempt waits for a hash, or for the allowance to refill.
    # Addresses take turns, so that a guesser's attempts cannot crowd out another's.
    waiting_by_address: dict[int, deque[_Attempt]] = field(default_factory=dict)

    @property
    def open_at(self) -> float:
        return self.spent_until - (_GUESSES_AT_ONCE - 1) * _GUESS_GAP_S


class Passwords:
    def __init__(self, worker: BackgroundWorker, clock: Clock, key: bytes) -> None:
        """`key` must be random, so that the cached digests are useless outside this process."""
        self._worker = worker
        self._clock = clock
        self._key = key
        # A digest of each verified password, by its stored hash.
        self._known: OrderedDict[str, bytes] = OrderedDict()
        # These two hold the clients and the addresses that have logged in before.
        self._clients: OrderedDict[int, None] = OrderedDict()
        self._addresses: OrderedDict[int, None] = OrderedDict()
        self._known_wrong: OrderedDict[int, None] = OrderedDict()
        self._allowances: OrderedDict[int, _Allowance] = OrderedDict()
        self._waiting: Counter[str] = Counter()
        self._waiting_count = 0
        self._later: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        # Attempts that wait to be hashed. They are suspect after a recent wrong guess at that user.
        self._trusted: deque[tuple[_Allowance, _Attempt]] = deque()
        self._suspect: deque[tuple[_Allowance, _Attempt]] = deque()
        self._is_hashing = False
        self._suspect_at = 0.0

    def learn(self, stored: str, password: str) -> None:
        _remember(self._known, stored, self._digest(password))

    def hash_of(self, password: str, hashes: tuple[str, ...]) -> str | None:
        """Return the hash that a password matched. Call it just after `check` has accepted it."""
        return self._known_match(hashes, self._digest(password))

    def check(
        self,
        claimant: Claimant,
        hashes: tuple[str, ...],
        password: str,
        done: Callable[[bool | None], None],
    ) -> None:
        """Tell `done` whether the password is right, or None if too many attempts were waiting."""
        now = self._clock.now
        attempt = _Attempt(claimant, hashes, password, self._digest(password), done, now)
        familiarity = self._take_familiarity(claimant)
        key = hash((claimant.tenant, claimant.user, familiarity))
        allowance = self._allowances.get(key) or _Allowance()
        is_open = not allowance.is_busy and allowance.open_at <= now
        if is_open and self._cached_result(attempt):
            self._recognise(claimant)
            done(True)
            return
        _remember(self._allowances, key, allowance)
        source_max = _WAITING_MAX if familiarity == "known client" else _WAITING_PER_SOURCE_MAX
        if self._waiting[claimant.source] >= source_max or self._waiting_count >= _WAITING_MAX:
            # The right password would have been accepted above, so this attempt counts as a guess.
            if is_open:
                self._spend(allowance)
            done(None)
            return
        self._waiting[claimant.source] += 1
        self._waiting_count += 1
        # A client that repeats an old password is not guessing.
        if self._guess_key(attempt) in self._known_wrong:
            self._conclude(attempt, False)
            return
        allowance.waiting_by_address.setdefault(claimant.address_key, deque()).append(attempt)
        if not allowance.is_busy:
            self._serve(allowance)

    def step(self) -> None:
        now = self._clock.now
        while self._later and self._later[0][0] <= now:
            heapq.heappop(self._later)[2]()
        for line in (self._trusted, self._suspect):
            while line and (
                (known := self._cached_result(line[0][1])) is not None
                or now - line[0][1].since > _WAIT_S_MAX
            ):
                self._resume(*line.popleft(), known)
        if self._is_hashing or not (self._trusted or (self._suspect and now >= self._suspect_at)):
            return
        (allowance, attempt), self._is_hashing = (self._trusted or self._suspect).popleft(), True
        unknown = [each for each in attempt.hashes if each not in self._known]
        work = partial(hashing.matching, unknown, attempt.password)
        self._worker.submit(work, partial(self._hashed, allowance, attempt))

    def _take_familiarity(self, claimant: Claimant) -> _Familiarity:
        """Classify a claimant, and forget its client id until it logs in successfully again.

        A guesser who borrows a known client id therefore gains only one guess.
        """
        if claimant.client_key in self._clients:
            del self._clients[claimant.client_key]
            return "known client"
        return "known address" if claimant.address_key in self._addresses else "stranger"

    def _recognise(self, claimant: Claimant) -> None:
        _remember(self._clients, claimant.client_key, None)
        _remember(self._addresses, claimant.address_key, None)

    def _serve(self, allowance: _Allowance) -> None:
        """Check the waiting attempts, for as long as the allowance lasts."""
        now, allowance.is_busy = self._clock.now, True
        while allowance.waiting_by_address and allowance.open_at <= now:
            address, attempts = next(iter(allowance.waiting_by_address.items()))
            attempt = attempts.popleft()
            if not attempts:
                del allowance.waiting_by_address[address]
            if (known := self._cached_result(attempt)) is None:
                line = self._suspect if allowance.spent_until > now else self._trusted
                line.append((allowance, attempt))
                return
            self._record_result(allowance, attempt, known)
        for address, attempts in list(allowance.waiting_by_address.items()):
            while attempts and now - attempts[0].since > _WAIT_S_MAX:
                self._conclude(attempts.popleft(), None)
            if not attempts:
                del allowance.waiting_by_address[address]
        if allowance.waiting_by_address:
            self._after(allowance.open_at, partial(self._serve, allowance))
        else:
            allowance.is_busy = False

    def _hashed(self, allowance: _Allowance, attempt: _Attempt, matched: str | None) -> None:
        self._is_hashing = False
        if matched is not None:
            self.learn(matched, attempt.password)
        else:
            self._suspect_at = self._clock.now + _SUSPECT_GAP_S
        self._resume(allowance, attempt, matched is not None)

    def _resume(self, allowance: _Allowance, attempt: _Attempt, is_right: bool | None) -> None:
        self._record_result(allowance, attempt, is_right)
        self._serve(allowance)

    def _record_result(
        self, allowance: _Allowance, attempt: _Attempt, is_right: bool | None
    ) -> None:
        if is_right is False and self._guess_key(attempt) not in self._known_wrong:
            _remember(self._known_wrong, self._guess_key(attempt), None)
            self._spend(allowance)
        if (
            not is_right
            and (address := attempt.claimant.address_key) in allowance.waiting_by_address
        ):
            # Move the address to the back of the line.
            allowance.waiting_by_address[address] = allowance.waiting_by_address.pop(address)
        self._conclude(attempt, is_right)

    def _spend(self, allowance: _Allowance) -> None:
        allowance.spent_until = max(allowance.spent_until, self._clock.now) + _GUESS_GAP_S

    def _conclude(self, attempt: _Attempt, is_right: bool | None) -> None:
        source = attempt.claimant.source

        def finish() -> None:
            self._waiting[source] -= 1
            self._waiting_count -= 1
            if not self._waiting[source]:
                del self._waiting[source]
            attempt.done(is_right)

        if is_right:
            self._recognise(attempt.claimant)
            finish()
        else:
            self._after(attempt.since + _FAILURE_S_MIN, finish)

    def _cached_result(self, attempt: _Attempt) -> bool | None:
        """Decide without hashing if possible, or return None.

        A hash matches only one password, so once that is known, any other is known to be wrong.
        """
        if self._known_match(attempt.hashes, attempt.digest) is not None:
            return True
        is_each_known = all(each in self._known for each in attempt.hashes)
        return False if is_each_known or self._guess_key(attempt) in self._known_wrong else None

    def _known_match(self, hashes: tuple[str, ...], digest: bytes) -> str | None:
        for each in hashes:
            if hmac.compare_digest(self._known.get(each, b""), digest):
                return each
        return None

    def _guess_key(self, attempt: _Attempt) -> int:
        """The key includes the right password, since a change can make a wrong guess right."""
        claimant, right = attempt.claimant, tuple(map(self._known.get, attempt.hashes))
        return hash((claimant.tenant, claimant.user, attempt.hashes, right, attempt.digest))

    def _digest(self, password: str) -> bytes:
        return hmac.digest(self._key, password.encode(errors="replace"), "sha256")

    def _after(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._later, (time, next(self._order), action))


def _remember(memory: OrderedDict[_Key, _Value], key: _Key, value: _Value) -> None:
    memory[key] = value
    memory.move_to_end(key)
    if len(memory) > _REMEMBERED_MAX:
        memory.popitem(last=False)

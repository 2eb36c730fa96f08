"""The node's memory budget, divided into a pool for each kind of buffer.

Each kind has its own pool, so that a full one can always drain into the next. The pools take about
seven eighths of the budget. The rest is for the program, its caches, and short-lived copies.
"""

from collections import deque
from collections.abc import Callable
from typing import Final

from meshmq.errors import Problem

BUDGET_BYTES_DEFAULT = 512_000_000
BUDGET_BYTES_MIN = 128_000_000

# A connection may always hold this much, so that short messages always get through.
SMALL_BYTES: Final = 4096

Piece = bytes | memoryview

NO_MEMORY = Problem(
    "overloaded",
    "The tenant's clients hold all that they may of this node's memory budget. "
    "Nothing was stored or changed.",
    "Try again in a moment, or at another node. Its operator can raise --memory-budget.",
)

_OVERTAKING_BYTES_MAX: Final = 2**18
_PIECE_OVERHEAD_BYTES: Final = 48


class _Share:
    """What one tenant holds of a pool. The pool forgets a share as soon as it is empty."""

    def __init__(self, tenant: str) -> None:
        self.tenant = tenant
        self.held = 0


class Pool:
    """Memory that tenants share. A tenant may hold at most twice as much as is still free.

    So a tenant that is alone can take two thirds of the pool, and no tenant can take all of it.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        # The part of a tenant's room that its heaviest connections must leave for its others.
        self.reserve = limit // 8
        self._shares: dict[str, _Share] = {}

    def held_by(self, tenant: str) -> int:
        share = self._shares.get(tenant)
        return 0 if share is None else share.held

    def room(self, tenant: str) -> int:
        return self.room_beside(self.held_by(tenant))

    def room_beside(self, held: int) -> int:
        """How much more a tenant may take if it holds this much."""
        return (2 * (self.limit - self.used) - held) // 3

    def add(self, tenant: str, size: int) -> None:
        """A negative size gives memory back."""
        self.add_to(self.share_of(tenant), size)

    def share_of(self, tenant: str) -> _Share:
        """Call `add_to` next, so that no empty share is kept."""
        share = self._shares.get(tenant)
        if share is None:
            share = self._shares[tenant] = _Share(tenant)
        return share

    def add_to(self, share: _Share, size: int) -> None:
        self.used += size
        share.held += size
        if not share.held:
            del self._shares[share.tenant]


class OutputPool(Pool):
    """Memory for output. A large piece counts once, however many connections are to be sent it."""

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        # How many connections hold each piece, by its `id`, which is unique while any holds it.
        self._holders: dict[int, int] = {}

    def hold(self, account: "Account", piece: Piece) -> None:
        """Count a piece that a connection has queued."""
        account.shared += len(piece)
        account.charge_tenant(self._count_holder(piece, 1))

    def release(self, account: "Account", piece: Piece) -> None:
        account.shared -= len(piece)
        account.charge_tenant(-self._count_holder(piece, -1))

    def _count_holder(self, piece: Piece, change: int) -> int:
        """Note that a holder has come or gone, and return the bytes that come or go with it."""
        whole = piece if isinstance(piece, bytes) else piece.obj
        size = len(whole)  # type: ignore[arg-type]
        if size >= SMALL_BYTES:
            before = self._holders.pop(id(whole), 0)
            if after := before + change:
                self._holders[id(whole)] = after
            size = 0 if before and after else size
        return size + _PIECE_OVERHEAD_BYTES


class Account:
    """What one connection holds of a pool."""

    __slots__ = ("held", "is_closed", "pool", "share", "shared", "tenant")

    def __init__(self, pool: Pool, tenant: str = "") -> None:
        self.pool = pool
        self.tenant = tenant  # It is "" until the client has logged in.
        self.held = 0
        # Bytes of queued output, which `OutputPool.hold` charges separately.
        self.shared = 0
        self.is_closed = False
        # The tenant's share as it was last seen, which saves a look-up for each message.
        self.share = _Share(tenant)

    @property
    def room(self) -> int:
        return self.pool.room_beside(self.share.held or self.pool.held_by(self.tenant))

    def charge_tenant(self, size: int) -> None:
        """Count bytes against the tenant, but not as held by this account."""
        if not self.share.held:
            self.share = self.pool.share_of(self.tenant)
        self.pool.add_to(self.share, size)

    def add(self, size: int) -> None:
        if size and not self.is_closed:
            self.held += size
            self.charge_tenant(size)

    def move_to(self, tenant: str) -> None:
        self.pool.add(self.tenant, -self.held)
        self.pool.add(tenant, self.held)
        self.tenant, self.share = tenant, _Share(tenant)

    def close(self) -> None:
        self.add(-self.held)
        self.is_closed = True


class InputPool(Pool):
    """Memory for input. Room for a whole message is reserved before the rest of it is read."""

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        # The reservations that wait, by tenant. The tenant that was served most recently comes
        # last.
        self.waiting: dict[str, deque[Reservation]] = {}
        # Messages of undeclared size might fill the pool, so that none of them has room to finish.
        # So one at a time may exceed the limit, if its tenant has no other that could finish.
        self.overdrawn: Reservation | None = None
        # The large reservations that have been granted, by tenant.
        self.receiving: dict[str, set[Reservation]] = {}

    def serve(self) -> None:
        """Grant the waiting reservations that now fit. Call this after memory is freed."""
        for tenant, queue in list(self.waiting.items()):
            while queue and queue[0].grant(may_overdraw=self._may_overdraw(tenant)):
                self.waiting[tenant] = self.waiting.pop(tenant)
                queue.popleft().granted()
            if not queue:
                self.waiting.pop(tenant, None)

    def set_receiving(self, reservation: "Reservation", *, is_receiving: bool) -> None:
        tenant = reservation.account.tenant
        if is_receiving:
            self.receiving.setdefault(tenant, set()).add(reservation)
        elif tenant in self.receiving:
            self.receiving[tenant].discard(reservation)
            if not self.receiving[tenant]:
                del self.receiving[tenant]

    def _may_overdraw(self, tenant: str) -> bool:
        return self.overdrawn is None and tenant not in self.receiving


class Reservation:
    """The memory that is reserved for one connection's unfinished input."""

    __slots__ = ("_held", "_pool", "_wanted", "account", "granted", "is_waiting", "size")

    def __init__(self, pool: InputPool, granted: Callable[[], None]) -> None:
        self.account = Account(pool)
        self.granted = granted
        self.size = 0
        self.is_waiting = False
        self._pool = pool
        self._held = self._wanted = 0

    def resize(self, held: int, wanted: int) -> bool:
        """Ask for `wanted` bytes, of which `held` have arrived.

        If this returns False, read no more until `granted` is called.
        """
        pool, self._wanted = self._pool, max(held, wanted)
        # A message was consumed, so the next one must reserve its own memory.
        if not self._wanted or 2 * held < self._held:
            self.size = 0
            pool.overdrawn = None if pool.overdrawn is self else pool.overdrawn
        self._held = held
        if self._wanted <= max(self.size, SMALL_BYTES):
            self._take()
            self._stop_waiting()
            return True
        tenant = self.account.tenant
        is_overdrawn = pool.overdrawn is self
        is_first = tenant not in pool.waiting or self._wanted <= _OVERTAKING_BYTES_MAX
        may_try = not self.is_waiting and (is_overdrawn or is_first)
        if may_try and self.grant(may_overdraw=is_overdrawn):
            return True
        self.account.add(max(held, self.size) - self.account.held)
        if not self.is_waiting:
            self.is_waiting = True
            pool.set_receiving(self, is_receiving=False)
            pool.waiting.setdefault(tenant, deque()).append(self)
        return False

    def grant(self, *, may_overdraw: bool) -> bool:
        pool, more = self._pool, self._wanted - self.account.held
        if more > self.account.room - (pool.reserve if self._wanted > _OVERTAKING_BYTES_MAX else 0):
            if not may_overdraw:
                return False
            pool.overdrawn = self
        self.is_waiting = False
        self._take()
        return True

    def move_to(self, tenant: str) -> None:
        """Charge another tenant, and lose any place among those waiting. Call `resize` next."""
        self._stop_waiting()
        self._pool.set_receiving(self, is_receiving=False)
        self.account.move_to(tenant)

    def close(self) -> None:
        self.resize(0, 0)
        self.account.close()

    def _take(self) -> None:
        self.size = self._wanted
        self._pool.set_receiving(self, is_receiving=self.size > _OVERTAKING_BYTES_MAX)
        self.account.add(self.size - self.account.held)

    def _stop_waiting(self) -> None:
        if self.is_waiting:
            self.is_waiting, waiting = False, self._pool.waiting
            waiting[self.account.tenant].remove(self)
            if not waiting[self.account.tenant]:
                del waiting[self.account.tenant]


class MemoryBudget:
    def __init__(self, total: int = BUDGET_BYTES_DEFAULT) -> None:
        self.total = total
        self.input = InputPool(total // 8)  # What is being read from clients.
        self.log = Pool(total // 8)  # What waits for the log.
        self.direct = Pool(total // 16)  # Direct messages that wait to be fanned out.
        self.output = OutputPool(total // 8)  # What waits to be written to clients.
        self.peers = Pool(total * 3 // 32)  # What waits to be written to other nodes.
        self.rules = Pool(total * 3 // 16)
        self.transactions = Pool(total * 3 // 32)  # What open transactions hold.
        self.channels = Pool(total // 16)  # AMQP 0-9-1's channels and consumers.

    @property
    def pools(self) -> dict[str, Pool]:
        names = "input", "log", "direct", "output", "peers", "rules", "transactions", "channels"
        return {name: getattr(self, name) for name in names}

"""What waits to be written to one client, kept as pieces that other clients may share."""

from meshmq_node.base.memory import Account, OutputPool, Piece


class OutputBuffer:
    """Charges each piece to the account's tenant, until all of that piece has been taken."""

    def __init__(self, pool: OutputPool, account: Account) -> None:
        self._pool = pool
        self._account = account
        self._pieces: list[Piece] = []
        self._taken_bytes = 0  # How much of the first piece has been taken.

    @property
    def size(self) -> int:
        return self._account.shared - self._taken_bytes

    def add(self, piece: Piece) -> None:
        self._pieces.append(piece)
        self._pool.hold(self._account, piece)

    def take(self, size: int) -> bytes:
        """Remove and return the first `size` bytes, or all if there are fewer."""
        start, end, finished = self._taken_bytes, self._taken_bytes + size, 0
        for piece in self._pieces:
            if len(piece) > end:
                break
            end -= len(piece)
            finished += 1
            self._pool.release(self._account, piece)
        if finished == len(self._pieces):
            taken, self._pieces, self._taken_bytes = self._pieces, [], 0
        else:
            taken, self._taken_bytes = self._pieces[:finished], end
            taken.append(memoryview(self._pieces[finished])[:end])
            del self._pieces[:finished]
        if start:
            taken[0] = memoryview(taken[0])[start:]
        return b"".join(taken)

    def clear(self) -> None:
        for piece in self._pieces:
            self._pool.release(self._account, piece)
        self._pieces, self._taken_bytes = [], 0

    def move_to(self, tenant: str) -> None:
        """Charge another tenant for the pieces, and for all else that the account holds."""
        for piece in self._pieces:
            self._pool.release(self._account, piece)
        self._account.move_to(tenant)
        for piece in self._pieces:
            self._pool.hold(self._account, piece)

"""Keeps room on the disk for acknowledgements and compaction, so that a full node can recover."""

from math import inf
from typing import Final

from meshmq_consensus.store import Store

_CHECK_INTERVAL_S: Final = 0.05


class DiskSpace:
    """Counts the disk as full well before it is, and holds a reserve against other programs."""

    def __init__(self, store: Store) -> None:
        self.is_full = False
        self._store = store
        self._has_reserve = False
        self._check_at = -inf

    def check(self, now: float) -> None:
        store, disk = self._store, self._store.disk
        if store.log.hit_full_disk or store.hit_full_disk:
            store.log.hit_full_disk = store.hit_full_disk = False
            disk.release_reserve()
            self.is_full, self._has_reserve = True, False
        if now < self._check_at:
            return
        self._check_at = now + _CHECK_INTERVAL_S
        # A new snapshot is written before the old one goes.
        needed = store.sizes.free_bytes_min + store.snapshot_bytes
        if self.is_full:
            needed += needed // 4  # Hysteresis keeps the state from flapping.
        if not self._has_reserve:
            needed += store.sizes.reserve_bytes
        self.is_full = disk.free_bytes() < needed
        if not self.is_full and not self._has_reserve:
            self._has_reserve = disk.hold_reserve(store.sizes.reserve_bytes)

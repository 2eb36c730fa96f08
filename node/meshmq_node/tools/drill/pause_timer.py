"""Times the pauses that clients see. No I/O: the caller says what time it is."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(slots=True)
class Pauses:
    """The longest pause of each kind, in seconds, by site."""

    began_at: float = 0.0  # When the longest of all began.
    longest: float = 0.0
    taken_over_at: float | None = None  # When the latest new consumer got its first message.
    publish: dict[str, float] = field(default_factory=dict)
    delivery: dict[str, float] = field(default_factory=dict)
    takeover: dict[str, float] = field(default_factory=dict)


class PauseTimer:
    """Measures the gaps between receipts and between deliveries.

    The load publishes continuously, so any gap is caused by the mesh.
    """

    def __init__(self, publisher_sites: Iterable[str], sites: Iterable[str], now: float) -> None:
        self._publisher_sites = list(publisher_sites)
        self._accepted_at = [now] * len(self._publisher_sites)
        self._delivered_at = dict.fromkeys(sites, now)
        self._epochs: dict[str, int] = {}
        self.pauses = Pauses()

    def accepted(self, publisher: int, now: float) -> None:
        site = self._publisher_sites[publisher]
        self._note(self.pauses.publish, site, self._accepted_at[publisher], now)
        self._accepted_at[publisher] = now

    def delivered(self, site: str, epoch: int, now: float) -> None:
        newest = self._epochs.setdefault(site, epoch)
        if epoch < newest:
            return  # A delivery to a replaced consumer does not count as progress.
        if epoch > newest:
            self._epochs[site], self.pauses.taken_over_at = epoch, now
            self._note(self.pauses.takeover, site, self._delivered_at[site], now)
        self._note(self.pauses.delivery, site, self._delivered_at[site], now)
        self._delivered_at[site] = now

    def all_accepted_since(self, moment: float) -> bool:
        """Whether every publisher has had a receipt since then."""
        return min(self._accepted_at) > moment

    def all_moved_since(self, moment: float) -> bool:
        """Whether every publisher has had a receipt since then, and every queue a delivery."""
        return self.all_accepted_since(moment) and min(self._delivered_at.values()) > moment

    def take_pauses(self) -> Pauses:
        """Return the pauses that have ended since the last call, and start a new record."""
        pauses, self.pauses = self.pauses, Pauses()
        return pauses

    def _note(self, table: dict[str, float], site: str, since: float, now: float) -> None:
        table[site] = max(table.get(site, 0.0), now - since)
        if now - since > self.pauses.longest:
            self.pauses.longest, self.pauses.began_at = now - since, since

"""The story of one incarnation of a site: each entry that it applied, and what it then held."""

from bisect import bisect_right

from tests.simulator.operations.view import View


class Ledger:
    def __init__(self, site, rank):
        self.site = site
        self.rank = rank  # It rises with each incarnation.
        self.entries = {}  # By index.
        self.names = {}  # The message at each position.
        self.imported = {}  # By message from another site: the index, and the tenant that got it.
        self.exported = set()  # The messages that this incarnation has put in an outbox.
        self.released = set()  # (tenant, message), for those of them that the other site has had.
        self.deleted_tenants = set()  # By this incarnation.
        self.partings = []  # (index, tenant, time): earlier exports were for a deleted namesake.
        self.newest_interest = {}  # By site: the rank of the latest incarnation that it heard.
        self._indexes, self._views = [0], [View()]

    @property
    def last_index(self):
        return self._indexes[-1]

    @property
    def view(self):
        return self._views[-1]

    def view_at(self, index):
        return self._views[bisect_right(self._indexes, index) - 1]

    def parted_at(self, tenant):
        return max((time for _, name, time in self.partings if name == tenant), default=0)

    def add(self, index, view):
        self._indexes.append(index)
        self._views.append(view)

    def fork(self, index, rank):
        """Begin an incarnation that shares this one's story up to the index, and no further."""
        heir = Ledger(self.site, rank)
        heir.names = dict(self.names)
        heir.imported = {name: each for name, each in self.imported.items() if each[0] <= index}
        heir.partings = [each for each in self.partings if each[0] <= index]
        heir.add(index, self.view_at(index))
        return heir

"""The history of one incarnation of a site: each entry that it applied, and what it then held."""

from bisect import bisect_right

from tests.simulator.operations.view import View


class SiteHistory:
    def __init__(self, site, rank):
        self.site = site
        self.rank = rank  # The rank rises with each incarnation.
        self.entries = {}  # By index.
        self.names = {}  # The message at each position.
        self.imported = {}  # By message from another site: the index, and the tenant that got it.
        self.exported = set()  # The messages that this incarnation has put in an outbox.
        # (tenant, message), for the exports that the other site has received.
        self.released = set()
        self.deleted_tenants = set()  # The tenants that this incarnation has deleted.
        # (index, tenant, time). Earlier exports were for a deleted tenant of that name.
        self.tenant_deletions = []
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

    def last_deletion_at(self, tenant):
        return max((time for _, name, time in self.tenant_deletions if name == tenant), default=0)

    def add(self, index, view):
        self._indexes.append(index)
        self._views.append(view)

    def fork(self, index, rank):
        """Begin an incarnation that shares this one's history up to the index, and no further."""
        child = SiteHistory(self.site, rank)
        child.names = dict(self.names)
        child.imported = {name: each for name, each in self.imported.items() if each[0] <= index}
        child.tenant_deletions = [each for each in self.tenant_deletions if each[0] <= index]
        child.add(index, self.view_at(index))
        return child

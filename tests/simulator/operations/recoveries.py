"""Backups, restores and recoveries, by the real code on simulated disks."""

from dataclasses import dataclass

from meshmq_consensus.segment import COMMAND
from meshmq_node.cluster.recovery import backup_file, quorum_loss, restore
from meshmq_node.statemachine.snapshot import state_snapshot
from tests.simulator.disk import SimulatedDisk
from tests.simulator.fencing import FencingWatch
from tests.simulator.host import EPOCH_MS

_FILE = "backup"


@dataclass(frozen=True)
class Backup:
    disk: SimulatedDisk
    history: object
    index: int


class Recoveries:
    def __init__(self, world):
        self.backups = {site: [] for site in world.sites}
        self._world = world
        self._events = world.events
        self._random = world.events.random
        FencingWatch(world)

    def back_up(self, site):
        """Write the backup that the API would stream. Return whether a node could serve it."""
        if not (hosts := [host for host in self._intact(site) if host.core.status.is_ready]):
            return False
        host = self._random.choice(hosts)
        core, disk = host.core, SimulatedDisk("backups", self._events)
        index, (needs, state) = core.replica.applied_index, state_snapshot.capture(core.state)()
        queues = core.state.queues()
        facts = core.clock.wall_ms, len(queues), sum(queue.backlog.count for queue in queues)
        place = site.name, core.me.incarnation, index, core.replica.log.term_at(index) or 0
        header = backup_file.Header(*place, *facts, len(state), len(needs))
        disk.create(_FILE, backup_file.encode(header, state, map(core.replica.store.read, needs)))
        self.backups[site].append(Backup(disk, self._world.checks.present[site], index))
        self._events.note("backups taken", host, "at index", index)
        return True

    def may_lose(self, site):
        """Whether the site may be lost now. Damage and removal faults still need its nodes."""
        return not (site.hides_damage or site.leaving) and bool(self._intact(site))

    def restore(self, site, backup):
        old = self._lose(site)
        host = self._world.add_host(site)
        found = backup_file.read(backup.disk, _FILE)
        ids = self._new_id(), self._new_id()
        restore.restore_folder(found, host.disk, *ids, self._wall_ms(), _quietly)
        self._events.note("sites restored", host, "from index", backup.index)
        self._restart_site(host, old, backup.history, backup.index, [])

    def recover(self, site):
        host = self._random.choice(self._intact(site))
        host.stop(power_cut=self._random.random() < 0.5)
        host.is_retired = True  # So that no fault's end starts it while the others are lost.
        old = self._lose(site)
        host.is_retired, host.seeds, host.disk.capacity = False, (), 2**40
        site.hosts.append(host)
        history, survivor = (
            self._world.checks.present[site],
            quorum_loss.examine(host.disk, _quietly),
        )
        index, tail = _unapplied(survivor.store, history)
        quorum_loss.revive(survivor, self._new_id(), self._wall_ms())
        self._events.note("sites recovered", host, "from index", index, "and", len(tail), "more")
        self._restart_site(host, old, history, index, tail)

    def _intact(self, site):
        return [
            host
            for host in site.hosts
            if host.is_up
            and host.core.batcher.has_caught_up
            and not host.core.replica.is_catching_up
            and host not in self._world.checks.may_be_damaged
        ]

    def _lose(self, site):
        """Return the lost nodes that may come back. Each has its data, and cannot lead alone."""
        old = [each for each in self._intact(site) if len(each.core.status.membership.voters) > 2]
        for host in site.live_hosts:
            host.stop(power_cut=self._random.random() < 0.3)
            host.is_retired = True
        self._events.run_for(self._random.choice([0.1, 0.5, 1.5]))
        site.hosts.clear()
        self._world.network.has_lost_a_site = True
        site.outvotes_a_wrong_clock = False  # The site starts again as one node.
        return old

    def _restart_site(self, first, old, *origin):
        world, site = self._world, first.site
        first.start()
        world.checks.begin_incarnation(first, *origin)
        for _ in range(world.node_counts[site] - 1):
            host = world.add_host(site)
            host.seeds = (first.address,)
            self._events.after(self._random.uniform(0, 0.3), host.start)
        world.link_sites()
        if old and self._random.random() < 0.6:
            self._events.after(self._random.uniform(0, 1), self._bring_back, old[0], first)

    def _bring_back(self, host, first):
        """Start an old node, with a path to the new generation or to another site."""
        if self._random.random() < 0.5:
            host.seeds = (first.address,)
        else:
            host.links = [each for each in self._world.hosts if each.site is not host.site]
        self._events.note("lost nodes that came back", host)
        host.is_retired = False
        host.start()

    def _new_id(self):
        return self._random.randbytes(8).hex()

    def _wall_ms(self):
        return EPOCH_MS + int(self._events.now * 1000)


def _unapplied(store, history):
    """Return how far a survivor's log is what the site applied, and the entries after that."""
    tail = []
    for index in range(store.log.last_index, store.header.index, -1):
        data = store.log.entry(index)[2]
        if data[:1] == COMMAND:
            if history.entries.get(index) == data[1:]:
                return index, tail
            tail.insert(0, (index, data[1:]))
    return store.header.index, tail


def _quietly(*progress):
    pass

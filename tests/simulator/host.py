"""One simulated machine: its disk, its clock, and the node process that runs on it."""

import contextlib
from random import Random

from meshmq_consensus.disk import DiskFull
from meshmq_consensus.records import Damaged
from meshmq_consensus.recovery import open_store
from meshmq_node.base.context import Clock, InlineWorker
from meshmq_node.cluster import identity
from meshmq_node.cluster.founding import NodeAddresses
from meshmq_node.core.node import Core
from meshmq_node.gateway.gateway import Gateway
from tests.simulator.coverage import count_commands
from tests.simulator.disk import SimulatedDisk, SimulatedWorker

EPOCH_MS = 1_800_000_000_000
PARTING_S = 0.5  # A fenced node stays this long, so that its peers hear the news.
STEP_S = 0.0003  # The least time between two steps. A shorter step takes no extra time.


class Host:
    def __init__(self, world, site, name):
        self.site = site
        self.name = name
        self.address = f"{name}:5551"
        self.seeds = ()
        self.is_standby = False  # Whether it is started with --standby.
        self.distance_s = 0  # How far its region is from the site's first.
        self.links = []  # The hosts of other sites that it dials.
        self.events = world.events
        self.disk = SimulatedDisk(name, self.events)
        self.disk_seconds = 0.002
        self.clock_error_ms = 0
        self.slowness = 1  # Seconds that a second of the core's counted work takes here.
        self.longest_step_s = 0.0
        self.core = self.gateway = None
        # Rises when the process ends, which cancels all that the process had scheduled.
        self.life = 0
        self.is_paused = False
        self.is_retired = False
        self.is_fenced = False
        self.on_lone_damage = None
        self.on_job = [None, None]  # For faults that wait for the log's or the files' worker.
        self._world = world
        self._deferred = []
        self.is_busy = False
        self._step_began_ns = None
        self._step_at = None
        self._has_client_input = False
        self._workers = ()

    def __str__(self):
        return self.name

    @property
    def is_up(self):
        return self.core is not None and not self.is_paused

    @property
    def step_s(self):
        """How long the present step has taken so far. What it sends leaves that much later."""
        if self._step_began_ns is None:
            return 0
        return (self._work_ns - self._step_began_ns) / 1e9 * self.slowness

    @property
    def _work_ns(self):
        return self.core.work.done_ns + self.core.fan_out.spent_ns

    def disk_delay(self):
        return self.disk_seconds * self.events.random.uniform(0.2, 1.8)

    def start(self):
        if self.core is not None or self.is_retired:
            return
        events = self.events
        try:
            me = identity.start(
                self.disk, self.site.name, self.name, events.random.randbytes(8).hex()
            )
        except DiskFull:
            events.after(0.5, self.start)  # As a supervisor would.
            return
        except identity.Fenced:
            self.is_fenced = True
            return
        self.is_fenced = False
        self._workers = SimulatedWorker(self, 0), SimulatedWorker(self, 1)
        store, loaded = open_store(self.disk, *self._workers, self._world.sizes)
        if store.damage is not None:
            if self.on_lone_damage is None and not me.peers:
                raise store.damage
            if not me.peers:
                events.note("lone nodes stopped by damage", store.damage)
                mend, self.on_lone_damage = self.on_lone_damage, None
                mend()
                self.life += 1
                self.start()
                return
            self._world.checks.damage_found(self, store.damage)
        self._clock = Clock()
        self._set_clock()
        place = NodeAddresses(self.address, self.address, self.seeds, self.is_standby)
        port = self._world.network.plug_in(self)
        self.core = Core(
            me,
            place,
            store,
            loaded,
            port,
            self._clock,
            Random(events.random.random()),
            InlineWorker(),
        )
        self.gateway = Gateway(self.core, self.wake, "", 10_000_000)
        if self._world.rules is not None:
            self._world.rules.install(self)
        if self in self.site.hosts:  # Otherwise it is a lost site's node, which can commit nothing.
            self._world.checks.watch(self)
            count_commands(self.core, events.counts)
        self.core.membership_manager.founding.address_reached(self.address, me.id)
        self.wake()
        events.after(0.02, self._world.network.supervise)

    def stop(self, *, power_cut=False):
        if self.core is not None:
            for worker in self._workers:
                with contextlib.suppress(Damaged):
                    worker.interrupt(self.events.random.randrange(7))
            self._world.network.unplug(self, closes_sockets=not power_cut)
        self.core = self.gateway = self._step_at = None
        self.life += 1
        self.is_paused = self.is_busy = False
        self._step_began_ns = None
        self._deferred.clear()
        self.disk.release_reserve()
        if power_cut:
            self.disk.lose_power()

    def wipe(self):
        self.disk = SimulatedDisk(self.name, self.events)

    def resume(self):
        self.is_paused = False
        self._run_deferred()

    def _finish_work(self, life):
        if life == self.life:
            self.is_busy = False
            self._run_deferred()

    def _run_deferred(self):
        deferred, self._deferred = self._deferred, []
        for action, arguments in deferred:
            self._run(self.life, action, arguments)

    def later(self, delay, action, *arguments):
        """Schedule an action, which is cancelled if the process ends first."""
        self.events.after(delay, self._run, self.life, action, arguments)

    def now(self, life, action, *arguments):
        self._run(life, action, arguments)

    def feed(self, action, *arguments):
        self.wake()
        action(*arguments)

    def wake(self, *, needs_full_step=True):
        self._has_client_input |= needs_full_step
        self._set_clock()
        self._plan_step(self.events.now + STEP_S)

    def _run(self, life, action, arguments):
        if life != self.life or self.core is None:
            return
        if self.is_paused or self.is_busy:
            self._deferred.append((action, arguments))
            return
        try:
            action(*arguments)
        except Damaged as damage:
            self.events.note("damage met while running", damage)
            self.stop()
            self.start()
        except DiskFull:
            self.stop()
            self.events.after(0.5, self.start)

    def _set_clock(self):
        self._clock.now = self.events.now
        self._clock.wall_ms = EPOCH_MS + int(self.events.now * 1000) + self.clock_error_ms

    def _plan_step(self, time):
        if self._step_at is None or time < self._step_at:
            self._step_at = time
            self.events.at(time, self._run, self.life, self._step, (time,))

    def _step(self, planned):
        if planned != self._step_at:
            return
        self._step_at = None
        self._set_clock()
        self._step_began_ns = self._work_ns
        self.core.step(has_client_input=self._has_client_input)
        took_s, self._step_began_ns, self._has_client_input = self.step_s, None, False
        self.longest_step_s = max(self.longest_step_s, took_s)
        if took_s > STEP_S:  # During a long step, the node neither reads nor answers.
            self.is_busy = True
            self.events.after(took_s, self._finish_work, self.life)
        if self.core.me.fenced_by is not None and not self.is_fenced:
            self.is_fenced = True
            self.events.note("nodes fenced", self)
            self.later(PARTING_S, self.stop)
        if self.core.membership_manager.is_removed:
            self.is_retired = True
            self.stop()
        else:
            self._plan_step(max(self.core.due_at, self.events.now + STEP_S))

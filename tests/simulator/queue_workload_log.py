"""Follows the queue workload entry by entry, for the checks that need an exact order or time.

A client cannot tell what else was in a queue when a message was handed out, or when a grace period
began. The log can. Keys, delays and periods are taken from what the clients asked for, and never
from the broker's own note of them.
"""

from dataclasses import dataclass

from meshmq import envelope
from meshmq_node.statemachine.commands import Import, Publish
from meshmq_node.statemachine.queues.backlog import ORDINAL_BITS
from tests.simulator.checks import name_in
from tests.simulator.events import Violation
from tests.support.invariants import members


@dataclass
class Job:
    name: tuple
    arrived_ms: int  # When it came to the site, even if the operator has sent it back since.
    # The job's rank among those of its key, lowest first. None until it is due.
    turn: tuple | None = None
    handed_ms: int | None = None  # When the job was first delivered.


@dataclass
class Life:
    """One lifetime of a temporary queue, which is made anew if its client returns too late."""

    queue_id: int
    first_index: int
    last_index: int | None = None
    unattended_ms: int | None = None  # Since when it has had no consumer.
    depth: int = 0


class QueueWorkloadLog:
    def __init__(self, headers, temporary, grace_ms, age_ms_max):
        self.jobs = {}  # By sequence.
        self.values = []  # The name, index and time of each value that the site stored, in order.
        self.replays = {}  # By first sequence: how many values had been trimmed, and logged.
        self.lives = []
        self._headers = headers
        self._temporary, self._grace_ms, self._age_ms_max = temporary, grace_ms, age_ms_max
        self._names = {}  # By position.
        self._arrivals_ms = {}  # By position.
        self._scheduled = []
        self._last_job = ()
        self._job_names = set()
        self._handed = self._trimmed = 0
        self._replay = None

    @property
    def lapses(self):
        return sum(life.last_index is not None for life in self.lives)

    def applied(self, tenant, index, now_ms, batch):
        position = index << ORDINAL_BITS
        for command in batch.commands:
            for packed in command.envelopes if isinstance(command, Publish | Import) else ():
                if packed and envelope.topic_of(packed).startswith(b"work/"):
                    self._names[position], self._arrivals_ms[position] = name_in(packed), now_ms
                position += 1
        if jobs := tenant.queues.get("jobs"):
            self._follow_jobs(jobs, index, now_ms)
            self.check_keys(jobs)
        if tenant.replay_log is not None and (history := tenant.queues.get("history")):
            self._follow_values(tenant.replay_log.backlog, history.replay, index, now_ms)
        self._follow_temporary(tenant.queues.get(self._temporary), index, now_ms)

    def name_at(self, backlog, sequence):
        return self._names[backlog.positions(sequence, sequence + 1)[0]]

    def _follow_jobs(self, queue, index, now_ms):
        backlog = queue.backlog
        for sequence in range(len(self.jobs), backlog.end):
            # A job that had expired on its way here leaves in the entry that brings it.
            name = self.name_at(backlog, sequence) if sequence in backlog.held else None
            job = self.jobs[sequence] = Job(name, now_ms)
            if name is None:
                continue
            job.arrived_ms = self._arrivals_ms[backlog.position(sequence)]
            if name not in self._job_names:  # Else the operator has sent it back.
                if name < self._last_job and not self._headers[name].ttl_ms:
                    raise Violation(f"order: jobs has {name} after {self._last_job}")
                self._last_job = max(self._last_job, name)
                self._job_names.add(name)
            if self._headers[name].delay_ms:
                self._scheduled.append(sequence)
            else:
                job.turn = index, sequence
        for sequence in [each for each in self._scheduled if each not in queue.scheduled]:
            self._scheduled.remove(sequence)
            self.jobs[sequence].turn = index, None
        if queue.counters.delivered != self._handed:
            for job in map(self.jobs.get, members(queue.in_flight)):
                job.handed_ms = job.handed_ms or now_ms

    def check_keys(self, queue):
        """No message is handed out while one that is ahead of it is still in the queue."""
        if queue.counters.delivered == self._handed:
            return
        self._handed, out = queue.counters.delivered, {}
        for job in map(self.jobs.get, members(queue.in_flight)):
            if (other := out.setdefault(self._headers[job.name].key, job)) is not job:
                raise Violation(f"order: {job.name} and {other.name}, of one key, are both out")
        for other in map(self.jobs.get, members(queue.backlog.held)):
            job = out.get(self._headers[other.name].key)
            if job is not None and _is_ahead(other.turn, job.turn):
                raise Violation(f"order: {job.name} went out while {other.name} was ahead of it")

    def _follow_values(self, log, replay, index, now_ms):
        for sequence in range(len(self.values), log.end):
            self.values.append((self.name_at(log, sequence), index, now_ms))
        trimmed = log.end - log.count
        if trimmed > self._trimmed and now_ms < self.values[trimmed - 1][2] + self._age_ms_max:
            raise Violation(f"replay: the log let go of {self.values[trimmed - 1][0]} too soon")
        self._trimmed = trimmed
        if replay is not None and (replay.start, replay.started_ms) != self._replay:
            self._replay = replay.start, replay.started_ms
            self.replays[replay.start] = trimmed, len(self.values)

    def _follow_temporary(self, queue, index, now_ms):
        life = self.lives[-1] if self.lives and self.lives[-1].last_index is None else None
        if life is not None and (queue is None or queue.id != life.queue_id):
            # With no consumer before this entry, the period began then. Else it begins here.
            away_ms = now_ms - (life.unattended_ms or now_ms)
            if away_ms < self._grace_ms:
                raise Violation(f"loss: the temporary queue ended {away_ms} ms after its client")
            life.last_index, life = index, None
        if queue is not None:
            if life is None:
                self.lives.append(life := Life(queue.id, index))
            life.unattended_ms = None if queue.consumers else life.unattended_ms or now_ms
            life.depth = queue.backlog.count


def _is_ahead(one, other):
    """A delayed message joins its key's order when due, at no set place within that entry."""
    if one is None or other is None:
        return False
    return one[0] < other[0] if None in (one[1], other[1]) else one < other

"""A disk that loses what was not synced, tears writes, flips bits and fills up."""

import errno
from collections import deque

from meshmq_consensus.disk import DiskFull

SECTOR = 512


class Interrupted(BaseException):
    """The process died in the middle of a job."""


class File:
    def __init__(self):
        self.data = bytearray()
        # Until a sync: the durable contents, and the last write's offset and bytes.
        self.unsynced = None


class SimulatedDisk:
    def __init__(self, name, events):
        self.files = {}
        self.steps_before_crash = None  # How many more steps succeed before the process dies.
        self.capacity = 2**40
        self.reserve = 0
        self._name = name
        self._events = events
        self._durable_names = [{}]  # The last synced listing, then each one since.

    @property
    def used(self):
        return sum(len(file.data) for file in self.files.values())

    def path(self, name):
        return f"{self._name}/{name}"

    def names(self):
        return sorted(self.files)

    def size(self, name):
        return len(self._file(name).data)

    def free_bytes(self):
        return max(self.capacity - self.used - self.reserve, 0)

    def hold_reserve(self, size):
        self.reserve = size if self.free_bytes() >= size else 0
        return bool(self.reserve)

    def release_reserve(self):
        self.reserve = 0

    def read(self, name, offset, count):
        return bytes(self._file(name).data[offset : offset + count])

    def write(self, name, offset, data):
        if name not in self.files:
            self._name_file(name, File())
            self.sync_names()
        file = self.files[name]
        room = len(file.data) - offset + self.free_bytes()
        self._put(file, offset, data[:room])
        if room < len(data):
            self._events.counts["writes that found no room"] += 1
            raise DiskFull(errno.ENOSPC, "No space left on device")
        self.sync(name)

    def sync(self, name):
        self._step()
        self.files[name].unsynced = None

    def truncate(self, name, size):
        self._events.counts["torn tails cut off"] += 1
        del self.files[name].data[size:]
        self.sync(name)

    def create(self, name, parts):
        data = b"".join(parts)
        if len(data) > self.free_bytes():
            self._events.counts["writes that found no room"] += 1
            raise DiskFull(errno.ENOSPC, "No space left on device")
        self._name_file(name, File())
        self._put(self.files[name], 0, data)
        self.sync(name)

    def rename(self, name, new_name):
        self._step()
        self.files[new_name] = self.files.pop(name)
        self._durable_names.append(dict(self.files))

    def delete(self, name):
        self._step()
        del self.files[name]
        self._durable_names.append(dict(self.files))

    def sync_names(self):
        self._step()
        self._durable_names = [dict(self.files)]

    def lose_power(self):
        random = self._events.random
        self.files = dict(random.choice(self._durable_names))
        self._durable_names = [dict(self.files)]
        for name, file in self.files.items():
            if file.unsynced is None:
                continue
            (durable, offset, written), file.unsynced = file.unsynced, None
            if random.random() < 0.4:
                self._events.note("lost unsynced bytes", self.path(name))
                file.data = durable
                continue
            # Sectors reach the disk in any order, and the one being written may hold anything.
            self._events.note("torn write", self.path(name))
            for start in range(offset, offset + len(written), SECTOR):
                size = min(SECTOR, offset + len(written) - start)
                old = bytes(durable[start : start + size]).ljust(size, b"\0")
                new = file.data[start : start + size]
                file.data[start : start + size] = random.choice([old, new, random.randbytes(size)])
            del file.data[max(len(durable), offset + random.randint(0, len(written))) :]

    def _file(self, name):
        if name not in self.files:
            raise FileNotFoundError(errno.ENOENT, "No such file", self.path(name))
        return self.files[name]

    def _name_file(self, name, file):
        self._step()
        self.files[name] = file
        self._durable_names.append(dict(self.files))

    def _put(self, file, offset, data):
        self._step()
        durable = file.unsynced[0] if file.unsynced else bytearray(file.data)
        file.unsynced = durable, offset, data
        file.data[offset : offset + len(data)] = data

    def _step(self):
        if self.steps_before_crash is not None:
            self.steps_before_crash -= 1
            if self.steps_before_crash < 0:
                raise Interrupted


class SimulatedWorker:
    """Runs jobs in order, some time later, and reports back later still."""

    def __init__(self, host, number):
        self._host = host
        self._number = number
        self._jobs = deque()

    def submit(self, work, done):
        self._jobs.append((work, done))
        if (strike := self._host.on_job[self._number]) is not None:
            self._host.events.after(0, strike)
        if len(self._jobs) == 1:
            self._host.later(self._host.disk_delay(), self._run)

    def interrupt(self, steps):
        """Run the first job for only so many disk operations, as the process dies."""
        if self._jobs:
            self._host.disk.steps_before_crash = steps
            try:
                self._jobs[0][0]()
            except Interrupted:
                pass
            finally:
                self._host.disk.steps_before_crash = None

    def _run(self):
        work, done = self._jobs[0]
        result = work()
        self._jobs.popleft()
        self._host.later(0.0001, self._finish, done, result)
        if self._jobs:
            self._host.later(0.0001 + self._host.disk_delay(), self._run)

    def _finish(self, done, result):
        self._host.wake(needs_full_step=self._number != 0)  # Worker 0 writes the log.
        done(result)

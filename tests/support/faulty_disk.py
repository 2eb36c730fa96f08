"""Runs the command line with a disk that obeys a file: fail, hang, full, or a capacity.

A second file beside it, which `bad_sectors.spoil` writes, makes reads fail.
"""

import contextlib
import errno
import json
import os
import sys
import time
from collections import Counter
from pathlib import Path

from meshmq_consensus import disk
from meshmq_node.cli import main

control = Path(sys.argv.pop(1))
sector_file = control.with_suffix(".sector")
real_sync, real_write, real_pread = disk._sync, disk.FileDisk.write, os.pread
failures = Counter()


def sync(descriptor):
    while control.read_text() == "hang":
        time.sleep(0.05)
    if control.read_text() == "fail":
        raise OSError(errno.EIO, os.strerror(errno.EIO))
    real_sync(descriptor)


def write(folder, *arguments):
    if control.read_text() == "full":
        raise disk.DiskFull(errno.ENOSPC, os.strerror(errno.ENOSPC))
    real_write(folder, *arguments)


def pread(descriptor, count, offset):
    if sector_file.exists():
        text = sector_file.read_text()
        sector = json.loads(text)
        is_hit = offset <= sector["offset"] < offset + count
        is_bad = sector["times"] is None or failures[text] < sector["times"]
        if is_hit and is_bad and is_file(descriptor, sector["pin"]):
            failures[text] += 1
            raise OSError(errno.EIO, os.strerror(errno.EIO))
    return real_pread(descriptor, count, offset)


def is_file(descriptor, path):
    return os.path.samestat(os.fstat(descriptor), os.stat(path))


def free_bytes(folder):
    used = 0
    for name in folder.names():
        with contextlib.suppress(FileNotFoundError):
            used += folder.size(name)
    return capacity - used


disk._sync, disk.FileDisk.write, os.pread = sync, write, pread
if control.read_text().isdigit():
    capacity = int(control.read_text())
    disk.FileDisk.capacity_bytes = lambda folder: capacity
    disk.FileDisk.free_bytes = free_bytes
main()

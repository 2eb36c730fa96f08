"""Runs the command line with a disk that obeys a file: `fail`, `hang`, or a capacity in bytes."""

import contextlib
import errno
import os
import sys
import time
from pathlib import Path

from consensus import disk
from node.cli import main

control = Path(sys.argv.pop(1))
real_sync = disk._sync


def sync(descriptor):
    while control.read_text() == "hang":
        time.sleep(0.05)
    if control.read_text() == "fail":
        raise OSError(errno.EIO, os.strerror(errno.EIO))
    real_sync(descriptor)


def free_bytes(folder):
    used = 0
    for name in folder.names():
        with contextlib.suppress(FileNotFoundError):
            used += folder.size(name)
    return capacity - used


disk._sync = sync
if control.read_text().isdigit():
    capacity = int(control.read_text())
    disk.FileDisk.capacity_bytes = lambda folder: capacity
    disk.FileDisk.free_bytes = free_bytes
main()

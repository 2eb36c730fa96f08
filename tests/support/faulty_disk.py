"""Runs the command line with a disk that obeys a file: fail, hang, full, or a capacity."""

import contextlib
import errno
import os
import sys
import time
from pathlib import Path

from consensus import disk
from node.cli import main

control = Path(sys.argv.pop(1))
real_sync, real_write = disk._sync, disk.FileDisk.write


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


def free_bytes(folder):
    used = 0
    for name in folder.names():
        with contextlib.suppress(FileNotFoundError):
            used += folder.size(name)
    return capacity - used


disk._sync, disk.FileDisk.write = sync, write
if control.read_text().isdigit():
    capacity = int(control.read_text())
    disk.FileDisk.capacity_bytes = lambda folder: capacity
    disk.FileDisk.free_bytes = free_bytes
main()

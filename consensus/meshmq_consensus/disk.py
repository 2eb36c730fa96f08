"""Access to a node's data folder, and the interface of the threads that do its slow work."""

import contextlib
import errno
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Protocol, TypeVar

Result = TypeVar("Result")
Bytes = bytes | memoryview

# Files with this suffix are deleted at start-up, so it is one that a user's file would not have.
TEMPORARY_SUFFIX = ".unfinished"

# The errors from a bad sector, or from a file system that finds its own data corrupt.
UNREADABLE = frozenset(
    getattr(errno, name) for name in ("EIO", "EBADMSG", "EUCLEAN") if hasattr(errno, name)
)

_log = logging.getLogger(__name__)


class DiskFull(OSError):
    """A write failed for lack of space. Unlike a failed sync, it is safe to try again."""


class BackgroundWorker(Protocol):
    def submit(self, work: Callable[[], Result], done: Callable[[Result], None]) -> None:
        """Run `work` off the core's thread, in order, and then `done` on the core's thread.

        An exception from `work` is fatal to the node.
        """


class Files(Protocol):
    def path(self, name: str) -> str:
        """Return the path to show to an operator."""

    def size(self, name: str) -> int: ...

    def read(self, name: str, offset: int, count: int) -> bytes:
        """Returns fewer bytes at the end of the file."""


class Disk(Files, Protocol):
    """A flat folder. A method's writes are durable when it returns, unless it says otherwise."""

    def names(self) -> list[str]: ...

    def free_bytes(self) -> int: ...

    def hold_reserve(self, size: int) -> bool:
        """Set space aside until `release_reserve`, or until the process ends."""

    def release_reserve(self) -> None: ...

    def write(self, name: str, offset: int, data: bytes) -> None:
        """Write in place, creating the file if need be. Only the log's worker may call this."""

    def sync(self, name: str) -> None:
        """Make durable what an earlier process wrote, and was killed before it could sync."""

    def truncate(self, name: str, size: int) -> None: ...

    def create(self, name: str, parts: Iterable[Bytes]) -> None:
        """Write a whole file. Its contents are durable, and its name after `sync_names`.

        After DiskFull, no part of the file is left.
        """

    def rename(self, name: str, new_name: str) -> None:
        """Atomic, and durable after `sync_names`."""

    def delete(self, name: str) -> None:
        """Durable after `sync_names`."""

    def sync_names(self) -> None: ...


def replace_file(disk: Disk, name: str, parts: Iterable[Bytes]) -> None:
    """Write a file so that a crash leaves either the old one or the new one."""
    disk.create(name + TEMPORARY_SUFFIX, parts)
    disk.rename(name + TEMPORARY_SUFFIX, name)
    disk.sync_names()


def _sync(descriptor: int) -> None:
    if hasattr(os, "fdatasync"):
        os.fdatasync(descriptor)
    elif sys.platform == "darwin":  # On macOS, fsync leaves the data in the drive's cache.
        import fcntl

        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fsync(descriptor)


def _as_disk_full(error: OSError) -> OSError:
    """Turn a lack of space into DiskFull, and leave any other error as it is."""
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    return DiskFull(error.errno, error.strerror) if is_full else error


class FileDisk:
    """A `Disk` in a real folder."""

    _OPEN_FILES_MAX = 2  # The segment being appended to, and the hard state.

    def __init__(self, folder: Path) -> None:
        self._folder = str(folder)
        self._open_files: dict[str, int] = {}
        self._reserve: IO[bytes] | None = None
        self._failed_reads: dict[str, list[tuple[int, int, int]]] = {}  # start, end, errno

    def path(self, name: str) -> str:
        return os.path.join(self._folder, name)

    def names(self) -> list[str]:
        return sorted(os.listdir(self._folder))

    def size(self, name: str) -> int:
        return os.stat(self.path(name)).st_size

    def free_bytes(self) -> int:
        status = os.statvfs(self._folder)
        return status.f_bavail * status.f_frsize

    def capacity_bytes(self) -> int:
        status = os.statvfs(self._folder)
        return status.f_blocks * status.f_frsize

    def hold_reserve(self, size: int) -> bool:
        try:
            # The reserve file has no name, so a crash frees it and no copy of the folder includes
            # it.
            self._reserve = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self._reserve.fileno(), 0, size)
            else:
                self._reserve.write(bytes(size))
        except OSError as error:
            self.release_reserve()
            # Report success if the file system cannot reserve space at all, since a retry would not
            # help.
            return error.errno not in (errno.ENOSPC, errno.EDQUOT)
        return True

    def release_reserve(self) -> None:
        if self._reserve is not None:
            self._reserve.close()
            self._reserve = None

    def read(self, name: str, offset: int, count: int) -> bytes:
        """Read bytes, with one retry. If both attempts fail, that range fails from then on.

        A failed read sets off a check of the file. If the failure were not remembered, a weak
        sector could pass that check and stay in use.
        """
        for start, end, number in self._failed_reads.get(name, ()):
            if offset <= start and end <= offset + count:
                raise OSError(number, os.strerror(number), self.path(name))
        try:
            return self._read(name, offset, count)
        except OSError as error:
            if error.errno not in UNREADABLE:
                raise
            fault = error.strerror
        try:
            data = self._read(name, offset, count)
        except OSError as error:
            if error.errno is not None and error.errno in UNREADABLE:
                failed = offset, offset + count, error.errno
                self._failed_reads.setdefault(name, []).append(failed)
            raise
        message = "reading %s at offset %d failed once (%s); check the disk"
        _log.warning(message, self.path(name), offset, fault)
        return data

    def _read(self, name: str, offset: int, count: int) -> bytes:
        if sys.platform == "win32":  # No node runs on Windows, but a backup can be checked there.
            with open(self.path(name), "rb") as file:
                file.seek(offset)
                return file.read(count)
        descriptor = os.open(self.path(name), os.O_RDONLY)
        try:
            data = os.pread(descriptor, count, offset)
            # A read stops short before a bad sector, and only the next one gives the error.
            while len(data) < count and (
                more := os.pread(descriptor, count - len(data), offset + len(data))
            ):
                data += more
            return data
        finally:
            os.close(descriptor)

    def write(self, name: str, offset: int, data: bytes) -> None:
        descriptor = self._open_files.pop(name, None)
        if descriptor is None:
            try:
                descriptor = os.open(self.path(name), os.O_WRONLY | os.O_CREAT, 0o600)
            except OSError as error:
                raise _as_disk_full(error) from None
            self.sync_names()
            if len(self._open_files) >= self._OPEN_FILES_MAX:
                os.close(self._open_files.pop(next(iter(self._open_files))))
        self._open_files[name] = descriptor
        written = 0
        try:
            while written < len(data):
                written += os.pwrite(descriptor, data[written:], offset + written)
        except OSError as error:
            raise _as_disk_full(error) from None
        _sync(descriptor)

    def sync(self, name: str) -> None:
        with open(self.path(name), "r+b") as file:
            _sync(file.fileno())

    def truncate(self, name: str, size: int) -> None:
        with open(self.path(name), "r+b") as file:
            file.truncate(size)
            os.fsync(file.fileno())

    def create(self, name: str, parts: Iterable[Bytes]) -> None:
        try:
            descriptor = os.open(self.path(name), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            with open(descriptor, "wb", buffering=2**20) as file:
                file.writelines(parts)
                file.flush()
                _sync(descriptor)
        except OSError as error:
            if isinstance(failure := _as_disk_full(error), DiskFull):
                with contextlib.suppress(FileNotFoundError):
                    self.delete(name)
            raise failure from None

    def rename(self, name: str, new_name: str) -> None:
        os.replace(self.path(name), self.path(new_name))
        self._failed_reads.pop(name, None)
        self._failed_reads.pop(new_name, None)

    def delete(self, name: str) -> None:
        os.unlink(self.path(name))
        self._failed_reads.pop(name, None)

    def sync_names(self) -> None:
        if sys.platform == "win32":  # Windows cannot open a folder.
            return
        descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def close(self) -> None:
        self.release_reserve()
        while self._open_files:
            os.close(self._open_files.popitem()[1])
